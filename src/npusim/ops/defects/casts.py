"""Casts that fail on some machines."""

import torch
from torch import Tensor

from npusim.ops.defects import defect
from npusim.target.chips import BEFORE_950

_FLOAT8 = (torch.float8_e4m3fn, torch.float8_e5m2)


@defect(
    "float8-cast",
    "a cast from float8 on the device fails with some builds of CANN (call aclnnInplaceCopy failed, 561103)",
    "This chip has no float8. Cast on the CPU before moving the tensor.",
    "vllm-project/vllm-ascend#16922",
    BEFORE_950,
    operators="aten::copy_",
    dtypes=_FLOAT8,
    proof="e4m3(4)<<|.cpu()>>.float()",
)
def _widens_on_the_device(self: Tensor, src: Tensor) -> bool:
    return src.dtype in _FLOAT8 and self.dtype != src.dtype and not (self.is_cpu or src.is_cpu) and src.numel() > 0
