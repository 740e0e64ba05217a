"""A barrier that a graph can hold, because a tensor passes through it."""

from torch import Tensor

from npusim.ops.collective.groups import find_group
from npusim.ops.registry import operator


@operator(
    """npu::_npu_distribute_barrier(Tensor x_ref, str group, int world_size, *, Tensor? time_out=None,
    Tensor? elastic_info=None) -> Tensor"""
)
def _npu_distribute_barrier(x_ref: Tensor, group: str, world_size: int) -> Tensor:
    """Wait for every rank of the group, and return a copy of `x_ref`."""
    find_group(group, world_size, x_ref).barrier()
    return x_ref.clone()
