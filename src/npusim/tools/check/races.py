"""Finds accesses to device memory that no wait puts in order, with a vector clock for each stream.

A stream's own time advances whenever something could come to wait for it. An access is before whatever another stream
does next if that stream, or the host, has waited for the time at which it was issued.
"""

import collections
import functools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

Lane = int  # device << 8 | stream
Clock = dict[Lane, int]
# The storage's number and whether it is written. For a part of it, also the item size, offset, sizes and strides.
Touch = tuple[int, ...]

HCCL_STREAM = 255  # the core's streams have lower numbers

# Older history is forgotten, which can hide a race but never invents one.
_VIEWS_KEPT = 64  # for each storage and stream
_FREED_KEPT = 256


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


@dataclass(eq=False, slots=True)
class _Storage:
    pointer: int
    home: Lane  # the stream that the allocator returns its memory to
    start: int
    end: int
    accesses: dict[Lane, dict[Touch, Access]] = field(default_factory=dict)  # the latest of each kind, oldest first


def lane_of(device: int, stream: int) -> Lane:
    return device << 8 | stream


def lane_name(lane: Lane) -> str:
    device, stream = divmod(lane, 256)
    name = {0: "the default stream", HCCL_STREAM: "HCCL's stream"}.get(stream, f"stream {stream}")
    return f"{name} of npu:{device}" if device else name


_ANCHOR = np.zeros(1, np.uint8)


@functools.lru_cache(1024)
def _footprint(view: Touch) -> np.ndarray:
    """An array whose addresses are laid out as the view's bytes are. It has no memory, and must never be read."""
    item_size, offset, *rest = view
    dims = [(size, stride * item_size) for size, stride in zip(rest, rest[len(rest) // 2 :]) if size > 1]
    first = np.lib.stride_tricks.as_strided(_ANCHOR, (2, 1), (offset * item_size, 1))[1]
    sizes, strides = zip(*dims, (item_size, 1))
    return np.lib.stride_tricks.as_strided(first, sizes, strides)


def overlap(one: Touch, other: Touch) -> bool:
    if len(one) == 2 or len(other) == 2:
        return True
    try:
        return np.shares_memory(_footprint(one[2:]), _footprint(other[2:]), max_work=100_000)  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return False


class Detector:
    def __init__(self) -> None:
        self._clocks: dict[Lane, Clock] = {}
        self._host: Clock = {}
        self._events: dict[int, Clock] = {}
        self._storages: dict[int, _Storage] = {}
        self._recorded: set[int] = set()  # the pointers given to record_stream
        self._freed: collections.deque[tuple[_Storage, Access]] = collections.deque(maxlen=_FREED_KEPT)

    def _clock(self, lane: Lane) -> Clock:
        return self._clocks.get(lane) or self._clocks.setdefault(lane, {lane: 1})

    def mark(self, lane: Lane) -> Clock:
        """All that the stream has been given so far, and nothing that it is given later."""
        clock = self._clock(lane)
        mark = clock.copy()
        clock[lane] += 1
        return mark

    def _is_before(self, access: Access, lane: Lane) -> bool:
        return access.time <= max(self._clock(lane).get(access.lane, 0), self._host.get(access.lane, 0))

    def wait(self, lane: Lane | None, mark: Clock) -> None:
        """None is the host."""
        clock = self._host if lane is None else self._clock(lane)
        for other, time in mark.items():
            if time > clock.get(other, 0):
                clock[other] = time

    def host_waits(self, lane: Lane) -> None:
        self.wait(None, self.mark(lane))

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
        elif action == "synchronize_device":
            for other in [other for other in self._clocks if other >> 8 == lane >> 8]:
                self.host_waits(other)
        elif action == "record_stream":
            self._recorded.add(subject)
        elif action == "erase_stream":
            self._recorded.discard(subject)

    def release(self, numbers: Iterable[int]) -> None:
        for number in numbers:
            storage = self._storages.pop(number, None)
            if storage is None:
                continue
            if storage.pointer in self._recorded:
                self._recorded.remove(storage.pointer)
                continue
            for lane, accesses in storage.accesses.items():
                last = next(reversed(accesses.values()))
                is_kept = lane % 256 == HCCL_STREAM  # a collective holds on to its tensors
                if lane != storage.home and not is_kept and not self._is_before(last, storage.home):
                    self._freed.append((storage, last))

    def _earlier_uses(self, new: _Storage, lane: Lane) -> Iterator[Access]:
        """The accesses still in flight to freed tensors whose memory `new` has taken."""
        for entry in list(self._freed):
            old, access = entry
            is_reused = old.home == new.home and old.start < new.end and new.start < old.end
            if is_reused or self._is_before(access, old.home):
                self._freed.remove(entry)
            if is_reused and access.lane != lane and not self._is_before(access, lane):
                yield access

    def kernel(
        self, operator: str, lane: Lane, origin: Any, new_storages: Iterable[tuple[int, ...]], touches: Iterable[Touch]
    ) -> list[Race]:
        time = self._clock(lane)[lane]
        read, write = Access(time, lane, False, operator, origin), Access(time, lane, True, operator, origin)
        races = []
        for number, pointer, home, address, size in new_storages:
            new = self._storages[number] = _Storage(pointer, home, address, address + size)
            if self._freed:
                races += [Race(earlier, write, True) for earlier in self._earlier_uses(new, lane)]
        for touch in touches:
            storage = self._storages.get(touch[0])
            if storage is None:  # the kernel that first saw it raised, or is still running in another thread
                storage = self._storages[touch[0]] = _Storage(0, lane, 0, 0)
            access = write if touch[1] else read
            for other_lane, others in storage.accesses.items():
                if other_lane != lane and (earlier := self._conflict(others, touch, lane)):
                    races.append(Race(earlier, access, False))
            own = storage.accesses.setdefault(lane, {})
            own.pop(touch, None)
            own[touch] = access
            if len(own) > _VIEWS_KEPT:
                del own[next(iter(own))]
        return races

    def _conflict(self, others: dict[Touch, Access], touch: Touch, lane: Lane) -> Access | None:
        for other, access in reversed(others.items()):
            if self._is_before(access, lane):
                return None
            if (access.written or touch[1]) and overlap(touch, other):
                return access
        return None
