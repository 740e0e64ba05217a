"""Deformable convolution: sample the input at shifted taps, then convolve the samples."""

from dataclasses import dataclass

import torch
from torch import Tensor

from npusim.device.calls import Arguments
from npusim.numerics.preconditions import require_rank, require_shape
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
)


@dataclass
class _Sampler:
    """`stride` and `dilation` are in NCHW order, and `padding` is top, bottom, left, right."""

    kernel_size: list[int]
    stride: list[int]
    padding: list[int]
    dilation: list[int]
    groups: int
    modulated: bool

    def check(self, input: Tensor, weight: Tensor) -> None:
        require_rank("input", input, 4)
        require_shape("weight", weight, None, None, *self.kernel_size)
        require(len(self.padding) == 4, f"padding must have 4 entries, but is {self.padding}")
        for name, steps in (("stride", self.stride), ("dilation", self.dilation)):
            require(
                len(steps) == 4 and steps[:2] == [1, 1] and min(steps) > 0,
                f"{name} must be [1, 1, height, width], all positive, but is {steps}",
            )
        require(
            self.groups > 0 and input.shape[1] % self.groups == 0,
            f"deformable_groups must divide the {input.shape[1]} channels, but is {self.groups}",
        )
        taps = weight.shape[2] * weight.shape[3]
        _KERNEL_SIZE.check(taps <= 2048 and taps * weight.shape[1] <= 65535, f"a weight of {list(weight.shape)}")

    def regular_taps(self, axis: int, size: int) -> Tensor:
        """Where each tap of each output would be without an offset."""
        before, after = self.padding[2 * axis : 2 * axis + 2]
        taps = torch.arange(self.kernel_size[axis]) * self.dilation[2 + axis]
        return torch.arange(-before, max(size + after - int(taps[-1]), -before), self.stride[2 + axis])[:, None] + taps

    def __call__(self, input: Tensor, offset: Tensor) -> Tensor:
        """The channels of `offset` are every x shift, then every y shift, then every modulation."""
        batch, channels, height, width = input.shape
        rows, columns = self.regular_taps(0, height), self.regular_taps(1, width)
        planes = 3 if self.modulated else 2, self.groups, *self.kernel_size
        require_shape("offset", offset, batch, torch.Size(planes).numel(), len(rows), len(columns))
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
        return samples.reshape(batch, channels, rows.numel(), columns.numel())


def _result_dtype(input: Tensor) -> torch.dtype:
    return input.dtype if machine.chip().family is Family.A5 else torch.float32


def _shape(input: Tensor, weight: Tensor, offset: Tensor, kernel_size: list[int]) -> tuple[Tensor, Tensor]:
    batch, _, height, width = offset.shape
    shapes = (weight.shape[0], height, width), (input.shape[1], height * kernel_size[0], width * kernel_size[1])
    result, samples = (input.new_empty(batch, *shape, dtype=_result_dtype(input)) for shape in shapes)
    return result, samples


def _gradient(
    grads: tuple[Tensor, ...],
    outputs: tuple[Tensor, ...],
    input: Tensor,
    weight: Tensor,
    offset: Tensor,
    kernel_size: list[int],
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    groups: int,
    deformable_groups: int,
    modulated: bool,
) -> Arguments:
    settings = kernel_size, stride, padding, dilation, groups, deformable_groups, modulated
    found = torch.ops.npu.npu_deformable_conv2dbk(input, grads[0], outputs[1], weight, offset, *settings)
    return dict(zip(("input", "weight", "offset", "bias"), found))


@operator(
    """npu::npu_deformable_conv2d(Tensor input, Tensor weight, Tensor offset, Tensor? bias, int[2] kernel_size,
    int[] stride, int[] padding, int[4] dilation=[1,1,1,1], int groups=1, int deformable_groups=1, bool modulated=True)
    -> (Tensor, Tensor)""",
    shape=_shape,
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
    sampler.check(input, weight)
    samples = sampler(input.float(), offset.float())
    result = convolve(
        samples, weight.float(), None if bias is None else bias.float(), kernel_size, (0, 0), (1, 1), groups
    )
    return result.to(_result_dtype(input)), samples.to(_result_dtype(input))


@operator(
    """npu::npu_deformable_conv2dbk(Tensor input, Tensor grad_output, Tensor offset_out, Tensor weight, Tensor offset,
    int[2] kernel_size, int[] stride, int[] padding, int[4] dilation=[1,1,1,1], int groups=1, int deformable_groups=1,
    bool modulated=True) -> (Tensor, Tensor, Tensor, Tensor)""",
    shape=lambda input, weight, offset: tuple(each.float() for each in (input, weight, offset, weight[:, 0, 0, 0])),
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
    sampler.check(input, weight)
    grad_samples, grad_weight, grad_bias = convolve_backward(
        offset_out.float(), grad_output.float(), weight.float(), kernel_size, (0, 0), (1, 1), groups, [True] * 3
    )
    grad_input, grad_offset = pull_back(sampler, [input.float(), offset.float()], [grad_samples])
    return grad_input, grad_weight, grad_offset, grad_bias
