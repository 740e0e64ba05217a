"""Every change to torch itself, each where torch has no hook, with the reason.

Those that only a process group needs wait for the first one, in `npusim.hccl.patches`.
"""

import functools
import weakref
from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
import torch.utils.checkpoint
from torch import Tensor, nn
from torch.multiprocessing import reductions

from npusim import formats, sharing, weights
from npusim.core import native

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
    if not _is_real_npu(tensor) or not formats.is_private((tag := formats.tag_of(tensor)).format):
        return rebuild, arguments
    whole = tensor.untyped_storage()
    logical = _unpadded.setdefault((whole.data_ptr(), tag.logical_bytes), whole[: tag.logical_bytes])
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


def apply() -> None:
    for owner, name, wrapper in _wrappers:
        setattr(owner, name, _bound(wrapper, getattr(owner, name)))
    nn.Module.cast_weight = weights.cast_weight  # type: ignore[attr-defined]
    for kind in (Tensor, nn.Parameter):
        ForkingPickler.register(kind, reductions.reduce_tensor)
    torch.utils.checkpoint.DefaultDeviceType.set_device_type("npu")
