"""Operators that have no kernel on the chip: they run on the CPU with a warning, or not at all."""

import functools
import os
from collections.abc import Iterator

import torch

from npusim.device.calls import Arguments
from npusim.device.plans import Check
from npusim.ops.aten import support
from npusim.ops.aten.rules import detours
from npusim.ops.aten.stand_ins import STAND_INS
from npusim.ops.registry import OPERATORS
from npusim.rules.proof import Proof
from npusim.rules.rule import Rule
from npusim.target.errors import Code

FORBIDDING_VARIABLE = "TORCH_NPU_FALLBACK_CPU_DISABLE"
_SOURCE = "pytorch:torch_npu/csrc/aten/VariableFallbackKernel.cpp"

FALLBACK = Rule(
    "cpu-fallback",
    "an operator with no kernel on the chip copies its tensors to the CPU and back",
    "Keep it out of hot loops, or write it with operators that the chip has.",
    _SOURCE,
    severity="warning",
    proof="torch.<<frexp|exp>>(f32(4))",
)
FORBIDDEN_FALLBACK = Rule(
    "cpu-fallback-disabled",
    f"with `{FORBIDDING_VARIABLE}=1`, an operator that would fall back to the CPU fails",
    f"Call it on .cpu() tensors, or unset {FORBIDDING_VARIABLE}.",
    "pytorch:torch_npu/csrc/framework/utils/CpuFallbackUtils.h",
    code=(Code.NOT_SUPPORT, "OPS"),
    proof=Proof("torch.frexp(f32(4))", env="TORCH_NPU_FALLBACK_CPU_DISABLE=<<1|0>>"),
)
UNSUPPORTED = Rule(
    "unsupported-operator",
    "an operator with a kernel neither on the chip nor on the CPU fails",
    "It belongs to another backend, such as CUDA. Call the portable function that it serves.",
    _SOURCE,
    error=NotImplementedError,
    code=(Code.NOT_SUPPORT, "OPS"),
    proof="""
        torch.<<cudnn_grid_sampler(f32(1, 1, 2, 2), f32(1, 2, 2, 2))|grid_sampler(f32(1, 1, 2, 2), f32(1, 2, 2, 2), 0,
            0, True)>>
    """,
)


def _reported_name(name: str) -> str:
    """A structured operator reaches the fallback as its `out=` overload."""
    if "structured" not in support.traits(name):
        return name
    packet, _, overload = name.partition(".")
    prefix = packet.removesuffix("_") + "."
    outs = [found for found in support.having("fallback") if found.startswith(prefix)]
    outs = [found for found in outs if "structured" not in support.traits(found)]
    return next((found for found in outs if found.startswith(prefix + overload)), outs[0] if outs else name)


def _fall_back(name: str, arguments: Arguments) -> None:
    if detours.under_way():
        return
    if os.environ.get(FORBIDDING_VARIABLE) == "1" and FORBIDDEN_FALLBACK.active:
        message = (
            f"The operator '{name}' would run on the CPU, but CPU fallback is disabled by {FORBIDDING_VARIABLE}=1."
        )
        FORBIDDEN_FALLBACK.broken(message, name)
    else:
        FALLBACK.broken(
            f"CAUTION: The operator '{name}' is not currently supported on the NPU backend and will fall back to run "
            "on the CPU.",
            name,
        )


def _refuse(name: str, arguments: Arguments) -> None:
    UNSUPPORTED.broken(f"The operator '{name}' is not currently supported on the NPU backend, nor on the CPU.", name)


def checks(name: str) -> Iterator[Check]:
    traits = support.traits(name)
    is_foreign = not name.startswith(("aten::", "npusim::")) and name not in OPERATORS
    if name in detours.OPERATORS or not (is_foreign or traits & {"fallback", "unsupported"}):
        return
    if torch._C._dispatch_has_computed_kernel_for_dispatch_key(name, "CPU"):
        if "unsupported" not in traits and (FALLBACK.active or FORBIDDEN_FALLBACK.active):
            yield Check(functools.partial(_fall_back, _reported_name(name)), always=True)
    elif name not in STAND_INS:
        yield Check(functools.partial(_refuse, name), always=True)
