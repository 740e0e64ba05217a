"""Activations as modules."""

import torch
from torch import Tensor, nn

from torch_npu.contrib._checks import deprecated


class Mish(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        deprecated("module.Mish", "torch.nn.Mish")

    def forward(self, x: Tensor) -> Tensor:
        return torch.ops.npu.npu_mish(x)


class SiLU(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        deprecated("module.SiLU", "torch.nn.SiLU")

    def forward(self, x: Tensor) -> Tensor:
        return torch.ops.npu.npu_silu(x)


Swish = SiLU
