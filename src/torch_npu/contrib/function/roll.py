"""The cyclic shift of Swin Transformer's windows."""

from collections.abc import Sequence
from itertools import product
from typing import Any

import torch
from torch import Tensor

from npusim.rules.notices import warn_once
from torch_npu.contrib._checks import expect


def _runs(size: int, shift: int) -> list[tuple[slice, slice]]:
    """Where the two runs of a shifted dimension go, and where they come from."""
    shift %= max(size, 1)
    return [(slice(shift, None), slice(size - shift)), (slice(shift), slice(size - shift, None))]


class _Roll(torch.autograd.Function):
    """Four blocks, each copied once, where `torch.roll` copies everything for each dimension."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, down: int, across: int) -> Tensor:
        ctx.inverse, result = (-down, -across), x.new_empty(x.shape)
        for (rows, old_rows), (columns, old_columns) in product(_runs(x.shape[1], down), _runs(x.shape[2], across)):
            result[:, rows, columns] = x[:, old_rows, old_columns]
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return _Roll.apply(grad, *ctx.inverse), None, None


def roll(x: Tensor, shifts: Sequence[int], dims: Sequence[int]) -> Tensor:
    """Shift the height and width of a batch of channels-last images."""
    expect(x.dim() == 4, f"Expected x.dim() == 4, but got {x.dim()}")
    expect(len(shifts) == len(dims) == 2, f"Expected two shifts and two dims, but got {shifts} and {dims}")
    if [dim % 4 for dim in dims] != [1, 2]:
        warn_once(f"As on the chip, contrib's roll shifts dimensions 1 and 2, although dims is {dims}.")
    return _Roll.apply(x, *shifts)
