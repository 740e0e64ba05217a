"""What the fused optimisers share: flat buffers of parameters and gradients."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from npusim.rules.optimisers import STALE_GRADIENTS
from npusim.target.errors import Code, suffix
from torch_npu.utils.combine_tensors import npu_combine_tensors

__all__ = ["NpuFusedOptimizerBase"]

Group = dict[str, Any]
_DTYPES = (torch.float32, torch.float16)


class Batch(NamedTuple):
    """The parameters of one group that have one dtype, with their gradients and states."""

    params: list[Tensor]
    grads: list[Tensor]
    states: list[dict[str, Any]]

    def buffers(self, name: str, fill: float = 0, wanted: object = True) -> list[Tensor]:
        """The state tensors of this name, created on first use; none unless `wanted`."""
        if not wanted:
            return []
        for param, state in zip(self.params, self.states):
            if name not in state:
                state[name] = torch.full_like(param, fill)
        return [state[name] for state in self.states]

    def count_step(self) -> list[Tensor]:
        """Advance each count, which is a plain integer, and return the old ones as `torch.optim` takes them."""
        before = [torch.tensor(float(state.get("step", 0)), device="cpu") for state in self.states]
        for state, steps in zip(self.states, before):
            state["step"] = int(steps) + 1
        return before


def validated(reference: type[torch.optim.Optimizer], **settings: Any) -> Group:
    """The settings, after the `torch.optim` class that has the same ones has checked them."""
    reference([torch.empty(0)], **settings)
    return settings


def total_norm(grads: Iterable[Tensor], order: float = 2) -> Tensor:
    norms = [torch.linalg.vector_norm(grad.float(), order) for grad in grads if grad.numel()]
    return torch.linalg.vector_norm(torch.stack(norms), order) if norms else torch.tensor(0.0)


def clip(grads: list[Tensor], max_norm: float, order: float = 2) -> Tensor:
    norm = total_norm(grads, order)
    factor = max_norm / (norm + 1e-6)
    if factor < 1:
        for grad in grads:
            grad.mul_(factor)
    return norm


class NpuFusedOptimizerBase(torch.optim.Optimizer):
    """On first use, moves the parameters that have gradients, and those gradients, into one buffer for each dtype.

    From then on it steps with those buffers alone, so gradients must be zeroed in place and never replaced.
    """

    is_fused_optimizer = True

    def __init__(self, params: ParamsT, default: Group) -> None:
        super().__init__(params, default)
        self._forget_buffers()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "_grads" not in vars(self):  # a copy, not `load_state_dict`
            self._forget_buffers()

    def _forget_buffers(self) -> None:
        self._grads: dict[Tensor, Tensor] = {}
        self.params_all_group_combined: list[Tensor | None] = [None] * len(_DTYPES)
        self.grads_all_group_combined: list[Tensor | None] = [None] * len(_DTYPES)

    @property
    def is_params_grads_combined(self) -> bool:
        return bool(self._grads)

    @torch.no_grad()
    def _maybe_init_combined_params_and_grads(self) -> None:
        if self._grads:
            return
        grads = {p: p.grad for group in self.param_groups for p in group["params"] if p.grad is not None}
        for param, grad in grads.items():
            if param.dtype not in _DTYPES:
                allowed = "Fused optimizer's parameters must be either float32 or float16"
                raise TypeError(f"{allowed}, but received {param.dtype}{suffix(Code.TYPE)}")
            if grad.is_sparse:
                raise RuntimeError(f"{type(self).__name__} does not support sparse gradients{suffix(Code.NOT_SUPPORT)}")
        for place, dtype in enumerate(_DTYPES):
            params = [param for param in grads if param.dtype == dtype]
            self.params_all_group_combined[place] = npu_combine_tensors(params)
            self.grads_all_group_combined[place] = npu_combine_tensors([grads[param] for param in params])
        self._grads = {param: grad.detach() for param, grad in grads.items()}

    def _warn_of_stale_gradients(self) -> None:
        for param in (param for group in self.param_groups for param in group["params"]):
            current, combined = (
                0 if grad is None else grad.data_ptr() for grad in (param.grad, self._grads.get(param))
            )
            if current != combined:
                STALE_GRADIENTS.broken(f"{type(self).__name__} does not see a gradient that was replaced or came late")

    def _begin_step(self) -> None:
        """Work that needs every group's gradients."""

    def _update(self, group: Group, batch: Batch) -> None:
        raise NotImplementedError(f"{type(self).__name__} does not define an update")

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        self._maybe_init_combined_params_and_grads()
        self._warn_of_stale_gradients()
        with torch.no_grad():
            self._begin_step()
            for group in self.param_groups:
                for dtype in _DTYPES:
                    if params := [p for p in group["params"] if p.dtype == dtype and p in self._grads]:
                        grads, states = [self._grads[p] for p in params], [self.state[p] for p in params]
                        self._update(group, Batch(params, grads, states))
        return loss

    def zero_grad(self, set_to_none: bool = False) -> None:
        if set_to_none:
            raise ValueError(f"set_to_none is not supported in fused optimizers{suffix(Code.VALUE)}")
        self._maybe_init_combined_params_and_grads()
        for buffer in self.grads_all_group_combined:
            if buffer is not None:
                buffer.zero_()

    def get_combined_params(self) -> list[Tensor | None]:
        """The float32 buffer and the float16 one."""
        return self.params_all_group_combined

    def get_combined_grads(self) -> list[Tensor | None]:
        return self.grads_all_group_combined

    def clip_grad_norm_fused_(self, max_norm: float, norm_type: float = 2) -> Tensor:
        """Scale the gradients down to a total norm of `max_norm`, and return the norm that they had."""
        self._maybe_init_combined_params_and_grads()
        return clip(list(self._grads.values()), float(max_norm), float(norm_type))


def advance_moments(batch: Batch, grads: list[Tensor], beta1: float, beta2: float) -> list[tuple[Tensor, Tensor]]:
    """Adam's two running means for each parameter, after these gradients."""
    batch.count_step()
    return [
        (mean.mul_(beta1).add_(grad, alpha=1 - beta1), square.mul_(beta2).addcmul_(grad, grad, value=1 - beta2))
        for mean, square, grad in zip(batch.buffers("exp_avg"), batch.buffers("exp_avg_sq"), grads)
    ]
