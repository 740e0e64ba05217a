"""Finds accesses to device memory that no wait puts in order, with a vector clock for each stream.

A stream's own time advances with each kernel and wait. An access is before whatever another stream does next if that
stream, or the host, has waited for the time at which it was issued. An access is forgotten only when no race can hide
behind that: the host has waited for it, or a later one of its stream and kind covers its bytes.
"""

import bisect
import collections
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from npusim.tools.check.views import Grid, View, view_of

Lane = int  # device << 8 | stream
Clock = dict[Lane, int]
# The storage's number and whether it is written. For a part of it, also the item size, offset, sizes and strides.
Touch = tuple[int, ...]

HCCL_STREAM = 255  # the core's streams have lower numbers

_FIRST_SWEEP = 64  # entries. Each sweep for what can be forgotten puts the next off until the rest has doubled.


class Access(NamedTuple):
    time: int
    lane: Lane
    written: bool
    operator: str
    origin: Any


class Race(NamedTuple):
    earlier: Access
    later: Access
    after_free: bool  # the later access is to another tensor that was given the same memory


def lane_of(device: int, stream: int) -> Lane:
    return device << 8 | stream


def lane_name(lane: Lane) -> str:
    device, stream = divmod(lane, 256)
    name = {0: "the default stream", HCCL_STREAM: "HCCL's stream"}.get(stream, f"stream {stream}")
    return f"{name} of npu:{device}" if device else name


def overlap(one: Touch, other: Touch) -> bool:
    return view_of(one[2:]).overlaps(view_of(other[2:]))


def _is_before(access: Access, clock: Clock, host: Clock) -> bool:
    return access.time <= clock.get(access.lane, 0) or access.time <= host.get(access.lane, 0)


class _Log(dict[Lane, dict[View, Access]]):
    """Each stream's latest access to each view, oldest first."""

    __slots__ = ()

    def add(self, view: View, access: Access) -> None:
        own = self.setdefault(access.lane, {})
        own.pop(view, None)
        while own and view.covers(next(reversed(own))):
            own.popitem()
        own[view] = access

    def search(self, view: View, clock: Clock, host: Clock, found: dict[Lane, Access]) -> Iterator[None]:
        """Put in `found` each stream's latest unordered access to those bytes. Pauses before each comparison."""
        for lane, own in self.items():
            for other, access in reversed(own.items()):
                if _is_before(access, clock, host) or (lane in found and found[lane].time >= access.time):
                    break
                yield
                if view.overlaps(other) and (lane not in found or found[lane].time < access.time):
                    found[lane] = access


class _History:
    """The reads of one storage, or its writes."""

    __slots__ = ("_grid", "_until_sweep", "log")

    def __init__(self) -> None:
        self.log = _Log()
        self._grid: Grid[_Log] | None = None  # the same by place, made when a search needs it
        self._until_sweep = _FIRST_SWEEP

    def add(self, view: View, access: Access, host: Clock) -> None:
        self._until_sweep -= 1
        if not self._until_sweep:
            entries, self.log, self._grid = list(self._entries()), _Log(), None
            for old_view, old in entries:
                if old.time > host.get(old.lane, 0):
                    self.log.setdefault(old.lane, {})[old_view] = old
            self._until_sweep = _FIRST_SWEEP + sum(map(len, self.log.values()))
        self.log.add(view, access)
        if self._grid:
            self._grid.cell(view).add(view, access)

    def _entries(self) -> Iterator[tuple[View, Access]]:
        return (entry for own in self.log.values() for entry in own.items())

    def search(self, view: View, clock: Clock, host: Clock, found: dict[Lane, Access]) -> None:
        """Going back in time is quick if little is unordered, and the grid if little is near. They take turns."""
        for _ in zip(self.log.search(view, clock, host, found), self._search_grid(view, clock, host, found)):
            pass

    def _search_grid(self, view: View, clock: Clock, host: Clock, found: dict[Lane, Access]) -> Iterator[None]:
        if not self._grid:
            self._grid = Grid(_Log)
            for other, access in self._entries():
                self._grid.cell(other).add(other, access)
        for cell in self._grid.near(view):
            yield
            if cell:
                yield from cell.search(view, clock, host, found)


@dataclass(eq=False, slots=True)
class _Storage:
    pointer: int
    home: Lane  # the stream that the allocator returns its memory to
    start: int
    end: int
    histories: dict[bool, _History] = field(default_factory=dict)  # by whether they are of writes
    latest: dict[Lane, Access] = field(default_factory=dict)


class _Span(NamedTuple):
    start: int
    end: int
    accesses: list[Access]


class _FreedMemory:
    """The addresses that went back to one stream while others could still be using them."""

    def __init__(self) -> None:
        self.spans: list[_Span] = []  # in order, and apart
        self._sweep_at = _FIRST_SWEEP

    def add(self, span: _Span, clock: Clock, host: Clock) -> None:
        if len(self.spans) >= self._sweep_at:
            self.spans = [old for old in self.spans if not all(_is_before(use, clock, host) for use in old.accesses)]
            self._sweep_at = _FIRST_SWEEP + 2 * len(self.spans)
        span.accesses.extend(self.take(span.start, span.end))
        bisect.insort(self.spans, span)

    def take(self, start: int, end: int) -> list[Access]:
        """Cut those addresses out, and give the accesses to them."""
        first = bisect.bisect_right(self.spans, start, key=lambda span: span.end)
        last = bisect.bisect_left(self.spans, end, key=lambda span: span.start)
        taken = self.spans[first:last]
        if taken:
            edges = taken[0]._replace(end=start), taken[-1]._replace(start=end)
            self.spans[first:last] = [edge for edge in edges if edge.start < edge.end]
        return [access for span in taken for access in span.accesses]


class Detector:
    def __init__(self) -> None:
        self._clocks: dict[Lane, Clock] = {}
        self._host: Clock = {}
        self._events: dict[int, Clock] = {}
        self._storages: dict[int, _Storage] = {}
        self._recorded: dict[int, set[Lane]] = {}  # by pointer, the streams given to record_stream
        self._freed: dict[Lane, _FreedMemory] = collections.defaultdict(_FreedMemory)

    def _clock(self, lane: Lane) -> Clock:
        return self._clocks.get(lane) or self._clocks.setdefault(lane, {lane: 0})

    def mark(self, lane: Lane) -> Clock:
        """All that the stream has been given so far, and nothing that it is given later."""
        return self._clock(lane).copy()

    def next_access(self, lane: Lane, written: bool, operator: str, origin: Any) -> Access:
        """That of the kernel which the stream is about to be given."""
        return Access(self._clock(lane)[lane] + 1, lane, written, operator, origin)

    def is_before(self, access: Access, lane: Lane | None) -> bool:
        """Whether it is over before the stream's next kernel, or with None before what the host does next."""
        return _is_before(access, {} if lane is None else self._clock(lane), self._host)

    def wait(self, lane: Lane | None, mark: Clock) -> None:
        """None is the host."""
        clock = self._host if lane is None else self._clock(lane)
        for other, time in mark.items():
            if time > clock.get(other, 0):
                clock[other] = time
        if lane is not None:
            clock[lane] += 1

    def host_waits(self, lane: Lane) -> None:
        clock = self._clock(lane)
        if clock[lane] > self._host.get(lane, 0):
            self.wait(None, clock)

    def meet(self, one: Lane, other: Lane) -> None:
        """Make two streams wait for each other."""
        marks = self.mark(one), self.mark(other)
        self.wait(one, marks[1])
        self.wait(other, marks[0])

    def act(self, action: str, lane: Lane, subject: int) -> None:
        """Apply an action of `device/streams.py`. A query counts as a wait, because its answer here is always yes."""
        if action == "record_event":
            self._events[subject] = self.mark(lane)
        elif action == "wait_event":
            self.wait(lane, self._events.get(subject, {}))
        elif action in ("synchronize_event", "query_event"):
            self.wait(None, self._events.get(subject, {}))
        elif action in ("synchronize_stream", "query_stream"):
            self.host_waits(lane)
        elif action in ("synchronize_device", "empty_cache"):
            for other in [other for other in self._clocks if other >> 8 == lane >> 8 or action == "empty_cache"]:
                self.host_waits(other)
        elif action == "record_stream":
            self._recorded.setdefault(subject, set()).add(lane)
        elif action == "erase_stream":
            self._recorded.get(subject, set()).discard(lane)

    def release(self, numbers: Iterable[int]) -> None:
        for number in numbers:
            storage = self._storages.pop(number, None)
            if storage is None:
                continue
            # The allocator waits for the recorded streams, and a collective holds on to its tensors.
            clocks = [self._clock(lane) for lane in (storage.home, *self._recorded.pop(storage.pointer, ()))]
            pending = [
                access
                for lane, access in storage.latest.items()
                if lane != storage.home
                and lane % 256 != HCCL_STREAM
                and not any(_is_before(access, clock, self._host) for clock in clocks)
            ]
            if pending and storage.end:
                self._freed[storage.home].add(_Span(storage.start, storage.end, pending), clocks[0], self._host)

    def kernel(
        self, operator: str, lane: Lane, origin: Any, new_storages: Iterable[tuple[int, ...]], touches: Iterable[Touch]
    ) -> list[Race]:
        clock, host = self._clock(lane), self._host
        time = clock[lane] = clock[lane] + 1
        read, write = Access(time, lane, False, operator, origin), Access(time, lane, True, operator, origin)
        races = []
        for number, pointer, home, address, size in new_storages:
            self._storages[number] = _Storage(pointer, home, address, address + size)
            for earlier in self._freed[home].take(address, address + size) if home in self._freed else ():
                if not (_is_before(earlier, clock, host) or _is_before(earlier, self._clock(home), host)):
                    races.append(Race(earlier, write, True))
        for touch in touches:
            storage = self._storages.get(touch[0])
            if storage is None:  # the kernel that first saw it raised, or is still running in another thread
                storage = self._storages[touch[0]] = _Storage(0, lane, 0, 0)
            access = storage.latest[lane] = write if touch[1] else read
            view, histories = view_of(touch[2:]), storage.histories
            if len(storage.latest) > 1:
                found: dict[Lane, Access] = {}
                for written in (True, False) if access.written else (True,):
                    if written in histories:
                        histories[written].search(view, clock, host, found)
                races += [Race(found[other], access, False) for other in sorted(found)]
            if access.written not in histories:
                histories[access.written] = _History()
            histories[access.written].add(view, access, host)
        return races
