"""ShuffleNet's mixing of the channels of two branches."""

from typing import Any

import torch
from torch import Tensor, nn

from torch_npu.contrib._checks import expect


def indexselect_full_implementation_forward(x1: Tensor, x2: Tensor, fp_index: Tensor) -> Tensor:
    """The listed channels of two joined branches."""
    return torch.cat([x1, x2], 1).index_select(1, fp_index)


def indexselect_half_implementation_forward(
    x1: Tensor, x2: Tensor, fp_index1: Tensor, fp_index2: Tensor
) -> tuple[Tensor, ...]:
    return _pick(torch.cat([x1, x2], 1), fp_index1, fp_index2)


def _pick(x: Tensor, *lists: Tensor) -> tuple[Tensor, ...]:
    return tuple(x.index_select(1, channels) for channels in lists)


class IndexSelectFullImplementation(torch.autograd.Function):
    """A shuffle whose caller supplies the inverse: `bp_index1` says where the channels of `x1` went, and so on."""

    @staticmethod
    def forward(ctx: Any, x1: Tensor, x2: Tensor, fp_index: Tensor, bp_index1: Tensor, bp_index2: Tensor) -> Tensor:
        ctx.save_for_backward(bp_index1, bp_index2)
        return indexselect_full_implementation_forward(x1, x2, fp_index)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        return *_pick(grad_output, *ctx.saved_tensors), *[None] * 3


class IndexSelectHalfImplementation(torch.autograd.Function):
    """The same, with the result in two parts."""

    @staticmethod
    def forward(
        ctx: Any, x1: Tensor, x2: Tensor, fp_index1: Tensor, fp_index2: Tensor, bp_index1: Tensor, bp_index2: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.save_for_backward(bp_index1, bp_index2)
        return indexselect_half_implementation_forward(x1, x2, fp_index1, fp_index2)

    @staticmethod
    def backward(ctx: Any, grad_output1: Tensor, grad_output2: Tensor) -> tuple[Tensor | None, ...]:
        return *indexselect_half_implementation_forward(grad_output1, grad_output2, *ctx.saved_tensors), *[None] * 4


class ChannelShuffle(nn.Module):
    """Interleave the groups of `cat([x1, x2], 1)`. With `split_shuffle`, return the first group and the rest apart."""

    def __init__(self, in_channels: int, groups: int = 2, split_shuffle: bool = True) -> None:
        super().__init__()
        expect(groups > 0 and in_channels % groups == 0, f"groups must divide {in_channels} channels, but is {groups}")
        self.group_len, self.split_shuffle = in_channels // groups, split_shuffle
        self.order = torch.arange(in_channels).view(groups, -1).T.flatten()

    def check_self(self, x: Tensor) -> None:
        """Follow the input to its device."""
        self.order = self.order.to(x.device)

    def forward(self, x1: Tensor, x2: Tensor) -> Tensor | tuple[Tensor, ...]:
        self.check_self(x1)
        if self.split_shuffle:
            return indexselect_half_implementation_forward(x1, x2, *self.order.tensor_split([self.group_len]))
        return indexselect_full_implementation_forward(x1, x2, self.order)
