"""Operators that refuse a tensor in an internal format, such as FRACTAL_NZ."""

import functools
from collections.abc import Iterator

from npusim.device.calls import Arguments
from npusim.device.plans import Check
from npusim.ops.aten import support
from npusim.rules.rule import Rule
from npusim.target.chips import ONLY_950
from npusim.target.errors import Code

_CURE = "Convert it first: torch_npu.npu_format_cast(x, torch_npu.Format.ND)."
_GENERATOR = "op-plugin:torchnpugen/gen.py"

REFUSED = Rule(
    "private-format",
    "an operator that has only an aclnn kernel refuses a tensor in an internal format",
    _CURE,
    _GENERATOR,
    code=(Code.NOT_SUPPORT, "PTA"),
    proof="""
        x = <<nz(f16(16, 16))|f16(16, 16)>>
        torch.nansum(x)
    """,
)
NO_OLDER_KERNEL = Rule(
    "private-format-950",
    "only matrix products take a tensor in an internal format, as the chip lacks the older kernels that serve the rest",
    _CURE,
    _GENERATOR,
    ONLY_950,
    code=(Code.NOT_SUPPORT, "PTA"),
    proof="""
        x = torch_npu.npu_format_cast(f16(16, 16), <<29|2>>)
        x + x
    """,
)


def _refuse(rule: Rule, message: str, name: str, arguments: Arguments) -> None:
    operator = name.removeprefix("aten::").partition(".")[0]
    rule.broken(f"{message} operator {operator} do not support internal format.", operator)


def checks(name: str) -> Iterator[Check]:
    traits = support.traits(name)
    if "refuses-internal" in traits:
        rule, opening = REFUSED, "Current"
    elif "internal-by-aclop" in traits:
        rule, opening = NO_OLDER_KERNEL, "Current device only support aclnn operator, and current"
    else:
        return
    if rule.active:
        yield Check(functools.partial(_refuse, rule, opening, name), internal_formats=True)
