"""A linear layer with a half-precision input and a quantised weight."""

from typing import Any

import torch

from torch_npu.contrib.module._quantised import QuantisedModule

__all__ = ["LinearWeightQuant"]

_PASSED_ON = ("quant_scale", "quant_offset", "bias", "antiquant_group_size", "inner_precise", "weight_dtype")


class LinearWeightQuant(QuantisedModule):
    """`npu_weight_quant_batchmatmul`, with the weight and its 2-D factors stored output channel first.

    As upstream, `dtype` is unused.
    """

    weight: torch.Tensor
    antiquant_scale: torch.Tensor
    antiquant_offset: torch.Tensor | None

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: Any = None,
        dtype: Any = None,
        antiquant_offset: bool = False,
        quant_scale: bool = False,
        quant_offset: bool = False,
        antiquant_group_size: int = 0,
        inner_precise: int = 0,
        weight_dtype: int | torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.antiquant_group_size, self.inner_precise = antiquant_group_size, inner_precise
        self.weight_dtype = weight_dtype
        self._placeholder("weight", out_features, in_features, device=device)
        self._placeholder("antiquant_scale", out_features, device=device)
        self._placeholder("antiquant_offset", out_features, wanted=antiquant_offset, device=device)
        self._placeholder("quant_scale", out_features, wanted=quant_scale, device=device)
        self._placeholder("quant_offset", out_features, wanted=quant_offset, device=device)
        self._placeholder("bias", out_features, wanted=bias, device=device)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        scale, offset = (None if part is None else part.t() for part in (self.antiquant_scale, self.antiquant_offset))
        extras = {name: getattr(self, name) for name in _PASSED_ON}
        return torch.ops.npu.npu_weight_quant_batchmatmul(x, self.weight.mT, scale, offset, **extras)
