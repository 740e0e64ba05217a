"""Carries two things that the dispatcher loses: PREMUL_SUM's factor, and a `Work` with errors and timeouts."""

import threading
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from npusim.hccl.rules import require
from npusim.hccl.work import Work


class _Call(threading.local):
    """The Python call in progress on this thread, if any."""

    arguments: tuple[Any, ...] = ()
    work: Work | None = None


_call = _Call()


def call(method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    _call.arguments = (*args, *kwargs.values())
    try:
        plain = method(*args, **kwargs)
        return _call.work or plain
    finally:
        _call.arguments, _call.work = (), None


def current_reduce_op() -> dist.ReduceOp:
    candidates = (getattr(argument, "reduceOp", argument) for argument in _call.arguments)
    ops = [op for op in candidates if type(op) is dist.ReduceOp]
    require(ops, "PREMUL_SUM needs its factor: make the op with torch_npu.distributed._make_hccl_premul_sum")
    return ops[0]


def hand_back(work: Work) -> bool:
    """False if the caller is C++, which gets a handle of its own."""
    if _call.arguments:
        _call.work = work
    return bool(_call.arguments)
