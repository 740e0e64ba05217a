"""ATen's operators on the device: which go through the boxed kernel, and where the chip differs from the CPU."""

import importlib
import pkgutil


def register_all() -> None:
    for module in pkgutil.iter_modules(__path__, f"{__name__}."):
        importlib.import_module(module.name)
    importlib.import_module(f"{__name__}.dispatch").register_kernels()
