"""`torch.ops.npu` and `torch.ops.atb`: one module or folder a family."""

import importlib
import pkgutil


def register_all() -> None:
    for module in pkgutil.walk_packages(__path__, f"{__name__}."):
        importlib.import_module(module.name)
