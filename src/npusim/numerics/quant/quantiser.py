"""The one quantiser: with given scales, or with scales found from the values."""

import torch

from npusim.numerics.blocks import blockwise
from npusim.numerics.preconditions import has_values
from npusim.numerics.quant.number_formats import INT8, NumberFormat, encode, store_integers_
from npusim.numerics.sizes import broadcasts_to

Dims = int | tuple[int, ...]


def _is_plain_int8(kind: NumberFormat, rounding: str | None) -> bool:
    return kind is INT8 and rounding in (None, "rint")


def quantize(
    x: torch.Tensor,
    scale: torch.Tensor | None = None,
    offset: torch.Tensor | None = None,
    kind: NumberFormat = INT8,
    *,
    divide: bool = False,
    rounding: str | None = None,
) -> torch.Tensor:
    """`x * scale + offset` (or `x / scale + offset`) in float32, rounded and saturated to `kind`."""
    steps = (torch.div if divide else torch.mul, scale), (torch.add, offset)
    terms = {combine: term.float() for combine, term in steps if term is not None}
    in_blocks = _is_plain_int8(kind, rounding) and has_values(x)
    if not (in_blocks and all(broadcasts_to(term.shape, x.shape) for term in terms.values())):
        values = x.float()
        for combine, term in terms.items():
            values = combine(values, term)
        return encode(values, kind, rounding)

    def block(part: torch.Tensor, *factors: torch.Tensor) -> torch.Tensor:
        work = part.to(torch.float32, copy=True)
        for combine, factor in zip(terms, factors):
            combine(work, factor, out=work)
        return store_integers_(work.round_(), kind)

    return blockwise(block, x.shape, -1, x, *terms.values(), dtype=torch.int8)


def divide_by_scale(x: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
    """`x / scale`, where a scale of zero belongs to values that are all zero and stay so."""
    return x / scale.masked_fill(scale == 0, 1)


def quantize_dynamic(
    x: torch.Tensor,
    kind: NumberFormat = INT8,
    dim: Dims = -1,
    *,
    highest: float | None = None,
    rounding: str | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Map the largest magnitude along `dim` to the format's `highest`. Returns codes, and float32 scales less `dim`."""
    work = x.to(torch.float32, copy=True)  # the one large temporary
    scale = work.abs_().amax(dim, keepdim=True).div_(highest or kind.highest)
    if _is_plain_int8(kind, rounding):  # a row of zeros gives NaN, which is stored as zero
        return store_integers_(work.copy_(x).div_(scale).round_(), kind), scale.squeeze(dim)
    return encode(divide_by_scale(work.copy_(x), scale), kind, rounding), scale.squeeze(dim)


def quantize_asymmetric(
    x: torch.Tensor, kind: NumberFormat = INT8, dim: Dims = -1, *, highest: float | None = None
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Map the range along `dim` onto the format's. Returns codes, scales and offsets: `x = (code - offset) * scale`."""
    values = x.float()
    top, bottom = (highest, -highest) if highest else (kind.highest, kind.lowest)
    largest = values.amax(dim, keepdim=True)
    scale = (largest - values.amin(dim, keepdim=True)) / (top - bottom)
    offset = top - divide_by_scale(largest, scale)
    return encode(divide_by_scale(values, scale) + offset, kind), scale.squeeze(dim), offset.squeeze(dim)
