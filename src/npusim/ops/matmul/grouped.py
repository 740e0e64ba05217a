"""`npu_grouped_matmul`: one matrix product for each expert."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from npusim.numerics.dtypes import FLOAT8_E8M0FNU, FLOATS
from npusim.numerics.preconditions import has_values, require_choice, require_rank
from npusim.numerics.quant.number_formats import INT4, named_type
from npusim.ops.activations.pointwise import fast_gelu
from npusim.ops.matmul import grouped_rules as rules
from npusim.ops.matmul.experts import (
    Expert,
    grouped_columns,
    rounded_product,
    splits_bytes,
    stored_format,
    token_scales,
    unpack,
    weight_format,
)
from npusim.ops.matmul.groups import Groups, consecutive, occupied, read_groups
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


def gather_experts(weight: list[Tensor], code: int | None, **parameters: TensorList) -> list[Expert]:
    """One record for each tensor of `weight`, with its entry of every other list."""
    given = {name: tensors for name, tensors in parameters.items() if tensors}
    for name, tensors in given.items():
        require(len(tensors) == len(weight), f"{name} must have as many tensors as weight, but has {len(tensors)}")
    for matrix in weight:
        require_rank("weight", matrix, *((2, 3) if len(weight) == 1 else (2,)))
    kind = weight_format(weight[0], code, "antiquant_scale" in given)
    return [
        Expert(matrix, kind, **{name: tensors[number] for name, tensors in given.items()})
        for number, matrix in enumerate(weight)
    ]


def _require_mode(x: Tensor, expert: Expert, x_scale: Tensor | None) -> None:
    """Scales that the operands' dtypes have no use for would be dropped in silence."""
    if x.dtype in FLOATS:
        require(
            expert.scale is None and x_scale is None, f"scale and per_token_scale need a quantised x, not {x.dtype}"
        )
        quantised, scaled = expert.kind is not None, expert.antiquant_scale is not None
        require(quantised == scaled, "with a floating x, antiquant_scale and a quantised weight go together")
    require(expert.offset is None or expert.kind is INT4, "offset must be None unless the weight is int4")
    require(expert.antiquant_offset is None or expert.antiquant_scale is not None, "antiquant_offset needs a scale")


def _split_summed_axis(
    x: Tensor,
    x_scale: Tensor | None,
    experts: list[Expert],
    group_list: Tensor | list[int] | None,
    list_type: int | None,
    separate: bool,
    dtype: torch.dtype,
) -> list[Tensor]:
    """`group_type` 2, the weight's gradient: each group sums its own stretch of k."""
    require_rank("x", x, 2)
    require_rank("weight", experts[0].weight, 2)
    require(experts[0].bias is None, "bias must be None when group_type is 2")
    if separate:
        sizes = [expert.weight.shape[0] for expert in experts]
        require(sum(sizes) <= x.shape[1], f"the weights have {sum(sizes)} rows in all, but x has {x.shape[1]} columns")
        return [experts[number].multiply(x[:, part]).to(dtype) for number, part in consecutive(sizes)]
    require(len(experts) == 1, "when group_type is 2 and split_item is 2 or 3, weight must be one tensor")
    require(isinstance(group_list, Tensor), "group_list is required when group_type is 2")
    assert isinstance(group_list, Tensor)
    count = group_list.shape[0]
    groups = read_groups(group_list, list_type, count, x.shape[1])
    return [grouped_columns(x, x_scale, experts[0], groups, count).to(dtype)]


def _row_groups(x: list[Tensor], count: int, group_list: Tensor | list[int] | None, list_type: int | None) -> Groups:
    if len(x) == 1 and group_list is not None:
        require_rank("x", x[0], 2)
        if isinstance(group_list, list):
            ends = f"{count} running totals that end at {x[0].shape[0]}"
            require(group_list[count - 1 :] == [x[0].shape[0]], f"group_list must hold {ends}, but is {group_list}")
        return read_groups(group_list, list_type, count, x[0].shape[0])
    require(len(x) == count, f"without a group_list to cut x, its {len(x)} tensors must match the {count} weights")
    groups = consecutive([matrix.shape[0] for matrix in x])
    if group_list is not None and has_values(x[0]):
        listed = read_groups(group_list, list_type, count, groups[-1][1].stop)
        require(listed == groups, "group_list must agree with the first dimensions of the tensors in x")
    return groups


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
    source="hicann/ops-transformer:gmm/grouped_matmul/docs/aclnnGroupedMatmulV5.md",
    limits=f"{ZERO_PAST_GROUPS} `tuning_config` has no effect, and may not ask for transposed int4 tiles. "
    "An int32 result is not scaled.",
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
        group_list, group_type = group_list or None, 0
    require(group_type is not None, "Requires manual passing group_type, current is None.")
    require_choice("group_type", group_type, -1, 0, 2)
    rules.UNGROUPED.check(group_type != -1 or (separate and group_list is None), f"split_item {split_item}")
    for matrix in x:
        require_rank("x", matrix, *(range(2, 7) if separate else (2,)))
    records = gather_experts(
        weight,
        weight_dtype,
        bias=bias,
        scale=scale,
        offset=offset,
        antiquant_scale=antiquant_scale,
        antiquant_offset=antiquant_offset,
    )
    first, kind = records[0], stored_format(x[0], x_dtype)
    if first.kind is INT4 and (tuning_config or [])[1:2] == [1]:
        raise NotImplementedError("npusim does not simulate the int4 layout that tuning_config[1] = 1 selects.")
    dtype = x[0].dtype if output_dtype is None else named_type(output_dtype)
    require(isinstance(dtype, torch.dtype), f"output_dtype must be a torch dtype, but is {dtype}")
    assert isinstance(dtype, torch.dtype)
    require(not per_token_scale or len(x) == len(per_token_scale) == 1, "per_token_scale needs a single tensor in x")
    x_scale = per_token_scale[0] if per_token_scale else None
    _require_mode(x[0], first, x_scale)
    rules.check_layout(x, weight, group_type)
    rules.check_dtypes(x[0], first, dtype, act_type or 0)
    if dtype == torch.int32:  # the plain sums: the chip does not read a scale
        for record in records:
            record.scale = None
    tokens = [unpack(matrix, kind) for matrix in x]
    if group_type == 2:
        require(len(x) == 1, f"x must be one tensor when group_type is 2, but has {len(x)}")
        return _split_summed_axis(tokens[0], x_scale, records, group_list, group_list_type, separate, dtype)

    stacked = weight[0].dim() == 3
    count = weight[0].shape[0] if stacked else len(weight)
    groups = _row_groups(x, count, group_list, group_list_type)

    def width(number: int) -> int:
        return records[0 if stacked else number].width(tokens[number if len(x) > 1 else 0].shape[-1])

    if not separate:
        widths = [width(number) for number in range(max(len(x), len(weight)))]
        require(all(n == widths[0] for n in widths), f"for one result all weights need one width, but have {widths}")
        results = [x[0].new_empty(sum(matrix.shape[0] for matrix in x), widths[0], dtype=dtype)]
        results[0][groups[-1][1].stop if groups else 0 :].zero_()
    elif len(x) > 1 or group_list is None:
        results = [matrix.new_empty(*matrix.shape[:-1], width(number), dtype=dtype) for number, matrix in enumerate(x)]
    else:
        require(group_list_type != 2, "group_list_type 2 needs split_item 2 or 3")
        sizes = [rows.stop - rows.start for _, rows in groups]
        sizes = sizes or [torch.library.get_ctx().new_dynamic_size() for _ in range(count)]
        results = [x[0].new_empty(size, width(number), dtype=dtype) for number, size in enumerate(sizes)]

    plain = first.kind is None and kind is None and first.bias is None and not act_type
    for number, rows in occupied(groups) if has_values(x[0]) else ():
        part = tokens[number] if len(x) > 1 else tokens[0][rows]
        out = results[number] if separate else results[0][rows]
        if plain:
            rounded_product(part, weight[0][number] if stacked else weight[number], out)
        else:
            expert = first[number] if stacked else records[number]
            product = expert.multiply(part, token_scales(x_scale, number, rows, len(x[0])), splits_bytes(x[0], expert))
            out.copy_(expert.round(_ACTIVATIONS[act_type or 0](product), dtype))
    return results
