"""A padded, packed or paged batch, cut into strips: some queries of one sequence, with the keys that they may see."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from npusim.numerics.attention.layouts import runs
from npusim.numerics.attention.tiles import BLOCK
from npusim.numerics.preconditions import given, require_choice, require_rank, require_shape
from npusim.numerics.sizes import length
from npusim.ops.attention.arguments import Lengths, integers
from npusim.ops.caches.pages import read_slots, table_slots
from npusim.target.errors import require

PAGED = "PA_BSND"
EVERY_KEY, CAUSAL = 0, 3  # values of sparse_mode
_SCORES_AT_ONCE = 1 << 21


class Strip(NamedTuple):
    """Query `rows[i]` may see the first `reach[i]` keys of its sequence, which lie in `slots`."""

    sequence: int
    rows: slice
    positions: Tensor  # of the queries in their sequence
    reach: Tensor
    slots: Tensor

    @property
    def hidden(self) -> Tensor:
        return torch.arange(len(self.slots)) >= self.reach[:, None]

    def spread(self, indices: Tensor, amounts: Tensor | None = None, block_size: int = 1) -> tuple[Tensor, Tensor]:
        """The slots that any of the queries picks, and the [key heads, queries, those slots] sums of `amounts`.

        `indices` [tokens, key heads, count] number blocks of keys, up to the first negative one. Amounts default to 1.
        """
        picks, width = indices[self.rows].transpose(0, 1).long(), len(self.slots)
        keys = picks[..., None] * block_size + torch.arange(block_size)
        real = ((picks < 0).cumsum(2) == 0)[..., None] & (keys < self.reach[:, None, None])
        keys = keys.masked_fill_(~real, width).flatten(2)  # one spare column takes what is not real
        terms = torch.ones(()).expand(keys.shape) if amounts is None else amounts[self.rows].transpose(0, 1)
        sums = torch.zeros(*keys.shape[:2], width + 1, dtype=torch.float32).scatter_add_(2, keys, terms.float())
        used = keys.flatten().bincount(minlength=width)[:width].nonzero()[:, 0]
        return self.slots[used], sums[..., used]


@dataclass
class Batch:
    """Lengths are running totals in layout TND, and otherwise those of each sequence. Only `strips` reads them."""

    query: Tensor
    key: Tensor
    query_layout: str
    key_layout: str
    query_lengths: Lengths = None
    key_lengths: Lengths = None
    sparse_mode: int = EVERY_KEY
    block_table: Tensor | None = None

    def __post_init__(self) -> None:
        require_choice("the layout of query", self.query_layout, "BSND", "TND")
        require_choice("the layout of key", self.key_layout, self.query_layout, PAGED)
        require_choice("sparse_mode", self.sparse_mode, EVERY_KEY, CAUSAL)
        for name, tensor, layout in (("query", self.query, self.query_layout), ("key", self.key, self.key_layout)):
            require_rank(f"In layout {layout}, {name}", tensor, 3 if layout == "TND" else 4)
            require(tensor.numel() > 0, f"Tensor {name} is empty.")
        require(self.key_layout == PAGED or self.block_table is None, f"block_table needs keys in layout {PAGED}")
        self.heads, self.key_heads = self.query.shape[-2], self.key.shape[-2]
        require(self.heads % self.key_heads == 0, f"the {self.key_heads} heads of key must divide {self.heads}")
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

    def strips(self, scores_per_pair: int = 1) -> Iterator[Strip]:
        """Every strip that sees a key, each small enough for this many floats for each query and key."""
        queries, keys = _tokens("query", self.query, self.query_layout, self.query_lengths), self._slots()
        require(len(queries) == len(keys), f"there are {len(queries)} sequences of queries, but {len(keys)} of keys")
        for sequence, (tokens, slots) in enumerate(zip(queries, keys)):
            count, key_count = length(tokens), len(slots)
            height = max(1, min(BLOCK, _SCORES_AT_ONCE // max(1, scores_per_pair * key_count)))
            for top in range(0, count, height):
                positions = torch.arange(top, min(top + height, count))
                reach = positions + (key_count - count + 1)
                reach = reach.clamp_(min=0) if self.sparse_mode == CAUSAL else reach.fill_(key_count)
                if farthest := int(reach[-1]):
                    rows = slice(tokens.start + top, tokens.start + top + len(positions))
                    yield Strip(sequence, rows, positions, reach, slots[:farthest])

    def _slots(self) -> list[Tensor]:
        if self.key_layout != PAGED:
            tokens = _tokens("key", self.key, self.key_layout, self.key_lengths)
            return [torch.arange(part.start, part.stop) for part in tokens]
        table, lengths = given("block_table", self.block_table, "for paged keys"), integers(self.key_lengths)
        require(lengths and min(lengths) >= 0, f"paged keys need the length of each sequence, but got {lengths}")
        require_rank("block_table", table, 2)
        room = table.shape[1] * self.key.shape[1]
        require(max(lengths) <= room, f"block_table covers {room} keys of each sequence, but one has {max(lengths)}")
        return [table_slots(table, row, torch.arange(count), self.key) for row, count in enumerate(lengths)]


def _tokens(name: str, tensor: Tensor, layout: str, lengths: Lengths) -> list[slice]:
    """Where each sequence lies once the axes before the heads are flattened."""
    counts, name = integers(lengths), f"the actual sequence lengths of {name}"
    if layout == "TND":
        require(counts, f"{name} must be given in layout TND")
        return runs(counts, len(tensor), name)
    batch, padded = tensor.shape[:2]
    counts = counts or [padded] * batch
    fits = len(counts) == batch and all(0 <= count <= padded for count in counts)
    require(fits, f"{name} must be {batch} numbers from 0 to {padded}, but are {counts}")
    return [slice(entry * padded, entry * padded + count) for entry, count in enumerate(counts)]


def read_joined(slots: Tensor, *pages: Tensor) -> Tensor:
    """The keys in these slots, with their parts side by side."""
    return torch.cat([read_slots(part, slots) for part in pages], -1)
