"""Tokens between attention ranks and expert ranks. A window holds a table of flags, and after it the tokens."""

import math
import struct
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from npusim.device.dry_runs import is_outlining
from npusim.hccl.connection import bytes_of
from npusim.hccl.window import Window, Write, registered
from npusim.numerics.dtypes import HALVES
from npusim.numerics.preconditions import (
    has_values,
    require_absent,
    require_choice,
    require_range,
    require_values,
    require_within,
)
from npusim.numerics.quant.quantiser import quantize_dynamic
from npusim.numerics.sizes import round_up
from npusim.ops.collective.groups import find_group
from npusim.ops.limits import page
from npusim.ops.registry import operator
from npusim.ops.workers.context import ALIGNMENT, READY
from npusim.rules.proof import Proof
from npusim.rules.rule import Rule
from npusim.target.chips import Family
from npusim.target.errors import require

_WORD = 4
_HEADER = 2  # words before a micro-batch's experts: its flag and its layer
_DYNAMIC = 2
_MASK_ORDER = Rule(
    "npu_attention_to_ffn.mask_order",
    "In the `active_mask` of `npu_attention_to_ffn`, every True must come before the first False",
    "Move the active tokens to the front.",
    page("npu_attention_to_ffn"),
    reads_values=True,
    proof=Proof("sample(npu_attention_to_ffn, active_mask=bools([<<[False, True]|[True, False]>>]))", ranks=2),
)
_OPTIONS: dict[str, Any] = {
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
    fits = len(found) == len(sizes) and min(found) > 0 and all(size in (None, n) for size, n in zip(sizes, found))
    require(fits, f"{name} must be the positive sizes {str(list(sizes)).replace('None', '*')}, but is {found}")


def _find_window(group: str, world_size: int, x: Tensor) -> tuple[Window | None, int]:
    """The group's window, or None if there are no values to write, and this rank."""
    found = find_group(group, world_size, x)
    window = registered(found.window) if has_values(x) or is_outlining() else None
    return window if has_values(x) else None, found.rank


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
    shapes="""x[1,T,H] session_id[1] micro_batch_id[1] layer_id[1] expert_ids[1,T,_] expert_rank_table[L,E,_+]
    scales[L,E,H] active_mask[1,T]""",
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
    require_choice("quant_mode", quant_mode, 0, _DYNAMIC)
    require_choice("sync_flag", sync_flag, 0, 1)
    (_, tokens, hidden), (layers, experts, _) = x.shape, expert_rank_table.shape
    require_range("moe_expert_num", moe_expert_num, 1, experts)
    require_absent("with quant_mode=0", scales=None if quant_mode else scales)
    selected = expert_ids.shape[2] + experts - moe_expert_num
    slots = tokens * selected
    _require_sizes("ffn_token_data_shape", ffn_token_data_shape, None, None, tokens, selected, None)
    sessions, batches, _, _, width = ffn_token_data_shape
    _require_sizes("ffn_token_info_table_shape", ffn_token_info_table_shape, sessions, batches, _HEADER + slots)
    _require_sizes("attn_token_info_table_shape", attn_token_info_table_shape, batches, tokens, selected)
    require_range("ffn_start_rank_id", ffn_start_rank_id, 0, sessions)
    length = round_up(hidden, 32) + _WORD if quant_mode else hidden
    require(length <= width, f"a token takes {length} elements, but ffn_token_data_shape ends in {width}")
    window, own_rank = _find_window(group, world_size, x)
    if not window:
        return

    require_within("session_id", session_id, 0, sessions)
    require_within("micro_batch_id", micro_batch_id, 0, batches)
    require_within("layer_id", layer_id, 0, layers)
    session, batch, layer = int(session_id), int(micro_batch_id), int(layer_id)
    active = torch.ones(tokens, dtype=torch.bool) if active_mask is None else active_mask[0].bool()
    _MASK_ORDER.require(not (active[1:] & ~active[:-1]).any(), "active_mask has a True after a False")
    require_within("expert_ids", expert_ids[0, active], 0, moe_expert_num)
    chosen = torch.cat((expert_ids[0], torch.arange(moe_expert_num, experts).expand(tokens, -1)), 1)[active].flatten()
    rows = x[0, active].repeat_interleave(selected, 0)
    rows = rows if scales is None else rows * scales[layer, chosen].float()
    rows = _with_scale(rows) if quant_mode else rows

    entry, places = session * batches + batch, torch.arange(slots).view(tokens, selected)
    header, start = entry * (_HEADER + slots), _data_start(ffn_token_info_table_shape)
    workers = range(ffn_start_rank_id, ffn_start_rank_id + world_size - sessions)
    writes: dict[int, list[Write]] = {rank: [] for rank in workers}
    hosts = _hosts(expert_rank_table[layer], chosen, session)
    for slot, rank, number, record in zip(places[active].flatten().tolist(), *hosts, _records(rows)):
        require_values(rank in workers, f"expert_rank_table names rank {rank}, but the experts are on {list(workers)}")
        offset = start + (entry * slots + slot) * width * rows.itemsize
        writes[rank] += [(offset, record), _words(header + _HEADER + slot, number)]
    for rank, theirs in writes.items():
        if theirs or not sync_flag:
            window.write(rank, [*theirs, _words(header, READY, layer)], unless_busy=header * _WORD)
    if idle := places[~active].flatten().tolist():  # no expert will answer for these, so they count as answered
        window.write(own_rank, [_words(batch * slots + slot, READY) for slot in idle])


@operator(
    """npu::npu_ffn_to_attention(Tensor x, Tensor session_ids, Tensor micro_batch_ids, Tensor token_ids,
    Tensor expert_offsets, Tensor actual_token_num, str group, int world_size, int[] token_info_table_shape,
    int[] token_data_shape, *, Tensor? attn_rank_table=None) -> ()""",
    shapes="""x[R,_] session_ids[R] micro_batch_ids[R] token_ids[R] expert_offsets[R] actual_token_num[1]
    attn_rank_table[_]""",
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
    _require_sizes("token_data_shape", token_data_shape, None, None, None, None)
    batches, tokens, selected, width = token_data_shape
    _require_sizes("token_info_table_shape", token_info_table_shape, batches, tokens, selected)
    require(x.shape[1] <= width, f"a token takes {x.shape[1]} elements, but token_data_shape ends in {width}")
    if not (window := _find_window(group, world_size, x)[0]):
        return
    require_within("actual_token_num", actual_token_num, 0, len(x) + 1)
    count, start = int(actual_token_num), _data_start(token_info_table_shape)
    ranks = torch.arange(world_size) if attn_rank_table is None else attn_rank_table
    for name, values, limit in (
        ("session_ids", session_ids, len(ranks)),
        ("micro_batch_ids", micro_batch_ids, batches),
        ("token_ids", token_ids, tokens),
        ("expert_offsets", expert_offsets, selected),
    ):
        require_within(name, values[:count], 0, limit)

    require_within("attn_rank_table", homes := ranks[session_ids[:count]], 0, world_size)
    slots = ((micro_batch_ids.long() * tokens + token_ids) * selected + expert_offsets).tolist()
    writes: dict[int, list[Write]] = defaultdict(list)
    for rank, slot, record in zip(homes.tolist(), slots, _records(x[:count])):
        writes[rank] += [(start + slot * width * x.itemsize, record), _words(slot, READY)]
    for rank, theirs in writes.items():
        window.write(rank, theirs)
