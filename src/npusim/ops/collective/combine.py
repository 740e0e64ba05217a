"""The way back from a dispatch: the experts' rows return to their tokens' ranks, and are weighted and summed there."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from npusim.hccl.communicator import Communicator
from npusim.numerics.dtypes import HALVES
from npusim.numerics.permutation import count_choices, take_rows
from npusim.numerics.preconditions import (
    given,
    has_values,
    require_choice,
    require_shape,
    require_values,
)
from npusim.numerics.quant.microscaling import block_maxima
from npusim.numerics.quant.number_formats import INT8, encode
from npusim.numerics.quant.products import spread
from npusim.numerics.quant.quantiser import divide_by_scale
from npusim.ops.bodies import takes
from npusim.ops.collective.deployment import Deployment, transposed_runs
from npusim.ops.limits import page, warn_unread
from npusim.ops.norms.rms import rms_normalise
from npusim.ops.registry import operator
from npusim.target.chips import FROM_A2, Family
from npusim.target.errors import require

_INT8_TRAFFIC = 2
_INT8_BLOCK = 8


class Routes(NamedTuple):
    """What the dispatch returned about its routes."""

    turns: Tensor
    counts: Tensor
    pair_totals: Tensor | None


class AtHome(NamedTuple):
    """The inputs of the experts that run on the token's own rank."""

    shared_expert_x: Tensor | None = None
    ori_x: Tensor | None = None
    const_expert_alpha_1: Tensor | None = None
    const_expert_alpha_2: Tensor | None = None
    const_expert_v: Tensor | None = None


def _plus_partner(pair: Communicator, rows: Tensor, totals: Tensor, own: int, label: str) -> Tensor:
    """Both ranks of a pair computed part of every row. Sum the parts of this rank's rows."""
    mine, peer = rows[:own], 1 - pair.rank
    theirs = mine.new_empty(mine.shape)
    pair.exchange(label, pair.only(peer, rows[own : int(totals.sum())]), pair.only(peer, theirs))
    return mine + theirs


def _through_int8(rows: Tensor) -> Tensor:
    scales = spread(block_maxima(rows.float().abs(), _INT8_BLOCK) / INT8.highest, _INT8_BLOCK, rows.shape[1])
    return (encode(divide_by_scale(rows.float(), scales), INT8) * scales.to(rows.dtype).float()).to(rows.dtype)


def _returned(layout: Deployment, expand_x: Tensor, routes: Routes, wanted: Tensor, comm_quant_mode: int) -> Tensor:
    """The rows of this rank's tokens, ordered by destination. `wanted` counts them as `[ranks, places]`."""
    (group, pair), label = layout.groups(), layout.label("combine")
    ends = routes.counts.flatten()[: layout.local_experts * layout.ep_world_size].long()
    counts = ends.diff(prepend=ends.new_zeros(1))
    fits = counts.min() >= 0 and ends[-1] <= len(expand_x)
    require_values(fits, f"ep_send_counts must be the dispatch's running totals, up to {len(expand_x)} rows")
    counts = counts.view(layout.local_experts, -1)
    sizes = group.all_gather(torch.stack((counts.sum(0), wanted.sum(1))), label)  # so that every rank refuses, or none
    require_values(sizes[:, 0].equal(sizes[:, 1].T), "some rank's ep_send_counts do not fit the others' expert_ids")
    if pair and routes.pair_totals is not None:
        expand_x = _plus_partner(pair, expand_x, routes.pair_totals, int(ends[-1]), label)
    rows = take_rows(expand_x, transposed_runs(counts))
    rows = _through_int8(rows) if comm_quant_mode == _INT8_TRAFFIC else rows
    return group.all_to_all(rows, counts.sum(0).tolist(), wanted.sum(1).tolist(), label)


def _slots(layout: Deployment, destinations: Tensor, turns: Tensor, wanted: Tensor) -> Tensor:
    """The row that each copy of a token comes back in, or -1."""
    choices, away = layout.tokens * layout.k, destinations >= 0
    shared_turns = away[:, layout.k :].cumsum(0) - 1
    turns = torch.cat((turns.flatten()[:choices].view(-1, layout.k), shared_turns), 1)
    require_values(
        ((turns >= 0) & (turns < wanted[destinations]))[away].all(),
        "the index does not fit expert_ids: pass the third result of the dispatch that took these expert_ids",
    )
    return ((wanted.cumsum(0) - wanted)[destinations] + turns).masked_fill(~away, -1)


def _special_inputs(layout: Deployment, home: AtHome, hidden: int) -> list[Tensor]:
    """`ori_x` if there are copy or constant experts, and then the three tables of the constant ones."""
    needed, found = 4 if layout.const_expert_num else int(layout.copy_expert_num > 0), []
    for name, tensor in zip(home._fields[1 : 1 + needed], home[1:]):
        found.append(given(name, tensor, "for copy or const experts"))
        require_shape(name, found[-1], layout.tokens if name == "ori_x" else layout.const_expert_num, hidden)
    warn_unread("without the experts that read it", **dict(zip(home._fields[1 + needed :], home[1 + needed :])))
    return found


def _special_experts(layout: Deployment, weights: Tensor, x: Tensor, *tables: Tensor) -> Tensor:
    """A zero expert gives nothing, a copy expert x, and a constant one `alpha_1 * x + alpha_2 * v`."""
    count = layout.const_expert_num
    constant = layout.expert_ids.long() - (layout.all_experts - count)
    total = x * (weights * ((constant < 0) & (constant >= -layout.copy_expert_num))).sum(1, keepdim=True)
    if count:
        shares = x.new_zeros(len(x), count).scatter_add_(1, constant.clamp(0, count - 1), weights * (constant >= 0))
        total += x * (shares @ tables[0]) + shares @ (tables[1] * tables[2])
    return total


def combine(
    layout: Deployment,
    expand_x: Tensor,
    routes: Routes,
    expert_scales: Tensor,
    home: AtHome,
    comm_quant_mode: int = 0,
) -> Tensor:
    """The float32 sums. An inactive token's is zero."""
    require_shape("expand_x", expand_x, None, None)
    require_shape("expert_scales", expert_scales, layout.tokens, layout.k)
    require_choice("comm_quant_mode", comm_quant_mode, 0, _INT8_TRAFFIC)
    hidden, extra = expand_x.shape[1], home.shared_expert_x
    layout.check_limits(hidden, "expand_x")
    for name, tensor, least in (
        ("expand_idx or assist_info_for_combine", routes.turns, layout.tokens * layout.k),
        ("ep_send_counts", routes.counts, layout.local_experts * layout.ep_world_size),
    ):
        require(tensor.numel() >= least, f"{name} must hold {least} values or more, but has {tensor.numel()}")
    if layout.paired:
        require_shape("tp_send_counts", given("tp_send_counts", routes.pair_totals, "with tp_world_size=2"), 2)
    special = _special_inputs(layout, home, hidden)
    total = expand_x.new_zeros(layout.tokens, hidden, dtype=torch.float32)
    if extra is not None:
        require(extra.numel() == total.numel(), f"shared_expert_x must hold {list(total.shape)}: {list(extra.shape)}")
    if not has_values(expand_x):
        return total
    destinations, active = layout.destinations(), layout.active_choices()
    wanted = count_choices(destinations, layout.ep_world_size * layout.places)
    slots = _slots(layout, destinations, routes.turns, wanted)
    weights = expert_scales.float().masked_fill(~active, 0)
    if special:
        total += _special_experts(layout, weights, *(tensor.float() for tensor in special))
    if extra is not None:
        total += extra.reshape(total.shape).masked_fill(~active.any(1, keepdim=True), 0)
    rows = _returned(layout, expand_x, routes, wanted.view(-1, layout.places), comm_quant_mode)
    for column, factors in zip(slots.t(), torch.nn.functional.pad(weights, (0, layout.shared), value=1).t()):
        total += take_rows(rows, column) * factors[:, None]
    return total


@dataclass(kw_only=True)
class _Combine(Deployment):
    expand_x: Tensor
    expand_idx: Tensor
    ep_send_counts: Tensor
    expert_scales: Tensor
    tp_send_counts: Tensor | None
    shared_expert_x: Tensor | None = None
    ori_x: Tensor | None = None
    const_expert_alpha_1: Tensor | None = None
    const_expert_alpha_2: Tensor | None = None
    const_expert_v: Tensor | None = None
    comm_quant_mode: int = 0

    def sums(self) -> Tensor:
        routes = Routes(self.expand_idx, self.ep_send_counts, self.tp_send_counts)
        home = AtHome(*(getattr(self, name) for name in AtHome._fields))
        return combine(self, self.expand_x, routes, self.expert_scales, home, self.comm_quant_mode)


_OPTIONS: dict[str, Any] = {
    "dtypes": {"expand_x": HALVES, "expert_scales": (torch.float32,)},
    "chips": FROM_A2,
    "shapes": "expand_scales[_]",
    "hints": ("expand_scales",),
    "limits": "`comm_quant_mode=2` rounds each run of 8 values to int8, as the 910_93 does, on every chip.",
}


@operator(
    """npu::npu_moe_distribute_combine(Tensor expand_x, Tensor expert_ids, Tensor expand_idx, Tensor ep_send_counts,
    Tensor expert_scales, str group_ep, int ep_world_size, int ep_rank_id, int moe_expert_num, *,
    Tensor? tp_send_counts=None, Tensor? x_active_mask=None, Tensor? activation_scale=None, Tensor? weight_scale=None,
    Tensor? group_list=None, Tensor? expand_scales=None, Tensor? shared_expert_x=None, str group_tp="",
    int tp_world_size=0, int tp_rank_id=0, int expert_shard_type=0, int shared_expert_num=1,
    int shared_expert_rank_num=0, int global_bs=0, int out_dtype=0, int comm_quant_mode=0, int group_list_type=0)
    -> Tensor""",
    **_OPTIONS,
)
@takes(_Combine, without=("x_active_mask", "shared_expert_x"))
def npu_moe_distribute_combine(layout: _Combine) -> Tensor:
    """Each token's weighted sum of its experts' rows, plus those of the shared experts."""
    return layout.sums().to(layout.expand_x.dtype)


@operator(
    """npu::npu_moe_distribute_combine_v2(Tensor expand_x, Tensor expert_ids, Tensor assist_info_for_combine,
    Tensor ep_send_counts, Tensor expert_scales, str group_ep, int ep_world_size, int ep_rank_id, int moe_expert_num,
    *, Tensor? tp_send_counts=None, Tensor? x_active_mask=None, Tensor? expand_scales=None,
    Tensor? shared_expert_x=None, Tensor? elastic_info=None, Tensor? ori_x=None, Tensor? const_expert_alpha_1=None,
    Tensor? const_expert_alpha_2=None, Tensor? const_expert_v=None, Tensor? performance_info=None, str group_tp="",
    int tp_world_size=0, int tp_rank_id=0, int expert_shard_type=0, int shared_expert_num=1,
    int shared_expert_rank_num=0, int global_bs=0, int comm_quant_mode=0, str comm_alg="", int zero_expert_num=0,
    int copy_expert_num=0, int const_expert_num=0) -> Tensor""",
    **_OPTIONS,
)
@takes(_Combine, assist_info_for_combine="expand_idx")
def npu_moe_distribute_combine_v2(layout: _Combine) -> Tensor:
    """`npu_moe_distribute_combine` with masks, and with zero, copy and constant experts."""
    return layout.sums().to(layout.expand_x.dtype)


@operator(
    """npu::npu_moe_distribute_combine_add_rms_norm(Tensor expand_x, Tensor expert_ids, Tensor expand_idx,
    Tensor ep_send_counts, Tensor expert_scales, Tensor residual_x, Tensor gamma, str group_ep, int ep_world_size,
    int ep_rank_id, int moe_expert_num, *, Tensor? tp_send_counts=None, Tensor? x_active_mask=None,
    Tensor? activation_scale=None, Tensor? weight_scale=None, Tensor? group_list=None, Tensor? expand_scales=None,
    Tensor? shared_expert_x=None, Tensor? elastic_info=None, Tensor? ori_x=None, Tensor? const_expert_alpha_1=None,
    Tensor? const_expert_alpha_2=None, Tensor? const_expert_v=None, str group_tp="", int tp_world_size=0,
    int tp_rank_id=0, int expert_shard_type=0, int shared_expert_num=1, int shared_expert_rank_num=0, int global_bs=0,
    int out_dtype=0, int comm_quant_mode=0, int group_list_type=0, str comm_alg="", float norm_eps=1e-06,
    int zero_expert_num=0, int copy_expert_num=0, int const_expert_num=0) -> (Tensor, Tensor, Tensor)""",
    shapes="expert_ids[T,_] expand_x[_,H] residual_x[T,1,H] gamma[H] expand_scales[_]",
    dtypes=dict.fromkeys(("expand_x", "residual_x", "gamma"), (torch.bfloat16,)),
    chips=(Family.A3, Family.A5),
    source=page("npu_moe_distribute_combine_add_rms_norm"),
    hints=_OPTIONS["hints"],
)
@takes(_Combine, without=("comm_quant_mode",))
def npu_moe_distribute_combine_add_rms_norm(
    layout: _Combine, residual_x: Tensor, gamma: Tensor, norm_eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    """`npu_moe_distribute_combine_v2` plus a residual. Returns the normalised sum, its `rstd`, and the sum."""
    total = layout.sums()[:, None] + residual_x
    normalised, rstd = rms_normalise(total, gamma, norm_eps)
    return normalised.to(layout.expand_x.dtype), rstd, total.to(layout.expand_x.dtype)
