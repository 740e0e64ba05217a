"""Switch deterministic algorithms: for the process, or for a stretch of forward and the same stretch of backward."""

from typing import Any

import torch

from npusim.device import options
from npusim.target.errors import Code, suffix

__all__ = ["disable_deterministic_with_backward", "enable_deterministic_with_backward", "set_deterministic_level"]


def set_deterministic_level(level: int) -> None:
    """Any level above 0 turns torch's deterministic algorithms on. The level picks CANN's kernels; it is stored."""
    if level not in range(3):
        raise RuntimeError(f"level must be 0, 1 or 2 (3 needs CANN 9.2.0), but is {level!r}" + suffix(Code.VALUE))
    torch.use_deterministic_algorithms(level > 0)
    options.store("DETERMINISTIC_LEVEL", str(level))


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
