"""Forward and transposed convolutions, and their backward operators: all are ATen's, computed in float32."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from npusim.device.calls import Arguments
from npusim.numerics.dtypes import widen
from npusim.numerics.preconditions import require_rank
from npusim.ops.registry import operator
from npusim.target.errors import require

Gradients = tuple[Tensor | None, ...]

_FORWARD = "int[] stride, int[] padding, int[] dilation, int groups"
_TRANSPOSED = "int[] padding, int[] output_padding, int[] stride, int[] dilation, int groups"
_OPERANDS = "Tensor input, Tensor weight, Tensor? bias"
_THREE = "(Tensor, Tensor, Tensor)"


def _geometry(
    input: Tensor,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    output_padding: Sequence[int] | None,
) -> tuple[Any, ...]:
    """ATen's arguments from stride to output_padding. Upstream reads only as many entries as there are dimensions."""
    require_rank("input", input, 4, 5)
    count, transposed = input.dim() - 2, output_padding is not None
    lists = {
        "stride": stride,
        "padding": padding,
        "dilation": dilation,
        "output_padding": output_padding or [0] * count,
    }
    for name, entries in lists.items():
        require(len(entries) >= count, f"{name} must have {count} entries, but is {entries}")
    *window, extra = (list(entries[:count]) for entries in lists.values())
    return *window, transposed, extra


def convolve(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    groups: int,
    output_padding: Sequence[int] | None = None,
) -> Tensor:
    """A convolution, transposed if there is an `output_padding`."""
    geometry = _geometry(input, stride, padding, dilation, output_padding)
    wide_bias = None if bias is None else widen(bias)
    return torch.ops.aten.convolution(widen(input), widen(weight), wide_bias, *geometry, groups).to(input.dtype)


def convolve_backward(
    input: Tensor,
    grad_output: Tensor,
    weight: Tensor,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    groups: int,
    output_mask: Sequence[bool],
    output_padding: Sequence[int] | None = None,
) -> Gradients:
    """The gradients of a convolution's input, weight and bias, each if the mask asks for it."""
    geometry = _geometry(input, stride, padding, dilation, output_padding)
    found = torch.ops.aten.convolution_backward(
        widen(grad_output), widen(input), widen(weight), [grad_output.shape[1]], *geometry, groups, output_mask
    )
    dtypes = input.dtype, weight.dtype, grad_output.dtype
    return tuple(each.to(dtype) if wanted else None for each, dtype, wanted in zip(found, dtypes, output_mask))


def _gradient(
    grads: tuple[Tensor],
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    groups: int,
    output_padding: list[int] | None = None,
) -> Arguments:
    wanted = [each is not None and each.requires_grad for each in (input, weight, bias)]
    if output_padding is None:
        backward, geometry = torch.ops.npu.npu_convolution_backward, [stride, padding]
    else:
        backward, geometry = torch.ops.npu.npu_convolution_transpose_backward, [padding, output_padding, stride]
    return dict(
        zip(("input", "weight", "bias"), backward(input, grads[0], weight, *geometry, dilation, groups, wanted))
    )


def _backward_of_grad(
    input: Tensor,
    grad: Tensor,
    weight: Tensor,
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    groups: int,
    output_mask: Sequence[bool] = (),
    grad_input_mask: Sequence[bool] = (),
    output_padding: list[int] | None = None,
) -> Gradients:
    """The gradients of a convolution's input, weight and bias, each if the mask asks for it.

    Two schemas have other names for the arguments of `convolve_backward`.
    """
    wanted = output_mask or grad_input_mask
    return convolve_backward(input, grad, weight, stride, padding, dilation, groups, wanted, output_padding)


_declare = functools.partial(operator, deprecated=True, summary="A convolution.")
_declare_transposed = functools.partial(operator, deprecated=True, summary="A transposed convolution.")
for _name in ("npu_conv2d", "npu_conv3d"):
    _declare(f"npu::{_name}({_OPERANDS}, {_FORWARD}) -> Tensor")(convolve)
    _declare(f"npu::{_name}.out({_OPERANDS}, {_FORWARD}, *, Tensor(a!) out) -> Tensor(a!)")(convolve)
_declare(f"npu::npu_convolution({_OPERANDS}, {_FORWARD}) -> Tensor", gradient=_gradient)(convolve)
_declare_transposed(f"npu::npu_conv_transpose2d({_OPERANDS}, {_TRANSPOSED}) -> Tensor")(convolve)
_declare_transposed(f"npu::npu_convolution_transpose({_OPERANDS}, {_TRANSPOSED}) -> Tensor", gradient=_gradient)(
    convolve
)

for _name, _grad, _settings, _mask in (
    ("npu_conv2d_backward", "grad_output", _FORWARD, "output_mask"),
    ("npu_conv3d_backward", "grad", _FORWARD, "output_mask"),
    ("npu_convolution_backward", "grad_output", _FORWARD, "output_mask"),
    ("npu_conv_transpose2d_backward", "grad_output", _TRANSPOSED, "output_mask"),
    ("npu_conv_transpose3d_backward", "grad_output", _TRANSPOSED, "output_mask"),
    ("npu_convolution_transpose_backward", "grad", _TRANSPOSED, "grad_input_mask"),
):
    _schema = f"npu::{_name}(Tensor input, Tensor {_grad}, Tensor weight, {_settings}, bool[3] {_mask}) -> {_THREE}"
    operator(_schema)(_backward_of_grad if _grad == "grad" else convolve_backward)


@operator(
    """npu::slow_conv_transpose2d_backward(Tensor grad_output, Tensor self, Tensor weight, int[2] kernel_size,
    int[2] stride, int[2] padding, int[2] output_padding, int[2] dilation, bool[3] output_mask)
    -> (Tensor grad_input, Tensor grad_weight, Tensor grad_bias)"""
)
@operator("""npu::slow_conv_dilated2d_backward(Tensor grad_output, Tensor self, Tensor weight, int[2] kernel_size,
    int[2] stride, int[2] padding, int[2] dilation, bool[3] output_mask)
    -> (Tensor grad_input, Tensor grad_weight, Tensor grad_bias)""")
@operator(
    """npu::_conv_depthwise2d_backward(Tensor grad_output, Tensor self, Tensor weight, int[2] kernel_size,
    int[2] stride, int[2] padding, int[2] dilation, bool[2] output_mask) -> (Tensor grad_input, Tensor grad_weight)"""
)
def _aten_style_backward(
    grad_output: Tensor,
    self: Tensor,
    weight: Tensor,
    kernel_size: list[int],
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    output_mask: list[bool],
    output_padding: list[int] | None = None,
) -> Gradients:
    """The gradients of the ATen convolution of that name, each if the mask asks for it.

    The batch dimension is optional, and the number of groups follows from the weight.
    """
    require_rank("self", self, 3, 4)
    require(list(weight.shape[2:]) == kernel_size, f"kernel_size is {kernel_size}, but weight is {list(weight.shape)}")
    batch, upstream = (each if self.dim() == 4 else each[None] for each in (self, grad_output))
    groups = batch.shape[1] // weight.shape[1] if output_padding is None else 1
    wanted = [*output_mask, False][:3]
    first, *rest = convolve_backward(batch, upstream, weight, stride, padding, dilation, groups, wanted, output_padding)
    return (None if first is None else first.reshape(self.shape), *rest)[: len(output_mask)]
