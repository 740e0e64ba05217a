"""Copies that rearrange elements."""

import torch
from torch import Tensor
from torch.nn import functional

from npusim.device.calls import Arguments
from npusim.numerics.sizes import ceil_div
from npusim.ops.bodies import like_self
from npusim.ops.registry import operator
from npusim.target.errors import require

_BLOCK = 16  # channels in one block of NC1HWC0


def _copy(view: Tensor) -> Tensor:
    return view.clone(memory_format=torch.contiguous_format)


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
    return _copy(self.permute(perm))


@operator(
    "npu::npu_reshape.out(Tensor self, int[] shape, bool can_refresh=False, *, Tensor(a!) out) -> Tensor(a!)",
    hints=("can_refresh",),
)
@operator(
    "npu::npu_reshape(Tensor self, int[] shape, bool can_refresh=False) -> Tensor",
    hints=("can_refresh",),
    limits="The values are always copied; with `can_refresh` the chip leaves the result unwritten.",
)
def npu_reshape(self: Tensor, shape: list[int]) -> Tensor:
    """A contiguous copy in another shape."""
    require(all(size >= 0 for size in shape), f"shape must give every size, but is {shape}")
    return _copy(self.reshape(shape))


def _confusion_gradient(grads: tuple[Tensor], self: Tensor, perm: list[int], transpose_first: bool) -> Arguments:
    return {"self": torch.ops.npu.npu_confusion_transpose_backward(grads[0], perm, self.shape, not transpose_first)}


@operator(
    "npu::npu_confusion_transpose(Tensor self, int[] perm, int[] shape, bool transpose_first) -> Tensor",
    gradient=_confusion_gradient,
)
def npu_confusion_transpose(self: Tensor, perm: list[int], shape: list[int], transpose_first: bool) -> Tensor:
    """A permutation and a reshape, in either order."""
    if transpose_first:
        return npu_reshape(self.permute(perm), shape)
    return npu_transpose(self.reshape(shape), perm)


@operator(
    "npu::npu_confusion_transpose_backward(Tensor grad, int[] perm, SymInt[] shape, bool transpose_first) -> Tensor"
)
def npu_confusion_transpose_backward(grad: Tensor, perm: list[int], shape: list[int], transpose_first: bool) -> Tensor:
    """The gradient of the input.
    `shape` is that of the forward input, and `transpose_first` the opposite of the forward call's.
    """
    inverse = sorted(range(len(perm)), key=lambda position: perm[position] % len(perm))
    if not transpose_first:
        require(len(perm) == len(shape), f"perm {perm} and shape {shape} must have one length")
        shape = [shape[dim] for dim in perm]
    return npu_confusion_transpose(grad, inverse, shape, transpose_first)


@operator("npu::npu_broadcast.out(Tensor self, int[] size, *, Tensor(a!) out) -> Tensor(a!)")
@operator("npu::npu_broadcast(Tensor self, int[] size) -> Tensor")
def npu_broadcast(self: Tensor, size: list[int]) -> Tensor:
    """A contiguous copy, expanded to `size`."""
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


@operator(
    "npu::npu_pad(Tensor input, int[] paddings) -> Tensor",
    deprecated=True,
    limits="Paddings beyond the last dimension are not read.",
)
def npu_pad(input: Tensor, paddings: list[int]) -> Tensor:
    """Pad with zeros. `paddings` runs from the first dimension to the last, unlike `pad`'s, and may stop early."""
    require(min(paddings, default=0) >= 0, f"paddings must not be negative, but are {paddings}")
    amounts = [*paddings, *[0] * (2 * input.dim())]
    return functional.pad(input, [amounts[2 * dim + side] for dim in reversed(range(input.dim())) for side in (0, 1)])


def _stride_copy_shape(self: Tensor, shape: list[int]) -> Tensor:
    return self.new_empty(shape)


@operator(
    """npu::npu_stride_copy.out(Tensor self, int[] shape, int[] stride, Scalar storage_offset, *, Tensor(a!) out)
    -> Tensor(a!)""",
    shape=_stride_copy_shape,
)
@operator(
    "npu::npu_stride_copy(Tensor self, int[] shape, int[] stride, Scalar storage_offset) -> Tensor",
    shape=_stride_copy_shape,
)
def npu_stride_copy(self: Tensor, shape: list[int], stride: list[int], storage_offset: int) -> Tensor:
    """A copy of the elements of storage that a shape, strides and an offset pick out."""
    return _copy(self.as_strided(shape, stride, int(storage_offset)))


@operator("npu::npu_stride_add(Tensor self, Tensor other, Scalar offset1, Scalar offset2, Scalar c1_len) -> Tensor")
def npu_stride_add(self: Tensor, other: Tensor, offset1: int, offset2: int, c1_len: int) -> Tensor:
    """Add two runs of channels. Offsets and length count blocks, and the last block is padded with zeros."""

    def blocks(name: str, x: Tensor, offset: int) -> Tensor:
        require(x.dim() >= 2, f"{name} must have a channel dimension, but has shape {list(x.shape)}")
        available = ceil_div(x.shape[1], _BLOCK)
        require(
            offset >= 0 and c1_len > 0 and offset + c1_len <= available,
            f"{name} has {available} blocks of {_BLOCK} channels, so it cannot give {c1_len} from block {offset}",
        )
        padded = npu_pad(x, [0, 0, 0, available * _BLOCK - x.shape[1]])
        return padded.narrow(1, int(offset) * _BLOCK, int(c1_len) * _BLOCK)

    return blocks("self", self, offset1) + blocks("other", other, offset2)


@operator("npu::npu_view_copy(Tensor(a!) self, Tensor other, bool non_blocking) -> Tensor(a!)", hints=("non_blocking",))
def npu_view_copy(self: Tensor, other: Tensor) -> Tensor:
    """Copy `other`, which has the same dtype, into `self`."""
    require(self.dtype == other.dtype, f"other must have dtype {self.dtype} like self, but has {other.dtype}")
    return self.copy_(other)


@operator(
    "npu::copy_memory_(Tensor(a!) self, Tensor src, bool non_blocking=False) -> Tensor(a!)",
    shape=like_self,
    hints=("non_blocking",),
    limits="Elements are copied in logical order, also between tensors in different tiled formats.",
)
def copy_memory_(self: Tensor, src: Tensor) -> Tensor:
    """Copy consecutive elements of storage, whatever the shapes and strides."""
    require(self.dtype == src.dtype, "input tensors of copy_memory_ should have same dtype")
    run = (self.numel(),), (1,)
    self.as_strided(*run).copy_(src.as_strided(*run).clone())
    return self


@operator("npu::one_(Tensor(a!) self) -> Tensor(a!)", deprecated=True)
def one_(self: Tensor) -> Tensor:
    """Fill with ones."""
    return self.fill_(1)
