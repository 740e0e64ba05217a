"""`acl.rt`. Counting the cards loads no torch, since schedulers do that in processes of their own."""

import ctypes
import importlib
from typing import Any

from npusim.target import machine

SUCCESS, _INVALID_PARAM, _INVALID_DEVICE = 0, 100000, 107001
_MEMORY_KINDS, _COPY_KINDS = range(8), range(4)


def _npu() -> Any:
    return importlib.import_module("torch_npu").npu


def get_device_count() -> tuple[int, int]:
    return len(machine.visible_devices()), SUCCESS


def set_device(device_id: int) -> int:
    if device_id not in range(_npu().device_count()):
        return _INVALID_DEVICE
    _npu().set_device(device_id)
    return SUCCESS


def get_device() -> tuple[int, int]:
    return _npu().current_device(), SUCCESS


def synchronize_device() -> int:
    _npu().synchronize()
    return SUCCESS


def get_mem_info(attr: int) -> tuple[int, int, int]:
    """Free and total bytes. A simulated card has one kind of memory, whichever kind `attr` asks for."""
    free, total = _npu().mem_get_info()
    return (free, total, SUCCESS) if attr in _MEMORY_KINDS else (0, 0, _INVALID_PARAM)


def memcpy(dst: int, dest_max: int, src: int, count: int, kind: int) -> int:
    """A device's `data_ptr()` is an address on the host, so all four directions are one."""
    if kind not in _COPY_KINDS or not 0 <= count <= dest_max or (count and not (dst and src)):
        return _INVALID_PARAM
    ctypes.memmove(dst, src, count)
    return SUCCESS
