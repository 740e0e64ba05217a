"""Builds HTML in which a user's text stays text."""

import html

from npusim.tools.check.report import printable


class Markup(str):
    """HTML that this module made. Any other string is escaped."""


def _escaped(text: object) -> str:
    return text if isinstance(text, Markup) else html.escape("\n".join(map(printable, str(text).split("\n"))))


def tag(name: str, *children: object, **attributes: object) -> Markup:
    listed = "".join(f' {key.rstrip("_").replace("_", "-")}="{_escaped(value)}"' for key, value in attributes.items())
    return Markup(f"<{name}{listed}>{''.join(map(_escaped, children))}</{name}>")


def soft(text: str) -> Markup:
    return tag("span", text, class_="soft")
