"""Groups under `npusim size`. They move no absent data, and some of their ranks may have no process.

Such a *stand-in* gives a collective what this rank gives it.
"""

from collections.abc import Callable, Collection, Sequence
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import Tensor

from npusim.device import absence, dry_runs
from npusim.device.absence import Absence
from npusim.hccl.agreement import Call, dtype_text, shape_text
from npusim.hccl.communicator import Communicator
from npusim.hccl.point_to_point import Channel
from npusim.hccl.reduction import SUM, Reduction
from npusim.hccl.work import Work

MOST_PROCESSES = 16

played: Collection[int] | None = None  # the ranks that have a process, unless all do

# A slot for `npusim size`, which is told of the ranks that would have to be played to answer a call.
on_missing: Callable[[Sequence[int]], None] = lambda ranks: None  # noqa: E731


def is_played(rank: int) -> bool:
    return played is None or rank in played


def _leave_out(receives: Sequence[Tensor]) -> None:
    with dry_runs.on(dry_runs.Engine.CPU):
        for tensor in absence.skip_writing(receives):
            if tensor.is_floating_point():
                tensor.fill_(1)


class Sparing(Communicator):
    def __init__(self, store: dist.Store, rank: int, global_ranks: Sequence[int], timeout: timedelta) -> None:
        super().__init__(store, rank, global_ranks, timeout)
        self.played = [at for at, each in enumerate(global_ranks) if is_played(each)]
        self._among = Communicator(store, self.played.index(rank), [global_ranks[at] for at in self.played], timeout)

    def agree(self, call: Call, timeout: timedelta | None = None) -> list[Call]:
        self.calls += 1
        sends, receives = ([counts[at] for at in self.played if counts] for counts in (call.sends, call.receives))
        return self._among.agree(call._replace(sends=sends, receives=receives), timeout or self.timeout)

    def _agree_on_absence(self, call: Call, sends: Sequence[Tensor], receives: Sequence[Tensor]) -> int:
        level = Absence.LARGE if absence.of(receives) == Absence.LARGE else absence.of(sends)
        level = max(level, len(self.played) < self.size)
        return max(each.absence for each in self.agree(call._replace(absence=int(level))))

    def all_reduce(self, tensor: Tensor, reduction: Reduction = SUM, collective: str = "all_reduce") -> Tensor:
        counts = [tensor.numel()] * self.size
        call = Call(f"{collective}({reduction.name})", dtype_text(tensor), shape_text(tensor), counts, counts)
        if (level := self._agree_on_absence(call, [tensor], [tensor])) >= Absence.ABSENT:
            _leave_out([tensor])
            return tensor
        with dry_runs.on(dry_runs.Engine.CPU):
            adds = reduction.name in ("SUM", "PREMUL_SUM") and tensor.dtype != torch.bool
            if adds and self.rank == self.played[0] and (stand_ins := self.size - len(self.played)):
                tensor.mul_(1 + stand_ins)
            self._among.all_reduce(tensor, reduction, collective)
        absence.note([tensor], level)
        return tensor

    def exchange(
        self, collective: str, sends: Sequence[Tensor], receives: Sequence[Tensor], like: Tensor | None = None
    ) -> None:
        counts = [tensor.numel() for tensor in sends], [tensor.numel() for tensor in receives]
        call = Call(collective, dtype_text(*sends, *receives), "" if like is None else shape_text(like), *counts)
        if (level := self._agree_on_absence(call, sends, receives)) >= Absence.ABSENT:
            return _leave_out(receives)
        own = sends[self.rank]
        missing = [at for at in set(range(self.size)).difference(self.played) if receives[at].numel()]
        if len(missing) == 1 and not own.numel():  # the root of a broadcast or a scatter
            on_missing([self.global_ranks[missing[0]]])
        with dry_runs.on(dry_runs.Engine.CPU):
            for at in missing:
                if receives[at].numel() == own.numel():
                    receives[at].copy_(own.reshape(receives[at].shape))
            sides = ([side[at] for at in self.played] for side in (sends, receives))
            self._among.exchange(collective, *sides)  # type: ignore[arg-type]
        absence.note(receives, level)

    def reduce_scatter(
        self, out: Tensor, parts: Sequence[Tensor], reduction: Reduction = SUM, collective: str = "reduce_scatter"
    ) -> Tensor:
        counts = [part.numel() for part in parts], [out.numel()] * self.size
        call = Call(f"{collective}({reduction.name})", dtype_text(out, *parts), "", *counts)
        if self._agree_on_absence(call, parts, [out]) < Absence.ABSENT:
            return super().reduce_scatter(out, parts, reduction, collective)
        _leave_out([out])
        return out


class Nowhere(Channel):
    """The link with a stand-in."""

    def __init__(self, communicator: Communicator, peer: int) -> None:
        ranks, stride = communicator.global_ranks, abs(peer - communicator.rank)
        on_missing(ranks if len(ranks) <= MOST_PROCESSES else ranks[peer % stride :: stride])

    def send(self, tensor: Tensor) -> Work:
        return Work([])

    def receive(self, tensor: Tensor, device_tensor: Tensor) -> Work:
        _leave_out([tensor])
        return Work([device_tensor])
