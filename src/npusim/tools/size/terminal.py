"""The part of the terminal's report that only `npusim size` has."""

from rich.console import Console
from rich.text import Text

from npusim.tools.check import terminal
from npusim.tools.check.report import Site, size_text
from npusim.tools.check.terminal import plain, print_indented, print_site
from npusim.tools.size.clock import terminal as clock_terminal
from npusim.tools.size.report import KEEP_HINT, NOT_COUNTED, STEPS, Card, Contents, SizedRun, SizeReport

_BAR = 30
_LISTED = 5
_FIGURE = 13


def _heading(console: Console, title: str) -> None:
    console.print(Text(title, "bold"))


def _print_place(console: Console, site: Site, via: Site | None, label: str, indent: int = 2) -> None:
    print_site(console, site, label, indent)
    if via:
        print_site(console, via, "inside ", indent)


def _print_contents(console: Console, contents: Contents, with_details: bool) -> None:
    block = "#" if console.options.ascii_only else "█"
    for kind, size in contents.kinds.items():
        if size:
            bar = block * round(_BAR * size / contents.reserved)
            console.print(Text.assemble(f"{size_text(size):>{_FIGURE}}  {kind:<22}", (bar, "blue")))
    _print_place(console, contents.site, contents.via, f"reached {contents.moment} at ")
    if not with_details:
        return
    _heading(console, "  Lines that hold the most")
    for line in contents.lines[:_LISTED]:
        figure = size_text(line.bytes)
        print_site(console, line.via or line.site, f"{figure}  {line.kind} at ", _FIGURE - len(figure))
    if contents.modules:
        _heading(console, "  Modules that hold the most")
    for name, size in list(contents.modules.items())[:_LISTED]:
        console.print(Text(f"{size_text(size):>{_FIGURE}}  ") + plain(name))


def _print_card(console: Console, card: Card, prefix: str, with_details: bool) -> None:
    colour = {True: "green", False: "red", None: "yellow"}[card.fits]
    console.print(Text.assemble((f"{prefix}{card.label}: ", "bold"), (card.verdict, f"bold {colour}")))
    print_indented(console, Text(card.summary), 2)
    if card.at_peak:
        _print_contents(console, card.at_peak, with_details)
    console.print()


def _print_run(console: Console, run: SizedRun) -> None:
    if run.reads:
        _heading(console, "Lines that read a value which was not there")
        for read in run.reads:
            print_indented(console, plain(read.summary), 2)
            _print_place(console, read.site, read.via, "at ", 4)
        console.print()
    fullest = max(run.cards, key=lambda card: card.peak_reserved, default=None)
    for card in run.cards:
        _print_card(console, card, f"{run.chip}, ", card is fullest)
    if run.time:
        clock_terminal.show(console, run.time)
    for note in [NOT_COUNTED] * bool(run.cards) + run.assumptions:
        print_indented(console, plain(note, "dim"), 0)
    if run.stop and run.stop.reason == STEPS:
        console.print(Text(f"Stopped after {run.steps} optimiser step{'s' * (run.steps > 1)}.", "dim"))
    elif run.stop:
        print_indented(console, plain(run.stop.message, "bold red"), 0)
        if run.stop.site:
            _print_place(console, run.stop.site, run.stop.via, "stopped at ")
    elif run.may_lack_a_value:
        print_indented(console, Text(KEEP_HINT, "bold red"), 0)
        _print_place(console, run.reads[-1].site, run.reads[-1].via, "last read at ")


def _print_sizes(console: Console, report: SizeReport) -> None:
    for run in report.runs:
        _print_run(console, run)


def show(report: SizeReport) -> None:
    terminal.show(report, _print_sizes)
