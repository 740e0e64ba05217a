"""The storage formats that a module's weights get on their way to the device, in the non-default modes."""

import torch
from torch import nn

from npusim.device import formats, options
from npusim.device.formats import Format
from npusim.rules.modules import ROUNDED_WEIGHT


def _wanted(module: nn.Module) -> tuple[Format, tuple[str, ...]]:
    if not options.is_enabled(options.MATMUL_IN_ND, True):
        if isinstance(module, nn.Linear):
            return Format.FRACTAL_NZ, ("weight",)
        if isinstance(module, nn.MultiheadAttention):
            return Format.FRACTAL_NZ, ("q_proj_weight", "k_proj_weight", "v_proj_weight")
    if options.compiles_just_in_time():
        if isinstance(module, (nn.BatchNorm1d, nn.BatchNorm2d)):
            return Format.NC1HWC0, ("weight", "bias", "running_mean", "running_var")
        if isinstance(module, nn.Conv2d) and module.groups == 1:
            return Format.FRACTAL_Z, ("weight",)
        if isinstance(module, nn.Conv3d):
            return Format.FRACTAL_Z_3D, ("weight",)
    return Format.ND, ()


def cast_weight(self: nn.Module, device: torch.device | str | None) -> None:
    """Source: pytorch:torch_npu/utils/_module.py."""
    is_default_mode = options.is_enabled(options.MATMUL_IN_ND, True) and not options.compiles_just_in_time()
    if is_default_mode or not str(device).startswith("npu"):
        return
    for module in self.modules():
        format, names = _wanted(module)
        for name in names:
            tensor = module._parameters.get(name, module._buffers.get(name))
            if tensor is not None and not nn.parameter.is_lazy(tensor) and not tensor.is_meta:
                moved = tensor.data.to(device)
                if format == Format.FRACTAL_Z_3D and ROUNDED_WEIGHT.active:
                    moved = moved.half().float()
                tensor.data = formats.cast(moved, format)
