"""Binds the calling thread to some of the host's cores."""

import os
import threading

from npusim.target.errors import suffix

_thread = threading.local()


def set_thread_affinity(core_range: list[int] | list[list[int]] | None = None) -> None:
    """`[first, last]`, or a list of such pairs. None asks for the cores near the card, which here are all of them."""
    if core_range is None:
        return reset_thread_affinity()
    is_nested = isinstance(core_range, list) and all(isinstance(pair, list) for pair in core_range)
    cores: set[int] = set()
    for pair in (core_range if is_nested else None) or [core_range]:
        match pair:
            case [int(first), int(last)] if 0 <= first <= last < 1 << 16:
                cores.update(range(first, last + 1))
            case _:
                raise ValueError(f"Invalid core range: {core_range}. Give [first, last] or a list of them." + suffix())
    vars(_thread).setdefault("original", os.sched_getaffinity(0))
    # A script written for a server may name only cores that this host lacks.
    os.sched_setaffinity(0, cores & _thread.original or _thread.original)


def reset_thread_affinity() -> None:
    if original := vars(_thread).pop("original", None):
        os.sched_setaffinity(0, original)
