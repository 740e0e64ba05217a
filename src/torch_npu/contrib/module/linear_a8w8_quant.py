"""The deprecated forerunner of `LinearQuant`."""

import functools
import warnings
from typing import Any

import torch

from npusim.numerics.dtypes import FLOATS, HALVES
from npusim.target.errors import Code, suffix
from torch_npu.contrib.module.linear_quant import LinearQuant

__all__ = ["LinearA8W8Quant"]

_DTYPES = {
    "scale": (torch.int64, torch.float32, torch.bfloat16),
    "offset": (torch.float32,),
    "bias": (torch.int32, *FLOATS),
    "pertoken_scale": (torch.float32,),
    "output_dtype": (torch.int8, *HALVES),
}


class LinearA8W8Quant(LinearQuant):
    """`LinearQuant` without the int32 result."""

    @functools.wraps(LinearQuant.__init__)  # type: ignore[misc]  # for its signature
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        message = "torch_npu.contrib.module.LinearA8W8Quant is deprecated; use torch_npu.contrib.module.LinearQuant."
        warnings.warn(message, FutureWarning, stacklevel=2)
        super().__init__(*args, **kwargs)

    def forward(self, linear_quant_input: torch.Tensor) -> torch.Tensor:
        for name, allowed in _DTYPES.items():
            value = getattr(self, name)
            if (found := getattr(value, "dtype", value)) not in (None, *allowed):
                raise ValueError(f"{name} should be one of {list(allowed)}, but is {found}" + suffix(Code.TYPE, "OPS"))
        return super().forward(linear_quant_input)
