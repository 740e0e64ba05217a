"""The ATB operators that are also attributes of `torch_npu`. The others are in `torch_npu.atb`."""

import torch

from npusim.ops.registry import OPERATORS

_IN_SUBMODULE = {
    "_npu_flash_attention_prefix_v2",
    "_npu_flash_attention_v2",
    "_npu_multi_head_latent_attention_get_workspace",
    "_npu_paged_attention_v2",
    "_npu_paged_attention_v2_get_workspace",
}
_NAMES = sorted({declared.name for declared in OPERATORS.values() if declared.namespace == "atb"})

SUBMODULE_NAMES = [name for name in _NAMES if name in _IN_SUBMODULE or not name.startswith("_")]
__all__ = [name for name in _NAMES if name not in SUBMODULE_NAMES]
globals().update({name: getattr(torch.ops.atb, name) for name in __all__})
