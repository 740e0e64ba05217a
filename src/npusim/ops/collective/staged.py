"""MoE dispatch and combine in two halves, so that other work can overlap them. Here the second half moves the data.

The tensors that pass between the halves have the chip's shapes. What they hold is private to the four operators.
"""

import math
from typing import Any

import torch
from torch import Tensor

from npusim.numerics.permutation import count_choices
from npusim.numerics.preconditions import has_values, require_choice, require_shape, require_values
from npusim.numerics.sizes import ceil_div, round_up
from npusim.ops.bodies import takes
from npusim.ops.collective.combine import AtHome, Routes, combine
from npusim.ops.collective.deployment import Deployment
from npusim.ops.collective.dispatch import ASSIST_WIDTH, LIMITS, Rows, padded, route, rows_to_send, send
from npusim.ops.registry import operator
from npusim.target.errors import require

_COMMAND_WIDTH = 16
_ROW_ALIGNMENT = 512


class _Message:
    """Where a token's values and scales lie among the bytes of its row."""

    def __init__(self, x: Tensor, quant_mode: int) -> None:
        require_choice("quant_mode", quant_mode, 0, 1, 2, 3, 4)
        hidden = x.shape[1]
        unit, self.scale_shape, self.scale_dtype = {
            2: (32, (), torch.float32),
            3: (128, (ceil_div(hidden, 128),), torch.float32),
            4: (256, (round_up(hidden, 64) // 32,), torch.float8_e8m0fnu),
        }.get(quant_mode, (32, (0,), torch.float32))
        self.values = slice(0, hidden if quant_mode else hidden * x.itemsize)
        start = round_up(self.values.stop, unit)
        self.scales = slice(start, start + math.prod(self.scale_shape) * self.scale_dtype.itemsize)
        self.size = round_up(self.scales.stop, _ROW_ALIGNMENT)


def _numbered(counts: Tensor, rows: int, width: int) -> Tensor:
    """`width` words for each row. The first is the number of the row's run, from 1."""
    words = counts.new_zeros(rows, width, dtype=torch.int32)
    if has_values(counts):
        words[:, 0] = padded(torch.repeat_interleave(counts.flatten()) + 1, rows)
    return words.flatten()


def _counted(name: str, words: Tensor, width: int, runs: int) -> Tensor:
    """The counts that `_numbered` was given."""
    numbers = words[::width].long()
    fits = not has_values(numbers) or ((numbers >= 0) & (numbers <= runs)).all()
    require_values(fits, f"{name} must be what the operator before this one returned")
    return count_choices(numbers - 1, runs)


_OPTIONS: dict[str, Any] = {
    "shapes": "expert_ids[T,_] x[T,_]",
    "hints": ("comm_type",),
    "limits": f"The teardown moves the data, and what the setup returns is for it alone. {LIMITS}",
}
_COMBINE_OPTIONS = _OPTIONS | {"shapes": "expand_x[_,_]"}


@operator(
    """npu::npu_moe_distribute_dispatch_setup(Tensor x, Tensor expert_ids, str group_ep, int ep_world_size,
    int ep_rank_id, int moe_expert_num, *, Tensor? scales=None, Tensor? x_active_mask=None, int expert_shard_type=0,
    int shared_expert_num=1, int shared_expert_rank_num=0, int quant_mode=0, int global_bs=0, int comm_type=0,
    str comm_alg="", int? y_dtype=None) -> (Tensor, Tensor, Tensor)""",
    **_OPTIONS,
)
@takes(Deployment)
def npu_moe_distribute_dispatch_setup(
    layout: Deployment, x: Tensor, scales: Tensor | None, quant_mode: int, y_dtype: int | None
) -> tuple[Tensor, Tensor, Tensor]:
    """The rows to send, each copy's turn at its expert, and the rows' destinations."""
    message, rows = _Message(x, quant_mode), layout.tokens * (layout.k + layout.shared_expert_num)
    sent = turns = layout.expert_ids
    copies = turns.flatten()
    layout.check_limits(x.shape[1])
    if has_values(x):
        sent, copies, turns = route(layout)
    values, factors = rows_to_send(layout, x, copies, scales, quant_mode, y_dtype)
    require(values.shape[1] == x.shape[1], "y_dtype must be an 8-bit format")
    y = x.new_zeros(rows, message.size, dtype=torch.uint8)
    if has_values(x) and len(copies):
        y[: len(copies), message.values] = values.view(torch.uint8)
        if factors is not None:
            y[: len(copies), message.scales] = factors.reshape(len(copies), -1).view(torch.uint8)
    commands = _numbered(sent, rows + layout.ep_world_size * layout.local_experts, _COMMAND_WIDTH)
    return y.view(values.dtype), turns[:, : layout.k].flatten().int(), commands


@operator(
    """npu::npu_moe_distribute_dispatch_teardown(Tensor x, Tensor y, Tensor expert_ids, Tensor comm_cmd_info,
    str group_ep, int ep_world_size, int ep_rank_id, int moe_expert_num, *, int expert_shard_type=0,
    int shared_expert_num=1, int shared_expert_rank_num=0, int quant_mode=0, int global_bs=0,
    int expert_token_nums_type=1, int comm_type=0, str comm_alg="") -> (Tensor, Tensor, Tensor, Tensor)""",
    **_OPTIONS,
)
@takes(Deployment)
def npu_moe_distribute_dispatch_teardown(
    layout: Deployment, x: Tensor, y: Tensor, comm_cmd_info: Tensor, quant_mode: int, expert_token_nums_type: int
) -> tuple[Tensor, ...]:
    """The rows for this rank's experts, their scales, where they came from, and each expert's count."""
    require_choice("expert_token_nums_type", expert_token_nums_type, 0, 1)
    layout.check_limits(x.shape[1])
    message, ranks = _Message(x, quant_mode), layout.ep_world_size
    require_shape("y", y, layout.tokens * (layout.k + layout.shared_expert_num), message.size // y.itemsize)
    require_shape("comm_cmd_info", comm_cmd_info, (y.shape[0] + ranks * layout.local_experts) * _COMMAND_WIDTH)
    rows, counts = y.contiguous().view(torch.uint8), y.new_empty(1, layout.local_experts, ranks, dtype=torch.int64)
    if has_values(x):
        sent = _counted("comm_cmd_info", comm_cmd_info, _COMMAND_WIDTH, ranks * layout.places)
        (rows, _, _), counts, _ = send(layout, Rows(rows[: int(sent.sum())], None, None), sent.view(ranks, -1))
    rows, of_experts = padded(rows, layout.capacity), counts.sum((0, 2))
    scales = rows.new_zeros(rows.shape[0], dtype=torch.float32)
    if quant_mode > 1:
        scales = rows[:, message.scales].view(message.scale_dtype).reshape(rows.shape[0], *message.scale_shape)
    return (
        rows[:, message.values].view(y.dtype),
        scales,
        _numbered(counts, layout.capacity, ASSIST_WIDTH),
        of_experts if expert_token_nums_type else of_experts.cumsum(0),
    )


@operator(
    """npu::npu_moe_distribute_combine_setup(Tensor expand_x, Tensor expert_ids, Tensor assist_info_for_combine,
    str group_ep, int ep_world_size, int ep_rank_id, int moe_expert_num, *, int expert_shard_type=0,
    int shared_expert_num=1, int shared_expert_rank_num=0, int global_bs=0, int comm_quant_mode=0, int comm_type=0,
    str comm_alg="") -> (Tensor, Tensor)""",
    **_COMBINE_OPTIONS,
)
@takes(Deployment)
def npu_moe_distribute_combine_setup(
    layout: Deployment, expand_x: Tensor, assist_info_for_combine: Tensor
) -> tuple[Tensor, Tensor]:
    """Room for quantised rows, which nothing fills yet, and the way back for each row."""
    rows, hidden = expand_x.shape
    layout.check_limits(hidden, "expand_x")
    require_shape("assist_info_for_combine", assist_info_for_combine, rows * ASSIST_WIDTH)
    width = round_up(round_up(hidden, 32) + round_up(hidden, 8) // 2, _ROW_ALIGNMENT)
    commands = assist_info_for_combine.reshape(rows, ASSIST_WIDTH)[:, :_COMMAND_WIDTH].int()
    return expand_x.new_zeros(rows, width, dtype=torch.int8), padded(commands, rows + layout.ep_world_size).flatten()


@operator(
    """npu::npu_moe_distribute_combine_teardown(Tensor expand_x, Tensor quant_expand_x, Tensor expert_ids,
    Tensor expand_idx, Tensor expert_scales, Tensor comm_cmd_info, str group_ep, int ep_world_size, int ep_rank_id,
    int moe_expert_num, *, Tensor? x_active_mask=None, Tensor? shared_expert_x=None, int expert_shard_type=0,
    int shared_expert_num=1, int shared_expert_rank_num=0, int global_bs=0, int comm_quant_mode=0, int comm_type=0,
    str comm_alg="") -> Tensor""",
    **_COMBINE_OPTIONS,
)
@takes(Deployment)
def npu_moe_distribute_combine_teardown(
    layout: Deployment,
    expand_x: Tensor,
    quant_expand_x: Tensor,
    expand_idx: Tensor,
    expert_scales: Tensor,
    comm_cmd_info: Tensor,
    shared_expert_x: Tensor | None,
) -> Tensor:
    """Each token's weighted sum of its experts' rows."""
    require_shape("quant_expand_x", quant_expand_x, expand_x.shape[0], None)
    require_shape("comm_cmd_info", comm_cmd_info, (expand_x.shape[0] + layout.ep_world_size) * _COMMAND_WIDTH)
    layout.check_limits(expand_x.shape[1], "expand_x")
    runs = layout.local_experts * layout.ep_world_size
    routes = Routes(expand_idx, _counted("comm_cmd_info", comm_cmd_info, _COMMAND_WIDTH, runs).cumsum(0), None)
    return combine(layout, expand_x, routes, expert_scales, AtHome(shared_expert_x)).to(expand_x.dtype)
