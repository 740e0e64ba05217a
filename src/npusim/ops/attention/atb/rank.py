"""The limit on rank that every ATB operator shares."""

from collections.abc import Iterator

import torch
from torch.utils._pytree import tree_leaves

from npusim.device.calls import Arguments
from npusim.device.plans import Check
from npusim.ops.cann import MAX_RANK
from npusim.rules.rule import Rule

RANK_LIMIT = Rule(
    "atb-rank-limit",
    f"ATB's operators refuse a tensor with more than {MAX_RANK} dimensions",
    "Merge the leading dimensions.",
    "op-plugin:op_plugin/utils/custom_functions/atb/AtbCommon.cpp",
    proof="""
        x = f16(<<1, |>>1, 1, 1, 1, 1, 1, 1, 32)
        torch_npu._npu_quantize_per_tensor(x, f16(1), i8(1), torch.empty_like(x, dtype=torch.int8))
    """,
)


def _refuse(arguments: Arguments) -> None:
    rank = max(leaf.dim() for leaf in tree_leaves(arguments) if isinstance(leaf, torch.Tensor))
    RANK_LIMIT.broken(f"ATB tensor supports at most {MAX_RANK} dimensions, but got {rank}")


def checks(name: str) -> Iterator[Check]:
    if name.startswith("atb::"):
        yield Check(_refuse, above_rank=MAX_RANK)
