"""Turns the calls issued to some streams into tasks."""

import collections
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from npusim.device import dry_runs, streams
from npusim.device.calls import Arguments, mapped, tensors
from npusim.device.core import native
from npusim.device.streams import Stream
from npusim.graphs.tasks import Action, Call, Group, Preview, Slot, Task, View
from npusim.ops.registry import OPERATORS
from npusim.rules.rule import muted

_STATISTICS = ("running_mean", "running_var")  # the batch norms write these, although their schemas do not say so


@functools.cache
def _written(operator: torch._ops.OpOverload) -> tuple[str, ...]:
    if declared := OPERATORS.get(operator.name()):
        return tuple(map(declared.published, declared.written))
    arguments = operator._schema.arguments
    return tuple(a.name for a in arguments if (a.alias_info and a.alias_info.is_write) or a.name in _STATISTICS)


def _has_side_effect(operator: torch._ops.OpOverload) -> bool:
    declared = OPERATORS.get(operator.name())
    return declared.has_side_effect if declared else operator.namespace == "c10d"


class CaptureMode(TorchDispatchMode):
    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # a compiled function compiles as usual, and what it then runs is recorded

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Dynamo skips all of npusim anyway, and torch would take seconds to load it and say so


class Recorder(dry_runs.DryRun):
    def __init__(self, stream: Stream) -> None:
        self.origin = stream
        self.tasks: list[Task] = []
        self.counts: collections.Counter[Stream] = collections.Counter()  # the tasks of each stream that it covers
        self._slots: dict[tuple[int, int], Slot] = {}
        self._last_older = native.allocation_of(torch.empty(0, device=torch.device("npu", stream[0])))[0]
        self.cover(stream)

    def cover(self, stream: Stream) -> None:
        super().cover(stream)
        streams.capturing.add(stream)
        self.counts[stream] += 0

    def end(self) -> None:
        super().end()
        streams.capturing.difference_update(self.counts)

    def add(self, task: Task, stream: Stream) -> None:
        self.tasks.append(task)
        self.counts[stream] += 1

    def postponed(self, name: str, work: Callable[[], object], outputs: Sequence[Tensor]) -> None:
        self.add(Action(name, work), dry_runs.stream_of(outputs))

    def issued(self, operator: torch._ops.OpOverload, args: Sequence[Any], kwargs: Arguments, returned: Any) -> None:
        arguments = dict(zip((argument.name for argument in operator._schema.arguments), args)) | kwargs
        given = {tensor.untyped_storage() for tensor in tensors(arguments)}
        results = [None if made.untyped_storage() in given else self._view(made, True) for made in tensors(returned)]
        written = [self._view(tensor).slot for tensor in tensors([arguments.get(name) for name in _written(operator)])]

        def reference(tensor: Tensor) -> View | Tensor:
            # A kernel takes its host arguments by value, unless the graph makes them, as it does dropout's seed.
            view = self._view(tensor)
            return tensor.clone() if tensor.is_cpu and not view.slot.captured and operator._opname != "copy_" else view

        if written or any(results) or _has_side_effect(operator):
            call = Call(operator, mapped(reference, Tensor, args), mapped(reference, Tensor, kwargs), results)
            call.written = frozenset((*written, *(view.slot for view in results if view)))
            self.add(call, dry_runs.stream_of(arguments))

    def copies_with_values(self, given: Sequence[Tensor]) -> list[Tensor]:
        """What a replay would give them now. That takes only the calls which they depend on."""
        views = [self._view(tensor) for tensor in given]
        wanted, needed = {view.slot for view in views}, list[Call]()
        flat = [part for task in self.tasks for part in (task.tasks if isinstance(task, Group) else [task])]
        for call in reversed(flat):
            if isinstance(call, Call) and call.written & wanted:
                needed.append(call)
                wanted |= call.slots
        preview = Preview({view.slot for view in views}.union(*(call.written for call in needed)))
        with muted():
            for call in reversed(needed):
                call.run(preview)
        return [preview.tensor(view) for view in views]

    def _view(self, tensor: Tensor, is_result: bool = False) -> View:
        storage = tensor.untyped_storage()
        serial, is_blank = native.allocation_of(tensor)
        key = storage._cdata, serial
        slot = self._slots.get(key)
        if slot is None or slot.held() is None:
            slot = self._slots[key] = Slot(tensor, captured=is_result or (is_blank and serial > self._last_older))
        return View(tensor, slot)
