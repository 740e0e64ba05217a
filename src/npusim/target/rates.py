"""How fast each card works, by the figures with which Huawei plans. None of them is fitted to a run.

The source names a card by its peak, not by its chip. Its peaks go as the matrix cores, 24 or 20, and only one of its
cards has 32 GiB; that is how the chips are matched here.
"""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from npusim.target.chips import Chip

SOURCE = "Ascend/msmodeling@84fec85:tensor_cast/device.py"

_CARDS_IN_MACHINE = 8
_TIB = 1 << 40
# The share of each peak that the source expects, and the seconds that it adds to each kernel and collective.
_MATRIX_SHARE, _MEMORY_SHARE, _LINK_SHARE = 0.7, 0.6, 0.7
_START_MATRIX, _START_OTHER, _START_COLLECTIVE = 5e-6, 2e-6, 10e-6
_PCIE = 64e9
_DIRECT = ("all_to_all", "gather", "scatter")  # each rank's share goes straight to it


@dataclass(frozen=True)
class Link:
    peak: float  # bytes a second, one way
    latency: float
    is_mesh: bool = False  # a wire to each other card of the machine, so a smaller group has only its part of the peak

    def seconds(self, size: float, peers: int, rounds: int) -> float:
        if peers < 2:
            return 0
        wires = (peers - 1) / (_CARDS_IN_MACHINE - 1) if self.is_mesh else 1
        return rounds * math.ceil(math.log2(peers)) * self.latency + size / (self.peak * wires * _LINK_SHARE)


@dataclass(frozen=True)
class Rates:
    card: str
    matrix: Mapping[str, float]  # operations a second, by dtype
    memory: float  # bytes a second
    within: Link  # a machine
    between: Link

    def kernel(self, operations: int, dtype: str, memory_bytes: int, host_bytes: int) -> tuple[float, str]:
        """Its seconds, and what limits it. A dtype without a rate is timed as float32."""
        limits = (
            (operations / (self.matrix.get(dtype, self.matrix["float32"]) * _MATRIX_SHARE), "compute"),
            (memory_bytes / (self.memory * _MEMORY_SHARE), "memory"),
            (host_bytes / (_PCIE * _LINK_SHARE), "host copies"),
        )
        seconds, limit = max(limits)
        return seconds + (_START_MATRIX if operations else _START_OTHER), limit

    def transfer(self, kind: str, ranks: Sequence[int], size: int) -> float:
        """The seconds of a collective that moves `size` bytes for each rank, first within machines and then between."""
        if len(set(ranks)) < 2:
            return 0
        machines = Counter(rank // _CARDS_IN_MACHINE for rank in ranks)
        together, rounds = max(machines.values()), 1 + (kind == "all_reduce")
        far = (len(ranks) - together if kind in _DIRECT else len(machines) - 1) / (len(ranks) - 1)
        near_seconds = self.within.seconds(size * (1 - far), together, rounds)
        return _START_COLLECTIVE + near_seconds + self.between.seconds(size * far, len(machines), rounds)


def _peaks(float32: float, bfloat16: float, float16: float) -> dict[str, float]:
    teras = {"float32": float32, "bfloat16": bfloat16, "float16": float16, "int8": 2 * float16}
    return {dtype: peak * 1e12 for dtype, peak in teras.items()}


_A2_LINKS = Link(196e9, 0.5e-6, is_mesh=True), Link(25e9, 1.5e-6)
_A3_LINKS = Link(196e9, 0.5e-6), Link(196e9, 5.5e-6)
_376T = Rates("A2 376T", _peaks(99.5, 353.9, 376), 1.6 * _TIB, *_A2_LINKS)
_RATES = {
    "Ascend910B2": _376T,
    "Ascend910B2C": _376T,
    "Ascend910B3": Rates("A2 313T", _peaks(83, 294.9, 313), 1.6 * _TIB, *_A2_LINKS),
    "Ascend910B4": Rates("A2 280T with 32 GiB", _peaks(75, 245.8, 280), 0.8 * _TIB, *_A2_LINKS),
    "Ascend910_9382": Rates("A3 752T, one die", _376T.matrix, 1.6 * _TIB, *_A3_LINKS),
}


def rates_of(chip: Chip) -> Rates | None:
    return _RATES.get(chip.name)
