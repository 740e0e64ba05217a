"""Softmax over the last dimension, fused with scaling and masking."""

import math

import torch
from torch import Tensor

from npusim.device.calls import Arguments
from npusim.numerics.dtypes import FLOATS, widen
from npusim.numerics.preconditions import require_broadcast
from npusim.ops.limits import limit
from npusim.ops.registry import operator
from npusim.target.chips import BEFORE_950
from npusim.target.errors import require

_MASKED_SCORE = -10000.0  # finite, so a row that is all masked comes out uniform

# The page asks for multiples of 32, but MindSpeed sends this kernel multiples of 16.
_SIZE = limit(
    "npu_scaled_masked_softmax.size",
    "needs the last two dimensions of `x` to be multiples of 16, and the last between 32 and 4096",
    "Pad the scores, or use masked_fill and softmax.",
    BEFORE_950,
    proof="torch_npu.npu_scaled_masked_softmax(f16(1, 1, <<24|32>>, 32), bools(1, 1, <<24|32>>, 32))",
)
_TRIANGLE = limit(
    "npu_scaled_masked_softmax.fixed_triu_mask",
    "takes only `fixed_triu_mask=False`",
    "Pass the triangle as mask.",
    proof="sample(npu_scaled_masked_softmax, fixed_triu_mask=<<True|False>>)",
)


def softmax_backward(grad: Tensor, probabilities: Tensor) -> Tensor:
    product = widen(grad) * widen(probabilities)
    return product - probabilities * product.sum(-1, keepdim=True)


def _hidden(x: Tensor, mask: Tensor, fixed_triu_mask: bool) -> Tensor:
    require_broadcast("mask", mask, x.shape)
    _TRIANGLE.check(not fixed_triu_mask, True)
    return x.new_ones(x.shape[-2:], dtype=torch.bool).triu(1) if fixed_triu_mask else mask.bool()


def _gradient(
    grads: tuple[Tensor], outputs: tuple[Tensor], mask: Tensor, scale: float, fixed_triu_mask: bool
) -> Arguments:
    return {"x": torch.ops.npu.npu_scaled_masked_softmax_backward(grads[0], outputs[0], mask, scale, fixed_triu_mask)}


@operator(
    "npu::npu_scaled_masked_softmax(Tensor x, Tensor mask, Scalar scale=1, bool fixed_triu_mask=False) -> Tensor",
    shapes="x[...,_,_]",
    gradient=_gradient,
    unsaved=lambda: ("x",),
    dtypes={"x": FLOATS, "mask": (torch.bool,)},
)
def npu_scaled_masked_softmax(x: Tensor, mask: Tensor, scale: float, fixed_triu_mask: bool) -> Tensor:
    """The softmax of the scaled scores, those under the mask being replaced by -10000."""
    hidden = _hidden(x, mask, fixed_triu_mask)
    height, width = x.shape[-2:]
    _SIZE.check(height % 16 == width % 16 == 0 and 32 <= width <= 4096, list(x.shape))
    return (widen(x) * scale).masked_fill_(hidden, _MASKED_SCORE).softmax(-1).to(x.dtype)


@operator(
    """npu::npu_scaled_masked_softmax_backward(Tensor y_grad, Tensor y, Tensor mask, Scalar scale,
    bool fixed_triu_mask) -> Tensor""",
    shapes="y[*B,M,N] y_grad[*B,M,N]",
)
def npu_scaled_masked_softmax_backward(
    y_grad: Tensor, y: Tensor, mask: Tensor, scale: float, fixed_triu_mask: bool
) -> Tensor:
    """The gradient of the scores."""
    hidden = _hidden(y, mask, fixed_triu_mask)
    return softmax_backward(y_grad, y).mul_(scale).masked_fill_(hidden, 0).to(y_grad.dtype)


@operator(
    """npu::npu_masked_softmax_with_rel_pos_bias(Tensor x, Tensor? atten_mask, Tensor relative_pos_bias,
    float scale_value=1.0, int inner_precision_mode=0) -> Tensor""",
    shapes="x[_,_,M,N]|[_,_,_,M,N] atten_mask[_+,M|1,N|1]|[_+,_+,M|1,N|1]|[_+,_+,_+,M|1,N|1]",
)
def npu_masked_softmax_with_rel_pos_bias(
    x: Tensor, atten_mask: Tensor | None, relative_pos_bias: Tensor, scale_value: float
) -> Tensor:
    """The softmax of Swin's window attention: scaled scores, plus a mask for each window, plus a bias.

    `x` is [B, W, N, S1, S2] or has B and W merged; the mask has one plane a window.
    """
    require_broadcast("relative_pos_bias", relative_pos_bias, (1, 1, *x.shape[-3:]))
    scores = widen(x) * scale_value
    if atten_mask is not None:
        planes = atten_mask.flatten(0, -3)[:, None]
        count, windows = planes.shape[0], math.prod(x.shape[:-3])
        require(windows % count == 0, f"atten_mask has {count} windows, which must divide x's {windows}")
        scores = scores.reshape(windows // count, count, *x.shape[-3:]) + planes
    return (scores + relative_pos_bias).softmax(-1).reshape(x.shape).to(x.dtype)


@operator("npu::npu_attn_softmax_(Tensor(a!) self) -> Tensor(a!)", in_place=True)
def npu_attn_softmax_(self: Tensor) -> Tensor:
    """Softmax over the last dimension, in place."""
    return self.softmax(-1)


@operator(
    "npu::npu_attn_softmax_backward_(Tensor(a!) self, Tensor grad_output, Tensor values) -> Tensor(a!)",
    in_place=True,
    shapes="self[*B,M,N] grad_output[*B,M,D] values[...,N,D]",
)
def npu_attn_softmax_backward_(self: Tensor, grad_output: Tensor, values: Tensor) -> Tensor:
    """Replace the probabilities in `self` by the gradient of the scores, given that of `self @ values`."""
    require_broadcast("values", values, (*self.shape[:-2], *values.shape[-2:]))
    grad = (widen(grad_output) @ widen(values).mT).to(grad_output.dtype)
    return softmax_backward(grad, self).to(self.dtype)
