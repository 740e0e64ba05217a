"""The report in a terminal. What came from the program is wrapped in `Text`, so that it is never read as markup."""

import itertools
import sys
from collections.abc import Callable
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from npusim.tools.check.report import Finding, Report, Site, printable

_COLOURS = {"error": "red", "warning": "yellow"}
_BAR = 20
_SITES_NAMED = 3
_INDENT = len("  warning  ")


def plain(text: str, style: str = "") -> Text:
    return Text("\n".join(map(printable, text.strip().split("\n"))), style, overflow="fold")


def print_indented(console: Console, text: Text, indent: int = _INDENT) -> None:
    for line in text.wrap(console, max(console.width - indent, 20)):
        line.rstrip()
        console.print(Text(" " * indent) + line, soft_wrap=True)


def print_site(console: Console, site: Site, label: str = "", indent: int = 0) -> None:
    """The place is never wrapped, so that it can be clicked."""
    head = Text.assemble(" " * indent, (label, "dim"), (printable(str(site)), "cyan" if label else "bold cyan"))
    source = plain(site.source, "" if label else "bold")
    if head.cell_len + 2 + source.cell_len <= console.width:
        console.print(Text("  ").join([head, source]) if source else head, soft_wrap=True)
    else:
        console.print(head, soft_wrap=True)
        if source:
            print_indented(console, source, indent + 4)


def _print_finding(console: Console, finding: Finding, chips: int) -> None:
    severity = (f"  {finding.severity}".ljust(_INDENT), f"bold {_COLOURS[finding.severity]}")
    console.print(Text.assemble(severity, (finding.rule, "bold"), (f"  {finding.tally(chips)}", "dim")))
    print_indented(console, plain(finding.message.replace(",DT_", ", DT_")))  # so that a dtype list wraps
    for label, related in finding.related:
        print_site(console, related, f"{label} ", _INDENT)


def _print_findings(console: Console, report: Report) -> None:
    for site, on_line in itertools.groupby(report.findings, lambda finding: finding.site):
        print_site(console, site)
        for cure, alike in itertools.groupby(on_line, lambda finding: finding.cure):
            for finding in alike:
                _print_finding(console, finding, len(report.runs))
            print_indented(console, plain(f"Fix: {cure}", "green"))
        console.print()


def _by_chip(report: Report) -> Table:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    table.add_column("Line", overflow="fold")
    table.add_column("Rule", overflow="fold")
    for run in report.runs:
        table.add_column(run.chip.removeprefix("Ascend"), justify="right", no_wrap=True)
    for finding in report.findings:
        counts = (finding.chips.get(run.chip) for run in report.runs)
        cells = (Text(f"{count:,}", _COLOURS[finding.severity]) if count else Text("-", "dim") for count in counts)
        table.add_row(plain(str(finding.site), "cyan"), Text(finding.rule, _COLOURS[finding.severity]), *cells)
    return table


def _print_memory(console: Console, report: Report) -> None:
    for run in report.runs:
        for use in run.fullest:
            share = use.peak_reserved / use.capacity
            filled = min(_BAR, max(1, round(share * _BAR)))
            full, empty = "#." if console.options.ascii_only else "█░"
            bar = Text.assemble((full * filled, "red" if share > 1 else "green"), (empty * (_BAR - filled), "dim"))
            chip = f"{run.chip} " if len(report.runs) > 1 else ""
            console.print(Text.assemble((f"Peak memory on {chip}{use.label}  ", "bold"), bar))
            print_indented(console, Text(use.summary), 2)
            if use.peak_allocated:
                print_site(console, use.peak_site, "reached at ", 2)
    if any(run.memory for run in report.runs):
        console.print()


def _print_porting(console: Console, report: Report) -> None:
    for title, grouped in report.porting.items():
        console.print(Text(title, "bold"))
        for (message, advice), sites in grouped.items():
            if not advice:
                more = f" and {len(sites) - _SITES_NAMED} more" * (len(sites) > _SITES_NAMED)
                places = plain(", ".join(map(str, sites[:_SITES_NAMED])) + more, "cyan")
                print_indented(console, Text("  ").join([plain(message), places]), 2)
                continue
            print_indented(console, plain(message), 2)
            for site in sites:
                print_site(console, site, "at ", 4)
            print_indented(console, plain(advice, "green"), 4)
        console.print()


def show(report: Report, print_memory: Callable[[Console, Any], None] = _print_memory) -> None:
    if hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(errors="backslashreplace")
    console = Console()
    console.print()
    console.rule(plain(report.title, "bold"), align="left", style="dim")
    console.print()
    _print_findings(console, report)
    if len(report.runs) > 1 and report.findings:
        console.print(_by_chip(report), "")
    _print_porting(console, report)
    print_memory(console, report)
    for caveat in report.caveats:
        print_indented(console, plain(caveat, "yellow"), 0)
    for run in report.runs:
        found = {finding.severity for finding in report.findings if run.chip in finding.chips}
        colour = "red" if "error" in found or run.failed else "yellow" if found else "green"
        console.print(Text.assemble((f"{run.chip}: ", "bold"), (report.verdict(run.chip), f"bold {colour}")))
