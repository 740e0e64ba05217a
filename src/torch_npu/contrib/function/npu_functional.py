"""Dropout whose mask takes a byte an element."""

import torch
from torch import Tensor

from torch_npu.contrib._checks import expect, expect_probability


def dropout_with_byte_mask(input1: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    expect_probability(p)
    expect(not inplace, "dropout_with_byte_mask has no in-place form, so inplace must be False")
    return torch.ops.npu.dropout_with_byte_mask(input1, p, training)
