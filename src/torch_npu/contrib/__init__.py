"""Ready-made functions and modules built on the custom operators."""

from torch_npu.contrib.module import LinearA8W8Quant, LinearQuant, LinearWeightQuant

__all__ = ["LinearA8W8Quant", "LinearQuant", "LinearWeightQuant"]
