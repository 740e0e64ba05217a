"""The files that `--json` and `--html` name. A report replaces nothing but an earlier report."""

import os
import re
import stat
from collections.abc import Iterable

_REPORT = re.compile(rb'\{\s*"version":\s*\d+,\s*"npusim":|<!doctype html>\n.*<title>npusim (check|size) ')
_HEAD_BYTES = 1024


def _identity(path: str | int) -> object:
    """Equal for all the names of one file, even if it does not exist yet."""
    try:
        facts = os.stat(path)
    except OSError:
        return path if isinstance(path, int) else os.path.realpath(path)
    return facts.st_dev, facts.st_ino


def is_among(path: str, others: Iterable[str]) -> bool:
    return _identity(path) in map(_identity, others)


def _own_stream(path: str) -> int | None:
    """Standard output or error, if that is the file. To open it again would wipe what the program has printed."""
    return next((stream for stream in (1, 2) if _identity(stream) == _identity(path)), None)


def is_device(path: str) -> bool:
    mode = os.stat(path).st_mode if os.path.exists(path) else 0
    return stat.S_ISCHR(mode) or stat.S_ISFIFO(mode) or _own_stream(path) is not None


def _is_replaceable(path: str) -> bool:
    if not (os.path.isfile(path) and os.access(path, os.R_OK)):
        return False
    with open(path, "rb") as file:
        head = file.read(_HEAD_BYTES)
    return not head or bool(_REPORT.match(head))


def require_writable(path: str) -> None:
    if _own_stream(path):
        return
    target = os.path.realpath(path)
    if any(name.endswith(".py") for name in (path, target)):
        raise ValueError(f"{path!r} looks like a script. Name the report's file first, then the script.")
    if os.path.exists(path):
        can_write = os.access(path, os.W_OK) and not os.path.isdir(path)
    else:  # a link that is left after resolving is part of a loop
        is_name = os.path.basename(path) and not os.path.islink(target)
        can_write = bool(is_name) and os.access(os.path.join(os.path.dirname(target), ""), os.W_OK)
    if not can_write:
        raise ValueError(f"cannot write {path!r}. Name a file in a folder that you can write to.")
    if os.path.exists(path) and not (is_device(path) or _is_replaceable(path)):
        raise ValueError(f"{path!r} exists, and is not an earlier report. Name another file, or remove that one.")


def write(path: str, text: str) -> None:
    require_writable(path)  # again, because the program may have made that file
    stream = _own_stream(path)
    try:
        with open(stream or path, "w", encoding="utf-8", closefd=not stream) as file:
            file.write(text)
    except OSError as error:
        raise ValueError(f"cannot write {path!r}: {error.strerror}") from None
