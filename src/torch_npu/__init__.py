"""Huawei's `torch_npu` interface, served by npusim on the CPU."""

import importlib
import importlib.util
import os
import pkgutil
from typing import Any

import torch

from npusim.integration.imports import no_garbage_collection as _quickly

with _quickly():
    from npusim.device import compat
    from npusim.device.formats import Format
    from npusim.integration import startup
    from npusim.numerics.dtypes import CANN_TYPES
    from npusim.ops.registry import OPERATORS
    from npusim.target import installation
    from npusim.tools import check as _check
    from torch_npu import _wrappers, distributed, npu

# Upstream's releases carry the number of the torch that they are for.
__version__ = installation.answer_for_torch_npu(".".join(map(str, compat.TORCH)) + ".0")
__all__ = ["Format", "distributed", "npu"]

with _quickly():
    startup.start(npu, distributed)
_check.start_if_asked()
importlib.import_module("torch_npu.dynamo")  # it acts at once if Dynamo is loaded, and then needs the device

_operators = {declared.name for declared in OPERATORS.values() if declared.namespace == "npu"}
for _found in pkgutil.iter_modules(_wrappers.__path__, f"{_wrappers.__name__}."):
    _module = importlib.import_module(_found.name)
    globals().update({name: getattr(_module, name) for name in _module.__all__})
    __all__ += [name for name in _module.__all__ if not name.startswith("_")]
__all__ += sorted(name for name in _operators.difference(__all__) if not name.startswith("_"))


def __getattr__(name: str) -> Any:
    if name in _operators:
        globals()[name] = getattr(torch.ops.npu, name)
        return globals()[name]
    if name in CANN_TYPES:
        return CANN_TYPES[name]
    if name.isidentifier() and not name.startswith("__") and importlib.util.find_spec(f"{__name__}.{name}"):
        return importlib.import_module(f"{__name__}.{name}")
    hint = " npusim does not simulate an operator of that name; its docs/operators.md lists those that it has."
    raise AttributeError(f"module 'torch_npu' has no attribute {name!r}.{hint if 'npu_' in name else ''}")


def __dir__() -> list[str]:
    return sorted({*globals(), *_operators, *CANN_TYPES})


if (_transfer := os.environ.get("TORCH_TRANSFER_TO_NPU", "0")) == "1":
    importlib.import_module("torch_npu.contrib.transfer_to_npu")
elif _transfer != "0":
    raise ValueError(f"Invalid value for TORCH_TRANSFER_TO_NPU: {_transfer!r}. Set it to 0 or 1.")
