"""The backward operators that the chip's backend adds for ATen's losses."""

import math
from itertools import zip_longest

from torch import Tensor

from npusim.numerics.dtypes import widen
from npusim.numerics.preconditions import require_broadcast, require_choice
from npusim.ops.registry import operator


def _seeds(grad_output: Tensor, self: Tensor, target: Tensor, reduction: int, **weights: Tensor | None) -> Tensor:
    """The gradient of each element's loss, in the shape that `self` and `target` broadcast to."""
    require_choice("reduction", reduction, 0, 1, 2)
    pairs = zip_longest(reversed(self.shape), reversed(target.shape), fillvalue=1)
    shape = [other if size == 1 else size for size, other in pairs][::-1]
    for name, tensor in {"target": target, "grad_output": grad_output, **weights}.items():
        if tensor is not None:
            require_broadcast(name, tensor, shape or [1])
    return (widen(grad_output) / (math.prod(shape) if reduction == 1 else 1)).expand(shape or [1])


def _summed(slopes: Tensor, like: Tensor) -> Tensor:
    return slopes.sum_to_size(like.shape).to(like.dtype)


@operator(
    """npu::kl_div_backward(Tensor grad_output, Tensor self, Tensor target, int reduction=Mean, *,
    bool log_target=False) -> Tensor"""
)
def kl_div_backward(grad_output: Tensor, self: Tensor, target: Tensor, reduction: int, log_target: bool) -> Tensor:
    """The gradient of `kl_div` for its input."""
    seeds = _seeds(grad_output, self, target, reduction)
    return _summed(-seeds * (widen(target).exp() if log_target else target), self)


@operator(
    """npu::kl_div_target_backward(Tensor grad_output, Tensor self, Tensor target, int reduction=Mean, *,
    bool log_target=False) -> Tensor"""
)
def kl_div_target_backward(
    grad_output: Tensor, self: Tensor, target: Tensor, reduction: int, log_target: bool
) -> Tensor:
    """The gradient of `kl_div` for its target."""
    seeds, y = _seeds(grad_output, self, target, reduction), widen(target)
    return _summed(seeds * (y.exp() * (y + 1 - self) if log_target else (y.log() + 1 - self).where(y != 0, 0)), target)


@operator("npu::l1_loss_backward(Tensor grad_output, Tensor self, Tensor target, int reduction) -> Tensor")
def l1_loss_backward(grad_output: Tensor, self: Tensor, target: Tensor, reduction: int) -> Tensor:
    """The gradient of `l1_loss` for its input."""
    return _summed(_seeds(grad_output, self, target, reduction) * (widen(self) - target).sign(), self)


@operator(
    """npu::npu_binary_cross_entropy_with_logits_backward(Tensor grad_output, Tensor self, Tensor target,
    Tensor? weight_opt, Tensor? pos_weight_opt, int reduction) -> Tensor"""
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
    seeds = _seeds(grad_output, self, target, reduction, weight_opt=weight_opt, pos_weight_opt=pos_weight_opt)
    x, positives = widen(self), widen(target) if pos_weight_opt is None else widen(target) * pos_weight_opt
    slopes = seeds * ((1 - widen(target)) * x.sigmoid() - positives * (-x).sigmoid())
    return _summed(slopes if weight_opt is None else slopes * weight_opt, self)
