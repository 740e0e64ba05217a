"""`torch_npu.utils`."""

from torch_npu.utils.combine_tensors import get_part_combined_tensor, is_combined_tensor_valid, npu_combine_tensors

__all__ = ["get_part_combined_tensor", "is_combined_tensor_valid", "npu_combine_tensors"]
