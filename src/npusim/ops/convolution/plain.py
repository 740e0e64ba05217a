"""Forward and transposed convolutions, and their backward operators: all are ATen's, computed in float32."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from npusim.device.calls import Arguments, parameters
from npusim.numerics.dtypes import widen
from npusim.numerics.preconditions import require_range, require_rank, require_shape
from npusim.ops.bodies import naming
from npusim.ops.registry import operator
from npusim.target.errors import require

Gradients = tuple[Tensor | None, ...]

_FORWARD: dict[str, Any] = {"deprecated": True, "summary": "A convolution."}
_TRANSPOSED: dict[str, Any] = {"deprecated": True, "summary": "A transposed convolution."}
_IMAGES, _VOLUMES = "input[_,_,_,_]", "input[_,_,_,_,_]"


def _entries(name: str, entries: Sequence[int], count: int, least: int) -> list[int]:
    """Upstream reads only as many entries as there are dimensions."""
    require(len(entries) >= count, f"{name} must have {count} entries, but is {entries}")
    require_range(name, entries[:count], least, torch.iinfo(torch.int32).max)
    return list(entries[:count])


def _geometry(
    input: Tensor,
    weight: Tensor,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    groups: int,
    output_padding: Sequence[int] | None,
) -> tuple[tuple[Any, ...], list[int]]:
    """ATen's arguments from stride to groups, and the result's shape. The CPU's kernels crash on what is unchecked."""
    require_rank("input", input, 4, 5)
    require_rank("weight", weight, input.dim())
    (batch, channels, *sizes), (rows, columns, *taps) = input.shape, weight.shape
    operands = f"input is {list(input.shape)} and weight is {list(weight.shape)}"
    require(all(size > 0 for size in (*sizes, *weight.shape)), f"only the batch may be empty, but {operands}")
    count, transposed = len(sizes), output_padding is not None
    fits = groups > 0 and rows % groups == 0 and channels == (rows if transposed else columns * groups)
    require(fits, f"the channels do not fit {groups=}: {operands}")
    stride, dilation = _entries("stride", stride, count, 1), _entries("dilation", dilation, count, 1)
    padding = _entries("padding", padding, count, 0)
    extra = [0] * count if output_padding is None else _entries("output_padding", output_padding, count, 0)
    shape = [batch, columns * groups if transposed else rows]
    for size, tap, step, gap, pad, more in zip(sizes, taps, stride, dilation, padding, extra):
        require(more < max(step, gap), f"output_padding must be less than stride or dilation, but is {extra}")
        reach = (tap - 1) * gap - 2 * pad
        shape.append(1 + ((size - 1) * step + reach + more if transposed else (size - 1 - reach) // step))
        require(shape[-1] > 0, f"the result would be empty with {padding=} and {dilation=}: {operands}")
    return (stride, padding, dilation, transposed, extra, groups), shape


def _gradient(grads: tuple[Tensor], arguments: Arguments) -> Arguments:
    input, weight, bias, *settings = arguments.values()
    name = "npu_convolution_transpose_backward" if "output_padding" in arguments else "npu_convolution_backward"
    wanted = [each is not None and each.requires_grad for each in (input, weight, bias)]
    return dict(zip(arguments, getattr(torch.ops.npu, name)(input, grads[0], weight, *settings, wanted)))


@operator(
    """npu::npu_conv2d(Tensor input, Tensor weight, Tensor? bias, int[] stride, int[] padding, int[] dilation,
    int groups) -> Tensor""",
    shapes=_IMAGES,
    **_FORWARD,
)
@operator(
    """npu::npu_conv2d.out(Tensor input, Tensor weight, Tensor? bias, int[] stride, int[] padding, int[] dilation,
    int groups, *, Tensor(a!) out) -> Tensor(a!)""",
    shapes=_IMAGES,
    **_FORWARD,
)
@operator(
    """npu::npu_conv3d(Tensor input, Tensor weight, Tensor? bias, int[] stride, int[] padding, int[] dilation,
    int groups) -> Tensor""",
    shapes=_VOLUMES,
    **_FORWARD,
)
@operator(
    """npu::npu_conv3d.out(Tensor input, Tensor weight, Tensor? bias, int[] stride, int[] padding, int[] dilation,
    int groups, *, Tensor(a!) out) -> Tensor(a!)""",
    shapes=_VOLUMES,
    **_FORWARD,
)
@operator(
    """npu::npu_convolution(Tensor input, Tensor weight, Tensor? bias, int[] stride, int[] padding, int[] dilation,
    int groups) -> Tensor""",
    gradient=_gradient,
    **_FORWARD,
)
@operator(
    """npu::npu_conv_transpose2d(Tensor input, Tensor weight, Tensor? bias, int[] padding, int[] output_padding,
    int[] stride, int[] dilation, int groups) -> Tensor""",
    shapes=_IMAGES,
    **_TRANSPOSED,
)
@operator(
    """npu::npu_convolution_transpose(Tensor input, Tensor weight, Tensor? bias, int[] padding, int[] output_padding,
    int[] stride, int[] dilation, int groups) -> Tensor""",
    gradient=_gradient,
    **_TRANSPOSED,
)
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
    geometry, shape = _geometry(input, weight, stride, padding, dilation, groups, output_padding)
    if bias is not None:
        require_shape("bias", bias, shape[1])
        bias = widen(bias)
    return torch.ops.aten.convolution(widen(input), widen(weight), bias, *geometry).to(input.dtype)


@operator(
    """npu::npu_conv2d_backward(Tensor input, Tensor grad_output, Tensor weight, int[] stride, int[] padding,
    int[] dilation, int groups, bool[3] output_mask) -> (Tensor, Tensor, Tensor)""",
    shapes=_IMAGES,
)
@operator("""npu::npu_convolution_backward(Tensor input, Tensor grad_output, Tensor weight, int[] stride,
    int[] padding, int[] dilation, int groups, bool[3] output_mask) -> (Tensor, Tensor, Tensor)""")
@operator(
    """npu::npu_conv_transpose2d_backward(Tensor input, Tensor grad_output, Tensor weight, int[] padding,
    int[] output_padding, int[] stride, int[] dilation, int groups, bool[3] output_mask)
    -> (Tensor, Tensor, Tensor)""",
    shapes=_IMAGES,
)
@operator(
    """npu::npu_conv_transpose3d_backward(Tensor input, Tensor grad_output, Tensor weight, int[] padding,
    int[] output_padding, int[] stride, int[] dilation, int groups, bool[3] output_mask)
    -> (Tensor, Tensor, Tensor)""",
    shapes=_VOLUMES,
)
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
    geometry, shape = _geometry(input, weight, stride, padding, dilation, groups, output_padding)
    require_shape("grad_output (or grad)", grad_output, *shape)
    require(len(output_mask) == 3, f"output_mask (or grad_input_mask) must have 3 entries, but is {output_mask}")
    operands = map(widen, (grad_output, input, weight))
    found = torch.ops.aten.convolution_backward(*operands, shape[1:2], *geometry, output_mask)
    dtypes = input.dtype, weight.dtype, grad_output.dtype
    return tuple(each.to(dtype) if wanted else None for each, dtype, wanted in zip(found, dtypes, output_mask))


@operator(
    """npu::npu_conv3d_backward(Tensor input, Tensor grad, Tensor weight, int[] stride, int[] padding,
    int[] dilation, int groups, bool[3] output_mask) -> (Tensor, Tensor, Tensor)""",
    shapes=_VOLUMES,
)
@operator("""npu::npu_convolution_transpose_backward(Tensor input, Tensor grad, Tensor weight, int[] padding,
    int[] output_padding, int[] stride, int[] dilation, int groups, bool[3] grad_input_mask)
    -> (Tensor, Tensor, Tensor)""")
@functools.partial(naming, [*parameters(convolve_backward), "grad", "grad_input_mask"])
def _backward_of_grad(grad: Tensor, grad_input_mask: Sequence[bool] = (), **arguments: Any) -> Gradients:
    """The gradients of a convolution's input, weight and bias, each if the mask asks for it."""
    mask = arguments.pop("output_mask", grad_input_mask)
    return convolve_backward(grad_output=grad, output_mask=mask, **arguments)


@operator(
    """npu::slow_conv_transpose2d_backward(Tensor grad_output, Tensor self, Tensor weight, int[2] kernel_size,
    int[2] stride, int[2] padding, int[2] output_padding, int[2] dilation, bool[3] output_mask)
    -> (Tensor grad_input, Tensor grad_weight, Tensor grad_bias)""",
    shapes="weight[_,_+,_,_] output_mask[3]",
)
@operator(
    """npu::slow_conv_dilated2d_backward(Tensor grad_output, Tensor self, Tensor weight, int[2] kernel_size,
    int[2] stride, int[2] padding, int[2] dilation, bool[3] output_mask)
    -> (Tensor grad_input, Tensor grad_weight, Tensor grad_bias)""",
    shapes="weight[_,_+,_,_] output_mask[3]",
)
@operator(
    """npu::_conv_depthwise2d_backward(Tensor grad_output, Tensor self, Tensor weight, int[2] kernel_size,
    int[2] stride, int[2] padding, int[2] dilation, bool[2] output_mask) -> (Tensor grad_input, Tensor grad_weight)""",
    shapes="weight[_,1,_,_] output_mask[2]",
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
