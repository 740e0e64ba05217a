"""Watches a sized job from outside: shows its progress, and decides when it ends."""

import contextlib
import math
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path

from npusim.tools.check.report import size_text
from npusim.tools.size import MOST_PROCESSES, report

# Both grow with the age of the run.
_LOOK_SECONDS, _LONGEST_LOOK_SECONDS = 0.25, 1.0
_PROGRESS_SECONDS = 10
# After one rank has stopped, the others have this long to end their last step, and then to log it.
_CATCH_UP_SECONDS, _LOG_SECONDS = 120, 3


def host_memory() -> int:
    """The machine's, or the container's if that is less."""
    sizes = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    with contextlib.suppress(OSError, ValueError):
        sizes.append(int(Path("/sys/fs/cgroup/memory.max").read_bytes()))
    return min(sizes)


def _private_memory(pid: int) -> int:
    """Without mapped files, which the host can drop."""
    with contextlib.suppress(OSError, ValueError):
        _, resident, shared, *_ = map(int, Path(f"/proc/{pid}/statm").read_bytes().split())
        return (resident - shared) * os.sysconf("SC_PAGE_SIZE")
    return 0


def _proportional_memory(pid: int) -> int:
    """Slower, but counts only once what forked workers share."""
    with contextlib.suppress(OSError, IndexError):
        return int(Path(f"/proc/{pid}/smaps_rollup").read_bytes().partition(b"Pss_Anon:")[2].split()[0]) << 10
    return _private_memory(pid)


class Watcher:
    def __init__(self, steps: int | None, most_memory: int) -> None:
        self._steps, self._most_memory = steps, most_memory
        self.stop: report.Stop | None = None

    def of(self, directory: str) -> "Watcher":
        self._directory, self._start = directory, time.monotonic()
        self._next_look, self._next_progress, self._deadline = 0.0, self._start + _PROGRESS_SECONDS, math.inf
        return self

    def _show_progress(self, records: list[report.Record], now: float) -> None:
        steps = max((record.steps for record in records), default=0)
        peak = max((each.allocated for record in records for each in record.contents), default=0)
        parts = [f"npusim: running for {now - self._start:.0f} s"]
        parts += [f"{steps}{f' of {self._steps}' if self._steps else ''} optimiser steps done"] * bool(steps)
        parts += [f"peak so far {size_text(peak)}"] * bool(peak)
        print(", ".join(parts), file=sys.stderr, flush=True)

    def _past_a_limit(self, records: list[report.Record], pids: list[int]) -> str | None:
        if len({record.rank for record in records} - {None}) > MOST_PROCESSES:
            return f"The program started more than {MOST_PROCESSES} ranks. Let --ranks start them instead."
        if all(sum(map(measure, pids)) > self._most_memory for measure in (_private_memory, _proportional_memory)):
            return (
                f"The program took more than {size_text(self._most_memory)} of the host's memory. "
                "Lower --keep, choose fewer ranks with --play, or raise --host-memory."
            )
        return None

    def __call__(self, processes: Callable[[], list[int]]) -> bool:
        if (now := time.monotonic()) < self._next_look:
            return False
        age, records = now - self._start, report.read_records(self._directory)
        self._next_look = now + min(_LOOK_SECONDS + age / 20, _LONGEST_LOOK_SECONDS)
        if now >= self._next_progress:
            self._next_progress = now + _PROGRESS_SECONDS + age / 10
            self._show_progress(records, now)
        stops = sorted((record.stop for record in records if record.stop), key=lambda stop: stop.reason == report.STEPS)
        if problem := self._past_a_limit(records, pids := processes()):
            stops.insert(0, report.Stop(report.LIMIT, problem))
        if stops and stops[0].reason == report.STEPS:
            working = [record for record in records if record.contents and not record.stop and record.pid in pids]
            is_behind = any(record.steps + 1 == self._steps for record in working)
            self._deadline = min(
                self._deadline, now + (_CATCH_UP_SECONDS if is_behind else _LOG_SECONDS * bool(working))
            )
            if now < self._deadline:
                return False
        self.stop = stops[0] if stops else None
        return bool(stops)
