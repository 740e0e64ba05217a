"""Gives PyTorch a declared operator: its schema, its kernel for fake tensors, and its place in autograd."""

import functools
from typing import Any

import torch

from npusim.device import compat
from npusim.device.calls import library
from npusim.device.core import native
from npusim.ops import gradients
from npusim.ops.registry import OPERATORS, Operator


def _differentiate(declared: Operator, /, *args: Any, **kwargs: Any) -> Any:
    if torch.is_grad_enabled() and torch._C._any_requires_grad(*args, **kwargs):
        return gradients.record(declared, args, kwargs)
    with torch._C._AutoDispatchBelowAutograd():
        return declared.overload(*args, **kwargs)


def _functionalize(declared: Operator, target: torch.Tensor, /, *args: Any, **kwargs: Any) -> torch.Tensor:
    """Replace `NAME_` by `NAME`. PyTorch does this by itself only for operators that return no argument."""
    if not torch._is_functional_tensor(target):
        with torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(torch._C.DispatchKey.Functionalize)):
            return declared.overload(target, *args, **kwargs)
    twin = OPERATORS.get(declared.qualified_name[:-1])
    if twin is None:
        raise RuntimeError(f"{declared.qualified_name} cannot be functionalized: it has no out-of-place form")
    torch._functionalize_replace(target, torch._from_functional_tensor(twin.overload(target, *args, **kwargs)))
    torch._functionalize_commit_update(target)
    torch._sync(target)
    return target


def register(declared: Operator) -> None:
    """An operator that is not `on_device` needs no kernel here: the core's serves it, by its plan."""
    target, name, schema = library(declared.namespace), declared.overload_name, declared.schema
    compat.define(target, declared.qualified_name, declared.published(schema.partition("::")[2]), declared.infer)
    if declared.on_device:
        is_factory = "Tensor" not in schema.rpartition("->")[0]
        target.impl(name, declared.run, "BackendSelect" if is_factory else "PrivateUse1")
    if declared.takes_cpu:
        target.impl(name, declared.run, "CPU")
    if declared.gradient == "none":
        target.impl(name, torch.library.fallthrough_kernel, "Autograd")
    elif declared.gradient:
        is_composite = declared.gradient == "composite"
        target.impl(name, declared.run if is_composite else functools.partial(_differentiate, declared), "Autograd")
        if not is_composite:
            native.skip_idle_autograd(declared.qualified_name)
    if name.endswith("_") and schema.endswith("-> Tensor(a!)") and schema.count("!") == 2:
        target.impl(name, functools.partial(_functionalize, declared), "Functionalize")
    if declared.has_side_effect:
        torch.fx.node.has_side_effect(declared.overload)
