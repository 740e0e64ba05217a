"""GELU and SwiGLU followed by quantisation to integers, float8 or float4, with one scale for each token."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from npusim.numerics.dtypes import FLOATS, HALVES, INDICES
from npusim.numerics.preconditions import given, require_absent, require_choice
from npusim.numerics.quant.number_formats import BYTE_FORMATS, FLOAT4, INT4, INT8
from npusim.numerics.quant.packing import pack_int4
from npusim.numerics.quant.products import dequantize
from npusim.numerics.quant.quantiser import quantize, quantize_dynamic
from npusim.numerics.shapes import require_shapes
from npusim.ops.activations.gated import clipped_swiglu, halves
from npusim.ops.limits import limit, warn_unread
from npusim.ops.quant.arguments import NO_HYBRID, along, as_rows, plus, times
from npusim.ops.quant.chip_formats import number_format
from npusim.ops.quant.row_groups import ZERO_PAST_GROUPS, RowGroups
from npusim.ops.registry import operator
from npusim.rules.rule import Rule
from npusim.target import machine
from npusim.target.chips import A2_A3, BEFORE_950, FROM_A2, Family
from npusim.target.errors import require

_ROUND_MODES = ("rint", "round", "floor", "ceil", "trunc")
_SWIGLU_WIDTH = limit(
    "npu_swiglu_quant.width",
    "needs a last dimension of at most 8192",
    "Use npu_swiglu, then npu_dynamic_quant.",
    proof="torch_npu.npu_swiglu_quant(f16(2, <<8256|8192>>), quant_mode=1)",
)
_GROUPED_WIDTH = limit(
    "npu_dequant_swiglu_quant.width",
    "with `group_index` needs a last dimension that is a multiple of 64 and at most 20992",
    "Pad the hidden size, or use npu_swiglu and npu_dynamic_quant.",
    A2_A3,
    proof="sample(npu_dequant_swiglu_quant, x=i32(5, <<32|64>>), weight_scale=f32(2, <<32|64>>))",
)
_IGNORED = Rule(
    "npu_dequant_swiglu_quant.ignored",
    "`npu_dequant_swiglu_quant` ignores `dst_type`, `round_mode` and `activate_dim` before the 950",
    "Leave them out, or target the 950.",
    "op-plugin:op_plugin/ops/opapi/DequantSwigluQuantOpApi.cpp",
    BEFORE_950,
    "warning",
    proof="sample(npu_dequant_swiglu_quant, activate_dim=<<0|None>>)",
)


def swiglu(x: Tensor, left: bool, dim: int = -1) -> Tensor:
    first, second = halves(x.float(), dim, "x")
    return functional.silu(first) * second if left else functional.silu(second) * first


def swiglu_variant(x: Tensor, left: bool, dim: int, mode: int, alpha: float, clamp_limit: float, bias: float) -> Tensor:
    """Mode 0 is plain. Modes 1 and 2 are clipped: the gate is every other value in 1, and one half in 2."""
    require(0 < clamp_limit < math.inf, f"clamp_limit should be positive finite, but is {clamp_limit}")
    require(math.isfinite(alpha), f"glu_alpha should be finite, but is {alpha}")
    require(math.isfinite(bias), f"glu_bias should be finite, but is {bias}")
    if mode == 0:
        warn_unread("when swiglu_mode is 0", clamp_limit=clamp_limit != 7, glu_alpha=alpha != 1.702, glu_bias=bias != 1)
        return swiglu(x, left, dim)
    first, second = halves(x.float(), dim, "x")
    if mode == 1:
        require_choice("activate_dim with swiglu_mode=1", dim, -1, x.dim() - 1)
        warn_unread("when swiglu_mode is 1", activate_left=left)
        first, second, left = x[..., 0::2].float(), x[..., 1::2].float(), True
    gate, linear = (first, second) if left else (second, first)
    return clipped_swiglu(gate, linear, alpha, clamp_limit, bias)


@operator(
    """npu::npu_gelu_quant(Tensor self, *, Tensor? input_scale=None, Tensor? input_offset=None, str approximate='none',
    str quant_mode='dynamic', int? dst_type=None, str round_mode='rint') -> (Tensor, Tensor)""",
    limits=f"{NO_HYBRID} `input_offset` has no effect in the dynamic mode.",
)
def npu_gelu_quant(
    self: Tensor,
    input_scale: Tensor | None,
    input_offset: Tensor | None,
    approximate: str,
    quant_mode: str,
    dst_type: int | None,
    round_mode: str,
) -> tuple[Tensor, Tensor | None]:
    """GELU, then quantisation with given factors or with a scale found for each token."""
    require(quant_mode in ("dynamic", "static"), f"quant_mode must be 'dynamic' or 'static', got: {quant_mode}")
    require_choice("approximate", approximate, "none", "tanh")
    kind = number_format(dst_type, BYTE_FORMATS)
    values = times(functional.gelu(self.float(), approximate=approximate), along("input_scale", input_scale, self, -1))
    if quant_mode == "dynamic":
        warn_unread("when quant_mode is 'dynamic'", input_offset=input_offset)
        require_shapes("input[...,_+]", input=self)
        return quantize_dynamic(values, kind, rounding=round_mode)
    require(input_scale is not None, "input_scale cannot be None when quant_mode is 'static'")
    return quantize(values, None, along("input_offset", input_offset, self, -1), kind, rounding=round_mode), None


@operator(
    """npu::npu_swiglu_quant(Tensor x, *, Tensor? smooth_scales=None, Tensor? offsets=None, Tensor? group_index=None,
    bool activate_left=False, int quant_mode=0, int group_list_type=0, ScalarType? dst_type=None)
    -> (Tensor, Tensor)""",
    dtypes={"x": FLOATS, "smooth_scales": (torch.float32,), "offsets": (torch.float32,), "group_index": (torch.int32,)},
    chips=FROM_A2,
    limits=f"{ZERO_PAST_GROUPS} `offsets` has no effect in the dynamic mode.",
    shapes="x[...,_,_+]",
)
def npu_swiglu_quant(
    x: Tensor,
    smooth_scales: Tensor | None,
    offsets: Tensor | None,
    group_index: Tensor | None,
    activate_left: bool,
    quant_mode: int,
    group_list_type: int,
    dst_type: torch.dtype | None,
) -> tuple[Tensor, Tensor]:
    """SwiGLU, then quantisation to int8 or int4.
    Unlike its relatives, it returns the factor that multiplied the values, and packs int4 into int8.
    """
    require_choice("quant_mode", quant_mode, 0, 1)
    require_choice("group_list_type", group_list_type, 0, 1)
    kind = number_format(dst_type, (INT8, INT4))
    _SWIGLU_WIDTH.check(x.shape[-1] <= 8192, list(x.shape))
    values = swiglu(as_rows(x), activate_left)
    groups, width = RowGroups(group_index, values.shape[0], counts=group_list_type == 1), values.shape[1]
    values = times(values, groups.table("smooth_scales", smooth_scales, width))
    if quant_mode == 0:
        shapes = [None if factor is None else list(factor.shape) for factor in (smooth_scales, offsets)]
        require(shapes[0] == shapes[1], f"smooth_scales and offsets should have the same shape, but have {shapes}")
        values, factor = plus(values, groups.table("offsets", offsets, width)), values.new_zeros(values.shape[0], 1)
    else:
        warn_unread("when quant_mode is 1", offsets=offsets)
        factor = kind.highest / values.abs().amax(1, keepdim=True)
        values = values * factor
    codes = quantize(groups.cleared(values).clamp(kind.lowest, kind.highest))
    codes = pack_int4(codes, torch.int8) if kind is INT4 else codes
    return codes.unflatten(0, x.shape[:-1]), groups.cleared(factor).reshape(x.shape[:-1])


@operator(
    """npu::npu_dequant_swiglu_quant(Tensor x, *, Tensor? weight_scale=None, Tensor? activation_scale=None,
    Tensor? bias=None, Tensor? quant_scale=None, Tensor? quant_offset=None, Tensor? group_index=None,
    bool activate_left=False, int quant_mode=0, int? dst_type=None, int? round_mode=None, int? activate_dim=None,
    int swiglu_mode=0, float clamp_limit=7.0, float glu_alpha=1.702, float glu_bias=1.0) -> (Tensor, Tensor)""",
    dtypes={
        "x": (torch.int32, *HALVES),
        "weight_scale": (torch.float32,),
        "activation_scale": (torch.float32,),
        "quant_scale": FLOATS,
        "group_index": INDICES,
    },
    chips=FROM_A2,
    limits=f"{ZERO_PAST_GROUPS} `weight_scale` is read only for int32, and `quant_offset` only in the static mode. "
    "`swiglu_mode=0` does not read the clamp's arguments, nor 1 `activate_left`.",
    shapes="x[...,_,_+]",
)
def npu_dequant_swiglu_quant(
    x: Tensor,
    weight_scale: Tensor | None,
    activation_scale: Tensor | None,
    bias: Tensor | None,
    quant_scale: Tensor | None,
    quant_offset: Tensor | None,
    group_index: Tensor | None,
    activate_left: bool,
    quant_mode: int,
    dst_type: int | None,
    round_mode: int | None,
    activate_dim: int | None,
    swiglu_mode: int,
    clamp_limit: float,
    glu_alpha: float,
    glu_bias: float,
) -> tuple[Tensor, Tensor]:
    """Dequantise `x` if it is int32, apply a SwiGLU, and quantise.
    Static quantisation divides by `quant_scale`; dynamic quantisation first multiplies by it.
    """
    require_choice("quant_mode", quant_mode, 0, 1)
    require_choice("swiglu_mode", swiglu_mode, 0, 1, 2)
    require_choice("round_mode", round_mode, None, *range(len(_ROUND_MODES)))
    if machine.chip().family is not Family.A5:
        plain = dst_type in (None, 1) and not round_mode and activate_dim in (None, -1, x.dim() - 1)
        _IGNORED.require(plain, _IGNORED.summary.replace("`", ""))
        dst_type = round_mode = activate_dim = None
    kind, rounding = number_format(dst_type, (*BYTE_FORMATS, *FLOAT4)), _ROUND_MODES[round_mode or 0]
    dim = -1 if activate_dim is None else activate_dim
    if group_index is not None:
        require_choice("activate_dim with group_index", dim, -1, x.dim() - 1)
        _GROUPED_WIDTH.check(x.shape[-1] % 64 == 0 and x.shape[-1] <= 20992, list(x.shape))

    rows = as_rows(x)
    groups, width = RowGroups(group_index, rows.shape[0], counts=True), x.shape[-1]
    if x.dtype == torch.int32:
        by_column = groups.table("weight_scale", given("weight_scale", weight_scale, "when x is int32"), width)
        by_row = along("activation_scale", activation_scale, rows, 0)
        rows = dequantize(rows, by_column, by_row, groups.table("bias", bias, width))
    else:
        require_absent("unless x is int32", activation_scale=activation_scale, bias=bias)
        warn_unread("unless x is int32", weight_scale=weight_scale)
    activated = swiglu_variant(rows.reshape(x.shape), activate_left, dim, swiglu_mode, glu_alpha, clamp_limit, glu_bias)

    values, shape = as_rows(activated), activated.shape[:-1]
    factor = groups.table("quant_scale", quant_scale, values.shape[1])
    if quant_mode == 1:
        warn_unread("when quant_mode is 1", quant_offset=quant_offset)
        codes, scale = quantize_dynamic(groups.cleared(times(values, factor)), kind, rounding=rounding)
    else:
        offset = groups.table("quant_offset", quant_offset, values.shape[1])
        values = plus(values if factor is None else values / factor, offset)
        codes, scale = quantize(groups.cleared(values), kind=kind, rounding=rounding), values.new_zeros(shape)
    return codes.unflatten(0, shape), scale.reshape(shape)
