"""One process's use of one card over time, in a file of constant size that outlives a crash.

The file holds the numbers, then a line of JSON. When the slots run out, each pair of them becomes one.
"""

import dataclasses
import json
import os
import time
from array import array
from pathlib import Path

from npusim.rules.places import NOWHERE, Place
from npusim.tools.check.report import MemoryUse, Site, current_rank

SUFFIX = ".memory"
SLOTS = 256
_FIRST_WIDTH_NS = 1_000_000
_EMPTY = -1

# Each slot has the most allocated, the most reserved, and what its last sample found of both.
_FIELDS = 4
_WIDTH, _PEAK, _REFUSED = range(SLOTS * _FIELDS, SLOTS * _FIELDS + 3)


class Timeline:
    def __init__(self, file: int, device: int, capacity: int) -> None:
        self._file = file
        self._facts = {"device": device, "capacity": capacity}
        self._numbers = array("q", [_EMPTY] * (SLOTS * _FIELDS) + [_FIRST_WIDTH_NS, 0, False])
        self._start: int | None = None
        self._peak_place, self._text = NOWHERE, self._describe(NOWHERE)

    @property
    def peak(self) -> int:
        return self._numbers[_PEAK]

    def _describe(self, place: Place) -> bytes:
        facts = self._facts | {"rank": current_rank(), "peak_site": dataclasses.asdict(Site.of(place))}
        return json.dumps(facts).encode() + b"\n"

    def set_peak(self, allocated: int, place: Place) -> None:
        self._numbers[_PEAK] = allocated
        if place != self._peak_place:
            self._peak_place, self._text = place, self._describe(place)

    def set_refused(self) -> None:
        if self._start is None:
            self.add(time.monotonic_ns(), 0, 0, 0)
        self._numbers[_REFUSED] = True
        self._save()

    def _save(self) -> None:
        os.pwrite(self._file, self._numbers.tobytes() + self._text, 0)

    def add(self, now_ns: int, highest: int, allocated: int, reserved: int) -> None:
        numbers = self._numbers
        if self._start is None:
            self._start = now_ns
        while (slot := (now_ns - self._start) // numbers[_WIDTH]) >= SLOTS:
            earlier, numbers[:_WIDTH] = numbers[:_WIDTH], array("q", [_EMPTY]) * _WIDTH
            for old, fields in enumerate(zip(*[iter(earlier)] * _FIELDS)):
                if fields[0] != _EMPTY:
                    self._merge(old // 2, *fields)
            numbers[_WIDTH] *= 2
        self._merge(slot, highest, reserved, allocated, reserved)
        self._save()

    def _merge(self, slot: int, most_allocated: int, most_reserved: int, allocated: int, reserved: int) -> None:
        numbers, at = self._numbers, slot * _FIELDS
        most = max(numbers[at], most_allocated), max(numbers[at + 1], most_reserved)
        numbers[at : at + _FIELDS] = array("q", (*most, allocated, reserved))


def _read(content: bytes) -> MemoryUse:
    numbers = array("q")
    split = (_REFUSED + 1) * numbers.itemsize
    numbers.frombytes(content[:split])
    facts = json.loads(content[split:].partition(b"\n")[0])
    slots = list(zip(*[iter(numbers[:_WIDTH])] * _FIELDS))
    while slots[-1][0] == _EMPTY:
        slots.pop()
    points, standing = [], (0, 0)
    for index, slot in enumerate(slots):
        allocated, reserved = standing if slot[0] == _EMPTY else slot[:2]
        points.append((index * numbers[_WIDTH] / 1e9, allocated, reserved))
        standing = standing if slot[0] == _EMPTY else slot[2:]
    facts |= {"peak_site": Site(**facts["peak_site"]), "peak_is_lower_bound": bool(numbers[_REFUSED])}
    most_reserved = max(reserved for _, _, reserved in points)
    return MemoryUse(**facts, peak_allocated=numbers[_PEAK], peak_reserved=most_reserved, timeline=points)


def read_memory(directory: str) -> list[MemoryUse]:
    contents = (path.read_bytes() for path in Path(directory).rglob(f"*{SUFFIX}"))
    return sorted((_read(content) for content in contents if content), key=lambda use: (use.device, use.rank or 0))
