"""The decorator for ATen operators that the chip has and the CPU lacks, or runs differently."""

from collections.abc import Callable
from typing import Any, TypeVar

from npusim.core.plans import Plan, planner

Function = TypeVar("Function", bound=Callable[..., Any])

STAND_INS: dict[str, Callable[..., Any]] = {}


def stand_in(*overloads: str) -> Callable[[Function], Function]:
    """Run the decorated function on CPU twins in place of the CPU kernel of these overloads (`mm.dtype`)."""

    def register(function: Function) -> Function:
        STAND_INS.update({f"aten::{overload}": function for overload in overloads})
        return function

    return register


@planner
def _plan_stand_in(name: str, plan: Plan) -> None:
    if name in STAND_INS:
        plan.stand_in = STAND_INS[name]
