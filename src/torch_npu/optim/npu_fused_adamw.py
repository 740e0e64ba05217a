"""`NpuFusedAdamW`."""

import torch
from torch.optim.optimizer import ParamsT

from torch_npu.optim.npu_fused_adam import adam_update
from torch_npu.optim.npu_fused_optim_base import Batch, Group, NpuFusedOptimizerBase, validated

__all__ = ["NpuFusedAdamW"]


class NpuFusedAdamW(NpuFusedOptimizerBase):
    """`torch.optim.AdamW` on combined tensors."""

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
    ) -> None:
        settings = validated(
            torch.optim.AdamW,
            lr=lr,
            betas=tuple(map(float, betas)),
            eps=eps,
            weight_decay=weight_decay,
            amsgrad=amsgrad,
        )
        super().__init__(params, settings)

    def _update(self, group: Group, batch: Batch) -> None:
        adam_update(group, batch, decoupled=True)
