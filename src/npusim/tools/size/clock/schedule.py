"""Plays the logs of all ranks together. Each stream has a clock, and so has each group's communicator.

A kernel starts when its stream is free and the host has issued it; the host takes no time, unless it waits. A
collective starts when every rank has reached it and the group's previous one has ended. A rank that was not played is
never late.
"""

import collections
import functools
import json
import sys
from collections.abc import Generator, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from npusim.target.rates import Rates
from npusim.tools.check.races import Lane, lane_name
from npusim.tools.size import clock

COMMUNICATION = "communication"


class Span(NamedTuple):
    """A kernel or a transfer. Without rates, its times are zero."""

    start: float
    end: float
    track: str
    name: str
    limit: str
    step: int  # how many had ended when it was issued
    size: int
    operations: int = 0
    host_bytes: int = 0


@dataclass(eq=False)
class _Channel:
    """The transfers of a group, or from one rank to another, which run in turn."""

    ranks: tuple[int, ...]
    arrivals: dict["Process", list[tuple[float, str, int]]] = field(default_factory=dict)  # time, kind, bytes
    counts: collections.Counter["Process"] = field(default_factory=collections.Counter)  # in the whole of each log
    times: list[tuple[float, float]] = field(default_factory=list)

    def settle(self, turn: int, rates: Rates | None, force: bool = False) -> bool:
        """Time the transfers up to that one. False if some rank has yet to reach it."""
        while (at := len(self.times)) <= turn:
            if not force and any(len(self.arrivals[each]) <= at < count for each, count in self.counts.items()):
                return False
            calls = [arrived[at] for arrived in self.arrivals.values() if at < len(arrived)]
            start = max(max(calls)[0], self.times[-1][1] if self.times else 0)
            seconds = rates.transfer(calls[0][1], self.ranks, max(call[2] for call in calls)) if rates else 0
            self.times.append((start, start + seconds))
        return True


class _Transfer(NamedTuple):
    channel: _Channel
    turn: int
    step: int


def _entries(path: Path) -> Iterator[list[Any]]:
    with path.open("rb") as file:
        yield from (json.loads(line) for line in file if line.endswith(b"\n"))  # the process may have died in the last


class Process:
    def __init__(self, path: Path, rates: Rates | None, channels: dict[object, _Channel]) -> None:
        self.rank: int | None = None
        self.spans: list[Span] = []
        self.step_ends: list[float] = []
        self.uncounted: list[str] = []
        self.is_cut_short = False
        self._rates, self._log = rates, list(_entries(path))
        self._host = 0.0
        self._streams: dict[Lane, float] = collections.defaultdict(float)
        self._events: dict[int, float] = {}
        self._transfers: list[_Transfer] = []
        self._latest: dict[_Channel, _Transfer] = {}
        self._channels = list(self._join(channels))

    def _join(self, channels: dict[object, _Channel]) -> Iterator[_Channel]:
        """The channel of each transfer."""
        groups = []
        for entry in self._log:
            if entry[0] == clock.RANK:
                self.rank = entry[1]
            elif entry[0] == clock.GROUP:
                ranks = tuple(entry[1])
                groups.append([channels.setdefault((ranks, paired), _Channel(ranks)) for paired in (False, True)])
            elif entry[0] == clock.TRANSFER:
                _, _, kind, self.rank, group, _ = entry
                channel = groups[group][kind in ("send", "receive")]
                channel.counts[self] += 1
                channel.arrivals.setdefault(self, [])
                yield channel

    def _now(self, lane: Lane) -> float:
        return max(self._streams[lane], self._host)

    def _end_of(self, transfer: _Transfer) -> Generator[_Transfer, None, float]:
        while not transfer.channel.settle(transfer.turn, self._rates):
            yield transfer
        return transfer.channel.times[transfer.turn][1]

    def _kernel(self, lane: Lane, name: str, operations: int, dtype: str, size: int, host_bytes: int) -> None:
        seconds, limit = self._rates.kernel(operations, dtype, size, host_bytes) if self._rates else (0, "")
        start, step = self._now(lane), len(self.step_ends)
        self._streams[lane] = end = start + seconds
        self.spans.append(Span(start, end, _track(lane), sys.intern(name), limit, step, size, operations, host_bytes))

    def _transfer(self, lane: Lane, kind: str, rank: int, group: int, size: int) -> None:
        channel = self._channels[len(self._transfers)]
        self._latest[channel] = transfer = _Transfer(channel, len(channel.arrivals[self]), len(self.step_ends))
        self._transfers.append(transfer)
        channel.arrivals[self].append((self._now(lane), kind, size))

    def play(self) -> Iterator[_Transfer]:
        """Pauses at each transfer that it waits for and another rank has not reached."""
        for action, *fields in self._log:
            match action, fields:
                case clock.KERNEL, _:
                    self._kernel(*fields)
                case clock.TRANSFER, _:
                    self._transfer(*fields)
                case clock.AWAIT, [lane, number]:
                    self._streams[lane] = max(self._now(lane), (yield from self._end_of(self._transfers[number])))
                case "record_event", [lane, event]:
                    self._events[event] = self._now(lane)
                case "wait_event", [lane, event]:
                    self._streams[lane] = max(self._now(lane), self._events.get(event, 0))
                case "synchronize_event", [_, event]:
                    self._host = max(self._host, self._events.get(event, 0))
                case "synchronize_stream", [lane, _]:
                    self._host = self._now(lane)
                case "synchronize_device", [lane, _]:
                    self._host = max(
                        [self._host, *(at for other, at in self._streams.items() if other >> 8 == lane >> 8)]
                    )
                    for transfer in self._latest.values():
                        self._host = max(self._host, (yield from self._end_of(transfer)))
                case clock.STEP, [lane]:
                    self.step_ends.append(self._now(lane))
                case clock.UNCOUNTED, [name]:
                    self.uncounted.append(name)
                case clock.FULL, _:
                    self.is_cut_short = True
        self._log = []
        for transfer in self._transfers:
            yield from self._end_of(transfer)
            channel, turn, step = transfer
            _, kind, size = channel.arrivals[self][turn]
            self.spans.append(
                Span(*channel.times[turn], _channel_track(kind, channel.ranks), kind, COMMUNICATION, step, size)
            )


_track = functools.cache(lane_name)


@functools.cache
def _channel_track(kind: str, ranks: tuple[int, ...]) -> str:
    if kind in ("send", "receive"):
        return f"HCCL from rank {ranks[0]} to {ranks[1]}"
    shown = ranks if len(ranks) <= 4 else (*ranks[:2], "...", ranks[-1])
    return f"HCCL among ranks {', '.join(map(str, shown))}"


def play(directory: str, rates: Rates | None) -> list[Process]:
    """The processes that used a card, by rank."""
    channels: dict[object, _Channel] = {}
    processes = [Process(path, rates, channels) for path in sorted(Path(directory).rglob(f"*{clock.SUFFIX}"))]
    playing = [process.play() for process in processes]
    waiting: dict[Iterator[_Transfer], _Transfer] = {}
    while playing:
        before, waiting = waiting, {player: transfer for player in playing if (transfer := next(player, None))}
        playing = list(waiting)
        if waiting and waiting == before:  # they wait for each other, as when a log ends early. One must go first
            first = min(waiting.values(), key=lambda each: max(each.channel.arrivals.values(), key=len)[each.turn])
            first.channel.settle(first.turn, rates, force=True)
    return sorted((process for process in processes if process.spans), key=lambda process: process.rank or 0)
