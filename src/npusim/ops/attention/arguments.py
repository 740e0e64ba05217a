"""The attention operators' spellings, lengths, `out` tensors and workspaces."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar

import torch

from npusim.device import dry_runs
from npusim.device.calls import Arguments
from npusim.device.plans import Check
from npusim.numerics.preconditions import has_values
from npusim.ops.bodies import takes
from npusim.target.errors import require

Lengths = list[int] | torch.Tensor | None

NO_WORKSPACE = "The workspace is empty: the size that the chip asks for is not public."

# Upstream reads these on the host, and checks that they are there.
_V3_LENGTHS = ("actual_seq_qlen", "actual_seq_kvlen")
_READ_ON_HOST = {
    "npu::npu_fusion_attention_v3": _V3_LENGTHS,
    "npu::npu_fusion_attention_grad_v3": _V3_LENGTHS,
    "atb::npu_ring_mla": ("seqlen",),
}


class Spelt:
    """A record of arguments that several schemas spell differently. Its errors use the caller's spelling."""

    spellings: ClassVar[dict[str, str]] = {}

    @classmethod
    def taken(cls, without: Sequence[str] = (), /, **fields: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
        """`takes` this record, from a schema that has these names for some of its fields."""
        record = type(cls.__name__, (cls,), {"spellings": {field: name for name, field in fields.items()}})
        return takes(record, without=without, **fields)

    def name(self, field: str) -> str:
        return self.spellings.get(field, field)


def is_traced(tensor: torch.Tensor) -> bool:
    """Whether a compiler asks only for the results' shapes. Its lengths may be symbolic, and a check would fix them."""
    return not (has_values(tensor) or dry_runs.is_outlining())


def integers(values: Lengths) -> list[int]:
    return values.flatten().tolist() if isinstance(values, torch.Tensor) else values or []


def fill(out: torch.Tensor, result: torch.Tensor, name: str = "out") -> torch.Tensor:
    """Write a result as the kernels do: into the caller's memory, whose shape stays."""
    if out.dtype != result.dtype or out.numel() != result.numel():
        wanted, found = (f"{tensor.dtype} {list(tensor.shape)}" for tensor in (result, out))
        require(False, f"{name} must hold the result, {wanted}, but is {found}")
    return out.copy_(result.reshape(out.shape))


def workspace_like(query: torch.Tensor) -> torch.Tensor:
    """The scratch memory that the simulator needs: none."""
    return query.new_empty(0, dtype=torch.uint8)


def _require_on_host(names: tuple[str, ...], arguments: Arguments) -> None:
    for name in names:
        if (tensor := arguments[name]) is not None:
            require(tensor.is_cpu, f"{name}: tensor must be on CPU, but is on {tensor.device}")


def host_length_checks(name: str) -> Iterator[Check]:
    if names := _READ_ON_HOST.get(name.removesuffix(".out")):
        yield Check(functools.partial(_require_on_host, names), always=True)
