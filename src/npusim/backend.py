"""Makes `npu` a PyTorch device."""

from types import ModuleType

import torch

from npusim import aten, check, machine, ops, patches, runtime
from npusim.rules import atb, catalogue, copies, fallbacks, kernels, private_formats, saturation, situations, switches  # noqa: F401


def register(device_module: ModuleType) -> None:
    """`device_module` becomes `torch.npu`."""
    machine.chip()  # a bad setting is reported at import
    machine.capacity()
    runtime.visible_devices()
    torch.utils.rename_privateuse1_backend("npu")
    torch._register_device_module("npu", device_module)
    torch.utils.generate_methods_for_privateuse1_backend(for_storage=True)
    # The engine makes its device threads at a process's first backward, which may have come before this import.
    torch.autograd.set_multithreading_enabled(False)
    aten.register_all()
    ops.register_all()
    patches.apply()
    if switches.disabled():
        switches.validate(catalogue.every_rule())
    check.start_if_asked()
