"""The schedule context: 1024 bytes of sizes, and of raw addresses in device memory."""

import ctypes
import gc
import math
import weakref

import torch
from torch import Tensor

from npusim.numerics.preconditions import require_values
from npusim.target.errors import require

ALIGNMENT = 512
READY = 1
NO_EXPERT = 2**31 - 1

_storages: "weakref.WeakSet[torch.UntypedStorage]" = weakref.WeakSet()


def _is_device_memory(address: int, size: int) -> bool:
    def is_known() -> bool:
        return any(0 <= address - storage.data_ptr() <= storage.nbytes() - size for storage in _storages)

    if not is_known():  # the allocator keeps no table of host addresses, so look among the tensors that exist
        tensors = (each for each in gc.get_objects() if type(each) is Tensor and each.device.type == "npu")
        _storages.update(each.untyped_storage() for each in tensors if torch._C._has_storage(each))
    return is_known()


class Buffer(ctypes.Structure):
    _fields_ = (("address", ctypes.c_uint64), ("size", ctypes.c_uint64))


def _buffers(*names: str) -> list[tuple[str, type]]:
    return [(name, Buffer) for name in names]


def _gap(offset: int, size: int) -> tuple[str, type]:
    return f"_unused_{offset}", ctypes.c_char * size


SIZES = (
    "session_num",
    "micro_batch_num",
    "micro_batch_size",
    "selected_expert_num",
    "expert_num",
    "attn_to_ffn_token_size",
    "ffn_to_attn_token_size",
)
TABLES = ("layer_ids", "session_ids", "micro_batch_ids", "expert_ids")


class Context(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_uint32) for name in SIZES),
        ("schedule_mode", ctypes.c_int32),
        _gap(32, 96),
        ("run_flag", ctypes.c_int32),
        _gap(132, 124),
        *_buffers("attention_token_info", "attention_token_data"),
        ("micro_batch_id", ctypes.c_uint32),
        _gap(292, 92),
        *_buffers("ffn_token_info", "ffn_token_data"),
        ("polling_index", ctypes.c_uint64),
        _gap(424, 88),
        *_buffers(*TABLES),
        ("out_num", ctypes.c_uint32),
        _gap(580, 444),
    )

    @classmethod
    def require_room(cls, name: str, tensor: Tensor) -> None:
        is_whole = tensor.dtype == torch.int8 and tensor.stride() == (1,) and tensor.shape[0] >= ctypes.sizeof(cls)
        require(is_whole, f"{name} must be 1024 contiguous int8, but is {list(tensor.shape)} of {tensor.dtype}")

    @classmethod
    def over(cls, tensor: Tensor) -> "Context":
        """The fields in a CPU tensor's own bytes."""
        context = cls.from_buffer(tensor.numpy().data)
        counts = {name: getattr(context, name) for name in SIZES[:4]}
        require_values(all(counts.values()), f"the counts in schedule_context must be positive, but are {counts}")
        return context

    @property
    def slots(self) -> int:
        """The copies of tokens in one micro-batch: one for each expert that each selects."""
        return self.micro_batch_size * self.selected_expert_num

    def view(self, name: str, *shape: int, dtype: torch.dtype = torch.int32) -> Tensor:
        """A CPU tensor over the start of a buffer."""
        address, size = getattr(self, name).address, math.prod(shape) * dtype.itemsize
        if not size:
            return torch.empty(shape, dtype=dtype)
        require_values(
            _is_device_memory(address, size),
            f"the {size} bytes of {name} at {address:#x} are in no npu tensor; keep the tensor that holds them alive",
        )
        return torch.frombuffer((ctypes.c_char * size).from_address(address), dtype=dtype).view(shape)

    def attention_flags(self) -> Tensor:
        """For each micro-batch, whether each slot has come back from its expert."""
        return self.view("attention_token_info", self.micro_batch_num, self.slots)

    def descriptors(self) -> Tensor:
        """For each session and micro-batch: a flag, a layer, and each slot's expert."""
        return self.view("ffn_token_info", self.session_num, self.micro_batch_num, 2 + self.slots)
