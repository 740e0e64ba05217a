"""Logs the kernels, collectives and waits of one process, as they are issued."""

import json
import os
import threading
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from npusim.device import streams
from npusim.device.calls import Arguments, tensors_in
from npusim.hccl import dispatch, traffic
from npusim.hccl.work import Work
from npusim.numerics.dtypes import short_name
from npusim.ops import flops
from npusim.ops.costs.calls import Cost, costing
from npusim.tools.check.races import Lane, lane_of
from npusim.tools.check.report import current_rank
from npusim.tools.size import clock

MOST_STEPS = 4
MOST_ENTRIES = 1_000_000

_ACTIONS = ("record_event", "wait_event", "synchronize_event", "synchronize_stream", "synchronize_device")


def _on_card(values: Any) -> list[Tensor]:
    return [tensor for value in values for tensor in tensors_in(value) if not tensor.is_cpu]


def _current_lane(given: Sequence[Tensor] = ()) -> Lane:
    return lane_of(*streams.current_stream(given[0].get_device() if given else -1))


class Recorder:
    def __init__(self, create: Callable[[str], int]) -> None:
        """`create` opens a new file with the suffix that it is given."""
        self._create = create
        self._begin()
        os.register_at_fork(after_in_child=self._begin)

    def _begin(self) -> None:
        self._file: int | None = None
        self._lock = threading.RLock()
        self._entries = self._steps = self._transfers = 0
        self._groups: dict[Sequence[int], int] = {}
        self._uncounted: set[str] = set()
        self._in_flight: dict[int, int] = {}  # by storage, the transfer that writes it, until someone waits
        self._host_will_wait = False
        self._is_open = True

    def _log(self, *entry: object) -> None:
        if not self._is_open:
            return
        if self._file is None:
            self._file = self._create(clock.SUFFIX)
            self._log(clock.RANK, current_rank())
        os.write(self._file, json.dumps(entry).encode() + b"\n")
        self._entries += 1
        if self._entries == MOST_ENTRIES:
            self._log(clock.FULL)
            self._close()

    def _close(self) -> None:
        self._is_open = False
        self.listen(False)

    def _await_writers(self, lane: Lane, given: Sequence[Tensor]) -> None:
        """C++ callers, such as DDP and DTensor, wait out of our sight. They must have, by the time of the first use."""
        for tensor in given:
            if (number := self._in_flight.pop(tensor.untyped_storage()._cdata, None)) is not None:
                self._log(clock.AWAIT, lane, number)

    def _transfer(self, lane: Lane, moved: traffic.Traffic) -> int:
        if (ranks := tuple(moved.ranks)) not in self._groups:
            self._groups[ranks] = len(self._groups)
            self._log(clock.GROUP, ranks)
        self._log(clock.TRANSFER, lane, moved.kind, moved.rank, self._groups[ranks], moved.size)
        self._transfers += 1
        return self._transfers - 1

    def on_call(self, name: str, arguments: Arguments, results: Sequence[Any], cost: Cost) -> None:
        given = _on_card(arguments.values())
        lane = _current_lane(given or _on_card(results))
        if divmod(lane, 256) in streams.capturing:  # only a replay really runs it
            return
        with self._lock:
            if self._in_flight:
                self._await_writers(lane, [tensor for tensor in given if not tensor.is_sparse])
            if costing(name).may_lack_products and name not in self._uncounted:
                self._uncounted.add(name)
                self._log(clock.UNCOUNTED, name)
            fused = self._transfer(lane, cost.traffic) if cost.traffic else None
            dtype = short_name(cost.dtype) if cost.dtype else ""
            self._log(clock.KERNEL, lane, name, cost.operations, dtype, cost.memory_bytes, cost.host_bytes)
            if fused is not None:
                self._log(clock.AWAIT, lane, fused)
            if self._host_will_wait:
                self._host_will_wait = False
                self._log("synchronize_stream", lane, 0)

    def on_collective(self, name: str, arguments: Arguments, work: Work, *, sees_wait: bool) -> None:
        given = _on_card(arguments.values())
        lane = _current_lane(given)
        with self._lock:
            self._await_writers(lane, given)
            number = self._transfer(lane, traffic.of_call(name, arguments))
            written = {tensor.untyped_storage()._cdata for tensor in _on_card([work.result()])}
            if not sees_wait:
                self._in_flight |= dict.fromkeys(written, number)
            if name == "barrier":
                self._log("synchronize_device", lane, 0)

        def wait(host: bool = False) -> None:
            with self._lock:
                if host:  # through a future, or by polling
                    self._in_flight |= dict.fromkeys(written, number)
                else:
                    self._log(clock.AWAIT, _current_lane(), number)

        work.wait_watchers.append(wait)

    def on_stream_action(self, action: str, device: int, stream: int, subject: int) -> None:
        if action in _ACTIONS and (device, stream) not in streams.capturing:
            with self._lock:
                self._log(action, lane_of(device, stream), subject)

    def on_host_wait(self, cause: str, device: int) -> None:
        self._host_will_wait |= cause not in _ACTIONS

    def end_step(self) -> None:
        with self._lock:
            if self._file is not None and self._is_open:
                self._log(clock.STEP, _current_lane())
                self._steps += 1
                if self._steps == MOST_STEPS:
                    self._close()

    def listen(self, enabled: bool = True) -> None:
        flops.listen(self.on_call, enabled)
        streams.watch_streams(self.on_stream_action, enabled)
        streams.watch_host_syncs(self.on_host_wait, enabled)
        (dispatch.observers.append if enabled else dispatch.observers.remove)(self.on_collective)
