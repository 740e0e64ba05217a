"""What this thread is doing with a kernel: going through it for its types, or running one of its programs."""

import contextlib
import sys
import threading
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

Line = tuple[str, int]  # file, line

MOST_ELEMENTS = 1 << 20  # in a block


@dataclass
class Survey:
    """What the front end finds. It has no values: loads give zeros, and both ways of a branch are taken."""

    line: Line = ("", 0)
    largest_moved: tuple[int, Line] = (0, line)  # in bytes, of the blocks that are loaded or stored
    largest_computed: tuple[int, Line] = (0, line)
    float64_line: Line | None = None
    doubts: dict[str, Line] = field(default_factory=dict)  # where it first does what the compiler often refuses
    uses: set[str] = field(default_factory=set)  # of "dot", "atomics" and "sub_vec_id"

    def doubt(self, feature: str) -> None:
        self.doubts.setdefault(feature, self.line)

    def see(self, data: Any, *, moved: bool = False, is_float: bool = False) -> None:
        if data.size > MOST_ELEMENTS:
            raise ValueError(f"numel ({data.size}) exceeds triton maximum tensor numel ({MOST_ELEMENTS})")
        if moved:
            self.largest_moved = max(self.largest_moved, (data.nbytes, self.line))
            if data.dtype.itemsize == 1 and data.dtype.name.startswith("float8"):
                self.doubt("float8")
        elif is_float:  # blocks of integers may be addresses, which the compiler never makes
            self.largest_computed = max(self.largest_computed, (data.nbytes, self.line))
            if data.dtype == np.float64:
                self.float64_line = self.float64_line or self.line


@dataclass
class Execution:
    """One launch, at one of its programs."""

    name: str
    grid: tuple[int, ...]
    regions: list[Any]
    checks_assertions: bool
    program: tuple[int, ...] = (0, 0, 0)
    sub_core: int = 0
    hazards: Any = None  # under `npusim check`
    is_trial: bool = False  # a repeat that must say nothing
    idle_polls: int = 0
    reported: set[Any] = field(default_factory=set)


class _State(threading.local):
    survey: Survey | None = None
    execution: Any = None
    activity: Survey | Execution | None = None


state = _State()


@contextlib.contextmanager
def inside(activity: Survey | Execution) -> Iterator[None]:
    outer = dict(vars(state))
    state.activity = activity
    state.survey, state.execution = (activity, None) if isinstance(activity, Survey) else (None, activity)
    try:
        with np.errstate(all="ignore"):
            yield
    finally:
        vars(state).clear()
        vars(state).update(outer)


def running() -> Execution:
    if state.execution is None:
        raise ValueError("Did you forget to add @triton.jit? The language works only inside a kernel.")
    return state.execution


def kernel_line() -> Line:
    """The innermost line of a kernel that is running."""
    frame: Any = sys._getframe(1)
    while "_triton_assigned" not in frame.f_globals:
        frame = frame.f_back
    return frame.f_code.co_filename, frame.f_lineno
