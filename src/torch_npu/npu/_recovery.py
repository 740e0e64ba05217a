"""Stopping and restarting a device, as fault-tolerant training does. Memory keeps its contents."""

from npusim.device import runtime
from npusim.device.plans import replan
from torch_npu.npu._device import _existing_index


def stop_device(device_id: int) -> int:
    """Every operator on the device raises until `restart_device`."""
    runtime.stopped.add(_existing_index(device_id))
    replan()
    return 0


def restart_device(
    device_id: int, rebuild_all_resources: bool = False, disable_tensor_unsafe_check: bool = False
) -> None:
    if rebuild_all_resources and not disable_tensor_unsafe_check:
        raise NotImplementedError(
            "npusim does not mark tensors unsafe after a restart. Pass disable_tensor_unsafe_check=True."
        )
    runtime.stopped.discard(_existing_index(device_id))
    replan()
