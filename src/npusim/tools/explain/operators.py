"""An operator's support and rules, by chip."""

import collections
import functools
import re
from collections.abc import Callable

import torch

from npusim.integration import catalogue
from npusim.numerics.dtypes import short_name
from npusim.ops import listings
from npusim.ops.aten import support
from npusim.ops.aten.rules.kernels import KERNELS
from npusim.ops.registry import OPERATORS
from npusim.rules.rule import Rule
from npusim.target.chips import Family
from npusim.tools.explain.article import facts, listing, wrapped

_PREFIXES = r"^(torch_npu\.(atb\.)?|torch\.(ops\.\w+\.|nn\.functional\.|Tensor\.|special\.)?|F\.|Tensor\.|\w+::)"
_SERVICE = {"kernel": "a kernel on the chip", "fallback": "copied to the CPU and back", "unsupported": "not supported"}


@functools.cache
def overloads() -> dict[str, list[str]]:
    """Qualified names, by the bare name of their operator."""
    catalogue.load_device()
    found = collections.defaultdict(list)
    for name in sorted({*OPERATORS, *(each for each in torch._C._dispatch_get_all_op_names() if "aten::" in each)}):
        found[name.partition("::")[2].partition(".")[0]].append(name)
    return dict(found)


def find(text: str) -> str | None:
    """From `npu_rms_norm`, `torch_npu.npu_rms_norm`, `aten::mm.out`, `F.gelu` or `torch.linalg.svd`."""
    name = re.sub(_PREFIXES, "", text).removesuffix("()")
    return next((each for each in (name.replace(".", "_"), name.partition(".")[0]) if each in overloads()), None)


def rules_of(name: str) -> list[Rule]:
    """Those named after it, those that name it, and those of its kernels."""
    of_kernels = {kernel.rule.id for kernel in KERNELS if set(kernel.operators) & set(overloads()[name])}
    return [
        rule
        for rule_id, rule in sorted(catalogue.every_rule().items())
        if rule_id in of_kernels or rule_id.startswith(f"{name}.") or f"`{name}`" in rule.summary
    ]


def _by_chip(describe: Callable[[Family], str]) -> list[str]:
    families = collections.defaultdict(list)
    for family in Family:
        families[describe(family)].append(family.value)
    return [line for text, names in families.items() for line in (f"  {', '.join(names)}", wrapped(text, indent=6))]


def _custom(names: list[str]) -> tuple[list[str], Callable[[Family], str]]:
    declared = [OPERATORS[name] for name in names]
    first, uncovered = declared[0], dict.fromkeys(name for each in declared for name in each.uncovered)
    gradient = next((each.gradient for each in declared if each.gradient not in (None, "none")), None)
    lines = [wrapped(first.description, indent=2), ""]
    lines += [line for each in declared for line in facts({"Schema": each.schema})]
    lines += facts(
        {
            "Gradient": "backward raises" if gradient == "error" else "yes" if gradient else "none",
            "Limits": first.limits,
            "Raises": f"npusim takes these only at their defaults: {', '.join(uncovered)}" * bool(uncovered),
        }
    )
    return lines, lambda family: "supported" if family in first.chips else "absent"


def _of_aten(names: list[str]) -> tuple[list[str], Callable[[Family], str]]:
    served = collections.defaultdict(list)
    for name in names:
        how = next((text for trait, text in _SERVICE.items() if trait in support.traits(name)), "decomposed by torch")
        served[how].append(name.removeprefix("aten::"))
    kernels = [kernel for kernel in KERNELS if set(kernel.operators) & set(names)]

    def describe(family: Family) -> str:
        known = (kernel for kernel in kernels if family in kernel.rule.chips)
        lists = (f"{kernel.name} takes {', '.join(map(short_name, kernel.accepted(family)))}" for kernel in known)
        return "; ".join(lists) or "no list of dtypes is known"

    return [wrapped(f"{how}: {', '.join(each)}", "  ", 4) for how, each in served.items()], describe


def of_operator(name: str) -> str:
    names, rules = overloads()[name], rules_of(name)
    custom = [each for each in names if each in OPERATORS]
    lines, support_on = _custom(custom) if custom else _of_aten(names)
    listed = listings.of((custom or names)[0])

    def describe(family: Family) -> str:
        state = support_on(family)
        if family in listed.unlisted and state != "absent":
            state = "not listed as supported" + f"; {state}" * (not custom)
        ids = [rule.id for rule in rules if family in rule.chips]
        return f"{state}. Rules: {', '.join(ids)}" if ids and state != "absent" else state

    lines = [(custom or names)[0].partition(".")[0], *lines, *facts({"Kernels": ", ".join(listed.kernels)})]
    lines += ["", "By chip", *_by_chip(describe), *["", "Rules", *listing(rules)] * bool(rules)]
    return "\n".join(lines) + "\n"
