"""Changes to `torch.distributed`, for what a backend written in Python has no hook for. The first group makes them."""

import functools
import sys
import threading
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from npusim.hccl.backend import backend_of
from npusim.hccl.rules import require
from npusim.hccl.work import Work

Method = Callable[..., Any]

_COLLECTIVES = (
    *("allreduce", "allreduce_coalesced", "reduce", "broadcast", "gather", "scatter", "barrier", "send", "recv"),
    *("allgather", "_allgather_base", "allgather_into_tensor_coalesced"),
    *("reduce_scatter", "_reduce_scatter_base", "reduce_scatter_tensor_coalesced", "alltoall", "alltoall_base"),
    # Newer names, where torch has them.
    *("all_gather_single", "all_gather_single_coalesced", "all_to_all_single"),
    *("reduce_scatter_single", "reduce_scatter_single_coalesced"),
)


class _Call(threading.local):
    """The Python call in progress on this thread, if any."""

    arguments: tuple[Any, ...] = ()
    work: Work | None = None


_call = _Call()


def current_reduce_op() -> dist.ReduceOp:
    candidates = (getattr(argument, "reduceOp", argument) for argument in _call.arguments)
    ops = [op for op in candidates if type(op) is dist.ReduceOp]
    require(ops, "PREMUL_SUM needs its factor: make the op with torch_npu.distributed._make_hccl_premul_sum")
    return ops[0]


def hand_back(work: Work) -> None:
    if _call.arguments:
        _call.work = work


def _beside_the_dispatcher(original: Method) -> Method:
    """Pass two things that the dispatcher loses: PREMUL_SUM's factor, and a `Work` with errors and timeouts."""

    def method(*args: Any, **kwargs: Any) -> Any:
        _call.arguments = (*args, *kwargs.values())
        try:
            plain = original(*args, **kwargs)
            return _call.work or plain
        finally:
            _call.arguments, _call.work = (), None

    return method


def _for_npu_device(original: Method) -> Method:
    """C++ would call the Gloo base class, which cannot coalesce."""

    def method(group: dist.ProcessGroup, device: torch.device) -> Any:
        hccl = backend_of(group) if torch.device(device).type == "npu" else None
        return getattr(hccl, original.__name__)() if hccl else original(group, device)

    return method


def _also_on_backend(original: Method) -> Method:
    """C++ does not call a Python backend's overrides."""

    def method(group: dist.ProcessGroup, *args: Any, **kwargs: Any) -> Any:
        if hccl := backend_of(group):
            getattr(hccl, original.__name__)(*args, **kwargs)
        return original(group, *args, **kwargs)

    return method


def _from_backend(original: Method) -> Method:
    """C++ answers only for the backends built into torch."""

    def method(group: dist.ProcessGroup) -> Any:
        hccl = backend_of(group)
        return getattr(hccl, original.__name__)() if hccl else original(group)

    return method


def _differentiate_all_gather() -> None:
    """Torch's backward refuses every backend that it does not list."""
    from torch.distributed.nn.functional import _AllGatherBase

    original = _AllGatherBase.backward

    def backward(ctx: Any, grad: torch.Tensor) -> Any:
        if dist.get_backend(ctx.group) != "hccl":
            return original(ctx, grad)
        share = grad.new_empty(len(grad) // dist.get_world_size(ctx.group), *grad.shape[1:])
        dist.reduce_scatter(share, list(grad.chunk(dist.get_world_size(ctx.group))), group=ctx.group)
        return None, share, None

    _AllGatherBase.backward = staticmethod(backward)  # type: ignore[method-assign, assignment]


def _scale_gradients_on_npu() -> None:
    """FSDP's scaler defaults to `cuda`, and without it switches itself off. FSDP is too slow to import unasked."""
    if module := sys.modules.get("torch.distributed.fsdp.sharded_grad_scaler"):
        constructor = module.ShardedGradScaler.__init__
        constructor.__defaults__ = ("npu", *constructor.__defaults__[1:])


def install() -> None:
    _differentiate_all_gather()
    _scale_gradients_on_npu()
    for names, wrap in (
        (_COLLECTIVES, _beside_the_dispatcher),
        (("_start_coalescing", "_end_coalescing"), _for_npu_device),
        (("shutdown", "abort", "set_timeout"), _also_on_backend),
        (("_get_sequence_number_for_group",), _from_backend),
    ):
        for name in names:
            if original := getattr(dist.ProcessGroup, name, None):
                setattr(dist.ProcessGroup, name, functools.wraps(original)(wrap(original)))
