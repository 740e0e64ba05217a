"""The cyclic shift of Swin Transformer's windows."""

from collections.abc import Sequence

import torch
from torch import Tensor

from npusim.errors import warn_once
from torch_npu.contrib._checks import expect


def roll(x: Tensor, shifts: Sequence[int], dims: Sequence[int]) -> Tensor:
    """Shift the height and width of a batch of channels-last images."""
    expect(x.dim() == 4, f"Expected x.dim() == 4, but got {x.dim()}")
    expect(len(shifts) == len(dims) == 2, f"Expected two shifts and two dims, but got {shifts} and {dims}")
    if [dim % 4 for dim in dims] != [1, 2]:
        warn_once(f"As on the chip, contrib's roll shifts dimensions 1 and 2, although dims is {dims}.")
    order = torch.arange(x.shape[1:3].numel(), device=x.device).view(x.shape[1:3]).roll(tuple(shifts), (0, 1))
    return x.flatten(1, 2).index_select(1, order.flatten()).view(x.shape)  # one copy, where roll makes two
