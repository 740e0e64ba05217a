from torch.testing._internal.distributed._tensor import common_dtensor

import torch_npu


class NPUDTensorTestBase(common_dtensor.DTensorTestBase):
    """PyTorch's DTensor test base on up to four `npu` devices."""

    @property
    def device_type(self) -> str:
        return "npu"

    @property
    def world_size(self) -> int:
        devices = torch_npu.npu.device_count()
        return devices if devices in (2, 3) else 4
