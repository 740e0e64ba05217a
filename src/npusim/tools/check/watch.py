"""Listens to the core while a checked program runs: its kernels, streams, waits and memory."""

import collections
import functools
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from torch import Tensor

from npusim.device import plans, runtime, streams
from npusim.device.calls import Arguments
from npusim.device.core import bridge, native
from npusim.hccl import dispatch
from npusim.integration import adapters
from npusim.ops.aten import support
from npusim.rules import rule as rules
from npusim.rules.places import Owner, owner_of
from npusim.rules.running import HOST_RACE, HOST_SYNC, OUT_OF_MEMORY, STREAM_RACE, STREAM_REUSE
from npusim.target import machine
from npusim.tools.check import collectives, origins, races, timeline
from npusim.tools.check.journals import Journal
from npusim.tools.check.report import size_text
from npusim.tools.check.transfers import Transfers

HOT = 20  # waits from one line

_SIMULATION = tuple(os.path.join(Path(__file__).parents[2], name, "") for name in ("ops", "numerics", "hccl"))
_SPARING = os.path.join(Path(__file__).parents[2], "ops", "sparing", "")
_CAUSES = {
    "aten::_local_scalar_dense": "Reading a tensor's value",
    "aten::index.Tensor": "Indexing with a mask",
    "synchronize_device": "torch.npu.synchronize()",
    "synchronize_stream": "Stream.synchronize()",
    "a copy to the host": "A blocking copy to the host",
    "a copy to the device": "A blocking copy to the device",
}


def is_simulation_detail() -> bool:
    """Whether the running call was made by npusim's own version of an operator, which the chip does another way."""
    frame = sys._getframe(1)
    while frame.f_back and owner_of(file := frame.f_code.co_filename) is Owner.PLUMBING:
        if file.startswith(_SIMULATION) and not file.startswith(_SPARING):
            return True
        frame = frame.f_back
    return False


@functools.cache
def _runs_on_host(operator: str) -> bool:
    return "fallback" in support.traits(operator)


class StreamWatch:
    """Reports races between streams, and lines that keep making the host wait."""

    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._detector = races.Detector()
        self._transfers = Transfers(journal, self._detector)
        self._lock = threading.RLock()
        self._waiting: set[int] = set()  # the threads that wait for the kernel which they are about to run
        self._computed = 0  # kernels other than copies
        self._waits: collections.Counter[tuple[origins.Origin, str]] = collections.Counter()
        self._computed_at: dict[origins.Origin, int] = {}

    def on_kernel(
        self,
        operator: str,
        lane: int,
        other_lane: int,
        pageable: bool,
        released: tuple[int, ...],
        new_storages: tuple[tuple[int, ...], ...],
        touches: tuple[races.Touch, ...],
    ) -> None:
        origin = origins.of_kernel()
        # The chip also waits for a copy with memory that is not pinned, whatever `non_blocking` says.
        waits = pageable or _runs_on_host(operator)
        if self._waiting and threading.get_ident() in self._waiting:
            self._waiting.remove(threading.get_ident())
            waits = True
        if streams.capturing and divmod(lane, 256) in streams.capturing:  # only a replay really runs it
            touches = ()
        with self._lock:
            detector = self._detector
            self._computed += operator != "aten::copy_"
            detector.release(released)
            if other_lane != lane:  # a copy between cards waits for both, and both wait for it
                detector.meet(lane, other_lane)
            found = detector.kernel(operator, lane, origin, new_storages, touches)
            if other_lane != lane:
                detector.meet(lane, other_lane)
            if waits:
                detector.host_waits(lane)
                self._transfers.settle()
        if found and touches:
            for race in {(race.earlier.origin[0], race.after_free): race for race in found}.values():
                self._report(race)

    def _report(self, race: races.Race) -> None:
        earlier, later = (f"{access.operator} on {races.lane_name(access.lane)}" for access in race[:2])
        if race.after_free:
            rule, message = (
                STREAM_REUSE,
                f"{later} is given the memory of a freed tensor that {earlier} may still use.",
            )
        else:
            verb = "writes" if race.later.written else "reads"
            doing = "writing" if race.earlier.written else "reading"
            rule, message = STREAM_RACE, f"{later} {verb} a tensor that {earlier} may still be {doing}."
        if rule.active:
            self._journal.record(rule, message, origin=race.later.origin, other=race.earlier.origin[0])

    def on_stream_action(self, action: str, device: int, stream: int, subject: int) -> None:
        with self._lock:
            self._detector.act(action, races.lane_of(device, stream), subject)
            if action.startswith(("synchronize", "query", "empty")):
                self._transfers.settle()

    def _on_copy(self, arguments: Arguments) -> None:
        target, source = arguments["self"], arguments["src"]
        if not arguments["non_blocking"] or target.is_cpu == source.is_cpu or not target.numel():
            return
        host, on_device = (target, source) if target.is_cpu else (source, target)
        stream = streams.current_stream(on_device.get_device())
        if stream in streams.capturing or not host.is_pinned():
            return
        if not host.is_contiguous() or target.shape != source.shape:  # the chip goes through memory that is not pinned
            self._waiting.add(threading.get_ident())
        elif HOST_RACE.active:
            with self._lock:
                access = self._detector.next_access(
                    races.lane_of(*stream), target.is_cpu, "aten::copy_", origins.here()
                )
                self._transfers.begin(host, access)

    def checks(self, name: str) -> Iterator[plans.Check]:
        if name == "aten::copy_":
            yield plans.Check(self._on_copy, always=True)

    def on_host_operator(self, name: str, overload: str, touches: tuple[tuple[int, ...], ...]) -> None:
        with self._lock:
            self._transfers.on_host_operator(name, overload, touches)

    def on_collective(self, name: str, reads: list[Tensor], writes: list[Tensor]) -> Callable[..., None]:
        """Returns a function that has the current stream, or the host, wait for it."""
        device = reads[0].get_device()
        stream, own_lane = native.current_stream(device), races.lane_of(device, races.HCCL_STREAM)
        with self._lock:
            self._detector.wait(own_lane, self._detector.mark(races.lane_of(device, stream)))
            native.set_stream(device, races.HCCL_STREAM)
            try:
                native.observe(name, reads, writes)
            finally:
                native.set_stream(device, stream)
            mark = self._detector.mark(own_lane)

        def wait(host: bool = False) -> None:
            with self._lock:
                self._detector.wait(None if host else races.lane_of(device, native.current_stream(device)), mark)
                self._transfers.settle()

        return wait

    def on_host_wait(self, cause: str, device: int) -> None:
        if cause == "synchronize_event" or is_simulation_detail():  # an event lets later work go on
            return
        if not cause.startswith("synchronize"):
            self._waiting.add(threading.get_ident())
        origin = origins.here()
        if cause.startswith("a copy"):  # a run of them, as in model.to("npu"), holds up no work
            if self._computed_at.get(origin) == self._computed:
                return
            self._computed_at[origin] = self._computed
        self._waits[origin, cause] += 1
        if (count := self._waits[origin, cause]) >= HOT and HOST_SYNC.active:
            message = f"{_CAUSES.get(cause, cause)} in a loop makes the host wait for the device each time."
            self._journal.record(HOST_SYNC, message, cause, origin=origin, times=HOT if count == HOT else 1)


class MemoryWatch:
    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._timelines: dict[int, timeline.Timeline] = {}
        self._lock = threading.RLock()

    def _timeline(self, device: int) -> timeline.Timeline:
        if device not in self._timelines:
            card = runtime.visible_devices()[device]
            self._timelines[device] = timeline.Timeline(self._journal.create(timeline.SUFFIX), card, machine.capacity())
        return self._timelines[device]

    def on_refusal(self, device: int) -> None:
        with self._lock:
            self._timeline(device).set_refused()

    def on_sample(self, device: int, highest: int, allocated: int, reserved: int) -> None:
        with self._lock:
            line = self._timeline(device)
            if highest > line.peak:
                line.set_peak(highest, origins.here()[0])
            line.add(time.monotonic_ns(), highest, allocated, reserved)

    def on_full(self, device: int, size: int) -> None:
        capacity = size_text(machine.capacity())
        if OUT_OF_MEMORY.active:
            message = f"NPU out of memory. Tried to allocate {size_text(size)} (NPU {device}; {capacity} in all)."
            self._journal.record(OUT_OF_MEMORY, message)


def start(journal: Journal) -> None:
    stream_watch, memory_watch = StreamWatch(journal), MemoryWatch(journal)
    rules.sink, adapters.sink = journal.record, journal.note_adapter
    collectives.watch = stream_watch
    dispatch.observers.append(collectives.observe)
    bridge.callbacks.update(
        kernel=stream_watch.on_kernel,
        host_operator=stream_watch.on_host_operator,
        memory_sample=memory_watch.on_sample,
        memory_full=memory_watch.on_full,
        memory_refused=memory_watch.on_refusal,
    )
    plans.check_sources.append(stream_watch.checks)
    streams.watch_streams(stream_watch.on_stream_action)
    streams.watch_host_syncs(stream_watch.on_host_wait)
    native.observe_kernels()
    # A full card is passed over like any refusal, but kernels must not fill the host's own memory.
    host_memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    native.watch_memory(host_memory // 4 if OUT_OF_MEMORY.active else 0)
