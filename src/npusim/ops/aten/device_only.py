"""Small operators that torch implements only for accelerators, or whose CPU kernel would use the CPU's generator."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from npusim.device.random import kernel_generator
from npusim.numerics.dtypes import HALVES, widen
from npusim.ops.aten.stand_ins import stand_in
from npusim.target.errors import require


@stand_in("native_dropout")
def _dropout(input: Tensor, p: float, train: bool | None) -> tuple[Tensor, Tensor]:
    require(0 <= p <= 1, f"dropout probability has to be between 0 and 1, but got {p}")
    if train is False:
        return input.clone(), torch.ones_like(input, dtype=torch.bool)
    mask = input.new_empty(input.shape, dtype=torch.bool).bernoulli_(1 - p, generator=kernel_generator())
    return _masked_scale(input, mask, 0 if p == 1 else 1 / (1 - p)), mask


@stand_in("_masked_scale")
def _masked_scale(input: Tensor, mask: Tensor, scale: float) -> Tensor:
    return (input * mask).mul_(scale)


@stand_in("histc", "histc.out")
def _histogram(input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """The chip also counts integers, which mixture-of-experts routers rely on."""
    is_integer = not (input.is_floating_point() or input.is_complex() or input.dtype == torch.bool)
    return torch.histc(input.double() if is_integer else widen(input), *args, **kwargs).to(input.dtype)


@stand_in("_conv_depthwise2d", "_conv_depthwise2d.out")
def _depthwise(input: Tensor, weight: Tensor, kernel_size: list[int], bias: Tensor | None, *geometry: Any) -> Tensor:
    require(list(weight.shape[2:]) == kernel_size, f"kernel_size is {kernel_size}, but weight is {list(weight.shape)}")
    stride, padding, dilation = geometry
    wide_bias = None if bias is None else widen(bias)
    return torch.conv2d(widen(input), widen(weight), wide_bias, stride, padding, dilation, input.shape[1]).to(
        input.dtype
    )


def _with_out_dtype(product: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def run(*args: Any, **scales: Any) -> Tensor:
        *tensors, dtype = args
        first, second = (tensor.dtype for tensor in tensors[-2:])
        require(first == second, f"the matrices must have one dtype, but have {first} and {second}")
        require(
            dtype == first or (dtype == torch.float32 and first in HALVES),
            f"out_dtype must be the same as input dtype or fp32 for fp16/bf16 inputs, but is {dtype}",
        )
        return product(*map(widen, tensors), **scales).to(dtype)

    return run


for _name in ("mm", "addmm", "bmm", "baddbmm"):
    stand_in(f"{_name}.dtype", f"{_name}.dtype_out")(_with_out_dtype(getattr(torch, _name)))


@stand_in("matmul_backward")
def _matmul_backward(grad: Tensor, first: Tensor, second: Tensor, mask: list[bool]) -> tuple[Tensor | None, ...]:
    left = widen(first if first.dim() > 1 else first.unsqueeze(0))
    right = widen(second if second.dim() > 1 else second.unsqueeze(1))
    batch = torch.broadcast_shapes(left.shape[:-2], right.shape[:-2])
    full = widen(grad).reshape(*batch, left.shape[-2], right.shape[-1])
    return (
        (full @ right.mT).sum_to_size(left.shape).reshape(first.shape).to(first.dtype) if mask[0] else None,
        (left.mT @ full).sum_to_size(right.shape).reshape(second.shape).to(second.dtype) if mask[1] else None,
    )
