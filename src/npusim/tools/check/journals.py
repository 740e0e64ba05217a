"""Each process's findings, kept on disk as they happen so that they outlive a crash.

A file has one line a finding: a count of fixed width, then JSON. A repeat only overwrites the count.
"""

import dataclasses
import json
import os
import tempfile
import threading
from pathlib import Path
from typing import TYPE_CHECKING, Any

from npusim.tools.check.report import Finding, Site, current_rank, reading_order

if TYPE_CHECKING:
    from npusim.rules.places import Place
    from npusim.rules.rule import Rule
    from npusim.tools.check.origins import Origin

_SUFFIX = ".findings"
_COUNT = b"%20d "
_LONGEST_MESSAGE = 4000


class Journal:
    def __init__(self, directory: str) -> None:
        from npusim.tools.check import origins

        self._here = origins.here
        self._file: int | None = None
        self.move_to(directory)
        os.register_at_fork(after_in_child=lambda: self.move_to(self.directory))

    def move_to(self, directory: str) -> None:
        """Start again from no findings. The folder and the file are made when there is one."""
        if self._file is not None:
            os.close(self._file)
        self.directory, self._file = directory, None
        self._entries: dict[tuple[Any, ...], list[int]] = {}  # where its line starts, and its count
        self._lock = threading.RLock()

    def create(self, suffix: str) -> int:
        os.makedirs(self.directory, exist_ok=True)
        return tempfile.mkstemp(suffix, dir=self.directory)[0]

    def record(
        self,
        rule: "Rule",
        message: str,
        subject: str = "",
        *,
        origin: "Origin | None" = None,
        other: "Place | None" = None,
        times: int = 1,
    ) -> None:
        place, via, backward = origin or self._here()
        key = rule.id, subject, place, via, backward is None, other
        with self._lock:
            if self._file is None:
                self._file = self.create(_SUFFIX)
            if entry := self._entries.get(key):
                entry[1] += times
                os.pwrite(self._file, _COUNT % entry[1], entry[0])
                return
            finding = Finding(rule.id, rule.severity, Site.of(place), message[:_LONGEST_MESSAGE], rule.cure, subject)
            finding.via, finding.backward, finding.other = (at and Site.of(at) for at in (via, backward, other))
            finding.ranks = [] if (rank := current_rank()) is None else [rank]
            end = os.fstat(self._file).st_size
            os.pwrite(self._file, _COUNT % times + json.dumps(dataclasses.asdict(finding)).encode() + b"\n", end)
            self._entries[key] = [end, times]


def read_findings(directory: str) -> list[Finding]:
    """The findings of every process that wrote in or under `directory`, with their counts added up."""
    merged: dict[tuple[Any, ...], Finding] = {}
    for path in sorted(Path(directory).rglob(f"*{_SUFFIX}"), key=os.path.getmtime):
        for line in path.read_bytes().split(b"\n")[:-1]:  # a process may have died in the middle of its last line
            count, text = line.split(maxsplit=1)
            fields = json.loads(text)
            sites = {name: Site(**value) for name in ("site", "via", "backward", "other") if (value := fields[name])}
            finding = Finding(**fields | sites | {"count": 0})
            first = merged.setdefault(finding.identity, finding)
            first.count += int(count)
            first.ranks = sorted({*first.ranks, *finding.ranks})
    return sorted(merged.values(), key=reading_order)
