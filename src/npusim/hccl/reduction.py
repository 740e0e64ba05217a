"""Reduce operators, for every dtype: Gloo lacks some of each."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch.distributed import ReduceOp

_COMBINE: dict[str, Callable[[torch.Tensor, torch.Tensor], torch.Tensor]] = {
    "SUM": torch.add,
    "PRODUCT": torch.mul,
    "MIN": torch.minimum,
    "MAX": torch.maximum,
    "BAND": torch.bitwise_and,
    "BOR": torch.bitwise_or,
    "BXOR": torch.bitwise_xor,
}
_NATIVE = (torch.float32, torch.float16, torch.bfloat16, torch.float64, torch.int8, torch.int32, torch.int64)
_SIGN_BIT = -(1 << 63)


@dataclass(frozen=True)
class Reduction:
    name: str = "SUM"
    factor: float = 1.0  # of PREMUL_SUM

    @classmethod
    def of(cls, op: ReduceOp) -> "Reduction":
        kind = ReduceOp(op) if isinstance(op, ReduceOp.RedOpType) else op
        name, factor = kind.op.name, kind.__getstate__()[1]  # type: ignore[attr-defined, index]
        return cls(name, float(factor)) if name == "PREMUL_SUM" else cls(name)

    @property
    def core(self) -> str:
        """What is left between `prepare` and `finish`."""
        return self.name if self.name in _COMBINE else "SUM"

    def prepare(self, values: torch.Tensor) -> torch.Tensor:
        """One rank's share, in a dtype that Gloo and ATen both reduce. It may be `values` itself."""
        if values.dtype == torch.uint64:  # flipping the top bit turns unsigned order into signed order
            values = values.view(torch.int64)
            return values ^ _SIGN_BIT if self.name in ("MIN", "MAX") else values
        if values.dtype not in _NATIVE and not values.is_complex():
            values = values.to(torch.float32 if values.is_floating_point() else torch.int64)
        return values * self.factor if self.name == "PREMUL_SUM" else values

    def combine(self, shares: Sequence[torch.Tensor]) -> torch.Tensor:
        return functools.reduce(_COMBINE[self.core], shares)

    def finish(self, total: torch.Tensor, ranks: int, out: torch.Tensor) -> None:
        if self.name == "AVG":
            total = total / ranks if total.is_floating_point() else total.div(ranks, rounding_mode="trunc")
        if out.dtype == torch.uint64:
            total = (total ^ _SIGN_BIT if self.name in ("MIN", "MAX") else total).view(torch.uint64)
        if total is not out:
            out.copy_(total.view(out.shape))


SUM = Reduction()
