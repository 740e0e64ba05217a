"""`NpuFusedRMSpropTF`."""

import torch
from torch.optim.optimizer import ParamsT

from torch_npu.optim.npu_fused_optim_base import Batch, Group, NpuFusedOptimizerBase, validated

__all__ = ["NpuFusedRMSpropTF"]


class NpuFusedRMSpropTF(NpuFusedOptimizerBase):
    """TensorFlow's RMSprop: the mean square starts at one, `eps` is under the root, and momentum holds the rate."""

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-2,
        alpha: float = 0.9,
        eps: float = 1e-10,
        weight_decay: float = 0,
        momentum: float = 0.0,
        centered: bool = False,
        decoupled_decay: bool = False,
        lr_in_momentum: bool = True,
    ) -> None:
        settings = validated(
            torch.optim.RMSprop,
            lr=lr,
            alpha=alpha,
            eps=eps,
            weight_decay=weight_decay,
            momentum=momentum,
            centered=centered,
        )
        super().__init__(params, settings | {"decoupled_decay": decoupled_decay, "lr_in_momentum": lr_in_momentum})

    def _update(self, group: Group, batch: Batch) -> None:
        batch.count_step()
        batch.buffers("square_avg", fill=1)
        batch.buffers("grad_avg", wanted=group["centered"])
        batch.buffers("momentum_buffer", wanted=group["momentum"])
        share, decay = 1 - group["alpha"], group["weight_decay"]
        inner, outer = (group["lr"], 1) if group["lr_in_momentum"] else (1, group["lr"])
        for param, grad, state in zip(*batch):
            if group["decoupled_decay"]:
                param.sub_(param, alpha=decay)
            elif decay:
                grad = grad.add(param, alpha=decay)
            spread = state["square_avg"].lerp_(grad.square(), share)
            if group["centered"]:
                spread = spread - state["grad_avg"].lerp_(grad, share).square()
            root = (spread + group["eps"]).sqrt_()
            if group["momentum"]:
                velocity = state["momentum_buffer"].mul_(group["momentum"]).addcdiv_(grad, root, value=inner)
                param.sub_(velocity, alpha=outer)
            else:
                param.addcdiv_(grad, root, value=-group["lr"])
