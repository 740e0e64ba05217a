"""The estimated step in Chrome's trace format, for Perfetto: a process for each rank, a track for each stream."""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import npusim
from npusim.tools.check.report import FORMAT_VERSION
from npusim.tools.size.clock import estimate
from npusim.tools.size.clock.schedule import Process


def _events(pid: int, name: str, process: Process, start: float, end: float) -> Iterator[dict[str, Any]]:
    yield {"ph": "M", "name": "process_name", "pid": pid, "args": {"name": name}}
    tracks: dict[str, int] = {}
    for span in process.spans:
        if span.end <= start or span.start >= end:
            continue
        if span.track not in tracks:
            tracks[span.track] = pid * 1000 + len(tracks)
            yield {
                "ph": "M",
                "name": "thread_name",
                "pid": pid,
                "tid": tracks[span.track],
                "args": {"name": span.track},
            }
        # Whole nanoseconds, and one short: a viewer drops a slice that seems to overlap the next.
        since, until = (round((max(time, start) - start) * 1e9) for time in span[:2])
        place = {"pid": pid, "tid": tracks[span.track], "ts": since / 1e3, "dur": max(until - since - 1, 0) / 1e3}
        facts = {"limit": span.limit, "operations": span.operations, "bytes": span.size}
        yield {"ph": "X", "name": span.name, "cat": span.limit, **place, "args": facts}


def render(played: Mapping[str, Sequence[Process]]) -> str:
    """`played` is by chip."""
    events: list[dict[str, Any]] = []
    pid = 0
    for chip, all_processes in played.items():
        processes = estimate.taking_part(all_processes)
        for process in processes:
            pid += 1
            name = f"{chip}{'' if process.rank is None else f', rank {process.rank}'} (estimate)"
            events += _events(pid, name, process, *estimate.whole_window(processes, estimate.timed_step(processes)))
    head = {"version": FORMAT_VERSION, "npusim": npusim.__version__}  # marks it as a report, which may be replaced
    return json.dumps({**head, "traceEvents": events}) + "\n"
