"""Checking and shaping the scales, group lists and type codes that quantised operators take."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from npusim.errors import require
from npusim.ops.bodies import has_values
from npusim.ops.preconditions import require_rank
from npusim.ops.quant.number_formats import TypeCode, named_type
from npusim.ops.quant.quantiser import group_of_rows

ZERO_PAST_GROUPS = "Rows beyond the groups are zero; the chip leaves them unwritten."
NO_HYBRID = "HiFloat8's `hybrid` rounding is not simulated."


def cann_page(folder: str, name: str) -> str:
    """The source string of CANN's page for a kernel."""
    return f"hicann/ops-nn:{folder}/docs/aclnn{name}.md"


def plain_dtype(name: str, code: TypeCode | None, allowed: Sequence[torch.dtype]) -> torch.dtype:
    """The torch dtype that the argument asks for; the first of `allowed` by default."""
    found = allowed[0] if code is None else named_type(code)
    if found not in allowed:
        require(False, f"{name} must be one of {list(allowed)}, but is {found}")
    assert isinstance(found, torch.dtype)
    return found


def vector(name: str, tensor: Tensor | None, size: int) -> Tensor | None:
    """A factor with one value, or one for each of `size` channels, flattened."""
    if tensor is None:
        return None
    if tensor.numel() != size and tensor.numel() != 1:
        counts = "one value" if size == 1 else f"1 or {size} values"
        require(False, f"{name} must hold {counts}, but has shape {list(tensor.shape)}")
    return tensor.flatten()


def along(name: str, tensor: Tensor | None, x: Tensor, axis: int) -> Tensor | None:
    """A factor for each position of `x` along `axis`, shaped to broadcast."""
    if tensor is None or tensor.numel() == 1:
        return tensor if tensor is None else tensor.reshape(())
    require(-x.dim() <= axis < x.dim(), f"axis must be a dimension of shape {list(x.shape)}, but is {axis}")
    vector(name, tensor, x.shape[axis])
    return tensor.reshape(x.shape[axis], *[1] * (x.dim() - 1 - axis % x.dim()))


def times(values: Tensor, factor: Tensor | None) -> Tensor:
    return values if factor is None else values * factor.float()


def plus(values: Tensor, term: Tensor | None) -> Tensor:
    return values if term is None else values + term.to(values.dtype)


class Groups:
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
        require_rank(name, index, 1)
        require(index.numel() > 0, f"{name} must list at least one group, but is empty")
        self.count = index.shape[0]
        self.ends = ends = index.cumsum(0) if counts else index.long()
        self.starts = torch.cat((ends.new_zeros(1), ends[:-1]))
        self._of_row = group_of_rows(ends, rows)
        self.of_row = self._of_row.clamp(max=self.count - 1)
        if has_values(index) and ((ends < self.starts).any() or ends[-1] > rows or (complete and ends[-1] < rows)):
            form = "hold counts that sum to" if counts else "rise from 0 and end at"
            require(False, f"{name} must {form} {'' if complete else 'at most '}{rows}, but is {index.tolist()}")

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


def as_rows(x: Tensor) -> Tensor:
    return x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


def require_matrices(name: str, tensor: Tensor) -> None:
    if tensor.dim() < 2:
        require(False, f"{name} shape dim should be greater than 1, but the shape is {list(tensor.shape)}")
