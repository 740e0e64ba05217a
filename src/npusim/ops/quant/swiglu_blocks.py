"""The 950's SwiGLU operators whose scales cover MX blocks or whole groups of tokens."""

import torch
from torch import Tensor

from npusim.numerics.dtypes import FLOAT8_E5M2, FLOATS, HALVES
from npusim.numerics.preconditions import given, require_absent, require_choice, require_range
from npusim.numerics.quant.microscaling import MX_FORMATS, mx_quantize
from npusim.numerics.quant.number_formats import HIFLOAT8
from npusim.numerics.quant.quantiser import quantize
from npusim.ops.activations.gated import halves, npu_swiglu_backward
from npusim.ops.limits import limit, warn_unread
from npusim.ops.quant.activations import swiglu, swiglu_variant
from npusim.ops.quant.arguments import along, as_rows, times
from npusim.ops.quant.chip_formats import number_format
from npusim.ops.quant.mx import mx_quantize_both, mx_quantize_columns
from npusim.ops.quant.row_groups import ZERO_PAST_GROUPS, RowGroups
from npusim.ops.registry import operator
from npusim.target.errors import require

_MX_DTYPES = {"x": HALVES, "group_index": (torch.int64,)}
_GROUP_DTYPES = {"x": FLOATS, "weight": (torch.float32,), "group_index": (torch.int64,)}
_LEAST_MAXIMUM = 1e-8
_BACKWARD_WIDTH = limit(
    "_npu_swiglu_backward_mx_quant_with_dual_axis.width",
    "needs the last dimension of `x` to be divisible by 64, and not 0",
    "Pad the hidden size.",
    source="op-plugin:op_plugin/ops/opapi/SwigluBackwardMxQuantWithDualAxisOpApi.cpp",
    proof="""
        sample(_npu_swiglu_backward_mx_quant_with_dual_axis, x=f16(2, 5, <<32|64>>), y_grad=f16(2, 5, <<16|32>>))
    """,
)


@operator(
    """npu::npu_swiglu_mx_quant(Tensor x, *, Tensor? group_index=None, int activate_dim=-1, bool activate_left=False,
    int swiglu_mode=0, float clamp_limit=7.0, float glu_alpha=1.702, float glu_bias=1.0, int group_mode=0, int axis=-1,
    int dst_type=296, str round_mode="rint", int scale_alg=0, float max_dtype_value=0) -> (Tensor, Tensor)""",
    limits=f"{ZERO_PAST_GROUPS} `max_dtype_value` is taken only with `scale_alg=2`.",
    shapes="x[...,_,_]",
)
def npu_swiglu_mx_quant(
    x: Tensor,
    group_index: Tensor | None,
    activate_dim: int,
    activate_left: bool,
    swiglu_mode: int,
    clamp_limit: float,
    glu_alpha: float,
    glu_bias: float,
    group_mode: int,
    axis: int,
    dst_type: int,
    round_mode: str,
    scale_alg: int,
    max_dtype_value: float,
) -> tuple[Tensor, Tensor]:
    """A plain or clipped SwiGLU, as MX codes and scales along one of the last two dimensions."""
    require_choice("swiglu_mode", swiglu_mode, 0, 1)
    require_choice("group_mode", group_mode, 0, 1)
    require_choice("axis", axis, -1, -2, x.dim() - 1, x.dim() - 2)
    require_absent("unless scale_alg is 2", max_dtype_value=max_dtype_value != 0 and scale_alg != 2)
    require_range("max_dtype_value", max_dtype_value or 6, 6, 12)
    kind = number_format(dst_type, MX_FORMATS)
    values = swiglu_variant(x, activate_left, activate_dim, swiglu_mode, glu_alpha, clamp_limit, glu_bias).to(x.dtype)
    if axis % x.dim() == x.dim() - 2:
        groups = RowGroups(group_index, values.shape[-2], counts=group_mode == 0)
        return mx_quantize_columns(values, groups, kind, round_mode, scale_alg, max_dtype_value)
    rows = as_rows(values)
    values = RowGroups(group_index, rows.shape[0], counts=group_mode == 0).cleared(rows).reshape(values.shape)
    return mx_quantize(values, kind, rounding=round_mode, scale_alg=scale_alg, highest=max_dtype_value)


@operator(
    """npu::npu_swiglu_mx_quant_with_dual_axis(Tensor x, *, Tensor? group_index=None, bool activate_left=True,
    str round_mode="rint", int scale_alg=1, int dst_type=24, float dst_type_max=0)
    -> (Tensor, Tensor, Tensor, Tensor)""",
    limits=ZERO_PAST_GROUPS,
    shapes="x[...,_,_]",
)
def npu_swiglu_mx_quant_with_dual_axis(
    x: Tensor,
    group_index: Tensor | None,
    activate_left: bool,
    round_mode: str,
    scale_alg: int,
    dst_type: int,
    dst_type_max: float,
) -> tuple[Tensor, ...]:
    """SwiGLU, as MX codes and scales along each of the last two dimensions."""
    values = swiglu(x, activate_left).to(x.dtype)
    return mx_quantize_both(values, group_index, dst_type, round_mode, scale_alg, dst_type_max)


@operator(
    """npu::_npu_swiglu_backward_mx_quant_with_dual_axis(Tensor x, Tensor y_grad, *, Tensor? group_index=None,
    bool activate_left=True, str round_mode="rint", int scale_alg=1, int dst_type=24, float dst_type_max=0)
    -> (Tensor, Tensor, Tensor, Tensor)""",
    limits=ZERO_PAST_GROUPS,
    shapes="x[*B,T,W] y_grad[*B,T,W//2]",
)
def _npu_swiglu_backward_mx_quant_with_dual_axis(
    x: Tensor,
    y_grad: Tensor,
    group_index: Tensor | None,
    activate_left: bool,
    round_mode: str,
    scale_alg: int,
    dst_type: int,
    dst_type_max: float,
) -> tuple[Tensor, ...]:
    """The gradient of SwiGLU, as MX codes and scales along each of the last two dimensions."""
    _BACKWARD_WIDTH.check(x.shape[-1] % 64 == 0 and x.shape[-1] > 0, list(x.shape))

    def gate_first(tensor: Tensor) -> Tensor:
        return tensor if activate_left else torch.cat(halves(tensor)[::-1], -1)

    grad = gate_first(npu_swiglu_backward(y_grad, gate_first(x), -1))
    return mx_quantize_both(grad, group_index, dst_type, round_mode, scale_alg, dst_type_max)


def _clipped(rows: Tensor, clamp_limit: float) -> Tensor:
    gate, linear = halves(rows, -1, "x")
    if clamp_limit <= 0:
        return rows
    return torch.cat((gate.clamp(max=clamp_limit), linear.clamp(-clamp_limit, clamp_limit)), -1)


def _token_groups(group_index: Tensor | None, rows: int) -> RowGroups:
    """Here counts may sum to more than there are rows."""
    return RowGroups(None if group_index is None else group_index.cumsum(0).clamp(max=rows), rows)


@operator(
    """npu::npu_swiglu_group_quant(Tensor x, *, Tensor? weight=None, Tensor? group_index=None, Tensor? scale=None,
    int dst_type=291, int quant_mode=0, int block_size=0, bool round_scale=False, float clamp_limit=-1.0,
    float dst_type_max=15.0, bool output_origin=False) -> (Tensor, Tensor, Tensor)""",
    gradient="error",
    limits="Only the HiFloat8 modes 2 and 3, for which upstream allocates results. Their bytes carry no gradient: "
    "call `npu_swiglu_group_quant_backward`. Mode 2 reads `scale`, mode 3 `dst_type_max`, and neither `dst_type`.",
    shapes="x[...,_,_]",
)
def npu_swiglu_group_quant(
    x: Tensor,
    weight: Tensor | None,
    group_index: Tensor | None,
    scale: Tensor | None,
    quant_mode: int,
    clamp_limit: float,
    dst_type_max: float,
    output_origin: bool,
    dst_type: int = FLOAT8_E5M2,
) -> tuple[Tensor, Tensor, Tensor]:
    """A SwiGLU, weighted by token, as HiFloat8.
    Mode 2 multiplies each group of tokens by its `scale`, and mode 3 finds a scale for each.
    """
    require_choice("quant_mode", quant_mode, 2, 3)
    warn_unread("on these HiFloat8 results", dst_type=dst_type not in (FLOAT8_E5M2, HIFLOAT8.code))
    rows = as_rows(x).float()
    values = times(swiglu(_clipped(rows, clamp_limit), left=True), along("weight", weight, rows, 0))
    groups = _token_groups(group_index, rows.shape[0])
    if quant_mode == 2:
        require_absent("when quant_mode is 2", dst_type_max=dst_type_max not in (0, 15))
        factor, found = groups.table("scale", given("scale", scale, "when quant_mode is 2"), 1), rows.new_empty(0)
    else:
        warn_unread("when quant_mode is 3", scale=scale)
        require(dst_type_max > 0, f"dst_type_max must be positive, but is {dst_type_max}")
        found = groups.maxima(values.abs()).clamp(min=_LEAST_MAXIMUM) / dst_type_max
        factor = groups.table("scale", found, 1)
    codes = quantize(groups.cleared(values), factor, kind=HIFLOAT8, divide=quant_mode == 3)
    origin = values.to(x.dtype).unflatten(0, x.shape[:-1]) if output_origin else x.new_empty(0)
    return codes.unflatten(0, x.shape[:-1]), found, origin


@operator(
    """npu::npu_swiglu_group_quant_backward(Tensor grad_y, Tensor x, *, Tensor? weight=None, Tensor? y_origin=None,
    Tensor? group_index=None, float clamp_limit=0.0) -> (Tensor, Tensor)""",
    shapes="x[*B,T,W] grad_y[*B,T,W//2] y_origin[*B,T,W//2]",
    limits="`y_origin` is read only with `weight`.",
)
def npu_swiglu_group_quant_backward(
    grad_y: Tensor,
    x: Tensor,
    weight: Tensor | None,
    y_origin: Tensor | None,
    group_index: Tensor | None,
    clamp_limit: float,
) -> tuple[Tensor, Tensor]:
    """The gradients of `x` and of the tokens' weights."""
    rows, grad = as_rows(x).float(), as_rows(grad_y).float()
    groups = _token_groups(group_index, rows.shape[0])
    grad_x = npu_swiglu_backward(times(grad, along("weight", weight, rows, 0)), _clipped(rows, clamp_limit), -1)
    if clamp_limit > 0:
        gate, linear = halves(rows, -1, "x")
        grad_x = grad_x.masked_fill(torch.cat((gate, linear.abs()), -1) >= clamp_limit, 0)
    if weight is None:
        warn_unread("without weight", y_origin=y_origin)
        grad_weight = rows.new_empty(0)
    else:
        products = groups.cleared(grad * as_rows(given("y_origin", y_origin, "with weight")))
        grad_weight = products.sum(1).sum_to_size(weight.numel()).reshape(weight.shape)
    return groups.cleared(grad_x).reshape(x.shape).to(x.dtype), grad_weight
