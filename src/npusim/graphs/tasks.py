"""What a graph is made of. Tasks refer to memory, not to tensors, as the chip's do."""

import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch.utils._pytree import tree_leaves

from npusim.core import native


def mapped(function: Callable[[Any], Any], kind: type, value: Any) -> Any:
    """Apply `function` to each `kind` in an operator's arguments. Several times quicker than a pytree."""
    if isinstance(value, kind):
        return function(value)
    if isinstance(value, (list, tuple)):
        return [mapped(function, kind, item) for item in value]
    if isinstance(value, dict):
        return {key: mapped(function, kind, item) for key, item in value.items()}
    return value


def tensors(value: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor)]


class Slot:
    """One storage. The graph keeps it alive only if it is older than the capture."""

    def __init__(self, tensor: torch.Tensor, *, captured: bool) -> None:
        storage = tensor.untyped_storage()
        self.captured = captured
        self.dtype, self.device, self.nbytes = tensor.dtype, tensor.device, storage.nbytes()
        self.held = weakref.ref(storage) if captured else lambda: storage

    def wipe(self) -> None:
        """Make reading it before a replay plainly wrong. Integers may be indices, so they stay in range."""
        if (storage := self.held()) is not None:
            memory = native.to_host(torch.empty(0, dtype=torch.uint8, device=self.device).set_(storage))
            memory.fill_(0xFF if self.dtype.is_floating_point or self.dtype.is_complex else 0)


class View:
    def __init__(self, tensor: torch.Tensor, slot: Slot) -> None:
        self.slot, self.dtype = slot, tensor.dtype
        self.geometry = (tensor.storage_offset(), tensor.size(), tensor.stride())
        self.is_conj, self.is_neg = tensor.is_conj(), tensor.is_neg()


class Run:
    """The state of one replay. A slot that the program no longer holds lives only from its first use to its last."""

    def __init__(self) -> None:
        self.temporaries: dict[Slot, torch.UntypedStorage] = {}
        self.transfers: list[dist.Work] = []

    def tensor(self, view: View) -> torch.Tensor:
        slot = view.slot
        storage = slot.held()
        if storage is None and (storage := self.temporaries.get(slot)) is None:
            storage = torch.empty(slot.nbytes, dtype=torch.uint8, device=slot.device).untyped_storage()
            self.temporaries[slot] = storage
        tensor = torch.empty(0, dtype=view.dtype, device=slot.device).set_(storage, *view.geometry)
        tensor = tensor.conj() if view.is_conj else tensor
        return tensor._neg_view() if view.is_neg else tensor

    def store(self, view: View, result: torch.Tensor) -> None:
        if view.slot.held() is None and (result.storage_offset(), result.size(), result.stride()) == view.geometry:
            self.temporaries[view.slot] = result.untyped_storage()
        else:
            self.tensor(view).copy_(result, non_blocking=True)

    def finish_transfers(self) -> None:
        while self.transfers:
            self.transfers.pop(0).wait()


class Task:
    name: str
    slots: frozenset[Slot] = frozenset()

    def run(self, run: Run) -> Iterator["Signal"] | None:
        """Do the work. A task that may have to wait is a generator, and yields the signal that it waits for."""
        raise NotImplementedError


class Call(Task):
    """An operator. `results` has a view for each tensor that it returns in new memory, and None for the others."""

    def __init__(self, operator: torch._ops.OpOverload, args: Any, kwargs: Any, results: list[View | None]) -> None:
        self.name, self.operator, self.args, self.kwargs, self.results = (
            operator.name(),
            operator,
            args,
            kwargs,
            results,
        )
        self.slots = frozenset(view.slot for view in tree_leaves((args, kwargs, results)) if isinstance(view, View))

    def run(self, run: Run) -> None:
        communicates = self.operator.namespace == "c10d"
        if not communicates:  # sends and receives in a row are in flight together
            run.finish_transfers()
        returned = self.operator(*mapped(run.tensor, View, self.args), **mapped(run.tensor, View, self.kwargs))
        if communicates:
            run.transfers.append(dist.Work.unbox(tree_leaves(returned)[-1]))
        for view, result in zip(self.results, tensors(returned)):
            if view:
                run.store(view, result)


class Action(Task):
    """Something done on the host when the stream gets there."""

    def __init__(self, name: str, function: Callable[[], object]) -> None:
        self.name, self.function = name, function

    def run(self, run: Run) -> None:
        run.finish_transfers()
        self.function()


class Group(Task):
    """Tasks that can be replaced after the capture."""

    name = "task group"

    def __init__(self, tasks: list[Task]) -> None:
        self.tasks = tasks
        self.slots = frozenset().union(*(task.slots for task in tasks))

    def run(self, run: Run) -> Iterator["Signal"]:
        for task in self.tasks:
            yield from task.run(run) or ()


class Signal:
    """The state of an external event: a flag that stays up until it is reset."""

    records = 0  # of all signals, so that the scheduler sees when one may have released a stream

    def __init__(self) -> None:
        self.event: torch.Event | None = None

    def set(self) -> None:
        self.event = torch.accelerator.current_stream().record_event()
        Signal.records += 1

    def reset(self) -> None:
        self.event = None


class Wait(Task):
    name = "wait for external event"

    def __init__(self, signal: Signal) -> None:
        self.signal = signal

    def run(self, run: Run) -> Iterator[Signal]:
        while self.signal.event is None:
            yield self.signal
        torch.accelerator.current_stream().wait_event(self.signal.event)
