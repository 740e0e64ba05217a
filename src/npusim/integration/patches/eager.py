"""The changes to tensors, modules, optimisers and the profiler."""

import importlib
import weakref
from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler
from types import ModuleType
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
from npusim.hccl import between_cards
from npusim.integration import sharing, weights
from npusim.integration.patches import attention, wrap
from npusim.ops.aten.rules.situations import CHANNELS_LAST
from npusim.rules import scalers
from npusim.rules.modules import DEVICE_INDEX
from npusim.target import machine
from npusim.target.chips import FROM_A2


def _is_real_npu(tensor: Tensor) -> bool:
    """False for fake tensors and wrappers such as DTensor, which have no device memory of their own."""
    return tensor.device.type == "npu" and tensor.layout == torch.strided and bool(native.format_tag(tensor))


def _print_from_host(original: Callable[..., str], tensor: Tensor, indent: int) -> str:
    """Printing casts to float64 and indexes by mask, which would break chip rules on the user's behalf."""
    is_plain = type(tensor) in (Tensor, nn.Parameter) and not torch._is_functional_tensor(tensor)
    return original(tensor.cpu() if is_plain and tensor.device.type == "npu" else tensor, indent)


def _dlpack_device(original: Callable[..., Any], tensor: Tensor) -> tuple[Any, int]:
    """torch looks for the device's name from before the rename."""
    if tensor.device.type == "npu":
        return torch.utils.dlpack.DLDeviceType.kDLExtDev, tensor.get_device()
    return original(tensor)


def _deepcopy_with_format(original: Callable[..., Tensor], tensor: Tensor, memo: dict[int, Any]) -> Tensor:
    """torch copies the storage's bytes, and has no hook for its tag."""
    copy = original(tensor, memo)
    if _is_real_npu(tensor):
        native.set_format_tag(copy, *formats.storage_tag(tensor))
    return copy


# Views of one storage must get one slice, or they would be saved apart.
_unpadded: weakref.WeakValueDictionary[tuple[int, int], torch.UntypedStorage] = weakref.WeakValueDictionary()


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


def _share_between_processes(original: Callable[..., Any], tensor: Tensor) -> Any:
    """torch shares only CPU and CUDA memory."""
    is_dense_npu = tensor.device.type == "npu" and tensor.layout == torch.strided
    return sharing.reduce_npu_tensor(tensor) if is_dense_npu else original(tensor)


def _ends_on_npu(module: nn.Module, device: torch.device | None) -> bool:
    return device.type == "npu" if device else any(each.device.type == "npu" for each in module.parameters())


def _cast_weights_on_to(original: Callable[..., nn.Module], module: nn.Module, *args: Any, **kwargs: Any) -> nn.Module:
    """Upstream gives weights their storage formats here, and a module has no hook for being moved."""
    device, _, _, layout = torch._C._nn._parse_to(*args, **kwargs)
    weights.cast_weight(module, device)
    if layout == torch.channels_last_3d and CHANNELS_LAST.active and _ends_on_npu(module, device):
        del kwargs["memory_format"]  # upstream's `to` gives a layout only to tensors of four dimensions
    return original(module, *args, **kwargs)


def _cast_weights_on_npu(original: Callable[..., nn.Module], module: nn.Module, device: Any = None) -> nn.Module:
    if isinstance(device, (str, torch.device)):
        DEVICE_INDEX.broken(f"device(): argument 'index' (position 2) must be int, not {type(device).__name__}")
    weights.cast_weight(module, torch.device("npu", device) if isinstance(device, int) else device or "npu")
    return original(module, device)


def _foreach_only_from_a2(original: Callable[[], list[str]]) -> list[str]:
    """As upstream: older chips keep weights in internal formats, which the foreach kernels refuse."""
    return [device for device in original() if device != "npu" or machine.chip().family in FROM_A2]


def _is_sharded(scaler: Any) -> bool:
    return any(kind.__name__ == "ShardedGradScaler" for kind in type(scaler).__mro__)


def _shard_scaler_on_npu(
    original: Callable[..., None], scaler: Any, device: str = "cuda", *args: Any, **kwargs: Any
) -> None:
    """FSDP's scaler defaults to `cuda`, and without it switches itself off. FSDP is too slow to import unasked."""
    original(scaler, "npu" if _is_sharded(scaler) and device == "cuda" else device, *args, **kwargs)


def _step_as_upstream(original: Callable[..., Any], scaler: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
    """Upstream replaces FSDP's scaler with a subclass of its own."""
    if scaler._enabled and scaler._device == "npu" and _is_sharded(scaler):
        scalers.check_step(optimizer)
    return original(scaler, optimizer, *args, **kwargs)


def _prepare_for_dtensors(original: Callable[..., None], mesh: DeviceMesh, /, *args: Any, **kwargs: Any) -> None:
    """DTensor is too slow to import unasked, and has no hook for being imported. Every DTensor needs a mesh."""
    original(mesh, *args, **kwargs)
    if mesh.device_type == "npu":
        importlib.import_module("npusim.integration.dtensor").register()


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


def apply(distributed: ModuleType) -> None:
    """`distributed` is `torch_npu.distributed`."""
    wrap(torch._tensor_str, "_tensor_str", _print_from_host)
    wrap(Tensor, "__dlpack_device__", _dlpack_device)
    wrap(Tensor, "__deepcopy__", _deepcopy_with_format)
    wrap(Tensor, "_reduce_ex_internal", _save_without_padding)
    wrap(reductions, "reduce_tensor", _share_between_processes)
    wrap(nn.Module, "to", _cast_weights_on_to)
    wrap(nn.Module, "npu", _cast_weights_on_npu)
    wrap(
        importlib.import_module("torch.optim.optimizer"),
        "_get_foreach_kernels_supported_devices",
        _foreach_only_from_a2,
    )
    wrap(torch.amp.GradScaler, "__init__", _shard_scaler_on_npu)
    wrap(torch.amp.GradScaler, "step", _step_as_upstream)
    wrap(DeviceMesh, "__init__", _prepare_for_dtensors)
    wrap(torch.autograd.profiler.profile, "__init__", _profile_on_host)
    if compat.PARALLEL_APPLY_NEEDS_CUDA:
        for owner in (nn.parallel, importlib.import_module("torch.nn.parallel.data_parallel")):
            wrap(owner, "parallel_apply", _replicas_on_npu)
    attention.apply()
    for kind in (Tensor, nn.Parameter):  # the pickler holds the function from before its patch
        ForkingPickler.register(kind, reductions.reduce_tensor)
    vars(torch._C).update(between_cards.BINDINGS)  # nn.DataParallel calls these, and torch has them only for CUDA

    # Upstream adds these names to torch.
    nn.Module.cast_weight = weights.cast_weight  # type: ignore[attr-defined]
    torch.compiler.npugraph_mark_step_begin = torch.compiler.cudagraph_mark_step_begin  # type: ignore[attr-defined]
    vars(dist).update({name: getattr(distributed, name) for name in ("is_hccl_available", "reinit_process_group")})

    # As upstream, so that a lazy module can move before its first call.
    nn.parameter.UninitializedTensorMixin._allowed_methods.append(Tensor.npu)  # type: ignore[attr-defined]
    # As upstream. Otherwise a checkpointed function that moves CPU inputs to the card would draw other numbers again.
    torch.utils.checkpoint.DefaultDeviceType.set_device_type("npu")
    # The engine makes its device threads at a process's first backward, which may have come before this import.
    torch.autograd.set_multithreading_enabled(False)
