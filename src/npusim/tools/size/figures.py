"""Tables and legends that the page's sections on memory and on time share."""

from collections.abc import Iterable, Mapping, Sequence

from npusim.tools.check.markup import Markup, tag


def colour(kind: str) -> str:
    """Its class in page.css."""
    return f"is-{kind.split()[0]}"


def legend(figures: Mapping[str, str], *more: str) -> Markup:
    keys = (tag("span", tag("i", class_=colour(kind)), f"{kind} {figure}") for kind, figure in figures.items())
    return tag("p", *keys, *more, class_="legend")


def table(titles: Sequence[str], rows: Iterable[Sequence[object]], style: str = "figures") -> Markup:
    """Without the columns that hold nothing."""
    rows = list(rows)
    shown = [at for at in range(len(titles)) if any(row[at] for row in rows)]
    head = tag("tr", *(tag("th", titles[at]) for at in shown))
    body = (tag("tr", *(tag("td", row[at]) for at in shown)) for row in rows)
    return tag("div", tag("table", head, *body, class_=style), class_="wide") if rows else Markup()
