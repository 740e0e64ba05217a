"""Samples of the workers' operators. None takes anything out of its window, so each can be repeated."""

import weakref

import torch
from torch import Tensor

from npusim.ops.samples import Calls, call, listed, samples, scales
from npusim.ops.workers.context import TABLES, Buffer, Context

_PITCH = 512
_memory: "weakref.WeakValueDictionary[int, Tensor]" = weakref.WeakValueDictionary()


def _context(run_flag: int = 1) -> Tensor:
    """One session with one micro-batch, of two tokens that each select two experts. The tables hold zeros."""
    if (memory := _memory.get(0)) is None:
        memory = _memory[0] = torch.cat((torch.zeros(_PITCH), torch.arange(4 * _PITCH) % 61)).to("npu", torch.int8)
    context = Context(1, 1, 2, 2, 4, _PITCH, _PITCH, run_flag=run_flag, out_num=1)
    for name in TABLES:
        setattr(context, name, Buffer(memory.data_ptr(), _PITCH))
    context.ffn_token_data = context.attention_token_data = Buffer(memory.data_ptr() + _PITCH, 4 * _PITCH)
    tensor = torch.frombuffer(context, dtype=torch.int8).to("npu")
    tensor.memory = memory  # type: ignore[attr-defined]  # the context holds only its address
    return tensor


@samples("ffn_worker_scheduler", "ffn_worker_scheduler_", "attention_worker_scheduler", "attention_worker_scheduler_")
def _stopped_scheduler() -> Calls:
    yield call(_context(run_flag=0))


@samples("npu_ffn_worker_batching")
def _batching() -> Calls:
    yield call(_context(), 4, [1, 2, 2, 8])
    yield call(_context(), 4, [1, 2, 2, 8], token_dtype=2)


@samples("npu_attention_worker_combine")
def _combine() -> Calls:
    yield call(_context(), scales(2, 1), listed([3]), 8)
