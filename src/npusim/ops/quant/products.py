"""Matrix products of quantised values."""

import torch

from npusim.errors import require


def int_matmul(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    """The exact int32 product of int8 matrices, whose batch dimensions broadcast as in `torch.matmul`."""
    require(
        a.dim() >= 2 and b.dim() >= 2 and a.shape[-1] == b.shape[-2],
        f"matrices of shapes {list(a.shape)} and {list(b.shape)} cannot be multiplied",
    )
    batch = torch.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    shape = (*batch, a.shape[-2], b.shape[-1])
    if a.untyped_storage().device.type == "meta" or 0 in (*shape, a.shape[-1]):
        return a.new_zeros(shape, dtype=torch.int32)
    if b.dim() == 2:
        return _int_mm(a.flatten(0, -2), b).view(shape)
    left, right = (matrix.expand(*batch, -1, -1).flatten(0, -3) for matrix in (a, b))
    return torch.stack([_int_mm(*pair) for pair in zip(left, right)]).view(shape)


def _int_mm(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    return torch._int_mm(_dense(a), _dense(b))


def _dense(matrix: torch.Tensor) -> torch.Tensor:
    """The kernel reads strides as leading dimensions, even where a size of one makes them arbitrary."""
    rows, columns = matrix.shape
    if matrix.stride() == (columns, 1) or (matrix.stride() == (1, rows) and min(rows, columns) > 1):
        return matrix
    return matrix.clone(memory_format=torch.contiguous_format)


def spread(scale: torch.Tensor, block: int, size: int, dim: int = -1) -> torch.Tensor:
    """Repeat each scale along `dim` over its `block` values, `size` in all."""
    require(
        block > 0 and scale.shape[dim] * block >= size,
        f"{scale.shape[dim]} scales for groups of {block} do not cover a dimension of size {size}",
    )
    return scale.index_select(dim, torch.arange(size, device=scale.device) // block)
