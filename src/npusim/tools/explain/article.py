"""All that there is to say of one rule, as plain text for a terminal or a page."""

import shlex
import textwrap
from collections.abc import Iterable

from npusim.integration import catalogue
from npusim.rules.rule import Rule
from npusim.rules.sources import citation_of, evidence_of
from npusim.target import releases
from npusim.target.chips import ALL_CHIPS, DEFAULT_CHIP, Family, find_chip
from npusim.tools.explain import messages
from npusim.tools.proofs.derived import programs_of
from npusim.tools.proofs.programs import Program

WIDTH = 100


def chips_text(chips: Iterable[Family]) -> str:
    named = [family.value for family in ALL_CHIPS if family in chips]
    return "every chip" if len(named) == len(ALL_CHIPS) else ", ".join(named)


def wrapped(text: str, first: str = "", indent: int = 0) -> str:
    """After `first`, which is padded to the indent of the other lines. Links and names stay whole."""
    margins = {"initial_indent": first.ljust(indent), "subsequent_indent": " " * indent}
    return textwrap.fill(text, WIDTH, break_long_words=False, break_on_hyphens=False, **margins)  # type: ignore[arg-type]


def facts(labelled: dict[str, str]) -> list[str]:
    return [wrapped(text, f"  {label}", 12) for label, text in labelled.items() if text]


def _command(rule: Rule, program: Program) -> str:
    words = [f"{name}={shlex.quote(value)}" for name, value in program.env.items()]
    words += ["npusim", "check" if program.watched or rule.report_only else "run"]
    words += ["--chip", program.chip] * (find_chip(program.chip) != DEFAULT_CHIP)
    words += ["--cann", program.cann] * (program.cann != releases.DEFAULT_RELEASE)
    words += ["--nproc", str(program.ranks)] * bool(program.ranks) + ["--triton"] * program.needs_triton
    return " ".join((*words, "program.py"))


def of_rule(rule: Rule) -> str:
    catalogue.load_device()
    is_quiet = rule.report_only and "Only `npusim check` and `npusim size` report it."
    lines = [f"{rule.id} ({rule.severity})", wrapped(rule.summary, indent=2), ""]
    lines += facts(
        {
            "Applies": f"{chips_text(rule.chips)}; {releases.describe(rule.releases)}. {is_quiet or ''}",
            "Message": messages.table().get(rule.id, ""),
            "Fix": rule.cure,
            "Evidence": evidence_of(rule.source).value,
            "Source": citation_of(rule.source),
            "Also": "; ".join(
                f"for other chips or ranks, {evidence_of(each).value}: {citation_of(each)}"
                for each in rule.further_sources
            ),
            "Turn off": f"--disable {rule.id}",
        }
    )
    titles = {"broken": "This program breaks the rule", "twin": "This one does not"}
    for side, program in programs_of(rule).items():
        lines += [
            "",
            f"{titles[side]} ({_command(rule, program)}):",
            "",
            textwrap.indent(program.source.rstrip(), "    "),
        ]
    return "\n".join(lines) + "\n"


def listing(rules: Iterable[Rule]) -> list[str]:
    lines = []
    for rule in rules:
        when = f"; {releases.describe(rule.releases)}" * (rule.releases != releases.ALL_RELEASES)
        lines += [f"  {rule.id} ({rule.severity}; {chips_text(rule.chips)}{when})", wrapped(rule.summary, indent=6)]
    return lines
