"""The `hccl` backend, and the collectives that only it has."""

from importlib import import_module
from types import ModuleType

import torch.distributed
from torch.distributed import _make_nccl_premul_sum as _make_hccl_premul_sum  # noqa: F401

from torch_npu._C._distributed_c10d import _is_support_hccl_comm_name  # noqa: F401
from torch_npu.distributed.distributed_c10d import _all_gather_into_tensor_uneven as all_gather_into_tensor_uneven
from torch_npu.distributed.distributed_c10d import _reduce_scatter_tensor_uneven as reduce_scatter_tensor_uneven
from torch_npu.distributed.distributed_c10d import is_hccl_available, reinit_process_group

__all__ = ["all_gather_into_tensor_uneven", "is_hccl_available", "reduce_scatter_tensor_uneven", "reinit_process_group"]


def __getattr__(name: str) -> ModuleType:
    """These are slow to import."""
    if name not in ("fsdp", "pipelining", "run", "tensor"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return import_module(f"{__name__}.{name}")


def is_available() -> bool:
    return torch.distributed.is_available()
