"""ATB packs queries as [tokens, heads, size], gives plain lengths, and adds its masks to the scores."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from npusim.numerics.attention.core import Attended, Scoring
from npusim.numerics.attention.layouts import Span, from_bnsd, packed_spans, runs_of, to_bnsd
from npusim.numerics.attention.positions import alibi
from npusim.numerics.attention.tiles import causal
from npusim.numerics.preconditions import given, has_values, require_range, require_rank, require_shape
from npusim.numerics.shapes import require_shapes
from npusim.numerics.sizes import ceil_div
from npusim.ops.attention import masks
from npusim.ops.attention.arguments import Lengths, Spelt, integers, is_traced
from npusim.ops.attention.sequences import Pages, Reader, attend_sequences, dense
from npusim.ops.limits import warn_unread
from npusim.rules.rule import Rule
from npusim.target import machine
from npusim.target.chips import BEFORE_A2
from npusim.target.errors import require

DOCS = "op-plugin:op_plugin/python/atb/_atb_api_docs.py"
UNMASKED, NORM, ALIBI, NORM_COMPRESSED, ALIBI_COMPRESSED, ALIBI_SQRT, ALIBI_LEFT = range(7)
CAUSAL = 9
_BFLOAT16_MASK = -3e38  # the kernel's factor for a plain bfloat16 mask, which therefore holds ones and zeros

SPELLINGS = {"block_tables": "block_table", "q_headnum": "num_heads", "kv_headnum": "num_kv_heads"}

ScoringOf = Callable[[Span], Scoring]

_BLOCK_SIZE = Rule(
    "atb.block_size",
    "ATB's attention takes blocks of a multiple of 16 tokens",
    "Use blocks of 128 tokens.",
    DOCS,
    proof="""
        cache = f16(3, <<24|32>>, 2, 16)
        sample(atb._npu_paged_attention, key_cache=cache, value_cache=cache)
    """,
)
_HEAD_SIZE = Rule(
    "atb.head_size",
    "ATB's attention takes heads of up to 576 elements",
    "Use smaller heads.",
    DOCS,
    proof="""
        x, kv = f16(5, 4, <<592|128>>), f16(5, 2, <<592|128>>)
        sample(atb._npu_flash_attention, query=x, key=kv, value=kv, out=torch.empty_like(x))
    """,
)
_PAST_TABLE = Rule(
    "atb.context_past_table",
    "ATB does not compare a context length with the block table, so a longer context reads other sequences' blocks",
    "Give the block table a column for every block of the longest context.",
    "op-plugin:test/test_custom_ops/test_atb_mla_with_lse.py",
    severity="warning",
    proof="sample(atb._npu_paged_attention, context_lens=torch.tensor([<<40|32>>, 3], dtype=torch.int32))",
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
        mask = mask.unflatten(0, (-1, heads)) if by_head and mask.shape[0] % heads == 0 else mask[:, None]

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
    require_shapes("mask[_+,_+]|[_+,_+,_+]|[_+,_+,_+,_+]", mask=mask)
    masks.is_triangle(mask[(0,) * (mask.dim() - 2)], "mask")


def compressed_mask(scale: float, kind: int, mask: Tensor | None, slopes: Tensor | None, heads: int) -> ScoringOf:
    """Causal attention. For ALiBi the mask tabulates distances, so the slopes come negated."""
    mask = given("mask", mask, f"with mask_type {kind}")
    if kind == NORM_COMPRESSED:
        check_triangle(mask)
        return lambda span: Scoring(scale, causal(*span.sizes))
    if kind == ALIBI_LEFT or plain_mask(mask).shape[-2:] != (256, 256):
        raise NotImplementedError("npusim does not simulate mask_type 6, or compressed ALiBi without a 256 x 256 mask.")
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

    def attend(self, key: Reader, value: Reader, value_size: int, scoring: Scoring | ScoringOf) -> Attended:
        size = self.query.shape[3]
        _HEAD_SIZE.check(max(size, value_size) <= 576, f"{size} in query and {value_size} in value")
        spans = [span for span in self.spans if all(span.sizes)]
        parts = [(span, scoring if isinstance(scoring, Scoring) else scoring(span)) for span in spans]
        return attend_sequences(self.query, key, value, parts, value_size, self.paged)


@dataclass
class Call(Spelt):
    """The arguments that the operators share. Keys are paged if there are `context_lens`."""

    query: Tensor
    key: Tensor
    num_heads: int
    num_kv_heads: int
    scale_value: float
    value: Tensor | None = None
    block_table: Tensor | None = None
    seq_len: Lengths = None
    context_lens: Lengths = None
    mask: Tensor | None = None
    slopes: Tensor | None = None

    def __post_init__(self) -> None:
        require_range(self.name("num_heads"), self.num_heads, 1)
        require_range(self.name("num_kv_heads"), self.num_kv_heads, 0)
        self.key_heads = self.num_kv_heads or self.num_heads

    def tokens(self, field: str) -> Tensor:
        name, heads = self.name(field), self.num_heads if field in ("query", "q_rope") else self.key_heads
        return by_heads(name, given(name, getattr(self, field)), heads)

    def pages(self, field: str, strips: bool = False) -> Pages:
        cache, table = (given(self.name(each), getattr(self, each)) for each in (field, "block_table"))
        require_rank(self.name("block_table"), table, 2)
        return pages_of(self.name(field), cache, table, self.key_heads, strips)

    def lengths(self) -> tuple[list[int], list[int]]:
        """The queries (by default one) and the keys of each sequence, or no sequences if they cannot be read."""
        both = self.seq_len, self.seq_len if self.context_lens is None else self.context_lens
        if is_traced(self.query) or any(isinstance(each, Tensor) and not has_values(each) for each in both):
            return [], []
        keys = integers(both[1])
        queries = [1] * len(keys) if self.seq_len is None else integers(self.seq_len)
        names = self.name("seq_len"), self.name("context_lens")
        require(len(queries) == len(keys), f"{names[0]} has {len(queries)} sequences, but {names[1]} {len(keys)}")
        return queries, keys

    def packed(self, *stores: Tensor | Pages) -> Packed:
        """`stores` are the keys, and then whatever else has their tokens: all BNSD views, or all pages."""
        query, (queries, keys), first = self.tokens("query"), self.lengths(), stores[0]
        (_, heads, _, size), found = query.shape, first.size if isinstance(first, Pages) else first.shape[3]
        require(heads % self.key_heads == 0, f"{self.name('num_kv_heads')}, {self.key_heads}, must divide {heads}")
        require(found == size, f"{self.name('key')} has heads of {found}, but {self.name('query')} of {size}")
        rows = runs_of(queries, query.shape[2], self.name("context_lens" if self.seq_len is None else "seq_len"))
        if caches := [store for store in stores if isinstance(store, Pages)]:
            self._check_pages(caches, keys)
            return Packed(query, packed_spans(rows, [slice(0, tokens) for tokens in keys]), paged=True)
        total = min(store.shape[2] for store in stores if isinstance(store, Tensor))
        return Packed(query, packed_spans(rows, runs_of(keys, total, self.name("seq_len"))), paged=False)

    def _check_pages(self, caches: list[Pages], keys: list[int]) -> None:
        first = caches[0]
        for cache in caches:
            found, wanted = (list(pages.blocks.shape[:2]) for pages in (cache, first))
            require(found == wanted, f"{cache.name} must have the blocks of {first.name}, {wanted}, not {found}")
        if keys and 0 < first.room < max(keys) <= first.count * first.block_size:
            _PAST_TABLE.broken(f"a context of {max(keys)} tokens is longer than the {first.room} of a table row")
            for cache in caches:
                cache.table = _run_on(cache.table, ceil_div(max(keys), cache.block_size), cache.count)
        first.check(keys, self.name("context_lens"), self.name("block_table"))

    def scoring(self, kind: int) -> Scoring | ScoringOf:
        """What `mask` and `slopes` mean with this `mask_type`."""
        scale, when = self.scale_value, f"with mask_type {kind}"
        warn_unread(when, mask=self.mask if kind in (UNMASKED, CAUSAL) else None)
        warn_unread(when, slopes=None if ALIBI_COMPRESSED <= kind <= ALIBI_LEFT else self.slopes)
        if kind == UNMASKED:
            return Scoring(scale)
        if kind == CAUSAL:
            return lambda span: Scoring(scale, causal(*span.sizes))
        if kind >= NORM_COMPRESSED:
            return compressed_mask(scale, kind, self.mask, self.slopes, self.num_heads)
        mask = given("mask", self.mask, when)
        factor = _BFLOAT16_MASK if kind == NORM and mask.dtype == torch.bfloat16 else 1.0
        return added_mask(scale, mask, self.num_heads, kind == ALIBI, factor)

    def run(self, scoring: Scoring | ScoringOf) -> Tensor:
        if self.context_lens is None:
            key, value = self.tokens("key"), self.tokens("value")
            found = self.packed(key, value).attend(dense(key), dense(value), value.shape[3], scoring)
        else:
            keys, values = self.pages("key"), self.pages("value")
            found = self.packed(keys, values).attend(keys, values, values.size, scoring)
        return by_tokens(found.out, self.query.dtype)


def by_tokens(result: Tensor, dtype: torch.dtype) -> Tensor:
    return from_bnsd(result, "TND", dtype)
