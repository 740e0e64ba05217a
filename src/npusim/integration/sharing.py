"""Device tensors between processes. Both sides see the same memory, as they do on a card."""

from typing import Any

import torch
from torch.multiprocessing import reductions

from npusim.device import formats
from npusim.device.core import native
from npusim.rules.notices import warn_once
from npusim.target.errors import require


def reduce_npu_tensor(tensor: torch.Tensor) -> tuple[Any, tuple[Any, ...]]:
    """The first call for a storage moves it to shared memory, which changes its address."""
    require(tensor.is_leaf, "Cowardly refusing to serialize non-leaf tensor which requires_grad. Call detach() first.")
    tag = formats.storage_tag(tensor)
    native.set_format_tag(tensor, *tag)  # gives memory that came from elsewhere a host storage of its own
    host, handle = formats.raw_bytes(tensor).untyped_storage(), None
    if host.nbytes():
        if not host.is_shared() and native.move_to(tensor, torch.UntypedStorage._new_using_filename_cpu(host.nbytes())):
            warn_once(
                "A tensor over borrowed memory was sent to another process, and no longer shares it with its owner."
            )
        host = formats.raw_bytes(tensor).untyped_storage()
        handle = (*host._share_filename_cpu_(), *map(int, tag[:2]), tag.sizes)
        host._shared_incref()  # on the receiver's behalf
    geometry = (type(tensor), tensor.shape, tensor.stride(), tensor.storage_offset())
    storage = (torch.UntypedStorage, tensor.dtype, tensor.get_device(), handle, host.nbytes(), 0)
    return rebuild_npu_tensor, (*geometry, *storage, tensor.requires_grad, None, 0, None, False)


def rebuild_npu_tensor(
    tensor_cls: type[torch.Tensor],
    tensor_size: torch.Size,
    tensor_stride: tuple[int, ...],
    tensor_offset: int,
    storage_cls: type,
    dtype: torch.dtype,
    storage_device: int,
    storage_handle: tuple[Any, ...] | None,
    storage_size_bytes: int,
    storage_offset_bytes: int,
    requires_grad: bool,
    ref_counter_handle: None,
    ref_counter_offset: int,
    event_handle: None,
    event_sync_required: bool,
) -> torch.Tensor:
    """The arguments are in upstream's order, because programs edit the device among them."""
    tensor = torch.empty(0, dtype=dtype, device=torch.device("npu", storage_device))
    if storage_handle is None:
        tensor = tensor.new_empty(tensor_size)
    else:
        key = (storage_handle[1], storage_device)
        storage = reductions.storage_from_cache(torch.UntypedStorage, key)
        if storage is None:
            host = torch.UntypedStorage._new_shared_filename_cpu(*storage_handle[:3])
            flat = torch.empty(0, dtype=torch.uint8, device="cpu").set_(host)
            flat = native.to_device(flat, storage_device)
            native.set_format_tag(flat, *storage_handle[3:])
            storage = flat.untyped_storage()
            reductions.shared_cache[key] = reductions.StorageWeakRef(storage)
        tensor.set_(storage, tensor_offset, tensor_size, tensor_stride)
        formats.raw_bytes(tensor).untyped_storage()._shared_decref()
    if issubclass(tensor_cls, torch.nn.Parameter):
        return torch.nn.Parameter(tensor, requires_grad)
    return tensor.requires_grad_(requires_grad)
