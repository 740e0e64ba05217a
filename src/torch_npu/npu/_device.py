"""Which devices there are, and which one is current."""

import os
import re
import uuid
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from npusim.device import runtime
from npusim.device.core import native
from npusim.target import machine
from npusim.target.chips import MIB
from npusim.target.errors import Code, suffix

Device = torch.device | str | int | None


def init() -> None:
    runtime.start()


def is_initialized() -> bool:
    return runtime.started


def _is_in_bad_fork() -> bool:
    return runtime.in_bad_fork


def _lazy_call(cb: Callable[[], object]) -> None:
    runtime.when_started(cb)


def device_count() -> int:
    return len(runtime.visible_devices())


def is_available() -> bool:
    return device_count() > 0


def current_device() -> int:
    runtime.start()
    return native.current_device()


def _get_device_index(device: Any, optional: bool = False, allow_cpu: bool = False) -> int:
    """The index that a device argument names. Without one, the current device if `optional`."""
    if isinstance(device, str):
        device = torch.device(device)
    if isinstance(device, torch.device):
        if allow_cpu and device.type == "cpu":
            return -1
        if device.type != "npu":
            raise ValueError(f"Expected a npu device, but got: {device}" + suffix(Code.VALUE))
        device = device.index
    device = getattr(device, "idx", device)
    if device is None and optional:
        return native.current_device()
    if not hasattr(device, "__index__"):
        raise ValueError(f"Expected a torch.device with a specified index or an integer, but got: {device!r}")
    return int(device)


def _existing_index(device: Device) -> int:
    index = _get_device_index(device, optional=True)
    if not 0 <= index < device_count():
        raise AssertionError(f"Invalid device id {index}: {device_count()} devices are visible." + suffix(Code.VALUE))
    return index


def set_device(device: Device) -> None:
    index = _get_device_index(device, optional=True)
    if index >= 0:
        runtime.start()
        native.set_device(index)


def _exchange_device(index: int) -> int:
    if index < 0:
        return -1
    previous = current_device()
    native.set_device(index)
    return previous


class device:
    """Context manager that changes the current device. A negative index changes nothing."""

    def __init__(self, device: Any) -> None:
        self.idx = _get_device_index(device, optional=True)
        self.prev_idx = -1

    def __enter__(self) -> None:
        self.prev_idx = _exchange_device(self.idx)

    def __exit__(self, *exception: object) -> None:
        _exchange_device(self.prev_idx)


class device_of(device):
    def __init__(self, obj: Any) -> None:
        super().__init__(obj.device.index if obj.device.type == "npu" else -1)


def synchronize(device: Device = None) -> None:
    runtime.start()
    torch.accelerator.synchronize(_get_device_index(device, optional=True))


@dataclass(frozen=True, repr=False)
class _NPUDeviceProperties:
    """A figure that no public log gives is None."""

    name: str
    total_memory: int
    cube_core_num: int | None
    vector_core_num: int | None
    L2_cache_size: int | None
    uuid: uuid.UUID
    multi_processor_count: int | None
    major: None = None
    minor: None = None
    is_multi_gpu_board: None = None
    is_integrated: None = None
    max_threads_per_multi_processor: None = None
    warp_size: None = None
    regs_per_multiprocessor: None = None
    gcnArchName: None = None

    def __repr__(self) -> str:
        cache = self.L2_cache_size and f"{self.L2_cache_size // MIB}MB"
        return (
            f"_NPUDeviceProperties(name='{self.name}', total_memory={self.total_memory // MIB}MB, cube_core_num="
            f"{self.cube_core_num}, vector_core_num={self.vector_core_num}, uuid={self.uuid}, L2_cache_size={cache})"
        )


def get_device_properties(device_name: Device = None) -> _NPUDeviceProperties:
    physical, chip = runtime.visible_devices()[_existing_index(device_name)], machine.chip()
    init()
    identity = uuid.uuid5(uuid.NAMESPACE_OID, f"npusim {chip.name} {physical}")
    figures = (chip.cube_cores, chip.vector_cores, chip.l2_cache)
    return _NPUDeviceProperties(chip.name, machine.capacity(), *figures, identity, chip.vector_cores)


def get_device_name(device_name: Device = None) -> str:
    _existing_index(current_device() if device_name is None else device_name)  # so only an index leaves it unstarted
    return machine.chip().name


def get_device_capability(device: Device = None) -> tuple[int, int] | None:
    _existing_index(device)
    if match := re.fullmatch(r"(\d+)\.(\d+)", os.environ.get("TORCH_NPU_DEVICE_CAPABILITY", "")):
        return int(match[1]), int(match[2])
    warnings.warn(
        "An NPU has no compute capability. Set TORCH_NPU_DEVICE_CAPABILITY=major.minor to get one.", stacklevel=2
    )
    return None


def can_device_access_peer(device_id: Device, peer_device_id: Device) -> bool:
    return _existing_index(device_id) != _existing_index(peer_device_id)


def get_soc_version() -> int:
    runtime.start()
    return machine.chip().soc_version


def is_bf16_supported(including_emulation: bool = False) -> bool:
    """No chip emulates bfloat16, so the argument changes nothing."""
    runtime.start()
    return machine.chip().has_bfloat16
