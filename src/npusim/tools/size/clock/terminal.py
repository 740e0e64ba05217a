"""The estimate in a terminal."""

from rich.console import Console
from rich.text import Text

from npusim.tools.check.report import size_text
from npusim.tools.check.terminal import plain, print_indented
from npusim.tools.size.clock.estimate import Timing, count_text, time_text

_BAR = 30
_LISTED = 3
_FIGURE = 13


def show(console: Console, timing: Timing) -> None:
    rank, block = timing.busiest, "#" if console.options.ascii_only else "█"
    print_indented(console, Text(timing.headline, "bold"), 0)
    traffic = f", {size_text(rank.traffic)} of traffic" if rank.traffic else ""
    counts = f"{rank.kernels:,} kernels, {count_text(rank.operations)} operations, {size_text(rank.memory_bytes)} moved"
    print_indented(console, Text(f"On {rank.label}: {counts}{traffic}."), 2)
    for state, seconds in rank.states.items():
        if seconds and rank.seconds:
            bar = block * round(_BAR * seconds / rank.seconds)
            console.print(Text.assemble(f"{time_text(seconds):>{_FIGURE}}  {state:<22}", (bar, "blue")))
    shares = sorted([*rank.operators, *rank.collectives], key=lambda share: share.seconds or 0, reverse=True)
    if costliest := [f"{share.name} {time_text(share.seconds)}" for share in shares[:_LISTED] if share.seconds]:
        print_indented(console, plain(f"Costliest: {', '.join(costliest)}."), 2)
    for note in timing.notes:
        print_indented(console, plain(note, "dim"), 2)
    console.print()
