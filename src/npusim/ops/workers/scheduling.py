"""The operators that wait for a window to fill, and those that then read it."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from npusim.hccl.window import arrives
from npusim.numerics.preconditions import (
    has_values,
    require_choice,
    require_range,
    require_values,
    require_within,
)
from npusim.ops.registry import operator
from npusim.ops.workers.context import NO_EXPERT, READY, TABLES, Context
from npusim.target.errors import require

_WAITING = "It waits for data only while a group has a window open, and then for the group's timeout."
_MASKED_FROM = 1_000_000  # an expert's number from here up marks an unused slot
_TOKEN_DTYPES = (torch.float16, torch.bfloat16, torch.int8)


def _context(name: str, tensor: Tensor) -> Context | None:
    """None in a call without values."""
    Context.require_room(name, tensor)
    return Context.over(tensor) if has_values(tensor) else None


def _require_arrival(arrived: Callable[[], object], what: str) -> None:
    advice = "Write it before this call, or have another rank send it to a registered window within the group's timeout"
    require_values(arrives(arrived), f"{what} has not arrived. {advice}")


def _receive(context: Context, group_size: int) -> list[Tensor]:
    """Take one complete micro-batch from each group of sessions that has one. The results are the `TABLES`."""
    descriptors = context.descriptors()

    def complete() -> Tensor:
        return (descriptors[..., 0] == READY).unflatten(0, (-1, group_size)).all(1)

    turn = 0
    if group_size == context.session_num:  # sessions that all wait for each other take the micro-batches in order
        turn = context.polling_index
        require_values(turn < context.micro_batch_num, f"polling_index must be below micro_batch_num, but is {turn}")
        _require_arrival(lambda: complete()[0, turn], f"micro-batch {turn} of every session")
        context.polling_index = (turn + 1) % context.micro_batch_num
    _require_arrival(lambda: complete().any(), "a micro-batch of a whole group of sessions")
    ready = complete()
    ready[:, :turn] = False
    sessions, batches = (ready & (ready.cumsum(1) == 1)).repeat_interleave(group_size, 0).nonzero().T
    taken = descriptors[sessions, batches]
    descriptors[sessions, batches, 0] = 0
    descriptors[sessions, batches, 2:] = NO_EXPERT
    return [taken[:, 1], sessions, batches, taken[:, 2:]]


def _tables(context: Context, count: int, names: tuple[str, ...] = TABLES) -> list[Tensor]:
    return [context.view(name, count, *[context.slots] * (name == "expert_ids")) for name in names]


@operator(
    "npu::ffn_worker_scheduler_(Tensor(a!) self, *, int sync_group_size=1, int execute_mode=0) -> Tensor(a!)",
    in_place=True,
    limits=_WAITING,
)
@operator(
    "npu::ffn_worker_scheduler(Tensor self, *, int sync_group_size=1, int execute_mode=0) -> Tensor", limits=_WAITING
)
def ffn_worker_scheduler(self: Tensor, sync_group_size: int, execute_mode: int) -> Tensor:
    """Move the routing of the micro-batches that have arrived into the context's tables."""
    require_choice("execute_mode", execute_mode, 0)
    require_range("sync_group_size", sync_group_size, 1)
    if not (context := _context("self", result := self.clone())):
        return result
    sessions = context.session_num
    require_values(sessions % sync_group_size == 0, f"sync_group_size must divide {sessions}, but is {sync_group_size}")
    context.out_num = 0
    if context.run_flag:
        for table, found in zip(_tables(context, sessions), _receive(context, sync_group_size)):
            table[: len(found)] = found
            context.out_num = len(found)
    return result


@operator("npu::attention_worker_scheduler_(Tensor(a!) self) -> Tensor(a!)", in_place=True, limits=_WAITING)
@operator("npu::attention_worker_scheduler(Tensor self) -> Tensor", limits=_WAITING)
def attention_worker_scheduler(self: Tensor) -> Tensor:
    """Move on to the next micro-batch, once all its experts have answered."""
    context = _context("self", result := self.clone())
    if context and context.run_flag:
        context.micro_batch_id = (context.micro_batch_id + 1) % context.micro_batch_num
        flags = context.attention_flags()[context.micro_batch_id]
        _require_arrival(lambda: (flags == READY).all(), f"micro-batch {context.micro_batch_id}")
        flags.zero_()
    return result


@operator(
    """npu::npu_ffn_worker_batching(Tensor schedule_context, int expert_num, int[4] max_out_shape, *,
    int token_dtype=0, int need_schedule=0, int layer_num=0)
    -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)""",
    shapes="max_out_shape[4]",
    writes=("schedule_context",),
    limits=_WAITING,
)
def npu_ffn_worker_batching(
    schedule_context: Tensor, expert_num: int, max_out_shape: list[int], token_dtype: int, need_schedule: int
) -> tuple[Tensor, ...]:
    """The window's tokens sorted by expert, each expert's count, and where each token came from."""
    require_range("expert_num", expert_num, 1)
    require_range("max_out_shape", max_out_shape, 1)
    require_choice("token_dtype", token_dtype, 0, 1, 2)
    require_choice("need_schedule", need_schedule, 0, 1)
    rows, zeros = math.prod(max_out_shape[:3]), schedule_context.new_zeros
    require(rows * max_out_shape[3] < 1 << 62, f"max_out_shape is too large for any tensor: {max_out_shape}")
    y, scales = zeros(rows, max_out_shape[3], dtype=_TOKEN_DTYPES[token_dtype]), zeros(rows, dtype=torch.float32)
    groups, total = zeros(expert_num, 2, dtype=torch.int64), zeros(1, dtype=torch.int64)
    origins = [zeros(rows, dtype=torch.int32) for _ in range(4)]
    if not (context := _context("schedule_context", schedule_context)):
        return y, groups, *origins, scales, total
    pitch, width = context.attn_to_ffn_token_size, y.shape[1] * y.element_size()
    needed = width + 4 * (y.dtype == torch.int8)
    require_values(needed <= pitch, f"max_out_shape needs {needed} bytes, but attn_to_ffn_token_size is {pitch}")
    counts = context.session_num, context.micro_batch_num
    window = context.view("ffn_token_data", *counts, context.slots, pitch, dtype=torch.int8)
    sessions, batches, experts = (
        _receive(context, context.session_num)[1:] if need_schedule else _tables(context, context.out_num, TABLES[1:])
    )
    require_within("session_ids", sessions, 0, counts[0])
    require_within("micro_batch_ids", batches, 0, counts[1])

    experts, order = experts.flatten().sort(stable=True)
    order, experts = order[experts < _MASKED_FROM], experts[experts < _MASKED_FROM]
    require_within("the tokens' experts, by expert_num,", experts, 0, expert_num)
    require_values(len(order) <= len(y), f"max_out_shape has room for {len(y)} tokens, but there are {len(order)}")
    entry, slot, selected = order // context.slots, order % context.slots, context.selected_expert_num
    records = window[sessions[entry], batches[entry], slot]
    used = slice(len(order))
    y.view(torch.int8)[used] = records[:, :width]
    if y.dtype == torch.int8:
        scales[:, None].view(torch.int8)[used] = records[:, width:needed]
    for origin, values in zip(origins, (sessions[entry], batches[entry], slot // selected, slot % selected)):
        origin[used] = values
    runs = torch.stack(experts.long().unique_consecutive(return_counts=True), 1)
    groups[: len(runs)] = runs
    return y, groups, *origins, scales, total.fill_(len(order))


@operator(
    """npu::npu_attention_worker_combine(Tensor schedule_context, Tensor expert_scales, Tensor layer_id,
    int hidden_size, *, int token_dtype=0, int need_schedule=0) -> (Tensor, Tensor)""",
    shapes="expert_scales[_,_] layer_id[1]",
)
def npu_attention_worker_combine(
    schedule_context: Tensor, expert_scales: Tensor, layer_id: Tensor, hidden_size: int, token_dtype: int
) -> tuple[Tensor, Tensor]:
    """The weighted answers of each token's routed experts plus that of the shared one, and the next layer's number."""
    require_range("hidden_size", hidden_size, 1)
    dtype = torch.bfloat16 if token_dtype == 1 else torch.float16  # as upstream, whatever else it is
    y, next_layer = expert_scales.new_empty(expert_scales.shape[0], hidden_size, dtype=dtype), layer_id.int() + 1
    if not (context := _context("schedule_context", schedule_context)):
        return y, next_layer
    batch, batches = context.micro_batch_id, context.micro_batch_num
    shape, found = (context.micro_batch_size, context.selected_expert_num), list(expert_scales.shape)
    require_values(found == (wanted := [shape[0], shape[1] - 1]), f"expert_scales must be {wanted}, but is {found}")
    require_values(batch < batches, f"micro_batch_id must be below {batches}, but is {batch}")
    answers = context.view("attention_token_data", batches, *shape, hidden_size, dtype=y.dtype)[batch].float()
    return y.copy_((answers[:, :-1] * expert_scales[..., None]).sum(1) + answers[:, -1]), next_layer
