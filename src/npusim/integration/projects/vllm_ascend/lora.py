"""Low-rank adapters, chosen for each row (`bgmv`) or for each run of rows (`sgmv`). An index of -1 means none."""

from collections.abc import Iterator

import torch
from torch import Tensor

from npusim.integration.adapters import adapter
from npusim.numerics.preconditions import has_values, require_range, require_shape, require_values, require_within
from npusim.ops.matmul.experts import float_product

_SHAPES = "x[T,K] weight[_,_,K]|[_,1,_,K] y[T,_]"


def _products(x: Tensor, weight: Tensor, indices: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """For each adapter in use, its rows and their product with it."""
    require_within("the indices", indices, -1, weight.shape[0])
    for index in indices[indices >= 0].unique().tolist() if has_values(x) else ():
        rows = (indices == index).nonzero()[:, 0]
        yield rows, float_product(x[rows], weight[index].flatten(0, -2).T)


def _by_row(lora_indices: Tensor, seq_len: Tensor, rows: int) -> Tensor:
    """The runs may end before the rows do."""
    require_shape("seq_len", seq_len, *lora_indices.shape)
    if not has_values(seq_len):
        return lora_indices
    fits = (seq_len >= 0).all() and seq_len.sum() <= rows
    require_values(fits, f"seq_len must add up to at most the {rows} rows of x, but is {seq_len.tolist()}")
    return torch.repeat_interleave(lora_indices, seq_len)


@adapter(
    "_C_ascend::bgmv_shrink(Tensor! x, Tensor! weight, Tensor! indices, Tensor! y, float scale) -> ()",
    shapes=f"{_SHAPES} indices[T]",
)
def bgmv_shrink(x: Tensor, weight: Tensor, indices: Tensor, y: Tensor, scale: float) -> None:
    """Adds `scale * x @ weight.T` to `y`."""
    require_shape("y", y, None, weight.shape[-2])
    for rows, product in _products(x, weight, indices):
        y[rows] = (y[rows] + product * scale).to(y.dtype)


@adapter(
    """_C_ascend::bgmv_expand(Tensor! x, Tensor! weight, Tensor! indices, Tensor! y, int slice_offset, int slice_size)
    -> Tensor""",
    shapes=f"{_SHAPES} indices[T]",
)
def bgmv_expand(x: Tensor, weight: Tensor, indices: Tensor, y: Tensor, slice_offset: int, slice_size: int) -> Tensor:
    """Adds `x @ weight.T` to `slice_size` columns of `y`."""
    require_range("slice_size", slice_size, 0, y.shape[1])
    require_range("slice_offset", slice_offset, 0, y.shape[1] - slice_size)
    bgmv_shrink(x, weight, indices, y.narrow(1, slice_offset, slice_size), 1)
    return y


@adapter(
    """_C_ascend::sgmv_shrink(Tensor! x, Tensor! weight, Tensor! lora_indices, Tensor! seq_len, Tensor! y, float scale)
    -> ()""",
    shapes=f"{_SHAPES} lora_indices[_]",
)
def sgmv_shrink(x: Tensor, weight: Tensor, lora_indices: Tensor, seq_len: Tensor, y: Tensor, scale: float) -> None:
    """`bgmv_shrink` for runs of rows."""
    bgmv_shrink(x, weight, _by_row(lora_indices, seq_len, x.shape[0]), y, scale)


@adapter(
    """_C_ascend::sgmv_expand(Tensor! x, Tensor! weight, Tensor! lora_indices, Tensor! seq_len, Tensor! y,
    int slice_offset, int slice_size) -> Tensor""",
    shapes=f"{_SHAPES} lora_indices[_]",
)
def sgmv_expand(
    x: Tensor, weight: Tensor, lora_indices: Tensor, seq_len: Tensor, y: Tensor, slice_offset: int, slice_size: int
) -> Tensor:
    """`bgmv_expand` for runs of rows."""
    return bgmv_expand(x, weight, _by_row(lora_indices, seq_len, x.shape[0]), y, slice_offset, slice_size)
