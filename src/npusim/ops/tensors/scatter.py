"""Writes at given positions. The in-place forms touch only those positions, so updating a cache is cheap."""

import torch
from torch import Tensor

from npusim.numerics.dtypes import INDICES, widen
from npusim.numerics.preconditions import require_choice, require_rank, require_shape, require_within
from npusim.ops.bodies import like_self
from npusim.ops.limits import limit, page
from npusim.ops.registry import operator
from npusim.target.errors import require

_INDEX_RANK = limit(
    "npu_scatter_nd_update.rank", "needs `indices` to have at least 2 dimensions", "Add a leading dimension."
)


def _require_same_dtype(self: Tensor, name: str, other: Tensor) -> None:
    require(other.dtype == self.dtype, f"{name} must have dtype {self.dtype} like self, but has {other.dtype}")


def _wrap(axis: int, lowest: int, rank: int) -> int:
    wrapped = axis + rank if axis < 0 else axis
    require(lowest <= wrapped < rank, f"axis must name a dimension from {lowest} to {rank - 1}, but is {axis}")
    return wrapped


@operator(
    "npu::npu_scatter_nd_update_(Tensor(a!) self, Tensor indices, Tensor updates) -> Tensor(a!)",
    shape=like_self,
    dtypes={"indices": INDICES},
)
def npu_scatter_nd_update_(self: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
    """Write `updates` at given coordinates.
    Each row of `indices` addresses the leading dimensions. A negative index marks padding, which is skipped.
    """
    _INDEX_RANK.check(indices.dim() >= 2, list(indices.shape))
    depth = indices.shape[-1]
    require(0 < depth <= self.dim(), f"a row of indices must have 1 to {self.dim()} entries, but has {depth}")
    require_shape("updates", updates, *indices.shape[:-1], *self.shape[depth:])
    _require_same_dtype(self, "updates", updates)
    real = (indices >= 0).all(-1)
    coordinates = indices[real].unbind(-1)
    for dim, coordinate in enumerate(coordinates):
        require_within(f"indices[..., {dim}]", coordinate, 0, self.shape[dim])
    return self.index_put_(coordinates, updates[real])


@operator(
    "npu::npu_scatter_nd_update(Tensor self, Tensor indices, Tensor updates) -> Tensor",
    shape=like_self,
    dtypes={"indices": INDICES},
)
def npu_scatter_nd_update(self: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
    """`npu_scatter_nd_update_` on a copy."""
    return npu_scatter_nd_update_(self.clone(), indices, updates)


@operator(
    "npu::scatter_update_(Tensor(a!) self, Tensor indices, Tensor updates, int axis) -> Tensor(a!)",
    shape=like_self,
    dtypes={"indices": INDICES},
)
def scatter_update_(self: Tensor, indices: Tensor, updates: Tensor, axis: int) -> Tensor:
    """Write each batch of `updates` along `axis`. `indices` holds its start, or the pair of a batch and a start."""
    axis = _wrap(axis, 1, self.dim())
    require_shape("updates", updates, *(None if dim in (0, axis) else size for dim, size in enumerate(self.shape)))
    _require_same_dtype(self, "updates", updates)
    count, length = updates.shape[0], updates.shape[axis]
    if indices.dim() == 2:
        require_shape("indices", indices, count, 2)
        batches, starts = indices.unbind(1)
    else:
        require_shape("indices", torch.atleast_1d(indices), count)
        batches, starts = torch.arange(count), torch.atleast_1d(indices)
    require_within("the batches to update", batches, 0, self.shape[0])
    require_within(f"the starts of {length} positions in indices", starts, 0, self.shape[axis] - length + 1)
    self.movedim(axis, 1)[batches[:, None], starts[:, None] + torch.arange(length)] = updates.movedim(axis, 1)
    return self


@operator(
    "npu::scatter_update(Tensor self, Tensor indices, Tensor updates, int axis) -> Tensor",
    shape=like_self,
    dtypes={"indices": INDICES},
    source=page("scatter_update"),
)
def scatter_update(self: Tensor, indices: Tensor, updates: Tensor, axis: int) -> Tensor:
    """`scatter_update_` on a copy."""
    return scatter_update_(self.clone(), indices, updates, axis)


@operator(
    """npu::npu_scatter_list_(Tensor(a!)[] self, Tensor indices, Tensor updates, Tensor? mask=None,
    str reduce='update', int axis=-2) -> ()""",
    shape=lambda: None,
)
def npu_scatter_list_(
    self: list[Tensor], indices: Tensor, updates: Tensor, mask: Tensor | None, reduce: str, axis: int
) -> None:
    """`updates[i]` goes into tensor i along `axis`. `indices` holds its start, or the pair of a start and a length."""
    require_choice("reduce", reduce, "update")
    dim = _wrap(axis, 1, updates.dim()) - 1
    require_shape("indices", indices, len(self), *([2] if indices.dim() == 2 else []))
    if mask is not None:
        require_shape("mask", mask, len(self))
    offered = updates.shape[dim + 1]
    runs = []
    for position, (target, entry) in enumerate(zip(self, indices.tolist())):
        require_shape("updates", updates, len(self), *target.shape[:dim], None, *target.shape[dim + 1 :])
        _require_same_dtype(target, "updates", updates)
        start, length = entry if indices.dim() == 2 else (entry, offered)
        length = min(length, offered)
        if length > 0 and (mask is None or mask[position]):
            require(
                0 <= start <= target.shape[dim] - length,
                f"indices[{position}] puts {length} positions at {start}, outside a dimension of {target.shape[dim]}",
            )
            runs.append((target.narrow(dim, start, length), updates[position].narrow(dim, 0, length)))
    for destination, values in runs:  # only after every check, so a refusal changes nothing
        destination.copy_(values)


@operator(
    """npu::npu_scatter_list(Tensor[] self, Tensor indices, Tensor updates, Tensor? mask=None, str reduce='update',
    int axis=-2) -> Tensor[]""",
    shape=like_self,
)
def npu_scatter_list(
    self: list[Tensor], indices: Tensor, updates: Tensor, mask: Tensor | None, reduce: str, axis: int
) -> list[Tensor]:
    """`npu_scatter_list_` on copies."""
    copies = [tensor.clone() for tensor in self]
    npu_scatter_list_(copies, indices, updates, mask, reduce, axis)
    return copies


@operator("npu::npu_scatter(Tensor self, Tensor indices, Tensor updates, int dim) -> Tensor")
def npu_scatter(self: Tensor, indices: Tensor, updates: Tensor, dim: int) -> Tensor:
    """`scatter`, where `indices` and `updates` may lack the dimension `dim`."""
    if indices.dim() < self.dim():
        indices, updates = indices.unsqueeze(dim), updates.unsqueeze(dim)
    return self.scatter(dim, indices.long(), updates)


@operator(
    "npu::_npu_index_add_(Tensor(a!) self, Tensor index, Tensor source, *, Scalar alpha=1) -> Tensor(a!)",
    shape=like_self,
    in_place=True,
)
@operator("npu::_npu_index_add(Tensor self, Tensor index, Tensor source, *, Scalar alpha=1) -> Tensor", shape=like_self)
def npu_index_add(self: Tensor, index: Tensor, source: Tensor, alpha: float) -> Tensor:
    """`index_add` on the first dimension, where `index` may have any shape."""
    require_shape("source", source, *index.shape, *self.shape[1:])
    _require_same_dtype(self, "source", source)
    require_within("index", index, 0, self.shape[0])
    total = widen(self) if self.is_floating_point() else self
    rows = source.reshape(index.numel(), *self.shape[1:]).to(total.dtype)
    return total.index_add(0, index.flatten(), rows, alpha=alpha).to(self.dtype)


@operator(
    "npu::npu_masked_fill_range(Tensor self, Tensor start, Tensor end, Tensor value, int axis=-1) -> Tensor",
    shape=like_self,
)
def npu_masked_fill_range(self: Tensor, start: Tensor, end: Tensor, value: Tensor, axis: int) -> Tensor:
    """Fill [start[i, j], end[i, j]) of `axis` with value[i]: in `self[j]` if that is the last axis, else throughout."""
    require_rank("self", self, 1, 2, 3)
    axis = _wrap(axis, 0, self.dim())
    require_rank("start", start, 2)
    require_shape("end", end, *start.shape)
    require_shape("value", value, start.shape[0])
    _require_same_dtype(self, "value", value)
    positions = torch.arange(self.shape[axis])
    ranges = (start[..., None] <= positions) & (positions < end[..., None])
    result = self.clone()
    for inside, fill in zip(ranges, value):
        if 0 < axis == self.dim() - 1:
            require(len(inside) <= len(self), f"start has ranges for {len(inside)} rows, but self has {len(self)}")
            result.movedim(axis, 1)[: len(inside)][inside] = fill
        else:
            result.movedim(axis, 0)[inside.any(0)] = fill
    return result
