"""Attention over sequences of different lengths, whose keys may lie in the pages of a cache."""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor

from npusim.numerics.attention.core import Attended, Scoring, attend, require_matching
from npusim.numerics.attention.layouts import Span
from npusim.numerics.preconditions import has_values, lies_within, require_rank, require_values
from npusim.numerics.sizes import ceil_div, round_up
from npusim.target.errors import require

Entries = slice | Tensor
Reader = Callable[[Entries, slice], Tensor]
"""Gives some tokens of some sequences as [sequences, heads, tokens, size]."""

_STEP = 64  # decoding sequences whose lengths round up to the same multiple of this run together
_TOKENS_AT_ONCE = 2048
_SHORT = 1 << 18  # elements of the keys


def dense(tensor: Tensor) -> Reader:
    return lambda entries, tokens: tensor[entries, :, tokens]


def joined(*readers: Reader, dim: int = 3) -> Reader:
    return lambda entries, tokens: torch.cat([read(entries, tokens).float() for read in readers], dim)


class Pages:
    """A reader of a cache. `layout` is that of one block: "SH", "SND", "NSD", or in strips "NHSW" or "HSW"."""

    def __init__(self, name: str, cache: Tensor, table: Tensor, layout: str, heads: int) -> None:
        require_rank("block_table", table, 2)
        require_rank(name, cache, len(layout) + 1)
        self.name, self.table, shape = name, table, list(cache.shape)
        if "N" not in layout:
            axis = layout.index("H") + 1
            if heads <= 0 or shape[axis] % heads:
                require(False, f"{name}, {shape}, does not divide into {heads} heads")
            cache = cache.view(*shape[:axis], heads, shape[axis] // heads, *shape[axis + 1 :])
            layout = layout.replace("H", "ND")
        # [blocks, tokens, heads, size or strips and width]
        self.blocks = cache if layout[0] == "S" else cache.movedim(layout.index("S") + 1, 1)
        self.count, self.block_size, self.heads, *sizes = self.blocks.shape
        self.size = math.prod(sizes)
        if self.heads != heads or self.block_size == 0:
            require(False, f"{name}, {shape}, must have {heads} heads, and blocks that hold a token")

    @property
    def room(self) -> int:
        """The tokens that a row of the table covers."""
        return self.table.shape[1] * self.block_size

    def check(self, lengths: Sequence[int], name: str, table: str = "block_table") -> None:
        rows, most = self.table.shape[0], max(lengths, default=0)
        require(rows >= len(lengths), f"{table} has {rows} rows, but {name} has {len(lengths)} sequences")
        if not 0 <= min(lengths, default=0) <= most <= self.room:
            require(False, f"{name} must lie between 0 and the {self.room} tokens that {table} covers: {lengths}")
        if not has_values(self.table) or lies_within(entries := self.table[:, : self._columns(most)], 0, self.count):
            return
        for row, tokens in zip(entries.tolist(), lengths):
            if (used := row[: self._columns(tokens)]) and not 0 <= min(used) <= max(used) < self.count:
                span = f"{min(used)} to {max(used)}"
                require_values(False, f"the entries of {table} must lie in [0, {self.count}), but a row spans {span}")

    def _columns(self, tokens: int) -> int:
        return ceil_div(tokens, self.block_size)

    def __call__(self, entries: Entries, tokens: slice) -> Tensor:
        columns = self._columns(tokens.stop)  # entries past the end of a sequence may hold anything
        numbers = self.table[entries, :columns].long().clamp(0, self.count - 1)
        pages = self.blocks[:, : tokens.stop].index_select(0, numbers.flatten())
        return pages.view(numbers.shape[0], columns * pages.shape[1], self.heads, self.size)[:, tokens].transpose(1, 2)


def _sees_everything(queries: int, keys: int, scoring: Scoring) -> bool:
    window = scoring.window
    plain = scoring.bias is None and scoring.discard is None
    return plain and queries == 1 and window.low <= 0 and window.high >= keys - 1


def _attend(query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Attended:
    """`attend`, with maximum and total merged. A short decoding step is all overhead, so it takes one ATen kernel."""
    batch, heads, queries, size = query.shape
    plain = scoring.sink is None and scoring.round_weights is None and _sees_everything(queries, key.shape[2], scoring)
    if not (plain and key.shape == value.shape and query.numel() and key.numel() <= _SHORT):
        return attend(query, key, value, scoring)
    require_matching(query, key, value)
    rows = query.reshape(batch, key.shape[1], -1, size)  # the heads that share a key head
    rows, key, value = ((part if part.stride(3) == 1 else part.contiguous()).float() for part in (rows, key, value))
    out, lse = torch._scaled_dot_product_flash_attention_for_cpu(rows, key, value, scale=scoring.scale)
    lse = lse.reshape(batch, heads, 1, 1)
    return Attended(out.reshape(query.shape), lse, torch.ones_like(lse))


def _decode(query: Tensor, key: Reader, value: Reader, parts: list[tuple[Span, Scoring]], into: Attended) -> None:
    """One query each of several sequences of a cache, as one batch."""
    spans, scoring = [span for span, _ in parts], parts[0][1]
    lengths = [span.sizes[1] for span in spans]
    numbers, entries, starts = torch.tensor([(s.number, s.batch.start, s.queries.start) for s in spans]).unbind(1)
    rows = entries, slice(None), starts
    shortest, tokens = min(lengths), slice(0, max(lengths))
    keys, values = key(numbers, tokens), value(numbers, tokens)
    scoring = Scoring(scoring.scale, sink=scoring.sink, round_weights=scoring.round_weights)
    if shortest < tokens.stop:
        past_end = torch.arange(tokens.stop) >= torch.tensor(lengths)[:, None]
        scoring.discard = past_end[:, None, None]
        values[:, :, shortest:].masked_fill_(past_end[:, None, shortest:, None], 0)  # unused slots may hold NaN
    for whole, part in zip(into, _attend(query[rows].unsqueeze(2), keys, values, scoring)):
        whole[rows] = part.squeeze(2)


def assemble(
    query: Tensor, value_size: int, pieces: Iterable[tuple[Span, Attended]], dtype: torch.dtype = torch.float32
) -> Attended:
    """The results of some spans as one, rounded to `dtype` if they are copied. Queries in no span give zeros."""
    result = None
    for span, piece in pieces:
        if span.covers(query):
            return piece
        result = result or Attended.of_nothing(query, value_size, dtype)
        for whole, part in zip(result, piece):
            span.of_queries(whole).copy_(part)
    return result or Attended.of_nothing(query, value_size, dtype)


def attend_sequences(
    query: Tensor, key: Reader, value: Reader, parts: Sequence[tuple[Span, Scoring]], value_size: int, paged: bool
) -> Attended:
    """Attention for each span. If `paged`, the readers go by the number of a sequence and not by its batch entry.

    The scorings may differ only in window, mask and bias. Only the log-sum-exp of the statistics has a meaning.
    """

    def attend_alone(span: Span, scoring: Scoring) -> tuple[Span, Attended]:
        entries = slice(span.number, span.number + 1) if paged else span.batch
        return span, _attend(span.of_queries(query), key(entries, span.keys), value(entries, span.keys), scoring)

    alone: list[tuple[Span, Scoring]] = []
    decoding: dict[int, list[tuple[Span, Scoring]]] = defaultdict(list)
    for span, scoring in parts if has_values(query) else ():
        if all(sizes := span.sizes):
            together = paged and len(parts) > 1 and _sees_everything(*sizes, scoring)
            (decoding[round_up(sizes[1], _STEP)] if together else alone).append((span, scoring))
    result = assemble(query, value_size, itertools.starmap(attend_alone, alone))
    for tokens, alike in decoding.items():
        count = max(1, _TOKENS_AT_ONCE // tokens)
        for start in range(0, len(alike), count):
            _decode(query, key, value, alike[start : start + count], result)
    return result
