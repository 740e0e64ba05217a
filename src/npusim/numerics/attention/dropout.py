"""Dropout of attention weights, from a mask of one bit for each weight."""

from dataclasses import dataclass

import numpy as np
import torch

from npusim.numerics.attention.tiles import Tile
from npusim.numerics.sizes import length


@dataclass
class Dropout:
    """The bits from `start` on belong to [batch, heads, queries, keys] weights, lowest bit first."""

    packed: torch.Tensor
    keep_prob: float
    start: int
    heads: int
    queries: int
    keys: int

    def _rows(self, first: int, count: int) -> np.ndarray:
        start, size = self.start + first * self.keys, count * self.keys
        octets = self.packed[start // 8 : (start + size + 7) // 8].numpy()
        return np.unpackbits(octets, bitorder="little")[start % 8 : start % 8 + size]

    def __call__(self, tile: Tile) -> torch.Tensor:
        entries, heads, rows = map(length, tile[:3])
        first = (tile.batch.start * self.heads + tile.heads.start) * self.queries + tile.rows.start
        # A tile has several batch entries only if it has all their heads, so its matrices follow each other.
        if rows == self.queries:
            bits = self._rows(first, entries * heads * rows)
        else:
            bits = np.stack([self._rows(first + matrix * self.queries, rows) for matrix in range(entries * heads)])
        kept = torch.from_numpy(bits).view(entries, heads, rows, self.keys)[..., tile.keys]
        return kept.float().div_(self.keep_prob)
