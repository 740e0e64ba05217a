"""`npu_grouped_matmul`: one matrix product for each expert."""

import itertools
from collections.abc import Callable
from operator import itemgetter
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from npusim.device.dry_runs import is_outlining
from npusim.numerics.dtypes import FLOAT8_E8M0FNU, FLOATS
from npusim.numerics.preconditions import has_values, require_absent, require_choice, require_rank, require_values
from npusim.numerics.quant.number_formats import INT4, INT8, encode, named_type
from npusim.numerics.quant.packing import PACKED_SCALES, unpack_offset
from npusim.ops.activations.pointwise import fast_gelu
from npusim.ops.limits import warn_unread
from npusim.ops.matmul import experts
from npusim.ops.matmul import grouped_rules as rules
from npusim.ops.matmul.groups import Groups, check_group_list, consecutive, occupied, read_groups
from npusim.ops.quant.operands import Factor
from npusim.ops.quant.row_groups import ZERO_PAST_GROUPS
from npusim.ops.registry import operator
from npusim.target.chips import FROM_A2, Family
from npusim.target.errors import require

TensorList = list[Tensor] | None

_CHIPS = (Family.P310, *FROM_A2)
_ACTIVATIONS: dict[int, Callable[[Tensor], Tensor]] = {
    0: lambda x: x,
    1: F.relu,
    2: lambda x: F.gelu(x.float(), approximate="tanh"),
    3: lambda x: F.gelu(x.float()),
    4: fast_gelu,
    5: lambda x: F.silu(x.float()),
}


def require_mx_code(**codes: int | None) -> None:
    for name, code in codes.items():
        if code is not None:
            require_choice(name, named_type(code), named_type(FLOAT8_E8M0FNU))


def gather_experts(
    weight: list[Tensor],
    code: int | None,
    scale_code: int | None = None,
    scale_name: str = "scale",
    **fields: TensorList,
) -> list[Factor]:
    """One record for each tensor of `weight`, with its entry of every other list."""
    given = {name: tensors for name, tensors in fields.items() if tensors}
    for name, tensors in given.items():
        require(len(tensors) == len(weight), f"{name} must have as many tensors as weight, but has {len(tensors)}")
    for matrix in weight:
        require_rank("weight", matrix, *((2, 3) if len(weight) == 1 else (2,)))
    shared: dict[str, Any] = {"code": code, "scale_code": scale_code, "scale_name": scale_name}
    return [
        Factor("weight", matrix, **shared, **dict(zip(given, own))) for matrix, *own in zip(weight, *given.values())
    ]


def _require_mode(x: Factor, expert: Factor) -> None:
    """Scales that the operands' dtypes have no use for would be dropped in silence."""
    if x.stored.dtype in FLOATS:
        require(expert.scale is None and x.scale is None, "scale and per_token_scale need a quantised x")
        quantised, scaled = expert.kind is not None, expert.antiquant_scale is not None
        require(quantised == scaled, "with a floating x, antiquant_scale and a quantised weight go together")
    require(expert.offset is None or expert.kind is INT4, "offset must be None unless the weight is int4")
    require(expert.antiquant_offset is None or expert.antiquant_scale is not None, "antiquant_offset needs a scale")


def _split_summed_axis(
    x: Factor, weights: list[Factor], group_list: Tensor | list[int] | None, list_type: int | None, separate: bool
) -> list[Tensor]:
    """`group_type` 2, the weight's gradient: each group sums its own stretch of k."""
    require_rank("x", x.stored, 2)
    require_rank("weight", weights[0].stored, 2)
    depth = x.stored.shape[1]
    if separate:
        require_absent("when group_type is 2 and split_item is 0 or 1", per_token_scale=x.scale)
        sizes = [weight.stored.shape[0] for weight in weights]
        require(sum(sizes) <= depth and x.packing == 1, f"weight has {sum(sizes)} rows, but x has {depth} columns")
        for weight, size in zip(weights, sizes):
            experts.require_fit(weight, size)
        parts = (x.moved(itemgetter((..., part)), False) for _, part in consecutive(sizes))
        return list(map(experts.expert_product, parts, weights))
    require(len(weights) == 1, "when group_type is 2 and split_item is 2 or 3, weight must be one tensor")
    require(isinstance(group_list, Tensor) and group_list.dim(), "group_list is required when group_type is 2")
    assert isinstance(group_list, Tensor)
    count = group_list.shape[0]
    return [experts.axis_products(x, weights[0], read_groups(group_list, list_type, count, depth), count)]


def _row_groups(x: list[Tensor], count: int, group_list: Tensor | list[int] | None, list_type: int | None) -> Groups:
    if len(x) == 1 and group_list is not None:
        require_rank("x", x[0], 2)
        if isinstance(group_list, list):
            ends = f"{count} running totals that end at {x[0].shape[0]}"
            require(group_list[count - 1 :] == [x[0].shape[0]], f"group_list must hold {ends}, but is {group_list}")
        return read_groups(group_list, list_type, count, x[0].shape[0])
    require(len(x) == count, f"without a group_list to cut x, its {len(x)} tensors must match the {count} weights")
    groups = consecutive([matrix.shape[0] for matrix in x])
    if group_list is not None and (listed := read_groups(group_list, list_type, count, groups[-1][1].stop)):
        require_values(listed == groups, "group_list must agree with the first dimensions of the tensors in x")
    return groups


def _sizes_without_values(rows: int, count: int) -> list[Any]:
    if is_outlining():
        return [(rows + number) // count for number in range(count)]
    return [torch.library.get_ctx().new_dynamic_size() for _ in range(count)]


@operator(
    """npu::npu_grouped_matmul.List(Tensor[] x, Tensor[] weight, *, Tensor[]? bias=None, Tensor[]? scale=None,
    Tensor[]? offset=None, Tensor[]? antiquant_scale=None, Tensor[]? antiquant_offset=None,
    Tensor[]? per_token_scale=None, int[]? group_list=None, Tensor[]? activation_input=None,
    Tensor[]? activation_quant_scale=None, Tensor[]? activation_quant_offset=None, int? split_item=0,
    int? group_type=None, int? group_list_type=0, int? act_type=0, ScalarType? output_dtype=None) -> Tensor[]"""
)
@operator(
    """npu::npu_grouped_matmul(Tensor[] x, Tensor[] weight, *, Tensor[]? bias=None, Tensor[]? scale=None,
    Tensor[]? offset=None, Tensor[]? antiquant_scale=None, Tensor[]? antiquant_offset=None,
    Tensor[]? per_token_scale=None, Tensor? group_list=None, Tensor[]? activation_input=None,
    Tensor[]? activation_quant_scale=None, Tensor[]? activation_quant_offset=None, int? split_item=0,
    int? group_type=None, int? group_list_type=0, int? act_type=0, int[]? tuning_config=None, int? output_dtype=None,
    int? x_dtype=None, int? weight_dtype=None, int? scale_dtype=None, int? per_token_scale_dtype=None) -> Tensor[]""",
    chips=_CHIPS,
    limits=f"{ZERO_PAST_GROUPS} `tuning_config` has no effect, and may not ask for transposed int4 tiles. "
    "An int32 result is not scaled, so `scale` then warns.",
    dynamic_shape="Where `split_item` 0 or 1 cuts a single `x`, the results have the rows that `group_list` says. "
    "Without values they share the rows evenly.",
)
def npu_grouped_matmul(
    x: list[Tensor],
    weight: list[Tensor],
    bias: TensorList,
    scale: TensorList,
    offset: TensorList,
    antiquant_scale: TensorList,
    antiquant_offset: TensorList,
    per_token_scale: TensorList,
    group_list: Tensor | list[int] | None,
    split_item: int | None,
    group_type: int | None,
    group_list_type: int | None,
    act_type: int | None,
    output_dtype: torch.dtype | int | None,
    tuning_config: list[int] | None = None,
    x_dtype: int | None = None,
    weight_dtype: int | None = None,
    scale_dtype: int | None = None,
    per_token_scale_dtype: int | None = None,
) -> list[Tensor]:
    """One product, plain or quantised, for each group of rows or each stretch of the summed axis."""
    require(x and weight, "Invalid inputs: neither x nor weight could be empty.")
    require_choice("split_item", split_item, None, 0, 1, 2, 3)
    require_choice("act_type", act_type or 0, *_ACTIVATIONS)
    require_mx_code(scale_dtype=scale_dtype, per_token_scale_dtype=per_token_scale_dtype)
    separate = (split_item or 0) < 2
    if isinstance(group_list, list):  # the chip's first interface, which knows only running totals of rows
        require(not group_list_type, "group_list_type must be 0 when group_list is a list; pass a tensor instead")
        warn_unread("when group_list is a list", group_type=group_type == 2)
        group_list, group_type = group_list or None, 0
    require(group_type is not None, "Requires manual passing group_type, current is None.")
    require_choice("group_type", group_type, -1, 0, 2)
    rules.UNGROUPED.check(group_type != -1 or (separate and group_list is None), f"split_item {split_item}")
    for matrix in x:
        require_rank("x", matrix, max(matrix.dim(), 2) if separate else 2)
    antiquant = {"antiquant_scale": antiquant_scale, "antiquant_offset": antiquant_offset}
    weights = gather_experts(
        weight, weight_dtype, scale_dtype, "scale", bias=bias, scale=scale, offset=offset, **antiquant
    )
    require(not per_token_scale or len(x) == len(per_token_scale) == 1, "per_token_scale needs a single tensor in x")
    x_scale, first = per_token_scale[0] if per_token_scale else None, weights[0]
    tokens = [Factor("x", matrix, x_scale, x_dtype, per_token_scale_dtype, "per_token_scale") for matrix in x]
    if first.kind is INT4 and (tuning_config or [])[1:2] == [1]:
        raise NotImplementedError("npusim does not simulate the int4 layout that tuning_config[1] = 1 selects.")
    dtype = x[0].dtype if output_dtype is None else named_type(output_dtype)
    require_choice("output_dtype", dtype, x[0].dtype, *FLOATS, torch.int8, torch.int32)
    assert isinstance(dtype, torch.dtype)
    _require_mode(tokens[0], first)
    rules.check_matrices(x, weight)
    rules.check_dtype_mix(x[0], first, dtype)
    if dtype == torch.int32 and scale:  # the plain sums
        warn_unread("with an int32 result", scale=scale)
        for record in weights:
            record.scale = None
    if group_type == 2:
        require(len(x) == 1, f"x must be one tensor when group_type is 2, but has {len(x)}")
        unread = {"bias": bias, "offset": offset, "antiquant_scale": antiquant_scale, "act_type": act_type}
        require_absent("when group_type is 2", **{name: bool(value) for name, value in unread.items()})
        return [
            part.to(dtype) for part in _split_summed_axis(tokens[0], weights, group_list, group_list_type, separate)
        ]

    stacked = weight[0].dim() == 3
    count = weight[0].shape[0] if stacked else len(weight)
    plain = first.kind is None and tokens[0].kind is None and first.bias is None and not act_type
    if plain and stacked and not separate and len(x) == 1 and isinstance(group_list, Tensor) and has_values(x[0]):
        check_group_list(group_list, group_list_type, count)
        experts.require_token_scales(tokens[0], count)
        experts.require_fit(first, x[0].shape[1])
        return [experts.stacked_products(x[0], weight[0], group_list, group_list_type or 0, dtype)]
    groups = _row_groups(x, count, group_list, group_list_type)
    experts.require_token_scales(tokens[0], count)
    pairs = zip(itertools.cycle(tokens), weights) if len(x) == 1 else zip(tokens, itertools.cycle(weights))
    widths = [experts.require_fit(right, left.stored.shape[-1] * left.packing) for left, right in pairs]
    if not separate:
        require(all(n == widths[0] for n in widths), f"for one result each weight needs one width, but has {widths}")
        results = [x[0].new_empty(sum(matrix.shape[0] for matrix in x), widths[0], dtype=dtype)]
        results[0][groups[-1][1].stop if groups else 0 :].zero_()
    elif len(x) > 1 or group_list is None:
        results = [matrix.new_empty(*matrix.shape[:-1], width, dtype=dtype) for matrix, width in zip(x, widths)]
    else:
        require(group_list_type != 2, "group_list_type 2 needs split_item 2 or 3")
        sizes = [rows.stop - rows.start for _, rows in groups] or _sizes_without_values(x[0].shape[0], count)
        results = [x[0].new_empty(size, width, dtype=dtype) for size, width in zip(sizes, itertools.cycle(widths))]

    for number, rows in occupied(groups) if has_values(x[0]) else ():
        out = results[number] if separate else results[0][rows]
        if plain:
            part = x[number] if len(x) > 1 else x[0][rows]
            experts.rounded_product(part, weight[0][number] if stacked else weight[number], out)
            continue
        own = tokens[number] if len(x) > 1 else experts.tokens_of(tokens[0], number, rows)
        expert = experts.expert_of(weights, number)
        values = _ACTIVATIONS[act_type or 0](experts.expert_product(own, expert))
        if dtype == torch.int8 and expert.scale is not None and expert.scale.dtype in PACKED_SCALES:
            values = values + unpack_offset(expert.scale)
        out.copy_(encode(values, INT8) if dtype == torch.int8 else values)
    return results
