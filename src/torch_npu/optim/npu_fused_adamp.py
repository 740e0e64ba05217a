"""`NpuFusedAdamP`."""

import math

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from torch_npu.optim.npu_fused_optim_base import Batch, Group, NpuFusedOptimizerBase, advance_moments, validated

__all__ = ["NpuFusedAdamP"]


def _tangent(param: Tensor, grad: Tensor, change: Tensor, delta: float, eps: float) -> Tensor | None:
    """`change` less its part along `param`, if the gradient shows that the scale of each row, or of all, is idle."""
    for rows in (len(param), 1) if param.dim() > 1 and param.numel() else ():
        weights, slopes, steps = (tensor.reshape(rows, -1) for tensor in (param, grad, change))
        unit = weights / (weights.norm(dim=1, keepdim=True) + eps)
        cosines = (unit * slopes).sum(1).abs() / (slopes.norm(dim=1) + eps)
        if cosines.max() < delta / math.sqrt(weights.shape[1]):
            return (steps - unit * (unit * steps).sum(1, keepdim=True)).view(param.shape)
    return None


class NpuFusedAdamP(NpuFusedOptimizerBase):
    """AdamP: AdamW that keeps momentum from growing the norm of scale-invariant weights."""

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        delta: float = 0.1,
        wd_ratio: float = 0.1,
        nesterov: bool = False,
    ) -> None:
        settings = validated(
            torch.optim.AdamW, lr=lr, betas=tuple(map(float, betas)), eps=eps, weight_decay=weight_decay
        )
        super().__init__(params, settings | {"delta": delta, "wd_ratio": wd_ratio, "nesterov": nesterov})

    def _update(self, group: Group, batch: Batch) -> None:
        (beta1, beta2), lr, eps = group["betas"], group["lr"], group["eps"]
        for param, grad, state, (mean, square) in zip(*batch, advance_moments(batch, batch.grads, beta1, beta2)):
            direction = mean.lerp(grad, 1 - beta1) if group["nesterov"] else mean
            change = direction / (square.sqrt() / math.sqrt(1 - beta2 ** state["step"]) + eps)
            tangent = _tangent(param, grad, change, group["delta"], eps)
            param.mul_(1 - lr * group["weight_decay"] * (1 if tangent is None else group["wd_ratio"]))
            param.sub_(change if tangent is None else tangent, alpha=lr / (1 - beta1 ** state["step"]))
