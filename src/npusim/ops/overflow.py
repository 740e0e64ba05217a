"""The overflow status register of chips that saturate."""

import torch
from torch import Tensor

from npusim.device.core import native
from npusim.numerics.preconditions import has_values
from npusim.ops.registry import operator

_REGISTER_WORDS = 8
_ONLY_FLOAT16 = "Only float16 overflow sets the register."


def _words(self: Tensor) -> Tensor:
    return self.new_zeros(_REGISTER_WORDS)


@operator("npusim::read_float_status(Tensor like, int card, bool clear) -> Tensor")
def _read(like: Tensor, card: int, clear: bool) -> Tensor:
    """The register as it was: an operator, so that a graph reads and clears it at each replay."""
    words = _words(like)
    if has_values(like):
        words[0] = native.read_overflow_flag(card, clear)
    return words


@operator("npu::npu_alloc_float_status(Tensor self) -> Tensor")
def npu_alloc_float_status(self: Tensor) -> Tensor:
    """A tensor to read the overflow register into."""
    return _words(self).to(torch.float32)


@operator(
    "npu::npu_get_float_status(Tensor self, int mode=0) -> Tensor", on_device=True, shape=_words, limits=_ONLY_FLOAT16
)
def npu_get_float_status(self: Tensor) -> Tensor:
    """The overflow register: its first word is 1 if a result has saturated since it was cleared."""
    return torch.ops.npusim.read_float_status(self, self.get_device(), False)


@operator("npu::npu_clear_float_status(Tensor self, int mode=0) -> Tensor", on_device=True, shape=_words)
def npu_clear_float_status(self: Tensor) -> Tensor:
    """Clear the overflow register."""
    return torch.ops.npusim.read_float_status(self, self.get_device(), True).zero_()


@operator("npu::_amp_foreach_non_finite_check(Tensor[] scaled_grads) -> bool", on_device=True, shape=lambda: False)
def _amp_foreach_non_finite_check(scaled_grads: list[Tensor]) -> bool:
    """Whether any gradient holds an infinity or a NaN, or the overflow register, which is then cleared, was set."""
    register = torch.ops.npusim.read_float_status(scaled_grads[0], scaled_grads[0].get_device(), True)
    return bool(register[0]) or not all(grad.isfinite().all() for grad in scaled_grads)
