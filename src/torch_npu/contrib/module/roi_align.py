"""Mask R-CNN's pooling. The operator has no gradient of its own, so this adds it."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from torch_npu.contrib._checks import expect


class _Align(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, images: Tensor, rois: Tensor, size: Sequence[int], scale: float, samples: int, aligned: bool
    ) -> Tensor:
        (height, width), mode = size, 3 if aligned else 0
        ctx.save_for_backward(rois)
        ctx.settings = images.shape, width, height, scale, samples, mode
        return torch.ops.npu.npu_roi_align(images, rois, scale, height, width, samples, mode)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return torch.ops.npu.npu_roi_alignbk(grad, *ctx.saved_tensors, *ctx.settings), *[None] * 5


roi_align = _Align.apply


class ROIAlign(nn.Module):
    """`aligned` shifts the regions by half a pixel. A `sampling_ratio` of 0 takes about one sample a pixel."""

    def __init__(
        self, output_size: Sequence[int], spatial_scale: float, sampling_ratio: int, aligned: bool = True
    ) -> None:
        super().__init__()
        self.output_size, self.spatial_scale = output_size, spatial_scale
        self.sampling_ratio, self.aligned = sampling_ratio, aligned

    def _settings(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("output_size", "spatial_scale", "sampling_ratio", "aligned")}

    def forward(self, input_tensor: Tensor, rois: Tensor) -> Tensor:
        expect(rois.shape[1:] == (5,), f"Expected rois of shape [*, 5], but got {list(rois.shape)}")
        return roi_align(input_tensor.float(), rois, *self._settings().values())

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={value}" for name, value in self._settings().items())
