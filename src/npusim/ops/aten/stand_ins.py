"""The decorator for ATen operators that the chip has and the CPU lacks, or runs differently."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch

from npusim.device.plans import Plan
from npusim.ops.registry import write_into

Function = TypeVar("Function", bound=Callable[..., Any])

STAND_INS: dict[str, Callable[..., Any]] = {}


def stand_in(*overloads: str) -> Callable[[Function], Function]:
    """Run the decorated function on CPU twins in place of the CPU kernel of these overloads (`mm.dtype`)."""

    def register(function: Function) -> Function:
        STAND_INS.update({f"aten::{overload}": function for overload in overloads})
        return function

    return register


def edit_plan(name: str, plan: Plan) -> None:
    def run(*args: Any, out: torch.Tensor | None = None, **kwargs: Any) -> Any:
        result = STAND_INS[name](*args, **kwargs)
        return result if out is None else write_into(out, result)

    if name in STAND_INS:
        plan.stand_in = run
