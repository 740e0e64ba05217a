"""The HANS encoder, whose four buffers may come as one `out`."""

from collections.abc import Sequence

import torch
from torch import Tensor

__all__ = ["npu_hans_encode"]


def npu_hans_encode(
    input: Tensor, statistic: bool = False, reshuff: bool = False, *, out: Sequence[Tensor] = (), **buffers: Tensor
) -> tuple[Tensor, ...]:
    if len(out) not in (0, 4):
        raise ValueError(f"out must be (pdf, mantissa, fixed, var), but has {len(out)} entries")
    given = dict(zip(("pdf", "mantissa", "fixed", "var"), out))
    return torch.ops.npu.npu_hans_encode.out(input, statistic, reshuff, **given, **buffers)
