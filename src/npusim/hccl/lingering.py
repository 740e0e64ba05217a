"""A rank that puts a CPU tensor on a queue must outlive the parent's `get`, which fetches the memory from it.

Releasing a card takes long enough for that, and programs come to rely on it. Here a rank would exit at once.
"""

import multiprocessing
import threading
import time
from multiprocessing import resource_sharer, util

_SECONDS = 10
_PRIORITY = 5  # after the queues are closed, and before the socket that serves their tensors is removed


def _unfetched() -> bool:
    is_feeding = any(thread.name == "QueueFeederThread" for thread in threading.enumerate())
    return is_feeding or bool(resource_sharer._resource_sharer._cache)  # type: ignore[attr-defined]


def _linger() -> None:
    deadline = time.monotonic() + _SECONDS
    while _unfetched() and time.monotonic() < deadline:
        time.sleep(0.01)
    resource_sharer.stop(_SECONDS)  # lets the last transfer end


def install() -> None:
    if multiprocessing.parent_process():
        util.Finalize(None, _linger, exitpriority=_PRIORITY)
