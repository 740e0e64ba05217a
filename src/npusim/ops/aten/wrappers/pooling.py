"""The indices of max pooling, which on the chip are int32 or a mask that only the gradient can read."""

import math
from typing import Any

import torch
from torch import Tensor

from npusim.device import options
from npusim.numerics.sizes import ceil_div
from npusim.ops import cann
from npusim.ops.aten.wrappers.declaration import Kernel, breaks, gives, wrapper
from npusim.rules.proof import Proof
from npusim.rules.rule import Rule
from npusim.target import machine
from npusim.target.chips import BEFORE_950, FROM_A2, Family

aten = torch.ops.aten

_SOURCE = wrapper("MaxPool2dWithIndices")
_COMPATIBLE = "Call torch_npu.npu.use_compatible_impl(True), or set TORCH_NPU_USE_COMPATIBLE_IMPL=1."
_SWITCH = "TORCH_NPU_USE_COMPATIBLE_IMPL=<<0|1>>"

INDICES = Rule(
    "max_pool2d.indices",
    "the indices of `max_pool2d` and `max_pool1d` are an int8 mask of another shape, which only the gradient can read. "
    "On the 950 and in compatible mode they are int32",
    _COMPATIBLE,
    _SOURCE,
    severity="warning",
    proof=Proof("assert F.max_pool2d(f32(1, 1, 4, 4), 2, return_indices=True)[1].shape == (1, 1, 2, 2)", env=_SWITCH),
)
MASK_AS_INDICES = Rule(
    "max_pool2d.unpool",
    "`max_unpool2d`, and the second derivative of `max_pool2d`, refuse the mask that `max_pool2d` gives as indices",
    _COMPATIBLE,
    _SOURCE,
    BEFORE_950,
    code=cann.CALL_FAILED,
    proof=Proof("F.max_unpool2d(*F.max_pool2d(f32(1, 1, 4, 4), 2, return_indices=True), 2)", env=_SWITCH),
)
VOLUME_INDICES = Rule(
    "max_pool3d.indices",
    "the indices of `max_pool3d`, and before the 950 of `adaptive_max_pool3d`, are int32",
    "Call .long() on them.",
    wrapper("MaxPool3dWithIndices"),
    FROM_A2,
    severity="warning",
    proof="assert F.max_pool3d(f32(1, 2, 2, 2), 2, return_indices=True)[1]<<|.long()>>.dtype == torch.int64",
)


def _gives_mask() -> bool:
    return machine.chip().family != Family.A5 and not options.uses_compatible_impl()


def _held_in(mask: Tensor, pooled: Tensor) -> Tensor | None:
    """CANN's layout is not public. Ours begins with the indices as int32, unless the window is one element."""
    plane, count = mask.flatten(-2).view(torch.int32), math.prod(pooled.shape[-2:])
    return plane[..., :count].unflatten(-1, pooled.shape[-2:]) if count <= plane.shape[-1] else None


@gives(INDICES, "max_pool2d_with_indices")
def _pool(usual: Kernel, self: Tensor, kernel_size: list[int], *geometry: Any) -> tuple[Tensor, Tensor]:
    pooled, indices = usual(self, kernel_size, *geometry)
    if not _gives_mask():
        return pooled, indices.int()
    blocks = ceil_div(math.prod(pooled.shape[-2:]), 16) + 1
    mask = indices.new_zeros(*pooled.shape[:-2], kernel_size[0] * kernel_size[-1], 32 * blocks, dtype=torch.int8)
    if (room := _held_in(mask, pooled)) is not None:
        room.copy_(indices)
    return pooled, mask


@gives(INDICES, "max_pool2d_with_indices_backward", dtypes=(torch.int8, torch.int32))
def _pool_backward(usual: Kernel, grad: Tensor, self: Tensor, *rest: Any) -> Tensor:
    *geometry, indices = rest
    if indices.dtype == torch.int8 and (indices := _held_in(indices, grad)) is None:
        indices = aten.max_pool2d_with_indices(self, *geometry)[1]
    return usual(grad, self, *geometry, indices.long())


@gives(INDICES, "max_unpool2d", dtypes=(torch.int8, torch.int32))
def _unpool(usual: Kernel, self: Tensor, indices: Tensor, output_size: list[int]) -> Tensor:
    """A mask gets here only past its refusal."""
    held = _held_in(indices, self) if indices.dtype == torch.int8 else None
    return usual(self, (indices if held is None else held).long(), output_size)


def _in_second_derivative() -> str | None:
    node = torch._C._current_autograd_node()
    if node is None or not node.name().startswith("MaxPool2DWithIndices"):
        return None
    return cann.wrong_dtype("aclnnGather", "index", torch.int8, (torch.int32, torch.int64))


breaks(MASK_AS_INDICES, "gather", _in_second_derivative, dtypes=(torch.int8,), dtypes_of=("index",))
breaks(
    MASK_AS_INDICES,
    "max_unpool2d",
    lambda: cann.wrong_dtype("aclnnMaxUnpool2d", "indices", torch.int8, (torch.int32, torch.int64)),
    dtypes=(torch.int8,),
    dtypes_of=("indices",),
)
breaks(
    Rule(
        "max_pool2d.dilation",
        "`max_pool2d` and `max_pool1d` take no dilation",
        "Take the maximum over F.unfold, or do this step on the CPU.",
        "pytorch:docs/zh/api/native_api/pytorch_2-13-0/torch-nn-functional.md",
        BEFORE_950,
        code=cann.CALL_FAILED,
        proof="F.max_pool2d(f32(1, 1, 4, 4), 2, dilation=<<2|1>>)",
    ),
    "max_pool2d_with_indices",
    lambda dilation: (
        max(dilation, default=1) > 1
        and _gives_mask()
        and cann.refusal("aclnnMaxPool2dWithMask", f"dilation must be 1, but is {dilation}.")
    ),
)


@gives(VOLUME_INDICES, "max_pool3d_with_indices")
def _pool_volume(usual: Kernel, *args: Any) -> tuple[Tensor, Tensor]:
    pooled, indices = usual(*args)
    return pooled, indices.int()


@gives(VOLUME_INDICES, "adaptive_max_pool3d")
def _pool_volume_adaptively(usual: Kernel, self: Tensor, output_size: list[int]) -> tuple[Tensor, Tensor]:
    pooled, indices = usual(self, output_size)
    return pooled, indices if self.dtype == torch.float64 or machine.chip().family == Family.A5 else indices.int()
