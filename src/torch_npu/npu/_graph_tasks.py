"""Tasks other than operators that a stream or a graph can hold: groups, external events and host functions."""

import functools
import traceback
from collections.abc import Callable
from typing import Any

import torch

from npusim.device import runtime
from npusim.device.streams import Stream, current_stream
from npusim.graphs import capture
from npusim.graphs.tasks import Action, Group, Signal, Wait
from npusim.target.errors import Code, suffix


def _key(stream: torch.Stream | None) -> Stream:
    runtime.start()
    if stream is None:
        return current_stream()
    if not isinstance(stream, torch.Stream) or stream.device.type != "npu":
        raise TypeError(f"stream must be a torch.npu.Stream, but is {stream!r}." + suffix(Code.TYPE))
    return stream.device_index, stream.stream_id


def graph_task_group_begin(stream: torch.Stream) -> None:
    capture.begin_group(_key(stream))


def graph_task_group_end(stream: torch.Stream) -> Group:
    """The handle through which the tasks since `graph_task_group_begin` can be replaced."""
    return capture.end_group(_key(stream))


def graph_task_update_begin(stream: torch.Stream, handle: Group) -> None:
    """Until `graph_task_update_end`, operators on `stream` do not run: they become the group's new tasks."""
    capture.begin_update(_key(stream), handle)


def graph_task_update_end(stream: torch.Stream) -> None:
    capture.end_update(_key(stream))


class ExternalEvent:
    """An event between a graph and the streams outside it. It may be waited for first, and stays set until reset."""

    def __init__(self) -> None:
        self._signal = Signal()

    def record(self, stream: torch.Stream | None = None) -> None:
        capture.submit(Action("record external event", self._signal.set), _key(stream))

    def wait(self, stream: torch.Stream | None = None) -> None:
        capture.submit(Wait(self._signal), _key(stream))

    def reset(self, stream: torch.Stream | None = None) -> None:
        capture.submit(Action("reset external event", self._signal.reset), _key(stream))

    def __repr__(self) -> str:
        return f"<torch_npu.npu.ExternalEvent {id(self):#x}>"


def _call_reporting_errors(function: Callable[[Any], object], user_data: Any) -> None:
    """Upstream calls it on a thread of its own, where an exception is printed and stops nothing."""
    try:
        with torch.inference_mode(False):
            function(user_data)
    except Exception:
        traceback.print_exc()


def _launch_host_func(op_stream: torch.Stream, fn: Callable[[Any], object], user_data: Any) -> None:
    capture.submit(Action("host function", functools.partial(_call_reporting_errors, fn, user_data)), _key(op_stream))


def _subscribe_report(op_stream: torch.Stream) -> None:
    """Host functions run on the thread that issues or replays them, so there is no callback thread to start."""
    _key(op_stream)


_unsubscribe_report = _subscribe_report
