"""`NpuFusedAdadelta`."""

import torch
from torch.optim.adadelta import adadelta
from torch.optim.optimizer import ParamsT

from torch_npu.optim.npu_fused_optim_base import Batch, Group, NpuFusedOptimizerBase, validated

__all__ = ["NpuFusedAdadelta"]


class NpuFusedAdadelta(NpuFusedOptimizerBase):
    """`torch.optim.Adadelta` on combined tensors."""

    def __init__(
        self, params: ParamsT, lr: float = 1.0, rho: float = 0.9, eps: float = 1e-6, weight_decay: float = 0
    ) -> None:
        super().__init__(params, validated(torch.optim.Adadelta, lr=lr, rho=rho, eps=eps, weight_decay=weight_decay))

    def _update(self, group: Group, batch: Batch) -> None:
        averages = batch.buffers("square_avg"), batch.buffers("acc_delta")
        settings = {name: group[name] for name in ("lr", "rho", "eps", "weight_decay")}
        adadelta(batch.params, batch.grads, *averages, batch.count_step(), maximize=False, **settings)
