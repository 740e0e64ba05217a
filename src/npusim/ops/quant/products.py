"""Matrix products of quantised values."""

import functools

import torch

from npusim.errors import require

# This many int8 products sum to at most 2**24, so float32 adds them exactly in any order. `torch._int_mm` would be
# a hundred times slower on a CPU without VNNI instructions.
_EXACT_RUN = 1024


def int_matmul(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    """The exact int32 product of int8 matrices, whose batch dimensions broadcast as in `torch.matmul`."""
    require(
        a.dim() >= 2 and b.dim() >= 2 and a.shape[-1] == b.shape[-2],
        f"matrices of shapes {list(a.shape)} and {list(b.shape)} cannot be multiplied",
    )
    if a.untyped_storage().device.type == "meta":  # splitting would fix a symbolic size
        return (a.float() @ b.float()).int()
    runs = zip(a.split(_EXACT_RUN, -1), b.split(_EXACT_RUN, -2))
    return functools.reduce(torch.Tensor.add_, ((left.float() @ right.float()).int() for left, right in runs))


def spread(scale: torch.Tensor, block: int, size: int, dim: int = -1) -> torch.Tensor:
    """Repeat each scale along `dim` over its `block` values, `size` in all."""
    require(
        block > 0 and scale.shape[dim] * block >= size,
        f"{scale.shape[dim]} scales for groups of {block} do not cover a dimension of size {size}",
    )
    return scale.index_select(dim, torch.arange(size, device=scale.device) // block)
