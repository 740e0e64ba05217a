"""The backward operators that the chip's backend adds for ATen's losses."""

from collections.abc import Callable

import torch
from torch import Tensor

from npusim.numerics.dtypes import widen
from npusim.numerics.preconditions import require_choice
from npusim.ops.bodies import like_self
from npusim.ops.gradients import pull_back
from npusim.ops.registry import operator


def _slope(loss: Callable[[Tensor], Tensor], at: Tensor, grad: Tensor, reduction: int) -> Tensor:
    require_choice("reduction", reduction, 0, 1, 2)
    return pull_back(lambda x: (loss(x) * grad).sum(), [widen(at)], [widen(grad).new_ones(())])[0].to(at.dtype)


@operator(
    """npu::kl_div_backward(Tensor grad_output, Tensor self, Tensor target, int reduction=Mean, *,
    bool log_target=False) -> Tensor""",
    shape=like_self,
)
def kl_div_backward(grad_output: Tensor, self: Tensor, target: Tensor, reduction: int, log_target: bool) -> Tensor:
    """The gradient of `kl_div` for its input."""
    return _slope(
        lambda x: torch.kl_div(x, widen(target), reduction, log_target=log_target), self, grad_output, reduction
    )


@operator(
    """npu::kl_div_target_backward(Tensor grad_output, Tensor self, Tensor target, int reduction=Mean, *,
    bool log_target=False) -> Tensor""",
    shape=lambda target: target,
)
def kl_div_target_backward(
    grad_output: Tensor, self: Tensor, target: Tensor, reduction: int, log_target: bool
) -> Tensor:
    """The gradient of `kl_div` for its target."""
    return _slope(
        lambda y: torch.kl_div(widen(self), y, reduction, log_target=log_target), target, grad_output, reduction
    )


@operator(
    "npu::l1_loss_backward(Tensor grad_output, Tensor self, Tensor target, int reduction) -> Tensor",
    shape=like_self,
)
def l1_loss_backward(grad_output: Tensor, self: Tensor, target: Tensor, reduction: int) -> Tensor:
    """The gradient of `l1_loss` for its input."""
    return _slope(lambda x: torch.ops.aten.l1_loss(x, widen(target), reduction), self, grad_output, reduction)


@operator(
    """npu::npu_binary_cross_entropy_with_logits_backward(Tensor grad_output, Tensor self, Tensor target,
    Tensor? weight_opt, Tensor? pos_weight_opt, int reduction) -> Tensor""",
    shape=like_self,
)
def npu_binary_cross_entropy_with_logits_backward(
    grad_output: Tensor,
    self: Tensor,
    target: Tensor,
    weight_opt: Tensor | None,
    pos_weight_opt: Tensor | None,
    reduction: int,
) -> Tensor:
    """The gradient of `binary_cross_entropy_with_logits` for its logits."""

    def loss(logits: Tensor) -> Tensor:
        return torch.binary_cross_entropy_with_logits(logits, widen(target), weight_opt, pos_weight_opt, reduction)

    return _slope(loss, self, grad_output, reduction)
