"""Captures in progress: which streams they cover, and what they forbid."""

import collections
import functools
import os
import threading
import traceback
import weakref
from collections.abc import Callable, Iterator

import torch

from npusim.device import memory, streams
from npusim.device.calls import Arguments, tensors
from npusim.device.core import native
from npusim.device.plans import Check
from npusim.device.streams import Stream, current_stream
from npusim.graphs import rules
from npusim.graphs.recorder import Recorder
from npusim.graphs.replay import Home, Program
from npusim.graphs.tasks import Call, Group, Task
from npusim.ops.aten import older_kernels, support
from npusim.ops.aten.rules import detours
from npusim.ops.registry import OPERATORS
from npusim.target import machine
from npusim.target.chips import Family
from npusim.target.errors import require

ERROR_MODES = ("global", "thread_local", "relaxed")
_CANNOT_WAIT = "error code is 107027\nEE9999: Not allow to synchronize captured-stream"
_MOST_STREAMS = 1984  # of 2,048: vllm-project/vllm-ascend#8393
_HOST_SEEDED = ("aten::bernoulli", "aten::randperm", "aten::rrelu_with_noise")

Clock = collections.Counter[Stream]  # how many tasks of each stream come before

_require = functools.partial(require, module="PTA")
_captures: list["Capture"] = []
_updates: dict[Stream, tuple[Recorder, Group]] = {}
_streams_held: "weakref.WeakKeyDictionary[Program, tuple[int, int]]" = weakref.WeakKeyDictionary()  # card, count


class Capture:
    def __init__(self, pool: int | None, error_mode: str) -> None:
        stream = current_stream()
        _require(stream not in streams.capturing, "The stream is already being captured. End that capture first.")
        rules.SETTINGS.require(
            os.environ.get("TASK_QUEUE_ENABLE") != "2", "Do not support TASK_QUEUE_ENABLE = 2 during NPU graph capture."
        )
        rules.SETTINGS.require(
            not memory.settings.get("pin_memory_expandable_segments"),
            "ACLGraph capture is not supported when pin_memory_expandable_segments=True.",
        )
        rules.DEFAULT_STREAM.require(stream[1], "NPU graphs must be captured on a non-default stream.")
        self.pool, self.error_mode, self.thread = pool, error_mode, threading.current_thread()
        self.awaited: dict[Stream, Clock] = collections.defaultdict(collections.Counter)
        self.events: dict[int, Clock] = {}
        self.group_starts: dict[Stream, int] = {}
        self.has_folded_constants = False  # a compiler moves `torch.tensor([...], device=...)` out of the graph
        self._outer_pool = None if pool is None else native.exchange_pool(stream[0], pool)
        self.recorder = Recorder(stream)
        _captures.append(self)
        _watch()

    def clock(self, stream: Stream) -> Clock:
        return self.awaited[stream] | collections.Counter({stream: self.recorder.counts[stream]})

    def end(self, *, check_joins: bool = True) -> Program:
        recorder = self.recorder
        recorder.end()
        _captures.remove(self)
        _watch()
        if self._outer_pool is not None:
            native.exchange_pool(recorder.origin[0], self._outer_pool)
        _require(not self.group_starts, "The capture ended inside a task group. Call graph_task_group_end first.")
        rules.UNJOINED_STREAM.require(
            not (check_joins and recorder.counts - self.clock(recorder.origin)),
            "capture_end: error code is 107025\n"
            "EE9999: capture model contains a stream that was not joined to the original stream",
        )
        program = Program(recorder.tasks, None if self.pool is None else Home(recorder.origin, self.pool))
        communicates = any(isinstance(task, Call) and task.communicates for task in recorder.tasks)
        _streams_held[program] = recorder.origin[0], len(recorder.counts) + communicates
        held = sum(count for device, count in _streams_held.values() if device == recorder.origin[0])
        rules.STREAMS.require(held <= _MOST_STREAMS, "error code is 207008: Stream resources are insufficient.")
        return program


def _capture_of(stream: Stream) -> Capture | None:
    return next((capture for capture in _captures if stream in capture.recorder.counts), None)


def is_capturing() -> bool:
    return bool(_captures) and current_stream() in streams.capturing


def submit(task: Task, stream: Stream) -> None:
    """Add the task to the stream's capture or, if there is none, run it."""
    if capture := _capture_of(stream):
        capture.recorder.add(task, stream)
    else:
        Program([task]).launch(stream)


def replay(program: Program, device: int) -> None:
    stream = current_stream(device)
    if stream not in streams.capturing:
        program.launch(stream)
        return
    rules.NESTED_REPLAY.broken("Cannot prepare for replay during capturing stage.")
    for task in program.tasks:
        submit(task, stream)


def try_out(work: Callable[[], object], device: torch.device, error_mode: str) -> None:
    """Capture a compiled graph on a side stream and drop it: whatever is illegal raises, and nothing else happens."""
    with torch.Stream(device):
        trial = Capture(None, error_mode)
        trial.has_folded_constants = True
        try:
            work()
        finally:
            trial.end(check_joins=False)


def begin_group(stream: Stream) -> None:
    capture = _capture_of(stream)
    is_ready = capture and stream not in capture.group_starts
    _require(is_ready, "graph_task_group_begin needs a capturing stream with no group open.")
    assert capture
    capture.group_starts[stream] = len(capture.recorder.tasks)


def end_group(stream: Stream) -> Group:
    capture = _capture_of(stream)
    is_open = capture and stream in capture.group_starts
    _require(is_open, "graph_task_group_end needs a graph_task_group_begin on the same stream.")
    assert capture
    start, tasks = capture.group_starts.pop(stream), capture.recorder.tasks
    group = Group(tasks[start:])
    tasks[start:] = [group]
    return group


def begin_update(stream: Stream, group: Group) -> None:
    _require(isinstance(group, Group), f"handle must come from graph_task_group_end, but is {group!r}.")
    _require(
        stream not in _updates and stream not in streams.capturing,
        "graph_task_update_begin needs a stream that is neither capturing nor updating.",
    )
    _updates[stream] = Recorder(stream), group


def end_update(stream: Stream) -> None:
    _require(stream in _updates, "graph_task_update_end needs a graph_task_update_begin on the same stream.")
    recorder, group = _updates.pop(stream)
    recorder.end()
    group.tasks = recorder.tasks


def check_generator_use(call: str) -> None:
    if is_capturing():
        rules.GENERATOR_STATE.broken(f"Cannot call {call} during NPU graph capture.")


def check_seed(generator: torch.Generator, seed: int) -> None:
    if is_capturing() and generator.initial_seed() != seed % 2**64:
        rules.GENERATOR_STATE.broken("During a capture, a new seed must be the same as the original seed.")


def _watch() -> None:
    streams.watch_streams(_on_stream_action, bool(_captures))
    streams.watch_host_syncs(_on_host_wait, bool(_captures))  # this also has every operator planned again


def _on_stream_action(action: str, device: int, stream_id: int, event: int) -> None:
    stream = (device, stream_id)
    capture = _capture_of(stream)
    owner = next((other for other in _captures if event in other.events), None)
    if action == "record_event":
        if owner:
            del owner.events[event]
        if capture:
            capture.events[event] = capture.clock(stream)
    elif action == "wait_event" and owner:  # the waiting stream joins the capture
        owner.recorder.cover(stream)
        owner.awaited[stream] |= owner.events[event]
    elif action == "synchronize_stream" and capture:
        rules.HOST_WAIT.broken(f"Stream.synchronize(): {_CANNOT_WAIT}")
    elif (
        (action == "query_stream" and capture)
        or (action in ("query_event", "synchronize_event") and owner)
        or (action == "synchronize_device" and any(other.recorder.origin[0] == device for other in _captures))
    ):
        rules.SYNCHRONIZE.broken(f"{action}: operation not permitted when a stream is capturing")


def _on_host_wait(cause: str, device: int) -> None:
    capture = _capture_of(current_stream(device))
    if cause.startswith("synchronize"):
        return
    if capture and capture.has_folded_constants and cause == "a copy to the device":
        return
    if not cause.startswith("a copy"):
        if capture:
            rules.HOST_WAIT.broken(f"{cause} makes the host wait: {_CANNOT_WAIT}")
    elif (capture or any(map(_forbids_copies, _captures))) and not _is_choosing_an_overload():
        rules.BLOCKING_COPY.broken(
            f"{cause}: aclrtMemcpy, error code is 107030\n"
            "EE9999: the current capture mode does not support this operation"
        )


def _is_choosing_an_overload() -> bool:
    """`torch.ops` prints the arguments for each overload that does not fit, and then throws the text away."""
    frames = (frame for frame, _ in traceback.walk_stack(None) if frame.f_code.co_name == "__repr__")
    return any(frame.f_back and frame.f_back.f_code.co_filename == torch._ops.__file__ for frame in frames)


def _forbids_copies(capture: Capture) -> bool:
    is_own_thread = capture.thread is threading.current_thread()
    return capture.error_mode == "global" or (capture.error_mode == "thread_local" and is_own_thread)


def _seeds_on_host(name: str, arguments: Arguments) -> bool:
    if name == "npu::npu_fusion_attention":
        return 0 < arguments["keep_prob"] < 1 and arguments["dropout_mask"] is None
    return name.startswith(_HOST_SEEDED) or (name == "aten::exponential_" and machine.chip().family == Family.A5)


def _check_call(name: str, arguments: Arguments) -> None:
    given = tensors(arguments)
    on_device = [tensor for tensor in given if not tensor.is_cpu]
    capture = _capture_of(current_stream(on_device[0].get_device() if on_device else -1))
    if capture is None:
        return
    if _seeds_on_host(name, arguments):
        rules.RANDOM.broken(f"{name}: Cannot call philox_engine_inputs during NPU graph capture.", name)
    if capture.group_starts and name.startswith("npu::npu_fused_infer_attention_score"):
        rules.COPY_IN_GROUP.require(arguments["query"].is_contiguous(), "graph_task_update_end: error code is 207000")
    traits = support.traits(name)
    if name == "aten::copy_":
        if arguments["non_blocking"] and any(tensor.is_cpu and not tensor.is_pinned() for tensor in given):
            rules.PAGEABLE_COPY.broken(f"a copy with host memory that is not pinned: {_CANNOT_WAIT}")
    elif name in detours.OPERATORS:
        return
    elif "fallback" in traits or not (name.startswith("aten::") or name in OPERATORS):
        rules.CPU_FALLBACK.broken(f"{name} falls back to the CPU: aclrtMemcpy, error code is 107030", name)
    if older_kernels.serve(name, arguments):
        working = "a cast between formats" if name in ("aten::copy_", "npusim::copy_bytes") else name
        rules.ACLOP.broken(f"Cannot run aclop operators during NPU graph capture. This one is {working}.", name)


def checks(name: str) -> Iterator[Check]:
    if _captures:
        yield Check(functools.partial(_check_call, name), always=True)
