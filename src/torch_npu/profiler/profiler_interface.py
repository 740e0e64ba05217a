"""One stretch of recording, and the trace that it gives."""

import gc
import json
import os
import tempfile
import threading
import time
from pathlib import Path
from typing import Any

import torch
from torch.profiler import ProfilerActivity

from npusim import machine
from torch_npu.npu.mstx import _listeners
from torch_npu.profiler.experimental_config import _ExperimentalConfig

Event = dict[str, Any]

ProfilerActivity.NPU = ProfilerActivity.PrivateUse1  # type: ignore[attr-defined]  # newer releases of torch do this


def supported_activities() -> set[ProfilerActivity]:
    return {ProfilerActivity.CPU, ProfilerActivity.PrivateUse1}


def _without_insides(events: list[Event]) -> list[Event]:
    """Drop what npusim runs to compute a custom operator, which on the chip is one kernel."""
    kept = []
    inside_until: dict[Any, float] = {}
    for event in sorted(events, key=lambda event: (event.get("ts", 0), -event.get("dur", 0))):
        if event["ph"] == "X":
            if event["ts"] < inside_until.get(event["tid"], float("-inf")):
                continue
            if event["name"].startswith(("npu::", "atb::", "npusim::")):
                inside_until[event["tid"]] = event["ts"] + event["dur"]
        kept.append(event)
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
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "trace.json")
            self.host.export_chrome_trace(str(path))
            self.trace = self._finished(json.loads(path.read_text(), strict=False))

    def _on_range(self, message: str, domain: str, start: int) -> None:
        if self._config._collects(domain):
            self._spans.append((f"mstx {domain}", message, threading.get_native_id(), start, time.time_ns()))

    def _on_collection(self, phase: str, info: dict[str, int]) -> None:
        now, threshold = time.time_ns(), self._config.gc_detect_threshold
        if phase == "start":
            self._collection_began = now
        elif threshold is not None and now - self._collection_began >= threshold * 1e6:
            self._spans.append(("GC", "GC", threading.get_native_id(), self._collection_began, now))

    def _finished(self, raw: dict[str, Any]) -> list[Event]:
        pid, origin = os.getpid(), raw.get("baseTimeNanoseconds", 0)
        events = _without_insides([event for event in raw["traceEvents"] if event["ph"] == "X" and event["pid"] == pid])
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
