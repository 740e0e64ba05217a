"""What a small result holds when its operands had no values: 1 for a float, 0 for an integer, and that all is well.

Indices are spread evenly instead, or every token would go to one expert.
"""

import contextlib
from collections.abc import Sequence

import torch
from torch import Tensor

from npusim.device import absence
from npusim.device.calls import Arguments, mapped
from npusim.device.core import native
from npusim.ops.registry import OPERATORS
from npusim.rules.rule import muted

_SPREAD = "Choices among values that were not there (top-k, argmax, sorting, sampling) are spread evenly."
_BALANCED = "Experts are balanced: each gets the same number of tokens."

# operator: (the argument that is chosen from, the position of the indices among the results)
_CHOICES = {
    **dict.fromkeys(("aten::argmax", "aten::argmin", "aten::multinomial"), ("self", 0)),
    **dict.fromkeys(("aten::topk", "aten::sort", "aten::max", "aten::min"), ("self", 1)),
    **dict.fromkeys(("npu::npu_moe_gating_top_k", "npu::npu_moe_gating_top_k_softmax"), ("x", 1)),
    "npu::npu_moe_gating_top_k_softmax_v2": ("x", 1),
    "npu::npu_top_k_top_p_sample": ("logits", 0),
}


# operator: the argument whose rows it routes
_ROUTING = {
    **dict.fromkeys((f"npu::npu_moe_init_routing{form}" for form in ("", "_v2", "_quant")), "x"),
    **dict.fromkeys((f"npu::npu_moe_token_permute{form}" for form in ("", "_with_routing_map")), "tokens"),
    "npu::npu_moe_re_routing": "tokens",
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
    first = count // 2 if packet.endswith(("max", "multinomial", "sample")) and "moe" not in packet else 0
    rows.copy_(torch.arange(first, first + rows.numel()).remainder_(max(count, 1)).view(rows.shape))
    absence.on_assumption(_BALANCED if "moe" in packet else _SPREAD)


def _route(packet: str, arguments: Arguments, results: Sequence[Tensor | None]) -> None:
    """The routes and the counts do not depend on what is routed, so they are those of tokens one element wide."""
    rows, declared = _ROUTING[packet], OPERATORS[packet]
    narrow = {
        name: None if name in ("scale", "offset", "per_token_scales") else value for name, value in arguments.items()
    }
    narrow[rows] = torch.zeros(len(arguments[rows]), 1)
    narrow |= {"quant_mode": -1 if packet.endswith("_v2") else 1} if "quant_mode" in declared.defaults else {}
    with muted(), contextlib.suppress(RuntimeError):
        for result, routed in zip(results, declared.run(**mapped(native.to_host, Tensor, narrow))):
            if result is not None and absence.is_index(result) and result.shape == routed.shape:
                result.copy_(routed)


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
    if packet in _ROUTING:
        _route(packet, arguments, results)
