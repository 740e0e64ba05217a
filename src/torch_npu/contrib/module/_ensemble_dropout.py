"""Dropout whose probabilities are declared before the model runs."""

from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from npusim.target.errors import require
from torch_npu import npu
from torch_npu.contrib._checks import expect
from torch_npu.contrib.module._stock import aside


class MaskedDropout(nn.Dropout):
    """Given a list of a shape, a dtype and a device instead of a tensor, this returns the mask itself.

    As upstream, it drops in evaluation mode too.
    """

    dropout_stream: ClassVar[Any] = None

    def __init__(self, p: float, module_name: str | None = None) -> None:
        super().__init__(p)
        self.module_name = module_name

    def _mask(self, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor | None:
        raise NotImplementedError

    def forward(self, x: Tensor | list[Any]) -> Any:
        expect(isinstance(x, (Tensor, list)), f"input type error: expected a tensor, got {type(x)}", RuntimeError)
        if isinstance(x, list):
            return self._mask(*x) if self.p else None
        mask = self._mask(x.shape, x.dtype, x.device) if self.p else None
        return x if mask is None else torch.ops.npu.npu_dropout_do_mask(x, mask, self.p)[0]


class _PreGenDropoutTask(NamedTuple):
    device: Any
    p: float

    def draw(self, shape: Sequence[int]) -> Tensor:
        return torch.ops.npu.npu_dropout_gen_mask(shape, self.p, device=self.device)


class NpuPreGenDropout(MaskedDropout):
    """Masks are drawn when they are needed, where upstream cuts them from one that it has drawn ahead."""

    prob: ClassVar[set[float]] = set()
    task_dict: ClassVar[dict[float, _PreGenDropoutTask]] = {}

    def __init__(self, p: float, module_name: str | None = None) -> None:
        super().__init__(p, module_name)
        self.prob.add(p)

    def _mask(self, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
        require(
            self.p in self.task_dict,
            f"p={self.p} is not among {list(self.task_dict)}: call enable_dropout_ensemble after building the model",
        )
        with aside(self.dropout_stream):
            return self.task_dict[self.p].draw(shape)

    @classmethod
    def enable_dropout_ensemble(cls, model: nn.Module) -> None:
        """Serve the probabilities of all the instances that exist by now, on the current device."""
        cls.dropout_stream = cls.dropout_stream or npu.Stream()
        cls.task_dict.update({p: _PreGenDropoutTask(f"npu:{npu.current_device()}", p) for p in cls.prob})
