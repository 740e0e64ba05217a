"""`NpuFusedLamb`."""

import torch
from torch.optim.optimizer import ParamsT

from torch_npu.optim.npu_fused_optim_base import (
    Batch,
    Group,
    NpuFusedOptimizerBase,
    advance_moments,
    total_norm,
    validated,
)

__all__ = ["NpuFusedLamb"]


class NpuFusedLamb(NpuFusedOptimizerBase):
    """LAMB: Adam without bias correction, with each step scaled to its parameter's norm, which is capped at 10."""

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 0,
        adam: bool = False,
        use_global_grad_norm: bool = False,
    ) -> None:
        settings = validated(
            torch.optim.Adam, lr=lr, betas=tuple(map(float, betas)), eps=eps, weight_decay=weight_decay
        )
        super().__init__(params, settings)
        self.adam, self.use_global_grad_norm = adam, use_global_grad_norm

    def __getstate__(self) -> Group:
        return super().__getstate__() | {"adam": self.adam, "use_global_grad_norm": self.use_global_grad_norm}

    def _begin_step(self) -> None:
        self._divisor = max(float(total_norm(self._grads.values())), 1) if self.use_global_grad_norm else 1

    def _update(self, group: Group, batch: Batch) -> None:
        grads = [grad / self._divisor for grad in batch.grads]
        for param, (mean, square) in zip(batch.params, advance_moments(batch, grads, *group["betas"])):
            change = (mean / (square.sqrt() + group["eps"])).add_(param, alpha=group["weight_decay"])
            if not self.adam:
                size, length = (tensor.square().sum().sqrt() for tensor in (param, change))
                change *= torch.where((size == 0) | (length == 0), 1, size.clamp(max=10) / length)
            param.sub_(change, alpha=group["lr"])
