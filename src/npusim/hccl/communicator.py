"""Collectives on CPU tensors. Each is complete when it returns, as operators are."""

import threading
from collections.abc import Sequence
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import Tensor

from npusim.hccl.agreement import Call, compare, dtype_text, shape_text
from npusim.hccl.connection import Gloo, bytes_of, connect, explained
from npusim.hccl.reduction import SUM, Reduction
from npusim.hccl.window import Window


def _memory(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


class Communicator:
    def __init__(self, store: dist.Store, rank: int, global_ranks: Sequence[int], timeout: timedelta) -> None:
        self.store, self.rank, self.global_ranks, self.timeout = store, rank, global_ranks, timeout
        self.size = len(global_ranks)
        self.calls = 0
        self.gloo: Gloo | None = None
        self.window: Window | None = None
        self._turn = threading.RLock()  # backward runs on another thread

    def agree(self, call: Call, timeout: timedelta | None = None) -> list[Call]:
        """Wait for every rank, and give their calls. Raise on all of them unless those fit together."""
        self.calls += 1
        records = [call.encode(self.size)]
        if self.size > 1:
            ours = torch.frombuffer(bytearray(records[0] * self.size), dtype=torch.uint8).view(self.size, -1)
            theirs = torch.empty_like(ours)
            options = dist.distributed_c10d.AllToAllOptions()
            options.timeout = timeout or self.timeout
            with self._turn, explained(str(call), options.timeout):
                self._connected(options.timeout).alltoall_base(theirs, ours, [], [], options).wait()
            records = [row.tobytes() for row in theirs.numpy()]
        calls = [Call.decode(record) for record in records]
        compare(dict(zip(self.global_ranks, calls)))
        return calls

    def _connected(self, timeout: timedelta) -> Gloo:
        if self.gloo is None:
            self.gloo = connect(self.store, "all", self.rank, self.size, timeout)
        return self.gloo

    def barrier(self, timeout: timedelta | None = None) -> None:
        self.agree(Call("barrier"), timeout)

    def all_reduce(self, tensor: Tensor, reduction: Reduction = SUM, collective: str = "all_reduce") -> Tensor:
        counts = [tensor.numel()] * self.size
        call = Call(f"{collective}({reduction.name})", dtype_text(tensor), shape_text(tensor), counts, counts)
        total = reduction.prepare(tensor).contiguous()
        options = dist.AllreduceOptions()
        options.reduceOp, options.timeout = getattr(dist.ReduceOp, reduction.core), self.timeout
        with self._turn:
            self.agree(call)
            if self.size > 1:
                with explained(str(call), self.timeout):
                    reals = torch.view_as_real(total) if total.is_complex() else total
                    self._connected(self.timeout).allreduce([reals], options).wait()
        reduction.finish(total, self.size, tensor)
        return tensor

    def exchange(
        self, collective: str, sends: Sequence[Tensor], receives: Sequence[Tensor], like: Tensor | None = None
    ) -> None:
        """Send `sends[r]` to rank r, and fill `receives[r]` from it. All ranks should agree on the shape of `like`."""
        call = Call(
            collective,
            dtype_text(*sends, *receives),
            "" if like is None else shape_text(like),
            [tensor.numel() for tensor in sends],
            [tensor.numel() for tensor in receives],
        )
        overwritten = {_memory(tensor) for tensor in receives}
        outgoing = {id(tensor): tensor for tensor in sends}  # one copy at most of a tensor that goes to every rank
        for key, tensor in outgoing.items():
            tensor = tensor.clone() if _memory(tensor) in overwritten else tensor
            outgoing[key] = bytes_of(tensor.contiguous())
        incoming = [tensor if tensor.is_contiguous() else tensor.new_empty(tensor.shape) for tensor in receives]
        with self._turn:
            self.agree(call)
            self._move(call, [outgoing[id(tensor)] for tensor in sends], [bytes_of(tensor) for tensor in incoming])
        for tensor, landed in zip(receives, incoming):
            if landed is not tensor:
                tensor.copy_(landed)

    def _move(self, call: Call, sends: Sequence[Tensor], receives: Sequence[Tensor]) -> None:
        receives[self.rank].copy_(sends[self.rank])
        peers = [peer for peer in range(self.size) if peer != self.rank]
        if peers:
            gloo = self._connected(self.timeout)
            with explained(str(call), self.timeout):
                works = [gloo.recv([receives[peer]], peer, 0) for peer in peers if receives[peer].numel()]
                works += [gloo.send([sends[peer]], peer, 0) for peer in peers if sends[peer].numel()]
                for work in works:
                    work.wait(self.timeout)

    def only(self, root: int, tensor: Tensor) -> list[Tensor]:
        """One side of an exchange in which only `root` has anything."""
        nothing = tensor.new_empty(0)
        return [tensor if rank == root else nothing for rank in range(self.size)]

    def reduce_scatter(
        self, out: Tensor, parts: Sequence[Tensor], reduction: Reduction = SUM, collective: str = "reduce_scatter"
    ) -> Tensor:
        """Reduce every rank's `parts[r]` into rank r's `out`."""
        shares = out.new_empty(self.size, out.numel()).unbind()
        self.exchange(f"{collective}({reduction.name})", parts, shares)
        reduction.finish(reduction.combine([reduction.prepare(share) for share in shares]), self.size, out)
        return out

    def all_gather(self, tensor: Tensor, collective: str) -> Tensor:
        """Every rank's tensor, stacked."""
        gathered = tensor.new_empty(self.size, *tensor.shape)
        self.exchange(collective, [tensor] * self.size, gathered.unbind(), like=tensor)
        return gathered

    def all_to_all(self, rows: Tensor, sent: Sequence[int], received: Sequence[int], collective: str) -> Tensor:
        """Send runs of `sent[r]` rows to each rank r in turn, and return the runs received."""
        result = rows.new_empty(sum(received), *rows.shape[1:])
        self.exchange(collective, rows.split(list(sent)), result.split(list(received)))
        return result


class Unconnected(Communicator):
    """A group for calls without values: results have their shapes, and nothing moves."""

    def __init__(self, size: int, rank: int = 0, window: Window | None = None) -> None:
        self.rank, self.size, self.window = rank, size, window

    def barrier(self, timeout: timedelta | None = None) -> None:
        pass

    def all_reduce(self, tensor: Tensor, reduction: Reduction = SUM, collective: str = "") -> Tensor:
        return tensor

    def exchange(
        self, collective: str, sends: Sequence[Tensor], receives: Sequence[Tensor], like: Tensor | None = None
    ) -> None:
        pass
