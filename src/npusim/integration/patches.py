"""Every change to torch itself, each where torch has no hook, with the reason."""

import functools
import importlib
import weakref
from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
import torch.distributed as dist
import torch.utils.checkpoint
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.multiprocessing import reductions
from torch.utils._pytree import tree_leaves

from npusim.device import compat, formats
from npusim.device.core import native
from npusim.hccl import between_cards, bypass
from npusim.hccl.backend import backend_of
from npusim.integration import sharing, weights
from npusim.integration.imports import when_imported
from npusim.target import machine
from npusim.target.chips import FROM_A2

_wrappers: list[tuple[Any, str, Callable[..., Any]]] = []


def _wraps(owner: Any, name: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """The decorated function will replace `owner.name`, and gets the original as its first argument."""

    def register(wrapper: Callable[..., Any]) -> Callable[..., Any]:
        _wrappers.append((owner, name, wrapper))
        return wrapper

    return register


def _bound(wrapper: Callable[..., Any], original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def patched(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    return patched


def _is_real_npu(tensor: Tensor) -> bool:
    """False for fake tensors and wrappers such as DTensor, which have no device memory of their own."""
    return tensor.device.type == "npu" and tensor.layout == torch.strided and bool(native.format_tag(tensor))


@_wraps(torch._tensor_str, "_tensor_str")
def _print_from_host(original: Callable[..., str], tensor: Tensor, indent: int) -> str:
    """Printing casts to float64 and indexes by mask, which would break chip rules on the user's behalf."""
    is_plain = type(tensor) in (Tensor, nn.Parameter) and not torch._is_functional_tensor(tensor)
    return original(tensor.cpu() if is_plain and tensor.device.type == "npu" else tensor, indent)


@_wraps(Tensor, "__dlpack_device__")
def _dlpack_device(original: Callable[..., Any], tensor: Tensor) -> tuple[Any, int]:
    """torch looks for the device's name from before the rename."""
    if tensor.device.type == "npu":
        return torch.utils.dlpack.DLDeviceType.kDLExtDev, tensor.get_device()
    return original(tensor)


@_wraps(Tensor, "__deepcopy__")
def _deepcopy_with_format(original: Callable[..., Tensor], tensor: Tensor, memo: dict[int, Any]) -> Tensor:
    """torch copies the storage's bytes, and has no hook for its tag."""
    copy = original(tensor, memo)
    if _is_real_npu(tensor):
        native.set_format_tag(copy, *formats.storage_tag(tensor))
    return copy


# Views of one storage must get one slice, or they would be saved apart.
_unpadded: weakref.WeakValueDictionary[tuple[int, int], torch.UntypedStorage] = weakref.WeakValueDictionary()


@_wraps(Tensor, "_reduce_ex_internal")
def _save_without_padding(original: Callable[..., Any], tensor: Tensor, protocol: int) -> Any:
    """Upstream's checkpoints hold logical data, and torch's hook can add only metadata."""
    rebuild, arguments = original(tensor, protocol)
    if not _is_real_npu(tensor) or not formats.is_internal((tag := formats.tag_of(tensor)).format):
        return rebuild, arguments
    whole = tensor.untyped_storage()
    logical: Any = _unpadded.setdefault((whole.data_ptr(), tag.logical_bytes), whole[: tag.logical_bytes])
    if isinstance(arguments[0], torch.TypedStorage):
        logical = torch.TypedStorage(wrap_storage=logical, dtype=tensor.dtype, _internal=True)
    return rebuild, (logical, *arguments[1:])


@_wraps(reductions, "reduce_tensor")
def _share_between_processes(original: Callable[..., Any], tensor: Tensor) -> Any:
    """torch shares only CPU and CUDA memory."""
    is_dense_npu = tensor.device.type == "npu" and tensor.layout == torch.strided
    return sharing.reduce_npu_tensor(tensor) if is_dense_npu else original(tensor)


@_wraps(nn.Module, "to")
def _cast_weights_on_to(original: Callable[..., nn.Module], module: nn.Module, *args: Any, **kwargs: Any) -> nn.Module:
    """Upstream gives weights their storage formats here, and a module has no hook for being moved."""
    weights.cast_weight(module, torch._C._nn._parse_to(*args, **kwargs)[0])
    return original(module, *args, **kwargs)


@_wraps(nn.Module, "npu")
def _cast_weights_on_npu(original: Callable[..., nn.Module], module: nn.Module, device: Any = None) -> nn.Module:
    weights.cast_weight(module, torch.device("npu", device) if isinstance(device, int) else device or "npu")
    return original(module, device)


@_wraps(importlib.import_module("torch.optim.optimizer"), "_get_foreach_kernels_supported_devices")
def _foreach_only_from_a2(original: Callable[[], list[str]]) -> list[str]:
    """As upstream: older chips keep weights in internal formats, which the foreach kernels refuse."""
    return [device for device in original() if device != "npu" or machine.chip().family in FROM_A2]


@_wraps(torch.amp.GradScaler, "__init__")
def _shard_scaler_on_npu(
    original: Callable[..., None], scaler: Any, device: str = "cuda", *args: Any, **kwargs: Any
) -> None:
    """FSDP's scaler defaults to `cuda`, and without it switches itself off. FSDP is too slow to import unasked."""
    is_sharded = any(kind.__name__ == "ShardedGradScaler" for kind in type(scaler).__mro__)
    original(scaler, "npu" if is_sharded and device == "cuda" else device, *args, **kwargs)


@_wraps(DeviceMesh, "__init__")
def _prepare_for_dtensors(original: Callable[..., None], mesh: DeviceMesh, /, *args: Any, **kwargs: Any) -> None:
    """DTensor is too slow to import unasked, and has no hook for being imported. Every DTensor needs a mesh."""
    original(mesh, *args, **kwargs)
    if mesh.device_type == "npu":
        importlib.import_module("npusim.integration.dtensor").register()


@_wraps(torch._TorchCompileInductorWrapper, "__call__")
def _compile_without_inductor(
    original: Callable[..., Any], wrapper: Any, graph: Any, inputs: list[Any], **settings: Any
) -> Any:
    """Inductor has no code generator for the device, so a graph that touches it runs as it was traced."""
    values = tree_leaves([node.meta.get("example_value", node.meta.get("val")) for node in graph.graph.nodes])
    on_npu = any(isinstance(value, Tensor) and value.device.type == "npu" for value in (*inputs, *values))
    return graph.forward if on_npu else original(wrapper, graph, inputs, **settings)


@_wraps(torch._TorchCompileInductorWrapper, "apply_options")
def _with_npu_options(original: Callable[..., None], wrapper: Any, options: dict[str, Any] | None) -> None:
    """Upstream adds options that choose its code generator, and Inductor refuses names that it does not know."""
    theirs = ("npu_backend", "enable_shape_handling", "shape_handling_configs", "shape_handling_dict")
    original(wrapper, {name: value for name, value in (options or {}).items() if name not in theirs})


@_wraps(torch.autograd.profiler.profile, "__init__")
def _profile_on_host(original: Callable[..., None], profiler: Any, *args: Any, **kwargs: Any) -> None:
    """There are no device timers, and without them torch prints a C++ stack trace for every operator."""
    if kwargs.get("use_device") == "npu":
        kwargs.update(use_device=None, use_cpu=True)
    original(profiler, *args, **kwargs)


def _replicas_on_npu(
    original: Callable[..., Any], modules: Any, inputs: Any, kwargs_tup: Any = None, devices: Any = None
) -> Any:
    """Older releases run `nn.DataParallel`'s replicas through `torch.cuda`, whatever their device."""
    if not any(isinstance(leaf, Tensor) and leaf.device.type == "npu" for leaf in tree_leaves((inputs, kwargs_tup))):
        return original(modules, inputs, kwargs_tup, devices)
    return between_cards.run_replicas(modules, inputs, kwargs_tup, devices or [None] * len(modules))


if compat.PARALLEL_APPLY_NEEDS_CUDA:
    for _owner in (nn.parallel, importlib.import_module("torch.nn.parallel.data_parallel")):
        _wraps(_owner, "parallel_apply")(_replicas_on_npu)


def apply() -> None:
    for owner, name, wrapper in _wrappers:
        setattr(owner, name, _bound(wrapper, getattr(owner, name)))
    nn.Module.cast_weight = weights.cast_weight  # type: ignore[attr-defined]
    vars(torch._C).update(between_cards.BINDINGS)  # nn.DataParallel calls these, and torch has them only for CUDA
    for kind in (Tensor, nn.Parameter):
        ForkingPickler.register(kind, reductions.reduce_tensor)
    torch.compiler.npugraph_mark_step_begin = torch.compiler.cudagraph_mark_step_begin  # type: ignore[attr-defined]
    torch.utils.checkpoint.DefaultDeviceType.set_device_type("npu")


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
        transfer.tensor = transfer.tensor.float()
    return transfers


def _fork_npu_generators(original: Callable[..., Any], devices: Any = None, *args: Any, **kwargs: Any) -> Any:
    """The schedules of 2.12 name their devices but not the type, which is then taken to be CUDA."""
    if isinstance(devices, list) and any(getattr(device, "type", "") == "npu" for device in devices) and len(args) < 4:
        kwargs.setdefault("device_type", "npu")
    return original(devices, *args, **kwargs)


def _mend_pipeline_stages(module: Any) -> None:
    torch.random.fork_rng = _bound(_fork_npu_generators, torch.random.fork_rng)
    base = module._PipelineStageBase
    base._get_init_p2p_neighbors_ops = _bound(_matching_greetings, base._get_init_p2p_neighbors_ops)


def apply_for_hccl() -> None:
    """These wait for the first `hccl` group, so that other backends' calls pay nothing for them."""
    from torch.distributed.nn.functional import _AllGatherBase

    _AllGatherBase.backward = staticmethod(_bound(_all_gather_backward, _AllGatherBase.backward))  # type: ignore[method-assign]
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
            if original := getattr(dist.ProcessGroup, name, None):
                setattr(dist.ProcessGroup, name, _bound(wrapper, original))
