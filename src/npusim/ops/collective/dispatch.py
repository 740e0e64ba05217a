"""Sending each token to the ranks of its experts. Rows arrive ordered by expert, then by sender, then by token."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from npusim.device.dry_runs import is_outlining
from npusim.hccl.communicator import Communicator
from npusim.numerics.dtypes import FLOATS, HALVES
from npusim.numerics.permutation import count_choices, take_rows
from npusim.numerics.preconditions import (
    given,
    has_values,
    require_absent,
    require_choice,
    require_shape,
    require_values,
)
from npusim.numerics.quant.microscaling import MX_FORMATS, block_maxima, mx_quantize
from npusim.numerics.quant.number_formats import BYTE_FORMATS, FLOAT8, encode, named_type
from npusim.numerics.quant.products import spread
from npusim.numerics.quant.quantiser import divide_by_scale, quantize_dynamic
from npusim.numerics.shapes import require_shapes
from npusim.ops.bodies import takes
from npusim.ops.collective import buffer
from npusim.ops.collective.deployment import Deployment, transposed_runs
from npusim.ops.limits import limit
from npusim.ops.quant.arguments import times, vector
from npusim.ops.quant.chip_formats import find_format, number_format
from npusim.ops.registry import Tensors, operator
from npusim.rules.proof import Proof
from npusim.target import machine
from npusim.target.chips import BEFORE_950, FROM_A2, Family
from npusim.target.errors import require

_NONE, _STATIC, _PER_TOKEN, _PER_TILE, _MX = range(5)
_TILE = 128
ASSIST_WIDTH = 128
_RANKS_A_SERVER = 8
_MODES = limit(
    "npu_moe_distribute_dispatch_v2.quant_mode",
    "takes only `quant_mode` 0 or 2 before the 950",
    "Use quant_mode=2, or quantise after the dispatch.",
    BEFORE_950,
    proof=Proof("sample(npu_moe_distribute_dispatch_v2[2])", chip="<<910_93|950>>", ranks=2),
)
_FLOAT32 = limit(
    "npu_moe_distribute_dispatch_v2.float32",
    "takes no float32 `x`",
    "Cast x to float16 or bfloat16.",
    proof=Proof("sample(npu_moe_distribute_dispatch_v2, x=<<f32|f16>>(2, 32))", ranks=2),
)
LIMITS = "Rows past those received are zero; the chip leaves them unwritten. Only v2 checks `HCCL_BUFFSIZE`."


class Rows(NamedTuple):
    """What travels for each copy of a token."""

    values: Tensor
    scales: Tensor | None
    weights: Tensor | None


def _quantised(rows: Tensor, smoothing: Tensor | None, mode: int, y_dtype: int | None) -> tuple[Tensor, Tensor | None]:
    values = times(rows.float(), smoothing)
    if mode == _MX:
        codes, scales = mx_quantize(values, number_format(y_dtype, MX_FORMATS, "y_dtype"))
        return codes, scales.flatten(1).view(torch.float8_e8m0fnu)
    kind = number_format(y_dtype, FLOAT8 if mode == _PER_TILE else BYTE_FORMATS, "y_dtype")
    if mode == _PER_TOKEN:
        return quantize_dynamic(values, kind)
    if mode == _STATIC:
        require(smoothing is not None, "quant_mode=1 needs scales, but they are None")
        return encode(values, kind), None
    scales = block_maxima(values.abs(), _TILE) / kind.highest
    return encode(divide_by_scale(values, spread(scales, _TILE, values.shape[1])), kind), scales


def rows_to_send(
    layout: Deployment, x: Tensor, copies: Tensor, scales: Tensor | None, mode: int, y_dtype: int | None
) -> tuple[Tensor, Tensor | None]:
    """The values and scales of `copies`, which are positions in the flattened destinations."""
    width = layout.k + layout.shared
    rows = take_rows(x, copies // width)
    if mode == _NONE:
        if x.dtype in FLOATS:
            converts = y_dtype is not None and named_type(y_dtype) != x.dtype
            require_absent(f"with quant_mode=0 and an x of {x.dtype}", scales=scales, y_dtype=converts)
            return rows, None
        require_shapes("x[T,_] scales[T,...]", x=x, scales=scales)
        return rows, take_rows(given("scales", scales, "with a quantised x"), copies // width)
    require(x.dtype in FLOATS, f"quant_mode must be 0 for an x of {x.dtype}, but is {mode}")
    if scales is not None and scales.dim() == 2:  # a row for each shared expert, then one for each routed expert
        require_shape("scales", scales, layout.shared + layout.moe_expert_num, x.shape[1])
        shared = torch.arange(layout.shared, device=x.device).expand(layout.tokens, -1)
        experts = torch.cat((layout.expert_ids + layout.shared, shared), 1).flatten()
        scales = take_rows(scales, take_rows(experts, copies))
    elif scales is not None:
        require(mode == _STATIC, f"scales must have a row for each expert, but have shape {list(scales.shape)}")
        scales = vector("scales", scales, x.shape[1])
    return _quantised(rows, scales, mode, y_dtype)


def route(layout: Deployment) -> tuple[Tensor, Tensor, Tensor]:
    """How many copies go to each destination, the copies in that order, and each copy's turn at its destination."""
    destinations = layout.destinations()
    sent = count_choices(destinations, layout.ep_world_size * layout.places)
    copies = destinations.flatten().argsort(stable=True)[destinations.numel() - int(sent.sum()) :]
    turns = torch.zeros_like(destinations)
    turns.view(-1)[copies] = torch.arange(len(copies)) - (sent.cumsum(0) - sent).repeat_interleave(sent)
    return sent, copies, turns


def padded(rows: Tensor, length: int) -> Tensor:
    result = rows.new_zeros(length, *rows.shape[1:])
    if has_values(rows):
        result[: len(rows)] = rows
    return result


def _with_partner(pair: Communicator, rows: Tensor, counts: list[int], label: str) -> Tensor:
    """This rank's rows, then those of the other rank of the pair."""
    theirs = rows.new_empty(counts[1 - pair.rank], *rows.shape[1:])
    pair.exchange(label, pair.only(1 - pair.rank, rows), pair.only(1 - pair.rank, theirs))
    return torch.cat((rows, theirs))


def send(layout: Deployment, outgoing: Rows, sent: Tensor) -> tuple[Rows, Tensor, Tensor]:
    """Returns the rows received, their counts as `[1 or 2, experts, ranks]`, and the pair's totals."""
    (group, pair), label, ones = layout.groups(), layout.label("dispatch"), [1] * layout.ep_world_size
    received = group.all_to_all(sent, ones, ones, label)[:, : layout.local_experts]
    order, sizes = transposed_runs(received), (sent.sum(1).tolist(), received.sum(1).tolist())
    parts = [None if part is None else take_rows(group.all_to_all(part, *sizes, label), order) for part in outgoing]
    room = layout.capacity
    require_values(len(order) <= room, f"{len(order)} rows reach room for {room}: a token's expert_ids must all differ")
    counts, totals = received.t()[None], torch.full((layout.tp_world_size,), len(order))
    if pair:
        both = pair.all_gather(received.t(), label)
        counts, totals = both.roll(-pair.rank, 0), both.sum((1, 2))
        parts[:2] = (None if part is None else _with_partner(pair, part, totals.tolist(), label) for part in parts[:2])
    return Rows(*parts), counts, totals  # type: ignore[arg-type]


@dataclass(kw_only=True)
class _Dispatch(Deployment):
    x: Tensor
    scales: Tensor | None
    expert_scales: Tensor | None
    quant_mode: int
    expert_token_nums_type: int
    y_dtype: int | None = None


def _dispatch(layout: _Dispatch, assist_width: int = 0, checks_buffer: bool = False) -> tuple[Tensor, ...]:
    x, expert_scales, ranks, k = layout.x, layout.expert_scales, layout.ep_world_size, layout.k
    require_shapes("expert_ids[T,K] x[T,_] expert_scales[T,K]", **vars(layout))
    require_choice("expert_token_nums_type", layout.expert_token_nums_type, 0, 1)
    require_choice("quant_mode", layout.quant_mode, _NONE, _STATIC, _PER_TOKEN, _PER_TILE, _MX)
    _MODES.check(layout.quant_mode in (_NONE, _PER_TOKEN), layout.quant_mode)
    layout.check_limits(x.shape[1])
    if checks_buffer and (has_values(x) or is_outlining()):  # comparing would fix a symbolic size
        buffer.check(layout, x.shape[1])
    pair_size, quantising = 1 + layout.paired, (layout.scales, layout.quant_mode, layout.y_dtype)

    if has_values(x):
        sent, copies, turns = route(layout)
        weights = None
        if expert_scales is not None:
            weights = torch.nn.functional.pad(expert_scales.float(), (0, layout.shared), value=1).flatten()[copies]
        outgoing = Rows(*rows_to_send(layout, x, copies, *quantising), weights)
        rows, counts, totals = send(layout, outgoing, sent.view(ranks, layout.places))
    else:
        turns = layout.expert_ids
        rows = Rows(*rows_to_send(layout, x, turns.flatten(), *quantising), None)
        counts = turns.new_empty(pair_size, layout.local_experts, ranks)
        totals = turns.new_empty(layout.tp_world_size)

    capacity, of_experts = layout.capacity, counts.sum((0, 2))
    counts_length = counts.numel()
    if expert_scales is not None and not (assist_width and machine.chip().family is Family.A5):
        counts_length = ranks * layout.local_experts + 2 * layout.global_bs * k * (ranks // _RANKS_A_SERVER)
    nothing = x.new_empty(0, dtype=torch.float32)
    return (
        padded(rows.values, capacity * pair_size),
        padded(nothing if rows.scales is None else rows.scales, capacity * pair_size),
        padded(turns[:, :k].flatten().int(), torch.sym_max(layout.tokens * k, capacity * assist_width)),
        of_experts if layout.expert_token_nums_type else of_experts.cumsum(0),
        padded(counts.flatten(1).cumsum(1).flatten().int()[:counts_length], counts_length),
        totals.int(),
        padded(nothing if rows.weights is None else rows.weights, capacity),
    )


_OPTIONS: dict[str, Any] = {"chips": FROM_A2, "limits": LIMITS}


@operator(
    """npu::npu_moe_distribute_dispatch(Tensor x, Tensor expert_ids, str group_ep, int ep_world_size, int ep_rank_id,
    int moe_expert_num, *, Tensor? scales=None, Tensor? x_active_mask=None, Tensor? expert_scales=None,
    str group_tp="", int tp_world_size=0, int tp_rank_id=0, int expert_shard_type=0, int shared_expert_num=1,
    int shared_expert_rank_num=0, int quant_mode=0, int global_bs=0, int expert_token_nums_type=1)
    -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)""",
    dtypes={"x": HALVES},
    **_OPTIONS,
)
@takes(_Dispatch, without=("x_active_mask",))
def npu_moe_distribute_dispatch(layout: _Dispatch) -> tuple[Tensor, ...]:
    """Send each token to its experts' ranks, quantised if asked."""
    return _dispatch(layout)


@operator(
    """npu::npu_moe_distribute_dispatch_v2(Tensor x, Tensor expert_ids, str group_ep, int ep_world_size,
    int ep_rank_id, int moe_expert_num, *, Tensor? scales=None, Tensor? x_active_mask=None, Tensor? expert_scales=None,
    Tensor? elastic_info=None, Tensor? performance_info=None, str group_tp="", int tp_world_size=0, int tp_rank_id=0,
    int expert_shard_type=0, int shared_expert_num=1, int shared_expert_rank_num=0, int quant_mode=0, int global_bs=0,
    int expert_token_nums_type=1, str comm_alg="", int zero_expert_num=0, int copy_expert_num=0,
    int const_expert_num=0, int? y_dtype=None, int? x_dtype=None, int? scales_dtype=None)
    -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)""",
    **_OPTIONS,
)
@takes(_Dispatch)
def npu_moe_distribute_dispatch_v2(layout: _Dispatch, x_dtype: int | None, scales_dtype: int | None) -> Tensors:
    """`npu_moe_distribute_dispatch` with masks, and with zero, copy and constant experts, whose tokens stay behind."""
    _FLOAT32.check(layout.x.dtype != torch.float32, layout.x.dtype)
    for name, code, tensor in (("x_dtype", x_dtype, layout.x), ("scales_dtype", scales_dtype, layout.scales)):
        if code is not None and tensor is not None and named_type(code) != tensor.dtype:  # its bytes travel unread
            is_packed = tensor.dtype not in FLOATS and find_format(code)
            require(is_packed, f"{name} must name what a tensor of {tensor.dtype} holds, but is {named_type(code)}")
    return _dispatch(layout, ASSIST_WIDTH, checks_buffer=True)
