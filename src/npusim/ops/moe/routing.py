"""Routing for inference: sorting tokens by expert before the experts run, and merging their results after."""

from typing import NamedTuple

import torch
from torch import Tensor

from npusim.numerics import dtypes
from npusim.numerics.dtypes import FLOATS, INDICES
from npusim.numerics.permutation import (
    are_within,
    combine,
    count_choices,
    invert,
    require_slots,
    sort_by_expert,
    take_rows,
)
from npusim.numerics.preconditions import (
    given,
    has_values,
    require_choice,
    require_range,
    require_rank,
    require_shape,
    require_values,
    require_within,
)
from npusim.ops.limits import check_same_dtype, limit, page, same_dtype, warn_unread
from npusim.ops.moe.quant_modes import DYNAMIC, DYNAMIC_INT4, QUANT_MODES, STATIC, UNQUANTISED, quantize_rows
from npusim.ops.quant.chip_formats import find_format
from npusim.ops.registry import Tensors, operator
from npusim.rules.rule import Rule
from npusim.target import machine
from npusim.target.chips import Family
from npusim.target.errors import require

_INT32 = (torch.int32,)
_UNWRITTEN = "What the chip leaves unwritten (unused rows, and outputs that were not asked for) is zero."
_EXPERT_COUNT = limit(
    "npu_moe_init_routing_v2.expert_num",
    "takes at most 10240 experts, or 5120 when `expert_tokens_num_type` is 2",
    "Route to fewer experts.",
    proof="sample(npu_moe_init_routing_v2, expert_num=<<5121|5120>>)",
)
_PLAIN_ONLY = limit(
    "npu_moe_init_routing_v2.plain",
    "neither quantises nor pads on the 310P",
    "Pass quant_mode=-1 and drop_pad_mode=0.",
    (Family.P310,),
    proof="sample(npu_moe_init_routing_v2[1], scale=None, quant_mode=<<1|-1>>)",
)
_SORTED_EXPERT_COUNT = limit(
    "npu_moe_compute_expert_tokens.num_expert",
    "takes from 1 to 2048 experts",
    "Use torch.bincount and cumsum.",
    proof="sample(npu_moe_compute_expert_tokens, num_expert=<<2049|2048>>)",
)
_PADDING = limit(
    "npu_moe_init_routing_v2.padding",
    "pads only when every expert is active, and to an `expert_capacity` of at most the number of tokens",
    "Pass drop_pad_mode=0.",
    proof="sample(npu_moe_init_routing_v2[2], expert_capacity=<<5|4>>)",
)
_NO_SUCH_EXPERT = Rule(
    "moe.expert_range",
    "MoE routing and counting take experts from 0 to their number, which marks a finished token, or -1",
    "The chip does not check this. Here such a choice goes to no expert.",
    page("npu_moe_init_routing_v2"),
    severity="warning",
    reads_values=True,
    proof="torch_npu.npu_moe_compute_expert_tokens(i32([0, 1, <<9|3>>]), 4)",
)
_FINALIZE_DTYPES = same_dtype("npu_moe_finalize_routing", "expanded_permuted_rows", "skip1", "skip2", "bias")
_UNCOUNTED = Rule(
    "npu_moe_re_routing.total",
    "`npu_moe_re_routing` needs counts that add up to the number of tokens",
    "The chip does not check this, and reads or leaves whatever is in memory.",
    page("npu_moe_re_routing"),
    severity="warning",
    reads_values=True,
    proof="sample(npu_moe_re_routing, expert_token_num_per_rank=i32([[1, 2], [2, <<0|1>>]]))",
)


class Routes(NamedTuple):
    tokens: Tensor  # the token in each row, or -1
    experts: Tensor  # each row's expert, counted from the first active one, or -1
    order: Tensor
    slots: Tensor
    counts: Tensor


def _check_experts(name: str, experts: Tensor, count: int) -> None:
    if has_values(experts) and (strays := experts[(experts < -1) | (experts.long() > count)]).numel():
        _NO_SUCH_EXPERT.broken(f"{name} holds {int(strays[0])}, but there are {count} experts")


def _route(expert_idx: Tensor, expert_num: int, active: range, row_limit: int, capacity: int | None) -> Routes:
    """Sort the choices of the active experts: all into consecutive rows, or up to `capacity` for each expert."""
    chosen, tokens, k = expert_idx.flatten().long() - active.start, expert_idx.shape[0], max(expert_idx.shape[1], 1)
    kept, counts = slice(row_limit if row_limit > 0 else None), count_choices(chosen, min(len(active), expert_num))
    if capacity is None and are_within(chosen, len(active)):  # nothing is dropped or padded
        order, slots = sort_by_expert(chosen)
        return Routes(order[kept] // k, chosen.index_select(0, order[kept]), order.int(), slots, counts)
    _check_experts("expert_idx", expert_idx, expert_num)
    order, slots = sort_by_expert(chosen.masked_fill(chosen < 0, torch.iinfo(torch.int64).max))
    idle = (chosen < 0) | (chosen >= len(active))
    if capacity is None:
        choices = order.masked_fill(idle[order], -1)[kept]
    else:
        require_range("expert_capacity", capacity, 1)
        _PADDING.require(capacity <= tokens, f"expert_capacity must be from 1 to {tokens}, but is {capacity}")
        _PADDING.require(len(active) == expert_num, f"active_expert_range must hold every expert, but is {active}")
        starts, seats = counts.cumsum(0) - counts, torch.arange(capacity, device=chosen.device)
        seated = take_rows(order + 1, (starts[:, None] + seats).flatten()) - 1
        choices = seated.masked_fill((seats >= counts[:, None]).flatten(), -1)
        seat = slots - take_rows(starts, chosen)
        slots, idle = (chosen * capacity + seat).int(), idle | (seat >= capacity)
    experts = take_rows(chosen + 1, choices) - 1
    return Routes(choices // k, experts, order.int(), slots.masked_fill(idle, -1), counts)


def _expert_and_count(counts: Tensor, first: int, length: int) -> Tensor:
    """[length, 2]: the experts that have tokens, with how many, and then zeros."""
    places = (counts == 0).to(torch.int8).argsort(stable=True)
    pairs = torch.stack((places + first, counts[places]), 1) * (counts[places, None] > 0)
    return take_rows(pairs, torch.arange(length, device=counts.device))


@operator(
    """npu::npu_moe_init_routing_v2(Tensor x, Tensor expert_idx, *, Tensor? scale=None, Tensor? offset=None,
    int active_num=-1, int expert_capacity=-1, int expert_num=-1, int drop_pad_mode=0, int expert_tokens_num_type=0,
    bool expert_tokens_num_flag=False, int quant_mode=-1, int[2] active_expert_range=[], int row_idx_type=0,
    int? x_dtype=None) -> (Tensor, Tensor, Tensor, Tensor)""",
    shapes="x[T,_] expert_idx[T,_]",
    dtypes={"expert_idx": _INT32, "offset": (torch.float32,)},
    limits=f"{_UNWRITTEN} An argument that the modes have no use for is ignored, as on the chip, with a warning.",
)
def npu_moe_init_routing_v2(
    x: Tensor,
    expert_idx: Tensor,
    scale: Tensor | None,
    offset: Tensor | None,
    active_num: int,
    expert_capacity: int,
    expert_num: int,
    drop_pad_mode: int,
    expert_tokens_num_type: int,
    expert_tokens_num_flag: bool,
    quant_mode: int,
    active_expert_range: list[int],
    row_idx_type: int,
    x_dtype: int | None,
) -> Tensors:
    """The tokens' copies sorted by expert and quantised if asked, their index, the counts and the scales."""
    require_choice("drop_pad_mode", drop_pad_mode, 0, 1)
    require_choice("expert_tokens_num_type", expert_tokens_num_type, 0, 1, 2)
    require_choice("row_idx_type", row_idx_type, *((0,) if drop_pad_mode else (0, 1)))
    require_choice("quant_mode", quant_mode, *((UNQUANTISED, STATIC, DYNAMIC) if drop_pad_mode else QUANT_MODES))
    require(x_dtype != dtypes.INT4 or quant_mode == DYNAMIC_INT4, "INT4 dynamic quantization uses quant_mode=13.")
    require_range("active_num", active_num, -1)
    bounds = list(active_expert_range) or [0, expert_num]
    require(
        len(bounds) == 2 and 0 <= bounds[0] < bounds[1] <= expert_num,
        f"active_expert_range must be [start, end] with 0 <= start < end <= expert_num, "
        f"but is {bounds} and expert_num is {expert_num}",
    )
    _EXPERT_COUNT.check(expert_num <= (5120 if expert_tokens_num_type == 2 else 10240), expert_num)
    _PLAIN_ONLY.check(quant_mode == UNQUANTISED and not drop_pad_mode, f"{quant_mode} and {drop_pad_mode}")
    find_format(x.dtype if x_dtype is None else x_dtype)
    unread = {"active_num": active_num > 0} if drop_pad_mode else {"expert_capacity": expert_capacity > 0}
    warn_unread(f"with drop_pad_mode={drop_pad_mode}", **unread)
    warn_unread("with quant_mode=-1", offset=offset if quant_mode == UNQUANTISED else None)

    active = range(*bounds)
    routes = _route(expert_idx, expert_num, active, active_num, expert_capacity if drop_pad_mode else None)
    rows = take_rows(x, routes.tokens)
    if quant_mode != UNQUANTISED:
        rows, scales = quantize_rows(rows, routes.experts, len(active), quant_mode, scale, offset)
    elif scale is None:
        scales = x.new_zeros(rows.shape[0], dtype=torch.float32)
    else:
        microscaled = scale.dtype.itemsize == 1
        require_shape("scale", scale, x.shape[0], *((None, 2) if microscaled else ()))
        scales = take_rows(scale.view(torch.uint8) if microscaled else scale.float(), routes.tokens)
    if machine.chip().family is Family.P310:  # an older kernel: running totals in int32, and no scales
        return rows, routes.slots, routes.counts.cumsum(0).int(), expert_idx.new_zeros(expert_num)

    counts = routes.counts if expert_tokens_num_flag else torch.zeros_like(routes.counts)
    if expert_tokens_num_type == 2:
        counts = _expert_and_count(counts, active.start, expert_num)
    elif expert_tokens_num_type == 0 and not drop_pad_mode:
        counts = counts.cumsum(0)
    rows = rows.unflatten(0, (len(active), expert_capacity)) if drop_pad_mode else rows
    return rows, routes.order if row_idx_type else routes.slots, counts, scales


@operator(
    """npu::npu_moe_init_routing_quant(Tensor x, Tensor expert_idx, *, Tensor? scale=None, Tensor? offset=None,
    int active_num=1024, int expert_capacity=0, int expert_num=256, int drop_pad_mode=0, int expert_tokens_num_mode=0,
    bool expert_tokens_before_capacity_flag=False, int quant_mode=1) -> (Tensor, Tensor, Tensor, Tensor, Tensor)""",
    shapes="x[T,_] expert_idx[T,_]",
    limits="An argument that the modes have no use for is ignored, as on the chip, with a warning.",
)
def npu_moe_init_routing_quant(
    x: Tensor,
    expert_idx: Tensor,
    scale: Tensor | None,
    offset: Tensor | None,
    active_num: int,
    expert_capacity: int,
    expert_num: int,
    drop_pad_mode: int,
    expert_tokens_num_mode: int,
    expert_tokens_before_capacity_flag: bool,
    quant_mode: int,
) -> tuple[Tensor | None, ...]:
    """The tokens' copies sorted by expert as int8, each choice's row, the experts' counts and the scales."""
    require_choice("drop_pad_mode", drop_pad_mode, 0, 1)
    require_choice("quant_mode", quant_mode, STATIC, DYNAMIC)
    require_choice("expert_tokens_num_mode", expert_tokens_num_mode, 0, 1, 2)
    require_range("expert_num", expert_num, drop_pad_mode)
    if drop_pad_mode:
        warn_unread("with drop_pad_mode=1", active_num=active_num not in (-1, 0, 1024))
    else:
        warn_unread("with drop_pad_mode=0", expert_capacity=expert_capacity > 0)
    # Unless something counts or pads by expert, the chip does not look at expert_num.
    active = range(expert_num if drop_pad_mode or expert_tokens_num_mode else 1 << 31)
    routes = _route(expert_idx, expert_num, active, active_num, expert_capacity if drop_pad_mode else None)
    rows, scales = quantize_rows(take_rows(x, routes.tokens), routes.experts, expert_num, quant_mode, scale, offset)
    counts = routes.counts.cumsum(0) if expert_tokens_num_mode == 1 else routes.counts
    return (
        rows.unflatten(0, (expert_num, expert_capacity)) if drop_pad_mode else rows,
        routes.slots,
        counts.int() if expert_tokens_num_mode and not drop_pad_mode else None,
        routes.counts.int() if expert_tokens_before_capacity_flag and drop_pad_mode else None,
        scales if quant_mode == DYNAMIC else None,
    )


@operator(
    """npu::npu_moe_init_routing(Tensor x, Tensor row_idx, Tensor expert_idx, int active_num)
    -> (Tensor, Tensor, Tensor)""",
    shapes="x[T,_] expert_idx[T,K] row_idx[T,K]",
    dtypes={"x": FLOATS, "row_idx": _INT32, "expert_idx": _INT32},
)
def npu_moe_init_routing(x: Tensor, row_idx: Tensor, expert_idx: Tensor, active_num: int) -> Tensors:
    """The tokens' copies sorted by expert, each choice's row, and each row's expert.
    `row_idx` numbers the choices: choice j of token i is usually `j * tokens + i`.
    """
    require(active_num >= 0, f"The active_num must be a non-negative number, but is {active_num}")
    require_within("row_idx", row_idx, 0, row_idx.numel())
    experts, order = expert_idx.flatten().sort(stable=True)
    numbers = row_idx.flatten()[order].long()
    kept = numbers[: active_num * expert_idx.shape[1]]
    return x.index_select(0, kept % max(x.shape[0], 1)), invert(numbers), experts


@operator(
    "npu::npu_moe_compute_expert_tokens(Tensor sorted_expert_for_source_row, int num_expert) -> Tensor",
    shapes="sorted_expert_for_source_row[_]",
    dtypes={"sorted_expert_for_source_row": _INT32},
)
def npu_moe_compute_expert_tokens(sorted_expert_for_source_row: Tensor, num_expert: int) -> Tensor:
    """Where each expert's rows end in a sorted list of experts."""
    experts = sorted_expert_for_source_row
    _SORTED_EXPERT_COUNT.check(0 < num_expert <= 2048, num_expert)
    require_range("num_expert", num_expert, 0)
    _check_experts("sorted_expert_for_source_row", experts, num_expert)
    require_values(not has_values(experts) or (experts.diff() >= 0).all(), "sorted_expert_for_source_row is not sorted")
    numbers = torch.arange(num_expert, dtype=experts.dtype, device=experts.device)
    return torch.searchsorted(experts.contiguous(), numbers, right=True).to(experts.dtype)


@operator(
    """npu::npu_moe_finalize_routing(Tensor expanded_permuted_rows, Tensor? skip1, Tensor? skip2, Tensor? bias,
    Tensor? scales, Tensor expanded_src_to_dst_row, Tensor? export_for_source_row, int? drop_pad_mode=0, int? k=1)
    -> Tensor""",
    shapes="expanded_permuted_rows[...,H] scales[_,_] bias[_,H] expanded_src_to_dst_row[_]",
    dtypes={
        "expanded_permuted_rows": FLOATS,
        "scales": FLOATS,
        "expanded_src_to_dst_row": _INT32,
        "export_for_source_row": _INT32,
    },
    limits="`export_for_source_row` only chooses among the rows of `bias`. One past the last marks a finished token.",
)
def npu_moe_finalize_routing(
    expanded_permuted_rows: Tensor,
    skip1: Tensor | None,
    skip2: Tensor | None,
    bias: Tensor | None,
    scales: Tensor | None,
    expanded_src_to_dst_row: Tensor,
    export_for_source_row: Tensor | None,
    drop_pad_mode: int | None,
    k: int | None,
) -> Tensor:
    """Each token's weighted sum of its experts' rows and biases, plus `skip1` and `skip2`.
    Bit 0 of `drop_pad_mode` says that the rows are padded by expert, and bit 1 that slots are listed by token.
    """
    mode, rows, places = drop_pad_mode or 0, expanded_permuted_rows, expanded_src_to_dst_row
    require_choice("drop_pad_mode", mode, 0, 1, 2, 3)
    require_rank("expanded_permuted_rows", rows, 3 if mode % 2 else 2)
    check_same_dtype(_FINALIZE_DTYPES, rows, skip1, skip2, bias)
    require_range("k", k := k or 1, 1)
    warn_unread("with scales", k=scales is not None and k not in (1, scales.shape[1]))
    tokens, k = (places.shape[0] // k, k) if scales is None else scales.shape
    require_shape("expanded_src_to_dst_row", places, tokens * k)
    rows, slots = rows.flatten(0, -2), places.reshape(tokens, k) if mode >= 2 else places.reshape(k, tokens).T
    if mode % 2:
        require_within("expanded_src_to_dst_row", places, -1, rows.shape[0])
    else:
        require_slots("expanded_src_to_dst_row", places, rows.shape[0])
    if bias is None and skip1 is None and skip2 is None:
        return combine(rows, slots, scales)
    result = combine(rows, slots, scales, torch.float32)
    if bias is not None:
        experts = given("export_for_source_row", export_for_source_row, "with bias")
        require_shape("export_for_source_row", experts, tokens, k)
        require_within("export_for_source_row", experts, 0, bias.shape[0] + 1)
        result += combine(bias, experts, scales, torch.float32)
    for name, skip in (("skip1", skip1), ("skip2", skip2)):
        if skip is not None:
            require_shape(name, skip, *result.shape)
            result += skip
    return result.to(rows.dtype)


@operator(
    """npu::npu_moe_re_routing(Tensor tokens, Tensor expert_token_num_per_rank, *, Tensor? per_token_scales=None,
    int expert_token_num_type=1, int idx_type=0, int? tokens_dtype=None) -> (Tensor, Tensor, Tensor, Tensor)""",
    shapes="tokens[T,_] expert_token_num_per_rank[_,_+] per_token_scales[T,...]",
    dtypes={"expert_token_num_per_rank": INDICES},
    limits=_UNWRITTEN,
)
def npu_moe_re_routing(
    tokens: Tensor,
    expert_token_num_per_rank: Tensor,
    per_token_scales: Tensor | None,
    expert_token_num_type: int,
    idx_type: int,
    tokens_dtype: int | None,
) -> Tensors:
    """Tokens arrive in order of rank, then expert; they leave in order of expert, then rank."""
    counts, count = expert_token_num_per_rank, tokens.shape[0]
    require_choice("expert_token_num_type", expert_token_num_type, 0, 1)
    require_choice("idx_type", idx_type, 0, 1)
    require_choice(
        "tokens_dtype", tokens_dtype, None, dtypes.HIFLOAT8, dtypes.FLOAT4_E2M1FN_X2, dtypes.FLOAT4_E1M2FN_X2
    )
    find_format(tokens.dtype if tokens_dtype is None else tokens_dtype)
    if has_values(counts):
        require_values((counts >= 0).all(), "expert_token_num_per_rank holds a negative count")
        _UNCOUNTED.require(counts.sum() == count, "expert_token_num_per_rank does not add up to the number of tokens")
    cells = torch.searchsorted(counts.flatten().cumsum(0), torch.arange(count, device=tokens.device), right=True)
    order, slots = sort_by_expert((cells % counts.shape[1]).masked_fill(cells == counts.numel(), counts.shape[1]))
    scales = order.new_zeros(count).float() if per_token_scales is None else take_rows(per_token_scales, order)
    totals = counts.sum(0) if expert_token_num_type else counts.sum(0).cumsum(0)
    rows = take_rows(tokens if tokens_dtype is None else tokens.view(torch.uint8), order)
    return rows, scales, slots if idx_type else order.int(), totals.to(counts.dtype)
