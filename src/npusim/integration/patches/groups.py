"""The changes to process groups, pipelines and DTensor. They wait for their first use, so others pay nothing."""

import importlib
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from npusim.device import compat
from npusim.hccl import bypass
from npusim.hccl.backend import backend_of
from npusim.integration.imports import when_imported
from npusim.integration.patches import wrap

_COLLECTIVES = (
    *("allreduce", "allreduce_coalesced", "reduce", "broadcast", "gather", "scatter", "barrier", "send", "recv"),
    *("allgather", "_allgather_base", "allgather_into_tensor_coalesced"),
    *("reduce_scatter", "_reduce_scatter_base", "reduce_scatter_tensor_coalesced", "alltoall", "alltoall_base"),
    # Newer names, where torch has them.
    *("all_gather_single", "all_gather_single_coalesced", "all_to_all_single"),
    *("reduce_scatter_single", "reduce_scatter_single_coalesced"),
)


def _for_npu_device(original: Callable[..., Any], group: dist.ProcessGroup, device: torch.device) -> Any:
    """C++ would call the Gloo base class, which cannot coalesce."""
    hccl = backend_of(group) if torch.device(device).type == "npu" else None
    return getattr(hccl, original.__name__)() if hccl else original(group, device)


def _also_on_backend(original: Callable[..., Any], group: dist.ProcessGroup, *args: Any, **kwargs: Any) -> Any:
    """C++ does not call a Python backend's overrides."""
    if hccl := backend_of(group):
        getattr(hccl, original.__name__)(*args, **kwargs)
    return original(group, *args, **kwargs)


def _from_backend(original: Callable[..., Any], group: dist.ProcessGroup) -> Any:
    """C++ answers only for the backends built into torch."""
    hccl = backend_of(group)
    return getattr(hccl, original.__name__)() if hccl else original(group)


def _all_gather_backward(original: Callable[..., Any], ctx: Any, grad: Tensor) -> Any:
    """torch's backward refuses every backend that it does not list."""
    if not (hccl := backend_of(ctx.group or dist.distributed_c10d._get_default_group())):
        return original(ctx, grad)
    share = grad.new_empty(len(grad) // hccl.size(), *grad.shape[1:])
    dist.reduce_scatter(share, list(grad.contiguous().chunk(hccl.size())), group=ctx.group)
    return None, share, None


def _matching_greetings(original: Callable[..., list[dist.P2POp]], stage: Any) -> list[dist.P2POp]:
    """To open their channels, older releases' pipeline stages send an int64 and receive a float32."""
    transfers = original(stage)
    for transfer in transfers:
        transfer.tensor = transfer.tensor.float() if transfer.tensor.is_npu else transfer.tensor  # type: ignore[attr-defined]
    return transfers


def _fork_npu_generators(original: Callable[..., Any], devices: Any = None, *args: Any, **kwargs: Any) -> Any:
    """The schedules of 2.12 name their devices but not the type, which is then taken to be CUDA."""
    if isinstance(devices, list) and any(getattr(device, "type", "") == "npu" for device in devices) and len(args) < 4:
        kwargs.setdefault("device_type", "npu")
    return original(devices, *args, **kwargs)


def _mend_pipeline_stages(module: Any) -> None:
    wrap(torch.random, "fork_rng", _fork_npu_generators)
    wrap(module._PipelineStageBase, "_get_init_p2p_neighbors_ops", _matching_greetings)


def apply_for_hccl() -> None:
    wrap(importlib.import_module("torch.distributed.nn.functional")._AllGatherBase, "backward", _all_gather_backward)
    if compat.PIPELINES_NEED_MENDING:
        when_imported("torch.distributed.pipelining.stage", _mend_pipeline_stages)
    wrappers: dict[tuple[str, ...], Callable[..., Any]] = {
        _COLLECTIVES: bypass.call,
        ("_start_coalescing", "_end_coalescing"): _for_npu_device,
        ("shutdown", "abort", "set_timeout"): _also_on_backend,
        ("_get_sequence_number_for_group",): _from_backend,
    }
    for names, wrapper in wrappers.items():
        for name in names:
            if hasattr(dist.ProcessGroup, name):
                wrap(dist.ProcessGroup, name, wrapper)


def apply_to_dtensor(dtensor: Any, handlers: dict[Any, Callable[..., Any]]) -> None:
    """Sharding strategies, the public way, cannot change an argument such as the number of heads."""
    table = dtensor._op_dispatcher._custom_op_handlers
    table.update(handlers)
    if compat.DTENSORS_CANNOT_DETACH:  # redistributing under `no_grad` calls this. Autograd does its work
        table[torch.ops.aten.detach_.default] = lambda operator, args, kwargs: args[0]


def apply_to_fsdp_tests(helpers: Any) -> None:
    """PyTorch's test helpers choose these three at import, among the devices that they know."""
    vars(helpers).update(DEVICE_TYPE="npu", DISTRIBUTED_BACKEND="hccl", DEVICE_COUNT=torch.accelerator.device_count())
