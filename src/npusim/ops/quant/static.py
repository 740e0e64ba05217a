"""Quantising and dequantising with given scales."""

import functools
import math
from typing import Any

import torch
from torch import Tensor

from npusim.numerics.dtypes import FLOATS, HALVES, INDICES
from npusim.numerics.preconditions import (
    require_broadcast,
    require_choice,
    require_range,
    require_rank,
    require_shape,
)
from npusim.numerics.quant.number_formats import BYTE_FORMATS, FLOAT8, HIFLOAT8, INT4, INT8, INT32, UINT8
from npusim.numerics.quant.packing import pack_scale
from npusim.numerics.quant.products import dequantize
from npusim.numerics.quant.quantiser import quantize
from npusim.ops.limits import DOCSTRINGS, limit, warn_unread
from npusim.ops.quant.arguments import NO_HYBRID, along, plain_dtype, plus, times, vector
from npusim.ops.quant.chip_formats import decode, number_format
from npusim.ops.quant.finishing import finished_on_device, keep_tiles
from npusim.ops.quant.row_groups import RowGroups
from npusim.ops.registry import operator
from npusim.ops.tensors.scatter import scatter_update_
from npusim.target import machine
from npusim.target.chips import A2_A3, BEFORE_950, FROM_A2, Family
from npusim.target.errors import require

_SCALE_DTYPE = limit(
    "npu_quantize.scale_dtype",
    "with `div_mode=False` needs `zero_points` in the dtype of `scales`",
    "Cast zero_points to the dtype of scales.",
    A2_A3,
    proof="torch_npu.npu_quantize(f16(3, 8), f16(8), <<f32|f16>>(8), torch.qint8, -1, False)",
)
_SCATTER_WIDTH = limit(
    "npu_quant_scatter.alignment",
    "needs the last dimension of `updates` to span a multiple of 32 bytes",
    "Pad the last dimension.",
    BEFORE_950,
    proof="""
        size = <<8|32>>
        torch_npu.npu_quant_scatter(i8(2, 6, size), i32([4, 0]), f16(2, 2, size), f32(size))
    """,
)
_QUANTIZE_AXIS = limit(
    "npu_quantize.axis",
    "with `div_mode=False` needs `axis` of at least -2",
    "Transpose the input.",
    proof="torch_npu.npu_quantize(f16(8, 8, 8), f16(8), None, torch.qint8, <<-3|-1>>, False)",
)
_SCATTER_AXIS = limit(
    "npu_quant_scatter.quant_axis",
    "needs `quant_axis` to be the last dimension",
    "Quantise with npu_quantize.",
    proof="sample(npu_quant_scatter, quant_scales=f32(1), quant_zero_points=None, quant_axis=<<1|-1>>)",
)
_ANTI_QUANT_RESULT = limit(
    "npu_anti_quant.dst_dtype",
    "gives only float16 or bfloat16",
    "Ask for one of these, then cast.",
    BEFORE_950,
    proof="sample(npu_anti_quant, dst_dtype=torch.<<float32|float16>>)",
)


@finished_on_device(
    keep_tiles,
    """npu::npu_quantize(Tensor self, Tensor scales, Tensor? zero_points, int dtype, int axis=1,
    bool div_mode=True) -> Tensor""",
    dtypes={"self": FLOATS, "scales": FLOATS},
)
def npu_quantize(
    self: Tensor, scales: Tensor, zero_points: Tensor | None, dtype: int, axis: int, div_mode: bool
) -> Tensor:
    """`self / scales + zero_points`, or without `div_mode` `self * scales + zero_points`, rounded and saturated."""
    if div_mode:
        kind = number_format(dtype, (*BYTE_FORMATS, UINT8, INT32), "dtype")
    else:  # another kernel, for which int32 means packed int4 and any axis but -2 means the last
        kind = number_format(dtype, (*BYTE_FORMATS, INT4, INT32), "dtype")
        kind, axis = INT4 if kind is INT32 else kind, min(axis, -1)
        _QUANTIZE_AXIS.check(axis >= -2, axis)
        if zero_points is not None:
            _SCALE_DTYPE.check(zero_points.dtype == scales.dtype, f"{zero_points.dtype} and {scales.dtype}")
    scale, offset = along("scales", scales, self, axis), along("zero_points", zero_points, self, axis)
    return quantize(self, scale, offset, kind, divide=div_mode)


@operator(
    """npu::_quantize_per_tensor_impl.out(Tensor inputs, Tensor scales, Tensor zero_points, ScalarType dtype, *,
    Tensor(a!) result) -> Tensor(a!)"""
)
@operator(
    """npu::_quantize_per_channel_impl.out(Tensor inputs, Tensor scales, Tensor zero_points, int axis,
    ScalarType dtype, *, Tensor(a!) result) -> Tensor(a!)"""
)
def _quantize_affine(inputs: Tensor, scales: Tensor, zero_points: Tensor, dtype: int, axis: int = 1) -> Tensor:
    """`inputs / scales + zero_points`, rounded and saturated into `result`."""
    return npu_quantize(inputs, scales, zero_points, dtype, axis, div_mode=True)


@operator("atb::_npu_quantize_per_tensor(Tensor x, Tensor scale, Tensor zero_point, Tensor(a!) y) -> ()")
def _npu_quantize_per_tensor(x: Tensor, scale: Tensor, zero_point: Tensor) -> Tensor:
    """`round(x / scale) + zero_point`, saturated to int8 in `y`."""
    require_broadcast("scale", scale, x.shape)
    if zero_point.numel() == 0:
        return quantize(x, scale, divide=True)
    require_broadcast("zero_point", zero_point, x.shape)
    return quantize((x.float() / scale.float()).round(), offset=zero_point)


@operator(
    """npu::npu_anti_quant(Tensor x, Tensor scale, *, Tensor? offset=None, int? dst_dtype=None,
    int? src_dtype=None) -> Tensor""",
    dtypes={"scale": (torch.float32, torch.bfloat16), "offset": (torch.float32, torch.bfloat16)},
)
def npu_anti_quant(
    x: Tensor, scale: Tensor, offset: Tensor | None, dst_dtype: int | None, src_dtype: int | None
) -> Tensor:
    """`(x + offset) * scale`, from int8, int4 or an eight-bit float."""
    kinds = {kind.storage: kind for kind in (*BYTE_FORMATS, INT4)}
    require(x.dtype in kinds, f"Input x must be int8, int32, hifloat8, float8_e5m2 or float8_e4m3fn, but is {x.dtype}")
    kind = kinds[x.dtype]
    require(x.dim() > 0 or kind is not INT4, "x must have a dimension to unpack when it is int32, but is a scalar")
    number_format(src_dtype, [kind], f"src_dtype for x of {x.dtype}", default=kind)
    dtype = plain_dtype("dst_dtype", dst_dtype, FLOATS)
    _ANTI_QUANT_RESULT.check(dtype in HALVES, dtype)
    values = decode(x, kind.code)
    shifted = plus(values, along("offset", offset, values, -1))
    return times(shifted, along("scale", scale, values, -1)).to(dtype)


@operator(
    """npu::npu_group_quant(Tensor x, Tensor scale, Tensor group_index, *, Tensor? offset=None,
    ScalarType? dst_dtype=None) -> Tensor""",
    dtypes={"x": FLOATS, "scale": FLOATS, "group_index": INDICES},
    chips=FROM_A2,
    shapes="x[_,H] group_index[G] scale[G,H]",
)
def npu_group_quant(
    x: Tensor, scale: Tensor, group_index: Tensor, offset: Tensor | None, dst_dtype: torch.dtype | None
) -> Tensor:
    """`x * scale + offset` as int8 or int4, with a row of scales for each group of rows."""
    kind = number_format(dst_dtype, (INT8, INT4), "dst_dtype")
    groups = RowGroups(group_index, x.shape[0], complete=True)
    return quantize(x, scale[groups.of_row], vector("offset", offset, 1), kind)


@operator(
    """npu::npu_quant_max(Tensor x, Tensor scale, *, str round_mode="rint", int dst_dtype=291,
    Tensor? group_list=None) -> (Tensor, Tensor)""",
    dtypes={"x": FLOATS, "scale": (torch.float32,), "group_list": (torch.int64,)},
    source=DOCSTRINGS,
    limits=NO_HYBRID,
    shapes="x[_,...]",
)
def npu_quant_max(
    x: Tensor, scale: Tensor, round_mode: str, dst_dtype: int, group_list: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Quantise, and report the largest magnitude of each group of `x[i]`, from which to set the next scale."""
    kind = number_format(dst_dtype, (HIFLOAT8, *FLOAT8), "dst_dtype")
    rows = x.reshape(x.shape[0], math.prod(x.shape[1:]))
    index = group_list if group_list is not None and group_list.numel() > 1 else None
    groups = RowGroups(index, x.shape[0], complete=True, name="group_list")
    require_shape("scale", scale, groups.count)
    codes = quantize(rows, groups.table("scale", scale, 1), kind=kind, rounding=round_mode)
    return codes.reshape(x.shape), groups.maxima(rows.abs())


@operator(
    """npu::npu_dequant_bias(Tensor x, Tensor weight_scale, Tensor? activation_scale, Tensor? bias, *,
    ScalarType? output_dtype=None) -> Tensor""",
    shapes="x[_,_]",
)
def npu_dequant_bias(
    x: Tensor,
    weight_scale: Tensor,
    activation_scale: Tensor | None,
    bias: Tensor | None,
    output_dtype: torch.dtype | None,
) -> Tensor:
    """Int32 sums scaled by column and by row. An integer bias comes before the scales, and any other after."""
    dtype = plain_dtype("output_dtype", output_dtype, HALVES)
    columns = vector("weight_scale", weight_scale, x.shape[1])
    rows = along("activation_scale", activation_scale, x, 0)
    return dequantize(x, columns, rows, vector("bias", bias, x.shape[1])).to(dtype)


@operator(
    "npu::npu_trans_quant_param(Tensor scale, Tensor? offset=None, int? round_mode=0) -> Tensor",
    dtypes={"scale": (torch.float32,), "offset": (torch.float32,)},
    shapes="scale[_]|[_,_]",
)
def npu_trans_quant_param(scale: Tensor, offset: Tensor | None, round_mode: int | None) -> Tensor:
    """Pack each scale, cut to 19 bits, and its offset into the 64-bit word that the matrix unit reads."""
    require(round_mode in (None, 0, 1), f"round_mode must be 0 or 1. but now is {round_mode}")
    if offset is not None and not (scale.shape == (1,) and offset.dim() == 1):
        require_broadcast("offset", offset, scale.shape)
    return pack_scale(scale, offset, nearest=round_mode == 1)


_SCATTER_LIMITS = f"{NO_HYBRID} As on the chip, `dst_type` and `round_mode` have no effect before the 950."
_SCATTER_DTYPES = {"indices": INDICES, "updates": HALVES, "quant_scales": (torch.float32, torch.bfloat16)}


@operator(
    """npu::npu_quant_scatter_(Tensor(a!) self, Tensor indices, Tensor updates, Tensor quant_scales,
    Tensor? quant_zero_points=None, int axis=-2, int quant_axis=-1, str reduce='update', int? dst_type=None,
    str? round_mode='rint') -> Tensor(a!)""",
    dtypes=_SCATTER_DTYPES,
    limits=_SCATTER_LIMITS,
)
def npu_quant_scatter_(
    self: Tensor,
    indices: Tensor,
    updates: Tensor,
    quant_scales: Tensor,
    quant_zero_points: Tensor | None,
    axis: int,
    quant_axis: int,
    reduce: str,
    dst_type: int | None,
    round_mode: str | None,
) -> Tensor:
    """Quantise `updates`, and write them into a cache.
    `indices` holds, for each entry of `updates`, its start along `axis`, or its batch and its start.
    """
    require_choice("reduce", reduce, "update")
    rank = self.dim()
    require(0 < abs(axis) < rank and axis % rank != rank - 1, f"axis must be an inner one of {rank}, but is {axis}")
    require_range("quant_axis", quant_axis, -rank, rank - 1)
    _SCATTER_AXIS.check(quant_axis % rank == rank - 1, quant_axis)
    require_rank("updates", updates, rank)
    _SCATTER_WIDTH.check(updates.shape[-1] * updates.itemsize % 32 == 0, list(updates.shape))
    if machine.chip().family is not Family.A5:  # the older kernel has neither argument
        warn_unread("before the 950", dst_type=dst_type not in (None, 1), round_mode=round_mode not in (None, "rint"))
        dst_type = round_mode = None
    kind = number_format(dst_type, BYTE_FORMATS)
    holds = self.dtype == torch.int8 if kind is INT8 else self.itemsize == 1
    require(holds, f"self must hold {kind}, but is {self.dtype}")
    scale = along("quant_scales", quant_scales, updates, quant_axis)
    offset = along("quant_zero_points", quant_zero_points, updates, quant_axis)
    codes = quantize(updates, scale, offset, kind, divide=True, rounding=round_mode)
    scatter_update_(self.view(torch.uint8), indices, codes.view(torch.uint8), axis)
    return self


@operator(
    """npu::npu_quant_scatter(Tensor self, Tensor indices, Tensor updates, Tensor quant_scales,
    Tensor? quant_zero_points=None, int axis=-2, int quant_axis=-1, str reduce='update', int? dst_type=None,
    str? round_mode='rint') -> Tensor""",
    dtypes=_SCATTER_DTYPES,
    limits=_SCATTER_LIMITS,
    summary="`npu_quant_scatter_` on a copy.",
)
@functools.wraps(npu_quant_scatter_)
def npu_quant_scatter(self: Tensor, **arguments: Any) -> Tensor:
    return npu_quant_scatter_(self.clone(), **arguments)
