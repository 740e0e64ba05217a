"""The operators that wait for a window to fill, and those that then read it."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from npusim.hccl.window import arrives
from npusim.numerics.preconditions import require_choice, require_shape, require_within
from npusim.ops.bodies import like_self
from npusim.ops.registry import operator
from npusim.ops.workers.context import NO_EXPERT, READY, TABLES, Context
from npusim.target.errors import require

_WAITING = "It waits for data only while a group has a window open, and then for the group's timeout."
_MASKED_FROM = 1_000_000  # an expert's number from here up marks an unused slot
_TOKEN_DTYPES = (torch.float16, torch.bfloat16, torch.int8)


def _require_arrival(arrived: Callable[[], object], what: str) -> None:
    cure = "Write it before this call, or have another rank send it to a registered window within the group's timeout"
    require(arrives(arrived), f"{what} has not arrived. {cure}")


def _receive(context: Context, group_size: int) -> list[Tensor]:
    """Take one complete micro-batch from each group of sessions that has one. The results are the `TABLES`."""
    descriptors = context.descriptors()

    def complete() -> Tensor:
        return (descriptors[..., 0] == READY).unflatten(0, (-1, group_size)).all(1)

    turn = 0
    if (
        group_size == context.session_num
    ):  # sessions that all wait for each other keep to the order of the micro-batches
        turn = context.polling_index
        require(turn < context.micro_batch_num, f"polling_index must be below micro_batch_num, but is {turn}")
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
    shape=like_self,
    in_place=True,
    limits=_WAITING,
)
@operator(
    "npu::ffn_worker_scheduler(Tensor self, *, int sync_group_size=1, int execute_mode=0) -> Tensor",
    shape=like_self,
    limits=_WAITING,
)
def ffn_worker_scheduler(self: Tensor, sync_group_size: int, execute_mode: int) -> Tensor:
    """Move the routing of the micro-batches that have arrived into the context's tables."""
    require_choice("execute_mode", execute_mode, 0)
    context = Context.over(result := self.clone())
    require(
        sync_group_size > 0 and context.session_num % sync_group_size == 0,
        f"sync_group_size must divide the {context.session_num} sessions, but is {sync_group_size}",
    )
    context.out_num = 0
    if context.run_flag:
        for table, found in zip(_tables(context, context.session_num), _receive(context, sync_group_size)):
            table[: len(found)] = found
            context.out_num = len(found)
    return result


@operator(
    "npu::attention_worker_scheduler_(Tensor(a!) self) -> Tensor(a!)",
    shape=like_self,
    in_place=True,
    limits=_WAITING,
)
@operator("npu::attention_worker_scheduler(Tensor self) -> Tensor", shape=like_self, limits=_WAITING)
def attention_worker_scheduler(self: Tensor) -> Tensor:
    """Move on to the next micro-batch, once all its experts have answered."""
    context = Context.over(result := self.clone())
    if context.run_flag:
        context.micro_batch_id = (context.micro_batch_id + 1) % context.micro_batch_num
        flags = context.attention_flags()[context.micro_batch_id]
        _require_arrival(lambda: (flags == READY).all(), f"micro-batch {context.micro_batch_id}")
        flags.zero_()
    return result


def _batches(schedule_context: Tensor, expert_num: int, max_out_shape: list[int], token_dtype: int) -> list[Tensor]:
    require(expert_num > 0, f"expert_num must be positive, but is {expert_num}")
    require(
        len(max_out_shape) == 4 and min(max_out_shape) > 0,
        f"max_out_shape must be 4 positive sizes, but is {max_out_shape}",
    )
    require_choice("token_dtype", token_dtype, 0, 1, 2)
    rows = math.prod(max_out_shape[:3])
    shapes = [[rows, max_out_shape[3]], [expert_num, 2], *[[rows]] * 5, [1]]
    dtypes = _TOKEN_DTYPES[token_dtype], torch.int64, *[torch.int32] * 4, torch.float32, torch.int64
    return [schedule_context.new_zeros(shape, dtype=dtype) for shape, dtype in zip(shapes, dtypes)]


@operator(
    """npu::npu_ffn_worker_batching(Tensor schedule_context, int expert_num, int[4] max_out_shape, *,
    int token_dtype=0, int need_schedule=0, int layer_num=0)
    -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)""",
    shape=_batches,
    writes=("schedule_context",),
    limits=_WAITING,
)
def npu_ffn_worker_batching(
    schedule_context: Tensor, expert_num: int, max_out_shape: list[int], token_dtype: int, need_schedule: int
) -> tuple[Tensor, ...]:
    """The window's tokens sorted by expert, each expert's count, and where each token came from."""
    y, groups, *origins, scales, total = _batches(schedule_context, expert_num, max_out_shape, token_dtype)
    require_choice("need_schedule", need_schedule, 0, 1)
    context, width = Context.over(schedule_context), y.shape[1] * y.element_size()
    pitch, needed = context.attn_to_ffn_token_size, width + 4 * (y.dtype == torch.int8)
    require(needed <= pitch, f"a token takes {needed} bytes, but attn_to_ffn_token_size is {pitch}")
    counts = context.session_num, context.micro_batch_num
    window = context.view("ffn_token_data", *counts, context.slots, pitch, dtype=torch.int8)
    sessions, batches, experts = (
        _receive(context, context.session_num)[1:] if need_schedule else _tables(context, context.out_num, TABLES[1:])
    )
    require_within("session_ids", sessions, 0, counts[0])
    require_within("micro_batch_ids", batches, 0, counts[1])

    experts, order = experts.flatten().sort(stable=True)
    order, experts = order[experts < _MASKED_FROM], experts[experts < _MASKED_FROM]
    require_within("the tokens' experts", experts, 0, expert_num)
    require(len(order) <= len(y), f"max_out_shape has room for {len(y)} tokens, but there are {len(order)}")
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


def _combined(expert_scales: Tensor, layer_id: Tensor, hidden_size: int, token_dtype: int) -> tuple[Tensor, Tensor]:
    require(hidden_size > 0, f"hidden_size must be positive, but is {hidden_size}")
    require_shape("layer_id", layer_id, 1)
    dtype = torch.bfloat16 if token_dtype == 1 else torch.float16
    return expert_scales.new_empty(expert_scales.shape[0], hidden_size, dtype=dtype), layer_id.int() + 1


@operator(
    """npu::npu_attention_worker_combine(Tensor schedule_context, Tensor expert_scales, Tensor layer_id,
    int hidden_size, *, int token_dtype=0, int need_schedule=0) -> (Tensor, Tensor)""",
    shape=_combined,
)
def npu_attention_worker_combine(
    schedule_context: Tensor, expert_scales: Tensor, layer_id: Tensor, hidden_size: int, token_dtype: int
) -> tuple[Tensor, Tensor]:
    """The weighted answers of each token's routed experts plus that of the shared one, and the next layer's number."""
    context = Context.over(schedule_context)
    batch, batches = context.micro_batch_id, context.micro_batch_num
    shape = context.micro_batch_size, context.selected_expert_num
    require_shape("expert_scales", expert_scales, shape[0], shape[1] - 1)
    require(batch < batches, f"micro_batch_id must be below {batches}, but is {batch}")
    y, next_layer = _combined(expert_scales, layer_id, hidden_size, token_dtype)
    answers = context.view("attention_token_data", batches, *shape, hidden_size, dtype=y.dtype)[batch].float()
    return y.copy_((answers[:, :-1] * expert_scales[..., None]).sum(1) + answers[:, -1]), next_layer
