"""The report as one HTML page that loads nothing and runs no script."""

import functools
import itertools
import math
from collections.abc import Sequence
from pathlib import Path

import npusim
from npusim.integration import catalogue
from npusim.tools.check.markup import Markup, soft, tag
from npusim.tools.check.report import Finding, MemoryUse, Report, Site, size_text

_WIDTH, _HEIGHT = 900, 250
_LEFT, _RIGHT, _TOP, _BOTTOM = 76, 880, 34, 224


def _source(site: Site) -> str:
    return tag("pre", site.source) if site.source else ""


def _related(label: str, site: Site) -> Markup:
    return tag("div", soft(f"{label.capitalize()} "), tag("code", site), _source(site))


@functools.cache
def _explanation(rule_id: str) -> str:
    """Nothing for a program's own rule. Settings that keep the device from starting here must not cost the report."""
    try:
        from npusim.tools.explain import article  # it imports torch, which only a page with findings waits for

        rule = catalogue.every_rule().get(rule_id)
        text = rule and article.of_rule(rule)
    except (ValueError, ImportError):
        return ""
    return tag("details", tag("summary", f"npusim explain {rule_id}"), tag("pre", text)) if text else ""


def _finding(finding: Finding, chips: int) -> Markup:
    head = tag("b", finding.severity, class_=finding.severity), " ", tag("b", finding.rule)
    return tag(
        "div",
        tag("p", *head, soft(f" · {finding.tally(chips)}")),
        tag("p", finding.message.strip(), class_="message"),
        *itertools.starmap(_related, finding.related),
        tag("p", tag("b", "Fix: ", class_="good"), finding.cure),
        _explanation(finding.rule),
        class_="finding",
    )


def _findings(report: Report) -> list[Markup]:
    """A table of them by chip, then a card for each line."""
    chips = [run.chip for run in report.runs]
    titles = ("Line", "Severity", "Rule", *(chip.removeprefix("Ascend") for chip in chips))
    rows = [tag("tr", *(tag("th", title) for title in titles))]
    cards = []
    for number, (site, group) in enumerate(itertools.groupby(report.findings, lambda finding: finding.site)):
        findings = list(group)
        details = (_finding(finding, len(chips)) for finding in findings)
        head = tag("h3", tag("code", site))
        cards.append(tag("section", head, _source(site), *details, class_="card", id=f"line-{number}"))
        for finding in findings:
            link = tag("a", tag("code", site), href=f"#line-{number}")
            counts = (f"{finding.chips[chip]:,}" if chip in finding.chips else soft("-") for chip in chips)
            cells = link, tag("span", finding.severity, class_=finding.severity), finding.rule, *counts
            rows.append(tag("tr", *(tag("td", cell) for cell in cells)))
    return [tag("h2", "Findings"), tag("div", tag("table", *rows), class_="card wide"), *cards]


def _porting(report: Report) -> list[Markup]:
    parts = []
    for title, grouped in report.porting.items():
        rows = (
            tag(
                "tr",
                tag("td", message, tag("p", advice, class_="good") if advice else ""),
                tag("td", *(tag("div", tag("code", site)) for site in sites)),
            )
            for (message, advice), sites in grouped.items()
        )
        parts += [tag("h2", title), tag("div", tag("table", *rows), class_="card wide")]
    return parts


def ticks(duration: float) -> list[float]:
    decade = 10 ** math.floor(math.log10(duration / 7))
    step = next(decade * factor for factor in (1, 2, 5, 10) if decade * factor * 7 >= duration)
    return [tick * step for tick in range(int(duration / step) + 1)]


def chart(use: MemoryUse) -> Markup:
    """The capacity is drawn only if it leaves the curve room to be seen."""
    shows_capacity = use.capacity <= 4 * use.peak_reserved
    highest = max(use.peak_reserved, use.capacity * shows_capacity, 1)
    size_step = 2 ** max(0, math.ceil(math.log2(highest / 5)))
    ceiling = math.ceil(highest / size_step) * size_step
    slot = use.timeline[1][0] if len(use.timeline) > 1 else 0.001
    duration = slot * len(use.timeline)

    def x(seconds: float) -> float:
        return round(_LEFT + (_RIGHT - _LEFT) * seconds / duration, 1)

    def y(size: float) -> float:
        return round(_BOTTOM - (_BOTTOM - _TOP) * size / ceiling, 1)

    def across(size: float, kind: str) -> Markup:
        return tag("line", x1=_LEFT, x2=_RIGHT, y1=y(size), y2=y(size), class_=kind)

    parts = []
    for size in range(0, ceiling + 1, size_step):
        parts += [across(size, "grid"), tag("text", size_text(size), x=_LEFT - 8, y=y(size) + 4, text_anchor="end")]
    parts += (tag("text", f"{tick:g} s", x=x(tick), y=_HEIGHT - 8, text_anchor="middle") for tick in ticks(duration))
    for column, kind, label, left in ((2, "reserved", "reserved", 110), (1, "allocated", "in tensors", 0)):
        steps = "".join(f"V{y(point[column])}H{x(point[0] + slot)}" for point in use.timeline)
        parts.append(tag("path", d=f"M{_LEFT} {_BOTTOM}{steps}V{_BOTTOM}Z", class_=kind))
        parts.append(tag("rect", x=_LEFT + left, y=8, width=12, height=12, class_=kind))
        parts.append(tag("text", label, x=_LEFT + left + 18, y=18))
    if shows_capacity:
        parts += [across(use.capacity, "capacity"), tag("text", "capacity", x=_LEFT + 240, y=18)]
        parts.append(tag("line", x1=_LEFT + 210, x2=_LEFT + 234, y1=14, y2=14, class_="capacity"))
    for seconds, allocated, reserved in use.timeline:
        tip = tag("title", f"{seconds:g} s: {size_text(allocated)} in tensors, {size_text(reserved)} reserved")
        width = round(x(slot) - _LEFT, 1)
        parts.append(tag("rect", tip, x=x(seconds), y=_TOP, width=width, height=_BOTTOM - _TOP, class_="slot"))
    return tag("svg", *parts, viewBox=f"0 0 {_WIDTH} {_HEIGHT}", role="img", aria_label=f"Memory on {use.label}")


def _memory(chip: str, use: MemoryUse) -> Markup:
    return tag(
        "section",
        tag("h3", f"{chip}, {use.label}"),
        tag("p", f"Peak: {use.summary}", class_="error" if use.peak_reserved > use.capacity else ""),
        tag("div", chart(use), class_="wide"),
        _related("reached at", use.peak_site) if use.peak_allocated else "",
        class_="card",
    )


def render(report: Report, sections: list[Markup] | None = None, answers: Sequence[Markup] = ()) -> str:
    """`sections` replace the charts of memory, and `answers` come before the findings."""
    command = report.title
    mood = "error" if report.exit_status("error") else "warning" if report.findings else "good"
    charts = [_memory(run.chip, use) for run in report.runs for use in run.fullest]
    if sections is None:
        sections = [tag("h2", "Device memory"), *charts] if charts else []
    main = tag(
        "main",
        tag("p", tag("code", command), class_="soft"),
        tag("h1", report.verdict().capitalize(), class_=mood),
        *(tag("p", tag("b", f"{run.chip}: "), report.verdict(run.chip)) for run in report.runs),
        *answers,
        *(tag("p", caveat, class_="card warning") for caveat in report.caveats),
        *(_findings(report) if report.findings else ()),
        *_porting(report),
        *sections,
        tag("footer", f"Simulated on the CPU by npusim {npusim.__version__}. Memory is charted in the host's time."),
    )
    style = Markup(Path(__file__).with_name("page.css").read_text(encoding="utf-8"))
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        "<meta http-equiv=\"Content-Security-Policy\" content=\"default-src 'none'; style-src 'unsafe-inline'\">"
        f"{tag('title', command)}{tag('style', style)}</head><body>{main}</body></html>\n"
    )
