"""`a @ b.mT`, with a backward that transposes neither operand."""

from typing import Any

import torch
from torch import Tensor


class MatmulApply(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, left: Tensor, right: Tensor) -> Tensor:
        ctx.save_for_backward(left, right)
        return left @ right.mT

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        left, right = ctx.saved_tensors
        return grad @ right, grad.mT @ left
