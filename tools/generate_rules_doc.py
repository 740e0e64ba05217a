"""Write docs/rules.md from the rules themselves. With --check, only say whether it is up to date."""

import textwrap
from collections.abc import Iterable

from pages import cell, publish, table

import torch_npu  # noqa: F401
from npusim.integration.catalogue import every_rule
from npusim.numerics.dtypes import short_name
from npusim.ops.aten import support
from npusim.ops.aten.rules import detours, kernels
from npusim.ops.registry import OPERATORS
from npusim.rules.rule import Rule
from npusim.rules.sources import url_of
from npusim.target.chips import ALL_CHIPS, Family

PREFACE = """\
# Rules

<!-- Written by tools/generate_rules_doc.py. Change the rules, then run it. -->

A rule is one thing that a chip refuses or warns about. Rules are on by default. Breaking one gives the chip's
exception or warning, then a line with the usual fix and the rule's id. `npusim check` records it and carries on.

Every rule links to its public source. None has been tried on a real chip, and what no source records is not refused.

## Turning rules off

A CANN release may lift a limit. With its rule off, the call gives the CPU's answer.

| to turn off | use |
|---|---|
| some rules, for one run | `npusim run --disable ID`, `pytest --npu-disable ID`, or `NPUSIM_DISABLE=ID,ID` |
| some rules, for a project | `disable = ["index.dtype", "rank-limit"]` under `[tool.npusim]` in pyproject.toml |
| every rule | `NPUSIM_RULES=off` |
"""

KERNELS_PREFACE = """\
Each row is the check that one of CANN's aclnn kernels makes of its operands, and covers the operator's in-place and
`out=` forms. A dtype counts as refused only if both CANN 9.0.0 and its development branch of August 2026 refuse it,
and `torch_npu` neither lists it as verified nor serves it by another route.

- A call passes if its operands promote to an accepted dtype, if it names a `dtype=`, or if an operand is empty.
- With JIT compile on (the default on 910A and 310P), or an internal format, an older kernel serves most calls, and
  these rules do not apply. No lists are public for those kernels or for the 310B.
- The last chip columns give the difference from the first. `?` means no rule for that chip.
- Rank 8 marks the kernels to which `rank-limit` applies.

| word | dtypes |
|---|---|
"""


def linked_id(rule: Rule) -> str:
    return f"[`{rule.id}`]({url_of(rule.source)})"


def rule_table(rules: Iterable[Rule]) -> str:
    def row(rule: Rule) -> list[str]:
        chips = "all" if set(rule.chips) == set(ALL_CHIPS) else ", ".join(family.value for family in rule.chips)
        return [linked_id(rule), chips, rule.severity, cell(rule.summary), cell(rule.cure)]

    return table(("rule", "chips", "severity", "what happens", "fix"), map(row, rules))


def kernel_table() -> str:
    def row(kernel: kernels.Kernel) -> list[str]:
        columns = [column.replace("=", "same") for column in kernel.columns]
        return [linked_id(kernel.rule), kernel.name, "8" * kernel.limits_rank, *columns]

    words = (f"| {word} | {', '.join(map(short_name, kernels.parse_dtypes(word)))} |\n" for word in kernels.GROUPS)
    others = "| f64, bf16, i32, u8, c64, e4m3, ... | float64, bfloat16, int32, uint8, complex64, float8_e4m3fn, ... |\n"
    families = (Family.GEN1, Family.P310, Family.A5)
    heading = ("rule", "kernel", "rank", "910B and 910_93 accept", *(family.value for family in families))
    return f"{KERNELS_PREFACE}{''.join(words)}{others}\n{table(heading, map(row, kernels.KERNELS))}"


def fallback_list() -> str:
    names = [name.removeprefix("aten::") for name in support.having("fallback") if name not in detours.OPERATORS]
    return (
        "`cpu-fallback` applies to another package's operator that has only a CPU kernel, and to these ATen overloads."
        f"\n\n```text\n{textwrap.fill(' '.join(sorted(names)), 120)}\n```\n"
    )


def render() -> str:
    of_kernels = {kernel.rule.id for kernel in kernels.KERNELS}
    rules = [rule for rule_id, rule in sorted(every_rule().items()) if rule_id not in of_kernels]
    fused_names = {declared.name for declared in OPERATORS.values()}
    fused = [rule for rule in rules if rule.id.partition(".")[0] in fused_names]
    sections = {
        "General rules": rule_table(rule for rule in rules if "." not in rule.id),
        "Dtypes of ATen operators": kernel_table(),
        "Operators that fall back to the CPU": fallback_list(),
        "Limits of the fused operators": rule_table(fused),
        "Collectives, graphs and other families": rule_table(r for r in rules if "." in r.id and r not in fused),
    }
    return "\n".join([PREFACE, *(f"## {title}\n\n{body}" for title, body in sections.items())])


if __name__ == "__main__":
    publish("rules.md", render())
