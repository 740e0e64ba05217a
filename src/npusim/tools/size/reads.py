"""Lists the lines that read a value which was not there, and notices a loop that waits for one."""

import ast
import functools
import linecache
import sys
import time
from collections.abc import Callable

from npusim.rules.places import Owner, Place, owner_of
from npusim.tools.check import origins
from npusim.tools.check.report import Site
from npusim.tools.check.watch import is_simulation_detail
from npusim.tools.size.report import Read

# A line may read so often in a loop with no end of its own, or at least the second number over the third of seconds.
OPEN_LOOP_READS, FEWEST_READS, OPEN_LOOP_SECONDS = 2000, 10, 30
ANY_READS = 200_000

_ENDLESS = ("count", "cycle", "repeat")


def _is_open(loop: ast.AST) -> bool:
    if isinstance(loop, ast.For) and isinstance(loop.iter, ast.Call):
        return ast.unparse(loop.iter.func).removeprefix("itertools.") in _ENDLESS
    return isinstance(loop, ast.While)


@functools.cache
def _open_loops(file: str) -> list[range]:
    try:
        tree = ast.parse("".join(linecache.getlines(file)))
    except (SyntaxError, ValueError):
        return []
    return [range(node.lineno, node.end_lineno + 1) for node in ast.walk(tree) if _is_open(node)]  # type: ignore[attr-defined]


def _is_in_open_loop() -> bool:
    frame = sys._getframe(1)
    while frame:
        file = frame.f_code.co_filename
        if owner_of(file) is Owner.USER and any(frame.f_lineno in loop for loop in _open_loops(file)):
            return True
        frame = frame.f_back  # type: ignore[assignment]
    return False


class Reads:
    def __init__(self, give_up: Callable[[str], None]) -> None:
        self._give_up = give_up
        self._reads: dict[tuple[Place, Place | None], Read] = {}
        self._runs: dict[tuple[Place, Place | None], tuple[int, float]] = {}  # the count and the time at their start

    def on_read(self, given: str) -> None:
        if is_simulation_detail():
            return
        place, via, _ = origins.here()
        if (key := (place, via)) not in self._reads:
            self._reads[key] = Read(Site.of(place), via and Site.of(via), given, 0)
        read = self._reads[key] = self._reads.pop(key)  # the latest comes last
        now = time.process_time()
        before, since = self._runs.setdefault(key, (read.count, now))
        read.count += 1
        count = read.count - before
        is_long = count >= OPEN_LOOP_READS or (count >= FEWEST_READS and now - since > OPEN_LOOP_SECONDS)
        if count >= ANY_READS or (is_long and _is_in_open_loop()):
            self._give_up(
                f"This line has read a placeholder {count:,} times in a loop that may be waiting for the real value. "
                "If the loop would end by itself, give --steps."
            )

    def forgive(self) -> None:
        """The program is nearer to its end."""
        self._runs.clear()

    def listed(self) -> list[Read]:
        return list(self._reads.values())
