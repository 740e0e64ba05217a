import torch

from npusim.device.formats import Format

__all__ = ["get_npu_format"]


def get_npu_format(tensor: torch.Tensor) -> Format:
    return Format(torch.ops.npu.get_npu_format(tensor))
