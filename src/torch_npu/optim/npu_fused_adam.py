"""`NpuFusedAdam`."""

import torch
from torch.optim.adam import adam
from torch.optim.optimizer import ParamsT

from torch_npu.optim.npu_fused_optim_base import Batch, Group, NpuFusedOptimizerBase, validated

__all__ = ["NpuFusedAdam"]


def adam_update(group: Group, batch: Batch, decoupled: bool) -> None:
    beta1, beta2 = group["betas"]
    moments = batch.buffers("exp_avg"), batch.buffers("exp_avg_sq")
    maxima = batch.buffers("max_exp_avg_sq", wanted=group["amsgrad"])
    settings = {name: group[name] for name in ("lr", "eps", "weight_decay", "amsgrad")}
    settings |= {"beta1": beta1, "beta2": beta2, "decoupled_weight_decay": decoupled}
    adam(batch.params, batch.grads, *moments, maxima, batch.count_step(), maximize=False, **settings)


class NpuFusedAdam(NpuFusedOptimizerBase):
    """`torch.optim.Adam` on combined tensors."""

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
    ) -> None:
        settings = validated(
            torch.optim.Adam, lr=lr, betas=tuple(map(float, betas)), eps=eps, weight_decay=weight_decay, amsgrad=amsgrad
        )
        super().__init__(params, settings)

    def _update(self, group: Group, batch: Batch) -> None:
        adam_update(group, batch, decoupled=False)
