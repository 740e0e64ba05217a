"""Stochastic depth: dropping whole samples of a residual branch."""

import functools
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from torch_npu import npu
from torch_npu.contrib._checks import expect
from torch_npu.contrib.module._stock import Stock, refill


class NpuDropPath(nn.Module):
    """As upstream, nothing is dropped without `enable_droppath_ensemble`, nor in the first pass with each shape."""

    task_dict: ClassVar[dict[Any, Stock]] = {}
    droppath_stream: ClassVar[Any] = None

    def __init__(self, drop_prob: Any = None) -> None:
        super().__init__()
        expect(drop_prob is not None, "drop_prob must be a probability, but is None", TypeError)
        self.drop_prob, self.keep_prob = drop_prob, 1 - drop_prob

    def forward(self, x: Tensor) -> Tensor:
        if not (self.training and self.drop_prob):
            return x
        expect(isinstance(x, Tensor), f"input type error: expected a tensor, got {type(x)}", RuntimeError)
        draw = functools.partial(torch.rand, len(x), *[1] * (x.dim() - 1), dtype=x.dtype, device=x.device)
        noise = self.task_dict.setdefault((x.shape, x.dtype, x.device), Stock(draw)).take()
        return x if noise is None else x / self.keep_prob * (noise + self.keep_prob).floor()

    @classmethod
    def enable_droppath_ensemble(cls, model: nn.Module) -> None:
        cls.droppath_stream = cls.droppath_stream or npu.Stream()
        model.register_forward_pre_hook(lambda *_: refill(cls.task_dict.values(), cls.droppath_stream))
