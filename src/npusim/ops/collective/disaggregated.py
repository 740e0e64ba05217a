"""Tokens between attention ranks and expert ranks. A window holds a table of flags, and after it the tokens."""

import math
import struct
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from npusim.hccl.connection import bytes_of
from npusim.hccl.window import Write, registered
from npusim.numerics.dtypes import HALVES
from npusim.numerics.preconditions import require_choice, require_rank, require_shape, require_within
from npusim.numerics.quant.quantiser import quantize_dynamic
from npusim.numerics.sizes import round_up
from npusim.ops.collective.groups import find_group
from npusim.ops.registry import operator
from npusim.ops.workers.context import ALIGNMENT, READY
from npusim.target.chips import Family
from npusim.target.errors import require

_WORD = 4
_HEADER = 2  # words before a micro-batch's experts: its flag and its layer
_DYNAMIC = 2
_OPTIONS: dict[str, Any] = {
    "shape": lambda: None,
    "dtypes": {"x": HALVES},
    "chips": (Family.A3, Family.A5),
    "limits": "The group needs a registered window. The call returns once the other ranks' windows are written.",
}


def _words(position: int, *values: int) -> Write:
    return position * _WORD, struct.pack(f"{len(values)}i", *values)


def _records(rows: Tensor) -> list[bytes]:
    return [bytes_of(row).numpy().tobytes() for row in rows.contiguous()]


def _data_start(table_shape: list[int]) -> int:
    return round_up(math.prod(table_shape) * _WORD, ALIGNMENT)


def _require_sizes(name: str, found: list[int], *sizes: int | None) -> None:
    require(min(found, default=0) > 0, f"{name} must hold positive sizes, but is {found}")
    require_shape(f"the table that {name} describes", torch.empty(found, device="meta"), *sizes)


def _with_scale(rows: Tensor) -> Tensor:
    """Each row as int8, and its float32 scale at the next multiple of 32 bytes."""
    codes, scales = quantize_dynamic(rows)
    return torch.cat((torch.nn.functional.pad(codes, (0, -rows.shape[1] % 32)), scales[:, None].view(torch.int8)), 1)


def _hosts(table: Tensor, experts: Tensor, session: int) -> tuple[list[int], list[int]]:
    """An expert's row is a count, then that many pairs of a rank and a number there. Sessions take them in turn."""
    rows = table[experts].long()
    require_within("the counts in expert_rank_table", rows[:, 0], 1, (table.shape[1] + 1) // 2)
    ranks, numbers = rows.gather(1, 2 * (session % rows[:, :1]) + torch.tensor([1, 2])).t().tolist()
    return ranks, numbers


@operator(
    """npu::npu_attention_to_ffn(Tensor x, Tensor session_id, Tensor micro_batch_id, Tensor layer_id,
    Tensor expert_ids, Tensor expert_rank_table, str group, int world_size, int[] ffn_token_info_table_shape,
    int[] ffn_token_data_shape, int[] attn_token_info_table_shape, int moe_expert_num, *, Tensor? scales=None,
    Tensor? active_mask=None, int quant_mode=0, int sync_flag=0, int ffn_start_rank_id=0) -> ()""",
    **_OPTIONS,
)
def npu_attention_to_ffn(
    x: Tensor,
    session_id: Tensor,
    micro_batch_id: Tensor,
    layer_id: Tensor,
    expert_ids: Tensor,
    expert_rank_table: Tensor,
    group: str,
    world_size: int,
    ffn_token_info_table_shape: list[int],
    ffn_token_data_shape: list[int],
    attn_token_info_table_shape: list[int],
    moe_expert_num: int,
    scales: Tensor | None,
    active_mask: Tensor | None,
    quant_mode: int,
    sync_flag: int,
    ffn_start_rank_id: int,
) -> None:
    """Write each token into the windows of its experts' ranks, and flag the micro-batch there."""
    require_shape("x", x, 1, None, None)
    require_shape("expert_ids", expert_ids, 1, x.shape[1], None)
    require_rank("expert_rank_table", expert_rank_table, 3)
    require_choice("quant_mode", quant_mode, 0, _DYNAMIC)
    require_choice("sync_flag", sync_flag, 0, 1)
    (_, tokens, hidden), (layers, experts, _) = x.shape, expert_rank_table.shape
    require(0 < moe_expert_num <= experts, f"moe_expert_num must lie in [1, {experts}], but is {moe_expert_num}")
    selected = expert_ids.shape[2] + experts - moe_expert_num
    slots = tokens * selected
    _require_sizes("ffn_token_data_shape", ffn_token_data_shape, None, None, tokens, selected, None)
    sessions, batches, _, _, width = ffn_token_data_shape
    _require_sizes("ffn_token_info_table_shape", ffn_token_info_table_shape, sessions, batches, _HEADER + slots)
    _require_sizes("attn_token_info_table_shape", attn_token_info_table_shape, batches, tokens, selected)
    ids = {"session_id": (session_id, sessions), "micro_batch_id": (micro_batch_id, batches)}
    for name, (value, count) in (ids | {"layer_id": (layer_id, layers)}).items():
        require_shape(name, value, 1)
        require_within(name, value, 0, count)
    session, batch, layer = int(session_id), int(micro_batch_id), int(layer_id)

    active = tokens
    if active_mask is not None:
        require_shape("active_mask", active_mask, 1, tokens)
        active = int(active_mask.sum())
        require(active_mask[0, :active].all(), "in active_mask, every True must come before the first False")
    require_within("expert_ids", expert_ids[0, :active], 0, moe_expert_num)
    shared = torch.arange(moe_expert_num, experts).expand(active, -1)
    chosen = torch.cat((expert_ids[0, :active], shared), 1).flatten()
    rows = x[0, :active].repeat_interleave(selected, 0)
    if scales is not None:
        require(quant_mode, "scales must be None when quant_mode is 0")
        require_shape("scales", scales, layers, experts, hidden)
        rows = rows * scales[layer, chosen].float()
    rows = _with_scale(rows) if quant_mode else rows
    require(rows.shape[1] <= width, f"a token takes {rows.shape[1]} elements, but ffn_token_data_shape ends in {width}")

    communicator, entry = find_group(group, world_size, x), session * batches + batch
    window, header, start = (
        registered(communicator.window),
        entry * (_HEADER + slots),
        _data_start(ffn_token_info_table_shape),
    )
    workers = range(ffn_start_rank_id, ffn_start_rank_id + world_size - sessions)
    writes: dict[int, list[Write]] = {rank: [] for rank in workers}
    for slot, (rank, number, record) in enumerate(
        zip(*_hosts(expert_rank_table[layer], chosen, session), _records(rows))
    ):
        require(rank in workers, f"expert_rank_table names rank {rank}, but the experts' ranks are {list(workers)}")
        offset = start + (entry * slots + slot) * width * rows.itemsize
        writes[rank] += [(offset, record), _words(header + _HEADER + slot, number)]
    for rank, theirs in writes.items():
        if theirs or not sync_flag:
            window.write(rank, [*theirs, _words(header, READY, layer)], unless_busy=header * _WORD)
    if idle := slots - active * selected:  # no expert will answer for these, so they count as answered
        window.write(communicator.rank, [_words((batch + 1) * slots - idle, *[READY] * idle)])


@operator(
    """npu::npu_ffn_to_attention(Tensor x, Tensor session_ids, Tensor micro_batch_ids, Tensor token_ids,
    Tensor expert_offsets, Tensor actual_token_num, str group, int world_size, int[] token_info_table_shape,
    int[] token_data_shape, *, Tensor? attn_rank_table=None) -> ()""",
    **_OPTIONS,
)
def npu_ffn_to_attention(
    x: Tensor,
    session_ids: Tensor,
    micro_batch_ids: Tensor,
    token_ids: Tensor,
    expert_offsets: Tensor,
    actual_token_num: Tensor,
    group: str,
    world_size: int,
    token_info_table_shape: list[int],
    token_data_shape: list[int],
    attn_rank_table: Tensor | None,
) -> None:
    """Write each of the experts' rows into the window of the rank that it came from, and flag it there."""
    require_rank("x", x, 2)
    require_shape("actual_token_num", actual_token_num, 1)
    require_within("actual_token_num", actual_token_num, 0, len(x) + 1)
    _require_sizes("token_data_shape", token_data_shape, None, None, None, None)
    count, (batches, tokens, selected, width) = int(actual_token_num), token_data_shape
    _require_sizes("token_info_table_shape", token_info_table_shape, batches, tokens, selected)
    require(x.shape[1] <= width, f"a token takes {x.shape[1]} elements, but token_data_shape ends in {width}")
    ranks = torch.arange(world_size) if attn_rank_table is None else attn_rank_table
    require_rank("attn_rank_table", ranks, 1)
    for name, values, limit in (
        ("session_ids", session_ids, len(ranks)),
        ("micro_batch_ids", micro_batch_ids, batches),
        ("token_ids", token_ids, tokens),
        ("expert_offsets", expert_offsets, selected),
    ):
        require_shape(name, values, len(x))
        require_within(name, values[:count], 0, limit)

    window, start = registered(find_group(group, world_size, x).window), _data_start(token_info_table_shape)
    slots = ((micro_batch_ids.long() * tokens + token_ids) * selected + expert_offsets).tolist()
    writes: dict[int, list[Write]] = defaultdict(list)
    for rank, slot, record in zip(ranks[session_ids[:count]].tolist(), slots, _records(x[:count])):
        writes[rank] += [(start + slot * width * x.itemsize, record), _words(slot, READY)]
    for rank, theirs in writes.items():
        window.write(rank, theirs)
