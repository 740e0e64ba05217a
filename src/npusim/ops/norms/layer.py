"""Layer normalisation and its fusions with a residual sum."""

import torch
from torch import Tensor

from npusim.device.calls import Arguments
from npusim.numerics.dtypes import widen
from npusim.ops.norms.rms import normalised_dims, statistic
from npusim.ops.registry import Tensors, operator
from npusim.target.errors import require


def _layer_norm(x: Tensor, gamma: Tensor, beta: Tensor, epsilon: float) -> tuple[Tensor, Tensor, Tensor]:
    """The result, mean and reciprocal deviation of a widened tensor."""
    normalised_dims(x, gamma)
    return torch.native_layer_norm(x, gamma.shape, gamma.to(x.dtype), beta.to(x.dtype), epsilon)


def _layer_norm_backward(dy: Tensor, x: Tensor, gamma: Tensor, mean: Tensor, rstd: Tensor) -> Tensors:
    """The gradients of a widened tensor, of gamma and of beta."""
    leading = normalised_dims(x, gamma)[0]
    mean, rstd = statistic("mean", mean, x, leading), statistic("rstd", rstd, x, leading)
    weight = gamma.to(x.dtype)
    backward = torch.ops.aten.native_layer_norm_backward
    return backward(dy.to(x.dtype), x, gamma.shape, mean, rstd, weight, weight, [True] * 3)


def _affine(x: Tensor, shape: list[int], name: str, tensor: Tensor | None, neutral: float) -> Tensor:
    """A weight or bias in the normalised shape. The chip takes one of any shape that has as many elements."""
    trailing = x.shape[max(x.dim() - len(shape), 0) :]
    require(shape and list(trailing) == list(shape), f"normalized_shape is {shape} for an input of {list(x.shape)}")
    if tensor is None:
        return x.new_full(trailing, neutral)
    require(tensor.numel() == trailing.numel(), f"{name} must have shape {shape}, but has {list(tensor.shape)}")
    return tensor.reshape(trailing)


@operator(
    """npu::npu_layer_norm_eval(Tensor input, int[] normalized_shape, Tensor? weight=None, Tensor? bias=None,
    float eps=1e-05) -> Tensor""",
    deprecated=True,
)
def npu_layer_norm_eval(
    input: Tensor, normalized_shape: list[int], weight: Tensor | None, bias: Tensor | None, eps: float
) -> Tensor:
    """Layer normalisation that keeps nothing for a backward pass."""
    gamma, beta = (
        _affine(input, normalized_shape, "weight", weight, 1),
        _affine(input, normalized_shape, "bias", bias, 0),
    )
    return _layer_norm(widen(input), gamma, beta, eps)[0].to(input.dtype)


@operator(
    """npu::npu_layernorm_grad(Tensor grad_out, Tensor input, int[] normalized_shape, Tensor mean, Tensor rstd,
    Tensor? weight, Tensor? bias) -> (Tensor, Tensor, Tensor)""",
    hints=("bias",),
    limits="`rstd` holds the variance, as upstream's callers pass it; epsilon is taken to be 1e-5.",
    shapes="input[*S] grad_out[*S]",
)
def npu_layernorm_grad(
    grad_out: Tensor, input: Tensor, normalized_shape: list[int], mean: Tensor, rstd: Tensor, weight: Tensor | None
) -> Tensors:
    """The gradients of layer normalisation's input, weight and bias."""
    gamma = _affine(input, normalized_shape, "weight", weight, 1)
    dx, dgamma, dbeta = _layer_norm_backward(grad_out, widen(input), gamma, mean, (widen(rstd) + 1e-5).rsqrt())
    return dx.to(input.dtype), dgamma.to(gamma.dtype), dbeta.to(gamma.dtype)


def _add_gradient(grads: Tensors, outputs: Tensors, x1: Tensor, x2: Tensor, gamma: Tensor) -> Arguments:
    found = torch.ops.npu.npu_add_layer_norm_backward(grads[0], x1, x2, outputs[2], outputs[1], gamma, grads[3])
    return dict(zip(("x1", "x2", "gamma", "beta"), found))


@operator(
    """npu::npu_add_layer_norm(Tensor x1, Tensor x2, Tensor gamma, Tensor beta, float epsilon=1e-05,
    bool additional_output=False) -> (Tensor, Tensor, Tensor, Tensor)""",
    gradient=_add_gradient,
    unsaved=lambda: (0, 3),
    non_differentiable=(1, 2),
    hints=("additional_output",),
    limits="The sum is always returned; the chip leaves it unwritten unless `additional_output` is set.",
    shapes="x1[*S] x2[*S] gamma[*G] beta[*G]",
)
def npu_add_layer_norm(x1: Tensor, x2: Tensor, gamma: Tensor, beta: Tensor, epsilon: float) -> Tensors:
    """Layer normalisation of `x1 + x2`, with its mean, its reciprocal deviation and the sum."""
    dtype = x1.dtype if x1.dtype == x2.dtype else torch.float32
    total = widen(x1) + widen(x2)
    result, mean, rstd = _layer_norm(total, gamma, beta, epsilon)
    return result.to(dtype), mean.flatten(-gamma.dim()), rstd.flatten(-gamma.dim()), total.to(dtype)


@operator(
    """npu::npu_add_layer_norm_backward(Tensor? dy_opt, Tensor x1, Tensor x2, Tensor rstd, Tensor mean, Tensor gamma,
    Tensor? dsum_opt) -> (Tensor, Tensor, Tensor, Tensor)""",
    shapes="x1[*S] x2[*S] dy_opt[*S] dsum_opt[*S]",
)
def npu_add_layer_norm_backward(
    dy_opt: Tensor | None, x1: Tensor, x2: Tensor, rstd: Tensor, mean: Tensor, gamma: Tensor, dsum_opt: Tensor | None
) -> Tensors:
    """The gradients of both addends, of gamma and of beta."""
    dy = torch.zeros_like(x1) if dy_opt is None else dy_opt
    dx, dgamma, dbeta = _layer_norm_backward(dy, widen(x1) + widen(x2), gamma, mean, rstd)
    if dsum_opt is not None:
        dx += dsum_opt
    return dx.to(x1.dtype), dx.to(x1.dtype, copy=True), dgamma, dbeta


def _deep_gradient(grads: Tensors, outputs: Tensors, x: Tensor, gx: Tensor, gamma: Tensor, alpha: float) -> Arguments:
    found = torch.ops.npu.npu_deep_norm_backward(grads[2], x, gx, gamma, outputs[0], outputs[1], alpha)
    return dict(zip(("x", "gx", "beta", "gamma"), found))


@operator(
    """npu::npu_deep_norm(Tensor x, Tensor gx, Tensor beta, Tensor gamma, float alpha=0.3, float epsilon=1e-06)
    -> (Tensor, Tensor, Tensor)""",
    gradient=_deep_gradient,
    unsaved=lambda: (2,),
    non_differentiable=(0, 1),
    shapes="x[*S] gx[*S] gamma[*G] beta[*G]",
)
def npu_deep_norm(x: Tensor, gx: Tensor, beta: Tensor, gamma: Tensor, alpha: float, epsilon: float) -> Tensors:
    """The mean, the reciprocal deviation and the layer normalisation of `alpha * x + gx`."""
    result, mean, rstd = _layer_norm(widen(gx).add(widen(x), alpha=alpha), gamma, beta, epsilon)
    return mean, rstd, result.to(x.dtype)


@operator(
    """npu::npu_deep_norm_backward(Tensor dy, Tensor x, Tensor gx, Tensor gamma, Tensor mean, Tensor rstd,
    float alpha=0.3) -> (Tensor, Tensor, Tensor, Tensor)""",
    shapes="x[*S] gx[*S] dy[*S]",
)
def npu_deep_norm_backward(
    dy: Tensor, x: Tensor, gx: Tensor, gamma: Tensor, mean: Tensor, rstd: Tensor, alpha: float
) -> Tensors:
    """The gradients of x, gx, beta and gamma."""
    dsum, dgamma, dbeta = _layer_norm_backward(dy, widen(gx).add(widen(x), alpha=alpha), gamma, mean, rstd)
    return (dsum * alpha).to(x.dtype), dsum.to(gx.dtype), dbeta, dgamma
