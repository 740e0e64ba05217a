"""The newer operators of ATB, Huawei's transformer library. The older ones are `torch_npu._npu_*`."""

import torch

from torch_npu._wrappers.atb import SUBMODULE_NAMES

__all__ = [name for name in SUBMODULE_NAMES if not name.startswith("_")]
globals().update({name: getattr(torch.ops.atb, name) for name in SUBMODULE_NAMES})
