"""A padded, packed or paged batch, cut into strips: some queries of one sequence, with the keys that they may see."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from npusim.numerics.attention.layouts import runs
from npusim.numerics.attention.tiles import BLOCK
from npusim.numerics.preconditions import (
    BadValuesError,
    given,
    has_values,
    require_absent,
    require_choice,
    require_shape,
)
from npusim.numerics.shapes import require_shapes
from npusim.numerics.sizes import length
from npusim.ops.attention.arguments import Lengths, integers
from npusim.ops.caches.pages import read_slots, table_slots
from npusim.ops.limits import DOCSTRINGS
from npusim.rules.rule import Rule
from npusim.target.errors import require

PAGED = "PA_BSND"
EVERY_KEY, CAUSAL = 0, 3  # values of sparse_mode
_SCORES_AT_ONCE = 1 << 21
# layout: the shapes of a tensor and of its lengths
_SHAPES = {"BSND": "{}[B+,_+,_+,_+] {}[0|B]", "TND": "{}[_+,_+,_+] {}[B+]", PAGED: "{}[_+,_+,_+,_+] {}[B+]"}
_INDEX_RANGE = Rule(
    "npu_nsa_select_attention.index_range",
    "`npu_nsa_select_attention` and the other operators over chosen keys need indices that lie within their sequence",
    "Pad the lists with -1.",
    DOCSTRINGS,
    severity="warning",
    reads_values=True,
    proof="sample(npu_nsa_select_attention, topk_indices=i32([[[<<5|0>>]], [[1]], [[0]]]))",
)


class Strip(NamedTuple):
    """Query `rows[i]` may see the first `reach[i]` keys of its sequence, which lie in `slots`."""

    sequence: int
    rows: slice
    positions: Tensor  # of the queries in their sequence
    reach: Tensor
    slots: Tensor
    key_count: int = 2**31  # of the whole sequence

    @property
    def hidden(self) -> Tensor:
        return torch.arange(len(self.slots)) >= self.reach[:, None]

    def spread(self, indices: Tensor, amounts: Tensor | None = None, block_size: int = 1) -> tuple[Tensor, Tensor]:
        """The slots that any of the queries picks, and the [key heads, queries, those slots] sums of `amounts`.

        `indices` [tokens, key heads, count] number blocks of keys, up to the first negative one. Amounts default to 1.
        """
        picks, width = indices[self.rows].transpose(0, 1).long(), len(self.slots)
        listed, block_size = (picks < 0).cumsum(2) == 0, min(block_size, self.key_count)
        farthest = int((picks * listed).max())
        _INDEX_RANGE.check(farthest * block_size < self.key_count, "one past the end, which is skipped here")
        keys = picks[..., None] * block_size + torch.arange(block_size)
        real = listed[..., None] & (keys < self.reach[:, None, None])
        keys = keys.masked_fill_(~real, width).flatten(2)  # one spare column takes what is not real
        terms = torch.ones(()).expand(keys.shape) if amounts is None else amounts[self.rows].transpose(0, 1)
        sums = torch.zeros(*keys.shape[:2], width + 1, dtype=torch.float32).scatter_add_(2, keys, terms.float())
        used = keys.flatten().bincount(minlength=width)[:width].nonzero()[:, 0]
        return self.slots[used], sums[..., used]


@dataclass
class Batch:
    """Lengths are running totals in layout TND, and otherwise those of each sequence. Only `sequences` reads them."""

    query: Tensor
    key: Tensor
    query_layout: str
    key_layout: str
    query_lengths: Lengths = None
    key_lengths: Lengths = None
    sparse_mode: int = EVERY_KEY
    block_table: Tensor | None = None
    names: str = "query key layout layout actual_seq_qlen actual_seq_kvlen"  # the operator's, for the first six

    def __post_init__(self) -> None:
        query, key, query_layout, key_layout, query_lengths, key_lengths = self._names = self.names.split()
        require_choice(query_layout, self.query_layout, "BSND", "TND")
        require_choice(key_layout, self.key_layout, self.query_layout, PAGED)
        require_choice("sparse_mode", self.sparse_mode, EVERY_KEY, CAUSAL)
        declared = " ".join((_SHAPES[self.query_layout], _SHAPES[self.key_layout], "block_table[B,_]"))
        arguments = {query: self.query, key: self.key, query_lengths: self.query_lengths, key_lengths: self.key_lengths}
        require_shapes(
            declared.format(query, query_lengths, key, key_lengths), **arguments, block_table=self.block_table
        )
        for name, layout in ((query_lengths, self.query_layout), (key_lengths, self.key_layout)):
            require(layout == "BSND" or arguments[name] is not None, f"{name} must be given in layout {layout}")
        if self.key_layout == PAGED:
            given("block_table", self.block_table, "for paged keys")
        else:
            require_absent(f"unless {key_layout} is {PAGED}", block_table=self.block_table)
        self.heads, self.key_heads = self.query.shape[-2], self.key.shape[-2]
        require(self.heads % self.key_heads == 0, f"{key} has {self.key_heads} heads, but {query} has {self.heads}")
        self.token_shape = self.query.shape[:-2]

    def by_query(self, name: str, tensor: Tensor, *features: int | None) -> Tensor:
        """[tokens, *features], from a tensor that is laid out as the query is."""
        require_shape(name, tensor, *self.token_shape, *features)
        return tensor.flatten(0, len(self.token_shape) - 1)

    def by_key(self, name: str, tensor: Tensor, *features: int | None) -> Tensor:
        """Pages for `read_slots`, from a tensor that is laid out as the key is."""
        require_shape(name, tensor, *self.key.shape[:-2], *features)
        return tensor[None] if self.key_layout == "TND" else tensor

    def new(self, *features: int, dtype: torch.dtype = torch.float32, fill: float = 0) -> Tensor:
        """[tokens, *features]; `unflatten` gives it the query's layout."""
        return self.query.new_full((math.prod(self.token_shape), *features), fill, dtype=dtype)

    def unflatten(self, tensor: Tensor) -> Tensor:
        return tensor.reshape(*self.token_shape, *tensor.shape[1:])

    def store_statistics(self, values: Tensor) -> Tensor:
        """[tokens, heads] in the order that the chip writes it: [batch, key heads, queries, heads of each]."""
        return self.unflatten(values).unflatten(-1, (self.key_heads, -1)).transpose(-2, -3).contiguous()

    def load_statistics(self, name: str, stored: Tensor) -> Tensor:
        *batch, queries = self.token_shape
        require_shape(name, stored, *batch, self.key_heads, queries, self.heads // self.key_heads)
        return stored.transpose(-2, -3).reshape(-1, self.heads).float()

    def sequences(self) -> list[tuple[slice, slice]]:
        """The queries and the keys of each sequence, or nothing if that takes values which are not there."""
        queries = _tokens(self._names[4], self.query, self.query_layout, self.query_lengths)
        keys = _tokens(self._names[5], self.key, self.key_layout, self.key_lengths, self.block_table)
        return list(zip(queries, keys))

    def strips(self, scores_per_pair: int = 1) -> Iterator[Strip]:
        """Each strip that sees a key, small enough for this many floats a query and key. Without values, none."""
        sequences = self.sequences()
        for sequence, (tokens, keys) in enumerate(sequences if has_values(self.query) else ()):
            count, key_count, slots = length(tokens), length(keys), torch.arange(keys.start, keys.stop)
            if self.block_table is not None:
                slots = table_slots(self.block_table, sequence, slots, self.key)
            height = max(1, min(BLOCK, _SCORES_AT_ONCE // max(1, scores_per_pair * key_count)))
            for top in range(0, count, height):
                positions = torch.arange(top, min(top + height, count))
                reach = positions + (key_count - count + 1)
                reach = reach.clamp_(min=0) if self.sparse_mode == CAUSAL else reach.fill_(key_count)
                if farthest := int(reach[-1]):
                    rows = slice(tokens.start + top, tokens.start + top + len(positions))
                    yield Strip(sequence, rows, positions, reach, slots[:farthest], key_count)


def _tokens(name: str, tensor: Tensor, layout: str, lengths: Lengths, table: Tensor | None = None) -> list[slice]:
    """Where each sequence lies once the axes before the heads are flattened, or within its row of the table."""
    if not (isinstance(lengths, list) or has_values(tensor)):
        return []
    error = BadValuesError if isinstance(lengths, Tensor) else RuntimeError
    if layout == "TND":
        try:
            return runs(integers(lengths), tensor.shape[0], name)
        except RuntimeError as refusal:
            raise error(*refusal.args) from None
    room, step = (tensor.shape[1],) * 2 if table is None else (table.shape[1] * tensor.shape[1], 0)
    counts = integers(lengths) or [room] * len(tensor)
    require(0 <= min(counts) <= max(counts) <= room, f"{name} must lie from 0 to {room}, but is {counts}", error=error)
    return [slice(entry * step, entry * step + count) for entry, count in enumerate(counts)]


def read_joined(slots: Tensor, *pages: Tensor) -> Tensor:
    """The keys in these slots, with their parts side by side."""
    return torch.cat([read_slots(part, slots) for part in pages], -1)
