"""Operators that refuse a tensor in a private storage format, such as FRACTAL_NZ."""

import functools

from npusim.aten import support
from npusim.chips import ONLY_950
from npusim.core.plans import Arguments, Judge, Plan, planner
from npusim.errors import Code
from npusim.rules.rule import Rule

_CURE = "Convert it first: torch_npu.npu_format_cast(x, torch_npu.Format.ND)."
_GENERATOR = "op-plugin:torchnpugen/gen.py"

REFUSED = Rule(
    "private-format",
    "an operator that has only an aclnn kernel refuses a tensor in a private format",
    _CURE,
    _GENERATOR,
    code=(Code.NOT_SUPPORT, "PTA"),
)
NO_OLDER_KERNEL = Rule(
    "private-format-950",
    "only matrix products take a tensor in a private format, as the chip lacks the older kernels that serve the rest",
    _CURE,
    _GENERATOR,
    ONLY_950,
    code=(Code.NOT_SUPPORT, "PTA"),
)


def _refuse(rule: Rule, message: str, name: str, arguments: Arguments) -> None:
    operator = name.removeprefix("aten::").partition(".")[0]
    rule.broken(f"{message} operator {operator} do not support internal format.", operator)


@planner
def _plan_private_formats(name: str, plan: Plan) -> None:
    traits = support.traits(name)
    if "refuses-private" in traits:
        rule, opening = REFUSED, "Current"
    elif "private-by-aclop" in traits:
        rule, opening = NO_OLDER_KERNEL, "Current device only support aclnn operator, and current"
    else:
        return
    if rule.active:
        plan.judges.append(Judge(functools.partial(_refuse, rule, opening, name), private_formats=True))
