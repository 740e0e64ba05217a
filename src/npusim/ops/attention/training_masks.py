"""How `npu_fusion_attention` reads `atten_mask` in each sparse mode."""

from dataclasses import dataclass

import torch

from npusim.numerics.attention.core import Scoring
from npusim.numerics.attention.layouts import Span, longest
from npusim.numerics.preconditions import require_broadcast
from npusim.ops.attention import masks
from npusim.ops.limits import page
from npusim.rules.rule import Rule
from npusim.target.errors import require

DOC = page("npu_fusion_attention")
_PREFIX_TRIANGLE = (3072, 2048)

MASK_SHAPE = Rule(
    "npu_fusion_attention.mask_shape",
    "`npu_fusion_attention` broadcasts a mask only over batch and heads",
    "Expand the mask over the queries: mask.expand(-1, -1, Sq, -1).",
    "vllm-project/vllm-ascend#6573",
    proof="""
        x = f16(2, 2, 4, 16)
        torch_npu.npu_fusion_attention(x, x, x, 2, "BNSD", atten_mask=bools(2, 1, <<1|4>>, 4))
    """,
)
COMPRESSED_SHAPE = Rule(
    "npu_fusion_attention.compressed_mask",
    "Sparse modes 2, 3, 4, 7 and 8 of `npu_fusion_attention` take a 2048 x 2048 mask, and mode 6 one of 3072 x 2048",
    "Pass torch.ones(2048, 2048, dtype=torch.bool).triu(1), whatever the lengths, or use sparse_mode=0.",
    DOC,
    proof="""
        x, mask = f16(1, 2, 4, 16), torch.ones(<<4, 4|2048, 2048>>, dtype=torch.bool).triu(1).npu()
        torch_npu.npu_fusion_attention(x, x, x, 2, "BNSD", atten_mask=mask, sparse_mode=2)
    """,
)
EMPTY_BAND = Rule(
    "npu_fusion_attention.empty_band",
    "The band between `pre_tockens` and `next_tockens` must not be empty",
    "Make their sum zero or more.",
    DOC,
    proof="sample(npu_fusion_attention, pre_tockens=<<-1|4>>, next_tockens=0)",
)
PREFIX_RANGE = Rule(
    "npu_fusion_attention.prefix",
    "In sparse mode 6, a prefix lies between `Skv - Sq` (or 0) and `Skv`",
    "Raise the prefix to Skv - Sq; the keys before that are seen anyway.",
    DOC,
    proof="sample(npu_fusion_attention[3], prefix=[<<1|2>>, 4])",
)


@dataclass
class TrainingMask:
    """`scores` is the [batch, heads, queries, keys] shape of the call, in which packed sequences are one entry."""

    mask: torch.Tensor
    mode: int
    before: int
    after: int
    prefix: list[int]
    repair: bool
    spans: list[Span]
    scores: tuple[int, ...]
    packed: bool

    @property
    def _sequences(self) -> int:
        return len(self.spans) if self.packed else self.scores[0]

    def _full(self) -> torch.Tensor:
        """The mask in four dimensions."""
        mask, batch, sizes = self.mask, self._sequences, longest(self.spans)
        allowed = [(batch, self.scores[1], *sizes), (batch, 1, *sizes), (1, 1, *sizes), sizes]
        if self.packed and mask.shape == self.scores[2:]:
            return mask[None, None]
        if mask.shape in allowed:
            return mask[(None,) * (4 - mask.dim())]
        MASK_SHAPE.broken(
            "call aclnnFlashAttentionScore failed, error code is 561103\n"
            f"get unsupported atten_mask shape {list(mask.shape)}; the supported ones are [B, N, Sq, Skv], "
            f"[B, 1, Sq, Skv], [1, 1, Sq, Skv] and [Sq, Skv], where [B, N, Sq, Skv] is {list(allowed[0])}"
        )
        require_broadcast("atten_mask", mask, allowed[0])
        return mask[(None,) * (4 - mask.dim())].expand(-1, -1, *sizes)

    def _part_of(self, mask: torch.Tensor, span: Span) -> torch.Tensor:
        if not self.packed:
            return mask
        if mask.shape[2:] == self.scores[2:]:
            return mask[:1, :, span.queries, span.keys]
        return mask[min(span.number, len(mask) - 1), None, :, : span.sizes[0], : span.sizes[1]]

    def _mode_of(self, span: Span) -> int:
        """Modes 7 and 8 are causal, but for a band in the last or first sequence, which another device shares."""
        if self.mode < masks.RIGHT_DOWN_BAND:
            return self.mode
        last = self.mode == masks.RIGHT_DOWN_BAND
        shared = next(other for other in self.spans[:: -1 if last else 1] if other.sizes[0])
        return masks.BAND if span is shared else masks.RIGHT_DOWN if last else masks.LEFT_UP

    def _prefix_of(self, span: Span) -> int:
        if self.mode != masks.PREFIX_COMPRESSED:
            return 0
        count, (queries, keys) = self._sequences, span.sizes
        require(len(self.prefix) == count, f"prefix must have a length for each of {count} sequences: {self.prefix}")
        least, given = max(0, keys - queries), self.prefix[span.number]
        PREFIX_RANGE.require(least <= given <= keys, f"prefix[{span.number}] is {given}, outside [{least}, {keys}]")
        return given

    def apply(self, parts: list[tuple[Span, Scoring]]) -> None:
        mask, mode, before, after = self.mask, self.mode, self.before, self.after
        if mode in (masks.DEFAULT, masks.BAND):
            EMPTY_BAND.require(before + after >= 0, f"pre_tockens {before} and next_tockens {after} leave no key")
        full = mode in (masks.DEFAULT, masks.ALL, masks.PREFIX)
        if full:
            mask, sound = self._full(), True
        else:
            wanted = _PREFIX_TRIANGLE if mode == masks.PREFIX_COMPRESSED else masks.TRIANGLE
            fits = mask.shape in (wanted, (1, 1, *wanted))
            COMPRESSED_SHAPE.require(
                fits, f"with sparse_mode {mode}, set the atten_mask_shape to {list(wanted)}, not {list(mask.shape)}"
            )
            sound = not fits or masks.is_triangle(mask := mask.view(wanted), "atten_mask")
        repair = self.repair or (mode == masks.PREFIX and 0 in self.prefix)
        for span, scoring in parts:
            window = masks.sparse_window(self._mode_of(span), span.sizes, before, after, self._prefix_of(span))
            if sound:
                scoring.window = window
            if full or not sound:
                part = self._part_of(mask, span) if full else masks.repeated(mask, *span.sizes)
                masks.apply_full_mask(scoring, part, span.sizes, repair)
