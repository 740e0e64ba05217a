"""What `npusim check` looks for inside a launch: results that the chip leaves to chance."""

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from npusim.device.core import native
from npusim.triton import rules
from npusim.triton.regions import Region, report
from npusim.triton.state import Execution, Line, kernel_line
from npusim.triton.types import dtype

_FLOAT_PADDING = 240.0  # far from ordinary values, and finite in every float type


class _Use:
    """Who has touched each element of one storage. Pages that nobody touches cost nothing."""

    def __init__(self, region: Region, memory: Any) -> None:
        self.region, self.itemsize = region, memory.itemsize
        self.read, self.writer = np.zeros(len(memory), bool), np.zeros(len(memory), np.int32)
        self.start, self.end = len(memory), 0

    def widen(self, places: Any) -> None:
        if np.size(places):
            self.start, self.end = min(self.start, int(np.min(places))), max(self.end, int(np.max(places)) + 1)

    def views(self, touched: Any) -> list[torch.Tensor]:
        """Views of the device's bytes that cover exactly the touched elements."""
        edges = np.flatnonzero(np.diff(touched[self.start : self.end] != 0, prepend=False, append=False))
        starts, ends = ((edges[side::2] + self.start) * self.itemsize for side in (0, 1))
        owner, found = self.region.owner, []
        whole = torch.empty(0, dtype=torch.uint8, device=owner.device).set_(owner.untyped_storage())
        runs = zip(starts.tolist(), (ends - starts).tolist(), np.diff(starts, append=starts[-1:]).tolist())
        for (length, step), group in itertools.groupby(runs, lambda run: run[1:]):
            first, *rest = group
            found.append(whole.as_strided((1 + len(rest), length), (step, 1), first[0]))
        return found


def _same(first: Any, second: Any) -> Any:
    return (first == second) | ((first != first) & (second != second))


class Hazards:
    def __init__(self, execution: Execution, *, orders_itself: bool) -> None:
        """A kernel that uses atomics may order its own writes, with a lock."""
        self._execution, self._orders_itself = execution, orders_itself
        self._uses: dict[tuple[int, int], _Use] = {}
        self._programs: list[tuple[int, ...]] = [()]
        self._writes: list[tuple[Any, Any, Any, Any]] = []  # of this program: memory, places, old and new values
        self._padded: dict[Line, None] = {}
        self._poisoned: tuple[Line, int] | None = None

    def _use(self, region: Region, memory: Any, places: Any) -> _Use:
        key = region.address, memory.itemsize
        use = self._uses.get(key) or self._uses.setdefault(key, _Use(region, memory))
        use.widen(places)
        return use

    def read(self, region: Region, memory: Any, places: Any) -> None:
        if not self._execution.is_trial:
            self._use(region, memory, places).read[places] = True

    def write(self, region: Region, memory: Any, places: Any, values: Any) -> None:
        old = memory[places]
        self._writes.append((memory, places, old, values))
        if self._execution.is_trial:
            return
        writer, own = self._use(region, memory, places).writer, len(self._programs) - 1
        earlier = writer[places]
        clash = (earlier != 0) & (earlier != own) & ~_same(old, values)
        if clash.any() and not self._orders_itself:
            place, other, was, now = (np.asarray(each)[clash][0] for each in (places, earlier, old, values))
            where = f"element {place - region.origin // memory.itemsize} of {region.name}"
            report(
                rules.WRITE_CONFLICT, f"it writes {now} to {where}, where program {self._programs[other]} wrote {was}."
            )
        writer[places] = own

    def padding(self, kind: dtype) -> Any:
        line = kernel_line()
        if self._poisoned is None:
            self._padded[line] = None
        if self._poisoned is None or self._poisoned[0] != line:
            return 0
        return (
            self._poisoned[1] * _FLOAT_PADDING
            if kind.is_floating()
            else self._poisoned[1]
            if kind.is_int_signed()
            else 1
        )

    def _undo(self) -> list[tuple[Any, Any, Any, Any]]:
        writes, self._writes = self._writes, []
        for memory, places, old, _ in reversed(writes):
            memory[places] = old
        return writes

    def _final(self, writes: list[tuple[Any, Any, Any, Any]]) -> list[Any]:
        return [memory[places] for memory, places, _, _ in writes]

    def run(self, program: Callable[[], None]) -> None:
        """Run one program. Then run it again with other padding at each load that had some, and compare its writes."""
        execution = self._execution
        self._programs.append(execution.program)
        self._writes, self._padded = [], {}
        program()
        suspects = [line for line in self._padded if (rules.UNDEFINED_PADDING, *line, "") not in execution.reported]
        if not suspects or not rules.UNDEFINED_PADDING.active:
            return
        expected = self._final(self._writes)
        writes, guilty = self._undo(), dict[Line, None]()
        execution.is_trial = True
        try:
            for self._poisoned in itertools.product(suspects, (1, -1)):
                program()
                strays = (~_same(memory[places], old) for memory, places, old, _ in self._writes[len(writes) :])
                if any(each.any() for each in strays) or not all(
                    map(np.all, map(_same, self._final(writes), expected))
                ):
                    guilty[self._poisoned[0]] = None
                self._undo()
        finally:
            self._undo()
            self._poisoned, execution.is_trial = None, False
            for memory, places, _, values in writes:
                memory[places] = values
        for line in guilty:
            report(rules.UNDEFINED_PADDING, "what it writes depends on lanes that this load masks off.", line)

    def show_race_detector(self) -> None:
        uses = [use for use in self._uses.values() if not use.region.owner.is_cpu]
        reads = [view for use in uses for view in use.views(use.read)]
        native.observe(
            f"triton::{self._execution.name}", reads, [view for use in uses for view in use.views(use.writer)]
        )
