"""A software Ascend NPU for PyTorch. Importing this package does not import torch; `torch_npu` starts the device."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import torch

__version__ = "0.1.0"
__all__ = ["__version__", "device_bytes"]


def device_bytes(tensor: "torch.Tensor") -> bytes:
    """The whole storage of an `npu` tensor as the chip lays it out: tiled and zero-padded for its format."""
    from npusim.device import formats

    return formats.device_bytes(tensor)
