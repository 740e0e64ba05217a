"""A software Ascend NPU for PyTorch. Importing this package does not import torch; `torch_npu` starts the device."""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

from npusim import moved

if TYPE_CHECKING:
    import torch

__version__ = "0.1.0"
__all__ = ["__version__", "device_bytes"]

moved.install()


def __getattr__(name: str) -> ModuleType:
    if name not in moved.MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return importlib.import_module(f"{__name__}.{name}")


def device_bytes(tensor: "torch.Tensor") -> bytes:
    """The whole storage of an `npu` tensor as the chip lays it out: tiled and zero-padded for its format."""
    from npusim.device import formats

    return formats.device_bytes(tensor)
