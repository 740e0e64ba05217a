"""The bytes that a collective makes one rank send, or receive if that is more, by the algorithm that moves fewest."""

from collections.abc import Sequence
from typing import NamedTuple

from npusim.device.calls import Arguments, tensors
from npusim.hccl.communicator import Communicator


class Traffic(NamedTuple):
    kind: str
    rank: int
    ranks: Sequence[int]  # in the whole job. For a send or a receive, the sender and then the receiver
    size: int


# c10d's operator: (the kind, the arguments that each hold the whole tensor on some rank)
_COLLECTIVES = {
    "allreduce_": ("all_reduce", "tensors"),
    "allreduce_coalesced_": ("all_reduce", "tensors"),
    "reduce_": ("reduce", "tensors"),
    "broadcast_": ("broadcast", "tensors"),
    "allgather_": ("all_gather", "output_tensors"),
    "_allgather_base_": ("all_gather", "output_tensor"),
    "allgather_into_tensor_coalesced_": ("all_gather", "outputs"),
    "reduce_scatter_": ("reduce_scatter", "input_tensors"),
    "_reduce_scatter_base_": ("reduce_scatter", "input_tensor"),
    "reduce_scatter_tensor_coalesced_": ("reduce_scatter", "inputs"),
    "gather_": ("gather", "output_tensors"),
    "scatter_": ("scatter", "input_tensors"),
    "alltoall_": ("all_to_all", "input_tensors", "output_tensors"),
    "alltoall_base_": ("all_to_all", "input", "output"),
    "barrier": ("barrier",),
}


def traffic_of(kind: str, group: Communicator, whole: int) -> Traffic:
    """A rank's own share of the `whole` bytes does not travel, except that a broadcast's receiver has none."""
    others = whole if kind in ("broadcast", "reduce") and group.size > 1 else whole - whole // group.size
    return Traffic(kind, group.global_ranks[group.rank], group.global_ranks, others * (1 + (kind == "all_reduce")))


def _size(value: object) -> int:
    return sum(tensor.nbytes for tensor in tensors(value))


def of_call(name: str, arguments: Arguments) -> Traffic:
    """Of a `c10d::` operator."""
    group = arguments["hccl"].communicator
    if name in ("send", "recv_"):
        own, peer = (group.global_ranks[at] for at in (group.rank, arguments["dst" if name == "send" else "src"]))
        kind, ranks = ("send", (own, peer)) if name == "send" else ("receive", (peer, own))
        return Traffic(kind, own, ranks, _size(arguments["tensors"]))
    kind, *wholes = _COLLECTIVES[name]
    return traffic_of(kind, group, max((_size(arguments[whole]) for whole in wholes), default=0))
