"""How the boxed kernel treats each operator. The core asks once an operator, so its hot path never enters Python."""

import functools
import re
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any

import torch

from npusim.device.calls import Arguments, find_schema
from npusim.device.core import native, private_library
from npusim.device.recipes import Repeatable
from npusim.target.dtype_numbers import DTYPE_NAMES


class DeviceCheck(IntEnum):
    NONE = 0  # tensors may be anywhere
    SCALARS = 1  # a CPU tensor is taken as a read-only scalar if it has no dimensions
    STRICT = 2


@dataclass
class Check:
    """A function that sees a call's arguments by name, as device tensors, before it runs, if any trigger fires."""

    inspect: Callable[[Arguments], None]
    always: bool = False
    dtypes: Iterable[torch.dtype] = ()  # of a tensor (not a wrapped Python number) or of a dtype argument
    dtypes_of: Container[str] | None = None  # the arguments that `dtypes` is about, if not all
    channels_last: bool = False  # as the `memory_format` argument
    above_rank: int | None = None
    internal_formats: bool = False
    inside_composites: bool = False  # also see the parts of an operator that the chip runs whole
    mixed_dtypes: bool = False  # among the tensors
    host_scalars: tuple[str, ...] = ()  # a CPU tensor with no dimensions, in one of these arguments


@dataclass
class Plan:
    device_check: DeviceCheck = DeviceCheck.SCALARS
    host_arguments: tuple[str, ...] = ()  # exempt from the device check
    may_leave_card: bool = False  # torch's own kernel takes a first argument that is not all on one card
    hidden_writes: tuple[str, ...] = ()  # written although the schema does not say so
    host_results: tuple[int, ...] = ()  # positions of the results that stay on the CPU
    contiguous_results: bool = False
    fresh_results: bool = False  # copy a result that aliases an argument which is only read; bump written versions
    saturate: bool = False  # clamp float16 overflow in results, and turn NaN into 0
    checks: list[Check] = field(default_factory=list)

    # A stand-in replaces the CPU kernel and takes its arguments: always, or only for some dtypes and matrix sizes.
    stand_in: Callable[..., Any] | None = None
    stand_in_dtypes: Iterable[torch.dtype] | None = None
    stand_in_min_extent: int = 0  # of the last two dimensions of every matrix argument
    # Tried when the kernel raises. If it raises too, the first error stands.
    rescue: Callable[..., Any] | None = None
    rescues_float32: bool = False  # also when the call has no other dtype
    # Of a composite: its stand-in only chooses among other operators, which are checked. Traced tensors go its way too.
    stand_in_routes: bool = False

    # In a dry run, the first takes the call on device tensors, and the second replaces the kernel on Meta twins.
    without_values: Callable[..., Any] | None = None
    outline: Callable[..., Any] | None = None
    outline_is_final: bool = False  # its errors are refusals, where otherwise the CPU's kernel is asked

    meter: Callable[[Arguments, Sequence[Any]], None] | None = None  # sees each call's arguments and results afterwards

    judges = property(lambda self: self.checks)  # their released name


# Both take an operator's name, such as `aten::add.Tensor` or `aten::relu`. Start-up fills the two lists.
CheckSource = Callable[[str], Iterable[Check]]
Planner = Callable[[str, Plan], None]
check_sources: list[CheckSource] = []
planners: list[Planner] = []

_DTYPES = {number: getattr(torch, name) for number, name in DTYPE_NAMES.items()}
_plans: dict[str, Plan] = {}
_NO_RANK_LIMIT = 1 << 20
_HOST_SCALAR = 1 << 62
_CHANNELS_LAST = {2: torch.channels_last, 3: torch.channels_last_3d}
_ENUMS: dict[str, Mapping[int, Any]] = {
    "ScalarType": _DTYPES,
    "MemoryFormat": {0: torch.contiguous_format, 1: torch.preserve_format, **_CHANNELS_LAST},
}
_DTYPE_BITS = {dtype: 1 << number for number, dtype in _DTYPES.items()}


def planner(function: Planner) -> Planner:
    """Let a program's own `function(name, plan)` edit each plan, after npusim has made it."""
    planners.append(function)
    replan()
    return function


def replan() -> None:
    """Have every plan made again on its operator's next call."""
    native.replan()
    _unconditional_checks.cache_clear()


@functools.cache
def _decoders(name: str) -> dict[str, Mapping[int, Any] | None]:
    """For each argument, the table that turns the core's number for it into a torch object, if it needs one."""
    types = {argument.name: str(argument.real_type) for argument in find_schema(name).arguments}
    return {key: _ENUMS.get(kind.removeprefix("Optional[").removesuffix("]")) for key, kind in types.items()}


def _mask(dtypes: Iterable[torch.dtype]) -> int:
    return sum({_DTYPE_BITS[dtype] for dtype in dtypes})


def _checked(checks: list[Check], argument: str) -> int:
    """The dtypes, or memory formats, of one argument that send a call to the checks, as a mask."""
    if argument == "memory_format":
        return sum(1 << number for number in _CHANNELS_LAST) * any(check.channels_last for check in checks)
    watching = (check for check in checks if check.dtypes_of is None or argument in check.dtypes_of)
    host_scalar = _HOST_SCALAR * any(argument in check.host_scalars for check in checks)
    return _mask(dtype for check in watching for dtype in check.dtypes) | host_scalar


def plan_of(name: str) -> Plan:
    """Of an operator that is being called."""
    return _plans[name]


@functools.cache
def declare_proxy(name: str, role: str) -> str:
    """Declare an operator with `name`'s signature that calls the Python function in the plan's field `role`."""

    def kernel(*args: Any, **kwargs: Any) -> Any:
        with torch._C.DisableTorchFunction():  # a default device must not reach the function's own factories
            return getattr(_plans[name], role)(*args, **kwargs)

    proxy = f"{role}_{name.replace('::', '_').replace('.', '__')}"
    schema = re.sub(r"\(\$(\d+)! -> \)", r"(_\1!)", str(find_schema(name)))  # torch cannot read its form of `Tensor!`
    private_library.define(proxy + schema[schema.index("(") :])
    private_library.impl(proxy, "CPU", kernel)
    return f"npusim::{proxy}"


def _stand_in_operator(name: str, stand_in: Callable[..., Any] | None) -> str | None:
    """The core calls one that is an operator itself without entering Python."""
    if isinstance(stand_in, torch._ops.OpOverload):
        return stand_in.name()
    return declare_proxy(name, "stand_in") if stand_in else None


def make_plan(name: str) -> tuple[tuple[str, Any], ...]:
    plan = Plan(checks=[check for source in check_sources for check in source(name)])
    for edit in planners:
        edit(name, plan)
    _plans[name] = plan
    ranks = [check.above_rank for check in plan.checks if check.above_rank is not None]
    answer = {
        "device_check": int(plan.device_check),
        "host_arguments": tuple(plan.host_arguments),
        "may_leave_card": plan.may_leave_card,
        "hidden_writes": tuple(plan.hidden_writes),
        "host_results": sum(1 << position for position in plan.host_results),
        "contiguous_results": plan.contiguous_results,
        "fresh_results": plan.fresh_results,
        "saturate": plan.saturate,
        "metered": plan.meter is not None,
        "check_always": any(check.always for check in plan.checks),
        "checked": tuple(_checked(plan.checks, argument.name) for argument in find_schema(name).arguments),
        "check_above_rank": min(ranks, default=_NO_RANK_LIMIT),
        "check_internal_formats": any(check.internal_formats for check in plan.checks),
        "stand_in": _stand_in_operator(name, plan.stand_in),
        "check_mixed_dtypes": any(check.mixed_dtypes for check in plan.checks),
        "repeatable": isinstance(plan.stand_in, Repeatable),
        "stand_in_dtypes": -1 if plan.stand_in_dtypes is None else _mask(plan.stand_in_dtypes),
        "stand_in_min_extent": plan.stand_in_min_extent,
        "stand_in_routes": plan.stand_in_routes,
        "rescues_float32": plan.rescues_float32,
        "has_rescue": plan.rescue is not None,
    }
    return tuple(answer.items())


def run_checks(
    name: str, inside_composite: bool, dtypes: int, rank: int, has_internal_format: bool, *values: Any
) -> None:
    arguments = {
        key: table.get(value, value) if table else value for (key, table), value in zip(_decoders(name).items(), values)
    }
    for check in _plans[name].checks:
        if (check.inside_composites or not inside_composite) and (
            check.always
            or dtypes & _mask(check.dtypes)
            or (check.above_rank is not None and rank > check.above_rank)
            or (check.channels_last and arguments.get("memory_format") in _CHANNELS_LAST.values())
            or (check.internal_formats and has_internal_format)
            or (check.mixed_dtypes and dtypes.bit_count() > 1)
            or any(getattr(arguments[key], "is_cpu", False) for key in check.host_scalars)
        ):
            check.inspect(arguments)


def run_meter(name: str, *values: Any) -> None:
    names = _decoders(name)
    if meter := _plans[name].meter:  # another thread may have stopped the count meanwhile
        meter(dict(zip(names, values)), values[len(names) :])


@functools.cache
def _unconditional_checks(name: str) -> list[Check]:
    return [check for source in check_sources for check in source(name) if check.always]


def check_host_code(name: str, arguments: Arguments) -> None:
    """For an operator that reaches device memory without the core's kernel."""
    for check in _unconditional_checks(name):
        check.inspect(arguments)
