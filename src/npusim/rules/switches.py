"""Which rules are off: all of them, those in `NPUSIM_DISABLE`, and those under `[tool.npusim]` in pyproject.toml."""

import difflib
import functools
import os
import re
import sys
from collections.abc import Collection, Iterable
from pathlib import Path

EVERYTHING = "NPUSIM_RULES"
BY_ID = "NPUSIM_DISABLE"


def split(text: str) -> list[str]:
    return re.findall(r"[^,\s]+", text)


def read_project(path: Path) -> list[str]:
    """The ids that a pyproject.toml turns off."""
    content = path.read_bytes()
    if b"npusim" not in content.lower().replace(b"\0", b""):  # a file that is not about us cannot stop the program
        return []
    if sys.version_info >= (3, 11):
        import tomllib
    else:
        import tomli as tomllib
    try:
        tools = tomllib.loads(content.decode("utf-8-sig")).get("tool", {})
    except ValueError as error:
        raise ValueError(f"{path} is not valid TOML in UTF-8: {error}") from None
    table = tools.get("npusim", {}) if isinstance(tools, dict) else {}
    ids = table.get("disable", []) if isinstance(table, dict) and table.keys() <= {"disable"} else None
    if not isinstance(ids, list) or not all(isinstance(item, str) for item in ids):
        raise ValueError(f'{path}: [tool.npusim] takes only disable = ["RULE-ID", ...], but holds {table!r}.')
    return ids


@functools.cache
def project_file() -> Path | None:
    """The nearest pyproject.toml at or above the folder that the program started in."""
    here = Path.cwd()
    return next((path for folder in (here, *here.parents) if os.path.isfile(path := folder / "pyproject.toml")), None)


@functools.cache
def _project_ids() -> list[str]:
    path = project_file()
    return read_project(path) if path else []


@functools.cache
def _disabled(listed: str) -> frozenset[str]:
    return frozenset((*split(listed), *_project_ids()))


def disabled() -> frozenset[str]:
    return _disabled(os.environ.get(BY_ID, ""))


def all_off() -> bool:
    value = os.environ.get(EVERYTHING) or "on"
    if value not in ("on", "off"):
        raise ValueError(f"{EVERYTHING} must be on or off, but is {value!r}. To turn off some rules, set {BY_ID}.")
    return value == "off"


def require_known(ids: Iterable[str], known: Collection[str], origin: str) -> None:
    for rule_id in ids:
        if rule_id not in known:
            nearest = difflib.get_close_matches(rule_id.lower(), known, n=1, cutoff=0)[0]
            raise ValueError(f"{origin}: there is no rule {rule_id!r}. Did you mean {nearest!r}?")


def validate(known: Collection[str]) -> None:
    require_known(split(os.environ.get(BY_ID, "")), known, BY_ID)
    require_known(_project_ids(), known, str(project_file()))
