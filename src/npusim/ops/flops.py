"""Asks what each call costs, while someone wants to know: upstream's `FlopsCounter`, or the clock of `npusim size`.

The counter has upstream's operators and formulas (pytorch:torch_npu/csrc/flopcount/FlopCounter.cpp).
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from npusim.device.calls import Arguments
from npusim.device.plans import Plan, replan
from npusim.ops.costs.calls import Cost, costing


@dataclass
class Counts:
    enabled: bool = False
    paused: bool = False
    recorded: int = 0  # while not paused
    traversed: int = 0


counts = Counts()

# Each is given the operator's name, and the call's arguments, results and cost.
Listener = Callable[[str, Arguments, Sequence[Any], Cost], None]
_listeners: list[Listener] = []


def enable(enabled: bool) -> None:
    counts.enabled = enabled
    replan()


def listen(listener: Listener, enabled: bool = True) -> None:
    _listeners.append(listener) if enabled else _listeners.remove(listener)
    replan()


def _attention(passes: int, arguments: Arguments) -> int:
    """Half the dense count, whatever the mask: upstream takes attention to be causal."""
    query, key, value, layout = (arguments[name] for name in ("query", "key", "value", "input_layout"))
    keys = len(key) // max(len(arguments["actual_seq_kvlen"]), 1) if layout == "TND" else key.shape[layout.index("S")]
    outputs = query.numel() * value.shape[-1] // key.shape[-1]
    return passes * keys * (query.numel() + outputs)


# What upstream counts, with its formula where that is not the exact one.
_COUNTED: dict[str, Callable[[Arguments], int] | None] = {
    **dict.fromkeys(("aten::mm", "aten::bmm", "aten::addmm", "aten::addmm_", "aten::baddbmm", "aten::baddbmm_")),
    **dict.fromkeys(("aten::convolution", "aten::convolution_backward")),
    **dict.fromkeys(("npu::npu_mm_all_reduce_base", "npu::npu_mm_reduce_scatter_base", "npu::npu_all_gather_base_mm")),
    **{f"npu::npu_fusion_attention{form}": functools.partial(_attention, 1) for form in ("", "_v2", "_v3")},
    **{f"npu::npu_fusion_attention_grad{form}": functools.partial(_attention, 2) for form in ("", "_v2", "_v3")},
}


def _meter(name: str, arguments: Arguments, results: Sequence[Any]) -> None:
    if (operator := costing(name)).is_view:
        return
    cost, packet = operator.cost(arguments, results), name.partition(".")[0]
    if counts.enabled and packet in _COUNTED:
        operations = formula(arguments) if (formula := _COUNTED[packet]) else cost.operations
        counts.traversed += operations
        counts.recorded += 0 if counts.paused else operations
    for listener in _listeners:
        listener(name, arguments, results, cost)


def edit_plan(name: str, plan: Plan) -> None:
    if _listeners or (counts.enabled and name.partition(".")[0] in _COUNTED):
        plan.meter = functools.partial(_meter, name)
