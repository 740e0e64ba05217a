"""Reductions, scans and sorting."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from npusim.triton.functions import LIBDEVICE, fdiv, without_bfloat16
from npusim.triton.state import state
from npusim.triton.types import dtype, float32, int32, uint32
from npusim.triton.values import NotScalarError, as_tensor, cast, computed, constant, convert, language, tensor


def _widened(input: tensor) -> Any:
    return convert(input.data, float32) if input.dtype.kind == 2 and input.dtype.itemsize < 4 else input.data


def _reduced(function: np.ufunc, input: tensor, axis: int | None, keep_dims: bool) -> tensor:
    if state.survey and not input.shape and axis is not None:
        raise ValueError("a scalar has no axis to reduce")
    data = _widened(input)
    result = function.reduce(data, constant(axis, "axis"), data.dtype, keepdims=keep_dims)
    return computed(convert(result, input.dtype), input.dtype)


@language(method=True)
def sum_(input: Any, axis: int | None = None, keep_dims: bool = False, dtype: dtype | None = None) -> tensor:
    input = as_tensor(input)
    return _reduced(np.add, cast(input, dtype or int32) if dtype or not input.dtype.kind else input, axis, keep_dims)


@language(method=True)
def xor_sum(input: tensor, axis: int | None = None, keep_dims: bool = False) -> tensor:
    return _reduced(np.bitwise_xor, input, axis, keep_dims)


@language(method=True)
def reduce_or(input: tensor, axis: int | None, keep_dims: bool = False) -> tensor:
    return _reduced(np.bitwise_or, input, axis, keep_dims)


def _extreme(ignoring_nan: np.ufunc, keeping_nan: np.ufunc, position: Callable[..., Any]) -> Callable[..., Any]:
    def find(
        input: tensor,
        axis: int | None = None,
        return_indices: bool = False,
        return_indices_tie_break_left: bool = True,  # the first is a right answer either way
        keep_dims: bool = False,
        propagate_nan: Any = False,
    ) -> Any:
        input = without_bfloat16(input)
        if return_indices:
            places = position(_widened(input), axis, keepdims=keep_dims).astype(np.int32)
            return _reduced(keeping_nan, input, axis, keep_dims), tensor(places, int32)
        input = cast(input, float32) if input.dtype.kind == 2 and input.dtype.itemsize < 4 else input
        found = _reduced(keeping_nan, input, axis, keep_dims)  # which NumPy vectorises
        is_final = getattr(propagate_nan, "value", propagate_nan) or not np.isnan(found.data).any()
        return found if is_final else _reduced(ignoring_nan, input, axis, keep_dims)

    return find


max_ = language("max", method=True)(_extreme(np.fmax, np.maximum, np.argmax))
min_ = language("min", method=True)(_extreme(np.fmin, np.minimum, np.argmin))


@language(method=True)
def argmax(input: tensor, axis: int | None, tie_break_left: bool = True, keep_dims: bool = False) -> tensor:
    return max_(input, axis, True, tie_break_left, keep_dims)[1]


@language(method=True)
def argmin(input: tensor, axis: int | None, tie_break_left: bool = True, keep_dims: bool = False) -> tensor:
    return min_(input, axis, True, tie_break_left, keep_dims)[1]


@language(method=True)
def softmax(x: tensor, dim: int | None = None, keep_dims: bool = False, ieee_rounding: bool = False) -> tensor:
    powers = LIBDEVICE["exp"](x - max_(x, dim or 0, keep_dims=keep_dims))
    return fdiv(powers, sum_(powers, dim or 0, keep_dims), ieee_rounding)


def _scanned(function: np.ufunc, input: tensor, axis: int, reverse: bool) -> tensor:
    data = np.flip(_widened(input), axis) if reverse else _widened(input)
    result = convert(function.accumulate(data, axis, np.float64 if input.dtype.kind == 2 else data.dtype), input.dtype)
    return computed(np.flip(result, axis) if reverse else result, input.dtype)


@language(method=True)
def cumsum(input: tensor, axis: int = 0, reverse: bool = False, dtype: dtype | None = None) -> tensor:
    input = without_bfloat16(input)
    if state.survey and dtype is None and input.dtype.is_bool():
        state.survey.doubt("boolean sum")
    if dtype is None and input.dtype.is_int() and input.dtype.itemsize < 4:
        dtype = int32 if input.dtype.is_int_signed() else uint32
    return _scanned(np.add, cast(input, dtype or input.dtype), axis, reverse)


@language(method=True)
def cumprod(input: tensor, axis: int = 0, reverse: bool = False) -> tensor:
    return _scanned(np.multiply, without_bfloat16(input), axis, reverse)


class _Combiner:
    """Calls a user's function of scalars on whole arrays, unless it branches on their values."""

    def __init__(self, function: Callable[..., Any], inputs: Sequence[tensor]) -> None:
        self._function, self._kinds = function, [each.dtype for each in inputs]
        if len({each.shape for each in inputs}) > 1:
            raise ValueError("all inputs of a reduction or a scan must have the same shape")
        if state.survey:
            scalars = [each.data.flat[0] for each in inputs]
            found = [each.dtype for each in self._call(scalars, scalars)]
            if found != self._kinds:
                raise TypeError(f"combine_fn must return the types of the inputs, {self._kinds}, but returns {found}")

    def _call(self, left: Sequence[Any], right: Sequence[Any]) -> list[tensor]:
        results = self._function(*map(tensor, (*left, *right), self._kinds * 2))
        return list(map(as_tensor, results if isinstance(results, tuple | list) else [results]))

    def __call__(self, left: Sequence[Any], right: Sequence[Any]) -> list[Any]:
        if state.survey:
            return list(left)
        shape = left[0].shape
        try:
            return [np.broadcast_to(each.data, shape) for each in self._call(left, right)]
        except NotScalarError:
            rows = [self._call([x[at] for x in left], [y[at] for y in right]) for at in np.ndindex(shape)]
            return [np.array([each.data for each in column]).reshape(shape) for column in zip(*rows)]


def _as_given(input: Any, arrays: Sequence[Any]) -> Any:
    if type(input) is tensor:
        return input.like(arrays[0])
    return tuple(each.like(data) for each, data in zip(input, arrays))


@language(method=True)
def reduce(input: Any, axis: int | None, combine_fn: Callable[..., Any], keep_dims: bool = False) -> Any:
    inputs = [input] if type(input) is tensor else list(input)
    combine = _Combiner(combine_fn, inputs)
    arrays = [each.data.reshape(-1) if axis is None else np.moveaxis(each.data, axis, 0) for each in inputs]
    while (count := len(arrays[0])) > 1:
        pairs = combine([each[: count - 1 : 2] for each in arrays], [each[1::2] for each in arrays])
        arrays = [np.concatenate((pair, each[count - count % 2 :])) for pair, each in zip(pairs, arrays)]
    kept = () if not keep_dims else tuple(range(len(inputs[0].shape))) if axis is None else axis
    return _as_given(input, [np.expand_dims(each[0], kept)[()] for each in arrays])


@language(method=True)
def associative_scan(input: Any, axis: int, combine_fn: Callable[..., Any], reverse: bool = False) -> Any:
    inputs = [input] if type(input) is tensor else list(input)
    combine, step = _Combiner(combine_fn, inputs), -1 if reverse else 1
    arrays = [np.moveaxis(each.data, axis, 0)[::step].copy() for each in inputs]
    for at in range(1, len(arrays[0])):
        for each, combined in zip(arrays, combine([x[at - 1] for x in arrays], [x[at] for x in arrays])):
            each[at] = combined
    return _as_given(input, [np.moveaxis(each[::step], 0, axis) for each in arrays])


@language(method=True)
def sort(x: tensor, dim: int | None = None, descending: bool = False) -> tensor:
    if dim not in (None, -1, len(x.shape) - 1):
        raise ValueError(f"only the last dimension can be sorted, but dim is {dim}")
    ordered = convert(np.sort(_widened(x)), x.dtype)
    return x.like(ordered[..., ::-1] if descending else ordered)


@language()
def topk(x: tensor, k: int, dim: int | None = None) -> tensor:
    return x.like(sort(x, dim, True).data[..., : constant(k, "k")])


@language(method=True)
def histogram(input: tensor, num_bins: int, mask: tensor | None = None) -> tensor:
    if len(input.shape) != 1 or not input.dtype.is_int():
        raise ValueError(f"histogram only supports a vector of integers, not {input.type}")
    values = input.data.astype(np.int64)
    counted = (values >= 0) & (values < num_bins) & (True if mask is None else as_tensor(mask).data)
    return tensor(np.bincount(values[counted], minlength=num_bins).astype(np.int32), int32)
