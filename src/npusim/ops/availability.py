"""Operators and dtypes that a chip lacks by upstream's code, or may lack by its tables."""

import functools
from collections.abc import Iterator

import torch

from npusim.device.calls import Arguments, tensors_in
from npusim.device.plans import Check
from npusim.numerics.dtypes import FLOATS
from npusim.ops import cann, listings
from npusim.ops.aten import support
from npusim.ops.limits import page
from npusim.ops.registry import OPERATORS, Operator
from npusim.rules.proof import Proof
from npusim.rules.rule import Rule
from npusim.rules.sources import url_of
from npusim.target import machine
from npusim.target.chips import ONLY_950, Family
from npusim.target.errors import Code

NO_ACLNN_KERNEL = Rule(
    "aclop-only",
    "an operator that has only one of CANN's older (aclop) kernels fails, as the chip has none of those",
    "Write it with other operators, or do this step on the CPU.",
    "op-plugin:torchnpugen/gen.py",
    ONLY_950,
    code=(Code.NOT_SUPPORT, "PTA"),
    proof=Proof("torch_npu.npu_broadcast(f16(1, 4), [2, 4])", chip="<<950|910B>>"),
)
NOT_LISTED = Rule(
    "not-listed",
    "upstream's page for an operator, or its table of torch's API, does not list the operator for the chip",
    "It may work all the same, so try it on a card first.",
    page("npu_moe_gating_top_k"),
    severity="warning",
    report_only=True,
    proof=Proof("torch_npu.npu_moe_gating_top_k(f16(2, 8), 2)", chip="<<310P|910B>>", watched=True),
)
NO_BFLOAT16 = Rule(
    "bfloat16-operand",
    "the fused operators take no bfloat16 on a chip that has none",
    "Use float16.",
    page("npu_add_rms_norm"),
    (Family.GEN1, Family.P310),
    code=cann.CALL_FAILED,
    proof="torch_npu.npu_rms_norm(*<<(bf16(2, 64), bf16(64))|(f16(2, 64), f16(64))>>)",
)


def _refuse_bfloat16(declared: Operator, arguments: Arguments) -> None:
    name = next((name for name, value in arguments.items() for t in tensors_in(value) if t.dtype == torch.bfloat16), "")
    if name:
        others = [dtype for dtype in declared.dtypes.get(name, FLOATS) if dtype != torch.bfloat16]
        NO_BFLOAT16.broken(cann.wrong_dtype(declared.kernel, name, torch.bfloat16, others), declared.name)


def _report(rule: Rule, message: str, operator: str, arguments: Arguments) -> None:
    rule.broken(message, operator)


def checks(name: str) -> Iterator[Check]:
    chip, operator = machine.chip(), name.partition("::")[2].partition(".")[0]
    if name in OPERATORS and chip.family not in OPERATORS[name].chips:
        return  # it has a refusal of its own
    if NO_BFLOAT16.active and name in OPERATORS and OPERATORS[name].kernel:
        yield Check(functools.partial(_refuse_bfloat16, OPERATORS[name]), dtypes=(torch.bfloat16,))
    if NO_ACLNN_KERNEL.active and "aclop-only" in support.traits(name):
        rule = NO_ACLNN_KERNEL
        message = (
            f"Current device only support aclnn operator, but current operator {operator} do not have aclnn "
            "implementation"
        )
    elif NOT_LISTED.active and chip.family in (listing := listings.of(name)).unlisted:
        rule = NOT_LISTED
        message = f"{operator} is not listed as supported on the {chip.family.value}: {url_of(listing.source)}"
    else:
        return
    yield Check(functools.partial(_report, rule, message, operator), always=True)
