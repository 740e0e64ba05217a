"""Cutting the matrix of scores into tiles that fit the cache, and leaving out those that are masked."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch

from npusim.numerics.sizes import length

BLOCK = 128  # queries in a tile
UNBOUNDED = 1 << 40
_FLOATS_PER_THREAD = 1 << 19
_MOST_FLOATS = 1 << 22


@functools.lru_cache(maxsize=64)
def _outside(height: int, width: int, low: int, high: int) -> torch.Tensor:
    """True off the diagonals from `low` to `high`. Every band of a window has the same edges."""
    distance = torch.arange(width) - torch.arange(height)[:, None]
    return (distance < low) | (distance > high)


@dataclass(frozen=True)
class Window:
    """Query i sees key j if `low <= j - i <= high` or `j < prefix`.

    With a `step`, each run of that many queries sees all that any of them sees.
    """

    low: int = -UNBOUNDED
    high: int = UNBOUNDED
    prefix: int = 0
    step: int = 1

    def first_key(self, row: int) -> int:
        return row - row % self.step + self.low

    def last_key(self, row: int) -> int:
        return max(row - row % self.step + self.step - 1 + self.high, self.prefix - 1)

    def hides(self, rows: slice, keys: slice) -> torch.Tensor:
        if self.step == 1 and not self.prefix:
            shift, height, width = keys.start - rows.start, length(rows), length(keys)
            return _outside(height, width, max(self.low - shift, -height), min(self.high - shift, width))
        row, key = torch.arange(rows.start, rows.stop)[:, None], torch.arange(keys.start, keys.stop)
        row -= row % self.step
        return (key > row + (self.step - 1 + self.high)) & (key >= self.prefix) | (key < row + self.low)


def causal(queries: int, keys: int) -> Window:
    """The triangle in which the last query sees the last key."""
    return Window(high=keys - queries)


class Tile(NamedTuple):
    """A part of the [batch, heads, queries, keys] scores."""

    batch: slice
    heads: slice
    rows: slice
    keys: slice

    def of(self, tensor: torch.Tensor) -> torch.Tensor:
        """The same part of a four-dimensional tensor that broadcasts to the scores."""
        return tensor[tuple(slice(None) if size == 1 else part for size, part in zip(tensor.shape, self))]

    def positions(self) -> tuple[torch.Tensor, torch.Tensor]:
        """A column of query positions and a row of key positions."""
        return torch.arange(self.rows.start, self.rows.stop)[:, None], torch.arange(self.keys.start, self.keys.stop)


class Band(NamedTuple):
    """Some queries, the keys that they may see, and where among those keys any masking is left to do."""

    rows: slice
    keys: slice
    masked: slice
    edges: list[tuple[slice, torch.Tensor]]


def _extent(flags: torch.Tensor, offset: int) -> slice:
    found = flags.nonzero()
    return slice(offset + int(found[0]), offset + int(found[-1]) + 1) if len(found) else slice(offset, offset)


def _narrow(discard: torch.Tensor, rows: slice, keys: slice) -> tuple[slice, slice]:
    """The keys that some row keeps, and those that some row discards."""
    part = Tile(slice(None), slice(None), rows, keys).of(discard).view(torch.uint8)
    if not part.amin(3).any():  # a row that keeps nothing averages all its keys, so none could go
        kept = _extent(part.amin((0, 1, 2)) == 0, 0)
        part, keys = part[..., kept], slice(keys.start + kept.start, keys.start + kept.stop)
    return keys, _extent(part.amax((0, 1, 2)), keys.start)


def bands(queries: int, key_count: int, group: int, window: Window, discard: torch.Tensor | None) -> list[Band]:
    """Every band that sees a key. `group` query heads share each key head, and so each tile."""
    height = max(1, min(BLOCK, _MOST_FLOATS // max(1, group * key_count)))
    found = []
    for top in range(0, queries, height):
        rows = slice(top, min(top + height, queries))
        keys = masked = slice(max(0, window.first_key(top)), min(key_count, window.last_key(rows.stop - 1) + 1))
        if length(keys) <= 0:
            continue
        if discard is not None and queries > height and discard.shape[3] > 1:
            keys, masked = _narrow(discard, rows, keys)
        left = slice(keys.start, min(keys.stop, window.first_key(rows.stop - 1)))
        right = slice(max(keys.start, window.last_key(top) + 1), keys.stop)
        edges = [(edge, window.hides(rows, edge)) for edge in (left, right) if length(edge) > 0]
        found.append(Band(rows, keys, masked, edges))
    return found


def head_groups(batch: int, heads: int, floats_per_head: int) -> Iterator[tuple[slice, slice]]:
    """Runs of whole batch entries, or of the heads of one entry, that fill the cache."""
    count = max(1, _FLOATS_PER_THREAD * torch.get_num_threads() // max(1, floats_per_head))
    entries = max(1, count // heads)
    for entry in range(0, batch, entries):
        for head in range(0, heads, count):
            yield slice(entry, min(entry + entries, batch)), slice(head, min(head + count, heads))
