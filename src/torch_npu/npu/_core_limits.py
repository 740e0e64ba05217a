"""How many of the chip's cores a device or a stream may use. Checked and stored: no core is simulated."""

import torch

from npusim.target import machine
from npusim.target.errors import Code, suffix
from torch_npu.npu._device import _existing_index

__all__ = ["get_device_limit", "get_stream_limit", "reset_stream_limit", "set_device_limit", "set_stream_limit"]

Limits = dict[str, int | None]

_devices: dict[int, Limits] = {}
_streams: dict[tuple[int, int], Limits] = {}


def _whole_chip() -> Limits:
    return {"cube_core_num": machine.chip().cube_cores, "vector_core_num": machine.chip().vector_cores}


def _requested(cube_num: int, vector_num: int) -> Limits:
    limits: Limits = {}
    for (name, present), count in zip(_whole_chip().items(), (cube_num, vector_num)):
        if count != -1:
            if not 0 <= count <= (present or count):
                raise RuntimeError(f"{name} must be -1 or from 0 to {present}, but is {count}" + suffix(Code.ACL))
            limits[name] = count
    return limits


def _device_index(device: int) -> int:
    if type(device) is not int:
        raise TypeError(f"device must be an int, but got {type(device).__name__}" + suffix(Code.TYPE))
    return _existing_index(device)


def _stream_key(stream: torch.Stream) -> tuple[int, int]:
    if not isinstance(stream, torch.Stream):
        raise AssertionError(f"stream should be torch_npu.npu.Stream, but got {type(stream)}" + suffix(Code.TYPE))
    return stream.device_index, stream.stream_id


def set_device_limit(device: int, cube_num: int = -1, vector_num: int = -1) -> None:
    if _devices:
        raise RuntimeError("set_device_limit has already been called, and a process may call it only once.")
    _devices[_device_index(device)] = _requested(cube_num, vector_num)


def get_device_limit(device: int) -> Limits:
    return _whole_chip() | _devices.get(_device_index(device), {})


def set_stream_limit(stream: torch.Stream, cube_num: int = -1, vector_num: int = -1) -> None:
    _streams.setdefault(_stream_key(stream), {}).update(_requested(cube_num, vector_num))


def get_stream_limit(stream: torch.Stream) -> Limits:
    own = _streams.get(_stream_key(stream), {})
    return get_device_limit(stream.device_index) | own


def reset_stream_limit(stream: torch.Stream) -> None:
    _streams.pop(_stream_key(stream), None)
