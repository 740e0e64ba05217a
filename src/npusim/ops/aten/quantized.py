"""Quantised tensors, as far as the chip has them: making, moving, viewing and dequantising."""

from typing import Any

import torch
from torch import Tensor

from npusim.device.calls import library
from npusim.device.core import native
from npusim.target.errors import require

# The CPU's kernels for these read no values.
_STRUCTURE = """
    _empty_affine_quantized _empty_per_channel_affine_quantized empty_quantized empty.memory_format empty_like q_scale
    q_zero_point q_per_channel_scales q_per_channel_zero_points q_per_channel_axis qscheme view as_strided
    _reshape_alias squeeze squeeze.dim squeeze.dims unsqueeze
"""
_INTEGERS = {torch.qint8: torch.int8, torch.quint8: torch.uint8, torch.qint32: torch.int32}


def _integers(tensor: Tensor) -> Tensor:
    """An ordinary tensor over the same bytes."""
    plain = torch.empty(0, dtype=_INTEGERS[tensor.dtype], device=tensor.device)
    return plain.set_(tensor.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride())


def _dequantize(tensor: Tensor) -> Tensor:
    if tensor.qscheme() == torch.per_tensor_affine:
        return (_integers(tensor).float() - tensor.q_zero_point()) * tensor.q_scale()
    shape = [-1 if dim == tensor.q_per_channel_axis() else 1 for dim in range(tensor.dim())]
    zeros, scales = (
        part.to(tensor.device, torch.float32).view(shape)
        for part in (tensor.q_per_channel_zero_points(), tensor.q_per_channel_scales())
    )
    return (_integers(tensor).float() - zeros) * scales


def _like(tensor: Tensor, integers: Tensor) -> Tensor:
    """`tensor`'s quantisation over other integers, on their device."""
    options: dict[str, Any] = {"dtype": tensor.dtype, "device": integers.device}
    if tensor.qscheme() == torch.per_tensor_affine:
        result = torch._empty_affine_quantized(
            integers.shape, scale=tensor.q_scale(), zero_point=tensor.q_zero_point(), **options
        )
    else:
        scales, zeros = tensor.q_per_channel_scales(), tensor.q_per_channel_zero_points()
        result = torch._empty_per_channel_affine_quantized(
            integers.shape, scales=scales, zero_points=zeros, axis=tensor.q_per_channel_axis(), **options
        )
    _integers(result).copy_(integers)
    return result


def _copy(target: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor:
    problem = f"Cannot copy {source.dtype} to {target.dtype} on the NPU. Quantize or dequantize first."
    require(target.is_quantized and target.dtype == source.dtype, problem)
    if target.qscheme() != source.qscheme() or not torch.equal(_parameters(target), _parameters(source)):
        raise NotImplementedError("npusim copies quantised tensors only between equal scales and zero points.")
    _integers(target).copy_(_integers(source), non_blocking)
    return target


def _parameters(tensor: Tensor) -> Tensor:
    if tensor.qscheme() == torch.per_tensor_affine:
        return torch.tensor([tensor.q_scale(), tensor.q_zero_point()], dtype=torch.float64, device="cpu")
    parts = (tensor.q_per_channel_scales(), tensor.q_per_channel_zero_points())
    return torch.cat([part.to("cpu", torch.float64) for part in parts])


def register() -> None:
    native.borrow_kernels([f"aten::{name}" for name in _STRUCTURE.split()], "QuantizedPrivateUse1", "QuantizedCPU")
    for name, kernel in {
        "copy_": _copy,
        "dequantize.self": _dequantize,
        "int_repr": lambda tensor: _integers(tensor).clone(),
        "clone": lambda tensor, memory_format=None: _like(tensor, _integers(tensor)),
        "flip": lambda tensor, dims: _like(tensor, _integers(tensor).flip(dims)),
    }.items():
        library("aten").impl(name, kernel, "QuantizedPrivateUse1")
