"""ShuffleNet's mixing of the channels of two branches."""

import torch
from torch import Tensor, nn

from torch_npu.contrib._checks import expect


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
        both = torch.cat([x1, x2], 1)
        if not self.split_shuffle:
            return both.index_select(1, self.order)
        return tuple(both.index_select(1, part) for part in self.order.tensor_split([self.group_len]))
