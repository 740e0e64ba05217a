"""Runs a program and outlives it. When asked to stop, it stops all that the program has started, and nothing else."""

import collections
import contextlib
import math
import os
import select
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import IO, NamedTuple

from npusim.tools.check import keeper

_GRACE_SECONDS = 1.0
_CLEAN_UP_SECONDS = 10.0
_POLL_SECONDS = 0.05


# Is given a way to list the program's processes, several times a second. True ends them all.
Watcher = Callable[[Callable[[], list[int]]], bool]


class Ending(NamedTuple):
    status: int
    interrupted: bool
    left_running: int


def _descendants(root: int) -> list[int]:
    children = collections.defaultdict(list)
    for pid in filter(str.isdecimal, os.listdir("/proc")):
        with contextlib.suppress(OSError, IndexError):  # it has just ended
            children[int(Path("/proc", pid, "stat").read_bytes().rpartition(b")")[2].split()[1])].append(int(pid))
    family = [root]
    for parent in family:
        family += children.pop(parent, ())
    return family[1:]


def _send(number: int, pids: Iterable[int]) -> None:
    for pid in pids:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.kill(pid, number)


def _has_keyboard() -> bool:
    """Whether Ctrl-C reaches the program by itself. A second one from us could break off its saving of a checkpoint."""
    try:
        with open(os.ctermid(), "rb", buffering=0) as terminal:
            return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    except OSError:
        return False


def _wait_for_program(root: subprocess.Popen, news: IO[bytes], stops: list[int], watcher: Watcher | None) -> int:
    """The first stop is for the program alone, which may have its own way to end its workers."""
    program, pass_on_at = int(news.readline() or 0), None
    while not select.select([news], [], [], _POLL_SECONDS)[0]:
        if len(stops) > 1:
            _send(signal.SIGKILL, _descendants(root.pid))
        elif watcher and watcher(lambda: _descendants(root.pid)):
            _wait_for_rest(root, stops, _CLEAN_UP_SECONDS, signal.SIGKILL)
        elif stops and pass_on_at is None:
            # A SIGINT that is not from the keyboard may still have gone to the whole group, so give that time to work.
            delay = 0 if stops[0] != signal.SIGINT else math.inf if _has_keyboard() else _GRACE_SECONDS
            pass_on_at = time.monotonic() + delay
        elif pass_on_at and time.monotonic() >= pass_on_at:
            _send(stops[0], [program])
            pass_on_at = math.inf
    return int(news.readline() or root.wait())


def _wait_for_rest(root: subprocess.Popen, stops: list[int], seconds: float, number: int | None = None) -> None:
    deadline = time.monotonic() + seconds
    if number and root.poll() is None:
        _send(number, _descendants(root.pid))
    while root.poll() is None and time.monotonic() < deadline:
        if len(stops) > 1 or number == signal.SIGKILL:  # again and again, because one may just have forked
            _send(signal.SIGKILL, _descendants(root.pid))
        time.sleep(_POLL_SECONDS)


def supervise(command: list[str], environment: dict[str, str], watcher: Watcher | None = None) -> Ending:
    stops: list[int] = []
    heeded = [number for number in keeper.STOPS if signal.getsignal(number) != signal.SIG_IGN]  # such as under nohup
    reading, writing = os.pipe()
    with contextlib.ExitStack() as stack:
        news = stack.enter_context(open(reading, "rb", buffering=0))
        for number in heeded:
            stack.callback(signal.signal, number, signal.signal(number, lambda number, _: stops.append(number)))
        with open(writing, "wb"):
            start = [sys.executable, "-I", "-S", keeper.__file__, str(writing), *command]
            root = subprocess.Popen(start, env=environment, pass_fds=[writing])
        stack.callback(root.wait)
        stack.callback(root.kill)
        status = _wait_for_program(root, news, stops, watcher)
        _wait_for_rest(root, stops, _GRACE_SECONDS)
        if stops:
            _wait_for_rest(root, stops, _CLEAN_UP_SECONDS, signal.SIGTERM)
            _wait_for_rest(root, stops, _CLEAN_UP_SECONDS, signal.SIGKILL)
        return Ending(status, bool(stops), len(_descendants(root.pid)) if root.poll() is None else 0)
