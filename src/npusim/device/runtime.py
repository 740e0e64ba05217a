"""The runtime starts on first use, and cannot be used in a child that was forked after that."""

import threading
from collections.abc import Callable, Iterator

from npusim.device import cann_settings, memory
from npusim.device.calls import Arguments, tensors
from npusim.device.core import native
from npusim.device.plans import Check
from npusim.target import machine
from npusim.target.errors import Code, require, suffix

_lock = threading.RLock()
_queued: list[Callable[[], object]] = []
_visible: list[int] = []
started = False
in_bad_fork = False
stopped: set[int] = set()  # the devices that `stop_device` was called for


def visible_devices() -> list[int]:
    """Physical ids. They follow the environment until the runtime starts."""
    global _visible
    if not started and not in_bad_fork:
        _visible = machine.visible_devices()
        native.set_device_count(len(_visible))
    return _visible


def start() -> None:
    global started
    if started:
        return
    if in_bad_fork:
        raise RuntimeError(
            "Cannot re-initialize NPU in forked subprocess. Start processes with the 'spawn' method, "
            "or fork before the first use of the device." + suffix(Code.INTERNAL)
        )
    with _lock:
        if started:
            return
        if not visible_devices():
            raise RuntimeError(
                "No NPU is visible. Check NPUSIM_DEVICES, and that ASCEND_RT_VISIBLE_DEVICES lists existing ids in "
                "ascending order." + suffix(Code.UNAVAIL)
            )
        cann_settings.check()
        memory.configure_from_environment()
        native.set_started(True)
        started = True
        while _queued:
            _queued.pop(0)()


def when_started(action: Callable[[], object]) -> None:
    with _lock:
        if started:
            action()
        else:
            _queued.append(action)


def device_in_use() -> int:
    return native.current_device() if started else -1


def _refuse_stopped(arguments: Arguments) -> None:
    for tensor in tensors(arguments):
        require(
            tensor.get_device() not in stopped,
            f"FORCE STOP: {tensor.device} was stopped. Call restart_device.",
            Code.ACL,
            module="PTA",
        )


def checks(name: str) -> Iterator[Check]:
    if stopped:
        yield Check(_refuse_stopped, always=True, inside_composites=True)


def after_fork() -> None:
    global started, in_bad_fork, _lock
    _lock = threading.RLock()
    in_bad_fork, started = in_bad_fork or started, False
    native.set_started(False)
