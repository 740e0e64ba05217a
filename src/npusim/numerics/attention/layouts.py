"""The axis orders that attention operators take, and how a batch divides into sequences."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from npusim.numerics.sizes import length
from npusim.target.errors import require

PACKED = ("TND", "NTD")


@functools.cache
def _orders(layout: str) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The permutations to BNSD and back, once H is split into N and D and a layout with no batch has one of 1."""
    axes = ("" if "B" in layout else "B") + layout.replace("T", "S").replace("H", "ND")
    return tuple(map(axes.index, "BNSD")), tuple(map("BNSD".index, axes))


def to_bnsd(tensor: torch.Tensor, layout: str, heads: int, name: str) -> torch.Tensor:
    """A [batch, heads, length, head size] view. `heads` matters only where the layout has a hidden size."""
    if tensor.dim() != len(layout):
        require(False, f"{name} must have {len(layout)} dimensions in layout {layout}, but is {list(tensor.shape)}")
    if "H" in layout:
        hidden = tensor.shape[-1]
        if heads <= 0 or hidden % heads:
            require(False, f"the hidden size of {name}, {hidden}, must be divisible by its {heads} heads")
        tensor = tensor.view(*tensor.shape[:-1], heads, hidden // heads)
    return tensor if layout == "BNSD" else (tensor if "B" in layout else tensor[None]).permute(_orders(layout)[0])


def from_bnsd(tensor: torch.Tensor, layout: str, dtype: torch.dtype | None = None) -> torch.Tensor:
    """The inverse of `to_bnsd`, contiguous and rounded to `dtype`."""
    moved = tensor if layout == "BNSD" else tensor.permute(_orders(layout)[1])
    moved = moved.to(dtype or moved.dtype, memory_format=torch.contiguous_format).contiguous()
    moved = moved.flatten(-2) if "H" in layout else moved
    return moved if "B" in layout else moved[0]


class Span(NamedTuple):
    """Sequence `number`, or a whole batch of equal ones: where its queries and keys lie in BNSD tensors."""

    number: int
    batch: slice
    queries: slice
    keys: slice

    @property
    def sizes(self) -> tuple[int, int]:
        return self.queries.stop - self.queries.start, self.keys.stop - self.keys.start

    def covers(self, query: torch.Tensor) -> bool:
        return length(self.batch) == query.shape[0] and length(self.queries) == query.shape[2]

    def of_queries(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor[self.batch, :, self.queries]

    def of_keys(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor[self.batch, :, self.keys]


def runs(ends: Sequence[int], total: int, name: str, refuse: Callable[[bool, str], None] = require) -> list[slice]:
    """The tokens of each sequence, given running totals. Zeros at the end stand for empty sequences."""
    ends = list(ends)
    given = len(ends)
    while ends and ends[-1] == 0:
        ends.pop()
    bounds = [0, *ends, *(ends[-1:] or [0]) * (given - len(ends))]
    if bounds != sorted(bounds) or bounds[-1] > total:
        refuse(False, f"{name} must hold running totals that rise from 0 to at most {total} tokens, but is {ends}")
    return list(itertools.starmap(slice, itertools.pairwise(bounds)))


def runs_of(lengths: Sequence[int], total: int, name: str) -> list[slice]:
    """The tokens of each sequence, given their lengths."""
    if min(lengths, default=0) < 0 or sum(lengths) > total:
        require(False, f"{name} must hold lengths that add up to at most {total} tokens, but is {list(lengths)}")
    return list(itertools.starmap(slice, itertools.pairwise(itertools.accumulate(lengths, initial=0))))


def packed_spans(queries: Sequence[slice], keys: Sequence[slice]) -> list[Span]:
    require(len(queries) == len(keys), f"there are {len(queries)} query lengths, but {len(keys)} key lengths")
    return [Span(number, slice(0, 1), *parts) for number, parts in enumerate(zip(queries, keys))]


def longest(spans: Sequence[Span]) -> tuple[int, int]:
    """The most queries and the most keys in any span."""
    queries, keys = zip((0, 0), *[span.sizes for span in spans])
    return max(queries), max(keys)


def to_sequence_major(statistics: torch.Tensor, sequences: Sequence[slice]) -> torch.Tensor:
    """Reorder [tokens, heads, n] so that the memory of each sequence runs [heads, tokens, n]. The shape stays."""
    result = statistics.clone(memory_format=torch.contiguous_format)
    for tokens in sequences:
        result[tokens] = statistics[tokens].transpose(0, 1).reshape(result[tokens].shape)
    return result


def from_sequence_major(statistics: torch.Tensor, sequences: Sequence[slice]) -> torch.Tensor:
    result = statistics.clone(memory_format=torch.contiguous_format)
    for tokens in sequences:
        result[tokens] = statistics[tokens].reshape(result[tokens].transpose(0, 1).shape).transpose(0, 1)
    return result
