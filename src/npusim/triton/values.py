"""The language's `tensor`: its operators and its casts."""

import functools
import operator
from collections.abc import Callable
from typing import Any, TypeVar

import ml_dtypes
import numpy as np
import torch

from npusim.triton.state import state
from npusim.triton.types import (
    bfloat16,
    block_type,
    common_type,
    dtype,
    float16,
    float32,
    int1,
    int32,
    plain,
    pointer_type,
    type_of_literal,
)

Function = TypeVar("Function", bound=Callable[..., Any])

LANGUAGE: dict[str, Any] = {}  # the functions of `triton.language`


class NotScalarError(ValueError):
    pass


class tensor:
    """A scalar or a block. A pointer counts elements from the start of its `region`, or without one is an address."""

    __slots__ = ("data", "dtype", "region")
    __array_ufunc__ = None

    def __init__(self, data: Any, kind: dtype, region: Any = None) -> None:
        self.data, self.dtype, self.region = data, kind, region

    def like(self, data: Any) -> "tensor":
        return tensor(data, self.dtype, self.region)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.data.shape

    @property
    def numel(self) -> int:
        return self.data.size

    @property
    def type(self) -> dtype | block_type:
        return block_type(self.dtype, self.shape) if self.shape else self.dtype

    @property
    def T(self) -> "tensor":
        return LANGUAGE["trans"](self)

    def __bool__(self) -> bool:
        if self.data.size != 1:
            raise NotScalarError("Boolean value of Tensor with more than one value is ambiguous")
        return bool(address_of(self))

    def __repr__(self) -> str:
        if self.region is not None:
            return f"{self.region.name} + {self.data - self.region.origin // self.dtype.element_ty.itemsize}"
        return str(self.data)

    def __format__(self, spec: str) -> str:
        return format(self.data.item(), spec) if spec else repr(self)

    def __getitem__(self, index: Any) -> "tensor":
        for part in index if isinstance(index, tuple) else (index,):
            if part is not None and not (isinstance(part, slice) and part == slice(None)):
                raise ValueError(f"unsupported tensor index: {part}")
        return tensor(self.data[index], self.dtype, self.region)

    def __iter__(self) -> Any:
        raise TypeError("a tensor cannot be iterated over or unpacked")

    def __neg__(self) -> "tensor":
        if self.dtype.kind in (0, 3):
            raise TypeError(f"unexpected type {self.dtype} for unary minus")
        return computed(-self.data, self.dtype)

    def __pos__(self) -> "tensor":
        return self

    def __invert__(self) -> "tensor":
        if self.dtype.kind > 1:
            raise ValueError(f"wrong type argument to unary invert ({self.dtype})")
        return tensor(~self.data, self.dtype)


def language(*names: str, method: bool = False) -> Callable[[Function], Function]:
    """Put a function in `triton.language`, by default under its own name less a final underscore."""

    def declare(function: Function) -> Function:
        for name in names or [function.__name__.removesuffix("_")]:
            LANGUAGE[name] = function
            if method:
                setattr(tensor, name, function)
        return function

    return declare


def computed(data: Any, kind: dtype) -> tensor:
    """The result of arithmetic."""
    if state.survey:
        state.survey.see(data, is_float=kind.kind == 2)
    return tensor(data, kind)


def literal(value: Any, kind: dtype) -> Any:
    return kind.numpy(value) if kind.kind == 2 and kind.itemsize > 1 else convert(np.array(value), kind)[()]


@language("to_tensor")
def as_tensor(value: Any) -> tensor:
    if type(value) is tensor:
        return value
    kind = type_of_literal(value := plain(value))
    return tensor(kind.numpy(value), kind)


def constant(value: Any, name: str) -> Any:
    if type(value) is tensor:
        raise TypeError(
            f"{name} must be of type tl.constexpr, but is a tensor. Annotate it: `name: tl.constexpr = ...`"
        )
    return plain(value)


def convert(data: Any, kind: dtype) -> Any:
    """Floats round as torch's do, and saturate on their way to integers."""
    if data.dtype == kind.numpy:
        return data
    if kind is int1:
        return data != 0
    is_float = data.dtype.kind not in "biu"
    if kind.kind == 1 and is_float:
        wide, low, high = np.nan_to_num(data.astype(np.float64)), kind.get_int_min_value(), kind.get_int_max_value()
        if kind.itemsize < 4:  # through int32, as the chip goes, so a narrow type wraps
            return np.clip(wide, -(2**31), 2**31 - 1).astype(np.int32).astype(kind.numpy)
        return np.where(wide >= high, kind.numpy(high), np.maximum(wide, low).astype(kind.numpy))
    if kind.is_fp8() or (kind is float16 and data.size > 512 and data.dtype == np.float32):
        narrow = torch.from_numpy(np.array(data, np.float32)).to(kind.torch)
        return narrow.view(torch.int8 if kind.itemsize == 1 else torch.int16).numpy().view(kind.numpy)
    if data.dtype == np.float16 and data.size > 512:  # NumPy converts these one by one
        data = torch.from_numpy(np.array(data)).float().numpy()
    elif data.dtype.kind not in "biuf" and kind is not float32:
        data = data.astype(np.float32)
    return data.astype(kind.numpy, copy=False)


def address_of(pointer: tensor) -> Any:
    region = pointer.region
    return pointer.data if region is None else pointer.data * pointer.dtype.element_ty.itemsize + region.address


def _as_pointer(value: tensor, kind: pointer_type) -> tensor:
    if value.dtype.kind == 2:
        raise TypeError(f"cannot cast {value.dtype} to {kind}")
    addresses, size = address_of(value).astype(np.int64), kind.element_ty.itemsize
    if value.region is None or ((addresses - value.region.address) % size).any():
        return tensor(addresses, kind)
    return tensor((addresses - value.region.address) // size, kind, value.region)


def _toward_zero(data: Any, kind: dtype) -> Any:
    nearest = np.array(convert(data, kind))
    too_far = np.abs(nearest.astype(np.float64)) > np.abs(data.astype(np.float64))
    bits = nearest.view(f"u{kind.itemsize}")
    return (bits - too_far.astype(bits.dtype)).view(kind.numpy)


@language("cast", "to", method=True)
def cast(
    input: Any,
    dtype: Any,
    fp_downcast_rounding: str | None = None,
    bitcast: bool = False,
    overflow_mode: str | None = None,
) -> tensor:
    value, kind = as_tensor(input), plain(dtype).scalar
    if overflow_mode not in (None, "trunc", "saturate") or fp_downcast_rounding not in (None, "rtne", "rtz"):
        raise ValueError("overflow_mode must be 'trunc' or 'saturate', and fp_downcast_rounding 'rtne' or 'rtz'")
    if kind is value.dtype:
        return value
    if isinstance(kind, pointer_type):
        return _as_pointer(value, kind)
    data = address_of(value)
    if bitcast:
        if kind.itemsize != value.dtype.itemsize:
            sizes = value.dtype.primitive_bitwidth, kind.primitive_bitwidth
            raise ValueError("Cannot bitcast data-type of size {} to data-type of size {}".format(*sizes))
        return tensor(data != 0 if kind is int1 else np.asarray(data).view(kind.numpy)[()], kind)
    if fp_downcast_rounding and not (kind.kind == value.dtype.kind == 2 and kind.itemsize < value.dtype.itemsize):
        raise ValueError(f"fp_downcast_rounding is only for truncating fp conversions, not {value.dtype} to {kind}")
    if overflow_mode == "saturate" and kind.kind == 1 and value.dtype.kind:
        own = ml_dtypes.finfo(np.float64) if value.dtype.kind == 2 else np.iinfo(data.dtype)
        low, high = max(kind.get_int_min_value(), own.min), min(kind.get_int_max_value(), own.max)
        data = np.clip(data.astype(own.dtype), own.dtype.type(low), own.dtype.type(high))
    data = _toward_zero(data, kind) if fp_downcast_rounding == "rtz" else convert(data, kind)
    if state.survey and kind.itemsize < 8:
        state.survey.see(data, is_float=kind.kind == 2)
    return tensor(data, kind)


@functools.lru_cache(4096, typed=True)
def _beside(value: Any, other: dtype, divides: bool) -> tuple[Any, dtype]:
    """A literal that meets a tensor of type `other`, and the type that they meet in."""
    own = type_of_literal(value)
    if own.kind > other.kind or other.kind == 3:
        kind = common_type(own, other, divides)
    else:
        kind = float32 if divides and other in (float16, bfloat16) else other
    if kind.kind < 2 and not kind.get_int_min_value() <= value <= kind.get_int_max_value():
        raise ValueError(f"Scalar {value} is out of range for type {kind}")
    return literal(value, kind), kind


def meet(first: Any, second: Any, divides: bool = False) -> tuple[Any, Any, dtype]:
    """The data of two operands in their common type."""
    if type(first) is not tensor:
        if type(second) is not tensor:
            return meet(as_tensor(first), as_tensor(second), divides)
        y, x, kind = meet(second, first, divides)
        return x, y, kind
    if type(second) is not tensor:
        y, kind = _beside(second := plain(second), first.dtype, divides)
        y = y if second else literal(second, kind)  # the cache takes -0.0 for 0.0
        return first.data if kind is first.dtype else convert(first.data, kind), y, kind
    kind = first.dtype
    if kind is second.dtype and kind.kind < 3 and not (divides and kind.itemsize == 2):
        return first.data, second.data, kind
    kind = common_type(kind, second.dtype, divides)
    return convert(first.data, kind), convert(second.data, kind), kind


def _moved(pointer: tensor, offset: Any, step: Callable[[Any, Any], Any]) -> tensor:
    offset = as_tensor(offset)
    if offset.dtype.kind > 1:
        raise TypeError(f"invalid operands of type {pointer.dtype} and {offset.dtype}")
    elements = offset.data.astype(np.int64, copy=False)
    if pointer.region is None:
        elements = elements * pointer.dtype.element_ty.itemsize
    return tensor(step(pointer.data, elements), pointer.dtype, pointer.region)


def _arithmetic(function: Callable[[Any, Any], Any], of_booleans: Callable[[Any, Any], Any]) -> Callable[..., tensor]:
    def apply(first: Any, second: Any) -> tensor:
        if type(first) is tensor and first.dtype.kind == 3 and function is not operator.mul:
            return _moved(first, second, function)
        if type(second) is tensor and second.dtype.kind == 3 and function is operator.add:
            return _moved(second, first, function)
        x, y, kind = meet(first, second)
        return computed(function(x, y) if kind.kind else of_booleans(x, y), kind)

    return apply


def divide(first: Any, second: Any) -> tensor:
    x, y, kind = meet(first, second, True)
    return computed(x / y, kind) if kind.kind == 2 else computed(convert(x, float32) / convert(y, float32), float32)


def _floor_divide(first: Any, second: Any) -> tensor:
    """As in C, it rounds toward zero."""
    x, y, kind = meet(first, second, True)
    if kind.kind == 2:
        raise TypeError(f"unexpected type {kind} for //")
    return computed((x - np.fmod(x, y)) // y if kind.kind else x & y, kind)


def _remainder(first: Any, second: Any) -> tensor:
    x, y, kind = meet(first, second, True)
    return computed(np.fmod(x, y).astype(kind.numpy, copy=False), kind)


def _bitwise(function: Callable[[Any, Any], Any]) -> Callable[..., tensor]:
    def apply(first: Any, second: Any) -> tensor:
        x, y, kind = meet(first, second)
        if kind.kind == 2:
            raise TypeError(f"invalid operands of type {kind} for a bitwise operation")
        return computed(function(x, y).astype(kind.numpy, copy=False), kind)

    return apply


def _comparison(function: Callable[[Any, Any], Any]) -> Callable[..., tensor]:
    def apply(first: tensor, second: Any) -> tensor:
        if first.dtype.kind == 3:
            return tensor(function(address_of(first), address_of(as_tensor(second))), int1)
        x, y, _ = meet(first, as_tensor(second))  # so a literal keeps its own type
        return computed(function(x, y), int1)

    return apply


def _reflected(function: Callable[..., tensor]) -> Callable[..., tensor]:
    return lambda second, first: function(first, second)


OPERATIONS = {
    "add": _arithmetic(operator.add, operator.xor),
    "sub": _arithmetic(operator.sub, operator.xor),
    "mul": _arithmetic(operator.mul, operator.and_),
    "truediv": divide,
    "floordiv": _floor_divide,
    "mod": _remainder,
    **{name: _bitwise(getattr(operator, f"__{name}__")) for name in ("and", "or", "xor", "lshift", "rshift")},
}
for _name, _function in OPERATIONS.items():
    setattr(tensor, f"__{_name}__", _function)
    setattr(tensor, f"__r{_name}__", _reflected(_function))
for _name in ("eq", "ne", "lt", "le", "gt", "ge"):
    setattr(tensor, f"__{_name}__", _comparison(getattr(operator, _name)))


def truth(value: Any) -> Any:
    return convert(as_tensor(value).data, int1)


@language(method=True)
def logical_and(first: Any, second: Any) -> tensor:
    return tensor(truth(first) & truth(second), int1)


@language(method=True)
def logical_or(first: Any, second: Any) -> tensor:
    return tensor(truth(first) | truth(second), int1)


def index(value: int) -> tensor:
    return tensor(np.int32(value), int32)
