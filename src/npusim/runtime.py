"""The runtime starts on first use, and cannot be used in a child that was forked after that."""

import os
import threading
from collections.abc import Callable

import torch

from npusim import cann_settings, machine, memory
from npusim.core import callback, native
from npusim.errors import Code, suffix

_lock = threading.RLock()
_queued: list[Callable[[], object]] = []
_visible: list[int] = []
started = False
in_bad_fork = False


def visible_devices() -> list[int]:
    """Physical ids. They follow the environment until the runtime starts."""
    global _visible
    if not started and not in_bad_fork:
        _visible = machine.visible_devices()
        native.set_device_count(len(_visible))
    return _visible


@callback("start")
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
        # The fast path builds nested tensors, which the chip lacks.
        torch.backends.mha.set_fastpath_enabled(False)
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


def _after_fork() -> None:
    global started, in_bad_fork, _lock
    _lock = threading.RLock()
    in_bad_fork, started = in_bad_fork or started, False
    native.set_started(False)


os.register_at_fork(after_in_child=_after_fork)
