"""Many tensors in one flat buffer, so that one operator reaches them all."""

from collections.abc import Sequence

import torch
from torch import Tensor

from npusim.target.errors import require

__all__ = ["get_part_combined_tensor", "is_combined_tensor_valid", "npu_combine_tensors"]


def npu_combine_tensors(list_of_tensor: Sequence[Tensor], require_copy_value: bool = True) -> Tensor | None:
    """Move the tensors into one new buffer, and return it. They keep their values only with `require_copy_value`."""
    for tensor in list_of_tensor:
        require(tensor is not None, "Tensors to combine must not have `None`.")
        require(tensor.dtype == list_of_tensor[0].dtype, "Tensors to combine must have the same dtype.")
        require(tensor.device.type == "npu", f"Tensors to combine must be on NPU, got {tensor.device.type}.")
        require(tensor.is_contiguous(), "Tensors to combine must be contiguous.")
    sizes = [torch.ops.npu.get_storage_size(tensor) for tensor in list_of_tensor]
    if not any(sizes):
        return None
    combined, start = list_of_tensor[0].new_zeros(sum(sizes)), 0
    # All are read first: tensors that share a storage move together.
    values = [tensor.detach().clone() if require_copy_value else None for tensor in list_of_tensor]
    for tensor, size in zip(list_of_tensor, sizes):
        torch.ops.npu.npu_change_data_ptr(tensor, combined, start)
        start += size
    for tensor, value in zip(list_of_tensor, values):
        if value is not None:
            tensor.data.copy_(value)
    return combined


def get_part_combined_tensor(combined_tensor: Tensor | None, index: int, size: int) -> Tensor | None:
    """A tensor with a storage of its own over `size` elements of the buffer."""
    if combined_tensor is None or size == 0:
        return None
    total = torch.ops.npu.get_storage_size(combined_tensor)
    require(index + size <= total, f"(index + size) ({index + size}) exceeds the {total} elements of combined_tensor")
    part = combined_tensor.new_empty(size)
    torch.ops.npu.npu_change_data_ptr(part, combined_tensor, index)
    return part


def is_combined_tensor_valid(combined_tensor: Tensor | None, list_of_tensor: Sequence[Tensor | None]) -> bool:
    """Whether all the tensors still lie in the buffer."""
    if combined_tensor is None:
        return not list_of_tensor
    start = combined_tensor.data_ptr()
    addresses = range(start, start + torch.ops.npu.get_storage_size(combined_tensor) * combined_tensor.element_size())
    return all(part is not None and part.is_contiguous() and part.data_ptr() in addresses for part in list_of_tensor)
