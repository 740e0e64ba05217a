"""Writes at given positions. The in-place forms touch only those positions, so updating a cache is cheap."""

from collections.abc import Sequence

import torch
from torch import Tensor

from npusim.numerics.dtypes import INDICES, widen
from npusim.numerics.preconditions import has_values, require_choice, require_shape, require_values, require_within
from npusim.numerics.shapes import require_shapes
from npusim.ops.limits import check_same_dtype, limit, same_dtype
from npusim.ops.registry import Tensors, operator
from npusim.ops.tensors.arguments import require_dim, require_dtype_of
from npusim.target.errors import require

_INDEXED = {"indices": INDICES}
_INDEX_RANK = limit(
    "npu_scatter_nd_update.rank",
    "needs `indices` to have at least 2 dimensions",
    "Add a leading dimension.",
    proof="sample(npu_scatter_nd_update, indices=i32(<<[2, 1]|[[2, 1]]>>), updates=f16(<<|1, >>5))",
)
_ND_DTYPES = same_dtype("npu_scatter_nd_update", "self", "updates")
_FILL_SOURCE = "op-plugin:op_plugin/ops/aclops/MaskedFillRangeKernelNpu.cpp"
_FILL_DTYPES = same_dtype("npu_masked_fill_range", "self", "value", source=_FILL_SOURCE)


def _wrap(axis: int, lowest: int, rank: int) -> int:
    wrapped = axis + rank if axis < 0 else axis
    require(lowest <= wrapped < rank, f"axis must name a dimension from {lowest} to {rank - 1}, but is {axis}")
    return wrapped


@operator("npu::npu_scatter_nd_update_(Tensor(a!) self, Tensor indices, Tensor updates) -> Tensor(a!)", dtypes=_INDEXED)
def npu_scatter_nd_update_(self: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
    """Write `updates` at given coordinates.
    Each row of `indices` addresses the leading dimensions. A negative index marks padding, which is skipped.
    """
    _INDEX_RANK.check(indices.dim() >= 2, list(indices.shape))
    depth = indices.shape[-1] if indices.dim() else 0
    require(0 < depth <= self.dim(), f"a row of indices must have 1 to {self.dim()} entries, but has {depth}")
    require_shape("updates", updates, *indices.shape[:-1], *self.shape[depth:])
    check_same_dtype(_ND_DTYPES, self, updates)
    if not has_values(self):
        return self
    real = (indices >= 0).all(-1)
    coordinates = indices[real].unbind(-1)
    for dim, coordinate in enumerate(coordinates):
        require_within(f"indices[..., {dim}]", coordinate, 0, self.shape[dim])
    return self.index_put_(coordinates, updates[real].to(self.dtype))


@operator("npu::npu_scatter_nd_update(Tensor self, Tensor indices, Tensor updates) -> Tensor", dtypes=_INDEXED)
def npu_scatter_nd_update(self: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
    """`npu_scatter_nd_update_` on a copy."""
    return npu_scatter_nd_update_(self.clone(), indices, updates)


@operator(
    "npu::scatter_update_(Tensor(a!) self, Tensor indices, Tensor updates, int axis) -> Tensor(a!)", dtypes=_INDEXED
)
def scatter_update_(self: Tensor, indices: Tensor, updates: Tensor, axis: int) -> Tensor:
    """Write each batch of `updates` along `axis`. `indices` holds its start, or the pair of a batch and a start."""
    axis = _wrap(axis, 1, self.dim())
    require_shape("updates", updates, *(None if dim in (0, axis) else size for dim, size in enumerate(self.shape)))
    require_dtype_of(self, "updates", updates)
    count, length = updates.shape[0], updates.shape[axis]
    require_shapes("updates[B,...] indices[B]|[B,2]", updates=updates, indices=torch.atleast_1d(indices))
    require(indices.dim() == 2 or count <= self.shape[0], f"updates has {count} batches, but self has {self.shape[0]}")
    if not has_values(self):
        return self
    batches, starts = indices.unbind(1) if indices.dim() == 2 else (torch.arange(count), indices.flatten())
    require_within("the batches in indices", batches, 0, self.shape[0])
    require_within(f"the starts of {length} positions in indices", starts, 0, self.shape[axis] - length + 1)
    self.movedim(axis, 1)[batches[:, None], starts[:, None] + torch.arange(length)] = updates.movedim(axis, 1)
    return self


@operator("npu::scatter_update(Tensor self, Tensor indices, Tensor updates, int axis) -> Tensor", dtypes=_INDEXED)
def scatter_update(self: Tensor, indices: Tensor, updates: Tensor, axis: int) -> Tensor:
    """`scatter_update_` on a copy."""
    return scatter_update_(self.clone(), indices, updates, axis)


@operator(
    """npu::npu_scatter_list_(Tensor(a!)[] self, Tensor indices, Tensor updates, Tensor? mask=None,
    str reduce='update', int axis=-2) -> ()"""
)
def npu_scatter_list_(
    self: list[Tensor], indices: Tensor, updates: Tensor, mask: Tensor | None, reduce: str, axis: int
) -> None:
    """`updates[i]` goes into tensor i along `axis`. `indices` holds its start, or the pair of a start and a length."""
    require_choice("reduce", reduce, "update")
    dim = _wrap(axis, 1, updates.dim()) - 1
    require_shapes("self[N] indices[N]|[N,2] mask[N]", self=range(len(self)), indices=indices, mask=mask)
    for target in self:
        require_shape("updates", updates, len(self), *target.shape[:dim], None, *target.shape[dim + 1 :])
        require(target.dim() > dim, f"axis {axis} is outside a tensor of self with shape {list(target.shape)}")
        require_dtype_of(target, "updates", updates)
    offered, runs = updates.shape[dim + 1], []
    for position, (target, entry) in enumerate(zip(self, indices.tolist() if has_values(indices) else ())):
        start, length = entry if indices.dim() == 2 else (entry, offered)
        length = min(length, offered)
        if length > 0 and (mask is None or mask[position]):
            require_values(
                0 <= start <= target.shape[dim] - length,
                f"indices[{position}] puts {length} positions at {start}, outside a dimension of {target.shape[dim]}",
            )
            runs.append((target.narrow(dim, start, length), updates[position].narrow(dim, 0, length)))
    for destination, values in runs:  # only after every check, so a refusal changes nothing
        destination.copy_(values)


@operator(
    """npu::npu_scatter_list(Tensor[] self, Tensor indices, Tensor updates, Tensor? mask=None, str reduce='update',
    int axis=-2) -> Tensor[]"""
)
def npu_scatter_list(
    self: list[Tensor], indices: Tensor, updates: Tensor, mask: Tensor | None, reduce: str, axis: int
) -> list[Tensor]:
    """`npu_scatter_list_` on copies."""
    copies = [tensor.clone() for tensor in self]
    npu_scatter_list_(copies, indices, updates, mask, reduce, axis)
    return copies


def scatter_arguments(shape: Sequence[int], dim: int, /, **named: Tensor) -> Tensors:
    """An index and its values, under their names, made ready to scatter into `shape`. Both may lack `dim`."""
    (name, index), (values_name, values) = named.items()
    require_dim(dim, len(shape))
    require_shape(values_name, values, *index.shape)
    misfit = f"{name} must fit inside {list(shape)} apart from dim {dim}, but has shape {list(index.shape)}"
    shape, index = shape or [1], index.long()
    if index.dim() == len(shape) - 1:
        index, values = index.unsqueeze(dim), values.unsqueeze(dim)
    others = (size <= full for d, (size, full) in enumerate(zip(index.shape, shape)) if d != dim % len(shape))
    require(index.dim() == len(shape) and all(others), misfit)
    require_within(name, index, 0, shape[dim])
    return index, values


@operator("npu::npu_scatter(Tensor self, Tensor indices, Tensor updates, int dim) -> Tensor")
def npu_scatter(self: Tensor, indices: Tensor, updates: Tensor, dim: int) -> Tensor:
    """`scatter`, where `indices` and `updates` may lack the dimension `dim`."""
    return self.scatter(dim, *scatter_arguments(self.shape, dim, indices=indices, updates=updates))


@operator(
    "npu::_npu_index_add_(Tensor(a!) self, Tensor index, Tensor source, *, Scalar alpha=1) -> Tensor(a!)", in_place=True
)
@operator("npu::_npu_index_add(Tensor self, Tensor index, Tensor source, *, Scalar alpha=1) -> Tensor")
def npu_index_add(self: Tensor, index: Tensor, source: Tensor, alpha: float) -> Tensor:
    """`index_add` on the first dimension, where `index` may have any shape."""
    require(self.dim(), "self must have a dimension to index, but is a scalar")
    require_shape("source", source, *index.shape, *self.shape[1:])
    require_dtype_of(self, "source", source)
    require_within("index", index, 0, self.shape[0])
    total = widen(self) if self.is_floating_point() else self
    rows = source.reshape(index.numel(), *self.shape[1:]).to(total.dtype)
    return total.index_add(0, index.flatten(), rows, alpha=alpha).to(self.dtype)


@operator(
    "npu::npu_masked_fill_range(Tensor self, Tensor start, Tensor end, Tensor value, int axis=-1) -> Tensor",
    shapes="self[_]|[_,_]|[_,_,_] start[N,R] end[N,R] value[N]",
)
def npu_masked_fill_range(self: Tensor, start: Tensor, end: Tensor, value: Tensor, axis: int) -> Tensor:
    """Fill [start[i, j], end[i, j]) of `axis` with value[i]: in `self[j]` if that is the last axis, else throughout."""
    axis = _wrap(axis, 0, self.dim())
    check_same_dtype(_FILL_DTYPES, self, value)
    rows, is_by_row = start.shape[1], 0 < axis == self.dim() - 1
    require(not is_by_row or rows <= self.shape[0], f"start has ranges for {rows} rows, but self has {self.shape[0]}")
    result = self.clone()
    if not has_values(self):
        return result
    positions = torch.arange(self.shape[axis])
    for inside, fill in zip((start[..., None] <= positions) & (positions < end[..., None]), value.to(self.dtype)):
        if is_by_row:
            result.movedim(axis, 1)[:rows][inside] = fill
        else:
            result.movedim(axis, 0)[inside.any(0)] = fill
    return result
