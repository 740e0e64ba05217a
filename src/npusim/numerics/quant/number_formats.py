"""The narrow number formats: how a schema names them, and their encodings."""

import functools
import math
from dataclasses import dataclass

import torch

from npusim.numerics import dtypes
from npusim.numerics.preconditions import has_values
from npusim.numerics.quant.packing import pack_int4, pack_nibbles, unpack_int4, unpack_nibbles
from npusim.target.errors import require


@dataclass(frozen=True, eq=False, repr=False)
class NumberFormat:
    """`storage` is the dtype of the tensors that hold the format, `per_item` values to an element."""

    name: str
    storage: torch.dtype
    highest: float
    per_item: int = 1

    def __repr__(self) -> str:
        return self.name

    @functools.cached_property
    def is_integer(self) -> bool:
        return "int" in self.name

    @functools.cached_property
    def code(self) -> "TypeCode":
        """What names the format in an operator call."""
        return next(code for code, kind in _FORMATS.items() if kind is self)

    @functools.cached_property
    def lowest(self) -> float:
        if self.name.startswith("uint"):
            return 0
        return -self.highest - 1 if self.is_integer else -self.highest


INT4 = NumberFormat("int4", torch.int32, 7, 8)
INT8 = NumberFormat("int8", torch.int8, 127)
UINT8 = NumberFormat("uint8", torch.uint8, 255)
INT16 = NumberFormat("int16", torch.int16, 2**15 - 1)
INT32 = NumberFormat("int32", torch.int32, 2**31 - 1)
E4M3 = NumberFormat("float8_e4m3fn", torch.float8_e4m3fn, 448.0)
E5M2 = NumberFormat("float8_e5m2", torch.float8_e5m2, 57344.0)
HIFLOAT8 = NumberFormat("hifloat8", torch.uint8, 32768.0)
E2M1 = NumberFormat("float4_e2m1fn_x2", torch.uint8, 6.0, 2)
E1M2 = NumberFormat("float4_e1m2fn_x2", torch.uint8, 1.75, 2)
E8M0 = NumberFormat("float8_e8m0fnu", torch.uint8, 2.0**127)

FLOAT8 = (E5M2, E4M3)
FLOAT4 = (E2M1, E1M2)
BYTE_FORMATS = (INT8, HIFLOAT8, *FLOAT8)

# torch.int4 is only a placeholder, which no tensor can use.
_CANN_CODES = {
    code: getattr(torch, name)
    for name, code in dtypes.CANN_TYPES.items()
    if code != dtypes.INT4 and hasattr(torch, name)
}
_FORMATS: dict[int | torch.dtype, NumberFormat] = {
    dtypes.INT4: INT4,
    dtypes.HIFLOAT8: HIFLOAT8,
    dtypes.FLOAT4_E1M2FN_X2: E1M2,
    torch.quint4x2: INT4,
    torch.int8: INT8,
    torch.qint8: INT8,
    torch.uint8: UINT8,
    torch.quint8: UINT8,
    torch.int16: INT16,
    torch.int32: INT32,
    torch.qint32: INT32,
    torch.float8_e4m3fn: E4M3,
    torch.float8_e5m2: E5M2,
    torch.float8_e8m0fnu: E8M0,
    torch.float4_e2m1fn_x2: E2M1,
}

TypeCode = int | torch.dtype


def named_type(code: TypeCode) -> TypeCode:
    """The torch dtype that an `int` argument names, in torch's numbering or CANN's; else the code itself."""
    return code if isinstance(code, torch.dtype) else dtypes.SCALAR_TYPES.get(code) or _CANN_CODES.get(code, code)


def format_named(code: TypeCode) -> NumberFormat | None:
    """The narrow format that a dtype or code names. None for float16 and other plain types."""
    return _FORMATS.get(named_type(code))


def _hifloat8_magnitude(code: int) -> float:
    """After the sign, a prefix gives the width of the exponent, which is a sign and a magnitude with a hidden one."""
    if code < 8:
        return 2.0 ** (code - 23) if code else 0.0
    width = (code >> 5) + 1 if code >= 32 else code >> 4
    mantissa_bits = min(3, 5 - width)
    exponent = 0
    if width:
        field, top = code >> mantissa_bits, 1 << width - 1
        exponent = (top + field % top) * (-1 if field & top else 1)
    return 2.0**exponent * (1 + code % (1 << mantissa_bits) / (1 << mantissa_bits))


_HIFLOAT8_INFINITY, _HIFLOAT8_NAN = 0x6F, 0x80
# No format here has over three mantissa bits. So after a float32's fourth, it matters only whether any bit is set.
_STICKY = 18


@functools.cache
def _magnitudes(kind: NumberFormat) -> tuple[float, ...]:
    """The value of each code whose sign bit is clear, for the formats that torch cannot convert."""
    if kind is HIFLOAT8:
        return tuple(map(_hifloat8_magnitude, range(128)))
    return (0, 0.5, 1, 1.5, 2, 3, 4, 6) if kind is E2M1 else tuple(code / 4 for code in range(8))


def _nearest_codes(values: torch.Tensor, kind: NumberFormat, rounding: str) -> torch.Tensor:
    magnitudes = _magnitudes(kind)
    grid, codes = torch.tensor(magnitudes, dtype=torch.float32).sort()
    size, negative = values.abs().nan_to_num(0.0).contiguous(), values.signbit()
    below = (torch.bucketize(size, grid, right=True) - 1).clamp(0, len(magnitudes) - 2)
    low, high = grid[below], grid[below + 1]
    if rounding == "floor":
        up = torch.where(negative, size > low, size >= high)
    else:
        middle = (low + high) / 2
        up = size >= middle if rounding == "round" else (size > middle) | (size == middle) & (below % 2 == 1)
    nearest = (codes[below + up] + negative * len(magnitudes)).to(torch.uint8)
    if kind is HIFLOAT8:  # it has one zero; the other pattern is its NaN
        return nearest.masked_fill(nearest == _HIFLOAT8_NAN, 0).masked_fill(values.isnan(), _HIFLOAT8_NAN)
    return nearest.masked_fill(values.isnan(), 0)


@functools.cache
def _code_table(kind: NumberFormat, rounding: str) -> torch.Tensor:
    """The code for each float32 whose bits are clear below `_STICKY`, indexed by its other bits."""
    return _nearest_codes((torch.arange(1 << 32 - _STICKY) << _STICKY).int().view(torch.float32), kind, rounding)


def _look_up_codes(values: torch.Tensor, kind: NumberFormat, rounding: str) -> torch.Tensor:
    if not has_values(values):
        return values.new_empty(values.shape, dtype=torch.uint8)
    bits, low = values.reshape(-1).view(torch.int32), (1 << _STICKY) - 1
    index = (bits & low).add_(low).bitwise_or_(bits).bitwise_right_shift_(_STICKY).bitwise_and_((1 << 32 - _STICKY) - 1)
    return _code_table(kind, rounding).index_select(0, index).view(values.shape)


def round_to_integer(values: torch.Tensor, rounding: str = "rint") -> torch.Tensor:
    """`rint` sends a tie to the even neighbour and `round` sends it away from zero."""
    if rounding == "round":
        whole = values.trunc()
        return torch.where((values - whole).abs() == 0.5, whole + values.sign(), values.round())
    functions = {"rint": torch.round, "floor": torch.floor, "ceil": torch.ceil, "trunc": torch.trunc}
    require(rounding in functions, f"round_mode must be one of {['round', *functions]}, but is {rounding!r}")
    return functions[rounding](values)


def store_integers_(whole: torch.Tensor, kind: NumberFormat) -> torch.Tensor:
    """Saturate whole numbers, overwriting them, and store them."""
    whole.nan_to_num_(0.0).clamp_(kind.lowest, kind.highest)
    return pack_int4(whole) if kind is INT4 else whole.to(kind.storage)


def encode(
    values: torch.Tensor, kind: NumberFormat, rounding: str | None = None, saturate: bool = True
) -> torch.Tensor:
    """Round to the format, by default in its usual mode, and store it: four-bit values packed along the last axis.

    Integers saturate, and take NaN as zero. Floats saturate unless told to overflow as a plain cast does.
    """
    rounding = rounding or ("round" if kind is HIFLOAT8 else "rint")
    values = values.double() if kind is INT32 else values.float()
    if kind.is_integer:
        return store_integers_(round_to_integer(values, rounding), kind)
    if kind is E8M0:
        return (values.view(torch.int32) >> 23).to(torch.uint8)
    if kind is HIFLOAT8 and rounding == "hybrid":
        raise NotImplementedError("npusim does not simulate HiFloat8's round_mode 'hybrid'; use 'round'.")
    modes = ["rint"] if kind in FLOAT8 else ["round"] if kind is HIFLOAT8 else ["rint", "round", "floor"]
    require(rounding in modes, f"round_mode must be one of {modes} for {kind}, but is {rounding!r}")
    if saturate:
        values = values.clamp(kind.lowest, kind.highest)
    if kind in FLOAT8:
        return values.to(kind.storage)
    codes = _look_up_codes(values, kind, rounding)
    return codes if kind is HIFLOAT8 else pack_nibbles(codes)


def values_of(stored: torch.Tensor, kind: NumberFormat | None, dim: int = -1) -> torch.Tensor:
    """The float32 values of a tensor that holds `kind`, packed along `dim` if four-bit."""
    if kind is INT4:
        return unpack_int4(stored, dim).float()
    if kind is None or kind.is_integer:
        return stored.float()
    if kind in FLOAT4:
        codes = unpack_nibbles(stored, dim)
    else:
        require(stored.dtype.itemsize == 1, f"a tensor of {kind} must have one-byte elements, but is {stored.dtype}")
        if kind is not HIFLOAT8:
            return stored.view(torch.float8_e8m0fnu if kind is E8M0 else kind.storage).float()
        codes = stored.view(torch.uint8)
    table = [*_magnitudes(kind), *(-float(size) for size in _magnitudes(kind))]
    if kind is HIFLOAT8:
        table[_HIFLOAT8_INFINITY], table[_HIFLOAT8_INFINITY + 128], table[_HIFLOAT8_NAN] = math.inf, -math.inf, math.nan
    values = torch.tensor(table, dtype=torch.float32, device=stored.device).index_select(0, codes.flatten().int())
    return values.view(codes.shape)
