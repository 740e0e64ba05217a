"""The estimate on the HTML page: what each card does through one step, and what costs most."""

from collections.abc import Iterator, Sequence

from npusim.tools.check.markup import Markup, soft, tag
from npusim.tools.check.page import ticks
from npusim.tools.check.report import size_text
from npusim.tools.size.clock.estimate import STATES, RankTime, Share, Timing, count_text, time_text
from npusim.tools.size.figures import colour, legend, table

_WIDTH, _LEFT, _RIGHT = 900, 76, 880
_ROW, _BAR, _STRIP = 36, 20, 5


def _picture(ranks: Sequence[RankTime]) -> Markup:
    """A row for each rank, and under it a strip where its collectives are in flight."""
    duration, bottom = max(end for rank in ranks for _, end, _ in rank.timeline), _ROW * len(ranks) + 4

    def x(seconds: float) -> float:
        return round(_LEFT + (_RIGHT - _LEFT) * seconds / duration, 1)

    def parts() -> Iterator[Markup]:
        for tick in ticks(duration):
            yield tag("line", x1=x(tick), x2=x(tick), y1=0, y2=bottom, class_="grid")
            yield tag("text", time_text(tick) if tick else "0", x=x(tick), y=bottom + 16, text_anchor="middle")
        for row, rank in enumerate(ranks):
            top = row * _ROW + 6
            yield tag("text", rank.label, x=_LEFT - 8, y=top + 14, text_anchor="end")
            for stretches, y, height in ((rank.timeline, top, _BAR), (rank.transfers, top + _BAR + 2, _STRIP)):
                for start, end, state in stretches:
                    tip = tag("title", f"{state}, from {time_text(start)} to {time_text(end)}")
                    width = round(x(end) - x(start), 1)
                    yield tag("rect", tip, x=x(start), y=y, width=width, height=height, class_=colour(state))

    size = {"viewBox": f"0 0 {_WIDTH} {bottom + 22}", "shape_rendering": "crispEdges"}
    return tag("svg", *parts(), **size, role="img", aria_label="What each rank does through the step")


def _legend(ranks: Sequence[RankTime]) -> Markup:
    totals = {state: sum(rank.states[state] for rank in ranks) for state in STATES}
    shares = {state: f"{seconds / sum(totals.values()):.0%}" for state, seconds in totals.items() if seconds}
    strip = soft("The thin strip shows collectives in flight.") if any(rank.transfers for rank in ranks) else ""
    return legend(shares, strip)


def _cells(operations: int, size: int, seconds: float | None) -> tuple[str, ...]:
    return count_text(operations) if operations else "", size_text(size), time_text(seconds) if seconds else ""


def _costliest(shares: Sequence[Share]) -> Markup:
    rows = [
        (tag("code", share.name), f"{share.calls:,}", *_cells(share.operations, share.bytes, share.seconds))
        for share in shares
    ]
    return table(("Operator or collective", "Calls", "Operations", "Bytes", "Time"), rows)


def _ranks(ranks: Sequence[RankTime]) -> Markup:
    rows = [
        (
            rank.label.capitalize(),
            f"{rank.kernels:,}",
            *_cells(rank.operations, rank.memory_bytes, None)[:2],
            size_text(rank.traffic) if rank.traffic else "",
            time_text(rank.hidden_communication) if rank.hidden_communication else "",
        )
        for rank in ranks
    ]
    return table(("", "Kernels", "Operations", "Memory moved", "Traffic", "Hidden communication"), rows)


def render(timing: Timing) -> Markup:
    busiest = timing.busiest
    picture = (_legend(timing.ranks), tag("div", _picture(timing.ranks), class_="wide")) if timing.seconds else ()
    return tag(
        "section",
        tag("h3", timing.headline),
        *picture,
        _ranks(timing.ranks),
        tag("p", tag("b", f"What costs most on {busiest.label}"), class_="caption"),
        _costliest([*busiest.operators, *busiest.collectives]),
        *(tag("p", soft(note)) for note in timing.notes),
        class_="card",
    )
