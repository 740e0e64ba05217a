"""Dropout whose masks are drawn at the end of the model's previous pass."""

import functools
from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from torch_npu import npu
from torch_npu.contrib.module._ensemble_dropout import MaskedDropout
from torch_npu.contrib.module._stock import Stock, refill


class NpuCachedDropout(MaskedDropout):
    """As upstream, nothing is dropped without `enable_dropout_ensemble`, nor in the first pass with each shape."""

    task_dict: ClassVar[dict[Any, Stock]] = {}

    def _mask(self, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor | None:
        draw = functools.partial(torch.ops.npu.npu_dropout_gen_mask, shape, self.p, device=device)
        return self.task_dict.setdefault((tuple(shape), dtype, device, self.p), Stock(draw)).take()

    @classmethod
    def enable_dropout_ensemble(cls, model: nn.Module) -> None:
        cls.dropout_stream = cls.dropout_stream or npu.Stream()
        model.register_forward_hook(lambda *_: refill(cls.task_dict.values(), cls.dropout_stream))


NpuFairseqDropout = NpuCachedDropout
