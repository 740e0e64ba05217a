"""The kernels that Triton-Ascend ships."""

# mypy: ignore-errors

from typing import Any

from npusim.triton.kernels import jit
from npusim.triton.types import constexpr

from . import language as tl


@jit
def gather_2d_simd(
    src_ptr: Any,
    idx_ptr: Any,
    out_ptr: Any,
    M: constexpr,
    N: constexpr,
    K: constexpr,
    XBLOCK: constexpr,
    XBLOCK_SUB: constexpr,
) -> None:
    """`out[m, k] = src[m, idx[m, k]]`, for `XBLOCK` rows in each program. `XBLOCK_SUB` only tunes the chip's speed."""
    first = tl.program_id(0) * XBLOCK
    for row in range(first, min(first + XBLOCK, M)):
        places = row * K + tl.arange(0, K)
        tl.store(out_ptr + places, tl.load(src_ptr + row * N + tl.load(idx_ptr + places)))
