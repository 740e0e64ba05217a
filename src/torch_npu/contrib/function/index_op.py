"""Assignment through a mask."""

import torch
from torch import Tensor

from torch_npu.contrib._checks import expect


def npu_fast_condition_index_put(x: Tensor, condition: Tensor, value: float) -> Tensor:
    """Like `x[condition] = value`, but `x` is left as it is."""
    expect(condition.dtype == torch.bool, f"Expected a condition of torch.bool, but got {condition.dtype}", TypeError)
    whole = isinstance(value, (int, float)) and value in (0, 1)  # these two never promote an integer tensor
    return torch.where(condition, bool(value) if whole else value, x)
