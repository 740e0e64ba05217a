"""The handles that `async_op=True`, `isend` and `irecv` return."""

import functools
import threading
import time
from collections.abc import Callable, Sequence
from datetime import timedelta

import torch
import torch.distributed as dist

from npusim.device import streams
from npusim.hccl import rules
from npusim.target.errors import Code
from npusim.target.exits import fail_at_exit_if

_EXIT_GRACE_SECONDS = 5
_running: set[threading.Thread] = set()
_unseen: dict["Work", None] = {}  # running or failed, and the program has not been told of an error; oldest first


class MismatchError(RuntimeError):
    """Found in the background, and reported as a broken rule at the user's `wait`."""


class Work(dist.Work):
    """Complete from the start, unless it is given a task to run in the background."""

    def __init__(self, outputs: Sequence[torch.Tensor], task: Callable[[], None] | None = None) -> None:
        super().__init__()
        self._outputs = list(outputs)
        self._error: Exception | None = None
        self._future: torch.futures.Future = torch.futures.Future()
        self._thread = None
        self._parts: Sequence[Work] = ()
        self.wait_watchers: list[Callable[..., None]] = []  # the race detector and the clock
        if task is None:
            self._future.set_result(self._outputs)
        else:
            self._thread = threading.Thread(target=self._run, args=(task,), name="hccl", daemon=True)
            _watch()
            _unseen[self] = None
            _running.add(self._thread)
            self._thread.start()

    @classmethod
    def of_all(cls, works: Sequence["Work"]) -> "Work":
        def wait_for_each() -> None:
            for work in works:
                if work._thread:
                    work._thread.join()
                if work._error:
                    raise work._error

        outputs = [tensor for work in works for tensor in work._outputs]
        whole = cls(outputs, wait_for_each if any(work._thread for work in works) else None)
        whole._parts = works
        _unseen.pop(whole, None)  # its errors are those of its parts
        return whole

    def _run(self, task: Callable[[], None]) -> None:
        try:
            with torch.inference_mode():  # the only mode that may write both kinds of tensor
                task()
        except Exception as error:
            self._error = error
            self._future._set_unwrap_func(lambda _: self._raise_error())  # as `set_exception` does
            self._future.set_result(error)
        else:
            _unseen.pop(self, None)
            self._future.set_result(self._outputs)
        _running.discard(threading.current_thread())

    def _mark_seen(self) -> None:
        _unseen.pop(self, None)
        for part in self._parts:
            part._mark_seen()

    def _raise_error(self) -> None:
        if error := self.exception():
            if isinstance(error, MismatchError):
                rules.MISMATCH.broken(str(error).partition("\n")[0])
            raise error

    def wait(self, timeout: timedelta = timedelta(0)) -> bool:
        if self._thread:
            self._mark_seen()
            self._thread.join(timeout.total_seconds() or None)
            rules.require(
                not self._thread.is_alive(),
                f"HCCL send or receive timed out after {timeout.total_seconds():g} s: the other rank has not made "
                "the matching call",
                Code.TIMEOUT,
                error=dist.DistBackendError,
            )
        self._raise_error()
        self.on_wait()
        return True

    def on_wait(self, host: bool = False) -> None:
        for watcher in self.wait_watchers:
            watcher(host=host)

    def synchronize(self) -> None:
        self.wait()

    def block_current_stream(self) -> None:
        self.wait()

    def is_completed(self) -> bool:
        if done := self._future.done():
            self.on_wait(host=True)
        return done

    def is_success(self) -> bool:
        return self.exception() is None

    def exception(self) -> Exception | None:
        if self._error:
            self._mark_seen()
        return self._error

    def result(self) -> list[torch.Tensor]:
        return self._outputs

    def get_future(self) -> torch.futures.Future:
        self.on_wait(host=True)  # we cannot tell which streams will wait for the future
        return self._future

    def for_dispatcher(self) -> torch.ScriptObject:
        """A C++ handle on the same future. It outlives this object, which C++ callers such as DDP do not keep."""
        future = self._future
        if self._outputs and not self._thread:  # DDP's built-in hooks want a typed list, which only `fork` makes
            future = torch._C.fork(lambda: self._outputs)  # type: ignore[assignment]
        return torch._C._distributed_c10d._create_work_from_future(future).boxed()  # type: ignore[attr-defined]


def wait_for_transfers(seconds: float | None = None) -> None:
    """Wait for the sends and receives in flight, as synchronising a device does."""
    start = time.monotonic()
    for thread in _running - {threading.current_thread()}:
        thread.join(None if seconds is None else max(0, start + seconds - time.monotonic()))


def raise_unseen_error() -> None:
    """Raise the oldest error of the sends and receives that nobody has waited for."""
    for work in list(_unseen):
        work._raise_error()


def _on_stream_action(action: str, device: int, stream: int, subject: int) -> None:
    if action == "synchronize_device":
        wait_for_transfers()
    if action.startswith("synchronize"):
        raise_unseen_error()


def _errors_at_exit() -> str:
    # Not for ever: a rank that is exiting on an error must not wait for peers that are waiting for it.
    wait_for_transfers(_EXIT_GRACE_SECONDS)
    errors = []
    for work in list(_unseen):
        try:
            work._raise_error()
            errors.append(
                f"The other rank had not made the matching call {_EXIT_GRACE_SECONDS} s after this one ended."
            )
        except Exception as error:
            errors.append(f"{type(error).__name__}: {error}")
    return "\n".join(
        f"npusim: a send or receive that nobody waited for failed. {error}" for error in dict.fromkeys(errors)
    )


@functools.cache
def _watch() -> None:
    """Only a program that sends or receives pays for this."""
    streams.watch_streams(_on_stream_action)
    fail_at_exit_if(_errors_at_exit)
