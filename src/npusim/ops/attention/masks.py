"""`sparse_mode`: which keys a query sees, and the mask that each mode expects."""

import functools
from collections.abc import Sequence

import torch

from npusim.numerics.attention.core import Scoring
from npusim.numerics.attention.tiles import BLOCK, UNBOUNDED, Window, causal
from npusim.numerics.preconditions import has_values
from npusim.ops.limits import page
from npusim.rules.rule import Rule

DEFAULT, ALL, LEFT_UP, RIGHT_DOWN, BAND, PREFIX, PREFIX_COMPRESSED, RIGHT_DOWN_BAND, BAND_LEFT_UP, TREE = range(10)
ALL_TOKENS = 2**31 - 1
TRIANGLE = (2048, 2048)
DTYPES = (torch.bool, torch.int8, torch.uint8)
_SAMPLE = 64

NOT_A_TRIANGLE = Rule(
    "attention.compressed_mask_values",
    "A compressed causal mask must discard exactly what lies above the diagonal; any other gives wrong results",
    "Pass torch.ones(size, size).triu(1): a set element is discarded, unlike in scaled_dot_product_attention.",
    page("npu_fusion_attention"),
    severity="warning",
    reads_values=True,
    proof="""
        x, mask = f16(1, 2, 4, 16), torch.ones(2048, 2048, dtype=torch.bool).<<tril()|triu(1)>>.npu()
        torch_npu.npu_fusion_attention(x, x, x, 2, "BNSD", atten_mask=mask, sparse_mode=2)
    """,
)
OUTSIDE_BAND = Rule(
    "attention.mask_outside_band",
    "In sparse mode 0 the chip skips blocks outside the band of the token counts, so the mask must keep nothing there",
    "Widen the token counts (`npu_prompt_flash_attention` has next_tokens=0 by default), or use sparse_mode=1.",
    page("npu_fusion_attention"),
    severity="warning",
    reads_values=True,
    proof="""
        x = f16(1, 2, 4, 16)
        torch_npu.npu_fusion_attention(x, x, x, 2, "BNSD", atten_mask=bools(4, 4), next_tockens=<<0|4>>)
    """,
)


@functools.cache
def _upper_triangle() -> torch.Tensor:
    return torch.ones(_SAMPLE, _SAMPLE, dtype=torch.bool).triu_(1)


def is_triangle(mask: torch.Tensor, name: str) -> bool:
    """Whether a compressed mask is what its mode stands for, going by a corner. Warns if not."""
    sound = not has_values(mask) or torch.equal(mask[:_SAMPLE, :_SAMPLE].bool(), _upper_triangle())
    NOT_A_TRIANGLE.require(sound, f"{name} is not set exactly above its diagonal, so the result is not causal")
    return sound


def repeated(mask: torch.Tensor, queries: int, keys: int) -> torch.Tensor:
    """What stands in for the chip's reading of a wrong compressed mask: its values, repeated to the size needed."""
    return mask[torch.arange(queries) % mask.shape[0]][:, torch.arange(keys) % mask.shape[1]].bool()[None, None]


def _band(before: int, after: int, shift: int = 0, step: int = 1) -> Window:
    return Window(-UNBOUNDED if before >= ALL_TOKENS else shift - before, shift + after, step=step)


def sparse_window(mode: int, sizes: Sequence[int], before: int, after: int, prefix: int = 0) -> Window:
    """The window of one sequence of `sizes` (queries, keys), for `pre_tokens` and `next_tokens`."""
    queries, keys = sizes
    if mode == DEFAULT:  # the token counts only skip blocks; within a block the mask decides
        return _band(before, after, step=BLOCK)
    if mode == LEFT_UP:
        return Window(high=0)
    if mode == RIGHT_DOWN:
        return causal(queries, keys)
    if mode == BAND:
        return _band(before, after, keys - queries)
    return Window(high=keys - queries, prefix=prefix) if mode == PREFIX_COMPRESSED else Window()


def _keeps_outside(discard: torch.Tensor, window: Window) -> bool:
    queries, keys = discard.shape[2:]
    if (window.high >= keys - 1 and window.low <= 1 - queries) or not has_values(discard):
        return False
    kept = ~discard.view(torch.uint8).amin((0, 1)).bool()
    return bool(kept.triu(min(window.high + 1, keys)).any() or kept.tril(max(window.low - 1, -queries)).any())


def apply_full_mask(scoring: Scoring, mask: torch.Tensor, sizes: Sequence[int], repair: bool) -> None:
    """The chip zeroes rows that see nothing if asked to `repair` them, or if the window shows that there are some."""
    queries, keys = sizes
    scoring.discard = mask.bool()
    scoring.zero_blind_rows = repair or scoring.window.high < 0 or queries + scoring.window.low > keys
    if _keeps_outside(scoring.discard, scoring.window):
        OUTSIDE_BAND.broken("atten_mask keeps keys outside the band of the token counts, so some of them are lost")
