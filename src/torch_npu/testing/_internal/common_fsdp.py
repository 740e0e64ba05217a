from typing import Any

from torch.testing._internal import common_fsdp

import torch_npu
from npusim.integration.patches import groups

groups.apply_to_fsdp_tests(common_fsdp)


class FSDPNPUTest(common_fsdp.FSDPTest):
    """PyTorch's FSDP test base with one `npu` device for each rank."""

    @classmethod
    def _run(cls, rank: int, *args: Any, **kwargs: Any) -> None:
        torch_npu.npu.set_device(rank % torch_npu.npu.device_count())
        super()._run(rank, *args, **kwargs)
