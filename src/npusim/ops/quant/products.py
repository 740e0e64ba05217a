"""Matrix products of quantised values."""

import functools

import torch

from npusim.errors import require

# This many int8 products sum to at most 2**24, so float32 adds them exactly in any order. `torch._int_mm` would be
# a hundred times slower on a CPU without VNNI instructions.
_EXACT_RUN = 1024


def has_values(tensor: torch.Tensor) -> bool:
    """False while a body serves as its own Meta kernel."""
    return tensor.untyped_storage().device.type != "meta"


def int_matmul(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    """The exact int32 product of int8 matrices, whose batch dimensions broadcast as in `torch.matmul`."""
    require(
        a.dim() >= 2 and b.dim() >= 2 and a.shape[-1] == b.shape[-2],
        f"matrices of shapes {list(a.shape)} and {list(b.shape)} cannot be multiplied",
    )
    if not has_values(a):  # splitting would fix a symbolic size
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


def dequantize(
    sums: torch.Tensor,
    column_scale: torch.Tensor | None,
    row_scale: torch.Tensor | None = None,
    bias: torch.Tensor | None = None,
) -> torch.Tensor:
    """Scale a product, in float32. An integer bias joins the sums, and a floating one the scaled result."""
    late = bias is not None and bias.is_floating_point()
    values = (sums if bias is None or late else sums + bias).float()
    for scale in (column_scale, row_scale):
        values = values if scale is None else values * scale.float()
    return values + bias.float() if bias is not None and late else values
