"""The ways in which routing can quantise the rows that it hands to the experts."""

import torch
from torch import Tensor

from npusim.numerics.permutation import take_rows
from npusim.numerics.preconditions import given, require_within
from npusim.numerics.quant.microscaling import MX_BLOCK, block_maxima, mx_quantize, pair_scales
from npusim.numerics.quant.number_formats import E2M1, E4M3, E5M2, E8M0, HIFLOAT8, INT4, INT8, NumberFormat, encode
from npusim.numerics.quant.packing import pack_int4
from npusim.numerics.quant.products import spread
from npusim.numerics.quant.quantiser import divide_by_scale, quantize, quantize_dynamic
from npusim.numerics.shapes import require_shapes
from npusim.ops.limits import warn_unread
from npusim.ops.quant.chip_formats import NEEDS_950
from npusim.target.errors import require

UNQUANTISED, STATIC, DYNAMIC, DYNAMIC_INT4 = -1, 0, 1, 13
_HIFLOAT8_CAST, _HIFLOAT8_STATIC, _HIFLOAT8_DYNAMIC, _MXFP4 = 6, 7, 8, 9
_MXFP8, _POWER_BLOCKS, _FREE_BLOCKS = (2, 3, 16, 17), (4, 5, 14, 15), (11, 12)
_E5M2_MODES, _FLOORED_MODES = (2, 4, 11, 14, 16), (14, 15, 16, 17)
_LEAST_MAXIMUM = 1e-4
QUANT_MODES = (*range(-1, 10), *range(11, 18))


def _power_above(scale: Tensor) -> Tensor:
    mantissa = (1 << 23) - 1
    return (scale.view(torch.int32) + mantissa & ~mantissa).view(torch.float32)


def _float8_blocks(rows: Tensor, mode: int) -> tuple[Tensor, Tensor]:
    kind: NumberFormat = E5M2 if mode in _E5M2_MODES else E4M3
    block = MX_BLOCK if mode in _MXFP8 else 128
    maxima = block_maxima(rows.float().abs(), block)
    if mode in _MXFP8 and rows.dtype == torch.float16:  # the chip compares magnitudes cut to bfloat16
        maxima = (maxima.view(torch.int32) & -(1 << 16)).view(torch.float32)
    scale = maxima.clamp(min=_LEAST_MAXIMUM if mode in _FLOORED_MODES else 0) / kind.highest
    if mode not in _FREE_BLOCKS:
        scale = _power_above(scale)
    codes = encode(divide_by_scale(rows.float(), spread(scale, block, rows.shape[1])), kind)
    if mode in _MXFP8:
        return codes, pair_scales(encode(scale, E8M0)).flatten(1).view(torch.float8_e8m0fnu)
    return codes, scale if mode in _POWER_BLOCKS else pair_scales(scale)


def _smoothed(rows: Tensor, experts: Tensor, expert_count: int, scale: Tensor | None) -> Tensor:
    if scale is None or rows.shape[0] == 0:
        return rows
    require_shapes("x[_,H] scale[1|experts,H]", x=rows, scale=scale, experts=expert_count)
    if scale.shape[0] == 1:
        return rows * scale
    require_within("expert_idx", experts, -1, expert_count)
    return rows * take_rows(scale, experts)


def quantize_rows(
    rows: Tensor, experts: Tensor, expert_count: int, mode: int, scale: Tensor | None, offset: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Codes and scales. `experts` gives each row's place in `scale`, or -1 for padding, which stays zero."""
    require_shapes("x[_,_+]", x=rows)
    unused = rows.new_zeros(rows.shape[0], dtype=torch.float32)
    if mode == STATIC:
        scale, offset = given("scale", scale, "with quant_mode=0"), given("offset", offset, "with quant_mode=0")
        require_shapes("scale[1] offset[1]", scale=scale, offset=offset)
        codes = encode(rows.half() * scale.half() + offset.half(), INT8)  # the chip works in float16 here
        return codes.masked_fill(experts[:, None] < 0, 0), unused
    is_scaled = mode in (DYNAMIC, DYNAMIC_INT4, _HIFLOAT8_STATIC)
    warn_unread(f"with quant_mode={mode}", offset=offset, scale=None if is_scaled else scale)
    if mode == DYNAMIC:
        return quantize_dynamic(_smoothed(rows, experts, expert_count, scale))
    NEEDS_950.broken(f"quant_mode {mode} is not supported on this chip")
    if mode in (DYNAMIC_INT4, _MXFP4):
        require(rows.shape[1] % 2 == 0, f"four-bit rows need an x of even width, but it is {rows.shape[1]}")
    if mode == DYNAMIC_INT4:
        codes, scales = quantize_dynamic(_smoothed(rows, experts, 1, scale), highest=INT4.highest)
        return pack_int4(codes, torch.uint8), scales
    if mode == _HIFLOAT8_CAST:
        return encode(rows, HIFLOAT8, saturate=False), unused
    if mode == _HIFLOAT8_STATIC:
        require(scale is not None and scale.numel() == 1, f"quant_mode {mode} needs a scale with one element")
        return quantize(rows, scale, kind=HIFLOAT8), unused
    if mode == _HIFLOAT8_DYNAMIC:
        return quantize_dynamic(rows, HIFLOAT8)
    return mx_quantize(rows, E2M1) if mode == _MXFP4 else _float8_blocks(rows, mode)
