"""The core's kernels for the hottest operators. They widen, compute and round a row in one pass.

Each takes only the usual case. The Python body takes the rest, and is the reference that tests hold the kernel to.
"""

import torch
from torch import Tensor

from npusim.numerics.dtypes import FLOATS
from npusim.numerics.preconditions import has_values


def take(first: Tensor, *others: Tensor) -> bool:
    """Whether these have values, one float dtype and dense rows, and autograd is not differentiating the body."""
    return all(
        has_values(each)
        and each.dtype == first.dtype in FLOATS
        and each.numel()
        and each.stride()[-1:] == (1,)
        and not (each.requires_grad and torch.is_grad_enabled())
        for each in (first, *others)
    )


swiglu = torch.ops.npusim.swiglu_rows.default
rms_norm = torch.ops.npusim.rms_norm_rows.default
rotate_halves = torch.ops.npusim.rotate_rows.default
quantise = torch.ops.npusim.quantise_rows.default
spread = torch.ops.npusim.spread_rows.default
