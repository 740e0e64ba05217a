"""The part of the HTML report that only `npusim size` has."""

from collections.abc import Iterator

from npusim.tools.check import page
from npusim.tools.check.markup import Markup, soft, tag
from npusim.tools.check.report import Site, size_text
from npusim.tools.size.clock import page as clock_page
from npusim.tools.size.figures import colour, legend, table
from npusim.tools.size.report import KEEP_HINT, NOT_COUNTED, STEPS, Card, Contents, SizedRun, SizeReport

_WIDTH, _BAR = 898, 34


def _place(site: Site, via: Site | None) -> Markup:
    """Shows the source of the innermost line, and a library's file by its path inside the packages."""
    inside = (soft(" inside "), tag("code", str(via).rpartition("-packages/")[2], title=via)) if via else ()
    source = (via or site).source
    return tag("div", tag("code", site), *inside, tag("pre", source) if source else "")


def _filling(card: Card, contents: Contents) -> Markup:
    """One bar: the whole card, and what fills it at the peak."""
    scale = _WIDTH / max(card.capacity, contents.reserved)
    edge = round(card.capacity * scale, 1)
    parts, left = [tag("rect", x=0, y=18, width=edge, height=_BAR, class_="reserved")], 0.0
    for kind, size in contents.kinds.items():
        place = {"x": round(left, 1), "y": 18, "width": round(size * scale, 1), "height": _BAR}
        parts.append(tag("rect", tag("title", f"{kind}: {size_text(size)}"), **place, class_=colour(kind)))
        left += size * scale
    parts.append(tag("line", x1=edge, x2=edge, y1=2, y2=_BAR + 24, class_="capacity"))
    side = {"x": edge - 6, "text_anchor": "end"} if edge > _WIDTH / 2 else {"x": edge + 6}
    parts.append(tag("text", f"capacity {size_text(card.capacity)}", y=12, **side))
    return tag("svg", *parts, viewBox=f"0 0 {_WIDTH + 2} {_BAR + 26}", role="img", aria_label="What fills the card")


def _holders(contents: Contents) -> Markup:
    lines = ((_place(line.site, line.via), line.kind, size_text(line.bytes)) for line in contents.lines)
    modules = ((tag("code", name), size_text(size)) for name, size in contents.modules.items())
    tables = table(("Line", "Holds", "Size"), lines, "figures lines"), table(("Module", "Size"), modules)
    return tag("details", tag("summary", "The lines and modules that hold the most"), *tables)


def _verdict(card: Card) -> Markup:
    mood = {True: "good", False: "error", None: "warning"}[card.fits]
    return tag("b", f"{card.label}: {card.verdict}", class_=mood)


def _card(run: SizedRun, card: Card, is_fullest: bool) -> Markup:
    parts = [tag("h3", _verdict(card)), tag("p", card.summary)]
    if contents := card.at_peak:
        sizes = {kind: size_text(size) for kind, size in contents.kinds.items() if size}
        parts += [tag("div", _filling(card, contents), class_="wide"), legend(sizes)]
        parts += [soft(f"Reached {contents.moment} at"), _place(contents.site, contents.via), _holders(contents)]
    ranks: list[int | None] = [*card.ranks] or [None]
    own = (use for use in run.memory if use.device == card.device and use.rank in ranks)
    if is_fullest and (use := max(own, key=lambda use: use.peak_reserved, default=None)):
        parts.append(tag("p", tag("b", "Through the run"), soft(", in the host's time"), class_="caption"))
        parts.append(tag("div", page.chart(use), class_="wide"))
    return tag("section", *parts, class_="card")


def _answers(run: SizedRun) -> Iterator[Markup]:
    if run.cards:
        yield tag("p", f"{run.chip}, ", _verdict(min(run.cards, key=lambda card: card.spare)))
    if run.time:
        yield tag("p", run.time.headline)


def _sections(run: SizedRun) -> Iterator[Markup]:
    if run.stop and run.stop.reason != STEPS:
        place = _place(run.stop.site, run.stop.via) if run.stop.site else ""
        yield tag("section", tag("p", run.stop.message, class_="error"), place, class_="card")
    elif run.may_lack_a_value:
        yield tag("p", KEEP_HINT, class_="card error")
    yield tag("h2", f"Memory on {run.chip}")
    fullest = max(run.cards, key=lambda card: card.peak_reserved, default=None)
    yield from (_card(run, card, card is fullest) for card in run.cards)
    yield from (tag("p", note, class_="soft") for note in (NOT_COUNTED, *run.assumptions))
    if run.time:
        yield tag("h2", f"Time on {run.chip}")
        yield clock_page.render(run.time)
    if run.reads:
        yield tag("h2", "Lines that read a value which was not there")
        rows = ((_place(read.site, read.via), read.summary) for read in run.reads)
        yield tag("section", table(("Line", "Read"), rows, "lines"), class_="card")


def render(report: SizeReport) -> str:
    sections = [section for run in report.runs for section in _sections(run)]
    return page.render(report, sections, [answer for run in report.runs for answer in _answers(run)])
