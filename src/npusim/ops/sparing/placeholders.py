"""What a small result holds when its operands had no values: 1 for a float, 0 for an integer, and that all is well.

Indices are spread evenly instead, or every token would go to one expert.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from npusim.device import absence
from npusim.device.calls import Arguments

_SPREAD = "Choices among values that were not there (top-k, argmax, sorting, sampling) are spread evenly."
_BALANCED = "Experts are balanced: each gets the same number of tokens."

# operator: (the argument that is chosen from, the position of the indices among the results)
_CHOICES = {
    **dict.fromkeys(("aten::argmax", "aten::argmin", "aten::multinomial"), ("self", 0)),
    **dict.fromkeys(("aten::topk", "aten::sort", "aten::max", "aten::min"), ("self", 1)),
    **dict.fromkeys(("npu::npu_moe_gating_top_k", "npu::npu_moe_gating_top_k_softmax"), ("x", 1)),
    "npu::npu_moe_gating_top_k_softmax_v2": ("x", 1),
}


def chooses(packet: str, arguments: Arguments) -> bool:
    """Whether the call picks among floats, which placeholders would have it do alike for every row."""
    if packet in ("aten::max", "aten::min") and "dim" not in arguments:
        return False
    return packet in _CHOICES and arguments[_CHOICES[packet][0]].is_floating_point()


def _spread(packet: str, arguments: Arguments, indices: Tensor) -> None:
    source = arguments[_CHOICES[packet][0]]
    dim = arguments.get("dim", None if packet.startswith("aten::arg") else -1)
    count = source.numel() if dim is None or not source.dim() else source.shape[dim]
    rows = indices.movedim(dim, -1) if dim is not None and indices.dim() == source.dim() > 0 else indices
    # Sampling starts in the middle of the vocabulary: tokens that end a text lie at one end of it.
    first = count // 2 if packet in ("aten::argmax", "aten::multinomial", "aten::max") else 0
    rows.copy_(torch.arange(first, first + rows.numel()).remainder_(max(count, 1)).view(rows.shape))
    absence.on_assumption(_BALANCED if "moe" in packet else _SPREAD)


def fill(packet: str, arguments: Arguments, results: Sequence[Tensor | None]) -> None:
    """`results` are on the CPU, or None where they need nothing."""
    for position, result in enumerate(results):
        if result is None:
            continue
        if chooses(packet, arguments) and position == _CHOICES[packet][1]:
            _spread(packet, arguments, result)
        elif result.numel() <= absence.TINY and result.dtype.itemsize > (result.dtype != torch.bool):
            is_one = result.is_floating_point() or result.is_complex() or packet == "aten::all"
            result.fill_(is_one)
