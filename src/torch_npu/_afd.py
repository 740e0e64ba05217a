"""The host's side of attention and experts on separate workers: it lays out a window and makes its context."""

import ctypes

import torch
from torch import Tensor

from npusim.ops.workers.context import ALIGNMENT, NO_EXPERT, SIZES, TABLES, Buffer, Context
from npusim.target.errors import require

__all__ = ["create_schedule_context_holder"]

attention_worker_scheduler = torch.ops.npu.attention_worker_scheduler
attention_worker_scheduler_ = torch.ops.npu.attention_worker_scheduler_
ffn_worker_scheduler = torch.ops.npu.ffn_worker_scheduler
ffn_worker_scheduler_ = torch.ops.npu.ffn_worker_scheduler_


class ScheduleContextHolder:
    """Owns a context and the tables that it points to."""

    def __init__(self, context: Context, tables: list[Tensor]) -> None:
        self._tensor, self._tables = torch.frombuffer(context, dtype=torch.int8).to("npu"), tables

    def get_schedule_context_tensor(self) -> Tensor:
        return self._tensor

    def stop_schedule(self) -> None:
        self._tensor.narrow(0, Context.run_flag.offset, Context.run_flag.size).zero_()

    def get_schedule_context_info(self) -> str:
        context, entries = Context.over(self._tensor.cpu()), []
        for name, *_ in Context._fields_:
            value = getattr(context, name)
            if isinstance(value, int):
                entries.append(f"{name}={value}")
            elif isinstance(value, Buffer) and value.address:
                entries.append(f"{name}_buf={value.address}, {name}_buf_size={value.size}")
        return f"schedule context: {', '.join(entries)}"


def _divide_window(context: Context, side: str, address: int, size: int, info_words: int) -> None:
    """The tokens' flags come first, and their data fills the rest."""
    info = info_words * ctypes.sizeof(ctypes.c_int32)
    start = -(-info // ALIGNMENT) * ALIGNMENT
    require(size > start, f"{side}_window_size must exceed the {start} bytes of its flags, but is {size}")
    setattr(context, f"{side}_token_info", Buffer(address, info))
    setattr(context, f"{side}_token_data", Buffer(address + start, size - start))


def create_schedule_context_holder(
    schedule_mode: int,
    session_num: int,
    micro_batch_num: int,
    micro_batch_size: int,
    selected_expert_num: int,
    expert_num: int,
    attn_to_ffn_token_size: int,
    ffn_to_attn_token_size: int,
    ffn_window: int = 0,
    ffn_window_size: int = 0,
    attention_window: int = 0,
    attention_window_size: int = 0,
) -> ScheduleContextHolder:
    """Mode 0 is an expert worker and mode 1 an attention worker. A window is the `data_ptr()` of a live tensor."""
    counts = session_num, micro_batch_num, micro_batch_size, selected_expert_num, expert_num
    pitches = attn_to_ffn_token_size, ffn_to_attn_token_size
    require(schedule_mode in (0, 1), f"schedule_mode must be 0 or 1, but is {schedule_mode}")
    for name, value in zip(SIZES, (*counts, *pitches)):
        unit, least = (ALIGNMENT, 0) if name.endswith("token_size") else (1, 1)
        require(least <= value < 2**32, f"{name} must lie in [{least}, 2**32), but is {value}")
        require(value % unit == 0, f"{name} must be a multiple of {unit}, but is {value}")
    context = Context(*counts, *pitches, schedule_mode, run_flag=1)

    if schedule_mode == 1:
        _divide_window(context, "attention", attention_window, attention_window_size, micro_batch_num * context.slots)
        context.attention_flags().zero_()
        context.micro_batch_id = micro_batch_num - 1  # so that the next is the first
        return ScheduleContextHolder(context, [])
    _divide_window(context, "ffn", ffn_window, ffn_window_size, session_num * micro_batch_num * (2 + context.slots))
    context.descriptors().fill_(NO_EXPERT)[..., :2] = 0
    tables = [torch.zeros(session_num, width, dtype=torch.int32, device="npu") for width in (1, 1, 1, context.slots)]
    for name, table in zip(TABLES, tables):
        setattr(context, name, Buffer(table.data_ptr(), table.nbytes))
    return ScheduleContextHolder(context, tables)
