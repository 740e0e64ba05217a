"""Ways to build an operator's body out of a simpler function."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from npusim.device.calls import parameters
from npusim.ops.registry import Body, first_paragraph


def like_self(self: Tensor) -> Tensor:
    """The Meta kernel of an operator whose result has the shape and dtype of `self`."""
    return self


def on_copies(body: Callable[..., Any], *written: str) -> Callable[..., tuple[Any, ...]]:
    """The `_functional` form of a body: it writes into copies of these arguments and appends them to its results."""

    @functools.wraps(body)
    def functional(**arguments: Any) -> tuple[Any, ...]:
        copies = {name: arguments[name].clone(memory_format=torch.contiguous_format) for name in written}
        results = body(**arguments | copies)
        return *((results,) if isinstance(results, Tensor) else results or ()), *copies.values()

    listed = ", ".join(f"`{name}`" for name in written)
    functional.__doc__ = f"{first_paragraph(body)} This form writes into copies of {listed}, which it returns last."
    return functional


def returning_copy(body: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """The form of an in-place body that has no underscore, where upstream lets it change `self` all the same."""

    @functools.wraps(body)
    def copying(**arguments: Any) -> Tensor:
        return body(**arguments).clone()

    copying.__doc__ = f"`{body.__name__}`, returning a copy. As upstream, this form changes `self` too."
    return copying


def naming(names: Iterable[str], body: Body) -> Body:
    """Have a function of `**arguments` receive these, for an operator passes only what a signature names."""
    body.named = tuple(dict.fromkeys(names))  # type: ignore[attr-defined]
    return body


def takes(
    record: Any, *, without: Sequence[str] = (), **spellings: str
) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Make a function of a dataclass, and of any further arguments, into a body that names them all.

    This serves very long schemas. The fields in `without` keep their defaults, and `spellings` maps an argument of
    the schema to the field that receives it.
    """
    fields = [field.name for field in dataclasses.fields(record) if field.name not in without]

    def adapt(function: Callable[..., Any]) -> Callable[..., Any]:
        own = parameters(function)[1:]

        @functools.wraps(function)
        def body(**arguments: Any) -> Any:
            others = {name: arguments.pop(name) for name in own if name in arguments}
            arguments |= {field: arguments.pop(name) for name, field in spellings.items() if name in arguments}
            return function(record(**arguments), **others)

        return naming([*fields, *spellings, *own], body)

    return adapt
