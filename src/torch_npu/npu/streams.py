"""Streams and events. Work runs as it is issued, so none of these ever waits."""

import time
import warnings
from typing import Any

import torch

from npusim.device import runtime
from npusim.device.core import native
from npusim.device.streams import watch_host_syncs
from npusim.target.errors import Code, suffix
from torch_npu.npu._device import Device, _exchange_device, _get_device_index, device_count
from torch_npu.npu._graph_tasks import ExternalEvent

__all__ = ["Event", "ExternalEvent", "ExternalStream", "Stream", "SyncLaunchStream"]

_DEVICE_TYPE = torch._C._autograd.DeviceType.PrivateUse1.value
_HIGH_PRIORITY_FROM = 33  # the core numbers 32 ordinary streams from 1
_LAST_STREAM = 64
_HANDLE_BASE = 1 << 40


class Stream(torch.Stream):
    def __new__(cls, device: Device = None, priority: int = 0, **kwargs: Any) -> "Stream":
        runtime.start()
        if "stream_id" in kwargs:
            return super().__new__(cls, **kwargs)
        if kwargs:
            raise TypeError(f"Stream() got an unexpected keyword argument {next(iter(kwargs))!r}")
        return super().__new__(cls, torch.device("npu", _get_device_index(device, optional=True)), priority=priority)

    def __init__(self, device: Device = None, priority: int = 0, **kwargs: Any) -> None:
        pass

    @property
    def npu_stream(self) -> int:
        """A number that identifies the stream. It is no pointer."""
        return _HANDLE_BASE + (self.device_index << 8) + self.stream_id

    @property
    def priority(self) -> int:
        return -1 if self.stream_id >= _HIGH_PRIORITY_FROM else 0

    def wait_event(self, event: Any) -> None:
        event.wait(self)

    def wait_stream(self, stream: Any) -> None:
        self.wait_event(stream.record_event())

    def record_event(self, event: Any = None) -> Any:
        event = Event() if event is None else event
        event.record(self)
        return event

    def query(self) -> bool:
        return super().query()

    def synchronize(self) -> None:
        super().synchronize()

    def __repr__(self) -> str:
        return f"<torch_npu.npu.Stream device={self.device} npu_stream={self.npu_stream:#x}>"


class SyncLaunchStream(Stream):
    """A stream that bypasses the task queue, as every stream here does."""


class ExternalStream(Stream):
    """The stream whose `npu_stream` is `stream_ptr`. No other library can make one here."""

    def __new__(cls, stream_ptr: int, device: Device = None, **kwargs: Any) -> Any:
        index, number = divmod(stream_ptr - _HANDLE_BASE, 1 << 8)
        if not 0 <= index < device_count() or number > _LAST_STREAM:
            raise ValueError(f"stream_ptr must be the npu_stream of a torch.npu.Stream, but is {stream_ptr:#x}.")
        if device is not None and _get_device_index(device, optional=True) != index:
            raise ValueError(f"The stream {stream_ptr:#x} is on npu:{index}, not on {device}.")
        return super().__new__(cls, stream_id=number, device_index=index, device_type=_DEVICE_TYPE, **kwargs)

    def __init__(self, stream_ptr: int, device: Device = None, **kwargs: Any) -> None:
        pass


class Event(torch.Event):
    def __new__(cls, enable_timing: bool = False, blocking: bool = False, interprocess: bool = False) -> "Event":
        if interprocess:
            raise NotImplementedError("npusim does not share events between processes; leave interprocess=False.")
        return super().__new__(cls, "npu", enable_timing=enable_timing, blocking=blocking)

    def __init__(self, enable_timing: bool = False, blocking: bool = False, interprocess: bool = False) -> None:
        self._is_timed, self._recorded_at = enable_timing, 0

    def record(self, stream: Any = None) -> None:
        super().record(current_stream() if stream is None else stream)
        self._recorded_at = time.monotonic_ns()

    def wait(self, stream: Any = None) -> None:
        super().wait(current_stream() if stream is None else stream)

    def query(self) -> bool:
        return super().query()

    def synchronize(self) -> None:
        super().synchronize()

    def elapsed_time(self, end_event: Any) -> float:
        """Milliseconds on the host's clock."""
        if not isinstance(end_event, Event):
            raise TypeError(f"end_event must be a torch.npu.Event, but is {type(end_event)}" + suffix(Code.TYPE))
        if not (self._is_timed and end_event._is_timed):
            raise RuntimeError("Both events must be created with argument 'enable_timing=True'." + suffix())
        if not (self._recorded_at and end_event._recorded_at):
            raise RuntimeError("Both events must be recorded before calculating elapsed time." + suffix(Code.INTERNAL))
        return (end_event._recorded_at - self._recorded_at) / 1e6

    def recorded_time(self) -> int:
        """Microseconds on the host's clock."""
        return self._recorded_at // 1000

    @property
    def npu_event(self) -> int:
        return self.event_id

    def __repr__(self) -> str:
        return f"<torch_npu.npu.Event {f'{self.npu_event:#x}' if self._recorded_at else 'uninitialized'}>"


def current_stream(device: Device = None) -> Stream:
    runtime.start()
    index = _get_device_index(device, optional=True)
    return Stream(stream_id=native.current_stream(index), device_index=index, device_type=_DEVICE_TYPE)


def default_stream(device: Device = None) -> Stream:
    return Stream(stream_id=0, device_index=current_stream(device).device_index, device_type=_DEVICE_TYPE)


def set_stream(stream: torch.Stream | None) -> None:
    if stream is not None:
        _exchange_device(stream.device_index)
        native.set_stream(stream.device_index, stream.stream_id)


class StreamContext:
    """Context manager that makes a stream, and its device, current. None changes nothing."""

    def __init__(self, stream_ctx: torch.Stream | None) -> None:
        self.stream = stream_ctx
        self._outer: list[tuple[Stream, Stream]] = []

    def __enter__(self) -> None:
        if self.stream is not None:
            self._outer.append((current_stream(self.stream.device), current_stream()))
            set_stream(self.stream)

    def __exit__(self, *exception: object) -> None:
        for stream in self._outer.pop() if self.stream is not None else ():
            set_stream(stream)


def stream(stream: torch.Stream | None) -> StreamContext:
    return StreamContext(stream)


_SYNC_DEBUG_MODES = ("default", "warn", "error")
_sync_debug_mode = 0


def _report_sync(cause: str, device: int) -> None:
    if cause in ("synchronize_device", "synchronize_event"):
        return
    message = f"called a synchronizing NPU operation ({cause})"
    if _sync_debug_mode == 2:
        raise RuntimeError(message + suffix(Code.ACL))
    warnings.warn(message, stacklevel=2)


def set_sync_debug_mode(debug_mode: int | str) -> None:
    global _sync_debug_mode
    if debug_mode not in (*_SYNC_DEBUG_MODES, 0, 1, 2):
        raise RuntimeError(f"invalid value of debug_mode, expected one of {_SYNC_DEBUG_MODES}" + suffix())
    _sync_debug_mode = _SYNC_DEBUG_MODES.index(debug_mode) if isinstance(debug_mode, str) else debug_mode
    watch_host_syncs(_report_sync, bool(_sync_debug_mode))


def get_sync_debug_mode() -> int:
    return _sync_debug_mode
