"""Booleans packed eight to a byte, the first in the lowest bit."""

import numpy as np
import torch
from torch import Tensor


def pack_bits(flags: Tensor) -> Tensor:
    return torch.tensor(np.packbits(flags.flatten().numpy(), bitorder="little"))


def unpack_bits(packed: Tensor, count: int | None = None) -> Tensor:
    return torch.from_numpy(np.unpackbits(packed.flatten().numpy(), count=count, bitorder="little")).bool()
