"""`npu_indexing`: a strided slice with five bit masks."""

import torch

from npusim.ops.registry import operator
from npusim.target.errors import require


def _slice(tensor: torch.Tensor, dim: int, start: int | None, stop: int | None, step: int) -> torch.Tensor:
    if step > 0:
        return tensor[(slice(None),) * dim + (slice(start, stop, step),)]
    # Position p of a dimension is position -1 - p of its mirror image.
    mirrored_start, mirrored_stop = (None if bound is None else -1 - bound for bound in (start, stop))
    return _slice(tensor.flip(dim), dim, mirrored_start, mirrored_stop, -step)


@operator("""npu::npu_indexing.out(Tensor self, int[] begin, int[] end, int[] strides, int begin_mask=0, int end_mask=0,
    int ellipsis_mask=0, int new_axis_mask=0, int shrink_axis_mask=0, *, Tensor(a!) out) -> Tensor(a!)""")
@operator("""npu::npu_indexing(Tensor self, int[] begin, int[] end, int[] strides, int begin_mask=0, int end_mask=0,
    int ellipsis_mask=0, int new_axis_mask=0, int shrink_axis_mask=0) -> Tensor""")
def npu_indexing(
    self: torch.Tensor,
    begin: list[int],
    end: list[int],
    strides: list[int],
    begin_mask: int,
    end_mask: int,
    ellipsis_mask: int,
    new_axis_mask: int,
    shrink_axis_mask: int,
) -> torch.Tensor:
    """A copy of a strided slice.
    Entry i slices one dimension, unless bit i of a mask makes it an ellipsis, a new axis or a single index.
    """
    entries = len(begin)
    require(
        entries == len(end) == len(strides),
        f"begin, end and strides must have one length, but have {entries}, {len(end)} and {len(strides)}",
    )
    require(0 not in strides, f"strides must be non-zero, but are {strides}")
    used = (1 << entries) - 1
    require((ellipsis_mask & used).bit_count() <= 1, f"ellipsis_mask may have one bit set, but is {ellipsis_mask:#b}")
    consumed = (used & ~ellipsis_mask & ~new_axis_mask).bit_count()
    require(consumed <= self.dim(), f"begin indexes {consumed} dimensions, but self has {self.dim()}")

    result, dim = self, 0
    for entry, (start, stop, step) in enumerate(zip(begin, end, strides)):
        bit = 1 << entry
        if ellipsis_mask & bit:
            dim += self.dim() - consumed
        elif new_axis_mask & bit:
            result = result.unsqueeze(dim)
            dim += 1
        elif shrink_axis_mask & bit:
            size = result.shape[dim]
            require(-size <= start < size, f"begin[{entry}] is {start}, outside a dimension of size {size}")
            result = result.select(dim, start)
        else:
            result = _slice(result, dim, None if begin_mask & bit else start, None if end_mask & bit else stop, step)
            dim += 1
    return result.clone(memory_format=torch.contiguous_format)
