import warnings
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from npusim.hccl.backend import ProcessGroupHCCL, backend_of

__all__ = ["is_hccl_available", "reinit_process_group"]


def is_hccl_available() -> bool:
    return "hccl" in dist.Backend.backend_list


def reinit_process_group(group: Any = None, rebuild_link: bool = True) -> Any:
    """Drop a group's connections, so that its next call makes new ones. Every rank must do the same."""
    if not rebuild_link:
        return None  # that resumes links which a hardware fault has suspended, and none is ever suspended here
    group = group or c10d._get_default_group()
    if hccl := backend_of(group):
        hccl.abort_hccl_comm("reinit")
    return group


def _backend_for(call: str, group: Any, *tensors: torch.Tensor) -> ProcessGroupHCCL | None:
    if c10d._rank_not_in_group(group):
        c10d._warn_not_in_group(call)
    elif any(tensor.device.type != "npu" for tensor in tensors):
        warnings.warn(f"Support for Tensors is limited to those of type npu: {call} did nothing", stacklevel=3)
    elif hccl := backend_of(group or c10d._get_default_group()):
        return hccl
    else:
        raise RuntimeError(f"{call} needs a group whose backend for npu is hccl")
    return None


def _reduce_scatter_tensor_uneven(
    output: torch.Tensor,
    input: torch.Tensor,
    input_split_sizes: Sequence[int] | None = None,
    op: Any = dist.ReduceOp.SUM,
    group: Any = None,
    async_op: bool = False,
) -> dist.Work | None:
    """Reduce `input` over the ranks, and leave rank r with the r-th run of `input_split_sizes[r]` rows."""
    options = c10d.ReduceScatterOptions()
    options.reduceOp = op
    hccl = _backend_for("reduce_scatter_tensor_uneven", group, output, input)
    work = hccl.reduce_scatter_tensor_uneven(output, input, input_split_sizes or (), options) if hccl else None
    return work if async_op else None


def _all_gather_into_tensor_uneven(
    output: torch.Tensor,
    input: torch.Tensor,
    output_split_sizes: Sequence[int] | None = None,
    group: Any = None,
    async_op: bool = False,
) -> dist.Work | None:
    """Concatenate every rank's `input`, where rank r's has `output_split_sizes[r]` rows."""
    hccl = _backend_for("all_gather_into_tensor_uneven", group, output, input)
    work = hccl.all_gather_into_tensor_uneven(output, input, output_split_sizes or ()) if hccl else None
    return work if async_op else None
