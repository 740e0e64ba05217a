"""Products, losses and optimiser steps whose Python signatures differ from their schemas."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

__all__ = [
    "npu_apply_adam",
    "npu_apply_adam_w",
    "npu_bert_apply_adam",
    "npu_bmmV2",
    "npu_linear",
    "npu_softmax_cross_entropy_with_logits",
]


def npu_linear(input_: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.ops.npu.npu_linear(input_, weight, bias)


def npu_bmmV2(self: Tensor, mat2: Tensor, output_sizes: Sequence[int]) -> Tensor:
    return torch.ops.npu.npu_bmmV2(self, mat2, output_sizes)


def npu_softmax_cross_entropy_with_logits(self: Tensor, labels: Tensor) -> Tensor:
    return torch.ops.npu.npu_softmax_cross_entropy_with_logits(self, labels)


def _with_out_tuple(name: str) -> Callable[..., tuple[Tensor, Tensor, Tensor]]:
    def step(*args: Any, out: Sequence[Tensor] | None = None, **kwargs: Any) -> tuple[Tensor, Tensor, Tensor]:
        """One optimiser step, applied in place to `out=(var, m, v)`."""
        if out is None:
            return getattr(torch.ops.npu, name)(*args, **kwargs)
        if len(out) != 3:
            raise ValueError(f"out must be (var, m, v), but has {len(out)} entries")
        return getattr(torch.ops.npu, name).out(*args, **kwargs, var=out[0], m=out[1], v=out[2])

    step.__name__ = step.__qualname__ = name
    return step


npu_apply_adam = _with_out_tuple("npu_apply_adam")
npu_apply_adam_w = _with_out_tuple("npu_apply_adam_w")
npu_bert_apply_adam = _with_out_tuple("npu_bert_apply_adam")
