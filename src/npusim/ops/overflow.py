"""The overflow status register of chips that saturate."""

import torch

from npusim.device.core import native
from npusim.ops.registry import operator

_REGISTER_WORDS = 8
_ONLY_FLOAT16 = "Only float16 overflow sets the register."


def _words(self: torch.Tensor) -> torch.Tensor:
    return self.new_zeros(_REGISTER_WORDS)


@operator("npu::npu_alloc_float_status(Tensor self) -> Tensor")
def npu_alloc_float_status(self: torch.Tensor) -> torch.Tensor:
    """A tensor to read the overflow register into."""
    return torch.zeros_like(self)


@operator(
    "npu::npu_get_float_status(Tensor self, int mode=0) -> Tensor", on_device=True, shape=_words, limits=_ONLY_FLOAT16
)
def npu_get_float_status(self: torch.Tensor) -> torch.Tensor:
    """The overflow register: its first word is 1 if a result has saturated since it was cleared."""
    words = _words(self)
    words[0] = native.read_overflow_flag(self.get_device(), False)
    return words


@operator("npu::npu_clear_float_status(Tensor self, int mode=0) -> Tensor", on_device=True, shape=_words)
def npu_clear_float_status(self: torch.Tensor) -> torch.Tensor:
    """Clear the overflow register."""
    native.read_overflow_flag(self.get_device(), True)
    return _words(self)


@operator("npu::_amp_foreach_non_finite_check(Tensor[] scaled_grads) -> bool", on_device=True, shape=lambda: False)
def _amp_foreach_non_finite_check(scaled_grads: list[torch.Tensor]) -> bool:
    """Whether any gradient holds an infinity or a NaN, or the overflow register, which is then cleared, was set."""
    saturated = native.read_overflow_flag(scaled_grads[0].get_device(), True)
    return saturated or not all(grad.isfinite().all() for grad in scaled_grads)
