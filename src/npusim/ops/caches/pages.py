"""A paged cache is handled as a view [blocks, block size, ...] in which a slot numbers one token's features."""

import torch
from torch import Tensor

from npusim.numerics.preconditions import has_values, require_rank, require_shape, require_within
from npusim.numerics.quant.quantiser import quantize
from npusim.numerics.sizes import ceil_div
from npusim.ops.quant.chip_formats import find_format
from npusim.target.errors import require

_STRIP_BYTES = 32
_BITS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}  # indexing has no kernels for some dtypes


def from_strips(name: str, cache: Tensor) -> Tensor:
    """The view of an NZ cache, [blocks, strips, block size, strip width], whose strips may also be split by head."""
    require_rank(name, cache, 4, 5)
    return cache.movedim(-2, 1)


def as_strips(name: str, cache: Tensor) -> Tensor:
    """The view of a cache that has the shape [blocks, block size, heads, size] but holds its bytes in NZ order."""
    require_rank(name, cache, 4)
    blocks, block_size, heads, size = cache.shape
    width = _STRIP_BYTES // cache.itemsize
    require(size % width == 0, f"the heads of {name} must be a multiple of {width} wide for NZ, but are {size}")
    require(cache.is_contiguous(), f"{name} must be contiguous for NZ, but has strides {cache.stride()}")
    return from_strips(name, cache.view(blocks, heads * size // width, block_size, width))


def write_slots(name: str, pages: Tensor, slots: Tensor, tokens: Tensor) -> None:
    """Put each of `tokens` in its slot. A negative slot marks padding, which is skipped."""
    slots = slots.flatten().long()
    count, features = slots.shape[0], pages.shape[2:]
    require(tokens.dtype == pages.dtype, f"{name} has dtype {pages.dtype}, but its new entries have {tokens.dtype}")
    require(
        tokens.numel() == count * features.numel(),
        f"{name} holds {list(features)} in each slot, so {count} slots cannot take a tensor of {list(tokens.shape)}",
    )
    if not has_values(pages):
        return
    real = slots >= 0
    slots, bits, size = slots[real], _BITS[pages.itemsize], pages.shape[1]
    require_within(f"the slots of {name}", slots, 0, pages.shape[0] * size)
    pages.view(bits)[slots // size, slots % size] = tokens.view(bits).reshape(count, *features)[real]


def read_slots(pages: Tensor, slots: Tensor) -> Tensor:
    size = pages.shape[1]
    return pages.view(_BITS[pages.itemsize])[slots // size, slots % size].view(pages.dtype)


def spans(lengths: Tensor) -> tuple[Tensor, Tensor]:
    """For sequences of these lengths laid end to end: each token's sequence, and its position there."""
    lengths = lengths.long()
    require_within("the sequence lengths", lengths, 0, 2**31)
    sequence = torch.repeat_interleave(lengths)
    return sequence, torch.arange(len(sequence)) - (lengths.cumsum(0) - lengths)[sequence]


def table_slots(table: Tensor, sequence: Tensor | int, position: Tensor, pages: Tensor) -> Tensor:
    """The slots that a block table gives to these positions of these sequences."""
    blocks, size = pages.shape[:2]
    require_rank("the block table", table, 2)
    require_within("the sequences, which are rows of the block table,", torch.as_tensor(sequence), 0, len(table))
    require_within("the positions, which the block table must cover,", position, 0, table.shape[1] * size)
    block = table[sequence, position // size].long()
    require_within("the entries of the block table", block, 0, blocks)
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
) -> Tensor:
    """Round or quantise [..., heads, size] values to what the cache holds. Scales are by channel, or by both."""
    kind = find_format(cache.dtype if type_code is None else type_code)
    require(
        (kind is None) == (scale is None) and (offset is None or kind),
        f"{name} has dtype {cache.dtype}, so it {'needs a scale' if kind else 'takes no scale or offset'}",
    )
    if kind is None:
        return values.to(cache.dtype)

    def by_channel(factor: Tensor | None) -> Tensor | None:
        if factor is None:
            return None
        heads, size = values.shape[-2:]
        count = factor.numel()
        require(
            count == 1 or count == size or count == heads * size,
            f"the scale and offset of {name} must fit {heads} heads of {size}, but one has {list(factor.shape)}",
        )
        return factor.reshape(-1, 1 if count == 1 else size)

    return quantize(values, by_channel(scale), by_channel(offset), kind, divide=divide)
