"""What computes nothing: a card's number, and printing in a stream's order, which a graph does at each replay."""

import torch
from torch import Tensor

from npusim.integration.adapters import adapter
from npusim.numerics.preconditions import has_values, require_range
from npusim.target import machine


@adapter("_C_ascend::get_physical_device_id(int device_id) -> int", on_device=True)
def get_physical_device_id(device_id: int) -> int:
    visible = machine.visible_devices()
    require_range("device_id", device_id, 0, len(visible) - 1)
    return visible[device_id]


@adapter("_C_ascend::device_print_tensor(Tensor tensor) -> ()", has_side_effect=True)
@adapter("_C_ascend::device_print.on(Tensor tensor, str msg) -> ()", has_side_effect=True)
def device_print_tensor(tensor: Tensor, msg: str | None = None) -> None:
    if has_values(tensor):
        print(tensor if msg is None else msg)


@adapter("_C_ascend::device_print(str msg) -> ()", on_device=True, has_side_effect=True)
def device_print(msg: str) -> None:
    """The overload with a tensor is ours: only a call that has one reaches a stream."""
    torch.ops._C_ascend.device_print.on(torch.empty(1, device="npu"), msg)
