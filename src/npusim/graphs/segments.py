"""Hands runs of a graph's calls to the core, which replays them without Python."""

import itertools
from collections.abc import Iterator, Sequence

import torch
from torch.utils._python_dispatch import _disable_current_modes

from npusim.device.calls import mapped
from npusim.device.core import native
from npusim.graphs.tasks import Call, Run, Slot, Task, View

Step = tuple[Task, list[Slot]]  # a task, and the slots that nothing after it uses

_running: list["Segment"] = []


def _model(view: View) -> torch.Tensor:
    offset, size, stride = view.geometry
    storage = torch.UntypedStorage(view.slot.nbytes, device="meta")
    return torch.empty(0, dtype=view.dtype, device="meta").set_(storage, offset, size, stride)


class Segment(Task):
    name = "calls"

    def __init__(self, steps: Sequence[Step]) -> None:
        self.slots = frozenset().union(*(call.slots for call, _ in steps))
        self.numbered = list(self.slots)
        self._numbers = {slot: number for number, slot in enumerate(self.numbered)}
        self._kept = native.new_segment()
        for slot in self.numbered:
            native.add_slot(self._kept, slot.held(), slot.serial, slot.nbytes)
        with _disable_current_modes():
            for call, released in steps:
                assert isinstance(call, Call)
                self._add(call, released)

    def _add(self, call: Call, released: list[Slot]) -> None:
        models, slots = [], []

        def model(view: View | None) -> torch.Tensor:
            models.append(_model(view) if view else torch.empty(0, device="meta"))
            slots.append(self._numbers[view.slot] if view else -1)
            return models[-1]

        args, kwargs = mapped(model, View, (call.args, call.kwargs))
        for view in call.results:
            model(view)
        native.expect_call(self._kept, models, slots, len(call.results), [self._numbers[slot] for slot in released])
        try:
            call.operator(*args, **kwargs)
        finally:
            native.stop_listening()

    def run(self, run: Run) -> None:
        run.finish_transfers()
        for slot in self.slots.intersection(run.temporaries):
            native.give_temporary(self._kept, self._numbers[slot], run.temporaries.pop(slot))
        _running.append(self)
        try:
            left = native.run_segment(self._kept)
        finally:
            _running.pop()
        run.temporaries.update((self.numbered[number], storage) for number, storage in zip(left[::2], left[1::2]))


def allocate_slot(number: int) -> torch.Tensor:
    return _running[-1].numbered[number].allocate()


def _is_plain(step: Step) -> bool:
    call = step[0]
    return (
        isinstance(call, Call) and not call.communicates and not any(view.is_conj or view.is_neg for view in call.views)
    )


def joined(steps: Sequence[Step]) -> Iterator[Step]:
    """The same steps, with a segment for each run of plain calls."""
    for is_plain, group in itertools.groupby(steps, _is_plain):
        some = list(group)
        yield from [(Segment(some), [])] if is_plain else some
