"""Turns the operators issued to some streams into tasks."""

import collections
import contextlib
import functools
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from npusim.core import native
from npusim.graphs.replay import Stream, current_stream
from npusim.graphs.tasks import Call, Slot, Task, View, mapped, tensors
from npusim.ops.registry import OPERATORS, Arguments

Key = torch._C.DispatchKey

_ALLOCATIONS = frozenset(("empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided"))
_STATISTICS = ("running_mean", "running_var")  # the batch norms write these, although their schemas do not say so
_OWN_KERNELS = (
    Key.PrivateUse1,
    Key.CompositeExplicitAutograd,
    Key.CompositeExplicitAutogradNonFunctional,
    Key.CompositeImplicitAutograd,
)
_NOT_ABOUT_VALUES = ("\nnpusim: ", "Expected all tensors to be on the same device", "out of memory")


@functools.cache
def _written(operator: torch._ops.OpOverload) -> tuple[str, ...]:
    if declared := OPERATORS.get(operator.name()):
        return declared.written
    if torch.Tag.inplace_view in operator.tags or operator.name() == "aten::record_stream":
        return ()
    arguments = operator._schema.arguments
    return tuple(a.name for a in arguments if (a.alias_info and a.alias_info.is_write) or a.name in _STATISTICS)


def _is_host_code(operator: torch._ops.OpOverload) -> bool:
    """Whether it is another package's operator, made of ours. The chip captures those, and never runs it again."""
    known = operator.namespace in ("aten", "c10d") or operator.name() in OPERATORS
    return not known and any(map(operator.has_kernel_for_dispatch_key, _OWN_KERNELS))


def _device(arguments: Arguments) -> int | None:
    """The NPU that a call runs on, if any. -1 is the current one."""
    for tensor in tensors(arguments):
        if tensor.device.type == "npu":
            return tensor.get_device()
    target = arguments.get("device")
    if target is None or target.type != "npu":
        return None
    return -1 if target.index is None else target.index


def _finished_collective(operator: torch._ops.OpOverload, args: Any) -> Any:
    future: torch.futures.Future = torch.futures.Future()
    future.set_result(tensors(args[0]))
    work = torch._C._distributed_c10d._create_work_from_future(future).boxed()  # type: ignore[attr-defined]
    return (args[0], work) if len(operator._schema.returns) == 2 else work


def _inferred(operator: torch._ops.OpOverload, args: Any, kwargs: Any, device: int) -> Any:
    """Zeros in the shape of the operator's results."""
    originals: dict[int, torch.Tensor] = {}

    def to_meta(tensor: torch.Tensor) -> torch.Tensor:
        meta = torch.empty_strided(tensor.size(), tensor.stride(), dtype=tensor.dtype, device="meta")
        originals[id(meta)] = tensor
        return meta

    def to_device(meta: torch.Tensor) -> torch.Tensor:
        if id(meta) in originals:
            return originals[id(meta)]
        return torch.zeros(meta.size(), dtype=meta.dtype, device=torch.device("npu", device))

    meta_args, meta_kwargs = mapped(to_meta, torch.Tensor, (args, kwargs))
    return tree_map_only(torch.Tensor, to_device, operator(*meta_args, **meta_kwargs))


class CaptureMode(TorchDispatchMode):
    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # a compiled function compiles as usual, and what it then runs is recorded

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Dynamo skips all of npusim anyway, and torch would take seconds to load it and say so


class Recorder(CaptureMode):
    def __init__(self, stream: Stream) -> None:
        super().__init__()
        self.origin = stream
        self.tasks: list[Task] = []
        self.issued = collections.Counter({stream: 0})  # how many tasks each recorded stream has had
        self.rehearsing = ""  # the operator that is running, if any
        self._slots: weakref.WeakKeyDictionary[torch.UntypedStorage, Slot] = weakref.WeakKeyDictionary()

    def add(self, task: Task, stream: Stream) -> None:
        self.tasks.append(task)
        self.issued[stream] += 1

    def wipe_results(self) -> None:
        with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
            for slot in list(self._slots.values()):
                if slot.captured:
                    slot.wipe()
        self._slots.clear()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(kind.__torch_dispatch__ is not torch._C._disabled_torch_dispatch_impl for kind in types):
            return NotImplemented  # a subclass, such as DTensor, first turns the call into plain ones
        kwargs = kwargs or {}
        arguments = dict(zip((argument.name for argument in func._schema.arguments), args)) | kwargs
        device = _device(arguments)
        if device is None or (stream := current_stream(device)) not in self.issued:
            return func(*args, **kwargs)
        if _is_host_code(func):
            with self:
                return func.redispatch(torch._C.DispatchKeySet(Key.PrivateUse1), *args, **kwargs)
        with torch._C.DisableTorchFunction():
            return self._record(func, args, kwargs, arguments, stream)

    def _record(self, operator: Any, args: Any, kwargs: Any, arguments: Arguments, stream: Stream) -> Any:
        written = tensors([arguments.get(name) for name in _written(operator)])
        communicates = operator.namespace == "c10d"
        if communicates:  # the other ranks need not be capturing now
            returned = _finished_collective(operator, args)
        else:
            with self._undone(written, arguments, stream[0]):
                returned = self._rehearse(operator, args, kwargs, stream[0])
        given = {tensor.untyped_storage() for tensor in tensors(arguments)}
        results = [None if made.untyped_storage() in given else self._view(made, True) for made in tensors(returned)]
        if communicates or written or (any(results) and operator._opname not in _ALLOCATIONS):

            def reference(tensor: torch.Tensor) -> View | torch.Tensor:
                # A kernel takes its host arguments by value, unless the graph makes them, as it does dropout's seed.
                is_transfer = "non_blocking" in arguments or operator._opname == "copy_"
                by_value = tensor.is_cpu and not is_transfer and self._is_older(tensor)
                return tensor.clone() if by_value else self._view(tensor, False)

            args, kwargs = mapped(reference, torch.Tensor, (args, kwargs))
            self.add(Call(operator, args, kwargs, results), stream)
        return returned

    def _view(self, tensor: torch.Tensor, is_result: bool) -> View:
        storage = tensor.untyped_storage()
        if storage not in self._slots:
            self._slots[storage] = Slot(tensor, captured=is_result)
        return View(tensor, self._slots[storage])

    def _is_older(self, tensor: torch.Tensor) -> bool:
        slot = self._slots.get(tensor.untyped_storage())
        return not (slot and slot.captured)

    @contextlib.contextmanager
    def _undone(self, written: list[torch.Tensor], arguments: Arguments, device: int) -> Iterator[None]:
        generators = [value for value in arguments.values() if isinstance(value, torch.Generator)]
        states = [(generator, generator.get_state()) for generator in (*generators, native.default_generator(device))]
        twins = [native.to_host(tensor).detach() for tensor in written if self._is_older(tensor)]
        contents = [twin.clone() for twin in twins]
        try:
            yield
        finally:
            for generator, state in states:
                generator.set_state(state)
            with torch.inference_mode():  # the only mode that may write both kinds of tensor
                for twin, content in zip(twins, contents):
                    twin.copy_(content)

    def _rehearse(self, operator: Any, args: Any, kwargs: Any, device: int) -> Any:
        self.rehearsing = operator.name()
        try:
            return operator(*args, **kwargs)
        except (RuntimeError, IndexError, ValueError) as error:
            # Inputs have no real values yet, so a complaint that may be about values is left to the replay.
            if not any(sign in str(error) for sign in _NOT_ABOUT_VALUES):
                with contextlib.suppress(Exception):
                    return _inferred(operator, args, kwargs, device)
            raise
        finally:
            self.rehearsing = ""
