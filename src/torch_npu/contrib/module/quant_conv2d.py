"""A convolution whose input and weight are both quantised."""

from typing import Any

import torch
from torch.nn.modules.utils import _pair

from npusim.target.errors import Code, suffix
from torch_npu.contrib.module._quantised import QuantisedModule

__all__ = ["QuantConv2d"]

_PASSED_ON = ("groups", "offset_x", "round_mode", "output_dtype", "bias", "offset", "input_dtype", "weight_dtype")


class QuantConv2d(QuantisedModule):
    """`npu_quant_conv2d` as a layer. As upstream, `device` and `dtype` are unused."""

    scale: torch.Tensor

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int | tuple[int, int],
        output_dtype: int | torch.dtype,
        stride: int | tuple[int, int] = 1,
        padding: int | tuple[int, int] = 0,
        dilation: int | tuple[int, int] = 1,
        groups: int = 1,
        bias: bool = True,
        offset: bool = False,
        offset_x: int = 0,
        round_mode: str = "rint",
        input_dtype: int | None = None,
        weight_dtype: int | None = None,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        if offset:
            raise ValueError(f"offset must be False, but is {offset}" + suffix(Code.VALUE, "OPS"))
        super().__init__()
        self.in_channels, self.out_channels, self.groups = in_channels, out_channels, groups
        self.kernel_size, self.stride, self.padding, self.dilation = map(
            _pair, (kernel_size, stride, padding, dilation)
        )
        self.input_dtype, self.weight_dtype, self.output_dtype = input_dtype, weight_dtype, output_dtype
        self.offset_x, self.round_mode = offset_x, round_mode
        self._placeholder("weight", out_channels, in_channels // groups, *self.kernel_size)
        self._placeholder("scale", out_channels, dtype=torch.int64)
        self._placeholder("bias", out_channels, wanted=bias)
        self._placeholder("offset", wanted=False)

    def forward(self, quant_conv2d_input: torch.Tensor) -> torch.Tensor:
        scale = torch.ops.npu.npu_trans_quant_param(self.scale) if self.scale.dtype == torch.float32 else self.scale
        geometry, extras = (
            (self.stride, self.padding, self.dilation),
            {name: getattr(self, name) for name in _PASSED_ON},
        )
        return torch.ops.npu.npu_quant_conv2d(quant_conv2d_input, self.weight, scale, *geometry, **extras)
