"""A software Ascend NPU for PyTorch. Importing this package does not import torch; `torch_npu` starts the device."""

import importlib
from collections.abc import Callable
from types import ModuleType
from typing import TYPE_CHECKING, Any

from npusim import moved

if TYPE_CHECKING:
    import torch

__version__ = "0.1.0"
__all__ = ["__version__", "adapter", "device_bytes"]

moved.install()


def __getattr__(name: str) -> ModuleType:
    if name not in moved.MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return importlib.import_module(f"{__name__}.{name}")


def device_bytes(tensor: "torch.Tensor") -> bytes:
    """The whole storage of an `npu` tensor as the chip lays it out: tiled and zero-padded for its format."""
    from npusim.device import formats

    return formats.device_bytes(tensor)


def adapter(schema: str, *, gradient: bool = False) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Declare the decorated function as the stand-in for an operator that a project compiles against CANN.

    It gets, by name, those of the schema's arguments that it names, with CPU tensors over the card's memory.
    With `gradient`, autograd differentiates it.
    """
    from npusim.integration import adapters

    return adapters.adapter(schema, gradient="auto" if gradient else None)
