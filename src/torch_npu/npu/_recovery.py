"""Stopping and restarting a device, as fault-tolerant training does. Memory keeps its contents."""

import torch
from torch.utils._pytree import tree_leaves

from npusim.core.plans import Arguments, Judge, Plan, planner, replan
from npusim.errors import Code, suffix
from torch_npu.npu._device import _existing_index

_stopped: set[int] = set()


def stop_device(device_id: int) -> int:
    """Every operator on the device raises until `restart_device`."""
    _stopped.add(_existing_index(device_id))
    replan()
    return 0


def restart_device(
    device_id: int, rebuild_all_resources: bool = False, disable_tensor_unsafe_check: bool = False
) -> None:
    if rebuild_all_resources and not disable_tensor_unsafe_check:
        raise NotImplementedError(
            "npusim does not mark tensors unsafe after a restart. Pass disable_tensor_unsafe_check=True."
        )
    _stopped.discard(_existing_index(device_id))
    replan()


def _refuse_stopped(arguments: Arguments) -> None:
    for leaf in tree_leaves(arguments):
        if isinstance(leaf, torch.Tensor) and leaf.get_device() in _stopped:
            raise RuntimeError(f"FORCE STOP: {leaf.device} was stopped. Call restart_device." + suffix(Code.ACL))


@planner
def _plan_stopped(name: str, plan: Plan) -> None:
    if _stopped:
        plan.judges.append(Judge(_refuse_stopped, always=True, inside_composites=True))
