"""Marks and ranges, which a running profiler with `mstx=True` puts in its trace. All are timed on the host."""

import functools
import itertools
import threading
import time
import warnings
from collections.abc import Callable
from typing import Any

import torch

__all__ = ["annotate", "mstx"]

_listeners: list[Callable[[str, str, int], None]] = []  # told (message, domain, start) as each range ends
_open: dict[int, tuple[str, str, int]] = {}
_ids = itertools.count(1)
_thread = threading.local()


def _pushed(domain: str) -> list[int]:
    return vars(_thread).setdefault(domain, [])


def _is_valid(message: object, stream: object, domain: object) -> bool:
    """A marker must not stop the program, so bad arguments only warn."""
    for name, value, valid, allowed in (
        ("message", message, message and isinstance(message, str), "some text"),
        ("stream", stream, stream is None or isinstance(stream, torch.Stream), "a stream or None"),
        ("domain", domain, domain and isinstance(domain, str), "some text"),
    ):
        if not valid:
            warnings.warn(f"Invalid {name} for mstx: expected {allowed}, but got {value!r}.", stacklevel=3)
            return False
    return True


class annotate:
    """A range around a `with` block, or around each call of the decorated function."""

    def __init__(self, message: str = "", stream: Any = None, domain: str = "default") -> None:
        self.message, self.stream, self.domain = message, stream, domain
        self.range_id = 0

    def __enter__(self) -> "annotate":
        self.range_id = mstx.range_start(self.message, self.stream, self.domain)
        return self

    def __exit__(self, *exception: object) -> None:
        mstx.range_end(self.range_id, self.domain)

    def __call__(self, func: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(func)
        def annotated(*args: Any, **kwargs: Any) -> Any:
            with annotate(self.message or func.__name__, self.stream, self.domain):
                return func(*args, **kwargs)

        return annotated


class mstx:
    annotate = annotate

    @staticmethod
    def mark(message: str, stream: Any = None, domain: str = "default") -> None:
        mstx.range_end(mstx.range_start(message, stream, domain))

    @staticmethod
    def range_start(message: str, stream: Any = None, domain: str = "default") -> int:
        """The id to give `range_end`, or 0 for bad arguments."""
        if not _is_valid(message, stream, domain):
            return 0
        range_id = next(_ids)
        _open[range_id] = (message, domain, time.time_ns())
        return range_id

    @staticmethod
    def range_end(range_id: int, domain: str = "default") -> None:
        """An id is unique across domains, so it alone names the range."""
        if not isinstance(range_id, int):
            warnings.warn(f"Invalid range_id for mstx: expected range_start's, but got {range_id!r}.", stacklevel=2)
        elif ended := _open.pop(range_id, None):
            for listener in tuple(_listeners):
                listener(*ended)

    @staticmethod
    def range_push(message: str, stream: Any = None, domain: str = "default") -> int:
        """The depth of the new range, from 0, or -1 for bad arguments."""
        if not (range_id := mstx.range_start(message, stream, domain)):
            return -1
        _pushed(domain).append(range_id)
        return len(_pushed(domain)) - 1

    @staticmethod
    def range_pop(domain: str = "default") -> int:
        """The depth of the range that this ends, or -1 if there is none."""
        if not _is_valid("pop", None, domain) or not _pushed(domain):
            return -1
        mstx.range_end(_pushed(domain).pop())
        return len(_pushed(domain))

    @staticmethod
    def mstx_range(message: str, stream: Any = None, domain: str = "default") -> Any:
        return annotate(message, stream, domain)
