"""Normalisation of padded sequences, as speech models apply it to their features."""

import torch
from torch import Tensor

from npusim.numerics.dtypes import widen
from npusim.numerics.preconditions import require_choice, require_within
from npusim.ops.registry import operator


@operator(
    "npu::npu_normalize_batch(Tensor self, Tensor seq_len, int normalize_type=0) -> Tensor",
    shapes="self[B,_,_] seq_len[B]",
)
def npu_normalize_batch(self: Tensor, seq_len: Tensor, normalize_type: int) -> Tensor:
    """Give padded sequences a mean of 0 and a deviation of 1.
    Statistics come from each sequence's own frames: for each feature (type 0) or over all features (type 1).
    """
    require_within("seq_len", seq_len, 0, self.shape[2] + 1)
    require_choice("normalize_type", normalize_type, 0, 1)
    dims = (1, 2) if normalize_type else (2,)
    real = (torch.arange(self.shape[2], device=self.device) < seq_len[:, None, None]).expand_as(self)
    count = real.sum(dims, keepdim=True)
    centred = widen(self) - widen(self).where(real, 0).sum(dims, keepdim=True) / count
    deviation = (centred.where(real, 0).square().sum(dims, keepdim=True) / (count - 1)).sqrt()
    return (centred / (deviation + 1e-5)).to(self.dtype)
