"""Switch deterministic algorithms for a stretch of the forward pass, and for the same stretch of backward."""

from typing import Any

import torch

__all__ = ["disable_deterministic_with_backward", "enable_deterministic_with_backward"]


class _Boundary(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, after: bool) -> torch.Tensor:
        ctx.before = not after
        torch.use_deterministic_algorithms(after)
        return tensor

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor) -> tuple[torch.Tensor, None]:
        torch.use_deterministic_algorithms(ctx.before)
        return grads[0], None


def enable_deterministic_with_backward(tensor: torch.Tensor) -> torch.Tensor:
    return _Boundary.apply(tensor, True)


def disable_deterministic_with_backward(tensor: torch.Tensor) -> torch.Tensor:
    return _Boundary.apply(tensor, False)


for _function in (enable_deterministic_with_backward, disable_deterministic_with_backward):
    vars(_function)["_dynamo_forbidden"] = True  # a compiled graph would drop the switch
