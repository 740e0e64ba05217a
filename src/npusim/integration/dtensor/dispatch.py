"""Runs an operator on DTensors: redistribute, call it on the local parts, and wrap the results.

Each of those steps has a gradient, so the operator's own backward never meets a DTensor.
"""

import functools
import warnings
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only, tree_unflatten

from npusim.device.calls import Arguments, call_by_name, library
from npusim.integration.dtensor.split import Layout, Split
from npusim.ops.gradients import call_operator
from npusim.ops.registry import Operator
from npusim.target.errors import require

Describe = Callable[..., Layout]

LAYOUTS: dict[str, Describe] = {}


def _distributed(values: Any) -> list[DTensor]:
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, DTensor)]


def run(
    title: str,
    call: Callable[[Arguments], Any],
    layout: Layout,
    arguments: Arguments,
    written: Collection[str] = (),
    on_host: Collection[str | int] = (),
) -> Any:
    """`on_host` holds the names of arguments, and the positions of results, that stay ordinary tensors."""
    mesh, *others = (tensor.device_mesh for tensor in _distributed(arguments))
    require(all(other == mesh for other in others), f"the DTensors of {title} must share one device mesh")
    require(mesh.get_coordinate() is not None, f"call {title} only on the ranks of its mesh, {mesh}")
    split, originals = Split(layout, arguments, mesh), {}

    def local_part(name: str, tensor: Tensor) -> Tensor:
        if not isinstance(tensor, DTensor):
            if name in on_host:
                return tensor
            replicated = layout.plain or tensor.numel() == 1 or DTensor._op_dispatcher._allow_implicit_replication
            require(replicated, f"{title} got mixed torch.Tensor and DTensor: make {name} a DTensor")
            tensor = DTensor.from_local(tensor, mesh)
        placements = split.of_input(name, tensor)
        if name not in written:
            return tensor.redistribute(mesh, placements).to_local(grad_placements=split.of_gradient(name, tensor))
        require(
            list(tensor.placements) == placements,
            f"{title} writes into {name}, which must be placed as {placements}, not {list(tensor.placements)}",
        )
        originals[id(local := tensor.to_local())] = tensor
        return local

    parts = {name: tree_map_only(Tensor, functools.partial(local_part, name), arguments[name]) for name in arguments}
    results, structure = tree_flatten(call(parts | layout.localise(parts)))
    for position, result in enumerate(results):
        if isinstance(result, Tensor) and position not in on_host:
            results[position] = originals[id(result)] if id(result) in originals else split.wrap(result, position)
    return tree_unflatten(results, structure)


def register(declared: Operator, describe: Describe) -> Callable[..., Any]:
    """Lets autograd take DTensors for the operator, and gives DTensor's handler for it."""

    def distribute(args: tuple[Any, ...], kwargs: Arguments) -> Any:
        arguments, call = declared.bind(args, kwargs), functools.partial(call_operator, declared)
        layout = call_by_name(describe, {**arguments, "arguments": arguments})
        return run(
            declared.name, call, layout, arguments, declared.written, {*declared.on_host, *declared.host_results}
        )

    if declared.gradient:
        for_plain_tensors = torch.library.get_kernel(declared.overload, "AutogradPrivateUse1")

        def with_autograd(keys: torch._C.DispatchKeySet, *args: Any, **kwargs: Any) -> Any:
            if keys.has(torch._C.DispatchKey.Python) and _distributed((args, kwargs)):
                return distribute(args, kwargs)
            return for_plain_tensors.call_boxed(keys, *args, **kwargs)

        with warnings.catch_warnings():  # it replaces the core's kernel, which it calls for plain tensors
            warnings.filterwarnings("ignore", "Warning only once for all operators")
            library("npu").impl(declared.overload_name, with_autograd, "AutogradPrivateUse1", with_keyset=True)
    return torch.no_grad()(lambda operator, args, kwargs: distribute(args, kwargs))


def splits(*names: str) -> Callable[[Describe], Describe]:
    """The decorated function gives these operators' `Layout`. It takes their arguments by name, or `arguments`."""

    def declare(describe: Describe) -> Describe:
        LAYOUTS.update({f"npu::{name}": describe for name in names})
        return describe

    return declare
