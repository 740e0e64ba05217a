"""Attention over chosen keys. A strip attends over all that its queries choose, with the rest of each row masked."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from npusim.numerics.attention.core import HIGHEST, LOWEST, Attended, Rounding, Scoring, attend, differentiate
from npusim.ops.caches.pages import read_slots
from npusim.ops.sparse.batches import Batch, Strip, read_joined
from npusim.target.errors import require

Reader = Callable[[Tensor], tuple[Tensor, Tensor]]  # from slots to their keys and values


def grouped(tokens: Tensor, key_heads: int) -> Tensor:
    """[tokens, heads, size] as [key heads, heads of each, tokens, size]: a batch of problems with one key head."""
    return tokens.unflatten(1, (key_heads, -1)).permute(1, 2, 0, 3)


def ungrouped(groups: Tensor) -> Tensor:
    return groups.flatten(0, 1).transpose(0, 1)


def softmax_weights(query: Tensor, key: Tensor, scale: float, maximum: Tensor, total: Tensor) -> Tensor:
    """[key heads, queries, keys] weights, summed over the heads that share a key, from [queries, heads] statistics."""
    heads = key.shape[1]
    rows = grouped(query.float(), heads)
    scores = (rows.flatten(1, 2) @ key.float().permute(1, 2, 0)).unflatten(1, rows.shape[1:3]).mul_(scale)
    return scores.sub_(grouped(maximum[..., None], heads)).exp_().div_(grouped(total[..., None], heads)).sum(1)


def with_rope(batch: Batch, query_rope: Tensor | None, key_rope: Tensor | None) -> tuple[Tensor, tuple[Tensor, ...]]:
    """The [tokens, heads, size] query with its rotary part appended, and the pages of the key's parts."""
    query = batch.query.flatten(0, -3)
    key = batch.by_key("key", batch.key, None, query.shape[2])
    if query_rope is None or key_rope is None:
        require(query_rope is key_rope, "query_rope and key_rope must be given together")
        return query, (key,)
    query_rope = batch.by_query("query_rope", query_rope, batch.heads, None)
    key_rope = batch.by_key("key_rope", key_rope, batch.key_heads, query_rope.shape[2])
    return torch.cat((query, query_rope), 2), (key, key_rope)


def reader(keys: tuple[Tensor, ...], values: Tensor) -> Reader:
    return lambda slots: (read_joined(slots, *keys), read_slots(values, slots))


@dataclass
class Chosen:
    """`query` is [tokens, heads, size], and `indices` [tokens, key heads, count] number blocks of keys."""

    batch: Batch
    query: Tensor
    read: Reader
    indices: Tensor
    block_size: int
    scale: float
    sinks: Tensor | None = None
    round_weights: Rounding | None = None

    def _grouped(self, tokens: Tensor) -> Tensor:
        return grouped(tokens, self.batch.key_heads)

    def _problem(self, strip: Strip) -> tuple[Tensor, tuple[Tensor, Tensor, Tensor, Scoring]]:
        slots, counts = strip.spread(self.indices, block_size=self.block_size)
        key, value = map(self._grouped, self.read(slots))
        bias = counts.log_()[:, None]  # so a key chosen twice counts twice
        scoring = Scoring(self.scale, bias=bias, sink=self.sinks, round_weights=self.round_weights)
        return slots, (self._grouped(self.query[strip.rows]), key, value, scoring)

    def forward(self, value_size: int) -> tuple[Tensor, Tensor, Tensor]:
        """The [tokens, heads, size] result, and the softmax's [tokens, heads] maximum and sum."""
        batch = self.batch
        out = batch.new(batch.heads, value_size, dtype=self.query.dtype)
        maximum, total = batch.new(batch.heads, 1, fill=LOWEST), batch.new(batch.heads, 1, fill=HIGHEST)
        for strip in batch.strips(batch.key_heads):
            for whole, part in zip((out, maximum, total), attend(*self._problem(strip)[1])):
                whole[strip.rows] = ungrouped(part)
        return out, maximum[..., 0], total[..., 0]

    def backward(
        self, grad: Tensor, out: Tensor, maximum: Tensor, total: Tensor, causal_from_start: bool = False
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The float32 gradients of the query and of the [slots, key heads, size] keys and values."""
        batch = self.batch
        query_grad = batch.new(*self.query.shape[1:])
        key_grad, value_grad = (
            query_grad.new_zeros(math.prod(batch.key.shape[:-2]), batch.key_heads, part.shape[2])
            for part in (self.query, out)
        )
        for strip in batch.strips(batch.key_heads):
            if causal_from_start:
                strip = strip._replace(reach=strip.reach.minimum(strip.positions + 1))
            slots, problem = self._problem(strip)
            saved = (self._grouped(part[strip.rows]) for part in (out, maximum[..., None], total[..., None]))
            found = differentiate(*problem, Attended(*saved), self._grouped(grad[strip.rows]))
            query_grad[strip.rows] = ungrouped(found.query)
            key_grad.index_add_(0, slots, ungrouped(found.key))
            value_grad.index_add_(0, slots, ungrouped(found.value))
        return query_grad, key_grad, value_grad


def like(tensor: Tensor, values: Tensor) -> Tensor:
    return values.reshape(tensor.shape).to(tensor.dtype)
