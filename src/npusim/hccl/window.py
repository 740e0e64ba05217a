"""Device memory that other ranks write into unasked. Gloo needs both sides to call, so writes go through the store."""

import atexit
import contextlib
import itertools
import struct
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta

import torch
import torch.distributed as dist

from npusim.device.core import native
from npusim.hccl.connection import explained, own_client, unused_part
from npusim.hccl.rules import require
from npusim.target.errors import Code

Write = tuple[int, bytes]  # an offset in the window, and what goes there

BUSY = struct.pack("i", 1)
_PAIR = struct.Struct("qq")
_CHUNK = 4 << 20  # a TCP store takes no value over 8 MiB
_POLL_SECONDS = 0.01

_open: list["Window"] = []


def _wait(condition: Callable[[], object], timeout: timedelta) -> bool:
    deadline = time.monotonic() + timeout.total_seconds()
    while not condition():
        if time.monotonic() >= deadline:
            return False
        time.sleep(_POLL_SECONDS)
    return True


def arrives(condition: Callable[[], object]) -> bool:
    """Wait until writes from other ranks make `condition` true. With no window open, none can come."""
    return _wait(condition, max((window.timeout for window in _open), default=timedelta(0)))


def _unpack(message: bytes) -> Iterator[Write]:
    start = 0
    while start < len(message):
        offset, length = _PAIR.unpack_from(message, start)
        start += _PAIR.size + length
        yield offset, message[start - length : start]


class Window:
    def __init__(self, store: dist.Store, rank: int, size: int, peers: Sequence[int], timeout: timedelta) -> None:
        self.memory, self.timeout = torch.zeros(size, dtype=torch.int8, device="npu"), timeout
        self._bytes = native.to_host(self.memory).view(torch.uint8).numpy().data
        self._store, self._rank = unused_part(own_client(store), "window", rank), rank
        self._store.set(f"{rank}/size", str(size))
        with explained("window exchange", timeout):
            self._store.wait([f"{peer}/size" for peer in peers], timeout)
        self._sizes = {peer: int(self._store.get(f"{peer}/size")) for peer in (*peers, rank)}
        self._closing = threading.Event()
        self._listener = threading.Thread(target=self._listen, name="hccl window", daemon=True)
        self._listener.start()
        _open.append(self)
        atexit.register(self.close)

    def write(self, peer: int, writes: Sequence[Write], unless_busy: int = -1) -> None:
        """Write in this order, once the word at `unless_busy`, if one is given, is not `BUSY`."""
        require(peer in self._sizes, f"rank {peer} is not among the peer_ranks of this rank's window")
        end = max(offset + len(data) for offset, data in writes)
        require(end <= self._sizes[peer], f"rank {peer}'s window has {self._sizes[peer]} bytes, but needs {end}")
        message = b"".join(_PAIR.pack(offset, len(data)) + data for offset, data in writes)
        starts = range(0, len(message), _CHUNK)
        with explained(f"write to the window of rank {peer}", self.timeout):
            key = f"{peer}/{self._store.add(f'{peer}/messages', 1)}"
            for chunk, start in enumerate(starts):
                self._store.set(f"{key}/{chunk}", message[start : start + _CHUNK])  # type: ignore[arg-type]
            self._store.set(key, f"{len(starts)} {unless_busy}")
            _wait(lambda: self._store.check([f"{peer}/closed"]) or not self._store.check([key]), self.timeout)
            if self._store.check([key]):
                raise RuntimeError("the window was closed, or its last contents were not taken")

    def _listen(self) -> None:
        keys = (f"{self._rank}/{number}" for number in itertools.count(1))
        expected, waiting = next(keys), []
        with contextlib.suppress(dist.DistError):  # the store's rank has gone, which every writer finds out itself
            while not self._closing.wait(_POLL_SECONDS):
                while self._store.check([expected]):
                    chunks, unless_busy = map(int, self._store.get(expected).split())
                    waiting.append((expected, chunks, unless_busy))
                    expected = next(keys)
                waiting = [message for message in waiting if not self._deliver(*message)]
            self._store.set(f"{self._rank}/closed", "")

    def _deliver(self, key: str, chunks: int, unless_busy: int) -> bool:
        if unless_busy >= 0 and self._bytes[unless_busy : unless_busy + len(BUSY)] == BUSY:
            return False
        parts = [f"{key}/{chunk}" for chunk in range(chunks)]
        for offset, data in _unpack(b"".join(map(self._store.get, parts))):
            self._bytes[offset : offset + len(data)] = data
        for name in (*parts, key):
            self._store.delete_key(name)
        return True

    def close(self) -> None:
        if self in _open:
            _open.remove(self)
            atexit.unregister(self.close)
            self._closing.set()
            self._listener.join()


def registered(window: Window | None) -> Window:
    cure = "Call _window_register_and_exchange on the group's npu backend first."
    require(window, f"window memory must be registered before get. {cure}", Code.UNAVAIL)
    assert window
    return window
