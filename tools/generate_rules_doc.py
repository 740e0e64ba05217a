"""Write docs/rules/ from the rules themselves. With --check, only say whether it is up to date."""

import collections
import textwrap
from collections.abc import Iterable

import torch
from generate_operators_doc import title_of
from pages import cell, publish_folder, table

from npusim.integration.catalogue import every_rule
from npusim.numerics.dtypes import short_name
from npusim.ops.aten import support
from npusim.ops.aten.rules import detours, kernels
from npusim.ops.registry import OPERATORS
from npusim.rules.rule import Rule
from npusim.rules.sources import Evidence, citation_of, evidence_of
from npusim.target import releases
from npusim.target.chips import Family
from npusim.tools.explain import messages
from npusim.tools.explain.article import chips_text

NOTICE = "<!-- Written by tools/generate_rules_doc.py. Change the rules, then run `make docs`. -->"
GUIDE = "[The guide](../rules.md) says what a rule is. `npusim explain RULE` adds a program that breaks it."
KERNELS_PREFACE = """\
Each row is the check that one of CANN's aclnn kernels makes of its operands, and covers the operator's in-place and
`out=` forms. A refusal reads `call aclnnX failed, error code is 161002`, then `EZ1001: Tensor self not implemented for
DT_DOUBLE, should be in dtype support list [...]`. The fix is to cast, or to do the step on the CPU.

- A call passes if its operands promote to an accepted dtype, if it names a `dtype=`, or if an operand is empty.
- With JIT compile on (the default on 910A and 310P), or an internal format, an older kernel serves most calls, and
  these rules do not apply. No lists are public for those kernels or for the 310B.
- The last chip columns give the difference from the first. `?` means no rule for that chip.
- Rank 8 marks the kernels to which `rank-limit` applies.

| word | dtypes |
|---|---|
"""

# A rule that is not named after a custom operator goes to the page of the first word of its id.
PAGES = {
    **dict.fromkeys(("moe_distribute", "sequence_mm", "alltoallv_gmm", "all_to_all_mm"), "collective"),
    **{"quant_matmul": "quant", "atb": "attention", "capture": "graphs", "hccl": "hccl", "triton": "triton"},
}
TITLES = {
    "general": "General rules",
    "aten": "ATen operators",
    "aten-dtypes": "Dtypes of ATen operators",
    "hccl": "Collectives",
    "graphs": "Graph capture",
    "triton": "Triton kernels",
}


def page_of(rule: Rule, families: dict[str, str]) -> str:
    name, dot, _ = rule.id.partition(".")
    known = families.get(name) or PAGES.get(name) or PAGES.get(name.partition("-")[0])
    return known or ("aten" if dot and hasattr(torch.ops.aten, name) else "general")


def evidence(rule: Rule) -> str:
    def cited(source: str) -> str:
        kind, place = evidence_of(source).value, citation_of(source)
        return f"{kind}: `{place}`" if place == source else f"[{kind}]({place})"

    return "; for other chips, ".join(map(cited, (rule.source, *rule.further_sources)))


def rule_table(rules: Iterable[Rule]) -> str:
    def row(rule: Rule) -> list[str]:
        when = f"; {releases.describe(rule.releases)}" * (rule.releases != releases.ALL_RELEASES)
        message, told = messages.table().get(rule.id, ""), cell(rule.summary)
        if message and rule.summary.replace("`", "")[:40] not in message:
            told += f"<br>*Reads:* {cell(textwrap.shorten(message, 240, placeholder=' ...'))}"
        where = f"{rule.severity} on {chips_text(rule.chips)}{when}"
        return [f"`{rule.id}`", where, told, cell(rule.cure), evidence(rule)]

    return table(("rule", "where", "what happens", "fix", "evidence"), map(row, rules))


def kernel_table() -> str:
    def row(kernel: kernels.Kernel) -> list[str]:
        columns = [column.replace("=", "same") for column in kernel.columns]
        return [f"`{kernel.rule.id}`", kernel.name, "8" * kernel.limits_rank, *columns, evidence(kernel.rule)]

    words = (f"| {word} | {', '.join(map(short_name, kernels.parse_dtypes(word)))} |\n" for word in kernels.GROUPS)
    others = "| f64, bf16, i32, u8, c64, e4m3, ... | float64, bfloat16, int32, uint8, complex64, float8_e4m3fn, ... |\n"
    families = (family.value for family in (Family.GEN1, Family.P310, Family.A5))
    heading = ("rule", "kernel", "rank", "910B and 910_93 accept", *families, "evidence")
    return f"{KERNELS_PREFACE}{''.join(words)}{others}\n{table(heading, map(row, kernels.KERNELS))}"


def fallback_list() -> str:
    names = [name.removeprefix("aten::") for name in support.having("fallback") if name not in detours.OPERATORS]
    return (
        "## Operators that fall back to the CPU\n\n"
        "`cpu-fallback` applies to another package's operator that has only a CPU kernel, and to these ATen overloads."
        f"\n\n```text\n{textwrap.fill(' '.join(sorted(names)), 120)}\n```\n"
    )


def render() -> dict[str, str]:
    """The text of each page, by its file's name."""
    rules = every_rule()
    families = {declared.name: declared.family for declared in OPERATORS.values()}
    of_kernels = {kernel.rule.id for kernel in kernels.KERNELS}
    pages: dict[str, list[Rule]] = {name: [] for name in TITLES}
    for rule_id, rule in sorted(rules.items()):
        pages.setdefault("aten-dtypes" if rule_id in of_kernels else page_of(rule, families), []).append(rule)
    titles = TITLES | {name: f"Custom operators: {title_of(name)}" for name in sorted(pages.keys() - TITLES.keys())}
    bodies = {name: kernel_table() if name == "aten-dtypes" else rule_table(pages[name]) for name in titles}
    bodies["aten"] += f"\n{fallback_list()}"
    counts = collections.Counter(evidence_of(rule.source) for rule in rules.values())
    families_table = table(("family", "rules"), ([f"[{t}]({n}.md)", str(len(pages[n]))] for n, t in titles.items()))
    evidence_table = table(("evidence", "rules"), ([kind.value, str(counts[kind])] for kind in Evidence))
    bodies["README"] = f"There are {len(rules):,} rules.\n\n{families_table}\n{evidence_table}"
    titles["README"] = "Reference of rules"
    return {f"{name}.md": f"# {titles[name]}\n\n{NOTICE}\n\n{GUIDE}\n\n{body}" for name, body in bodies.items()}


if __name__ == "__main__":
    publish_folder("rules", render())
