"""`NpuFusedBertAdam`."""

import math
from collections.abc import Callable

import torch
from torch.optim.optimizer import ParamsT, required

from torch_npu.optim.npu_fused_optim_base import Batch, Group, NpuFusedOptimizerBase, advance_moments, clip, validated

__all__ = ["NpuFusedBertAdam"]

# The share of the learning rate after the warm-up, from the share of training that is done.
_DECAYS: dict[str, Callable[[float, float], float]] = {
    "warmup_constant": lambda done, warmup: 1.0,
    "warmup_linear": lambda done, warmup: max((1 - done) / (1 - warmup), 0),
    "warmup_cosine": lambda done, warmup: (1 + math.cos(math.pi * done)) / 2,
    "warmup_poly": lambda done, warmup: math.sqrt(max(1 - done, 0)),
}


def _rate(group: Group, steps: int) -> float:
    if group["t_total"] == -1:
        return group["lr"]
    done, warmup = steps / group["t_total"], group["warmup"]
    return group["lr"] * (done / warmup if done < warmup else _DECAYS[group["schedule"]](done, warmup))


class NpuFusedBertAdam(NpuFusedOptimizerBase):
    """BERT's Adam: no bias correction, a built-in schedule, and clipping over each group's gradients of one dtype."""

    def __init__(
        self,
        params: ParamsT,
        lr: float = required,  # type: ignore[assignment]
        warmup: float = -1,
        t_total: int = -1,
        schedule: str = "warmup_linear",
        b1: float = 0.9,
        b2: float = 0.999,
        e: float = 1e-6,
        weight_decay: float = 0.01,
        max_grad_norm: float = 1.0,
    ) -> None:
        validated(torch.optim.Adam, lr=0.0 if lr is required else lr, betas=(float(b1), float(b2)), eps=e)
        if warmup != -1 and not 0 <= warmup < 1:
            raise ValueError(f"Invalid warmup: {warmup}. It must be -1 or lie in [0, 1).")
        if schedule not in _DECAYS:
            raise ValueError(f"Invalid schedule parameter: {schedule}. Choose one of {', '.join(_DECAYS)}.")
        timing = {"lr": lr, "schedule": schedule, "warmup": warmup, "t_total": t_total}
        update = {"b1": b1, "b2": b2, "e": e, "weight_decay": weight_decay, "max_grad_norm": max_grad_norm}
        super().__init__(params, timing | update)

    def _update(self, group: Group, batch: Batch) -> None:
        if (max_norm := self.defaults["max_grad_norm"]) > 0:  # upstream ignores a group's own setting
            clip(batch.grads, max_norm)
        moments = advance_moments(batch, batch.grads, group["b1"], group["b2"])
        for param, state, (mean, square) in zip(batch.params, batch.states, moments):
            change = (mean / (square.sqrt() + group["e"])).add_(param, alpha=max(group["weight_decay"], 0))
            param.sub_(change * _rate(group, state["step"] - 1))
