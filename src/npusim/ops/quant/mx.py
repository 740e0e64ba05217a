"""The 950's operators that turn values into MX blocks and back."""

import torch
from torch import Tensor

from npusim.numerics.dtypes import HALVES
from npusim.numerics.preconditions import require_absent, require_range, require_shape
from npusim.numerics.quant.microscaling import (
    MX_BLOCK,
    MX_FORMATS,
    apply_mx_scales,
    block_maxima,
    mx_quantize,
    pair_scales,
    shared_exponents,
)
from npusim.numerics.quant.number_formats import E2M1, E8M0, NumberFormat, encode
from npusim.numerics.quant.products import spread
from npusim.numerics.quant.quantiser import divide_by_scale
from npusim.numerics.sizes import ceil_div
from npusim.ops.limits import limit
from npusim.ops.quant.arguments import plain_dtype
from npusim.ops.quant.chip_formats import decode, number_format
from npusim.ops.quant.row_groups import RowGroups
from npusim.ops.registry import operator
from npusim.target.chips import ONLY_950
from npusim.target.errors import require

OUTER_BLOCK = 512
_BLOCK_MULTIPLE = limit(
    "npu_dynamic_mx_quant.block_multiple",
    "needs a `block_size` that is divisible by 32 and no greater than 1024",
    "Use block_size=32.",
    source="op-plugin:op_plugin/ops/opapi/DynamicMxQuantKernelNpuOpApi.cpp",
    proof="torch_npu.npu_dynamic_mx_quant(f16(2, 96), block_size=<<48|32>>)",
)
_GROUPED_BLOCK = limit(
    "npu_grouped_dynamic_mx_quant.blocksize",
    "takes only `blocksize=32`",
    "Leave blocksize out.",
    source="op-plugin:op_plugin/ops/opapi/GroupedDynamicMxQuantKernelNpuOpApi.cpp",
    proof="sample(npu_grouped_dynamic_mx_quant, blocksize=<<64|32>>)",
)


def _require_axis(x: Tensor, axis: int) -> None:
    require(-x.dim() <= axis < x.dim(), f"Param (axis) is out of input dimension range: {axis} for {list(x.shape)}")


def mx_quantize_columns(
    x: Tensor,
    groups: RowGroups,
    kind: NumberFormat,
    rounding: str,
    scale_alg: int,
    highest: float,
    block: int = MX_BLOCK,
) -> tuple[Tensor, Tensor]:
    """`mx_quantize` along dimension -2, with blocks that restart at each group of rows."""
    if groups.ends is None:
        return mx_quantize(x, kind, -2, block=block, rounding=rounding, scale_alg=scale_alg, highest=highest)
    values = groups.cleared(x.float())
    maxima, places = groups.block_maxima(values.abs(), block, paired=True)
    codes = shared_exponents(maxima, kind, scale_alg, highest)
    return encode(values / decode(codes, E8M0).index_select(-2, places), kind, rounding), pair_scales(codes, -2)


def mx_quantize_both(
    x: Tensor, group_index: Tensor | None, dst_type: int, rounding: str, scale_alg: int, highest: float
) -> tuple[Tensor, ...]:
    """Codes and scales along dimension -1, then along -2: training multiplies by a matrix and by its transpose."""
    kind, groups = number_format(dst_type, MX_FORMATS), RowGroups(group_index, x.shape[-2])
    by_row = mx_quantize(groups.cleared(x), kind, rounding=rounding, scale_alg=scale_alg, highest=highest)
    return *by_row, *mx_quantize_columns(x, groups, kind, rounding, scale_alg, highest)


@operator(
    """npu::npu_dynamic_mx_quant(Tensor input, *, int axis=-1, str round_mode="rint", int dst_type=296,
    int block_size=32, int? scale_alg=0, float dst_type_max=0.0, float max_low_bound=0.0) -> (Tensor, Tensor)""",
)
def npu_dynamic_mx_quant(
    input: Tensor,
    axis: int,
    round_mode: str,
    dst_type: int,
    block_size: int,
    scale_alg: int | None,
    dst_type_max: float,
    max_low_bound: float,
) -> tuple[Tensor, Tensor]:
    """Float8 or float4 codes, and the power of two that each block along `axis` shares."""
    _require_axis(input, axis)
    require_range("block_size", block_size, 1)
    require_range("max_low_bound", max_low_bound, 0)
    require_absent("unless scale_alg is 1", max_low_bound=max_low_bound != 0 and scale_alg != 1)
    _BLOCK_MULTIPLE.check(block_size <= 1024 and block_size % MX_BLOCK == 0, block_size)
    kind, limits = number_format(dst_type, MX_FORMATS), {"highest": dst_type_max, "least_maximum": max_low_bound}
    return mx_quantize(input, kind, axis, block=block_size, rounding=round_mode, scale_alg=scale_alg or 0, **limits)


@operator(
    """npu::npu_dynamic_mx_quant_with_dual_axis(Tensor input, *, str round_mode="rint", int dst_type=296,
    int scale_alg=0, float? dst_type_max=0.0) -> (Tensor, Tensor, Tensor, Tensor)""",
    shapes="input[...,_,_]",
)
def npu_dynamic_mx_quant_with_dual_axis(
    input: Tensor, round_mode: str, dst_type: int, scale_alg: int, dst_type_max: float | None
) -> tuple[Tensor, ...]:
    """MX codes and scales along the last dimension, and again along the one before it."""
    return mx_quantize_both(input, None, dst_type, round_mode, scale_alg, dst_type_max or 0.0)


@operator(
    """npu::npu_grouped_dynamic_mx_quant(Tensor x, Tensor group_index, *, str round_mode="rint", int dst_type=23,
    int blocksize=32, int? scale_alg=0, float? dst_type_max=0.0) -> (Tensor, Tensor)""",
    limits="Scales that belong to no block are zero; the chip leaves them unwritten.",
    shapes="x[_,_]",
)
def npu_grouped_dynamic_mx_quant(
    x: Tensor,
    group_index: Tensor,
    round_mode: str,
    dst_type: int,
    blocksize: int,
    scale_alg: int | None,
    dst_type_max: float | None,
) -> tuple[Tensor, Tensor]:
    """MX codes and scales along the first dimension, with blocks that restart at each group of rows."""
    require_range("blocksize", blocksize, 1)
    _GROUPED_BLOCK.check(blocksize == MX_BLOCK, blocksize)
    groups, kind = RowGroups(group_index, x.shape[0], complete=True), number_format(dst_type, MX_FORMATS)
    return mx_quantize_columns(x, groups, kind, round_mode, scale_alg or 0, dst_type_max or 0.0, blocksize)


@operator(
    """npu::npu_dynamic_block_mx_quant(Tensor input, *, str round_mode="rint", int dst_type=296, int scale_alg=0,
    float dst_type_max=0.0) -> (Tensor, Tensor, Tensor)""",
    shapes="input[...,_,_]",
)
def npu_dynamic_block_mx_quant(
    input: Tensor, round_mode: str, dst_type: int, scale_alg: int, dst_type_max: float
) -> tuple[Tensor, Tensor, Tensor]:
    """One scale for each 32 by 32 tile, laid out both as row scales and as column scales."""
    kind, (rows, columns) = number_format(dst_type, MX_FORMATS), input.shape[-2:]
    maxima = block_maxima(block_maxima(input.abs(), MX_BLOCK), MX_BLOCK, -2).float()
    tiles = shared_exponents(maxima, kind, scale_alg, dst_type_max)
    by_row, by_column = spread(tiles, MX_BLOCK, rows, -2), spread(tiles, MX_BLOCK, columns)
    codes = encode(input.float() / spread(decode(by_row, E8M0), MX_BLOCK, columns), kind, round_mode)
    return codes, pair_scales(by_row), pair_scales(by_column, -2)


@operator(
    """npu::npu_dynamic_dual_level_mx_quant(Tensor input, *, Tensor? smooth_scale=None,
    str round_mode="rint") -> (Tensor, Tensor, Tensor)""",
    dtypes={"input": HALVES, "smooth_scale": HALVES},
    chips=ONLY_950,
    shapes="input[...,H] smooth_scale[H]",
)
def npu_dynamic_dual_level_mx_quant(
    input: Tensor, smooth_scale: Tensor | None, round_mode: str
) -> tuple[Tensor, Tensor, Tensor]:
    """A float32 scale for each 512 values, then MX float4 within them."""
    if smooth_scale is not None:
        input = (input * smooth_scale).to(input.dtype)
    outer = block_maxima(input.abs(), OUTER_BLOCK).float() / E2M1.highest
    inner = divide_by_scale(input.float(), spread(outer, OUTER_BLOCK, input.shape[-1])).to(input.dtype)
    codes, scales = mx_quantize(inner, E2M1, rounding=round_mode)
    return codes, outer, scales


@operator(
    """npu::npu_anti_mx_quant(Tensor x, Tensor mxscale, *, int? axis=-1, int? dst_type=15,
    int? src_type=292) -> Tensor""",
)
def npu_anti_mx_quant(
    x: Tensor, mxscale: Tensor, axis: int | None, dst_type: int | None, src_type: int | None
) -> Tensor:
    """The values that MX codes and scales stand for."""
    axis = -1 if axis is None else axis
    _require_axis(x, axis)
    kind = number_format(src_type, MX_FORMATS, "src_type", default=E2M1)
    require(x.dtype == kind.storage, f"x dtype must be {kind.storage} when src_type is {kind}, but is {x.dtype}")
    dtype = plain_dtype("dst_type", dst_type, (torch.bfloat16, torch.float16, torch.float32))
    values = decode(x, kind)
    sizes = (ceil_div(size, 2 * MX_BLOCK) if dim == axis % x.dim() else size for dim, size in enumerate(values.shape))
    require_shape("mxscale", mxscale, *sizes, 2)
    return apply_mx_scales(values, mxscale, axis).to(dtype)
