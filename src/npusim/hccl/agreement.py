"""Before each collective the ranks compare what they are about to do. Gloo would hang, abort or mix up the bytes."""

import json
from collections.abc import Sequence
from typing import NamedTuple

import torch

from npusim.hccl import rules
from npusim.numerics.dtypes import short_name


class Call(NamedTuple):
    """One rank's side of a collective."""

    collective: str  # with its reduction and root
    dtype: str = ""  # empty if the rank has no data
    shape: str = ""  # empty if shapes may differ among ranks
    sends: Sequence[int] = ()  # elements to each rank
    receives: Sequence[int] = ()  # elements from each rank
    absence: int = 0  # of its values, under `npusim size`

    def __str__(self) -> str:
        tensor = f"{self.dtype}{self.shape}"
        return f"{self.collective} of {tensor}" if tensor else self.collective

    def encode(self, ranks: int) -> bytes:
        return json.dumps(self).encode().ljust(384 + 40 * ranks)

    @classmethod
    def decode(cls, record: bytes) -> "Call":
        return cls(*json.loads(record))


def dtype_text(*tensors: torch.Tensor) -> str:
    return next((short_name(tensor.dtype) for tensor in tensors if tensor.numel()), "")


def shape_text(tensor: torch.Tensor) -> str:
    return str(list(tensor.shape))[:100]


def _disagreement(one: Call, other: Call, sender: int, receiver: int) -> str | None:
    if one.collective != other.collective:
        return "the collective"
    if one.dtype and other.dtype and one.dtype != other.dtype:
        return "the dtype"
    if one.sends and one.sends[receiver] != other.receives[sender]:
        return f"the size ({one.sends[receiver]} elements sent, {other.receives[sender]} expected)"
    return None


def compare(calls: dict[int, Call]) -> None:
    """Raise if two ranks disagree. `calls` is by global rank, in the group's order, and the same on every rank."""
    ranks = list(calls)
    for sender, one in enumerate(calls.values()):
        for receiver, other in enumerate(calls.values()):
            if subject := _disagreement(one, other, sender, receiver):
                rules.report_mismatch(
                    f"Ranks disagree on {subject}: rank {ranks[sender]} calls {one}, "
                    f"and rank {ranks[receiver]} calls {other}"
                )
    shaped = {call.shape: f"rank {rank} calls {call}" for rank, call in reversed(calls.items()) if call.shape}
    if len(shaped) > 1:
        rules.SHAPE_MISMATCH.broken("Ranks disagree on the shape: " + ", and ".join(sorted(shaped.values())[:2]))
