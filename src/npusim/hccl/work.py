"""The handles that `async_op=True`, `isend` and `irecv` return."""

import atexit
import threading
import time
from collections.abc import Callable, Sequence
from datetime import timedelta

import torch
import torch.distributed as dist

from npusim.hccl import rules
from npusim.target.errors import Code, suffix

_EXIT_GRACE_SECONDS = 5
_running: set[threading.Thread] = set()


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
        self.on_wait: Callable[..., None] = lambda host=False: None  # for the race detector
        if task is None:
            self._future.set_result(self._outputs)
        else:
            self._thread = threading.Thread(target=self._run, args=(task,), name="hccl", daemon=True)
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
        return cls(outputs, wait_for_each if any(work._thread for work in works) else None)

    def _run(self, task: Callable[[], None]) -> None:
        try:
            with torch.inference_mode():  # the only mode that may write both kinds of tensor
                task()
        except Exception as error:
            self._error = error
            self._future.set_exception(error)
        else:
            self._future.set_result(self._outputs)
        _running.discard(threading.current_thread())

    def wait(self, timeout: timedelta = timedelta(0)) -> bool:
        if self._thread:
            self._thread.join(timeout.total_seconds() or None)
            if self._thread.is_alive():
                raise dist.DistBackendError(
                    f"HCCL send or receive timed out after {timeout.total_seconds():g} s: the other rank has not "
                    f"made the matching call{suffix(Code.TIMEOUT, 'DIST')}"
                )
        if isinstance(self._error, MismatchError):
            rules.report_mismatch(str(self._error))
        if self._error:
            raise self._error
        self.on_wait()
        return True

    def synchronize(self) -> None:
        self.wait()

    def block_current_stream(self) -> None:
        self.wait()

    def is_completed(self) -> bool:
        if done := self._future.done():
            self.on_wait(host=True)
        return done

    def is_success(self) -> bool:
        return self._error is None

    def exception(self) -> Exception | None:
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
    for thread in list(_running):
        thread.join(None if seconds is None else max(0, start + seconds - time.monotonic()))


# Not for ever: a rank that is exiting on an error must not wait for peers that are waiting for it.
atexit.register(wait_for_transfers, _EXIT_GRACE_SECONDS)
