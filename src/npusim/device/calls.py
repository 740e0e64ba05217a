"""Operators by name, and the arguments of their calls."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

Arguments = dict[str, Any]


@functools.cache
def library(namespace: str) -> torch.library.Library:
    return torch.library.Library(namespace, "FRAGMENT")  # a fragment: other packages add operators too


@functools.cache
def find_overload(name: str) -> torch._ops.OpOverload:
    namespace, _, rest = name.partition("::")
    packet, _, overload = rest.partition(".")
    return getattr(getattr(getattr(torch.ops, namespace), packet), overload or "default")


@functools.cache
def find_schema(name: str) -> torch.FunctionSchema:
    packet, _, overload = name.partition(".")
    return torch._C._get_schema(packet, overload)


@functools.cache
def parameters(function: Callable[..., Any]) -> tuple[str, ...]:
    """Those of its signature, unless a function of `**arguments` lists its own in `named`."""
    return getattr(function, "named", None) or tuple(inspect.signature(function).parameters)


def call_by_name(function: Callable[..., Any], arguments: Arguments) -> Any:
    """Call `function` with those of the arguments that it names."""
    return function(**{name: arguments[name] for name in parameters(function) if name in arguments})


def tensors_in(value: Any) -> list[torch.Tensor]:
    items = value if isinstance(value, (list, tuple)) else [value]
    return [item for item in items if isinstance(item, torch.Tensor)]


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
