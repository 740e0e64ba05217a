"""The names of upstream's extension module that programs reach for."""

from collections.abc import Sequence
from typing import Any

import torch

from npusim.device import formats, options
from npusim.device.core import native
from npusim.graphs.tasks import Group
from npusim.target import machine
from torch_npu import npu

_NPUTaskGroupHandle = Group
_construct_storage_from_data_pointer = torch._C._construct_storage_from_data_pointer

_get_cann_version = npu.utils.get_cann_version
_is_gte_cann_version = npu.utils._is_gte_cann_version
_npu_canDeviceAccessPeer = npu.can_device_access_peer
_npu_emptyCache = npu.empty_cache
_npu_get_sync_debug_mode = npu.get_sync_debug_mode
_npu_getAllocatorBackend = npu.get_allocator_backend
_npu_getDevice = npu.current_device
_npu_getDeviceCount = npu.device_count
_npu_getMemoryFraction = npu.get_per_process_memory_fraction
_npu_init = npu.init
_npu_is_jit_compile_false = npu.is_jit_compile_false
_npu_is_support_inf_nan = npu.utils.is_support_inf_nan
_npu_isCurrentStreamCapturing = npu.is_current_stream_capturing
_npu_memoryStats = npu.memory_stats_as_nested_dict
_npu_resetAccumulatedMemoryStats = npu.reset_accumulated_memory_stats
_npu_resetPeakMemoryStats = npu.reset_peak_memory_stats
_npu_set_sync_debug_mode = npu.set_sync_debug_mode
_npu_setDevice = npu.set_device
_npu_setMemoryFraction = npu.set_per_process_memory_fraction
_npu_setOption = npu.set_option
_npu_synchronize = npu.synchronize


def _identity(stream: torch.Stream) -> tuple[int, int, int]:
    return stream.stream_id, stream.device_index, stream.device_type


def _npu_getCurrentStream(device_index: int) -> tuple[int, int, int]:
    return _identity(npu.current_stream(device_index))


def _npu_getDefaultStream(device_index: int) -> tuple[int, int, int]:
    return _identity(npu.default_stream(device_index))


def _npu_getCurrentRawStream(device_index: int) -> int:
    return npu.current_stream(device_index).npu_stream


_npu_getCurrentRawStreamNoWait = _npu_getCurrentRawStream


def _npu_setStream(stream_id: int, device_index: int, device_type: int) -> None:
    npu.set_stream(npu.Stream(stream_id=stream_id, device_index=device_index, device_type=device_type))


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


def _npu_get_soc_version() -> int:
    """Unlike `get_soc_version`, this does not start the device."""
    return machine.chip().soc_version
