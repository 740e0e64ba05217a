"""`NpuFusedRMSprop`."""

import torch
from torch.optim.optimizer import ParamsT
from torch.optim.rmsprop import rmsprop

from torch_npu.optim.npu_fused_optim_base import Batch, Group, NpuFusedOptimizerBase, validated

__all__ = ["NpuFusedRMSprop"]


class NpuFusedRMSprop(NpuFusedOptimizerBase):
    """`torch.optim.RMSprop` on combined tensors."""

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum: float = 0,
        centered: bool = False,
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
        super().__init__(params, settings)

    def _update(self, group: Group, batch: Batch) -> None:
        averages = batch.buffers("square_avg"), batch.buffers("grad_avg", wanted=group["centered"])
        momenta = batch.buffers("momentum_buffer", wanted=group["momentum"])
        settings = {name: group[name] for name in ("lr", "alpha", "eps", "weight_decay", "momentum", "centered")}
        rmsprop(batch.params, batch.grads, *averages, momenta, batch.count_step(), **settings)
