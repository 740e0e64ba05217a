"""Deformable convolution: sample the input at shifted taps, then convolve the samples."""

from dataclasses import dataclass

import torch
from torch import Tensor

from npusim.device.calls import Arguments
from npusim.numerics.preconditions import has_values, require_shape
from npusim.ops.convolution.plain import convolve, convolve_backward
from npusim.ops.gradients import pull_back
from npusim.ops.limits import limit, page
from npusim.ops.registry import operator
from npusim.target import machine
from npusim.target.chips import Family
from npusim.target.errors import require

_KERNEL_SIZE = limit(
    "npu_deformable_conv2d.size",
    "takes at most 2048 taps in the kernel, and 65535 weights for one output channel",
    "Use a smaller kernel or more groups.",
    source=page("npu_deformable_conv2d", beta=True),
    proof="""
        side = <<46|45>>
        x, offset = f32(1, 1, side, side), f32(1, 3 * side * side, 1, 1)
        torch_npu.npu_deformable_conv2d(x, x, offset, None, [side, side], [1, 1, 1, 1], [0, 0, 0, 0])
    """,
)
_SHAPES = "input[N,C+,_+,_+] weight[O+,_+,KH+,KW+] offset[N,_,H+,W+] kernel_size[2] stride[4] padding[4] dilation[4]"


@dataclass
class _Sampler:
    """`stride` and `dilation` are in NCHW order, and `padding` is top, bottom, left, right."""

    kernel_size: list[int]
    stride: list[int]
    padding: list[int]
    dilation: list[int]
    groups: int
    modulated: bool

    def check(self, input: Tensor, weight: Tensor, offset: Tensor) -> None:
        require_shape("weight, for this kernel_size,", weight, None, None, *self.kernel_size)
        for name, steps in (("stride", self.stride), ("dilation", self.dilation)):
            is_valid = steps[:2] == [1, 1] and min(steps) > 0
            require(is_valid, f"{name} must be [1, 1, height, width], all positive, but is {steps}")
        divides = self.groups > 0 and input.shape[1] % self.groups == 0
        require(divides, f"deformable_groups must divide the {input.shape[1]} channels of input, but is {self.groups}")
        taps = weight.shape[2] * weight.shape[3]
        _KERNEL_SIZE.check(taps <= 2048 and taps * weight.shape[1] <= 65535, f"a weight of {list(weight.shape)}")
        counts = []
        for axis in (2, 3):
            reach = (weight.shape[axis] - 1) * self.dilation[axis] - sum(self.padding[2 * axis - 4 : 2 * axis - 2])
            counts.append((input.shape[axis] - 1 - reach) // self.stride[axis] + 1)
        require_shape("offset", offset, None, (2 + self.modulated) * self.groups * taps, *counts)

    def regular_taps(self, axis: int, count: int) -> Tensor:
        """Where each tap of each output would be without an offset."""
        taps = torch.arange(self.kernel_size[axis]) * self.dilation[2 + axis] - self.padding[2 * axis]
        return torch.arange(count)[:, None] * self.stride[2 + axis] + taps

    def __call__(self, input: Tensor, offset: Tensor) -> Tensor:
        """The channels of `offset` are every x shift, then every y shift, then every modulation."""
        batch, channels, height, width = input.shape
        shape = batch, channels, *(count * taps for count, taps in zip(offset.shape[2:], self.kernel_size))
        if not has_values(input):
            return input.new_empty(shape)
        rows, columns = self.regular_taps(0, offset.shape[2]), self.regular_taps(1, offset.shape[3])
        planes = 2 + self.modulated, self.groups, *self.kernel_size
        # Each plane becomes (batch, group, output row, tap row, output column, tap column).
        x, y, *modulation = offset.unflatten(1, planes).permute(1, 0, 2, 5, 3, 6, 4)
        x, y = x + columns, y + rows[:, :, None, None]
        gain = (y > -1) & (y < height) & (x > -1) & (x < width)
        gain = gain * modulation[0] if modulation else gain
        pixels = input.flatten(2).unflatten(1, (self.groups, -1))
        top, left = y.detach().floor(), x.detach().floor()

        def spread(plane: Tensor) -> Tensor:
            return plane.flatten(2)[:, :, None]

        def corner(row: Tensor, column: Tensor) -> Tensor:
            inside = (row >= 0) & (row < height) & (column >= 0) & (column < width)
            places = spread((row.long() * width + column.long()) * inside).expand(*pixels.shape[:3], -1)
            return pixels.gather(3, places).where(spread(inside), 0)

        # lerp's gradient subtracts neighbours before the sum over channels, where the other order would cancel.
        upper, lower = (corner(row, left).lerp(corner(row, left + 1), spread(x - left)) for row in (top, top + 1))
        samples = upper.lerp(lower, spread(y - top)) * spread(gain)
        return samples.reshape(shape)


def _gradient(grads: tuple[Tensor, ...], outputs: tuple[Tensor, ...], arguments: Arguments) -> Arguments:
    input, weight, offset, _, *settings = arguments.values()
    found = torch.ops.npu.npu_deformable_conv2dbk(input, grads[0], outputs[1], weight, offset, *settings)
    return dict(zip(arguments, found))


@operator(
    """npu::npu_deformable_conv2d(Tensor input, Tensor weight, Tensor offset, Tensor? bias, int[2] kernel_size,
    int[] stride, int[] padding, int[4] dilation=[1,1,1,1], int groups=1, int deformable_groups=1, bool modulated=True)
    -> (Tensor, Tensor)""",
    shapes=_SHAPES,
    gradient=_gradient,
    non_differentiable=(1,),
)
def npu_deformable_conv2d(
    input: Tensor,
    weight: Tensor,
    offset: Tensor,
    bias: Tensor | None,
    kernel_size: list[int],
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    groups: int,
    deformable_groups: int,
    modulated: bool,
) -> tuple[Tensor, Tensor]:
    """A convolution of the input sampled at taps that `offset` shifts, and those samples."""
    sampler = _Sampler(kernel_size, stride, padding, dilation, deformable_groups, modulated)
    sampler.check(input, weight, offset)
    samples, bias = sampler(input.float(), offset.float()), None if bias is None else bias.float()
    result = convolve(samples, weight.float(), bias, kernel_size, (0, 0), (1, 1), groups)
    dtype = input.dtype if machine.chip().family is Family.A5 else torch.float32
    return result.to(dtype), samples.to(dtype)


@operator(
    """npu::npu_deformable_conv2dbk(Tensor input, Tensor grad_output, Tensor offset_out, Tensor weight, Tensor offset,
    int[2] kernel_size, int[] stride, int[] padding, int[4] dilation=[1,1,1,1], int groups=1, int deformable_groups=1,
    bool modulated=True) -> (Tensor, Tensor, Tensor, Tensor)""",
    shapes=f"{_SHAPES} grad_output[N,O,H,W] offset_out[N,C,H*KH,W*KW]",
)
def npu_deformable_conv2dbk(
    input: Tensor,
    grad_output: Tensor,
    offset_out: Tensor,
    weight: Tensor,
    offset: Tensor,
    kernel_size: list[int],
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    groups: int,
    deformable_groups: int,
    modulated: bool,
) -> tuple[Tensor | None, ...]:
    """The gradients of the input, the weight, the offsets and the bias, in float32."""
    sampler = _Sampler(kernel_size, stride, padding, dilation, deformable_groups, modulated)
    sampler.check(input, weight, offset)
    grad_samples, grad_weight, grad_bias = convolve_backward(
        offset_out.float(), grad_output.float(), weight.float(), kernel_size, (0, 0), (1, 1), groups, [True] * 3
    )
    sampled = [input.float(), offset.float()]
    grad_input, grad_offset = pull_back(sampler, sampled, [grad_samples]) if has_values(input) else sampled
    return grad_input, grad_weight, grad_offset, grad_bias
