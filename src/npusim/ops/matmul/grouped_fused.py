"""Quantised grouped products, fused with the step before or after them."""

import torch
from torch import Tensor

from npusim.numerics.dtypes import FLOATS, HALVES, INDICES
from npusim.numerics.permutation import add_rows
from npusim.numerics.preconditions import given, require_choice, require_range, require_shape, require_within
from npusim.numerics.quant.microscaling import MX_FORMATS, mx_quantize
from npusim.numerics.quant.number_formats import BYTE_FORMATS, E2M1, named_type
from npusim.numerics.quant.packing import PACKED_SCALES
from npusim.numerics.quant.quantiser import quantize_dynamic
from npusim.numerics.shapes import require_shapes
from npusim.ops.limits import limit
from npusim.ops.matmul.experts import row_products
from npusim.ops.matmul.grouped import gather_experts, require_mx_code
from npusim.ops.matmul.grouped_rules import is_tiled
from npusim.ops.matmul.groups import occupied, read_groups
from npusim.ops.quant.activations import swiglu
from npusim.ops.quant.arguments import times
from npusim.ops.quant.chip_formats import number_format
from npusim.ops.quant.fused_matmul import quantize_tokens
from npusim.ops.quant.operands import Factor
from npusim.ops.quant.row_groups import ZERO_PAST_GROUPS
from npusim.ops.registry import operator
from npusim.target.chips import A2_A3, FROM_A2
from npusim.target.errors import require

_SWIGLU_WIDTH = limit(
    "npu_grouped_matmul_swiglu_quant_v2.width",
    "and its first version take weights of at most 10240 columns",
    "Split the weight, or call npu_grouped_matmul and npu_dequant_swiglu_quant.",
    A2_A3,
    proof="""
        width = <<10304|10240>>
        sample(npu_grouped_matmul_swiglu_quant_v2, weight=[i8(3, 16, width)], weight_scale=[f32(3, width)],
            smooth_scale=None)
    """,
)


def _require_quantised(x: Tensor, weight: Tensor) -> None:
    require(x.dtype not in FLOATS and weight.dtype not in HALVES, f"x and weight must be quantised, not {x.dtype}")


@operator(
    """npu::npu_grouped_matmul_finalize_routing(Tensor x, Tensor w, Tensor group_list, *, Tensor? scale=None,
    Tensor? bias=None, Tensor? offset=None, Tensor? pertoken_scale=None, Tensor? shared_input=None, Tensor? logit=None,
    Tensor? row_index=None, ScalarType? dtype=None, float? shared_input_weight=1.0, int? shared_input_offset=0,
    int? output_bs=0, int? group_list_type=1, int[]? tuning_config=None, int? x_dtype=None, int? w_dtype=None,
    int? scale_dtype=None, int? pertoken_scale_dtype=None) -> Tensor""",
    dtypes={"shared_input": (torch.bfloat16,), "logit": (torch.float32,), "row_index": INDICES},
    shapes="x[M,_] w[_,_,_] logit[M] row_index[M]",
    chips=FROM_A2,
    hints=("tuning_config",),
)
def npu_grouped_matmul_finalize_routing(
    x: Tensor,
    w: Tensor,
    group_list: Tensor,
    scale: Tensor | None,
    bias: Tensor | None,
    offset: Tensor | None,
    pertoken_scale: Tensor | None,
    shared_input: Tensor | None,
    logit: Tensor | None,
    row_index: Tensor | None,
    dtype: torch.dtype | None,
    shared_input_weight: float | None,
    shared_input_offset: int | None,
    output_bs: int | None,
    group_list_type: int | None,
    x_dtype: int | None,
    w_dtype: int | None,
    scale_dtype: int | None,
    pertoken_scale_dtype: int | None,
) -> Tensor:
    """Quantised grouped products, weighted by `logit`, summed by token, and added to `shared_input`."""
    require_choice("group_list_type", group_list_type, 0, 1)
    require_choice("dtype", dtype, None, torch.float32)
    require_mx_code(scale_dtype=scale_dtype, pertoken_scale_dtype=pertoken_scale_dtype)
    _require_quantised(x, w)
    require_range("output_bs", output_bs or 0, 0, 2**31 - 1)
    row_index = given("row_index", row_index, "to say which token each row belongs to")
    groups = read_groups(group_list, group_list_type, w.shape[0], x.shape[0])
    tokens = Factor("x", x, pertoken_scale, x_dtype, pertoken_scale_dtype, "pertoken_scale")
    rows = row_products(
        tokens, [Factor("w", w, scale, w_dtype, scale_dtype, "scale", bias=bias, offset=offset)], groups
    )
    if logit is not None:
        rows *= logit[:, None]
    used, count = groups[-1][1].stop if groups else 0, output_bs or x.shape[0]
    require_within("row_index", row_index[:used], 0, count)
    result = add_rows(rows[:used], row_index[:used], count)
    if shared_input is not None:
        require_shape("shared_input", shared_input, None, result.shape[1])
        start, length = shared_input_offset or 0, shared_input.shape[0]
        require_range(f"shared_input_offset, for {length} shared rows and output_bs {count},", start, 0, count - length)
        factor = 1 if shared_input_weight is None else shared_input_weight
        result[start : start + length].add_(shared_input, alpha=factor)
    return result


def _untile(weight: Tensor) -> Tensor:
    """[experts, k, n] from five dimensions: a view of a FRACTAL_NZ tensor, or tiles that the caller laid out."""
    if weight.dim() != 5:
        return weight
    experts, columns, rows, height, width = weight.shape
    ordered = weight if is_tiled(weight) else weight.permute(0, 2, 3, 1, 4)
    return ordered.reshape(experts, rows * height, columns * width)


def _swiglu(product: Tensor) -> Tensor:
    if product.shape[1] % 2 or not product.shape[1]:
        require(False, f"weight must have two halves of columns, but has {product.shape[1]}")
    _SWIGLU_WIDTH.check(product.shape[1] <= 10240, product.shape[1])
    return swiglu(product, left=True)


@operator(
    """npu::npu_grouped_matmul_swiglu_quant(Tensor x, Tensor weight, Tensor group_list, Tensor weight_scale,
    Tensor x_scale, *, Tensor? bias=None, Tensor? offset=None) -> (Tensor, Tensor, Tensor)""",
    shapes="x[_,_] weight[_,_,_]|[_,_,_,_,_]",
    limits=ZERO_PAST_GROUPS,
)
def npu_grouped_matmul_swiglu_quant(
    x: Tensor, weight: Tensor, group_list: Tensor, weight_scale: Tensor, x_scale: Tensor, bias: Tensor | None
) -> tuple[Tensor, ...]:
    """Grouped products of int8 tokens, then a SwiGLU, quantised to int8 with a scale for each token."""
    require(bias is None or weight.dtype == torch.int32, "bias must be None unless the weight is int4")
    require(group_list.numel() <= weight.shape[0], f"group_list may have at most {weight.shape[0]} entries")
    groups = read_groups(group_list, 0, None, x.shape[0])
    product = row_products(
        Factor("x", x, x_scale), [Factor("weight", _untile(weight), weight_scale, bias=bias)], groups
    )
    return *quantize_dynamic(_swiglu(product)), x_scale.new_zeros(())


@operator(
    """npu::npu_grouped_matmul_swiglu_quant_v2(Tensor x, Tensor[] weight, Tensor[] weight_scale, Tensor x_scale,
    Tensor group_list, *, Tensor? smooth_scale=None, Tensor[]? weight_assist_matrix=None, Tensor? bias=None,
    int? dequant_mode=0, int? dequant_dtype=0, int? quant_mode=0, int? quant_dtype=1, int? group_list_type=0,
    int[]? tuning_config=None, int? x_dtype=None, int? weight_dtype=None, int? weight_scale_dtype=None,
    int? x_scale_dtype=None) -> (Tensor, Tensor)""",
    shapes="x[_,_]",
    chips=FROM_A2,
    hints=("tuning_config",),
    limits=f"{ZERO_PAST_GROUPS} The shape of `weight_scale` decides between `dequant_mode` 0 and 1.",
)
def npu_grouped_matmul_swiglu_quant_v2(
    x: Tensor,
    weight: list[Tensor],
    weight_scale: list[Tensor],
    x_scale: Tensor,
    group_list: Tensor,
    smooth_scale: Tensor | None,
    weight_assist_matrix: list[Tensor] | None,
    dequant_mode: int | None,
    dequant_dtype: int | None,
    quant_mode: int | None,
    quant_dtype: int | None,
    group_list_type: int | None,
    x_dtype: int | None,
    weight_dtype: int | None,
    weight_scale_dtype: int | None,
    x_scale_dtype: int | None,
) -> tuple[Tensor, Tensor]:
    """Quantised grouped products, then a SwiGLU, quantised with a scale for each token or MX block."""
    require(weight and weight_scale, "neither weight nor weight_scale may be empty")
    _require_quantised(x, weight[0])
    require_mx_code(weight_scale_dtype=weight_scale_dtype, x_scale_dtype=x_scale_dtype)
    require_choice("group_list_type", group_list_type or 0, 0, 1)
    fields = {"scale": weight_scale, "bias": weight_assist_matrix}
    weights = gather_experts(list(map(_untile, weight)), weight_dtype, weight_scale_dtype, "weight_scale", **fields)
    microscaled = weights[0].is_mx
    require_choice("dequant_mode", dequant_mode or 0, *((2,) if microscaled else (0, 1)))
    require_choice("quant_mode", quant_mode or 0, 2 if microscaled else 0)
    between = named_type(dequant_dtype) if dequant_dtype not in (None, 0, 1) else torch.float32
    require_choice("dequant_dtype", between, *FLOATS)
    assert isinstance(between, torch.dtype)

    count = weight[0].shape[0] if weights[0].stored.dim() == 3 else len(weight)
    groups = read_groups(group_list, group_list_type, count, x.shape[0])
    tokens = Factor("x", x, x_scale, x_dtype, x_scale_dtype)
    values = _swiglu(row_products(tokens, weights, groups, bias="weight_assist_matrix").to(between))
    if smooth_scale is not None:
        require_shapes("smooth_scale[e]|[e,n]", smooth_scale=smooth_scale, e=count, n=values.shape[1])
        for number, rows in occupied(groups):
            values[rows] *= smooth_scale[number]
    if not microscaled:
        return quantize_dynamic(values, number_format(quant_dtype or None, BYTE_FORMATS, "quant_dtype"))
    target = number_format(quant_dtype, MX_FORMATS, "quant_dtype")
    codes, scales = mx_quantize(values, target)
    return codes.view(torch.float4_e2m1fn_x2) if target is E2M1 else codes, scales.view(torch.float8_e8m0fnu)


@operator(
    """npu::npu_quant_grouped_matmul_dequant(Tensor x, Tensor quantized_weight, Tensor weight_scale, Tensor group_list,
    *, Tensor? bias=None, Tensor? x_scale=None, Tensor? x_offset=None, Tensor? smooth_scale=None,
    str? quant_mode='pertoken') -> Tensor""",
    shapes="x[_,K+] smooth_scale[K]",
    limits=ZERO_PAST_GROUPS,
)
def npu_quant_grouped_matmul_dequant(
    x: Tensor,
    quantized_weight: Tensor,
    weight_scale: Tensor,
    group_list: Tensor,
    x_scale: Tensor | None,
    smooth_scale: Tensor | None,
    quant_mode: str | None,
) -> Tensor:
    """Quantise `x`, and multiply each group of rows by its `[n, k]` int8 weight."""
    weight = _untile(quantized_weight)
    require_shape("quantized_weight", weight, None, None, x.shape[1])
    require_shape("weight_scale", weight_scale, *weight.shape[:2])
    folded = weight_scale.dtype in PACKED_SCALES  # such a scale already includes that of x
    require(not folded or quant_mode == "pertensor", "an int64 weight_scale needs quant_mode 'pertensor'")
    codes, x_scale = quantize_tokens(times(x.float(), smooth_scale), x_scale, quant_mode)
    groups = read_groups(group_list, 0, weight.shape[0], x.shape[0])
    experts = Factor("quantized_weight", weight.mT, weight_scale, scale_name="weight_scale")
    return row_products(Factor("x", codes, None if folded else x_scale), [experts], groups).to(x.dtype)
