"""Group normalisation followed by a swish."""

import math

import torch
from torch import Tensor

from npusim.device.calls import Arguments
from npusim.numerics.dtypes import FLOATS, widen
from npusim.numerics.preconditions import require_shape
from npusim.ops.activations.pointwise import swish, swish_slope
from npusim.ops.limits import check_same_dtype, limit, same_dtype
from npusim.ops.registry import Tensors, operator
from npusim.target import machine
from npusim.target.chips import FROM_A2, Family
from npusim.target.errors import require

_SILU_DTYPES = same_dtype("npu_group_norm_silu", "weight", "bias")
_SWISH_DTYPES = same_dtype("npu_group_norm_swish", "weight", "bias")
_GROUP_WIDTH = limit(
    "npu_group_norm_swish.group_width", "has a backward pass for at most 4000 channels a group", "Use more groups."
)


def _sizes(x: Tensor, groups: int, weight: Tensor | None, bias: Tensor | None) -> tuple[int, int, int]:
    """Batch, channels and the number of positions."""
    require(x.dim() >= 2, f"input must have at least 2 dimensions, but has {list(x.shape)}")
    batch, channels = x.shape[:2]
    require(groups > 0 and channels % groups == 0, f"{channels} channels cannot be split into {groups} groups")
    for name, tensor in (("weight", weight), ("bias", bias)):
        if tensor is not None:
            require_shape(name, tensor, channels)
    return batch, channels, math.prod(x.shape[2:])


def _group_norm_swish(
    x: Tensor, groups: int, weight: Tensor | None, bias: Tensor | None, eps: float, scale: float, dtype: torch.dtype
) -> Tensors:
    sizes = _sizes(x, groups, weight, bias)
    wide = widen(x).contiguous()
    gamma = wide.new_ones(sizes[1]) if weight is None else weight.to(wide.dtype).contiguous()
    beta = wide.new_zeros(sizes[1]) if bias is None else bias.to(wide.dtype).contiguous()
    result, mean, rstd = torch.native_group_norm(wide, gamma, beta, *sizes, groups, eps)
    return swish(result, scale).to(x.dtype), mean.to(dtype), rstd.to(dtype)


@operator(
    """npu::npu_group_norm_silu(Tensor input, Tensor? weight, Tensor? bias, int group, float eps=0.00001)
    -> (Tensor, Tensor, Tensor)""",
    dtypes={"input": FLOATS, "weight": FLOATS, "bias": FLOATS},
)
def npu_group_norm_silu(input: Tensor, weight: Tensor | None, bias: Tensor | None, group: int, eps: float) -> Tensors:
    """Group normalisation and a SiLU, with each group's mean and reciprocal deviation."""
    check_same_dtype(_SILU_DTYPES, weight, bias)
    affine = bias if weight is None else weight
    dtype = (
        torch.result_type(input, affine) if affine is not None and machine.chip().family is Family.A5 else input.dtype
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
)
def npu_group_norm_swish(
    input: Tensor, num_groups: int, weight: Tensor, bias: Tensor, eps: float | None, swish_scale: float | None
) -> Tensors:
    """Group normalisation and a swish, with each group's mean and reciprocal deviation."""
    check_same_dtype(_SWISH_DTYPES, weight, bias)
    scale = 1.0 if swish_scale is None else swish_scale
    return _group_norm_swish(input, num_groups, weight, bias, 1e-5 if eps is None else eps, scale, weight.dtype)


@operator(
    """npu::npu_group_norm_swish_grad(Tensor grad, Tensor input, int num_groups, Tensor weight, Tensor bias,
    Tensor mean, Tensor rstd, bool[3] grad_input_mask, float? swish_scale=1.0) -> (Tensor, Tensor, Tensor)""",
    hints=("grad_input_mask",),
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
    batch, channels, positions = _sizes(input, num_groups, weight, bias)
    width = channels // num_groups
    _GROUP_WIDTH.check(width <= 4000, width)
    require_shape("grad", grad, *input.shape)
    require_shape("mean", mean, batch, num_groups)
    require_shape("rstd", rstd, batch, num_groups)
    x, dy = (widen(tensor).reshape(batch, num_groups, width, positions) for tensor in (input, grad))
    gamma, beta = (widen(tensor).reshape(num_groups, width, 1) for tensor in (weight, bias))
    scale = widen(rstd)[..., None, None]
    unit = (x - widen(mean)[..., None, None]) * scale
    dy = dy * swish_slope(unit * gamma + beta, 1.0 if swish_scale is None else swish_scale)
    dunit = dy * gamma
    dx = (dunit - dunit.mean((2, 3), keepdim=True) - unit * (dunit * unit).mean((2, 3), keepdim=True)) * scale
    dgamma, dbeta = (dy * unit).sum((0, 3)).flatten(), dy.sum((0, 3)).flatten()
    return dx.reshape(input.shape).to(input.dtype), dgamma.to(weight.dtype), dbeta.to(bias.dtype)
