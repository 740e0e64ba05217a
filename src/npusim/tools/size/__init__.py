"""`npusim size`: `npusim check` at full scale, where large tensors have no values."""

import json
import os
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from npusim.tools.check.journals import Journal

SETTINGS = "NPUSIM_SIZE"  # how the command tells each process
KEPT_ELEMENTS = 1 << 20
MOST_RANKS = 16384
MOST_PROCESSES = 16


@dataclass
class Settings:
    keep: int = KEPT_ELEMENTS
    steps: int | None = None
    played: list[int] | None = None  # the ranks that have a process, unless all do
    finds_peers: bool = False  # whether the job starts again when it needs another rank


def start_if_asked(journal: "Journal") -> None:
    if text := os.environ.get(SETTINGS):
        from npusim.tools.size import process

        process.start(journal, Settings(**json.loads(text)))
