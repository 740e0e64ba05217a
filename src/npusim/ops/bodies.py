"""Ways to build an operator's body out of a simpler function."""

import functools
from collections.abc import Callable, Sequence
from itertools import repeat
from typing import Any

import torch
from torch import Tensor

from npusim.ops.registry import first_paragraph

_BLOCK_PER_THREAD = 1 << 17  # elements whose float32 temporaries stay in a core's cache


def has_values(tensor: Tensor) -> bool:
    """False when a body is serving as the Meta kernel."""
    return tensor.untyped_storage().device.type != "meta"


def blocks(dim: int, x: Tensor, *others: Tensor) -> list[tuple[Tensor, ...]]:
    """Matching parts of tensors that broadcast to `x` except along `dim`, which is left whole.

    Temporaries the size of a large tensor cost more in memory traffic than the arithmetic does.
    """
    budget = _BLOCK_PER_THREAD * torch.get_num_threads()
    if not has_values(x) or x.numel() <= 2 * budget or x.dim() == 1:
        return [(x, *others)]
    axis = max((axis for axis in range(-x.dim(), 0) if axis != dim % x.dim() - x.dim()), key=x.size)
    parts = x.split(max(1, budget * x.shape[axis] // x.numel()), axis)
    matching = (
        other.split(parts[0].shape[axis], axis) if other.dim() >= -axis and other.shape[axis] > 1 else repeat(other)
        for other in others
    )
    return list(zip(parts, *matching))


def blockwise(
    function: Callable[..., Tensor],
    shape: Sequence[int],
    dim: int,
    x: Tensor,
    *others: Tensor,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """`function(x, *others)`, which has this shape and mixes values only along `dim`, a block at a time.

    The result is in `dtype`, by default that of `x`.
    """
    dtype = dtype or x.dtype
    if dtype.itemsize > 2 or len(parts := blocks(dim, x, *others)) == 1:
        return function(x, *others).to(dtype)
    result = x.new_empty(shape, dtype=dtype)
    for (_, target), part in zip(blocks(dim, x, result), parts):
        target.copy_(function(*part))
    return result


def on_copies(body: Callable[..., Any], *written: str) -> Callable[..., tuple[Any, ...]]:
    """The `_functional` form of a body: it writes into copies of these arguments and appends them to its results."""

    @functools.wraps(body)
    def functional(**arguments: Any) -> tuple[Any, ...]:
        copies = {name: arguments[name].clone(memory_format=torch.contiguous_format) for name in written}
        results = body(**arguments | copies)
        return *((results,) if isinstance(results, Tensor) else results or ()), *copies.values()

    listed = ", ".join(f"`{name}`" for name in written)
    functional.__doc__ = f"{first_paragraph(body)} This form writes into copies of {listed}, which it returns last."
    return functional


def from_fields(record: type) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Turn a function of one dataclass into a body whose arguments are the fields, for very long schemas."""

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def body(**arguments: Any) -> Any:
            return function(record(**arguments))

        body.__wrapped__ = record  # what `inspect.signature` reports
        return body

    return decorate
