"""Quantising with scales found from the values: for each token, channel or tensor, or for each block."""

import math

import torch
from torch import Tensor

from npusim.numerics.dtypes import HALVES, INDICES
from npusim.numerics.preconditions import require_absent, require_choice, require_range, require_shape
from npusim.numerics.quant.microscaling import block_maxima
from npusim.numerics.quant.number_formats import BYTE_FORMATS, FLOAT8, HIFLOAT8, INT4, INT8, NumberFormat, encode
from npusim.numerics.quant.products import spread
from npusim.numerics.quant.quantiser import Dims, divide_by_scale, quantize_asymmetric, quantize_dynamic
from npusim.ops import row_kernels
from npusim.ops.limits import check_same_dtype, limit, page, same_dtype, warn_unread
from npusim.ops.quant.arguments import NO_HYBRID, as_rows, times
from npusim.ops.quant.chip_formats import number_format
from npusim.ops.quant.row_groups import RowGroups
from npusim.ops.registry import operator
from npusim.target.chips import A2_A3, FROM_A2, ONLY_950
from npusim.target.errors import require

_MAX_LIMITS = "`dst_type_max` is taken only for HiFloat8."
_DYNAMIC = {
    "shapes": "input[...,_,_]",
    "dtypes": {"input": HALVES, "smooth_scales": HALVES, "group_index": INDICES},
    "limits": f"{_MAX_LIMITS} `group_index` only chooses among `smooth_scales`.",
}
_SMOOTH_DTYPE = same_dtype("npu_dynamic_quant", "input", "smooth_scales", source=page("npu_dynamic_quant_asymmetric"))
_BLOCK_SIZE = limit(
    "npu_dynamic_block_quant.block_size",
    "takes only blocks of one row and 1 or 128 columns before the 950",
    "Use row_block_size=1 and col_block_size=128.",
    A2_A3,
    proof="sample(npu_dynamic_block_quant, col_block_size=<<64|128>>)",
)


def _highest(kind: NumberFormat, dst_type_max: float) -> float:
    """Only HiFloat8, which is coarse near its largest values, lets the caller aim lower."""
    if dst_type_max:
        require_range("dst_type_max", dst_type_max, 0, HIFLOAT8.highest)
        require_absent("unless dst_type is hifloat8", dst_type_max=kind is not HIFLOAT8)
    return dst_type_max


def _smoothed(x: Tensor, smooth_scales: Tensor | None, group_index: Tensor | None, mode: str) -> tuple[Tensor, Dims]:
    """The values to quantise, and the dimensions that share a scale."""
    require_choice("quant_mode", mode, "pertoken", "perchannel", "pertensor")
    require(group_index is None or mode == "pertoken", f"group_index needs quant_mode 'pertoken', but it is {mode!r}")
    dims = tuple(range(x.dim())) if mode == "pertensor" else (-1,) if mode == "pertoken" else (-2,)
    if any(x.shape[dim] == 0 for dim in dims):
        require(False, f"input must have values for each scale to cover, but has shape {list(x.shape)}")
    if smooth_scales is None:
        warn_unread("without smooth_scales", group_index=group_index)
        return x, dims
    check_same_dtype(_SMOOTH_DTYPE, x, smooth_scales)
    if mode == "perchannel":
        require_shape("smooth_scales", smooth_scales, x.shape[-2])
        return times(x.float(), smooth_scales[:, None]), dims
    rows = as_rows(x).float()
    groups = RowGroups(group_index, rows.shape[0], complete=True)
    require_shape("smooth_scales", smooth_scales, *([] if group_index is None else [groups.count]), x.shape[-1])
    return times(rows, groups.table("smooth_scales", smooth_scales, x.shape[-1])).reshape(x.shape), dims


@operator(
    """npu::npu_dynamic_quant(Tensor input, *, Tensor? smooth_scales=None, Tensor? group_index=None,
    int? dst_type=None, str quant_mode="pertoken", float dst_type_max=0.0) -> (Tensor, Tensor)""",
    **_DYNAMIC,
)
def npu_dynamic_quant(
    input: Tensor,
    smooth_scales: Tensor | None,
    group_index: Tensor | None,
    dst_type: int | None,
    quant_mode: str,
    dst_type_max: float,
) -> tuple[Tensor, Tensor]:
    """Quantise by the largest magnitude of each token, channel or tensor, and return the scales too."""
    kind = number_format(dst_type, (*BYTE_FORMATS, INT4))
    values, dims = _smoothed(input, smooth_scales, group_index, quant_mode)
    highest = _highest(kind, dst_type_max)
    if kind is INT8 and dims == (-1,) and row_kernels.take(values):
        codes, scale = row_kernels.quantise(values)
        return codes, scale.squeeze(-1)
    codes, scale = quantize_dynamic(values, kind, dims, highest=highest)
    return codes, scale if scale.dim() else scale[None]


@operator(
    """npu::npu_dynamic_quant_asymmetric(Tensor input, *, Tensor? smooth_scales=None, Tensor? group_index=None,
    int? dst_type=None, str quant_mode="pertoken", float dst_type_max=0.0) -> (Tensor, Tensor, Tensor)""",
    **_DYNAMIC,
)
def npu_dynamic_quant_asymmetric(
    input: Tensor,
    smooth_scales: Tensor | None,
    group_index: Tensor | None,
    dst_type: int | None,
    quant_mode: str,
    dst_type_max: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """Quantise by the range of each token, channel or tensor, and return the scales and offsets too."""
    kind = number_format(dst_type, (*BYTE_FORMATS, INT4))
    values, dims = _smoothed(input, smooth_scales, group_index, quant_mode)
    codes, scale, offset = quantize_asymmetric(values, kind, dims, highest=_highest(kind, dst_type_max))
    return codes, torch.atleast_1d(scale), torch.atleast_1d(offset)


def _block_scales(maxima: Tensor, kind: NumberFormat, min_scale: float, dst_type_max: float) -> Tensor:
    """`min_scale` bounds the factor that multiplies the values, which is the reciprocal of the scale."""
    require_range("min_scale", min_scale, 0)
    return (maxima / (_highest(kind, dst_type_max) or kind.highest)).clamp(max=1 / min_scale if min_scale else math.inf)


def _row_maxima(x: Tensor, rows: int, columns: int) -> Tensor:
    """Each row's largest magnitude in each block."""
    require(min(rows, columns) > 0, f"row_block_size and col_block_size must be positive, but are {rows} and {columns}")
    return block_maxima(x.abs(), columns).float()


@operator(
    """npu::npu_dynamic_block_quant(Tensor x, *, float min_scale=0.0, str round_mode="rint", int dst_type=1,
    int row_block_size=1, int col_block_size=128, float dst_type_max=0.0) -> (Tensor y, Tensor scale)""",
    chips=FROM_A2,
    limits=f"{NO_HYBRID} {_MAX_LIMITS}",
    shapes="x[_,_]|[_,_,_]",
)
def npu_dynamic_block_quant(
    x: Tensor,
    min_scale: float,
    round_mode: str,
    dst_type: int,
    row_block_size: int,
    col_block_size: int,
    dst_type_max: float,
) -> tuple[Tensor, Tensor]:
    """Quantise by the largest magnitude of each block of rows and columns, and return the scales too."""
    kind = number_format(dst_type, BYTE_FORMATS)
    _BLOCK_SIZE.check(row_block_size == 1 and col_block_size in (1, 128), (row_block_size, col_block_size))
    maxima = block_maxima(_row_maxima(x, row_block_size, col_block_size), row_block_size, -2)
    scale = _block_scales(maxima, kind, min_scale, dst_type_max)
    each = spread(spread(scale, row_block_size, x.shape[-2], -2), col_block_size, x.shape[-1])
    return encode(divide_by_scale(x.float(), each), kind, round_mode), scale


@operator(
    """npu::npu_grouped_dynamic_block_quant(Tensor x, Tensor group_list, *, float min_scale=0.0, str round_mode="rint",
    int dst_type=291, int row_block_size=1, int col_block_size=128, int group_list_type=0,
    float dst_type_max=0.0) -> (Tensor, Tensor)""",
    dtypes={"x": HALVES, "group_list": (torch.int32,)},
    chips=ONLY_950,
    limits=f"{NO_HYBRID} {_MAX_LIMITS}",
    shapes="x[_,_]|[_,_,_]",
)
def npu_grouped_dynamic_block_quant(
    x: Tensor,
    group_list: Tensor,
    min_scale: float,
    round_mode: str,
    dst_type: int,
    row_block_size: int,
    col_block_size: int,
    group_list_type: int,
    dst_type_max: float,
) -> tuple[Tensor, Tensor]:
    """`npu_dynamic_block_quant` to eight-bit floats, with blocks that restart at each group of rows."""
    kind = number_format(dst_type, (HIFLOAT8, *FLOAT8))
    require_choice("group_list_type", group_list_type, 0)
    groups = RowGroups(group_list, x.shape[-2], complete=True, name="group_list")
    maxima, places = groups.block_maxima(_row_maxima(x, row_block_size, col_block_size), row_block_size)
    scale = _block_scales(maxima, kind, min_scale, dst_type_max)
    each = spread(scale.index_select(-2, places), col_block_size, x.shape[-1])
    return encode(divide_by_scale(x.float(), each), kind, round_mode), scale
