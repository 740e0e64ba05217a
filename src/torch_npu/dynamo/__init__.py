"""`torch.compile` on the NPU. Nothing here is loaded until the program loads Dynamo or names one of these packages."""

import importlib
from types import ModuleType

from npusim.integration.imports import alias, when_imported

__all__: list[str] = []
_PACKAGES = ("torchair", "npugraph_ex")

for _package in _PACKAGES:
    alias(_package, f"{__name__}.{_package}")
alias("torch_npu.npu.npugraph_ex", f"{__name__}.npugraph_ex")
when_imported("torch._dynamo", lambda dynamo: importlib.import_module(f"{__name__}._setup"))


def __getattr__(name: str) -> ModuleType:
    if name not in _PACKAGES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return importlib.import_module(f"{__name__}.{name}")
