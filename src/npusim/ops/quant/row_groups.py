"""Groups of consecutive rows that each have their own scales. Shapes never depend on where the groups end."""

import torch
from torch import Tensor

from npusim.numerics.preconditions import has_values, require_values
from npusim.target.errors import require

ZERO_PAST_GROUPS = "Rows beyond the groups are zero; the chip leaves them unwritten."


class RowGroups:
    """Consecutive runs of rows, given by their ends or their `counts`. Without an index all rows form one group."""

    def __init__(
        self,
        index: Tensor | None,
        rows: int,
        *,
        counts: bool = False,
        complete: bool = False,
        name: str = "group_index",
    ) -> None:
        self.rows, self.count, self.ends = rows, 1, index
        if index is None:
            return
        require(index.dim() == 1 and index.numel() > 0, f"{name} must list the groups, but has {list(index.shape)}")
        self.count = index.shape[0]
        self.ends = ends = index.long().cumsum(0) if counts else index.long()
        self.starts = torch.cat((ends.new_zeros(1), ends[:-1]))
        self._of_row = torch.bucketize(torch.arange(rows, device=ends.device), ends.contiguous(), right=True)
        self.of_row = self._of_row.clamp(max=self.count - 1)
        if has_values(index) and ((ends < self.starts).any() or ends[-1] > rows or (complete and ends[-1] < rows)):
            form = "hold counts that sum to" if counts else "rise from 0 and end at"
            require_values(False, f"{name} must {form} {'' if complete else 'at most '}{rows}, but is {index.tolist()}")

    def table(self, name: str, tensor: Tensor | None, width: int) -> Tensor | None:
        """Each row's entry of a table that has `width` values, or one, for each group or for all groups."""
        if tensor is None:
            return None
        if tensor.numel() != self.count * width and tensor.numel() != self.count:
            shared = tensor.numel() == width or tensor.numel() == 1
            require(shared, f"{name} must have shape [{self.count}, {width}], but has {list(tensor.shape)}")
            return tensor.reshape(1, -1)
        entries = tensor.reshape(self.count, -1)
        return entries if self.ends is None else entries[self.of_row]

    def cleared(self, values: Tensor) -> Tensor:
        """`[..., rows, n]` values with zeros in the rows that no group has."""
        return values if self.ends is None else values.masked_fill((self._of_row == self.count)[:, None], 0)

    def maxima(self, sizes: Tensor) -> Tensor:
        """The largest of each group's `[rows, n]` magnitudes, and zero for an empty group."""
        largest = sizes.new_zeros(self.count)
        if sizes.numel() == 0:
            return largest
        if self.ends is None:
            return sizes.amax().reshape(1)
        return largest.scatter_reduce(0, self.of_row, self.cleared(sizes).amax(1), "amax")

    def block_maxima(self, sizes: Tensor, block: int, paired: bool = False) -> tuple[Tensor, Tensor]:
        """Maxima of `[..., rows, n]` magnitudes in blocks of rows that restart with each group, and each row's block.

        So that shapes do not depend on values, group g's blocks start at `start // block + g`, counted in pairs of
        blocks if `paired`. Unused places hold zero.
        """
        width = 2 if paired else 1
        group = self.of_row
        start = self.starts[group]
        within = (torch.arange(self.rows, device=sizes.device) - start) // block
        places = (start // (block * width) + group) * width + within
        maxima = sizes.new_zeros(
            *sizes.shape[:-2], (self.rows // (block * width) + self.count) * width, sizes.shape[-1]
        )
        return maxima.scatter_reduce(-2, places[:, None].expand(sizes.shape), sizes, "amax"), places
