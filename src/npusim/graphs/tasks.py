"""What a graph is made of. Tasks refer to memory, not to tensors, as the chip's do."""

import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch.utils._pytree import tree_leaves

from npusim.device import formats
from npusim.device.calls import mapped, tensors
from npusim.device.core import native
from npusim.target.errors import Code, require


class Slot:
    """One allocation. The graph keeps its storage alive only if it is older than the capture."""

    def __init__(self, tensor: torch.Tensor, *, captured: bool) -> None:
        storage = tensor.untyped_storage()
        self.captured, self.device, self.nbytes = captured, tensor.device, storage.nbytes()
        self.description = f"{tensor.dtype} {list(tensor.shape)} on {tensor.device}"
        self.tag = formats.storage_tag(tensor) if formats.is_internal(formats.format_of(tensor)) else None
        self.serial = native.allocation_of(tensor)[0]
        self._storage = weakref.ref(storage) if captured else lambda: storage

    def held(self) -> torch.UntypedStorage | None:
        """The program's own storage, while it still has this memory."""
        storage = self._storage()
        is_same = storage is not None and storage.nbytes() >= self.nbytes and native.serial_of(storage) == self.serial
        return storage if is_same else None

    def allocate(self) -> torch.Tensor:
        """Memory for one replay, in place of what the capture allocated and the program has let go."""
        require(
            self.captured,
            f"The graph uses a tensor ({self.description}) whose memory was freed or replaced after its capture, as "
            "resizing its storage does. The chip would compute on stale memory. Keep the tensor, or capture again.",
            Code.PTR,
            module="GRAPH",
        )
        flat = torch.empty(self.nbytes, dtype=torch.uint8, device=self.device)
        if self.tag:
            native.set_format_tag(flat, *self.tag)
        return flat


class View:
    def __init__(self, tensor: torch.Tensor, slot: Slot) -> None:
        self.slot, self.dtype = slot, tensor.dtype
        self.geometry = (tensor.storage_offset(), tensor.size(), tensor.stride())
        self.is_conj, self.is_neg = tensor.is_conj(), tensor.is_neg()


def copy_result(target: torch.Tensor, result: torch.Tensor) -> None:
    if result.shape != target.shape:
        shapes = f"{list(result.shape)} at this replay, but had {list(target.shape)} in the capture"
        require(False, f"A result whose shape depends on values has {shapes}. Compute it outside the graph.")
    if target.dtype == result.dtype == torch.float4_e2m1fn_x2:  # torch 2.9 cannot copy it
        target, result = target.view(torch.uint8), result.view(torch.uint8)
    target.copy_(result, non_blocking=True)


class Run:
    """The state of one replay. A slot that the program no longer holds lives only from its first use to its last."""

    def __init__(self) -> None:
        self.temporaries: dict[Slot, torch.UntypedStorage] = {}
        self.transfers: list[dist.Work] = []

    def held(self, slot: Slot) -> torch.UntypedStorage | None:
        return slot.held()

    def tensor(self, view: View) -> torch.Tensor:
        slot = view.slot
        storage = self.held(slot)
        if storage is None and (storage := self.temporaries.get(slot)) is None:
            storage = self.temporaries[slot] = slot.allocate().untyped_storage()
        tensor = torch.empty(0, dtype=view.dtype, device=slot.device).set_(storage, *view.geometry)
        tensor = tensor.conj() if view.is_conj else tensor
        return tensor._neg_view() if view.is_neg else tensor

    def store(self, view: View, result: torch.Tensor) -> None:
        is_as_captured = (result.storage_offset(), result.size(), result.stride()) == view.geometry
        if self.held(view.slot) is None and is_as_captured and result.dtype == view.dtype:
            self.temporaries[view.slot] = result.untyped_storage()
        else:
            copy_result(self.tensor(view), result)

    def finish_transfers(self) -> None:
        while self.transfers:
            self.transfers.pop(0).wait()


class Preview(Run):
    """A replay that writes only into copies of some slots."""

    def __init__(self, copied: set[Slot]) -> None:
        super().__init__()
        self._copied = copied
        self.temporaries = {slot: storage.clone() for slot in copied if (storage := slot.held()) is not None}

    def held(self, slot: Slot) -> torch.UntypedStorage | None:
        return None if slot in self._copied else slot.held()


class Task:
    name: str
    slots: frozenset[Slot] = frozenset()

    def run(self, run: Run) -> Iterator["Signal"] | None:
        """Do the work. A task that may have to wait is a generator, and yields the signal that it waits for."""
        raise NotImplementedError


class Call(Task):
    """An operator. `results` has a view for each tensor that it returns in new memory, and None for the others."""

    def __init__(self, operator: torch._ops.OpOverload, args: Any, kwargs: Any, results: list[View | None]) -> None:
        self.name, self.operator, self.results = operator.name(), operator, results
        self.args, self.kwargs = args, kwargs
        self.written: frozenset[Slot] = frozenset()
        self.views = [view for view in tree_leaves((args, kwargs, results)) if isinstance(view, View)]
        self.slots = frozenset(view.slot for view in self.views)
        self.communicates = operator.namespace == "c10d"

    def run(self, run: Run) -> None:
        if not self.communicates:  # sends and receives in a row are in flight together
            run.finish_transfers()
        returned = self.operator(*mapped(run.tensor, View, self.args), **mapped(run.tensor, View, self.kwargs))
        if self.communicates:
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
