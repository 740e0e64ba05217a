"""R-FCN's position-sensitive pooling."""

import torch
from torch import Tensor, nn

from torch_npu.contrib._checks import expect


class PSROIPool(nn.Module):
    def __init__(
        self,
        pooled_height: int = 7,
        pooled_width: int = 7,
        spatial_scale: float = 0.0625,
        group_size: int = 7,
        output_dim: int = 22,
    ) -> None:
        super().__init__()
        sizes = pooled_height, pooled_width, group_size
        expect(len(set(sizes)) == 1, f"pooled_height, pooled_width and group_size must be equal, but are {sizes}")
        self.spatial_scale, self.group_size, self.output_dim = spatial_scale, group_size, output_dim

    def forward(self, features: Tensor, rois: Tensor) -> Tensor:
        """`rois` is (batch, 5, regions): an image's index, then x1, y1, x2, y2."""
        return torch.ops.npu.npu_ps_roi_pooling(features, rois, self.spatial_scale, self.group_size, self.output_dim)

    def extra_repr(self) -> str:
        return f"spatial_scale={self.spatial_scale}, group_size={self.group_size}, output_dim={self.output_dim}"
