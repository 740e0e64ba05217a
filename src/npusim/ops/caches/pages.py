"""A paged cache is handled as a view [blocks, block size, ...] in which a slot numbers one token's features."""

import functools
import math
from collections.abc import Callable

import torch
from torch import Tensor

from npusim.numerics.preconditions import (
    given,
    has_values,
    lies_within,
    require_absent,
    require_choice,
    require_rank,
    require_shape,
    require_within,
)
from npusim.numerics.quant.quantiser import quantize
from npusim.numerics.sizes import ceil_div
from npusim.ops.quant.chip_formats import find_format
from npusim.target.errors import require

Write = Callable[[], object]

_STRIP_BYTES = 32
_BITS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}  # indexing has no kernels for some dtypes


def from_strips(name: str, cache: Tensor) -> Tensor:
    """The view of an NZ cache, [blocks, strips, block size, strip width], whose strips may also be split by head."""
    require_rank(name, cache, 4, 5)
    return cache.movedim(-2, 1)


def as_strips(name: str, cache: Tensor) -> Tensor:
    """The view of a cache that has the shape [blocks, block size, heads, size] but holds its bytes in NZ order."""
    blocks, block_size, heads, size = cache.shape
    width = _STRIP_BYTES // cache.itemsize
    require(size % width == 0, f"the heads of {name} must be a multiple of {width} wide for NZ, but are {size}")
    require(cache.is_contiguous(), f"{name} must be contiguous for NZ, but has strides {cache.stride()}")
    return from_strips(name, cache.view(blocks, heads * size // width, block_size, width))


def write_slots(name: str, pages: Tensor, slots: Tensor, tokens: Tensor, index: str = "the index") -> None:
    """Put each of `tokens` in its slot, which the argument `index` gave. A negative slot is padding, and skipped."""
    checked_write(name, pages, slots, tokens, index)()


def checked_write(name: str, pages: Tensor, slots: Tensor, tokens: Tensor, index: str) -> Write:
    """`write_slots`, with the writing left for later, so that a call can make all its checks first."""
    slots = slots.flatten().long()
    count, features = slots.shape[0], pages.shape[2:]
    require(tokens.dtype == pages.dtype, f"{name} has dtype {pages.dtype}, but its new entries have {tokens.dtype}")
    require(
        tokens.numel() == count * math.prod(features),
        f"{name} holds {list(features)} in each slot, so the {count} of {index} cannot take {list(tokens.shape)}",
    )
    if not has_values(pages):
        return lambda: None
    bits, (blocks, size) = _BITS[pages.itemsize], pages.shape[:2]
    entries = tokens.view(bits).reshape(count, *features)
    if not lies_within(slots, 0, blocks * size):
        real = slots >= 0
        slots, entries = slots[real], entries[real]
        require_within(f"from {index}, the slots of {name}", slots, 0, blocks * size)
    else:
        entries = entries.clone()  # they may lie in the cache
    return functools.partial(pages.view(bits).index_put_, (slots // size, slots % size), entries)


def read_slots(pages: Tensor, slots: Tensor) -> Tensor:
    size = pages.shape[1]
    return pages.view(_BITS[pages.itemsize])[slots // size, slots % size].view(pages.dtype)


def spans(lengths: Tensor) -> tuple[Tensor, Tensor]:
    """For sequences of these lengths laid end to end: each token's sequence, and its position there."""
    lengths = lengths.long()
    sequence = torch.repeat_interleave(lengths)
    return sequence, torch.arange(len(sequence)) - (lengths.cumsum(0) - lengths)[sequence]


def table_slots(
    table: Tensor, sequence: Tensor | int, position: Tensor, pages: Tensor, name: str = "block_table"
) -> Tensor:
    """The slots that a block table, which has a row for each sequence, gives to these positions of them."""
    blocks, size = pages.shape[:2]
    require_within(f"the positions, which {name} must cover,", position, 0, table.shape[1] * size)
    block = table[sequence, position // size].long()
    require_within(f"the entries of {name}", block, 0, blocks)
    return block * size + position % size


def row_slots(name: str, positions: Tensor, pages: Tensor) -> Tensor:
    """The slots of [batch, tokens] positions, in a cache that has one block for each sequence of the batch."""
    require_within(name, positions.clamp(min=0), 0, max(pages.shape[1], 1))
    first = torch.arange(positions.shape[0], device=positions.device)[:, None] * pages.shape[1]
    return torch.where(positions < 0, -1, first + positions)


def block_slots(name: str, blocks: Tensor, batch: int, length: int, size: int) -> Tensor:
    """The slots of `batch` sequences of one length that fill the listed blocks from their starts."""
    each = ceil_div(length, size)
    require_shape(name, blocks.flatten(), batch * each)
    position = torch.arange(length, device=blocks.device)
    return blocks.reshape(batch, each)[:, position // size] * size + position % size


def for_cache(
    name: str,
    cache: Tensor,
    values: Tensor,
    scale: Tensor | None,
    offset: Tensor | None = None,
    *,
    divide: bool = False,
    type_code: int | None = None,
    spelling: str = "{}",
) -> Tensor:
    """Round or quantise [..., heads, size] values to what the cache holds. Scales are by channel, or by both.

    `spelling` makes the names of the operator's arguments out of "scale" and "offset".
    """
    kind, when = find_format(cache.dtype if type_code is None else type_code), f"as {name} has dtype {cache.dtype}"
    factors, (heads, size) = {spelling.format("scale"): scale, spelling.format("offset"): offset}, values.shape[-2:]
    if kind is None:
        require_absent(when, **factors)
        return values.to(cache.dtype)
    given(spelling.format("scale"), scale, when)
    for argument, factor in factors.items():
        if factor is not None:
            require_choice(f"for {name}, the number of values in {argument}", factor.numel(), 1, size, heads * size)
            factors[argument] = factor.reshape(-1, 1 if factor.numel() == 1 else size)
    scale, offset = factors.values()
    return quantize(values, scale, offset, kind, divide=divide)
