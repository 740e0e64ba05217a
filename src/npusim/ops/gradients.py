"""Autograd for custom operators."""

import functools
import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from npusim.device import dry_runs
from npusim.device.calls import Arguments, call_by_name, parameters
from npusim.ops.registry import Operator


@dataclass(frozen=True)
class _Outline:
    """What backward is told of a tensor that is not saved."""

    shape: torch.Size
    dtype: torch.dtype

    def dim(self) -> int:
        return len(self.shape)


def _leaves(tree: Any) -> list[Any]:
    """The values in nested lists, tuples and dicts. PyTorch's pytrees would cost more than a small operator does."""
    found: list[Any] = []
    for item in tree.values() if isinstance(tree, dict) else tree if isinstance(tree, (list, tuple)) else [tree]:
        found += _leaves(item) if isinstance(item, (list, tuple)) else [item]
    return found


def _refill(tree: Any, leaves: Iterator[Any]) -> Any:
    """`tree` with other leaves."""
    if isinstance(tree, dict):
        return {name: _refill(value, leaves) for name, value in tree.items()}
    if isinstance(tree, (list, tuple)):
        return (list if isinstance(tree, list) else tuple)([_refill(item, leaves) for item in tree])
    return next(leaves)


def _position(arguments: Arguments, name: str) -> int:
    """Where an argument starts among the flattened ones."""
    return len(_leaves(list(arguments.values())[: list(arguments).index(name)]))


def _is_tensor(value: Any) -> bool:
    return isinstance(value, torch.Tensor)


@functools.cache
def _keywords(declared: Operator) -> frozenset[str]:
    return frozenset(argument.name for argument in declared.overload._schema.arguments if argument.kwarg_only)


def call_operator(declared: Operator, arguments: Arguments, *leading: Any) -> Any:
    """Call through the dispatcher. Arguments go by position where they can: `self` cannot be a keyword."""
    keywords = _keywords(declared)
    positional = [value for name, value in arguments.items() if name not in keywords]
    return declared.overload(*leading, *positional, **{name: arguments[name] for name in keywords})


def _recordable(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.clone() if tensor.is_inference() else tensor.detach()


def pull_back(
    function: Callable[..., Any], inputs: Sequence[torch.Tensor], grads: Sequence[torch.Tensor | None]
) -> list[torch.Tensor]:
    """The gradients of `function(*inputs)`, for use inside a kernel."""
    with (
        torch.inference_mode(False),  # graphs are replayed in it, where autograd records nothing
        torch._C._ForceDispatchKeyGuard(_DEFAULT_KEYS, _AUTOCAST_KEYS),  # kernels run with autograd switched off
        torch.enable_grad(),
        torch.autograd.set_multithreading_enabled(False),
        torch.autograd.graph.saved_tensors_hooks(lambda saved: saved, lambda saved: saved),
    ):
        inputs = [_recordable(tensor).requires_grad_() for tensor in inputs]
        outputs = _leaves(function(*inputs))
        pairs = [(out, grad) for out, grad in zip(outputs, grads) if grad is not None and out.requires_grad]
        if not pairs:
            return [torch.zeros_like(tensor) for tensor in inputs]
        roots, seeds = zip(*pairs)
        found = torch.autograd.grad(roots, inputs, seeds, allow_unused=True, materialize_grads=True)
    return [grad.detach() for grad in found]


@functools.cache
def _vjp_operator(forward: Operator) -> Operator:
    """An operator that differentiates `forward`'s body, so that backward is one traceable call."""

    def differentiate(arguments: Arguments, grads: list[torch.Tensor | None], needed: list[int]) -> list[torch.Tensor]:
        leaves = _leaves(arguments)

        def body(*inputs: torch.Tensor) -> Any:
            leaves[:] = (_recordable(leaf) if _is_tensor(leaf) else leaf for leaf in leaves)
            for position, tensor in zip(needed, inputs):
                leaves[position] = tensor
            return call_by_name(forward.body, _refill(arguments, iter(leaves)))

        return pull_back(body, [leaves[position] for position in needed], grads)

    class Vjp(Operator):
        def run(self, *args: Any, **kwargs: Any) -> Any:
            if dry_runs.is_outlining():
                return self.infer(*args, **kwargs)
            return differentiate(forward.bind(args[2:], kwargs), *args[:2])

        def infer(self, *args: Any, **kwargs: Any) -> Any:
            leaves = _leaves(forward.bind(args[2:], kwargs))
            return [leaves[position].new_empty(leaves[position].shape) for position in args[1]]

    signature = re.sub(r"\([a-z]!?\)", "", forward.schema.partition("(")[2].rpartition(") ->")[0])
    name = f"vjp_{forward.namespace}_{forward.overload_name.replace('.', '_')}"
    schema = f"npusim::{name}(Tensor?[] grads_, int[] needed_, {signature}) -> Tensor[]"
    return Vjp(schema, differentiate, on_host=forward.on_host)


_Key = torch._C.DispatchKey
_DEFAULT_KEYS = torch._C.DispatchKeySet(_Key.BackendSelect).add(_Key.ADInplaceOrView)
_AUTOCAST_KEYS = torch._C.DispatchKeySet(_Key.AutocastCPU).add(_Key.AutocastPrivateUse1)  # type: ignore[attr-defined]


def _input_gradients(
    declared: Operator, arguments: Arguments, outputs: list[Any], grads: tuple[Any, ...], needed: list[int]
) -> dict[int, torch.Tensor | None]:
    """Gradients by position among the flattened arguments."""
    if declared.gradient == "auto":
        return dict(zip(needed, call_operator(_vjp_operator(declared), arguments, list(grads), needed)))
    if not callable(declared.gradient):
        raise RuntimeError(f"derivative for {declared.qualified_name} is not implemented")
    extras = {"arguments": arguments, "grads": grads, "outputs": tuple(outputs)}
    by_name = call_by_name(declared.gradient, {**arguments, **extras})
    flat: list[torch.Tensor | None] = []
    for name, value in arguments.items():
        found = by_name.get(name)
        flat += [None] * len(_leaves(value)) if found is None else _leaves(found)
    return {position: flat[position] for position in needed}


class NpuOperator(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, declared: Operator, structures: list[Any], *leaves: Any) -> tuple[Any, ...]:
        arguments = _refill(structures[0], iter(leaves))
        with torch._C._AutoDispatchBelowAutograd():
            structures.append(call_operator(declared, arguments))
        outputs = _leaves(structures[1])
        if written := {id(leaf) for name in declared.written for leaf in _leaves(arguments[name])}:
            ctx.mark_dirty(*(out for out in outputs if _is_tensor(out) and id(out) in written))
        ctx.mark_non_differentiable(*filter(_is_tensor, (outputs[place] for place in declared.non_differentiable)))
        kept = [*leaves, *(outputs if callable(declared.gradient) else ())]
        if callable(declared.gradient) and "outputs" not in parameters(declared.gradient):
            kept[len(leaves) :] = [None] * len(outputs)  # so that users may change them in place
        for key in call_by_name(declared.unsaved, arguments):
            position = len(leaves) + key if isinstance(key, int) else _position(arguments, key)
            if _is_tensor(kept[position]):
                kept[position] = _Outline(kept[position].shape, kept[position].dtype)
        if declared.gradient == "error":
            kept = [None] * len(leaves)
        ctx.save_for_backward(*(value if _is_tensor(value) else None for value in kept))
        ctx.has_saved = any(map(_is_tensor, kept))  # with nothing to free, backward may run twice
        ctx.constants = [None if _is_tensor(value) else value for value in kept]
        ctx.declared, ctx.structure, ctx.count = declared, structures[0], len(leaves)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Any, ...]:
        kept = ctx.constants
        if ctx.has_saved:
            kept = [constant if saved is None else saved for saved, constant in zip(ctx.saved_tensors, kept)]
        arguments = _refill(ctx.structure, iter(kept))
        needed = [position for position, wanted in enumerate(ctx.needs_input_grad[2:]) if wanted]
        found = _input_gradients(ctx.declared, arguments, kept[ctx.count :], grads, needed)
        return None, None, *map(found.get, range(ctx.count))


@functools.cache
def _named_function(name: str) -> Any:
    """A subclass, so that `grad_fn` is called `NpuRmsNormBackward` in graphs, traces and errors."""
    return type(name.title().replace("_", ""), (NpuOperator,), {})


def record(declared: Operator, args: tuple[Any, ...], kwargs: Arguments) -> Any:
    """Run the operator and add it to the autograd graph."""
    arguments = declared.bind(args, kwargs)
    structures = [_refill(arguments, itertools.repeat(None))]  # forward appends the outputs as they are nested
    outputs = _named_function(declared.name).apply(declared, structures, *_leaves(arguments))
    return _refill(structures[1], iter(outputs))
