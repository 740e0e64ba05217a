"""Group normalisation followed by a swish."""

import math

import torch
from torch import Tensor

from npusim.device.calls import Arguments
from npusim.numerics.dtypes import FLOATS, widen
from npusim.ops.activations.pointwise import swish, swish_slope
from npusim.ops.limits import check_same_dtype, limit, same_dtype
from npusim.ops.registry import Tensors, operator
from npusim.target import machine
from npusim.target.chips import FROM_A2, Family
from npusim.target.errors import require

_SILU_DTYPES = same_dtype("npu_group_norm_silu", "weight", "bias")
_SWISH_DTYPES = same_dtype("npu_group_norm_swish", "weight", "bias")
_GROUP_WIDTH = limit(
    "npu_group_norm_swish.group_width",
    "has a backward pass for at most 4000 channels a group",
    "Use more groups.",
    proof="""
        x, weight = f32(1, <<4001|4000>>, 2).requires_grad_(), f32(<<4001|4000>>)
        torch_npu.npu_group_norm_swish(x, 1, weight, weight)[0].sum().backward()
    """,
)


def _group_width(name: str, groups: int, x: Tensor) -> int:
    require(groups > 0 and x.shape[1] % groups == 0, f"{name} must divide the {x.shape[1]} channels, but is {groups}")
    return x.shape[1] // groups


def _group_norm_swish(
    x: Tensor, groups: int, weight: Tensor | None, bias: Tensor | None, eps: float, scale: float, dtype: torch.dtype
) -> Tensors:
    wide, sizes = widen(x).contiguous(), (x.shape[0], x.shape[1], math.prod(x.shape[2:]))
    gamma = wide.new_ones(sizes[1]) if weight is None else weight.to(wide.dtype).contiguous()
    beta = wide.new_zeros(sizes[1]) if bias is None else bias.to(wide.dtype).contiguous()
    result, mean, rstd = torch.native_group_norm(wide, gamma, beta, *sizes, groups, eps)
    return swish(result, scale).to(x.dtype), mean.to(dtype), rstd.to(dtype)


@operator(
    """npu::npu_group_norm_silu(Tensor input, Tensor? weight, Tensor? bias, int group, float eps=0.00001)
    -> (Tensor, Tensor, Tensor)""",
    dtypes={"input": FLOATS, "weight": FLOATS, "bias": FLOATS},
    shapes="input[_,C+,...] weight[C] bias[C]",
)
def npu_group_norm_silu(input: Tensor, weight: Tensor | None, bias: Tensor | None, group: int, eps: float) -> Tensors:
    """Group normalisation and a SiLU, with each group's mean and reciprocal deviation."""
    _group_width("group", group, input)
    check_same_dtype(_SILU_DTYPES, weight, bias)
    affine = bias if weight is None else weight
    dtype = (
        input.dtype if affine is None or machine.chip().family is not Family.A5 else torch.result_type(input, affine)
    )
    return _group_norm_swish(input, group, weight, bias, eps, 1.0, dtype)


def _gradient(
    grads: Tensors, outputs: Tensors, input: Tensor, num_groups: int, weight: Tensor, bias: Tensor, swish_scale: float
) -> Arguments:
    backward = torch.ops.npu.npu_group_norm_swish_grad
    found = backward(grads[0], input, num_groups, weight, bias, *outputs[1:], [True] * 3, swish_scale)
    return dict(zip(("input", "weight", "bias"), found))


@operator(
    """npu::npu_group_norm_swish(Tensor input, int num_groups, Tensor weight, Tensor bias, float? eps=1e-5,
    float? swish_scale=1.0) -> (Tensor, Tensor, Tensor)""",
    gradient=_gradient,
    unsaved=lambda: (0,),
    dtypes={"input": FLOATS, "weight": FLOATS},
    chips=FROM_A2,
    shapes="input[_,C+,...] weight[C] bias[C]",
)
def npu_group_norm_swish(
    input: Tensor, num_groups: int, weight: Tensor, bias: Tensor, eps: float | None, swish_scale: float | None
) -> Tensors:
    """Group normalisation and a swish, with each group's mean and reciprocal deviation."""
    _group_width("num_groups", num_groups, input)
    check_same_dtype(_SWISH_DTYPES, weight, bias)
    scale = 1.0 if swish_scale is None else swish_scale
    return _group_norm_swish(input, num_groups, weight, bias, 1e-5 if eps is None else eps, scale, weight.dtype)


@operator(
    """npu::npu_group_norm_swish_grad(Tensor grad, Tensor input, int num_groups, Tensor weight, Tensor bias,
    Tensor mean, Tensor rstd, bool[3] grad_input_mask, float? swish_scale=1.0) -> (Tensor, Tensor, Tensor)""",
    hints=("grad_input_mask",),
    shapes="input[B,C,*S] grad[B,C,*S] weight[C] bias[C] mean[B,num_groups] rstd[B,num_groups]",
    limits="All three gradients are computed; `grad_input_mask` only lets the chip skip some.",
)
def npu_group_norm_swish_grad(
    grad: Tensor,
    input: Tensor,
    num_groups: int,
    weight: Tensor,
    bias: Tensor,
    mean: Tensor,
    rstd: Tensor,
    swish_scale: float | None,
) -> Tensors:
    """The gradients of the input, the weight and the bias."""
    width, positions = _group_width("num_groups", num_groups, input), math.prod(input.shape[2:])
    _GROUP_WIDTH.check(width <= 4000, width)
    x, dy = (widen(tensor).reshape(*mean.shape, width, positions) for tensor in (input, grad))
    gamma, beta = (widen(tensor).reshape(num_groups, width, 1) for tensor in (weight, bias))
    scale = widen(rstd)[..., None, None]
    unit = (x - widen(mean)[..., None, None]) * scale
    dy = dy * swish_slope(unit * gamma + beta, 1.0 if swish_scale is None else swish_scale)
    dunit = dy * gamma
    dx = (dunit - dunit.mean((2, 3), keepdim=True) - unit * (dunit * unit).mean((2, 3), keepdim=True)) * scale
    dgamma, dbeta = (dy * unit).sum((0, 3)).flatten(), dy.sum((0, 3)).flatten()
    return dx.reshape(input.shape).to(input.dtype), dgamma.to(weight.dtype), dbeta.to(bias.dtype)
