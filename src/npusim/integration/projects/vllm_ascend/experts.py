"""Mixtures of experts: the gates, and the quantised SwiGLU between an expert's two products."""

import math
from typing import Any

import torch
from torch import Tensor

from npusim.integration.adapters import adapter
from npusim.integration.projects.vllm_ascend.variants import as_torch_npu
from npusim.numerics.preconditions import given, require_absent, require_choice, require_range
from npusim.numerics.quant.products import dequantize
from npusim.numerics.quant.quantiser import quantize_dynamic
from npusim.ops.activations.gated import clipped_swiglu, halves
from npusim.ops.bodies import naming
from npusim.ops.matmul.experts import row_products
from npusim.ops.matmul.grouped import gather_experts
from npusim.ops.matmul.groups import read_groups
from npusim.ops.quant.arguments import along, as_rows, times
from npusim.ops.quant.operands import Factor
from npusim.ops.quant.row_groups import RowGroups
from npusim.ops.registry import Tensors
from npusim.rules.rule import muted
from npusim.target.errors import require

_GATE = ("x", "k", "k_group", "group_count", "group_select_mode", "renorm", "norm_type", "out_flag")
_GATE_SCALING = ("routed_scaling_factor", "eps")


def moe_gating_top_k(bias_opt: Tensor | None = None, **arguments: Any) -> Tensors:
    """Each token's best experts within its best groups, their weights, and with `out_flag` every score."""
    return as_torch_npu("npu_moe_gating_top_k", bias=bias_opt, **arguments)


def moe_gating_top_k_hash(**arguments: Any) -> Tensors:
    """`moe_gating_top_k`, or the experts that `tid2eid` lists for each token."""
    return as_torch_npu("npu_moe_gating_top_k", **arguments)


adapter(
    """_C_ascend::moe_gating_top_k(Tensor x, int k, int k_group, int group_count, int group_select_mode, int renorm,
    int norm_type, bool out_flag, float routed_scaling_factor, float eps, Tensor? bias_opt=None)
    -> (Tensor y, Tensor expert_idx, Tensor out)"""
)(naming((*_GATE, *_GATE_SCALING, "bias_opt"), moe_gating_top_k))
adapter(
    """_C_ascend::moe_gating_top_k_hash(Tensor x, int k, Tensor? bias=None, Tensor? input_ids=None,
    Tensor? tid2eid=None, int k_group=1, int group_count=1, float routed_scaling_factor=1.0, float eps=1e-20,
    int group_select_mode=0, int renorm=0, int norm_type=0, bool out_flag=False)
    -> (Tensor y, Tensor expert_idx, Tensor out)"""
)(naming((*_GATE, *_GATE_SCALING, "bias", "input_ids", "tid2eid"), moe_gating_top_k_hash))


def _swiglu(x: Tensor, limit: float, *, left: bool = True, alpha: float = 1, bias: float = 0) -> Tensor:
    """A limit of 0 means none."""
    require_range("the limit of the SwiGLU", limit, 0)
    gate, linear = halves(x.float(), -1, "x")[:: 1 if left else -1]
    return clipped_swiglu(gate, linear, alpha, limit or math.inf, bias)


@adapter(
    """_C_ascend::grouped_matmul_swiglu_quant_v2(Tensor x, Tensor[] weight, Tensor[] weight_scale, Tensor x_scale,
    Tensor group_list, Tensor? smooth_scale=None, Tensor[]? weight_assist_matrix=None, Tensor? bias=None,
    int? dequant_mode=0, int? dequant_dtype=0, int? quant_mode=0, int? quant_dtype=0, bool transpose_weight=False,
    int group_list_type=0, int[2] tuning_config=[], float swiglu_limit=0.0) -> (Tensor output, Tensor output_scale)""",
    shapes="x[_,_]",
    hints=("tuning_config",),
)
def grouped_matmul_swiglu_quant_v2(
    x: Tensor,
    weight: list[Tensor],
    weight_scale: list[Tensor],
    x_scale: Tensor,
    group_list: Tensor,
    weight_assist_matrix: list[Tensor] | None,
    group_list_type: int,
    swiglu_limit: float,
) -> Tensors:
    """Grouped products of int8 tokens, then a SwiGLU, quantised to int8 with a scale for each token."""
    require(weight and weight_scale, "neither weight nor weight_scale may be empty")
    require_choice("the dtype of x", x.dtype, torch.int8)
    require_choice("group_list_type", group_list_type, 0, 1)
    with muted():
        experts = gather_experts(weight, None, None, "weight_scale", scale=weight_scale, bias=weight_assist_matrix)
        count = weight[0].shape[0] if weight[0].dim() == 3 else len(weight)
        groups = read_groups(group_list, group_list_type, count, x.shape[0])
        return quantize_dynamic(_swiglu(row_products(Factor("x", x, x_scale), experts, groups), swiglu_limit))


_GROUPED = """Tensor x_scale, Tensor group_list, *, Tensor? bias=None, Tensor? offset=None, float swiglu_limit=0.0)
    -> (Tensor output, Tensor output_scale, Tensor output_offset)"""


@adapter(f"_C_ascend::grouped_matmul_swiglu_quant(Tensor x, Tensor weight, Tensor weight_scale, {_GROUPED}")
@adapter(f"_C_ascend::grouped_matmul_swiglu_quant_weight_nz(Tensor x, Tensor weight, Tensor weight_scale, {_GROUPED}")
@adapter(
    f"""_C_ascend::grouped_matmul_swiglu_quant_weight_nz_tensor_list(Tensor x, Tensor[] weight, Tensor[] weight_scale,
    {_GROUPED}"""
)
def grouped_matmul_swiglu_quant(
    x: Tensor,
    weight: Any,
    weight_scale: Any,
    x_scale: Tensor,
    group_list: Tensor,
    bias: Tensor | None,
    swiglu_limit: float,
) -> Tensors:
    """`grouped_matmul_swiglu_quant_v2` for a list of the groups' ends, with offsets of zero."""
    weight, weight_scale = ([each] if isinstance(each, Tensor) else each for each in (weight, weight_scale))
    biases = None if bias is None else list(bias) if len(weight) > 1 else [bias]
    codes, scale = grouped_matmul_swiglu_quant_v2(x, weight, weight_scale, x_scale, group_list, biases, 0, swiglu_limit)
    return codes, scale, torch.zeros_like(scale)


@adapter(
    """_C_ascend::npu_dequant_swiglu_quant(Tensor x, *, Tensor? weight_scale=None, Tensor? activation_scale=None,
    Tensor? bias=None, Tensor? quant_scale=None, Tensor? quant_offset=None, Tensor? group_index=None,
    bool activate_left=True, int quant_mode=0, int swiglu_mode=0, float clamp_limit=0.0, float glu_alpha=1.0,
    float glu_bias=0.0) -> (Tensor y, Tensor scale)""",
    shapes="x[...,_,_+]",
)
def npu_dequant_swiglu_quant(
    x: Tensor,
    weight_scale: Tensor | None,
    activation_scale: Tensor | None,
    bias: Tensor | None,
    quant_scale: Tensor | None,
    group_index: Tensor | None,
    activate_left: bool,
    quant_mode: int,
    swiglu_mode: int,
    clamp_limit: float,
    glu_alpha: float,
    glu_bias: float,
) -> Tensors:
    """Dequantise, apply a SwiGLU, and quantise by token. Unlike CANN's, its `swiglu_mode` 1 gates by one half."""
    if quant_mode != 1:
        raise NotImplementedError("npusim simulates only quant_mode=1 of _C_ascend::npu_dequant_swiglu_quant.")
    require_choice("swiglu_mode", swiglu_mode, 0, 1)
    if swiglu_mode == 0:
        require_absent(
            "in swiglu_mode 0", clamp_limit=clamp_limit != 0, glu_alpha=glu_alpha != 1, glu_bias=glu_bias != 0
        )
    rows = as_rows(x)
    groups, width = RowGroups(group_index, rows.shape[0], counts=True), rows.shape[1]
    if x.dtype == torch.int32:
        by_column = groups.table("weight_scale", given("weight_scale", weight_scale, "when x is int32"), width)
        by_row = along("activation_scale", activation_scale, rows, 0)
        rows = dequantize(rows, by_column, by_row, groups.table("bias", bias, width))
    else:
        require_absent("unless x is int32", weight_scale=weight_scale, activation_scale=activation_scale, bias=bias)
    values = _swiglu(rows, clamp_limit, left=activate_left, alpha=glu_alpha, bias=glu_bias)
    codes, scale = quantize_dynamic(groups.cleared(times(values, groups.table("quant_scale", quant_scale, width // 2))))
    return codes.unflatten(0, x.shape[:-1]), scale.reshape(x.shape[:-1])
