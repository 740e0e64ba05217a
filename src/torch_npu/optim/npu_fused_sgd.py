"""`NpuFusedSGD`."""

import torch
from torch.optim.optimizer import ParamsT, required
from torch.optim.sgd import sgd

from torch_npu.optim.npu_fused_optim_base import Batch, Group, NpuFusedOptimizerBase, validated

__all__ = ["NpuFusedSGD"]


class NpuFusedSGD(NpuFusedOptimizerBase):
    """`torch.optim.SGD` on combined tensors."""

    def __init__(
        self,
        params: ParamsT,
        lr: float = required,  # type: ignore[assignment]
        momentum: float = 0.0,
        dampening: float = 0.0,
        weight_decay: float = 0.0,
        nesterov: bool = False,
    ) -> None:
        settings = validated(
            torch.optim.SGD,
            lr=0.0 if lr is required else lr,
            momentum=momentum,
            dampening=dampening,
            weight_decay=weight_decay,
            nesterov=nesterov,
        )
        super().__init__(params, settings | {"lr": lr})

    def _update(self, group: Group, batch: Batch) -> None:
        momenta = [state.get("momentum_buffer") for state in batch.states]
        settings = {name: group[name] for name in ("lr", "momentum", "dampening", "weight_decay", "nesterov")}
        sgd(batch.params, batch.grads, momenta, maximize=False, **settings)
        if group["momentum"]:
            for state, momentum in zip(batch.states, momenta):
                state["momentum_buffer"] = momentum
