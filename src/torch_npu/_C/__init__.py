"""The names of upstream's extension module that programs reach for."""

from collections.abc import Sequence
from typing import Any

import torch

from npusim.device import formats, options
from npusim.device.core import native
from npusim.graphs.tasks import Group

_NPUTaskGroupHandle = Group
_construct_storage_from_data_pointer = torch._C._construct_storage_from_data_pointer


def _empty_strided_npu(size: Sequence[int], stride: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    return torch.empty_strided(size, stride, dtype=dtype, device="npu")


def _weak_ref_tensor(tensor: torch.Tensor) -> torch.Tensor:
    """An alias that, unlike upstream's, keeps the memory alive: freed memory goes back to the host here."""
    return tensor.data


def _construct_NPU_Tensor_From_Storage_And_Metadata(
    metadata: dict[str, Any], storage: torch.UntypedStorage
) -> torch.Tensor:
    tensor = torch.empty(0, dtype=metadata["dtype"], device=storage.device)
    tensor.set_(storage, metadata["storage_offset"], metadata["size"], metadata["stride"])
    if "npu_format" in metadata:
        native.set_format_tag(tensor, formats.parse(metadata["npu_format"]), tensor.element_size(), list(tensor.shape))
    return tensor


def _npu_releasePool(device: int, mempool_id: tuple[int, int]) -> None:
    native.release_pool(mempool_id[1])


def _npu_getOption(name: str) -> bytes:
    """What `torch.npu.set_option` stored under this name, which is empty until it is set."""
    return options.values.get(name, "").encode()
