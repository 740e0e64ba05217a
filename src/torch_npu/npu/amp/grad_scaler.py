from typing import Any

import torch
import torch.distributed as dist

from npusim.device import options
from npusim.device.calls import tensors
from npusim.device.core import native
from npusim.rules import scalers
from npusim.target.errors import Code, require
from torch_npu.npu import utils


class GradScaler(torch.amp.GradScaler):
    """torch's scaler, plus a fixed scale (`dynamic=False`) and the overflow register of chips that saturate."""

    def __init__(
        self,
        init_scale: float = 2.0**16,
        growth_factor: float = 2.0,
        backoff_factor: float = 0.5,
        growth_interval: int = 2000,
        dynamic: bool = True,
        enabled: bool = True,
    ) -> None:
        super().__init__("npu", init_scale, growth_factor, backoff_factor, growth_interval, enabled)
        self._dynamic = dynamic
        self._in_step = self._has_overflow = False

    get_npu_overflow_flag = staticmethod(utils.get_npu_overflow_flag)
    clear_npu_overflow_flag = staticmethod(utils.clear_npu_overflow_flag)

    def scale(self, outputs: Any) -> Any:
        if self._enabled and any(tensor.is_cpu for tensor in tensors(outputs)):
            scalers.HOST_LOSS.broken("Device type of outputs should be npu.")
        if self._enabled and not self._in_step:
            native.read_overflow_flag(-1, True)
            self._in_step = True
        return super().scale(outputs)

    def unscale_(self, optimizer: torch.optim.Optimizer) -> None:
        """torch's inverts the scale in float64, which the chip warns about. Upstream's own scaler does not."""
        scale: Any = self._scale if self._enabled else None
        if scale is None:
            return super().unscale_(optimizer)
        scale.double = scale.float
        try:
            super().unscale_(optimizer)
        finally:
            del scale.double

    def _unscale_grads_(
        self, optimizer: torch.optim.Optimizer, inv_scale: torch.Tensor, found_inf: torch.Tensor, allow_fp16: bool
    ) -> dict[torch.device, torch.Tensor]:
        grads = (weight.grad for group in optimizer.param_groups for weight in group["params"])
        is_wide = allow_fp16 or all(grad is None or grad.dtype != torch.float16 for grad in grads)
        is_taken = is_wide or hasattr(optimizer, "is_fused_optimizer")  # those of torch_npu.optim
        require(is_taken, "Attempting to unscale FP16 gradients.", Code.TYPE, module="PTA", error=TypeError)
        found = super()._unscale_grads_(optimizer, inv_scale, found_inf, True)
        flags = list(found.values())
        if not self._dynamic:
            return {device: flag.zero_() for device, flag in found.items()}
        overflow = found_inf.new_tensor(float(options.saturates() and native.read_overflow_flag(-1, False)))
        overflow += sum(flag.to(overflow.device).sum() for flag in flags)
        if options.saturates() and dist.is_available() and dist.is_initialized():  # no infinity tells the other ranks
            dist.all_reduce(overflow)
        self._has_overflow |= overflow.item() > 0
        return {device: flag.fill_(self._has_overflow) for device, flag in found.items()}

    def _maybe_opt_step(self, optimizer: torch.optim.Optimizer, optimizer_state: Any, *args: Any, **kwargs: Any) -> Any:
        """Once one optimizer has seen an overflow, all of them skip the step."""
        if self._has_overflow:
            print("Gradient overflow. Skipping step")
            return None
        return super()._maybe_opt_step(optimizer, optimizer_state, *args, **kwargs)

    def step(self, optimizer: torch.optim.Optimizer, *args: Any, **kwargs: Any) -> Any:
        if self._enabled:
            scalers.check_step(optimizer)
        return super().step(optimizer, *args, **kwargs)

    def update(self, new_scale: float | torch.Tensor | None = None) -> None:
        self._in_step = self._has_overflow = False
        if not self._enabled or new_scale is not None:
            return super().update(new_scale)
        before = self.get_scale()
        super().update(None if self._dynamic else before)
        if (after := self.get_scale()) != before:
            print(f"Loss scaler {'reducing' if after < before else 'increasing'} loss scale to {after}")

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | ({"dynamic": self._dynamic} if self._enabled else {})

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        if self._enabled and "dynamic" not in state_dict:
            scalers.FOREIGN_STATE.broken("dynamic")
        self._dynamic = state_dict.get("dynamic", self._dynamic)
