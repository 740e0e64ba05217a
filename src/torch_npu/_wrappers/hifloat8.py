"""The public name of the HiFloat8 tensor class."""

from torch_npu.utils.hif8_tensor import _HiFloat8Tensor as HiFloat8Tensor

__all__ = ["HiFloat8Tensor"]
