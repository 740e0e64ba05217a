"""Defects in the kernels that resize, pool and convolve."""

from torch import Tensor

from npusim.ops.defects import defect


@defect(
    "upsample_linear1d.shrinking",
    "linear interpolation to 1/480 of the length, or less, can crash the kernel (507015, aicore exception)",
    "Gather the two neighbours of each point with index_select and blend them, or do this step on the CPU.",
    "QwenAudio/CosyVoice#1937",
    operators="aten::upsample_linear1d aten::upsample_linear1d.out",
    proof="F.interpolate(f32(1, 9, 6720), scale_factor=<<1 / 480|1 / 2>>, mode='linear')",
)
def _shrinks_far(self: Tensor, output_size: list[int]) -> bool:
    return self.shape[-1] >= 480 * output_size[0] > 0
