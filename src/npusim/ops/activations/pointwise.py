"""Element-wise activations and their derivatives."""

import torch
from torch import Tensor
from torch.nn import functional

from npusim.numerics.dtypes import FLOATS, widen
from npusim.ops.limits import page
from npusim.ops.registry import operator
from npusim.target.errors import require

npu = torch.ops.npu

_FAST_GELU_SCALE = 1.702


def swish(x: Tensor, scale: float) -> Tensor:
    return functional.silu(x) if scale == 1 else x * torch.sigmoid(x * scale)


def swish_slope(x: Tensor, scale: float) -> Tensor:
    gate = torch.sigmoid(x * scale)
    return gate * (1 + x * scale * (1 - gate))


def fast_gelu(x: Tensor) -> Tensor:
    return swish(widen(x), _FAST_GELU_SCALE)


def gelu_form(approximate: str) -> str:
    require(approximate in ("none", "tanh"), f"approximate argument must be either none or tanh, not {approximate!r}")
    return approximate


@operator(
    "npu::npu_gelu(Tensor self, *, str approximate='none') -> Tensor",
    gradient=lambda grads, self, approximate: {"self": npu.npu_gelu_backward(grads[0], self, approximate=approximate)},
    dtypes={"self": FLOATS},
)
def npu_gelu(self: Tensor, approximate: str) -> Tensor:
    """GELU, exact or by tanh."""
    return functional.gelu(self, approximate=gelu_form(approximate))  # ATen's kernel widens and rounds once


@operator("npu::npu_gelu_backward(Tensor grad_output, Tensor self, *, str approximate='none') -> Tensor")
def npu_gelu_backward(grad_output: Tensor, self: Tensor, approximate: str) -> Tensor:
    """The gradient of the input."""
    fits = all(a == b or 1 in (a, b) for a, b in zip(reversed(grad_output.shape), reversed(self.shape)))
    require(fits, f"grad_output must broadcast with the input's {list(self.shape)}, but has {list(grad_output.shape)}")
    grad, x = torch.broadcast_tensors(widen(grad_output), widen(self))
    found = torch.ops.aten.gelu_backward(grad, x, approximate=gelu_form(approximate))
    return found.to(torch.result_type(grad_output, self))


_FAST_GELU = {
    "gradient": lambda grads, self: {"self": npu.npu_fast_gelu_backward(grads[0], self)},
    "dtypes": {"self": FLOATS},
    "source": page("npu_fast_gelu"),
}


@operator("npu::fast_gelu(Tensor self) -> Tensor", **_FAST_GELU)
@operator("npu::npu_fast_gelu(Tensor self) -> Tensor", **_FAST_GELU)
def npu_fast_gelu(self: Tensor) -> Tensor:
    """`x * sigmoid(1.702 * x)`."""
    return fast_gelu(self).to(self.dtype)


@operator("npu::npu_fast_gelu_backward(Tensor grad, Tensor self) -> Tensor", shapes="self[*S] grad[*S]")
def npu_fast_gelu_backward(grad: Tensor, self: Tensor) -> Tensor:
    """The gradient of the input."""
    return (swish_slope(widen(self), _FAST_GELU_SCALE) * grad).to(self.dtype)


@operator("npu::npu_silu_(Tensor(a!) self) -> Tensor(a!)", in_place=True)
@operator(
    "npu::npu_silu(Tensor self) -> Tensor",
    gradient=lambda grads, outputs, self: {"self": npu.npu_silu_backward(grads[0], self, outputs[0])},
    deprecated=True,
)
def npu_silu(self: Tensor) -> Tensor:
    """`x * sigmoid(x)`."""
    return functional.silu(self)


@operator(
    "npu::npu_silu_backward(Tensor grad_output, Tensor x0, Tensor x1) -> Tensor", shapes="grad_output[*S] x0[*S] x1[*S]"
)
def npu_silu_backward(grad_output: Tensor, x0: Tensor, x1: Tensor) -> Tensor:
    """The gradient of the input `x0`, given also the output `x1`."""
    gate = torch.sigmoid(widen(x0))
    return ((gate + x1 * (1 - gate)) * grad_output).to(grad_output.dtype)


@operator(
    "npu::npu_mish(Tensor self) -> Tensor",
    gradient=lambda grads, self: {"self": npu.npu_mish_backward(grads[0], self)},
    deprecated=True,
)
def npu_mish(self: Tensor) -> Tensor:
    """`x * tanh(softplus(x))`."""
    return functional.mish(self)


@operator("npu::npu_mish_backward(Tensor grad, Tensor input) -> Tensor", shapes="input[*S] grad[*S]")
def npu_mish_backward(grad: Tensor, input: Tensor) -> Tensor:
    """The gradient of the input."""
    return torch.ops.aten.mish_backward(widen(grad), widen(input)).to(input.dtype)
