"""The four ways in which a wrapper differs from the CPU's kernel. `NPUSIM_RULES=off` turns off every one.

`operators` are overloads, as in `"bmm bmm.out"`. A function that replaces a kernel gets it as its first argument.
"""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, Literal, TypeVar

import torch
from torch import Tensor

from npusim.device import formats, options
from npusim.device.calls import Arguments, call_by_name, find_overload, library, tensors_in
from npusim.device.plans import Check, Plan
from npusim.ops.aten import support
from npusim.ops.aten.rules import detours
from npusim.rules import switches
from npusim.rules.notices import warn_once
from npusim.rules.rule import Rule

Kernel = Callable[..., Any]
Function = TypeVar("Function", bound=Kernel)
_Key = torch._C.DispatchKey


@dataclass(frozen=True)
class Difference:
    kind: Literal["checks", "gives", "accepts", "replaces"]
    operators: tuple[str, ...]
    function: Kernel
    rule: Rule | None
    options: dict[str, Any] = field(default_factory=dict)
    with_jit: bool = False  # the older kernels, which JIT compile and internal formats bring in, do the same
    only_jit: bool = False

    def holds_for(self, name: str) -> bool:
        return self.with_jit or "aclnn-only" in support.traits(name)

    def applies(self, name: str) -> bool:
        is_on = self.rule.active if self.rule else not switches.all_off()
        if self.only_jit:
            return is_on and options.compiles_just_in_time()
        return is_on and (self.holds_for(name) or not options.compiles_just_in_time())


DIFFERENCES: dict[str, list[Difference]] = {}


def wrapper(name: str) -> str:
    """The source of the wrapper whose file begins with `name`."""
    return f"op-plugin:op_plugin/ops/opapi/{name}{'' if name.endswith('.cpp') else 'KernelNpuOpApi.cpp'}"


def _declare(kind: Any, operators: str, rule: Rule | None, settings: dict[str, Any]) -> Callable[[Function], Function]:
    def declare(function: Function) -> Function:
        names = tuple(f"aten::{overload}" for overload in operators.split())
        only_jit = settings.pop("only_jit", False)
        difference = Difference(kind, names, function, rule, settings, settings.pop("with_jit", only_jit), only_jit)
        for name in names:
            DIFFERENCES.setdefault(name, []).append(difference)
        return function

    return declare


def breaks(rule: Rule | None, operators: str, message: Kernel, **trigger: Any) -> None:
    """A refusal or a warning. `message` takes arguments by name, and gives a false value if the call is sound.

    `trigger` has the fields of a `Check`, and keeps sound calls out of Python. Without one, every call is seen.
    A warning that points to no fault has no rule.
    """
    _declare("checks", operators, rule, trigger)(message)


def gives(rule: Rule | None, operators: str, **settings: Any) -> Callable[[Function], Function]:
    """Other results than the CPU's, for every call or only for `dtypes=`. With `routes=True`, from other operators."""
    return _declare("gives", operators, rule, settings)


def accepts(operators: str, **settings: Any) -> Callable[[Function], Function]:
    """Tried when the CPU's kernel raises; with `float32=True`, also if the call has no other dtype."""
    return _declare("accepts", operators, None, settings)


def replaces(rule: Rule, operators: str, **settings: Any) -> Callable[[Function], Function]:
    """The operator together with its gradient: the function gets device tensors, and autograd records its calls."""
    return _declare("replaces", operators, rule, settings)


def _of(name: str, kind: str) -> list[Difference]:
    return [each for each in DIFFERENCES.get(name, ()) if each.kind == kind and each.applies(name)]


def _inspect(name: str, difference: Difference, arguments: Arguments) -> None:
    message = call_by_name(difference.function, arguments | {"arguments": arguments})
    if not message or detours.under_way():
        return
    if not difference.rule:
        return warn_once(message)
    on_card = (tensor for value in arguments.values() for tensor in tensors_in(value) if not tensor.is_cpu)
    if difference.holds_for(name) or not any(formats.is_internal(formats.format_of(tensor)) for tensor in on_card):
        difference.rule.broken(message, name.removeprefix("aten::").partition(".")[0])


def checks(name: str) -> Iterator[Check]:
    for difference in _of(name, "checks"):
        yield Check(functools.partial(_inspect, name, difference), **(difference.options or {"always": True}))


def _by_dtype(dtypes: Any, chosen: Kernel, other: Kernel, /, *args: Any, **kwargs: Any) -> Any:
    is_chosen = dtypes is None or any(isinstance(each, Tensor) and each.dtype in dtypes for each in args)
    return (chosen if is_chosen else other)(*args, **kwargs)


def _or_else(first: Kernel, second: Kernel, /, *args: Any, **kwargs: Any) -> Any:
    result = first(*args, **kwargs)
    return second(*args, **kwargs) if result is None else result


def _decomposed(name: str, key: Any, /, *args: Any, **kwargs: Any) -> Any:
    return find_overload(name)._op_dk(key, *args, **kwargs)


def edit_plan(name: str, plan: Plan) -> None:
    """This comes after the other planners, and wraps the stand-in, outline and rescue that they chose."""
    for difference in _of(name, "gives"):
        usual: Kernel = find_overload(name)
        if "whole" in support.traits(name):
            usual = functools.partial(_decomposed, name, _Key.CompositeImplicitAutograd)
        dtypes = difference.options.get("dtypes")
        if plan.outline:
            plan.outline = functools.partial(
                _by_dtype, dtypes, functools.partial(difference.function, usual), plan.outline
            )
        if plan.stand_in:
            usual, dtypes = functools.partial(_by_dtype, plan.stand_in_dtypes, plan.stand_in, usual), None
        plan.stand_in, plan.stand_in_dtypes = functools.partial(difference.function, usual), dtypes
        plan.stand_in_routes = difference.options.get("routes", False)
    for difference in _of(name, "accepts"):  # the function gives None for a call that the chip refuses too
        accept = functools.partial(difference.function, find_overload(name))
        plan.rescue = functools.partial(_or_else, accept, plan.rescue or find_overload(name))
        if plan.stand_in and not isinstance(plan.stand_in, torch._ops.OpOverload):  # it gets no rescue
            plan.stand_in = functools.partial(_or_else, accept, plan.stand_in)
        plan.rescues_float32 = difference.options.get("float32", False)


def _replacement(name: str, difference: Difference, usual: Kernel, /, *args: Any, **kwargs: Any) -> Any:
    return difference.function(usual, *args, **kwargs) if difference.applies(name) else usual(*args, **kwargs)


def register() -> None:
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    lenders = {
        "AutogradPrivateUse1": ("Autograd", "CompositeImplicitAutograd"),
        "PrivateUse1": ("CompositeExplicitAutograd", "CompositeImplicitAutograd"),  # otherwise the core's serves
    }
    for name, differences in DIFFERENCES.items():
        for difference in (each for each in differences if each.kind == "replaces"):
            for key, choices in lenders.items():
                if lender := next((choice for choice in choices if has_kernel(name, choice)), None):
                    usual = functools.partial(_decomposed, name, getattr(_Key, lender))
                    kernel = functools.partial(_replacement, name, difference, usual)
                    library("aten").impl(name.removeprefix("aten::"), kernel, key)
