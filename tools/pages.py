"""What the generators of pages under docs/ share."""

import argparse
import html
import re
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path

DOCS = Path(__file__).parents[1] / "docs"


def cell(text: str) -> str:
    """Text for a table: only code spans keep their meaning."""
    parts = re.split(r"(`[^`]*`)", " ".join(text.split()))
    parts[::2] = [re.sub(r"([\\*\[\]~])", r"\\\1", html.escape(part, quote=False)) for part in parts[::2]]
    return "".join(parts).replace("|", "\\|")


def table(heading: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [f"| {' | '.join(row)} |" for row in (heading, *rows)]
    lines.insert(1, "|---" * len(heading) + "|")
    return "\n".join(lines) + "\n"


def _is_checking(name: str) -> bool:
    parser = argparse.ArgumentParser(description=f"Write docs/{name} from the code.")
    parser.add_argument("--check", action="store_true", help="write nothing, and exit with 1 if it is stale")
    return parser.parse_args().check


def publish(name: str, text: str) -> None:
    """Write the page, or with --check on the command line, exit with 1 if it is out of date."""
    page = DOCS / name
    if not _is_checking(name):
        page.write_text(text, encoding="utf-8")
    elif not page.exists() or page.read_text(encoding="utf-8") != text:
        sys.exit(f"docs/{name} is out of date. Run `make docs`.")


def publish_folder(folder: str, pages: dict[str, str]) -> None:
    """As `publish`. The folder holds no other page."""
    for page in (page for page in (DOCS / folder).glob("*.md") if page.name not in pages):
        if _is_checking(folder):
            sys.exit(f"docs/{folder}/{page.name} is no longer generated. Run `make docs`.")
        page.unlink()
    for name, text in pages.items():
        publish(f"{folder}/{name}", text)
