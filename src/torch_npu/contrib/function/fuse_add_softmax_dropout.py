"""Attention probabilities from scores."""

from collections.abc import Callable

import torch
from torch import Tensor

from npusim.rules.notices import warn_once


def fuse_add_softmax_dropout(
    training: bool,
    dropout: Callable[[Tensor], Tensor],
    attn_mask: Tensor,
    attn_scores: Tensor,
    attn_head_size: int,
    p: float = 0.5,
    dim: int = -1,
) -> Tensor:
    """The sizes that the fused operator serves use `training` and `p`; the others call `dropout`."""
    if dim not in (-1, 3):
        warn_once(f"As on the chip, fuse_add_softmax_dropout normalises the last dimension, although dim is {dim}.")
    batch, heads, length, _ = attn_scores.shape
    scale = attn_head_size**-0.5
    if length in (128, 256, 384, 512) and batch * heads % 32 == 0:
        return torch.ops.npu.npu_dropout_with_add_softmax(attn_scores, attn_mask, scale, p if training else 0, -1)[2]
    return dropout(attn_mask.add(attn_scores, alpha=scale).softmax(-1))
