"""`pse`, the position term of the training operators, in each of its forms."""

import functools
from collections.abc import Sequence

import torch

from npusim.numerics.attention.core import Bias, PerTile
from npusim.numerics.attention.layouts import Span, longest
from npusim.numerics.attention.tiles import Tile
from npusim.numerics.sizes import length
from npusim.target.errors import require

ADD_AFTER_SCALE, ADD_BEFORE_SCALE, SLOPES, SQRT_SLOPES = range(4)
_COMPRESSED_ROWS = 1024


def alibi(slopes: torch.Tensor, shift: int, root: bool, tile: Tile) -> torch.Tensor:
    """Minus the slope times the distance, or its root, from query i to the key at `j + shift`."""
    query, key = tile.positions()
    distance = (key - query + shift).abs().float()
    return -tile.of(slopes) * (distance.sqrt() if root else distance)


def _by_distance(last_rows: torch.Tensor, tile: Tile) -> torch.Tensor:
    """The last row of a causal ALiBi matrix holds the term for every distance."""
    query, key = tile.positions()
    by_distance = tile._replace(rows=slice(None), keys=slice(None)).of(last_rows)[:, :, -1]
    last = by_distance.shape[-1] - 1
    return by_distance[..., (key - query + last).clamp(0, last)]


def _of_sequence(tensor: torch.Tensor, span: Span, packed: bool) -> torch.Tensor:
    return tensor[span.number : span.number + 1] if packed and len(tensor) > 1 else tensor


def _flat_terms(pse: torch.Tensor, spans: Sequence[Span], heads: int) -> list[torch.Tensor | PerTile]:
    """For packed sequences, the [heads, queries or 1, keys] terms of each follow one another."""
    sizes = []
    for per_query in (False, True):
        shapes = [(1, heads, span.sizes[0] if per_query else 1, span.sizes[1]) for span in spans]
        counts = [heads * rows * keys for _, _, rows, keys in shapes]
        sizes.append(sum(counts))
        if pse.numel() == sizes[-1]:
            return [part.view(shape) for part, shape in zip(pse.flatten().split(counts), shapes)]
    require(False, f"in layout TND, pse must have {sizes[0]} or {sizes[1]} elements, but is {list(pse.shape)}")
    return []


def position_terms(
    pse: torch.Tensor, kind: int, spans: Sequence[Span], heads: int, packed: bool, shift: int
) -> list[torch.Tensor | PerTile]:
    """The bias of each span: a view of `pse`, or a function of it. `shift` is the keys' start less the queries'."""
    batch = len(spans) if packed else length(spans[0].batch)
    shape = list(pse.shape)
    if kind in (SLOPES, SQRT_SLOPES):
        wanted = [heads], [batch, heads]
        require(shape in wanted, f"with pse_type {kind}, pse must be {wanted[0]} or {wanted[1]}, but is {shape}")
        slopes = pse.float().reshape(-1, heads, 1, 1)
        root = kind == SQRT_SLOPES
        return [functools.partial(alibi, _of_sequence(slopes, span, packed), shift, root) for span in spans]

    queries, keys = longest(spans)
    leading = len(shape) == 4 and shape[0] in (1, batch) and shape[1] == heads and shape[3] == keys
    if leading and shape[2] == _COMPRESSED_ROWS and (packed or queries == keys > _COMPRESSED_ROWS):
        return [functools.partial(_by_distance, _of_sequence(pse, span, packed)) for span in spans]
    if packed:
        return _flat_terms(pse, spans, heads)
    require(
        leading and shape[2] in (1, queries),
        f"get unsupported pse shape {shape}; it must be [{batch} or 1, {heads}, {queries} or 1, {keys}]",
    )
    return [pse]


def of_entry(term: Bias, entry: slice) -> Bias:
    """The bias of one entry, from that of the batch."""
    if isinstance(term, torch.Tensor):
        return term[entry] if len(term) > 1 else term
    return None if term is None else lambda tile: term(tile._replace(batch=entry))
