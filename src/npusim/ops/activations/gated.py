"""Gated linear units: one half of a dimension, activated, multiplies the other."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from npusim.device.calls import Arguments
from npusim.numerics.blocks import blocks, blockwise
from npusim.numerics.dtypes import FLOATS, widen
from npusim.numerics.preconditions import require_choice, require_shape, require_within
from npusim.ops import row_kernels
from npusim.ops.activations.pointwise import gelu_form, swish
from npusim.ops.limits import DOCSTRINGS, page
from npusim.ops.quant.row_groups import ZERO_PAST_GROUPS
from npusim.ops.registry import Tensors, operator
from npusim.target.chips import FROM_A2
from npusim.target.errors import require


def _halved(x: Tensor, dim: int, name: str = "the input") -> list[int]:
    if not -x.dim() <= dim < x.dim() or x.shape[dim] % 2:
        require(False, f"{name} must have a size divisible by 2 along dim {dim}, but has shape {list(x.shape)}")
    shape = list(x.shape)
    shape[dim] //= 2
    return shape


def halves(x: Tensor, dim: int = -1, name: str = "the input") -> tuple[Tensor, Tensor]:
    """Views of the first and second half of a dimension."""
    half = _halved(x, dim, name)[dim]
    return x.narrow(dim, 0, half), x.narrow(dim, half, half)


def clipped_swiglu(gate: Tensor, linear: Tensor, alpha: float, limit: float, bias: float) -> Tensor:
    """The SwiGLU of GPT-OSS, on widened halves."""
    return swish(gate.clamp(max=limit), alpha) * (linear.clamp(-limit, limit) + bias)


@operator(
    "npu::npu_swiglu(Tensor self, int dim=-1) -> Tensor",
    gradient=lambda grads, self, dim: {"self": torch.ops.npu.npu_swiglu_backward(grads[0], self, dim)},
    dtypes={"self": FLOATS},
    source=page("npu_swiglu", beta=True),
)
def npu_swiglu(self: Tensor, dim: int) -> Tensor:
    """The SiLU of the first half of a dimension, times the second half."""

    def swiglu(block: Tensor) -> Tensor:
        wide = widen(block)
        gate, linear = wide.chunk(2, dim)
        return functional.silu(gate, inplace=wide is not block).mul_(linear)

    shape = _halved(self, dim)
    if row_kernels.take(self) and dim in (-1, self.dim() - 1):
        return row_kernels.swiglu(self)
    return blockwise(swiglu, shape, dim, self)


@operator("npu::npu_swiglu_backward(Tensor grad_output, Tensor self, int dim=-1) -> Tensor")
def npu_swiglu_backward(grad_output: Tensor, self: Tensor, dim: int) -> Tensor:
    """The gradient of the input."""
    require_shape("grad_output", grad_output, *_halved(self, dim))
    result = self.new_empty(self.shape)
    for block, grad, target in blocks(dim, self, grad_output, result):
        (gate, linear), (dgate, dlinear) = block.chunk(2, dim), target.chunk(2, dim)
        gate = widen(gate)
        share = torch.sigmoid(gate)
        rest = torch.addcmul(gate, gate, share, value=-1)
        torch.mul(share.mul_(grad), gate, out=dlinear)
        torch.addcmul(share.mul_(linear), share, rest, out=dgate)
    return result


@operator(
    """npu::npu_clipped_swiglu(Tensor x, *, Tensor? group_index=None, int dim=-1, float alpha=1.702, float limit=7.0,
    float bias=1.0, bool interleaved=True) -> Tensor""",
    dtypes={"x": FLOATS, "group_index": (torch.int64,)},
    chips=FROM_A2,
    limits=ZERO_PAST_GROUPS,
    shapes="group_index[_]",
)
def npu_clipped_swiglu(
    x: Tensor, group_index: Tensor | None, dim: int, alpha: float, limit: float, bias: float, interleaved: bool
) -> Tensor:
    """The SwiGLU of GPT-OSS, which clamps both halves and adds a bias to the linear one."""
    shape = _halved(x, dim, "x")
    # The dimensions from `dim` on count as one, so interleaving alternates along the last of them.
    rows = widen(x).reshape(math.prod(x.shape[:dim]), math.prod(x.shape[dim:]))
    gate, linear = (rows[:, ::2], rows[:, 1::2]) if interleaved else halves(rows)
    result = clipped_swiglu(gate, linear, alpha, limit, bias)
    if group_index is not None:
        require_within("group_index", group_index, 0, torch.iinfo(torch.int64).max)
        result.masked_fill_(torch.arange(rows.shape[0], device=x.device)[:, None] >= group_index.sum(), 0)
    return result.reshape(shape).to(x.dtype)


@operator("npu::npu_gelu_mul(Tensor input, *, str approximate='none') -> Tensor", dtypes={"input": FLOATS})
def npu_gelu_mul(input: Tensor, approximate: str) -> Tensor:
    """The GELU of the first half of the last dimension, times the second half."""
    gate, linear = halves(input)
    return functional.gelu(widen(gate), approximate=gelu_form(approximate)).mul_(linear).to(input.dtype)


def _geglu_parts(x: Tensor, dim: int, approximate: int, activate_left: bool) -> tuple[Tensor, Tensor, str]:
    require_choice("approximate", approximate, 0, 1)
    left, right = halves(x, dim)
    form = "tanh" if approximate else "none"
    return (left, right, form) if activate_left else (right, left, form)


def _geglu_gradient(
    grads: Tensors, outputs: Tensors, self: Tensor, dim: int, approximate: int, activate_left: bool
) -> Arguments:
    return {"self": torch.ops.npu.npu_geglu_grad(grads[0], self, outputs[1], dim, approximate, activate_left)}


@operator(
    "npu::npu_geglu(Tensor self, int dim=-1, int approximate=1, bool activate_left=False) -> (Tensor, Tensor)",
    gradient=_geglu_gradient,
    unsaved=lambda: (0,),
    non_differentiable=(1,),
    dtypes={"self": FLOATS},
    source=DOCSTRINGS,
)
def npu_geglu(self: Tensor, dim: int, approximate: int, activate_left: bool) -> tuple[Tensor, Tensor]:
    """The GELU of one half of a dimension times the other half, and that GELU alone."""
    gate, linear, form = _geglu_parts(self, dim, approximate, activate_left)
    activated = functional.gelu(widen(gate), approximate=form).to(self.dtype)
    return activated * linear, activated


@operator(
    """npu::npu_geglu_grad(Tensor grad_output, Tensor self, Tensor gelu, int dim=-1, int approximate=1,
    bool activate_left=False) -> Tensor""",
    shapes="grad_output[*S] gelu[*S]",
)
def npu_geglu_grad(
    grad_output: Tensor, self: Tensor, gelu: Tensor, dim: int, approximate: int, activate_left: bool
) -> Tensor:
    """The gradient of the input."""
    gate, linear, form = _geglu_parts(self, dim, approximate, activate_left)
    require_shape("grad_output", grad_output, *gate.shape)
    grad = widen(grad_output)
    dgate, dlinear = torch.ops.aten.gelu_backward(grad * linear, widen(gate), approximate=form), grad * gelu
    return torch.cat((dgate, dlinear) if activate_left else (dlinear, dgate), dim).to(self.dtype)
