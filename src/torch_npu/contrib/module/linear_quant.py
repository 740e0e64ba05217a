"""A linear layer whose input and weight are both quantised."""

from typing import Any

import torch

from npusim.target.errors import Code, suffix
from torch_npu.contrib.module._quantised import QuantisedModule

__all__ = ["LinearQuant"]


class LinearQuant(QuantisedModule):
    """`npu_quant_matmul` with an `[out_features, in_features]` weight. As upstream, `device` and `dtype` are unused."""

    weight: torch.Tensor
    scale: torch.Tensor
    offset: torch.Tensor | None
    pertoken_scale: torch.Tensor | None
    bias: torch.Tensor | None

    def __init__(
        self,
        in_features: int,
        out_features: int,
        *,
        bias: bool = True,
        offset: bool = False,
        pertoken_scale: bool = False,
        device: Any = None,
        dtype: Any = None,
        output_dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.in_features, self.out_features, self.output_dtype = in_features, out_features, output_dtype
        self._placeholder("weight", out_features, in_features)
        self._placeholder("scale", out_features)
        self._placeholder("offset", out_features, wanted=offset, dtype=torch.float32)
        self._placeholder("pertoken_scale", out_features, wanted=pertoken_scale, dtype=torch.float32)
        self._placeholder("bias", out_features, wanted=bias, dtype=torch.int32)

    def forward(self, linear_quant_input: torch.Tensor) -> torch.Tensor:
        x, weight = linear_quant_input, self.weight
        if x.dtype != weight.dtype or x.dtype not in (torch.int8, torch.int32):
            raise ValueError(
                f"input and weight must both be torch.int8 or both torch.int32, but are {x.dtype} and {weight.dtype}"
                + suffix(Code.TYPE, "OPS")
            )
        extras = {name: getattr(self, name) for name in ("offset", "pertoken_scale", "bias", "output_dtype")}
        return torch.ops.npu.npu_quant_matmul(x, weight.mT, self.scale, **extras)
