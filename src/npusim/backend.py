"""Makes `npu` a PyTorch device."""

import contextlib
import gc
from collections.abc import Iterator
from types import ModuleType

import torch

from npusim import aten, check, machine, ops, patches, runtime
from npusim.rules import (  # noqa: F401
    atb,
    catalogue,
    copies,
    fallbacks,
    float64,
    kernels,
    private_formats,
    saturation,
    situations,
    switches,
)


@contextlib.contextmanager
def _no_garbage_collection() -> Iterator[None]:
    """Declaring the operators makes no garbage, but enough objects to set off a walk over all of torch's."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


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
    with _no_garbage_collection():
        aten.register_all()
        ops.register_all()
    patches.apply()
    if switches.disabled():
        switches.validate(catalogue.every_rule())
    check.start_if_asked()
