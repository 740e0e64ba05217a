"""Scopes that choose the chip's kernels and cores. They are only checked."""

from contextlib import nullcontext

from torch_npu.dynamo.torchair.scope import limit_core_num

__all__ = ["deterministic", "limit_core_num"]


def deterministic(level: int) -> nullcontext:
    if level not in (0, 1, 2, 3):
        raise ValueError(f"level must be 0, 1, 2 or 3, but is {level!r}.")
    return nullcontext()
