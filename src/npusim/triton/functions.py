"""Functions of each element: the language's own, and libdevice's."""

import enum
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from npusim.triton.types import bfloat16, dtype, float32, float64, int1, int32, plain
from npusim.triton.values import OPERATIONS, as_tensor, cast, computed, convert, divide, language, meet, tensor

LIBDEVICE: dict[str, Any] = {}


class PropagateNan(enum.Enum):
    NONE = 0
    ALL = 0xFFFF


def _of_floats(name: str, function: Callable[..., Any], result: dtype | None = None) -> Callable[..., tensor]:
    """It computes in float32 and rounds once."""

    def apply(x: Any, *others: Any) -> tensor:
        operands = [as_tensor(x)]
        kind = operands[0].dtype
        for other in others:
            kind = meet(tensor(np.zeros((), kind.numpy), kind), other)[2]
            operands.append(as_tensor(other))
        if kind.kind != 2:
            raise ValueError(f"Expected dtype ['bf16', 'fp16', 'fp32'] for {name} but got {kind}")
        wide = float64 if kind is float64 else float32
        data = function(*[convert(each.data, wide) for each in operands])
        return computed(convert(data, result or kind), result or kind)

    apply.__name__ = name
    return apply


def _by_torch(function: Callable[..., torch.Tensor]) -> Callable[..., Any]:
    return lambda x: function(torch.from_numpy(np.array(x))).numpy()[()]


def _gamma(x: Any) -> Any:
    sign = np.where((x < 0) & (np.floor(x) % 2 == 1), -1, 1)
    return sign * np.exp(_by_torch(torch.lgamma)(x.astype(np.float64)))


def _divide_toward_zero(x: Any, y: Any) -> Any:
    exact = x.astype(np.float64) / y
    nearest = exact.astype(np.float32)
    return np.where(np.abs(nearest) > np.abs(exact), np.nextafter(nearest, np.float32(0)), nearest)


_STANDARD: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in ("exp", "exp2", "log", "log2", "cos", "sin", "sqrt", "floor")},
    "sqrt_rn": np.sqrt,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "erf": _by_torch(torch.erf),
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "div_rn": np.divide,
    "fma": lambda x, y, z: x.astype(np.float64) * y + z,
}
_FURTHER: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in ("tan", "tanh", "sinh", "cosh", "log1p", "log10", "expm1", "hypot")},
    **{name: getattr(np, name) for name in ("copysign", "fmod", "trunc", "rint")},
    **{f"a{name}": getattr(np, f"arc{name}") for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh", "tan2")},
    **{name: _by_torch(getattr(torch, name)) for name in ("erfinv", "lgamma")},
    "cyl_bessel_i0": _by_torch(torch.i0),
    "gamma": _gamma,
    "reciprocal": np.reciprocal,
    "relu": lambda x: np.maximum(x, 0),
    "nearbyint": np.rint,
    "round": lambda x: np.trunc(x.astype(np.float64) + np.copysign(0.5, x)),
    "pow": np.power,
    "ldexp": lambda x, exponent: np.ldexp(x, exponent.astype(np.int32)),
    "ilogb": lambda x: np.floor(np.log2(np.abs(x).astype(np.float64))),
    "div_rz": _divide_toward_zero,
    "fast_dividef": np.divide,
    "fast_expf": np.exp,
}
_TESTS = {"isnan": np.isnan, "isinf": np.isinf, "isfinited": np.isfinite, "finitef": np.isfinite, "signbit": np.signbit}

for _name, _function in _STANDARD.items():
    LIBDEVICE[_name] = language(_name, method=True)(_of_floats(_name, _function))
LIBDEVICE |= {name: _of_floats(name, function) for name, function in _FURTHER.items()}
LIBDEVICE |= {name: _of_floats(name, function, int1) for name, function in _TESTS.items()}


def _nextafter(x: Any, y: Any) -> tensor:
    first, second, kind = meet(x, y)
    return computed(np.nextafter(first, second), kind)


@language(method=True)
def abs_(x: Any) -> tensor:
    x = as_tensor(x)
    return computed(np.abs(x.data), x.dtype)


@language(method=True)
def ceil(x: Any) -> tensor:
    x = as_tensor(x)
    return x if x.dtype.kind == 1 else _of_floats("ceil", np.ceil)(x)


@language()
def fdiv(x: Any, y: Any, ieee_rounding: bool = False) -> tensor:
    """Division here is always rounded as IEEE's."""
    if not (as_tensor(x).dtype.is_floating() and as_tensor(y).dtype.is_floating()):
        raise TypeError("both operands of fdiv must have floating scalar type")
    first, second, kind = meet(x, y)
    return cast(divide(tensor(first, kind), tensor(second, kind)), kind)


@language()
def umulhi(x: Any, y: Any) -> tensor:
    first, second, kind = meet(x, y)
    if kind.kind != 1 or kind.itemsize < 4:
        raise ValueError(f"Expected dtype ['int32', 'int64', 'uint32', 'uint64'] for umulhi but got {kind}")
    unsigned = f"u{kind.itemsize}"
    left, right = (
        each.astype(unsigned).astype(np.uint64 if kind.itemsize == 4 else object) for each in (first, second)
    )
    return computed(np.array(left * right >> 8 * kind.itemsize).astype(unsigned).astype(kind.numpy)[()], kind)


LIBDEVICE |= {"abs": abs_, "ceil": ceil, "fdiv": fdiv, "umulhi": umulhi, "nextafter": _nextafter}
LIBDEVICE["float_as_int"] = lambda x: cast(x, int32, bitcast=True)


def without_bfloat16(value: Any) -> tensor:
    value = as_tensor(value)
    return cast(value, float32) if value.dtype is bfloat16 else value


def _extreme(x: Any, y: Any, propagate_nan: PropagateNan, functions: tuple[Any, Any]) -> tensor:
    first, second, kind = meet(without_bfloat16(x), without_bfloat16(y))
    return computed(functions[PropagateNan(plain(propagate_nan)) is PropagateNan.ALL](first, second), kind)


@language()
def minimum(x: Any, y: Any, propagate_nan: PropagateNan = PropagateNan.NONE) -> tensor:
    return _extreme(x, y, propagate_nan, (np.fmin, np.minimum))


@language()
def maximum(x: Any, y: Any, propagate_nan: PropagateNan = PropagateNan.NONE) -> tensor:
    return _extreme(x, y, propagate_nan, (np.fmax, np.maximum))


@language()
def clamp(x: Any, min: Any, max: Any, propagate_nan: PropagateNan = PropagateNan.NONE) -> tensor:
    result = minimum(maximum(x, min, propagate_nan), max, propagate_nan)
    if not result.dtype.is_floating():
        raise TypeError(f"Unexpected dtype {result.dtype}. Only floating point clamp is supported")
    return result


@language(method=True)
def cdiv(x: Any, div: Any) -> Any:
    x, div = plain(x), plain(div)
    if type(x) is not tensor and type(div) is not tensor:
        return math.ceil(x / div) if isinstance(x, float) or isinstance(div, float) else -(-x // div)
    if as_tensor(x).dtype.is_floating() or as_tensor(div).dtype.is_floating():
        return cast(ceil(divide(x, div)), as_tensor(x).dtype)
    return (x + (div - 1)) // div


def _named_operation(name: str) -> None:
    language(name)(lambda x, y, sanitize_overflow=True: OPERATIONS[name](x, y))


for _name in ("add", "sub", "mul"):
    _named_operation(_name)
