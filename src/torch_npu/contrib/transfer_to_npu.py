"""Importing this module makes a CUDA program use the NPU."""

import warnings

from npusim.integration.patches import cuda
from torch_npu import npu, profiler

__all__: list[str] = []
Function = cuda.Function

cuda.apply(npu, profiler)
warnings.warn(
    "transfer_to_npu: torch.cuda, .cuda(), CUDA devices and nccl now mean the NPU.", ImportWarning, stacklevel=2
)
warnings.warn("transfer_to_npu turns torch.jit.script off: it returns its argument.", RuntimeWarning, stacklevel=2)
