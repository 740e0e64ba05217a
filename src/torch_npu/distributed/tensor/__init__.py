"""Importing this lets the fused operators take DTensors, as making an `npu` device mesh also does."""

from npusim.integration import dtensor as _dtensor
from torch_npu.distributed.tensor import experimental  # noqa: F401

_dtensor.register()
