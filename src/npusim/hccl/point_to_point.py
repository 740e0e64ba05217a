"""Sends and receives between two ranks. HCCL ignores tags, so the n-th send meets the n-th receive."""

import collections
import contextlib
import itertools
import queue
import threading

import torch

from npusim.device import absence
from npusim.hccl.agreement import Call, dtype_text, shape_text
from npusim.hccl.communicator import Communicator
from npusim.hccl.connection import Gloo, bytes_of, connect, explained, own_client
from npusim.hccl.rules import require
from npusim.hccl.work import MismatchError, Work
from npusim.target.errors import Code


def _describe(verb: str, tensor: torch.Tensor) -> Call:
    level = absence.of([tensor])
    size = 0 if level >= absence.Absence.ABSENT else tensor.nbytes
    return Call(verb, dtype_text(tensor), shape_text(tensor), [tensor.numel()], [size], int(level))


class Channel:
    """This rank's link with one peer. Only the two of them take part in making it."""

    def __init__(self, communicator: Communicator, peer: int) -> None:
        self._communicator, self._peer = communicator, peer
        self._side = int(communicator.rank > peer)
        self._sent, self._received = itertools.count(), itertools.count()
        self._connecting = threading.Lock()
        self._gloo: Gloo | None = None

    def send(self, tensor: torch.Tensor) -> Work:
        number, call = next(self._sent), _describe("send", tensor)
        payload = bytes_of(tensor.clone(memory_format=torch.contiguous_format))[: call.receives[0]]
        header = torch.frombuffer(bytearray(call.encode(1)), dtype=torch.uint8)

        def transfer() -> None:
            with explained(f"{call} to rank {self._global(self._peer)}", self._communicator.timeout):
                self._put(2 * number, header)
                self._put(2 * number + 1, payload)

        return Work([], transfer)

    def receive(self, tensor: torch.Tensor, device_tensor: torch.Tensor) -> Work:
        number, call = next(self._received), _describe("recv", tensor)

        def transfer() -> None:
            # The header gives the sender's size: Gloo aborts the process when a message overflows its buffer.
            with explained(f"{call} from rank {self._global(self._peer)}", self._communicator.timeout):
                theirs = Call.decode(self._take(2 * number, len(call.encode(1))).numpy().tobytes())
                payload = self._take(2 * number + 1, theirs.receives[0])
            require(
                (theirs.dtype, theirs.sends) == (call.dtype, call.sends),
                f"Ranks disagree on a message: rank {self._global(self._peer)} calls {theirs}, "
                f"and rank {self._global(self._communicator.rank)} calls {call}",
                error=MismatchError,
            )
            if payload.numel():
                tensor.copy_(payload.view(tensor.dtype).view(tensor.shape))
            absence.note([tensor], theirs.absence)

        return Work([device_tensor], transfer)

    def _global(self, rank: int) -> int:
        return self._communicator.global_ranks[rank]

    def _connected(self) -> Gloo:
        with self._connecting:
            if self._gloo is None:
                low, high = sorted((self._communicator.rank, self._peer))
                store, timeout = self._communicator.store, self._communicator.timeout
                self._gloo = connect(own_client(store), f"{low}-{high}", self._side, 2, timeout)
            return self._gloo

    def _put(self, tag: int, data: torch.Tensor) -> None:
        self._connected().send([data], 1 - self._side, tag).wait(self._communicator.timeout)

    def _take(self, tag: int, size: int) -> torch.Tensor:
        data = torch.empty(size, dtype=torch.uint8)
        self._connected().recv([data], 1 - self._side, tag).wait(self._communicator.timeout)
        return data


class Loop(Channel):
    """A rank's link with itself, which `batch_isend_irecv` allows."""

    def __init__(self, communicator: Communicator, peer: int) -> None:
        super().__init__(communicator, peer)
        self._slots: dict[int, queue.SimpleQueue[torch.Tensor]] = collections.defaultdict(queue.SimpleQueue)

    def _put(self, tag: int, data: torch.Tensor) -> None:
        self._slots[tag].put(data)

    def _take(self, tag: int, size: int) -> torch.Tensor:
        taken = []
        with contextlib.suppress(queue.Empty):
            taken.append(self._slots[tag].get(timeout=self._communicator.timeout.total_seconds()))
        del self._slots[tag]
        require(taken, "this rank sent nothing to itself", Code.TIMEOUT)
        return taken[0]
