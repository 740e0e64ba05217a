"""Copies that rearrange elements."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from npusim.device.calls import Arguments
from npusim.numerics.preconditions import require_broadcast, require_range
from npusim.numerics.sizes import ceil_div
from npusim.ops.limits import warn_unread
from npusim.ops.registry import operator
from npusim.ops.tensors.arguments import require_dim, require_dtype_of, require_size
from npusim.target.errors import require

_BLOCK = 16  # channels in one block of NC1HWC0


def _copy(view: Tensor) -> Tensor:
    return view.clone(memory_format=torch.contiguous_format)


def _order(perm: list[int], rank: int) -> list[int]:
    require_dim(perm, rank, "perm")
    order = [dim + rank if dim < 0 else dim for dim in perm]
    require(sorted(order) == list(range(rank)), f"perm must name each of {rank} dimensions once, but is {perm}")
    return order


def _reshaped(x: Tensor, shape: list[int]) -> Tensor:
    require_size("shape", shape)
    require(math.prod(shape) == x.numel(), f"shape must have the {x.numel()} elements of the input, but is {shape}")
    return x.reshape(shape)


def _picked(name: str, x: Tensor, shape: Sequence[int], stride: Sequence[int], offset: int | torch.SymInt) -> Tensor:
    """A view of any elements of the storage of `x`."""
    held = x.untyped_storage().nbytes() // x.itemsize
    last = offset + sum((size - 1) * step for size, step in zip(shape, stride))
    require(0 in shape or last < held, f"element {last} is out of bounds for the storage of {name}, which has {held}")
    return x.as_strided(shape, stride, offset)


@operator(
    "npu::npu_transpose.out(Tensor self, int[] perm, bool require_contiguous=True, *, Tensor(a!) out) -> Tensor(a!)",
    hints=("require_contiguous",),
)
@operator(
    "npu::npu_transpose(Tensor self, int[] perm, bool require_contiguous=True) -> Tensor",
    hints=("require_contiguous",),
    deprecated=True,
)
def npu_transpose(self: Tensor, perm: list[int]) -> Tensor:
    """A contiguous copy with the dimensions permuted."""
    return _copy(self.permute(_order(perm, self.dim())))


@operator("npu::npu_reshape.out(Tensor self, int[] shape, bool can_refresh=False, *, Tensor(a!) out) -> Tensor(a!)")
@operator("npu::npu_reshape(Tensor self, int[] shape, bool can_refresh=False) -> Tensor")
def npu_reshape(self: Tensor, shape: list[int]) -> Tensor:
    """A contiguous copy in another shape."""
    return _copy(_reshaped(self, shape))


def _confusion_gradient(grads: tuple[Tensor], self: Tensor, perm: list[int], transpose_first: bool) -> Arguments:
    return {"self": torch.ops.npu.npu_confusion_transpose_backward(grads[0], perm, self.shape, not transpose_first)}


@operator(
    "npu::npu_confusion_transpose(Tensor self, int[] perm, int[] shape, bool transpose_first) -> Tensor",
    gradient=_confusion_gradient,
)
def npu_confusion_transpose(self: Tensor, perm: list[int], shape: list[int], transpose_first: bool) -> Tensor:
    """A permutation and a reshape, in either order."""
    if transpose_first:
        return npu_reshape(self.permute(_order(perm, self.dim())), shape)
    return npu_transpose(_reshaped(self, shape), perm)


@operator(
    "npu::npu_confusion_transpose_backward(Tensor grad, int[] perm, SymInt[] shape, bool transpose_first) -> Tensor"
)
def npu_confusion_transpose_backward(grad: Tensor, perm: list[int], shape: list[int], transpose_first: bool) -> Tensor:
    """The gradient of the input.
    `shape` is that of the forward input, and `transpose_first` the opposite of the forward call's.
    """
    order = _order(perm, grad.dim() if transpose_first else len(shape))
    inverse = [order.index(dim) for dim in range(len(order))]
    return npu_confusion_transpose(
        grad, inverse, shape if transpose_first else [shape[d] for d in order], transpose_first
    )


@operator("npu::npu_broadcast.out(Tensor self, int[] size, *, Tensor(a!) out) -> Tensor(a!)")
@operator("npu::npu_broadcast(Tensor self, int[] size) -> Tensor")
def npu_broadcast(self: Tensor, size: list[int]) -> Tensor:
    """A contiguous copy, expanded to `size`."""
    require_size("size", size)
    require_broadcast("self", self, size)
    return _copy(self.expand(size))


@operator("npu::npu_slice.out(Tensor self, int[] offsets, int[] size, *, Tensor(a!) out) -> Tensor(a!)")
@operator("npu::npu_slice(Tensor self, int[] offsets, int[] size) -> Tensor", deprecated=True)
def npu_slice(self: Tensor, offsets: list[int], size: list[int]) -> Tensor:
    """A copy of the part that starts at `offsets` and has shape `size`."""
    require(
        len(offsets) == len(size) == self.dim()
        and all(0 <= start <= start + count <= full for start, count, full in zip(offsets, size, self.shape)),
        f"offsets {offsets} and size {size} must give a range inside each dimension of shape {list(self.shape)}",
    )
    return _copy(self[tuple(slice(start, start + count) for start, count in zip(offsets, size))])


@operator("npu::npu_pad(Tensor input, int[] paddings) -> Tensor", deprecated=True)
def npu_pad(input: Tensor, paddings: list[int]) -> Tensor:
    """Pad with zeros. `paddings` runs from the first dimension to the last, unlike `pad`'s, and may stop early."""
    require_range("paddings", paddings, 0)
    warn_unread("beyond the last dimension", paddings=any(paddings[2 * input.dim() :]))
    amounts = [*paddings, *[0] * (2 * input.dim())]
    shape = [amounts[2 * dim] + size + amounts[2 * dim + 1] for dim, size in enumerate(input.shape)]
    require_size("the shape with paddings", shape)
    result = input.new_zeros(shape)
    result[tuple(slice(before, before + size) for before, size in zip(amounts[::2], input.shape))] = input
    return result


@operator(
    """npu::npu_stride_copy.out(Tensor self, int[] shape, int[] stride, Scalar storage_offset, *, Tensor(a!) out)
    -> Tensor(a!)"""
)
@operator("npu::npu_stride_copy(Tensor self, int[] shape, int[] stride, Scalar storage_offset) -> Tensor")
def npu_stride_copy(self: Tensor, shape: list[int], stride: list[int], storage_offset: int) -> Tensor:
    """A copy of the elements of storage that a shape, strides and an offset pick out."""
    require_size("shape", shape)
    require(len(stride) == len(shape), f"stride {stride} and shape {shape} must have one length")
    require_range("stride and storage_offset", [*stride, storage_offset], 0)
    return _copy(_picked("self", self, shape, stride, int(storage_offset)))


@operator(
    "npu::npu_stride_add(Tensor self, Tensor other, Scalar offset1, Scalar offset2, Scalar c1_len) -> Tensor",
    shapes="self[N,_,*S] other[N,_,*S]",
)
def npu_stride_add(self: Tensor, other: Tensor, offset1: int, offset2: int, c1_len: int) -> Tensor:
    """Add two runs of channels. Offsets and length count blocks, and the last block is padded with zeros."""

    def blocks(name: str, x: Tensor, offset: int) -> Tensor:
        available = ceil_div(x.shape[1], _BLOCK)
        require_range("c1_len", c1_len, 1, available)
        require_range(name, offset, 0, available - c1_len)
        padded = npu_pad(x, [0, 0, 0, available * _BLOCK - x.shape[1]])
        return padded.narrow(1, int(offset) * _BLOCK, int(c1_len) * _BLOCK)

    return blocks("offset1", self, offset1) + blocks("offset2", other, offset2)


@operator("npu::npu_view_copy(Tensor(a!) self, Tensor other, bool non_blocking) -> Tensor(a!)", hints=("non_blocking",))
def npu_view_copy(self: Tensor, other: Tensor) -> Tensor:
    """Copy `other`, which has the same dtype, into `self`."""
    require_dtype_of(self, "other", other)
    require_broadcast("other", other, self.shape)
    return self.copy_(other)


@operator(
    "npu::copy_memory_(Tensor(a!) self, Tensor src, bool non_blocking=False) -> Tensor(a!)",
    hints=("non_blocking",),
    limits="Elements are copied in logical order, also between tensors in different tiled formats.",
)
def copy_memory_(self: Tensor, src: Tensor) -> Tensor:
    """Copy consecutive elements of storage, whatever the shapes and strides."""
    require(self.dtype == src.dtype, f"self and src should have same dtype, but have {self.dtype} and {src.dtype}")
    run = (self.numel(),), (1,)
    _picked("self", self, *run, self.storage_offset()).copy_(_picked("src", src, *run, src.storage_offset()).clone())
    return self


@operator("npu::one_(Tensor(a!) self) -> Tensor(a!)", deprecated=True)
def one_(self: Tensor) -> Tensor:
    """Fill with ones."""
    return self.fill_(1)
