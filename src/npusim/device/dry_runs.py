"""Calls without values. In a dry run, each is checked and gets its results on the card, but computes nothing.

The core hands such a call to `issue`. That has the core run it again with Meta twins where a computed call has CPU
twins, so the results are laid out, aliased and allocated by the same code.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from enum import IntEnum
from typing import Any, TypeVar

import torch
from torch import Tensor

from npusim.device import plans
from npusim.device.calls import Arguments, find_overload, mapped, tensors
from npusim.device.core import native
from npusim.device.streams import Stream, current_stream

Run = TypeVar("Run", bound="DryRun")


class Engine(IntEnum):
    """Where this thread's calls go. Only those that follow their stream are checked."""

    BY_STREAM = 0
    META = 1
    CPU = 2


class _Thread(threading.local):
    engine = Engine.BY_STREAM


_thread = _Thread()
_runs: dict[Stream, "DryRun"] = {}


class DryRun:
    """Covers streams, whichever thread uses them. As a context manager, it covers the current one."""

    def cover(self, stream: Stream) -> None:
        _runs[stream] = self
        native.set_dry(*stream, True)

    def end(self) -> None:
        for stream in [stream for stream, run in _runs.items() if run is self]:
            native.set_dry(*stream, False)
            del _runs[stream]

    def __enter__(self: Run) -> Run:
        self.cover(current_stream())
        return self

    def __exit__(self, *details: object) -> None:
        self.end()

    def issued(self, operator: torch._ops.OpOverload, args: Sequence[Any], kwargs: Arguments, returned: Any) -> None:
        """Hears of each call once it has its results."""

    def postponed(self, name: str, work: Callable[[], object], outputs: Sequence[Tensor]) -> None:
        """Hears of work that is no operator, and has not been done."""

    def copies_with_values(self, given: Sequence[Tensor]) -> list[Tensor]:
        """For a call that has no shapes without values, such as `nonzero`. These hold whatever the memory does."""
        return [tensor.clone() for tensor in given]


def stream_of(arguments: Any) -> Stream:
    return current_stream(next((tensor.get_device() for tensor in tensors(arguments) if not tensor.is_cpu), -1))


def of_call(arguments: Any) -> DryRun | None:
    return _runs.get(stream_of(arguments)) if _runs and _thread.engine is Engine.BY_STREAM else None


def any_open() -> bool:
    return bool(_runs)


def is_outlining() -> bool:
    return _thread.engine is Engine.META


@contextlib.contextmanager
def on(engine: Engine) -> Iterator[None]:
    outer, _thread.engine = _thread.engine, engine
    native.set_engine(int(engine))
    try:
        with torch._C._AutoDispatchBelowADInplaceOrView(), torch._C._DisableAutocast():
            yield
    finally:
        _thread.engine = outer
        native.set_engine(int(outer))


def _on_copies(run: DryRun, operator: torch._ops.OpOverload, args: Sequence[Any], kwargs: Arguments) -> Any:
    originals = [tensor for tensor in tensors((args, kwargs)) if not tensor.is_cpu]
    copies = run.copies_with_values(originals)
    supply = iter(copies)
    args, kwargs = mapped(lambda tensor: tensor if tensor.is_cpu else next(supply), Tensor, (args, kwargs))
    returned = operator(*args, **kwargs)
    by_copy = {id(copy): original for copy, original in zip(copies, originals)}

    def original_of(result: Tensor) -> Tensor:
        original = by_copy.get(id(result), result)
        return original if original.shape == result.shape else original.resize_(result.shape)

    return torch.utils._pytree.tree_map_only(Tensor, original_of, returned)


def issue(name: str, /, *args: Any, **kwargs: Any) -> Any:
    operator, stream = find_overload(name), stream_of((args, kwargs))
    run = _runs.get(stream) or DryRun()  # another thread may just have ended it
    try:
        with on(Engine.META):
            returned = operator(*args, **kwargs)
    except Exception as error:
        if plans.plan_of(name).outline_is_final or isinstance(error, torch.OutOfMemoryError):
            raise
        # torch has no shapes for this call. The CPU's kernel knows if it reads values or has no meaning.
        with on(Engine.CPU), torch.random.fork_rng([stream[0]], device_type="npu"):
            returned = _on_copies(run, operator, args, kwargs)
    run.issued(operator, args, kwargs, returned)
    return returned


def edit_plan(name: str, plan: plans.Plan) -> None:
    plan.without_values = functools.partial(issue, name)
