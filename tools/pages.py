"""What the generators of pages under docs/ share."""

import argparse
import html
import re
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path


def cell(text: str) -> str:
    """Text for a table: only code spans keep their meaning."""
    parts = re.split(r"(`[^`]*`)", " ".join(text.split()))
    parts[::2] = [re.sub(r"([\\*\[\]~])", r"\\\1", html.escape(part, quote=False)) for part in parts[::2]]
    return "".join(parts).replace("|", "\\|")


def table(heading: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [f"| {' | '.join(row)} |" for row in (heading, *rows)]
    lines.insert(1, "|---" * len(heading) + "|")
    return "\n".join(lines) + "\n"


def publish(name: str, text: str) -> None:
    """Write the page, or with --check on the command line, exit with 1 if it is out of date."""
    parser = argparse.ArgumentParser(description=f"Write docs/{name} from the code.")
    parser.add_argument("--check", action="store_true", help="write nothing, and exit with 1 if the page is stale")
    page = Path(__file__).parents[1] / "docs" / name
    if not parser.parse_args().check:
        page.write_text(text, encoding="utf-8")
    elif page.read_text(encoding="utf-8") != text:
        sys.exit(f"docs/{name} is out of date. Run `make docs`.")
