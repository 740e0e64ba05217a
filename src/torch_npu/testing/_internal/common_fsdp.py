from typing import Any

from torch.testing._internal import common_fsdp

import torch_npu

# PyTorch's helpers choose these three at import, among the devices that they know.
vars(common_fsdp).update(DEVICE_TYPE="npu", DISTRIBUTED_BACKEND="hccl", DEVICE_COUNT=torch_npu.npu.device_count())


class FSDPNPUTest(common_fsdp.FSDPTest):
    """PyTorch's FSDP test base with one `npu` device for each rank."""

    @classmethod
    def _run(cls, rank: int, *args: Any, **kwargs: Any) -> None:
        torch_npu.npu.set_device(rank % torch_npu.npu.device_count())
        super()._run(rank, *args, **kwargs)
