"""Importing this lets the fused operators take DTensors, as making an `npu` device mesh also does."""

import npusim.dtensor  # noqa: F401
from torch_npu.distributed.tensor import experimental  # noqa: F401
