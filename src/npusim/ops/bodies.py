"""Ways to build an operator's body out of a simpler function."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

_BLOCK_PER_THREAD = 1 << 18  # elements whose float32 temporaries stay in a core's cache


def has_values(tensor: Tensor) -> bool:
    """False when a body is serving as the Meta kernel."""
    return tensor.untyped_storage().device.type != "meta"


def blockwise(function: Callable[..., Tensor], shape: Sequence[int], dim: int, x: Tensor, *others: Tensor) -> Tensor:
    """`function(x, *others).to(x.dtype)`, which has this shape and mixes values only along `dim`, a block at a time.

    Widening a large half-precision tensor whole costs more in memory traffic than the arithmetic does.
    """
    budget = _BLOCK_PER_THREAD * torch.get_num_threads()
    if x.itemsize > 2 or not has_values(x) or x.numel() <= 2 * budget or x.dim() == 1:
        return function(x, *others).to(x.dtype)
    axis = max((axis for axis in range(x.dim()) if axis != dim % x.dim()), key=x.size)
    step = max(1, budget * x.shape[axis] // x.numel())
    result = x.new_empty(shape)
    blocks = (tensor.split(step, axis) for tensor in (result, x, *(other.expand_as(x) for other in others)))
    for target, *parts in zip(*blocks):
        # Undo the expansion, so that a table is widened once and not once a head.
        tables = (part[tuple(slice(None if stride else 1) for stride in part.stride()[:-1])] for part in parts[1:])
        target.copy_(function(parts[0], *tables))
    return result


def on_copies(body: Callable[..., Any], *written: str) -> Callable[..., tuple[Any, ...]]:
    """The `_functional` form of a body: it writes into copies of these arguments and appends them to its results."""

    @functools.wraps(body)
    def functional(**arguments: Any) -> tuple[Any, ...]:
        copies = {name: arguments[name].clone(memory_format=torch.contiguous_format) for name in written}
        results = body(**arguments | copies)
        return *((results,) if isinstance(results, Tensor) else results or ()), *copies.values()

    return functional


def from_fields(record: type) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Turn a function of one dataclass into a body whose arguments are the fields, for very long schemas."""

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def body(**arguments: Any) -> Any:
            return function(record(**arguments))

        body.__wrapped__ = record  # what `inspect.signature` reports
        return body

    return decorate
