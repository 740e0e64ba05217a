"""The language's types, and how two of them meet."""

import functools
import operator
from typing import Any

import ml_dtypes
import numpy as np
import torch

from npusim.triton.state import state


class dtype:
    """There is one object for each type, so `is` compares them."""

    def __init__(self, name: str, numpy: Any, torch_dtype: torch.dtype | None = None) -> None:
        self.name, self.numpy, self.torch, self.itemsize = name, numpy, torch_dtype, np.dtype(numpy).itemsize
        self.primitive_bitwidth = 1 if name == "int1" else 8 * self.itemsize
        self.kind = 0 if name == "int1" else 1 if "int" in name else 2  # a literal of no higher kind takes this type
        self.scalar = self

    def __repr__(self) -> str:
        return self.name

    def __getattr__(self, name: str) -> Any:
        """`is_fp16()`, `is_int64()` and their kin."""
        if name.removeprefix("is_") not in BY_NAME or not name.startswith("is_"):
            raise AttributeError(f"the type {vars(self).get('name')} has no attribute {name!r}")
        return lambda: self is BY_NAME[name.removeprefix("is_")]

    def is_ptr(self) -> bool:
        return isinstance(self, pointer_type)

    def is_block(self) -> bool:
        return False

    def is_bool(self) -> bool:
        return self.kind == 0

    def is_int(self) -> bool:
        return self.kind < 2

    def is_int_signed(self) -> bool:
        return self.kind == 1 and self.name[0] == "i"

    def is_int_unsigned(self) -> bool:
        return self.is_int() and not self.is_int_signed()

    def is_floating(self) -> bool:
        return self.kind == 2

    def is_fp8(self) -> bool:
        return self.name.startswith("fp8")

    def is_standard_floating(self) -> bool:
        return self.is_floating() and not self.is_fp8()

    @property
    def int_bitwidth(self) -> int:
        return self.primitive_bitwidth

    @property
    def fp_mantissa_width(self) -> int:
        return ml_dtypes.finfo(self.numpy).nmant

    def get_int_min_value(self) -> int:
        return -(1 << self.primitive_bitwidth - 1) if self.is_int_signed() else 0

    def get_int_max_value(self) -> int:
        return (1 << self.primitive_bitwidth - self.is_int_signed()) - 1


class pointer_type(dtype):
    _made: dict[dtype, "pointer_type"] = {}  # noqa: RUF012

    def __new__(cls, element_ty: dtype, address_space: int = 1, const: bool = False) -> "pointer_type":
        return cls._made.get(element_ty) or cls._made.setdefault(element_ty, super().__new__(cls))

    def __init__(self, element_ty: dtype, address_space: int = 1, const: bool = False) -> None:
        super().__init__(f"pointer<{element_ty}>", np.int64)
        self.element_ty, self.kind = element_ty, 3


class block_type:
    def __init__(self, element_ty: dtype, shape: Any) -> None:
        self.element_ty = self.scalar = element_ty
        self.shape = tuple(shape)

    def is_block(self) -> bool:
        return True

    def is_ptr(self) -> bool:
        return False

    def __eq__(self, other: object) -> bool:
        return isinstance(other, block_type) and vars(self) == vars(other)

    def __repr__(self) -> str:
        return f"{self.scalar}{list(self.shape)}"


int1 = dtype("int1", np.bool_, torch.bool)
int8, int16, int32, int64, uint8, uint16, uint32, uint64 = (
    dtype(name, getattr(np, name), getattr(torch, name))
    for name in (f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64))
)
float16, float32, float64 = (
    dtype(f"fp{bits}", getattr(np, f"float{bits}"), getattr(torch, f"float{bits}")) for bits in (16, 32, 64)
)
bfloat16 = dtype("bf16", ml_dtypes.bfloat16, torch.bfloat16)
float8e4nv = dtype("fp8e4nv", ml_dtypes.float8_e4m3fn, torch.float8_e4m3fn)
float8e5 = dtype("fp8e5", ml_dtypes.float8_e5m2, torch.float8_e5m2)
float8e4b8 = dtype("fp8e4b8", ml_dtypes.float8_e4m3fnuz, torch.float8_e4m3fnuz)
float8e5b16 = dtype("fp8e5b16", ml_dtypes.float8_e5m2fnuz, torch.float8_e5m2fnuz)

SCALARS = {name: value for name, value in dict(globals()).items() if isinstance(value, dtype)}
BY_NAME = {each.name: each for each in SCALARS.values()}
BY_TORCH = {each.torch: each for each in SCALARS.values()}


class constexpr:
    """A constant that kernels may read from a global. Inside a kernel, a constant is the plain Python value."""

    def __new__(cls, value: Any) -> Any:
        return plain(value) if state.activity else super().__new__(cls)

    def __init__(self, value: Any) -> None:
        self.value = plain(value)

    def __repr__(self) -> str:
        return f"constexpr[{self.value}]"


def plain(value: Any) -> Any:
    return value.value if type(value) is constexpr else value


def _forward(name: str, function: Any, reflected: bool = False) -> None:
    def method(*operands: Any) -> Any:
        return function(*map(plain, operands[::-1] if reflected else operands))

    setattr(constexpr, f"__{'r' * reflected}{name}__", method)


for _name in "add sub mul truediv floordiv mod pow lshift rshift and or xor".split():  # noqa: SIM905
    _forward(_name, getattr(operator, f"__{_name}__"))
    _forward(_name, getattr(operator, f"__{_name}__"), reflected=True)
for _name in "eq ne lt le gt ge neg invert index getitem".split():  # noqa: SIM905
    _forward(_name, getattr(operator, _name))
for _function in (bool, int, float, hash, iter):
    _forward(_function.__name__, _function)


_LITERAL_RANGES = [
    (kind, kind.get_int_min_value(), kind.get_int_max_value()) for kind in (int32, uint32, int64, uint64)
]


def type_of_literal(value: Any) -> dtype:
    if isinstance(value, bool):
        return int1
    if isinstance(value, int):
        for candidate, least, most in _LITERAL_RANGES:
            if least <= value <= most:
                return candidate
        raise ValueError(f"Nonrepresentable integer {value}.")
    if isinstance(value, float):
        return float64 if 0 < abs(value) < 2.0**-126 or 2.0**128 - 2.0**104 < abs(value) < np.inf else float32
    raise TypeError(f"cannot convert {value!r} of type {type(value)} to tensor")


@functools.cache
def common_type(first: dtype, second: dtype, divides: bool = False) -> dtype:
    pair = {first, second}
    if first.kind < 2 and second.kind < 2:
        if divides and first.is_int_signed() != second.is_int_signed():
            raise TypeError(f"Cannot use /, //, or % with {first} and {second}, which have different signedness")
        return max(pair, key=lambda each: (each.primitive_bitwidth, each.is_int_unsigned()))
    if first.is_ptr() or second.is_ptr():
        raise TypeError(f"invalid operands of type {first} and {second}")
    for wide in (float64, float32):
        if wide in pair:
            return wide
    if float16 in pair or pair == {bfloat16}:
        return float32 if divides else float16 if float16 in pair else bfloat16
    if bfloat16 in pair:
        return float32
    if not (first.is_fp8() and second.is_fp8()):
        raise TypeError(f"unexpected type {first} and {second}")
    return first if first is second else float16
