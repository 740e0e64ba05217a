"""One stretch of recording, and the trace that it gives."""

import gc
import os
import re
import threading
import time
from typing import Any

import torch
from torch.profiler import ProfilerActivity

from npusim.target import machine
from torch_npu.npu.mstx import _listeners
from torch_npu.profiler.experimental_config import _ExperimentalConfig

Event = dict[str, Any]

ProfilerActivity.NPU = ProfilerActivity.PrivateUse1  # type: ignore[attr-defined]  # newer releases of torch do this


def supported_activities() -> set[ProfilerActivity]:
    return {ProfilerActivity.CPU, ProfilerActivity.PrivateUse1}


def _span(event: Any, origin: int) -> Event:
    details = {"Input Dims": event.shapes(), "Input type": event.dtypes(), "flops": event.flops()}
    is_python = re.search(r"\(\d+\): |^<built-in |^nn\.Module: ", event.name())
    return {
        "ph": "X",
        "cat": "user_annotation" if event.is_user_annotation() else "python_function" if is_python else "cpu_op",
        "name": event.name(),
        "tid": event.device_resource_id(),
        "ts": (event.start_ns() - origin) / 1000,
        "dur": event.duration_ns() / 1000,
        "args": {name: value for name, value in details.items() if value},
    }


def _without_insides(events: list[Event]) -> list[Event]:
    """Drop what npusim runs to compute a custom operator, which on the chip is one kernel."""
    kept = []
    inside_until: dict[int, float] = {}
    for event in sorted(events, key=lambda event: (event["ts"], -event["dur"])):
        if event["ts"] >= inside_until.get(event["tid"], float("-inf")):
            kept.append(event)
            if event["name"].startswith(("npu::", "atb::", "npusim::")):
                inside_until[event["tid"]] = event["ts"] + event["dur"]
    return kept


class Recording:
    def __init__(self, config: _ExperimentalConfig, options: dict[str, bool]) -> None:
        self._config = config
        self._spans: list[tuple[str, str, int, int, int]] = []  # category, name, thread, start and end in nanoseconds
        self._collection_began = time.time_ns()
        self.host = torch.profiler.profiler.profile(
            activities=[ProfilerActivity.CPU],
            experimental_config=torch.profiler._ExperimentalConfig(verbose=options["with_stack"]),  # keeps the stacks
            **options,  # type: ignore[arg-type]
        )
        self.host.start()
        _listeners.append(self._on_range)
        gc.callbacks.append(self._on_collection)

    def stop(self) -> None:
        gc.callbacks.remove(self._on_collection)
        _listeners.remove(self._on_range)
        self.host.stop()
        self.trace = self._finished(self.host.profiler.kineto_results)  # type: ignore[union-attr]

    def _on_range(self, message: str, domain: str, start: int) -> None:
        if self._config._collects(domain):
            self._spans.append((f"mstx {domain}", message, threading.get_native_id(), start, time.time_ns()))

    def _on_collection(self, phase: str, info: dict[str, int]) -> None:
        now, threshold = time.time_ns(), self._config.gc_detect_threshold
        if phase == "start":
            self._collection_began = now
        elif threshold is not None and now - self._collection_began >= threshold * 1e6:
            self._spans.append(("GC", "GC", threading.get_native_id(), self._collection_began, now))

    def _finished(self, results: Any) -> list[Event]:
        """Built from torch's events, because its own trace file does not escape the names in it."""
        pid, origin = os.getpid(), results.trace_start_ns()
        events = _without_insides([_span(event, origin) | {"pid": pid} for event in results.events()])
        title = f"Host times, simulating {machine.chip().name} (npusim)"
        events.append({"ph": "M", "name": "process_name", "pid": pid, "args": {"name": title}})
        tracks: dict[str, int] = {}  # ranges need not nest with operators, so they get tracks of their own
        for category, name, thread, start, end in self._spans:
            track = tracks.setdefault(f"{category} (thread {thread})", len(tracks) + 1)
            times = {"ts": (start - origin) / 1000, "dur": (end - start) / 1000}
            events.append({"ph": "X", "cat": category, "name": name, "pid": pid, "tid": track, **times})
        for title, track in tracks.items():
            events.append({"ph": "M", "name": "thread_name", "pid": pid, "tid": track, "args": {"name": title}})
        return events
