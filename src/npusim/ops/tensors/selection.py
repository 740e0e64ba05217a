"""Operators that pick, order or mark elements."""

import torch
from torch import Tensor

from npusim.device.calls import Arguments
from npusim.numerics.dtypes import INDICES
from npusim.numerics.preconditions import require_within
from npusim.ops.limits import limit
from npusim.ops.registry import operator
from npusim.ops.tensors.scatter import npu_index_add, npu_scatter
from npusim.target import machine
from npusim.target.chips import Family
from npusim.target.errors import require

_GATHER_RANK = limit(
    "npu_gather_sparse_index.rank", "needs the result to have at most 8 dimensions", "Flatten the index."
)


def _gathered_shape(input: Tensor, index: Tensor) -> Tensor:
    return input.new_empty((*index.shape, *input.shape[1:]))


def _gather_gradient(grads: tuple[Tensor], input: Tensor, index: Tensor) -> Arguments:
    return {"input": torch.ops.npu.npu_gather_sparse_index_backward(grads[0], input.shape, index)}


@operator(
    "npu::npu_gather_sparse_index(Tensor input, Tensor index) -> Tensor",
    shape=_gathered_shape,
    gradient=_gather_gradient,
    dtypes={"index": INDICES},
)
def npu_gather_sparse_index(input: Tensor, index: Tensor) -> Tensor:
    """`input[index]`, as an embedding looks up its rows."""
    require(input.dim() > 0, "input must have a dimension to index, but is a scalar")
    rank = index.dim() + input.dim() - 1
    _GATHER_RANK.check(rank <= 8, rank)
    require_within("index", index, 0, input.shape[0])
    return input.index_select(0, index.flatten()).view((*index.shape, *input.shape[1:]))


@operator(
    "npu::npu_gather_sparse_index_backward(Tensor grad, SymInt[] self_sizes, Tensor index) -> Tensor",
    shape=lambda grad, self_sizes: grad.new_empty(self_sizes),
)
def npu_gather_sparse_index_backward(grad: Tensor, self_sizes: list[int], index: Tensor) -> Tensor:
    """The gradient of the table."""
    return npu_index_add(grad.new_zeros(self_sizes), index, grad, 1)


def _extremum_gradient(
    grads: tuple[Tensor, ...], outputs: tuple[Tensor, ...], self: Tensor, dim: int, keepdim: bool
) -> Arguments:
    return {"self": torch.ops.npu.npu_max_backward(grads[0], dim, outputs[1], self.shape, keepdim)}


@operator(
    "npu::npu_max.dim(Tensor self, int dim, bool keepdim=False) -> (Tensor values, Tensor indices)",
    gradient=_extremum_gradient,
)
def npu_max(self: Tensor, dim: int, keepdim: bool) -> tuple[Tensor, Tensor]:
    """The largest values along a dimension, and their positions as int32."""
    values, indices = self.max(dim, keepdim)
    return values, indices.int()


@operator(
    "npu::npu_min.dim(Tensor self, int dim, bool keepdim=False) -> (Tensor values, Tensor indices)",
    gradient=_extremum_gradient,
    deprecated=True,
)
def npu_min(self: Tensor, dim: int, keepdim: bool) -> tuple[Tensor, Tensor]:
    """The least values along a dimension, and their positions as int32."""
    values, indices = self.min(dim, keepdim)
    return values, indices.int()


@operator("npu::npu_min_backward(Tensor grad, int dim, Tensor indices, SymInt[] sizes, bool keepdim) -> Tensor")
@operator("npu::npu_max_backward(Tensor grad, int dim, Tensor indices, SymInt[] sizes, bool keepdim) -> Tensor")
def npu_max_backward(grad: Tensor, dim: int, indices: Tensor, sizes: list[int], keepdim: bool) -> Tensor:
    """The gradient, put at the chosen positions among zeros."""
    if keepdim:
        grad, indices = grad.squeeze(dim), indices.squeeze(dim)
    return npu_scatter(grad.new_zeros(sizes), indices, grad, dim)


@operator(
    "npu::npu_sort_v2.out(Tensor self, int dim=-1, bool descending=False, *, Tensor(a!) out) -> Tensor(a!)",
    deprecated=True,
)
@operator("npu::npu_sort_v2(Tensor self, int dim=-1, bool descending=False) -> Tensor", deprecated=True)
def npu_sort_v2(self: Tensor, dim: int, descending: bool) -> Tensor:
    """The sorted values, without their positions."""
    return self.sort(dim, descending).values


def _one_hot(self: Tensor, num_classes: int, depth: int, on_value: float, off_value: float) -> Tensor:
    require(depth >= 0, f"depth must not be negative, but is {depth}")
    require(
        -1 <= num_classes <= self.dim(),
        f"num_classes is the new axis, so must lie between -1 and {self.dim()}, but is {num_classes}",
    )
    dtype = torch.float32
    if machine.chip().family is Family.A5:  # only this chip takes the dtype from the two values
        require(
            type(on_value) is type(off_value),
            f"on_value and off_value must have the same dtype, but got {on_value!r} and {off_value!r}",
        )
        dtype = {bool: torch.bool, int: torch.int64}.get(type(on_value), dtype)
    hits = self.long().unsqueeze(-1) == torch.arange(depth, device=self.device)
    return torch.full_like(hits, off_value, dtype=dtype).masked_fill_(hits, on_value).movedim(-1, num_classes)


@operator(
    "npu::npu_one_hot(Tensor self, int num_classes=-1, int depth=1, Scalar on_value=1, Scalar off_value=0) -> Tensor",
    shape=_one_hot,
    deprecated=True,
)
def npu_one_hot(self: Tensor, num_classes: int, depth: int, on_value: float, off_value: float) -> Tensor:
    """A one-hot code of `depth` classes. Despite its name, `num_classes` is the position of the new axis."""
    if depth == -1 and self.numel() and machine.chip().family is Family.A5:
        depth = max(int(self.max()) + 1, 1)
    return _one_hot(self, num_classes, depth, on_value, off_value)
