"""Operators that pick, order or mark elements."""

from collections.abc import Callable

import torch
from torch import Tensor

from npusim.device.calls import Arguments
from npusim.numerics.dtypes import INDICES
from npusim.numerics.preconditions import has_values, require_range, require_rank, require_shape, require_within
from npusim.ops.limits import limit
from npusim.ops.registry import Tensors, operator
from npusim.ops.tensors.arguments import require_dim, require_size
from npusim.ops.tensors.scatter import npu_index_add, scatter_arguments
from npusim.target import machine
from npusim.target.chips import Family
from npusim.target.errors import require

_GATHER_RANK = limit(
    "npu_gather_sparse_index.rank",
    "needs the result to have at most 8 dimensions",
    "Flatten the index.",
    proof="torch_npu.npu_gather_sparse_index(f32(5, 3), i32(<<1, |>>1, 1, 1, 1, 1, 1, 2))",
)


def _gather_gradient(grads: tuple[Tensor], input: Tensor, index: Tensor) -> Arguments:
    return {"input": torch.ops.npu.npu_gather_sparse_index_backward(grads[0], input.shape, index)}


@operator(
    "npu::npu_gather_sparse_index(Tensor input, Tensor index) -> Tensor",
    shapes="input[_,...]",
    gradient=_gather_gradient,
    dtypes={"index": INDICES},
)
def npu_gather_sparse_index(input: Tensor, index: Tensor) -> Tensor:
    """`input[index]`, as an embedding looks up its rows."""
    rank = index.dim() + input.dim() - 1
    _GATHER_RANK.check(rank <= 8, f"{rank} from input and index")
    require_within("index", index, 0, input.shape[0])
    return input.index_select(0, index.flatten()).view((*index.shape, *input.shape[1:]))


@operator(
    "npu::npu_gather_sparse_index_backward(Tensor grad, SymInt[] self_sizes, Tensor index) -> Tensor",
    shapes="self_sizes[_+]",
)
def npu_gather_sparse_index_backward(grad: Tensor, self_sizes: list[int], index: Tensor) -> Tensor:
    """The gradient of the table."""
    require_size("self_sizes", self_sizes)
    require_shape("grad", grad, *index.shape, *self_sizes[1:])
    return npu_index_add(grad.new_zeros(self_sizes), index, grad, 1)


def _extremum(find: Callable[..., Tensors], self: Tensor, dim: int, keepdim: bool) -> tuple[Tensor, Tensor]:
    require_dim(dim, self.dim())
    require(not self.dim() or self.shape[dim] > 0, f"self must not be empty along dim {dim}, but is {list(self.shape)}")
    values, indices = find(self, dim, keepdim)
    return values, indices.int()


def _extremum_gradient(grads: Tensors, outputs: Tensors, self: Tensor, dim: int, keepdim: bool) -> Arguments:
    return {"self": torch.ops.npu.npu_max_backward(grads[0], dim, outputs[1], self.shape, keepdim)}


@operator(
    "npu::npu_max.dim(Tensor self, int dim, bool keepdim=False) -> (Tensor values, Tensor indices)",
    gradient=_extremum_gradient,
)
def npu_max(self: Tensor, dim: int, keepdim: bool) -> tuple[Tensor, Tensor]:
    """The largest values along a dimension, and their positions as int32."""
    return _extremum(torch.max, self, dim, keepdim)


@operator(
    "npu::npu_min.dim(Tensor self, int dim, bool keepdim=False) -> (Tensor values, Tensor indices)",
    gradient=_extremum_gradient,
    deprecated=True,
)
def npu_min(self: Tensor, dim: int, keepdim: bool) -> tuple[Tensor, Tensor]:
    """The least values along a dimension, and their positions as int32."""
    return _extremum(torch.min, self, dim, keepdim)


@operator("npu::npu_min_backward(Tensor grad, int dim, Tensor indices, SymInt[] sizes, bool keepdim) -> Tensor")
@operator("npu::npu_max_backward(Tensor grad, int dim, Tensor indices, SymInt[] sizes, bool keepdim) -> Tensor")
def npu_max_backward(grad: Tensor, dim: int, indices: Tensor, sizes: list[int], keepdim: bool) -> Tensor:
    """The gradient, put at the chosen positions among zeros."""
    require_size("sizes", sizes)
    require_rank("grad", grad, len(sizes) if keepdim else max(len(sizes) - 1, 0))
    return grad.new_zeros(sizes).scatter_(dim, *scatter_arguments(sizes, dim, indices=indices, grad=grad))


@operator(
    "npu::npu_sort_v2.out(Tensor self, int dim=-1, bool descending=False, *, Tensor(a!) out) -> Tensor(a!)",
    deprecated=True,
)
@operator("npu::npu_sort_v2(Tensor self, int dim=-1, bool descending=False) -> Tensor", deprecated=True)
def npu_sort_v2(self: Tensor, dim: int, descending: bool) -> Tensor:
    """The sorted values, without their positions."""
    require_dim(dim, self.dim())
    return self.sort(dim, descending).values


@operator(
    "npu::npu_one_hot(Tensor self, int num_classes=-1, int depth=1, Scalar on_value=1, Scalar off_value=0) -> Tensor",
    dynamic_shape="On the 950, `depth=-1` counts the classes in `self`; a call without values then raises.",
    deprecated=True,
)
def npu_one_hot(self: Tensor, num_classes: int, depth: int, on_value: float, off_value: float) -> Tensor:
    """A one-hot code of `depth` classes. Despite its name, `num_classes` is the position of the new axis."""
    dtype = torch.float32
    if machine.chip().family is Family.A5:  # only this chip takes the dtype from the two values
        mixed = f"on_value and off_value must have the same dtype, but got {on_value!r} and {off_value!r}"
        require(type(on_value) is type(off_value), mixed)
        dtype = {bool: torch.bool, int: torch.int64}.get(type(on_value), dtype)
        if depth == -1 and self.numel():
            require(has_values(self), "depth=-1 reads the values of self, and this call has none. Give the depth.")
            depth = max(int(self.max()) + 1, 1)
    require_range("depth", depth, 0)
    require_range("num_classes, the new axis,", num_classes, -1, self.dim())
    hits = self.long().unsqueeze(-1) == torch.arange(depth, device=self.device)
    return torch.full_like(hits, off_value, dtype=dtype).masked_fill_(hits, on_value).movedim(-1, num_classes)
