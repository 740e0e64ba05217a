"""Lists the lines that read a value which was not there, and notices a loop that waits for one."""

import ast
import functools
import linecache
import sys
import time
from collections.abc import Callable, Iterable
from types import FrameType
from typing import Any

from npusim.rules.places import Owner, Place, owner_of
from npusim.tools.check import origins
from npusim.tools.check.report import Site
from npusim.tools.check.watch import is_simulation_detail
from npusim.tools.size.report import Read

# An open loop has no end of its own. These are the reads, and the seconds, that one line may take in it: first where
# each read is a turn of the loop, then where one turn may have many, as in a model's pass over its experts.
_EACH_TURN, _WITHIN_A_TURN = (2000, 30), (1_000_000, 120)
_FEWEST_READS = 10
_ENDLESS = ("count", "cycle", "repeat")


def _is_open(loop: ast.AST) -> bool:
    if isinstance(loop, ast.For) and isinstance(loop.iter, ast.Call):
        return ast.unparse(loop.iter.func).removeprefix("itertools.") in _ENDLESS
    return isinstance(loop, ast.While)


def _lines(nodes: Iterable[Any]) -> set[int]:
    return {line for node in nodes for line in range(node.lineno, node.end_lineno + 1)}


@functools.cache
def _open_loops(file: str) -> tuple[set[int], set[int], set[int]]:
    """Their lines, those that are in no inner loop with an end, and those of their conditions."""
    try:
        loops = list(filter(_is_open, ast.walk(ast.parse("".join(linecache.getlines(file))))))
    except (SyntaxError, ValueError):
        loops = []
    inner = (node for loop in loops for node in ast.walk(loop) if isinstance(node, ast.For) and not _is_open(node))
    conditions = (loop.test for loop in loops if isinstance(loop, ast.While))
    return _lines(loops), _lines(loops) - _lines(inner), _lines(conditions)


def _allowance() -> tuple[float, float]:
    frame: FrameType | None = sys._getframe(1)
    is_reader = True
    while frame:
        if (owner := owner_of(frame.f_code.co_filename)) is Owner.USER:
            inside, outermost, conditions = _open_loops(frame.f_code.co_filename)
            if frame.f_lineno in (outermost if is_reader else conditions):
                return _EACH_TURN
            if frame.f_lineno in inside:
                return _WITHIN_A_TURN
        is_reader, frame = is_reader and owner is Owner.PLUMBING, frame.f_back
    return _WITHIN_A_TURN[0], float("inf")


class Reads:
    def __init__(self, give_up: Callable[[str], None]) -> None:
        self._give_up = give_up
        self._reads: dict[tuple[Place, Place | None], Read] = {}
        self._runs: dict[tuple[Place, Place | None], tuple[int, float]] = {}  # the count and the time at their start

    def on_read(self, given: str) -> None:
        if is_simulation_detail():
            return
        place, via, _ = origins.here()
        read = self._reads.pop((place, via), None) or Read(Site.of(place), via and Site.of(via), given, 0)
        self._reads[place, via] = read  # the latest comes last
        before, since = self._runs.setdefault((place, via), (read.count, time.process_time()))
        read.count += 1
        if (count := read.count - before) >= _FEWEST_READS:
            most_reads, most_seconds = _allowance()
            if count >= most_reads or time.process_time() - since > most_seconds:
                self._give_up(
                    f"This line has read a placeholder {count:,} times in a loop that may be waiting for the real "
                    "value. If the loop would end by itself, give --steps."
                )

    def forgive(self) -> None:
        """The program is nearer to its end."""
        self._runs.clear()

    def listed(self) -> list[Read]:
        return list(self._reads.values())
