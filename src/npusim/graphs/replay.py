"""Runs tasks on a stream. At an external event that is not yet recorded they pause, and its record resumes them."""

import collections
import contextlib
import functools
import threading
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from npusim.device import streams
from npusim.device.calls import Arguments, tensors
from npusim.device.core import native
from npusim.device.plans import Check
from npusim.device.streams import Stream, current_stream
from npusim.graphs import segments
from npusim.graphs.tasks import Run, Signal, Task
from npusim.target.errors import Code, suffix


class Home(NamedTuple):
    """Where a graph was captured."""

    stream: Stream
    pool: int


_DEVICE_TYPE = torch._C._autograd.DeviceType.PrivateUse1.value
_lock = threading.RLock()
_queues: dict[Stream, collections.deque[tuple[Iterator[Signal], Home | None]]] = {}  # only unfinished work
_running: set[Stream] = set()
_guarded = False


class Program:
    def __init__(self, tasks: Sequence[Task], home: Home | None = None) -> None:
        self.tasks, self.home = tasks, home

    @functools.cached_property
    def _schedule(self) -> list[segments.Step]:
        steps: list[segments.Step] = [(task, []) for task in self.tasks]
        for slot, last in {slot: place for place, task in enumerate(self.tasks) for slot in task.slots}.items():
            steps[last][1].append(slot)
        return list(segments.joined(steps))

    def _steps(self) -> Iterator[Signal]:
        run = Run()
        for task, released in self._schedule:
            yield from task.run(run) or ()
            for slot in released:
                run.temporaries.pop(slot, None)
        run.finish_transfers()

    def launch(self, stream: Stream) -> None:
        with _lock:
            _queues.setdefault(stream, collections.deque()).append((self._steps(), self.home))
            if _running:  # from a host function; the loop below is already going
                return
            try:
                while any([_advance(waiting) for waiting in list(_queues)]):  # noqa: C419  one may release another
                    pass
            finally:
                _guard(bool(_queues))


def _hand_over(source: Stream, target: Stream) -> None:
    first, second = (torch.Stream(number, device, _DEVICE_TYPE) for device, number in (source, target))
    second.wait_stream(first)
    native.set_stream(*target)


@contextlib.contextmanager
def _at_home(stream: Stream, home: Home) -> Iterator[None]:
    """A cached block serves only its own stream, so a replay goes there to use the memory that its capture took."""
    visited = stream if home.stream in streams.capturing or home.stream in _queues else home.stream
    outer_pool = native.exchange_pool(stream[0], home.pool)
    _hand_over(stream, visited)
    try:
        yield
    finally:
        _hand_over(visited, stream)
        native.exchange_pool(stream[0], outer_pool)


@contextlib.contextmanager
def _as_the_chip(stream: Stream, home: Home | None) -> Iterator[None]:
    """Run on `stream`, out of reach of the caller's autocast, autograd and default device."""
    device, outer_device, outer = stream[0], native.current_device(), current_stream(stream[0])
    native.set_device(device)
    native.set_stream(*stream)
    _running.add(stream)
    try:
        with (
            _at_home(stream, home) if home else contextlib.nullcontext(),
            torch.inference_mode(),
            torch._C._DisableAutocast(),
            torch._C.DisableTorchFunction(),
        ):
            yield
    finally:
        _running.discard(stream)
        native.set_stream(*outer)
        native.set_device(outer_device)


def _advance(stream: Stream) -> bool:
    """Run the stream's oldest work as far as it goes. True if that may let other work go on."""
    queue, recorded = _queues[stream], Signal.records
    (steps, home), paused = queue[0], False
    try:
        with _as_the_chip(stream, home):
            paused = next(steps, None) is not None
    finally:
        if not paused:
            queue.popleft()
        if not queue:
            del _queues[stream]
    return not paused or Signal.records != recorded


def _guard(enabled: bool) -> None:
    global _guarded
    if enabled != _guarded:
        _guarded = enabled
        streams.watch_streams(_on_stream_action, enabled)
        streams.watch_host_syncs(_on_host_wait, enabled)


def _refuse_if_paused(what: str, is_paused: bool) -> None:
    if is_paused and not _running:
        raise RuntimeError(
            f"{what} comes after a wait for an ExternalEvent that has not been recorded, and npusim cannot hold it "
            "back. Record the event first, or call NPUGraph.update. If nothing ever does, the chip hangs here."
            + suffix(Code.TIMEOUT)
        )


def _on_stream_action(action: str, device: int, stream: int, subject: int) -> None:
    if action in ("synchronize_stream", "record_event"):
        _refuse_if_paused(action, (device, stream) in _queues)


def _on_host_wait(cause: str, device: int) -> None:
    _refuse_if_paused(cause, cause == "synchronize_device" and any(stream[0] == device for stream in _queues))


def checks(name: str) -> Iterator[Check]:
    def inspect(arguments: Arguments) -> None:
        device = max((tensor.get_device() for tensor in tensors(arguments)), default=-1)
        _refuse_if_paused(name, current_stream(device) in _queues)

    if _guarded:
        yield Check(inspect, always=True, inside_composites=True)
