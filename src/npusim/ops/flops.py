"""Counts the floating-point operations of matrix products, convolutions and attention, by upstream's formulas.

Source: pytorch:torch_npu/csrc/flopcount/FlopCounter.cpp.
"""

import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from npusim.device.calls import Arguments
from npusim.device.plans import Check, replan


@dataclass
class Counts:
    enabled: bool = False
    paused: bool = False
    recorded: int = 0  # while not paused
    traversed: int = 0


counts = Counts()


def enable(enabled: bool) -> None:
    counts.enabled = enabled
    replan()


def _product(left: str, right: str, arguments: Arguments) -> int:
    first = arguments[left] if left in arguments else arguments["input"]
    return 2 * first.numel() * arguments[right].shape[-1]


def _gathered_product(arguments: Arguments) -> int:
    return _product("self", "x2", arguments) * (1 if arguments["gather_index"] else arguments["world_size"])


def _convolve(positions: Tensor, weight: Tensor) -> int:
    return 2 * len(positions) * math.prod(positions.shape[2:]) * weight.numel()


def _convolution(arguments: Arguments) -> int:
    input, weight = (arguments[name].to("meta") for name in ("input", "weight"))
    geometry = [arguments[name] for name in ("stride", "padding", "dilation", "transposed", "output_padding", "groups")]
    return _convolve(input if arguments["transposed"] else torch.convolution(input, weight, None, *geometry), weight)


def _convolution_backward(arguments: Arguments) -> int:
    positions = arguments["input" if arguments["transposed"] else "grad_output"]
    return _convolve(positions, arguments["weight"]) * sum(arguments["output_mask"][:2])


def _attention(passes: int, arguments: Arguments) -> int:
    """Half the dense count, whatever the mask: upstream takes attention to be causal."""
    query, key, value, layout = (arguments[name] for name in ("query", "key", "value", "input_layout"))
    keys = len(key) // max(len(arguments["actual_seq_kvlen"]), 1) if layout == "TND" else key.shape[layout.index("S")]
    outputs = query.numel() * value.shape[-1] // key.shape[-1]
    return passes * keys * (query.numel() + outputs)


_FORMULAS: dict[str, Callable[[Arguments], int]] = {
    **dict.fromkeys(("aten::mm", "aten::bmm"), functools.partial(_product, "self", "mat2")),
    **dict.fromkeys(("aten::addmm", "aten::addmm_"), functools.partial(_product, "mat1", "mat2")),
    **dict.fromkeys(("aten::baddbmm", "aten::baddbmm_"), functools.partial(_product, "batch1", "batch2")),
    "aten::convolution": _convolution,
    "aten::convolution_backward": _convolution_backward,
    "npu::npu_mm_all_reduce_base": functools.partial(_product, "x1", "x2"),
    "npu::npu_mm_reduce_scatter_base": functools.partial(_product, "self", "x2"),
    "npu::npu_all_gather_base_mm": _gathered_product,
    **{f"npu::npu_fusion_attention{form}": functools.partial(_attention, 1) for form in ("", "_v2", "_v3")},
    **{f"npu::npu_fusion_attention_grad{form}": functools.partial(_attention, 2) for form in ("", "_v2", "_v3")},
}


def _count(formula: Callable[[Arguments], int], arguments: Arguments) -> None:
    operations = formula(arguments)
    counts.traversed += operations
    counts.recorded += 0 if counts.paused else operations


def checks(name: str) -> Iterator[Check]:
    if counts.enabled and (formula := _FORMULAS.get(name.partition(".")[0])):
        yield Check(functools.partial(_count, formula), always=True, inside_composites=True)
