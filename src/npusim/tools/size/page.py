"""The part of the HTML report that only `npusim size` has."""

from collections.abc import Iterable, Iterator

from npusim.tools.check import page
from npusim.tools.check.markup import Markup, soft, tag
from npusim.tools.check.report import Site, size_text
from npusim.tools.size.report import KEEP_HINT, NOT_COUNTED, STEPS, Card, SizedRun, SizeReport


def _place(site: Site, via: Site | None) -> Markup:
    inside = (tag("div", soft("inside "), tag("code", via), tag("pre", via.source)),) if via else ()
    return tag("div", tag("code", site), tag("pre", site.source) if site.source else "", *inside)


def _table(titles: Iterable[str], rows: Iterable[Iterable[object]]) -> Markup:
    head = tag("tr", *(tag("th", title) for title in titles))
    return tag(
        "div", tag("table", head, *(tag("tr", *(tag("td", cell) for cell in row)) for row in rows)), class_="wide"
    )


def _card(run: SizedRun, card: Card) -> Markup:
    mood = {True: "good", False: "error", None: "warning"}[card.fits]
    parts = [tag("h3", f"{run.chip}, {card.label}: {card.verdict}", class_=mood), tag("p", card.summary)]
    if contents := card.at_peak:
        parts += [
            _table(("At the peak", "Size"), ((kind, size_text(size)) for kind, size in contents.kinds.items() if size)),
            tag("div", soft(f"Reached {contents.moment} at"), _place(contents.site, contents.via)),
            _table(
                ("Line", "Holds", "Size"), ((_place(e.site, e.via), e.kind, size_text(e.bytes)) for e in contents.lines)
            ),
            _table(("Module", "Size"), ((name, size_text(size)) for name, size in contents.modules.items())),
        ]
    return tag("section", *parts, class_="card")


def _sections(run: SizedRun) -> Iterator[Markup]:
    if run.stop and run.stop.reason != STEPS:
        place = _place(run.stop.site, run.stop.via) if run.stop.site else ""
        yield tag("section", tag("p", run.stop.message, class_="error"), place, class_="card")
    elif run.may_lack_a_value:
        yield tag("p", KEEP_HINT, class_="card error")
    yield tag("h2", f"Memory on {run.chip}")
    yield from (_card(run, card) for card in run.cards)
    yield from (tag("p", note, class_="soft") for note in (NOT_COUNTED, *run.assumptions))
    if run.reads:
        yield tag("h2", "Lines that read a value which was not there")
        rows = ((_place(read.site, read.via), read.summary) for read in run.reads)
        yield tag("section", _table(("Line", "Read"), rows), class_="card")


def render(report: SizeReport) -> str:
    return page.render(report, [section for run in report.runs for section in _sections(run)])
