"""The quantised keys, values and results of the inference operators."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from npusim.numerics.preconditions import given, require_choice, require_shape
from npusim.numerics.quant.microscaling import MX_BLOCK
from npusim.numerics.quant.number_formats import E8M0, NumberFormat
from npusim.numerics.quant.packing import unpack_scale
from npusim.ops.attention.sequences import Entries, Pages, Reader, dense
from npusim.ops.quant.chip_formats import decode
from npusim.target.errors import require

CHANNEL, TOKEN, HEAD, TOKEN_HEAD, PAGED_TOKEN, PAGED_TOKEN_HEAD, TOKEN_GROUP = range(7)


class Extent(NamedTuple):
    """The keys or values that scales must cover. `table` is the block table, if they are paged."""

    sequences: int
    heads: int
    tokens: int
    size: int
    table: Tensor | None
    blocks: tuple[int, ...] = ()  # their count and size


def per_channel(name: str, factor: Tensor, heads: int, size: int) -> Tensor:
    """One number, or one for each channel of each head, in a shape that broadcasts to BNSD."""
    count = factor.numel()
    require(count in (1, heads * size), f"{name} must have 1 or {heads} x {size} elements, but is {list(factor.shape)}")
    return unpack_scale(factor).reshape(1, heads if count > 1 else 1, 1, -1)


def _factors(name: str, factor: Tensor, mode: int, extent: Extent) -> Reader:
    require_choice(f"the mode of {name}", mode, *range(7))
    found = f"but is {list(factor.shape)}"
    if mode in (CHANNEL, HEAD) or factor.numel() == 1:
        if mode == HEAD and factor.numel() > 1:
            require(factor.numel() == extent.heads, f"in mode 2, {name} must be [{extent.heads}], {found}")
        constant = per_channel(name, factor, extent.heads, 1 if mode == HEAD else extent.size)
        return lambda entries, tokens: constant
    heads = 1 if mode in (TOKEN, PAGED_TOKEN) else extent.heads
    if mode in (PAGED_TOKEN, PAGED_TOKEN_HEAD):
        table, (count, size) = given("block_table", extent.table, f"for {name} in mode {mode}"), extent.blocks
        require_shape(name, factor, count, *[heads] * (mode == PAGED_TOKEN_HEAD), size)
        return Pages(name, factor.reshape(count, heads, size, 1), table, "NSD", heads)
    groups = extent.size // MX_BLOCK if mode == TOKEN_GROUP else 1
    tokens = factor.shape[-2 if mode == TOKEN_GROUP and factor.dim() > 1 else -1]
    require(
        tokens >= extent.tokens and factor.numel() == extent.sequences * heads * tokens * groups,
        f"in mode {mode}, {name} must cover {extent.tokens} tokens of {heads} heads of {extent.sequences} sequences, "
        + found,
    )
    by_token = dense(factor.reshape(extent.sequences, heads, tokens, groups))
    if mode == TOKEN_GROUP:
        return lambda entries, tokens: decode(by_token(entries, tokens), E8M0).repeat_interleave(MX_BLOCK, 3)
    return by_token


def dequantised(
    name: str, read: Reader, kind: NumberFormat | None, scale: Tensor, offset: Tensor | None, mode: int, extent: Extent
) -> Reader:
    """`(stored + offset) * scale`, for only the tokens that are read. `name` is that of the scale."""
    scales = _factors(name, scale, mode, extent)
    offsets = None if offset is None else _factors(name.replace("scale", "offset"), offset, mode, extent)

    def read_scaled(entries: Entries, tokens: slice) -> Tensor:
        values = decode(read(entries, tokens), kind)
        return (values + offsets(entries, tokens) if offsets else values) * scales(entries, tokens)

    return read_scaled


def to_int8_steps(scale: float) -> Callable[[Tensor], Tensor]:
    """Round weights as a kernel does that multiplies them by `scale` and stores them as int8."""
    return lambda weights: weights.mul_(scale).round_().clamp_(-128, 127).div_(scale)
