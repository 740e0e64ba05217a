"""Answers each call that the core could not simply compute, whether its tensors are on a card or on the CPU."""

import contextlib
import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from npusim.device import absence, dry_runs, plans
from npusim.device.absence import Absence
from npusim.device.calls import Arguments, find_overload, find_schema, mapped, tensors_in
from npusim.device.core import native
from npusim.device.dry_runs import Engine
from npusim.numerics.preconditions import BadValuesError
from npusim.ops.sparing import indices, placeholders, remembered


def _packets(names: str) -> frozenset[str]:
    return frozenset(f"aten::{name}" for name in names.split())


# These have CPU kernels, but touch no values.
_ABOUT_STORAGE = _packets("empty empty_strided resize_ set_ is_set_to _efficientzerotensor")
# These have none, but reach no other operator that could be skipped in their place.
_ALSO_ON_HOST = ("aten::copy_", "aten::convolution", "aten::convolution_backward")
# What `self` held before is of no account.
_OVERWRITING = _packets("copy_ zero_ fill_ normal_ uniform_ random_ exponential_ bernoulli_ _foreach_copy_")
# How much comes out depends on the values.
_SHAPED_BY_VALUES = _packets("nonzero masked_select _unique _unique2 unique_dim unique_consecutive bincount")
_COMPUTED_IF_NEED_BE = 1 << 24  # elements


@dataclass(frozen=True)
class _Signature:
    packet: str
    names: tuple[str, ...]
    written: tuple[str, ...]
    overwritten: tuple[str, ...]


@functools.cache
def _signature(name: str) -> _Signature:
    arguments, packet = find_schema(name).arguments, name.partition(".")[0]
    declared = (each.name for each in arguments if each.alias_info and each.alias_info.is_write)
    written = (*declared, *plans.plan_of(name).hidden_writes)
    overwritten = (each.name for each in arguments if each.is_out or (each.name == "self" and packet in _OVERWRITING))
    return _Signature(packet, tuple(each.name for each in arguments), written, tuple(overwritten))


def _flat(values: Any) -> list[Tensor]:
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, (list, tuple)):
            found += _flat(value)
    return found


def _blank_like(tensor: Tensor, device: str) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=device)


def _outline_on_host(name: str, args: Sequence[Any], kwargs: Arguments) -> Any:
    originals: dict[int, tuple[Tensor, Tensor]] = {}

    def twin_of(tensor: Tensor) -> Tensor:
        twin = _blank_like(tensor, "meta")
        originals[id(twin)] = twin, tensor
        return twin

    def result_of(result: Tensor) -> Tensor:
        if id(result) not in originals:
            return _blank_like(result, "cpu")
        original = originals[id(result)][1]
        return original if original.shape == result.shape else original.resize_(result.shape)

    args, kwargs = mapped(twin_of, Tensor, (args, kwargs))
    returned = remembered.outline(name, find_overload(name), *args, **kwargs)
    made = mapped(result_of, Tensor, returned)
    return tuple(made) if isinstance(returned, tuple) else made


def _is_mask(index: Tensor | None) -> bool:
    return index is not None and index.dtype in (torch.bool, torch.uint8)


def _positions(given: Sequence[Tensor | None]) -> list[Tensor | None]:
    """Meta kernels cannot index by a mask. Its positions, on the CPU, give the same shape and take no memory."""
    with dry_runs.on(Engine.CPU):
        parts = (native.to_host(each).nonzero().unbind(1) if _is_mask(each) else [each] for each in given)
        return [part for each in parts for part in each]


def _shaping(packet: str, arguments: Arguments) -> list[Tensor]:
    """The operands whose values set the result's shape."""
    if packet == "aten::index":
        return [index for index in arguments["indices"] if _is_mask(index)]
    if packet == "aten::repeat_interleave" and arguments.get("output_size") is None:
        return tensors_in(arguments.get("repeats"))
    return tensors_in(arguments.get("mask", arguments.get("self"))) if packet in _SHAPED_BY_VALUES else []


def _compute(name: str, args: Sequence[Any], kwargs: Arguments) -> Any:
    with dry_runs.on(Engine.CPU):
        return find_overload(name)(*args, **kwargs)


def _outline(name: str, args: Sequence[Any], kwargs: Arguments, given: list[Tensor]) -> Any:
    on_host = bool(given) and all(tensor.is_cpu for tensor in given)
    try:
        with dry_runs.on(Engine.META):
            return _outline_on_host(name, args, kwargs) if on_host else find_overload(name)(*args, **kwargs)
    except Exception as error:
        if plans.plan_of(name).outline_is_final or isinstance(error, torch.OutOfMemoryError):
            raise
        if all(tensor.numel() <= _COMPUTED_IF_NEED_BE for tensor in given):
            # torch has no shapes for this call. The CPU's kernel knows if it has no meaning.
            with contextlib.suppress(torch.OutOfMemoryError):
                return _compute(name, args, kwargs)
        elif not isinstance(error, NotImplementedError):
            raise
        absence.on_need(f"PyTorch knows what comes out of {name} only by computing it, and this call is too large.")
        raise


def _answer(name: str, args: Sequence[Any], kwargs: Arguments) -> Any:
    signature = _signature(name)
    packet, arguments = signature.packet, dict(zip(signature.names, args)) | kwargs
    if packet == "aten::_local_scalar_dense":
        value = _compute(name, args, kwargs)
        absence.on_read(repr(value))
        return value
    overwritten = _flat([arguments.get(key) for key in signature.overwritten])
    read = _flat([value for key, value in arguments.items() if key not in signature.overwritten])
    level = absence.of(read)
    if packet in ("aten::equal", "aten::allclose") and level >= Absence.ABSENT:
        alike = args[0].shape == args[1].shape
        absence.on_read(repr(alike))
        return alike
    if shaping := _shaping(packet, arguments):
        if (shaped := absence.of(shaping)) >= Absence.ABSENT:
            absence.on_need(f"The shape that {packet} gives depends on a tensor that has no values.")
        if shaped:
            absence.on_read(f"the shape that {packet} gives")
        if packet == "aten::index":
            args = (args[0], _positions(args[1]), *args[2:])
        elif packet == "aten::masked_select" and level >= Absence.ABSENT and not overwritten:
            values, mask = torch.broadcast_tensors(*args)
            return values[mask]

    written = _flat([arguments.get(key) for key in signature.written])
    chooses = level and placeholders.chooses(packet, arguments)
    if level <= Absence.GUESSED and not chooses and absence.of(overwritten) < Absence.LARGE:
        # A result may turn out to be huge, and placeholders need not meet an operator's conditions.
        with contextlib.suppress(torch.OutOfMemoryError, *[BadValuesError] * bool(level)):
            returned = _compute(name, args, kwargs)
            absence.note(_flat([returned]) + written, level)
            return returned

    indices.check_range(packet, arguments)
    returned = _outline(name, args, kwargs, read + overwritten)
    results = _flat([returned])
    # What is only updated in place, such as a flag of overflow, keeps what it held.
    updated = {id(tensor) for tensor in written} - {id(tensor) for tensor in overwritten}
    guessed = absence.skip_writing(results + written)
    if fresh := {id(tensor) for tensor in guessed} - updated:
        with dry_runs.on(Engine.CPU):
            targets = results or overwritten
            placeholders.fill(packet, arguments, [native.to_host(t) if id(t) in fresh else None for t in targets])
    return returned


def _edit_plan(name: str, plan: plans.Plan) -> None:
    def without_values(*args: Any, **kwargs: Any) -> Any:
        if dry_runs.any_open() and not all(tensor.is_cpu for tensor in _flat(args)) and dry_runs.of_call(args):
            return dry_runs.issue(name, *args, **kwargs)
        return _answer(name, args, kwargs)

    plan.without_values = without_values
    if plan.outline:
        plan.outline = functools.partial(remembered.outline, name, plan.outline)


def _touches_values(name: str) -> bool:
    if not name.startswith("aten::") or name.partition(".")[0] in _ABOUT_STORAGE:
        return False
    return not any(result.alias_info and not result.alias_info.is_write for result in find_schema(name).returns)


def start(kept_elements: int) -> None:
    """From now on, tensors with that many elements have no values."""
    absence.kept_elements = kept_elements
    plans.planner(_edit_plan)
    with_kernels = torch._C._dispatch_get_registrations_for_dispatch_key("CPU")
    native.drop_large_values(kept_elements, [*filter(_touches_values, with_kernels), *_ALSO_ON_HOST])
