"""Booleans packed eight to a byte, the first in the lowest bit."""

import numpy as np
import torch
from torch import Tensor

from npusim.numerics.preconditions import has_values
from npusim.numerics.sizes import ceil_div


def pack_bits(flags: Tensor) -> Tensor:
    if not has_values(flags):
        return flags.new_empty(ceil_div(flags.numel(), 8), dtype=torch.uint8)
    return torch.tensor(np.packbits(flags.flatten().numpy(), bitorder="little"))


def unpack_bits(packed: Tensor, count: int | None = None) -> Tensor:
    if not has_values(packed):
        return packed.new_empty(8 * packed.numel() if count is None else count, dtype=torch.bool)
    return torch.from_numpy(np.unpackbits(packed.flatten().numpy(), count=count, bitorder="little")).bool()
