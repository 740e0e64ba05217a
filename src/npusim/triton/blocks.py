"""Making blocks, rearranging them, and multiplying them."""

import functools
from collections.abc import Sequence
from typing import Any

import ml_dtypes
import numpy as np

from npusim.triton.state import MOST_ELEMENTS, running, state
from npusim.triton.types import bfloat16, dtype, float16, float32, float64, int8, int32, plain
from npusim.triton.values import (
    address_of,
    as_tensor,
    cast,
    computed,
    constant,
    convert,
    index,
    language,
    literal,
    meet,
    tensor,
    truth,
)


def sizes_of(shape: Sequence[Any]) -> tuple[int, ...]:
    """Of `(2, 3)`, `[2, 3]` or, from `*shape`, either inside a tuple."""
    if len(shape) == 1 and isinstance(plain(shape[0]), tuple | list):
        shape = plain(shape[0])
    return tuple([int(constant(size, "a shape's element")) for size in shape])


def _axis(axis: Any) -> int:
    if constant(axis, "axis") not in (0, 1, 2):
        raise ValueError(f"axis must be 0, 1, or 2 but got {axis}")
    return axis


@language()
def program_id(axis: int) -> tensor:
    return index(0 * _axis(axis) if state.survey else running().program[axis])


@language()
def num_programs(axis: int) -> tensor:
    return index(1 + 0 * _axis(axis) if state.survey else running().grid[axis])


@functools.lru_cache(256)
def _range(start: int, end: int) -> tensor:
    if not 0 < end - start <= MOST_ELEMENTS:
        raise ValueError(f"arange's end must be greater than its start, by {MOST_ELEMENTS} at most: {start}, {end}")
    return tensor(np.arange(start, end, dtype=np.int32), int32)


@language()
def arange(start: int, end: int) -> tensor:
    start, end = plain(start), plain(end)
    if not isinstance(start, int) or not isinstance(end, int):
        raise ValueError("arange's arguments must be of type tl.constexpr")
    return _range(start, end)


@language()
def full(shape: Sequence[int], value: Any, dtype: dtype) -> tensor:
    if type(value) is tensor and value.numel != 1:
        raise ValueError("full takes only a scalar value")
    item = cast(value, dtype).data.reshape(()) if type(value) is tensor else literal(plain(value), dtype)
    return broadcast_to(tensor(item, dtype), sizes_of([shape]))


@language()
def zeros(shape: Sequence[int], dtype: dtype) -> tensor:
    return full(shape, 0, dtype)


@language()
def zeros_like(input: tensor) -> tensor:
    return full(input.shape, 0, input.dtype)


@language(method=True)
def broadcast_to(input: Any, *shape: Any) -> tensor:
    input = as_tensor(input)
    data = np.broadcast_to(input.data, sizes_of(shape))
    if state.survey:
        state.survey.see(data)
    return input.like(data)


@language()
def broadcast(input: Any, other: Any) -> tuple[tensor, tensor]:
    shape = np.broadcast_shapes(as_tensor(input).shape, as_tensor(other).shape)
    return broadcast_to(input, shape), broadcast_to(other, shape)


@language("reshape", "view", method=True)
def reshape(input: tensor, *shape: Any, can_reorder: bool = False) -> tensor:
    """Keeping the order is always allowed."""
    if min(sizes := sizes_of(shape), default=1) < 1:
        raise ValueError(f"a block's sizes must be positive, but are {sizes}")
    return input.like(input.data.reshape(sizes))


@language(method=True)
def ravel(x: tensor, can_reorder: bool = False) -> tensor:
    return x.like(x.data.reshape(-1))


@language(method=True)
def item(input: tensor) -> tensor:
    return input.like(input.data.reshape(())[()])


@language(method=True)
def expand_dims(input: Any, axis: Any) -> tensor:
    input = as_tensor(input)
    return input.like(np.expand_dims(input.data, sizes_of([axis])))


@language(method=True)
def permute(input: tensor, *dims: Any) -> tensor:
    return input.like(input.data.transpose(sizes_of(dims)))


@language(method=True)
def trans(input: tensor, *dims: Any) -> tensor:
    return permute(input, *dims) if dims else input.like(input.data.swapaxes(-1, -2))


@language()
def cat(input: tensor, other: tensor, can_reorder: bool = False) -> tensor:
    if not can_reorder or len(input.shape) != 1 or input.dtype is not other.dtype:
        raise ValueError("`cat` takes two vectors of one type, and needs can_reorder=True")
    return tensor(np.concatenate((input.data, other.data)), input.dtype)


@language()
def join(a: Any, b: Any) -> tensor:
    x, y, kind = meet(a, b)
    return tensor(np.stack(np.broadcast_arrays(x, y), -1), kind)


@language()
def interleave(a: Any, b: Any) -> tensor:
    pairs = join(a, b)
    return pairs.like(pairs.data.reshape(*pairs.shape[:-2], -1))


@language(method=True)
def split(a: tensor) -> tuple[tensor, tensor]:
    if a.shape[-1:] != (2,):
        raise ValueError(f"split needs a last dimension of 2, but the shape is {list(a.shape)}")
    return a.like(a.data[..., 0][()]), a.like(a.data[..., 1][()])


@language(method=True)
def flip(x: tensor, dim: int | None = None) -> tensor:
    return x.like(np.flip(x.data, -1 if dim is None else dim))


@language(method=True)
def gather(src: tensor, index: tensor, axis: int) -> tensor:
    others = [
        list(each.shape[: axis % len(src.shape)] + each.shape[axis % len(src.shape) + 1 :]) for each in (src, index)
    ]
    if not index.dtype.is_int() or others[0] != others[1]:
        raise ValueError(f"index must hold integers and match src outside the axis, but is {index.type} for {src.type}")
    return src.like(np.take_along_axis(src.data, np.clip(index.data, 0, src.shape[axis] - 1), axis))


@language()
def where(condition: Any, x: Any, y: Any) -> tensor:
    if type(x) is tensor and x.dtype.is_ptr():
        if x.dtype is not as_tensor(y).dtype:
            raise TypeError(f"invalid operands of type {x.dtype} and {as_tensor(y).dtype}")
        if x.region is y.region:
            return x.like(np.where(truth(condition), x.data, y.data)[()])
        return tensor(np.where(truth(condition), address_of(x), address_of(y))[()], x.dtype)
    first, second, kind = meet(x, y)
    return computed(np.where(truth(condition), first, second)[()], kind)


@language()
def swizzle2d(i: Any, j: Any, size_i: Any, size_j: Any, size_g: Any) -> tuple[tensor, tensor]:
    """Row-major order becomes column-major within each group of `size_g` rows."""
    position, per_group = as_tensor(i) * size_j + j, size_g * size_j
    first_row, within = position // per_group * size_g, position % per_group
    rows = where(size_i - first_row < size_g, size_i - first_row, size_g)
    return first_row + within % rows, within // rows


def _accumulated(product: Any, acc: tensor | None, kind: dtype) -> tensor:
    if state.survey:
        state.survey.uses.add("dot")
        if kind is float64:
            state.survey.see(product, is_float=True)
    if acc is not None:
        if acc.shape != product.shape or acc.dtype is not kind:
            raise TypeError(f"acc must be {kind}{list(product.shape)}, but is {acc.type}")
        product += acc.data
    return tensor(convert(product, kind), kind)


@language()
def dot(
    input: tensor,
    other: tensor,
    acc: tensor | None = None,
    input_precision: str | None = None,
    allow_tf32: bool | None = None,
    max_num_imprecise_acc: int | None = None,
    out_dtype: dtype = float32,
) -> tensor:
    """The precisions and `max_num_imprecise_acc` only allow a coarser product. This one is always in float32."""
    if allow_tf32:
        raise ValueError("allow_tf32 is not supported as 'True'; leave it out")
    if input_precision not in (None, "ieee", "hf32", "tf32"):
        raise ValueError(f"input_precision must be 'ieee' or 'hf32', but is {input_precision!r}")
    if input.dtype is not other.dtype and not (input.dtype.is_fp8() and other.dtype.is_fp8()):
        raise TypeError(f"Both operands must be same dtype. Got {input.dtype} and {other.dtype}")
    fits = len(input.shape) in (2, 3) and (*input.shape[:-2], input.shape[-1]) == other.shape[:-1]
    if not fits:
        raise ValueError(f"shapes {list(input.shape)} and {list(other.shape)} are not compatible for matmul")
    if input.dtype.is_int():
        if input.dtype is not int8:
            raise TypeError(f"of the integers, dot takes only int8, not {input.dtype}")
        return _accumulated(
            (input.data.astype(np.float64) @ other.data.astype(np.float64)).astype(np.int32), acc, int32
        )
    if out_dtype is bfloat16:
        raise ValueError("out_dtype=bfloat16 is unsupported. Use float32 and cast the result")
    wide = float64 if input.dtype is float64 else float32
    kind = float16 if out_dtype is float16 and input.dtype not in (bfloat16, float32, float64) else wide
    return _accumulated(convert(input.data, wide) @ convert(other.data, wide), acc, kind)


_SCALED_FORMATS = {"e4m3": ml_dtypes.float8_e4m3fn, "e5m2": ml_dtypes.float8_e5m2, "e2m1": ml_dtypes.float4_e2m1fn}


def _dequantised(operand: tensor, scale: tensor | None, format: str, k_pack: bool, k_axis: int) -> Any:
    data = operand.data
    if format == "e2m1":
        axis = k_axis if k_pack else -3 - k_axis
        data = np.moveaxis(data.view(np.uint8), axis, -1)
        data = np.moveaxis(np.stack((data & 15, data >> 4), -1).reshape(*data.shape[:-1], -1), -1, axis)
    if format not in (*_SCALED_FORMATS, "bf16", "fp16"):
        raise ValueError(f"Invalid float format: {format}.")
    values = data.view(_SCALED_FORMATS.get(format, bfloat16.numpy if format == "bf16" else np.float16)).astype(
        np.float32
    )
    if scale is None:
        return values
    exponents = scale.data.astype(np.float32) - (0 if scale.dtype is int8 else 127)  # int8 holds them unbiased
    factors = np.exp2(exponents if k_axis == -1 else exponents.swapaxes(-1, -2))
    return values * np.repeat(factors, values.shape[k_axis] // factors.shape[k_axis], k_axis)


@language()
def dot_scaled(
    lhs: tensor,
    lhs_scale: tensor | None,
    lhs_format: str,
    rhs: tensor,
    rhs_scale: tensor | None,
    rhs_format: str,
    acc: tensor | None = None,
    fast_math: bool = False,
    lhs_k_pack: bool = True,
    rhs_k_pack: bool = True,
    out_dtype: dtype = float32,
) -> tensor:
    if out_dtype is not float32:
        raise ValueError(f"Only float32 is supported for out_dtype, not {out_dtype}")
    left = _dequantised(lhs, lhs_scale, lhs_format, lhs_k_pack, -1)
    return _accumulated(left @ _dequantised(rhs, rhs_scale, rhs_format, rhs_k_pack, -2), acc, float32)
