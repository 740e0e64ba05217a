"""Working through a large tensor in parts whose temporaries stay in the cache."""

from collections.abc import Callable, Sequence
from itertools import repeat

import torch
from torch import Tensor

from npusim.numerics.preconditions import has_values

_BLOCK_PER_THREAD = 1 << 17  # elements whose float32 temporaries stay in a core's cache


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
