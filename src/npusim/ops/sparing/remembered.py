"""Remembers what comes out of a call. Meta kernels are mostly Python, and every layer of a model asks the same."""

import contextlib
from collections.abc import Callable
from types import FunctionType
from typing import Any

import torch
from torch import Tensor

from npusim.device.calls import mapped

_MOST = 20_000

_known: dict[Any, Any] = {}


def _key(value: Any, given: list[Tensor]) -> Any:
    if isinstance(value, Tensor):
        given.append(value)
        return value.shape, value.stride(), value.dtype, value.is_meta
    if isinstance(value, (list, tuple)):
        return tuple([_key(item, given) for item in value])
    return type(value), value


def _recipe(result: Tensor, given: list[Tensor]) -> Callable[[list[Tensor]], Tensor]:
    for position, tensor in enumerate(given):
        if tensor is result:
            return lambda given: given[position]
    if not result.is_meta or result.layout != torch.strided or result.is_conj():
        raise LookupError
    storage = result.untyped_storage()
    if storage.nbytes() != result.nbytes or any(storage is each.untyped_storage() for each in given):
        raise LookupError
    shape, strides, dtype = result.shape, result.stride(), result.dtype
    return lambda given: torch.empty_strided(shape, strides, dtype=dtype, device="meta")


def outline(name: str, kernel: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Only ATen's operators are remembered, because the others meet their rules here. A copy may write the CPU."""
    if name == "aten::copy_" and not args[0].is_meta:
        kernel(args[0].to("meta"), *args[1:])
        return args[0]
    if not name.startswith("aten::"):
        return kernel(*args, **kwargs)
    given: list[Tensor] = []
    key = name, kernel.__class__, torch.get_default_dtype(), *kwargs, _key((args, tuple(kwargs.values())), given)
    if key in _known:
        is_tuple, recipes = _known[key]
        made = mapped(lambda recipe: recipe(given), FunctionType, recipes)
        return tuple(made) if is_tuple else made
    shapes = [tensor.shape for tensor in given]
    returned = kernel(*args, **kwargs)
    if len(_known) == _MOST:
        _known.clear()
    if shapes == [tensor.shape for tensor in given]:
        with contextlib.suppress(LookupError):
            _known[key] = isinstance(returned, tuple), mapped(lambda each: _recipe(each, given), Tensor, returned)
    return returned
