"""ATB packs queries as [tokens, heads, size], gives plain lengths, and adds its masks to the scores."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from npusim.numerics.attention.core import Attended, Scoring
from npusim.numerics.attention.layouts import Span, from_bnsd, packed_spans, runs_of, to_bnsd
from npusim.numerics.attention.positions import alibi
from npusim.numerics.attention.tiles import causal
from npusim.numerics.preconditions import given, require_rank, require_shape
from npusim.numerics.sizes import ceil_div
from npusim.ops.attention import masks
from npusim.ops.attention.sequences import Pages, Reader, attend_sequences
from npusim.rules.rule import Rule
from npusim.target import machine
from npusim.target.chips import BEFORE_A2
from npusim.target.errors import require

DOCS = "op-plugin:op_plugin/python/atb/_atb_api_docs.py"
UNMASKED, NORM, ALIBI, NORM_COMPRESSED, ALIBI_COMPRESSED, ALIBI_SQRT, ALIBI_LEFT = range(7)

ScoringOf = Callable[[Span], Scoring]

_BLOCK_SIZE = Rule(
    "atb.block_size", "ATB's attention takes blocks of a multiple of 16 tokens", "Use blocks of 128 tokens.", DOCS
)
_HEAD_SIZE = Rule("atb.head_size", "ATB's attention takes heads of up to 576 elements", "Use smaller heads.", DOCS)
_PAST_TABLE = Rule(
    "atb.context_past_table",
    "ATB does not compare a context length with the block table, so a longer context reads other sequences' blocks",
    "Give the block table a column for every block of the longest context.",
    "op-plugin:test/test_custom_ops/test_atb_mla_with_lse.py",
    severity="warning",
)


def wants_strips() -> bool:
    """Older chips take caches and masks in strips of 16 columns."""
    return machine.chip().family in BEFORE_A2


def by_heads(name: str, tensor: Tensor, heads: int) -> Tensor:
    """A BNSD view of [tokens, heads, size] or [tokens, hidden size]."""
    require_rank(name, tensor, 2, 3)
    view = to_bnsd(tensor, "TND" if tensor.dim() == 3 else "TH", heads, name)
    require(view.shape[1] == heads, f"{name} must have {heads} heads, but is {list(tensor.shape)}")
    return view


def pages_of(name: str, cache: Tensor, table: Tensor, heads: int, strips: bool = False) -> Pages:
    require_rank(name, cache, 3, 4)
    layout = "SH" if cache.dim() == 3 else "HSW" if strips or wants_strips() else "SND"
    pages = Pages(name, cache, table, layout, heads)
    _BLOCK_SIZE.check(pages.block_size % 16 == 0, f"{pages.block_size} in {name}")
    return pages


def _run_on(table: Tensor, columns: int, blocks: int) -> Tensor:
    """The table as a kernel reads it whose rows run on into those after them. Past its end stands block 0."""
    rows, width = table.shape
    padded = torch.nn.functional.pad(table.flatten(), (0, columns))
    return torch.cat((table, padded[width:].as_strided((rows, columns - width), (width, 1)).clamp(0, blocks - 1)), 1)


def plain_mask(mask: Tensor) -> Tensor:
    if not (wants_strips() and mask.dim() == 4 and mask.shape[3] == 16):
        return mask
    return mask.transpose(1, 2).flatten(2)


def mask_part(mask: Tensor, rows: slice, keys: int) -> Tensor:
    """Some rows of the last two dimensions, in four dimensions."""
    require(
        mask.dim() in (2, 3, 4) and mask.shape[-2] >= rows.stop and mask.shape[-1] >= keys,
        f"mask must cover {rows.stop} queries and {keys} keys, but is {list(mask.shape)}",
    )
    return mask[(None,) * (4 - mask.dim())][..., rows, :keys]


def added_mask(scale: float, mask: Tensor, heads: int, by_head: bool, factor: float = 1.0) -> ScoringOf:
    """`mask` may start with a batch dimension, and then one for heads. Alone, it is that for heads if `by_head`."""
    mask = plain_mask(mask)
    if mask.dim() == 3:
        mask = mask.unflatten(0, (-1, heads)) if by_head and len(mask) % heads == 0 else mask[:, None]

    def scoring_of(span: Span) -> Scoring:
        part = mask_part(mask, slice(0, span.sizes[0]), span.sizes[1])
        require(
            (len(part) == 1 or len(part) > span.number) and part.shape[1] in (1, heads),
            f"mask, {list(mask.shape)}, has nothing for the {heads} heads of sequence {span.number}",
        )
        return Scoring(scale, bias=part[min(span.number, len(part) - 1), None], bias_scale=factor)

    return scoring_of


def check_triangle(mask: Tensor) -> None:
    mask = plain_mask(mask)
    require_rank("mask", mask, 2, 3, 4)
    masks.is_triangle(mask[(0,) * (mask.dim() - 2)], "mask")


def compressed_mask(scale: float, kind: int, mask: Tensor | None, slopes: Tensor | None, heads: int) -> ScoringOf:
    """Causal attention. For ALiBi the mask tabulates distances, so the slopes come negated."""
    mask = given("mask", mask, f"with mask_type {kind}")
    if kind == NORM_COMPRESSED:
        check_triangle(mask)
        return lambda span: Scoring(scale, causal(*span.sizes))
    if kind == ALIBI_LEFT or plain_mask(mask).shape[-2:] != (256, 256):
        raise NotImplementedError("npusim simulates compressed ALiBi only with mask_type 4 or 5 and a 256 x 256 mask.")
    slopes = given("slopes", slopes, f"with mask_type {kind}")
    require_shape("slopes", slopes, heads)
    by_head = -slopes.float().view(1, heads, 1, 1)

    def scoring_of(span: Span) -> Scoring:
        queries, keys = span.sizes
        bias = functools.partial(alibi, by_head, queries - keys, kind == ALIBI_SQRT)
        return Scoring(scale, causal(queries, keys), bias=bias)

    return scoring_of


@dataclass
class Packed:
    """BNSD queries with a batch of one, and where the queries and keys of each sequence are."""

    query: Tensor
    spans: list[Span]
    paged: bool

    @staticmethod
    def over_pages(query: Tensor, queries: Sequence[int], keys: Sequence[int], *caches: Pages) -> "Packed":
        for cache in caches:
            found, wanted = (list(pages.blocks.shape[:2]) for pages in (cache, caches[0]))
            require(found == wanted, f"{cache.name} must have the blocks of {caches[0].name}, {wanted}, not {found}")
        if 0 < caches[0].room < (longest := max(keys, default=0)) <= caches[0].count * caches[0].block_size:
            _PAST_TABLE.broken(f"a context of {longest} tokens is longer than the {caches[0].room} of a table row")
            for cache in caches:
                cache.table = _run_on(cache.table, ceil_div(longest, cache.block_size), cache.count)
        caches[0].check(keys, "the context lengths")
        rows = runs_of(queries, query.shape[2], "the query lengths")
        return Packed(query, packed_spans(rows, [slice(0, tokens) for tokens in keys]), paged=True)

    @staticmethod
    def over_tokens(query: Tensor, queries: Sequence[int], keys: Sequence[int], total: int) -> "Packed":
        rows = runs_of(queries, query.shape[2], "the query lengths")
        return Packed(query, packed_spans(rows, runs_of(keys, total, "the key lengths")), paged=False)

    def attend(self, key: Reader, value: Reader, value_size: int, scoring: Scoring | ScoringOf) -> Attended:
        _HEAD_SIZE.check(max(self.query.shape[3], value_size) <= 576, f"{self.query.shape[3]} and {value_size}")
        spans = [span for span in self.spans if all(span.sizes)]
        parts = [(span, scoring if isinstance(scoring, Scoring) else scoring(span)) for span in spans]
        return attend_sequences(self.query, key, value, parts, value_size, self.paged)


def by_tokens(result: Tensor, dtype: torch.dtype) -> Tensor:
    return from_bnsd(result, "TND", dtype)
