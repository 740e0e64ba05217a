"""Each process's findings, kept on disk as they happen so that they outlive a crash.

A file has one line a finding: a count of fixed width, then JSON. A repeat only overwrites the count.
A reader can take a file away while its process runs, which then starts a new one.
"""

import contextlib
import dataclasses
import fcntl
import json
import os
import tempfile
import threading
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from npusim.tools.check.report import Finding, PortingNote, Site, current_rank, reading_order

if TYPE_CHECKING:
    from npusim.rules.places import Place
    from npusim.tools.check.origins import Origin

_SUFFIX = ".findings"
PORTING = ".porting"  # the same form, for the notes of `--from-cuda`
_ADAPTERS = ".adapters"
_TAKEN = "taken"  # a folder
_COUNT = b"%20d "
_LONGEST_MESSAGE = 4000


class _Recorded(Protocol):
    """A rule, or a kind of note."""

    @property
    def id(self) -> str: ...
    @property
    def severity(self) -> str: ...
    @property
    def cure(self) -> str: ...


class Journal:
    def __init__(self, directory: str, suffix: str = _SUFFIX) -> None:
        from npusim.tools.check import origins

        self._here, self._suffix = origins.here, suffix
        self._file: int | None = None
        self.move_to(directory)
        os.register_at_fork(after_in_child=lambda: self.move_to(self.directory))

    def move_to(self, directory: str) -> None:
        """Start again from no findings. The folder and the file are made when there is one."""
        self._close()
        self.directory, self._lock = directory, threading.RLock()
        self._adapters: set[str] = set()

    def _close(self) -> None:
        if self._file is not None:
            os.close(self._file)
        self._file, self._path = None, ""
        self._entries: dict[tuple[Any, ...], list[int]] = {}  # where its line starts, and its count

    def _create(self, suffix: str) -> tuple[int, str]:
        os.makedirs(self.directory, exist_ok=True)
        return tempfile.mkstemp(suffix, dir=self.directory)

    def create(self, suffix: str) -> int:
        return self._create(suffix)[0]

    def note_adapter(self, name: str) -> None:
        if name not in self._adapters:
            self._adapters.add(name)
            with open(self.create(_ADAPTERS), "w", encoding="utf-8") as file:
                file.write(name)

    @contextlib.contextmanager
    def _own_file(self) -> Iterator[int]:
        """A file that no reader has taken, or can take meanwhile."""
        while True:
            if self._file is None:
                self._file, self._path = self._create(self._suffix)
            fcntl.flock(file := self._file, fcntl.LOCK_EX)
            try:
                if os.path.exists(self._path):
                    yield file
                    return
            finally:
                fcntl.flock(file, fcntl.LOCK_UN)
            self._close()

    def record(
        self,
        rule: _Recorded,
        message: str,
        subject: str = "",
        *,
        origin: "Origin | None" = None,
        other: "Place | None" = None,
        times: int = 1,
    ) -> None:
        place, via, backward = origin or self._here()
        key = rule.id, subject, place, via, backward is None, other
        with self._lock, self._own_file() as file:
            if entry := self._entries.get(key):
                entry[1] += times
                os.pwrite(file, _COUNT % entry[1], entry[0])
                return
            finding = Finding(rule.id, rule.severity, Site.of(place), message[:_LONGEST_MESSAGE], rule.cure, subject)
            finding.via, finding.backward, finding.other = (at and Site.of(at) for at in (via, backward, other))
            finding.ranks = [] if (rank := current_rank()) is None else [rank]
            end = os.fstat(file).st_size
            os.pwrite(file, _COUNT % times + json.dumps(dataclasses.asdict(finding)).encode() + b"\n", end)
            self._entries[key] = [end, times]


def read_findings(directory: str) -> list[Finding]:
    """The findings of every process that wrote in or under `directory`, taken or not, with their counts added up."""
    return _merged(Path(directory).rglob(f"*{_SUFFIX}"))


def read_porting(directory: str) -> list[PortingNote]:
    found = _merged(Path(directory).rglob(f"*{PORTING}"))
    notes = (PortingNote(each.rule, each.site, each.message, each.cure) for each in found)
    return list(dict.fromkeys(notes))


def read_adapters(directory: str) -> list[str]:
    return sorted({path.read_text(encoding="utf-8") for path in Path(directory).rglob(f"*{_ADAPTERS}")} - {""})


def take_findings(directory: str, *, nested: bool = False) -> list[Finding]:
    """Those that nobody has taken yet. Each occurrence is given once, even while its process goes on writing."""
    taken = []
    for path in list(Path(directory).glob(f"{'**/' * nested}*{_SUFFIX}")):
        if path.parent.name != _TAKEN:
            (folder := path.with_name(_TAKEN)).mkdir(exist_ok=True)
            with contextlib.suppress(FileNotFoundError), path.open("r+b") as file:
                fcntl.flock(file, fcntl.LOCK_EX)
                taken.append(path.rename(folder / path.name))
                fcntl.flock(file, fcntl.LOCK_UN)  # closing is not enough if another thread has forked
    return _merged(taken)


def _merged(paths: Iterable[Path]) -> list[Finding]:
    merged: dict[tuple[Any, ...], Finding] = {}
    for path in sorted(paths, key=os.path.getmtime):
        for line in path.read_bytes().split(b"\n")[:-1]:  # a process may have died in the middle of its last line
            count, text = line.split(maxsplit=1)
            fields = json.loads(text)
            sites = {name: Site(**value) for name in ("site", "via", "backward", "other") if (value := fields[name])}
            finding = Finding(**fields | sites | {"count": 0})
            first = merged.setdefault(finding.identity, finding)
            first.count += int(count)
            first.ranks = sorted({*first.ranks, *finding.ranks})
    return sorted(merged.values(), key=reading_order)
