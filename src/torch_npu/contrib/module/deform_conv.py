"""Deformable convolution, version 2, with torchvision's order of offsets: a (y, x) pair for each tap."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.utils import _pair


class ModulatedDeformConv2dFunction(torch.autograd.Function):
    """The two indices put the offsets' channels into the operator's order and back."""

    @staticmethod
    def forward(
        ctx: Any,
        input_tensor: Tensor,
        offset_ori: Tensor,
        mask: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        with_bias: bool = False,
        stride: int = 1,
        padding: int = 0,
        dilation: int = 1,
        groups: int = 1,
        deformable_groups: int = 1,
        sort_index_for_npu_fp: Any = None,
        sort_index_for_npu_bp: Any = None,
    ) -> Tensor:
        images, planes = input_tensor.float(), torch.cat([offset_ori[:, sort_index_for_npu_fp], mask], 1).float()
        window = [1, 1, stride, stride], [padding] * 4, [1, 1, dilation, dilation]
        ctx.settings = weight.shape[2:], *window, groups, deformable_groups
        result, samples = torch.ops.npu.npu_deformable_conv2d(images, weight, planes, bias, *ctx.settings)
        ctx.save_for_backward(images, samples, weight, planes, sort_index_for_npu_bp)
        ctx.with_bias = with_bias
        return result

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        images, *saved, order = ctx.saved_tensors
        images, weight, planes, bias = torch.ops.npu.npu_deformable_conv2dbk(images, grad_output, *saved, *ctx.settings)
        return images, planes[:, order], planes[:, len(order) :], weight, bias if ctx.with_bias else None, *[None] * 8


class ModulatedDeformConv(nn.Module):
    """With `pack`, the module predicts the offsets and the mask. Without it, the input is (images, offsets, mask)."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int | tuple[int, int],
        stride: int = 1,
        padding: int = 0,
        dilation: int = 1,
        groups: int = 1,
        deformable_groups: int = 1,
        bias: bool = True,
        pack: bool = True,
    ) -> None:
        super().__init__()
        self.in_channels, self.out_channels, self.kernel_size = in_channels, out_channels, _pair(kernel_size)
        self.stride, self.padding, self.dilation = stride, padding, dilation
        self.groups, self.deformable_groups, self.with_bias, self.pack = groups, deformable_groups, bias, pack
        self.weight = nn.Parameter(torch.empty(out_channels, in_channels // groups, *self.kernel_size))
        self.bias = nn.Parameter(torch.empty(out_channels)) if bias else None
        self.taps = deformable_groups * self.weight.shape[2:].numel()
        if pack:
            self.conv_offset = nn.Conv2d(in_channels, 3 * self.taps, self.kernel_size, stride, padding)
        self.init_param()

    def init_param(self) -> None:
        """Start as a plain convolution: nothing shifted, and every tap at half strength."""
        bound = (self.in_channels * self.weight.shape[2:].numel()) ** -0.5
        for parameter in self.parameters():
            nn.init.zeros_(parameter)
        nn.init.uniform_(self.weight, -bound, bound)

    def forward(self, x: Any) -> Tensor:
        if self.pack:
            offset, logits = self.conv_offset(x).split(2 * self.taps, 1)
            mask = logits.sigmoid()
        else:
            x, offset, mask = x
        order = torch.arange(2 * self.taps).view(-1, 2).T.flip(0).flatten()
        operands = x, offset, mask, self.weight, self.bias, self.with_bias
        settings = self.stride, self.padding, self.dilation, self.groups, self.deformable_groups
        return ModulatedDeformConv2dFunction.apply(*operands, *settings, order, order.argsort())


DCNv2 = ModulatedDeformConv
