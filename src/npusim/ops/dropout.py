"""Dropout with an explicit mask: one bit or one byte an element, set where the element is kept."""

import math

import torch
from torch import Tensor

from npusim.device.calls import Arguments
from npusim.device.random import kernel_generator
from npusim.numerics.bits import pack_bits, unpack_bits
from npusim.numerics.dtypes import widen
from npusim.numerics.preconditions import has_values, require_broadcast, require_range
from npusim.numerics.sizes import round_up
from npusim.ops.limits import limit, page
from npusim.ops.registry import Tensors, operator
from npusim.ops.tensors.arguments import require_dim, require_size
from npusim.target.errors import require

_SOFTMAX_PROBABILITY = limit(
    "npu_dropout_with_add_softmax.prob",
    "needs `prob` below 1",
    "Use zeros for the result.",
    source=page("npu_dropout_with_add_softmax", beta=True),
    proof="sample(npu_dropout_with_add_softmax, prob=<<1.0|0.5>>)",
)


def _padded(count: int) -> int:
    """Masks are made 128 elements at a time."""
    return round_up(count, 128)


def _require_probability(p: float) -> None:
    require(0 <= p <= 1, f"dropout probability has to be between 0 and 1, but got p = {p}")


def draw_keep(count: int, p: float, generator: torch.Generator | None = None, like: Tensor | None = None) -> Tensor:
    """If `like` has no values, nor has the result."""
    _require_probability(p)
    if like is not None and not has_values(like):
        return like.new_empty(count, dtype=torch.bool)
    if p == 0:
        return torch.ones(count, dtype=torch.bool)
    return torch.rand(count, generator=generator or kernel_generator(), dtype=torch.float32) >= p


def read_keep(mask: Tensor, like: Tensor, elements_a_byte: int) -> Tensor:
    count = like.numel()
    require(mask.dtype == torch.uint8, f"mask should be torch.uint8 dtype, but is {mask.dtype}")
    covered = mask.numel() * elements_a_byte
    require(covered >= count, f"mask covers {covered} elements, but the input has {count}")
    return (mask.flatten()[:count].bool() if elements_a_byte == 1 else unpack_bits(mask, count)).view(like.shape)


def drop(x: Tensor, keep: Tensor, p: float) -> Tensor:
    _require_probability(p)
    require(x.is_floating_point(), f"dropout only supports floating-point dtypes, but got {x.dtype}")
    return (x * (1 / (1 - p) if p < 1 else 0)).masked_fill_(~keep, 0)


@operator("npusim::bit_mask(Tensor like, int[] size, float p) -> Tensor")
def _bit_mask(like: Tensor | None, size: list[int], p: float, generator: torch.Generator | None = None) -> Tensor:
    """The work of `npu_dropout_gen_mask`: an operator, so that each replay of a graph draws anew."""
    require_size("size", size)
    return pack_bits(draw_keep(_padded(math.prod(size)), p, generator, like))


@operator(
    """npu::_npu_dropout_gen_mask.Tensor(Tensor self, int[] size, float p, int seed, int offset, *,
    bool? parallel=True, bool? sync=None) -> Tensor""",
    hints=("parallel", "sync"),
)
def seeded_bit_mask(size: list[int], p: float, seed: int, offset: int, self: Tensor | None = None) -> Tensor:
    """A mask of one bit an element, set with probability `1 - p`, that depends only on `seed` and `offset`."""
    return _bit_mask(self, size, p, torch.Generator().manual_seed(hash((seed, offset))))


@operator(
    """npu::npu_dropout_gen_mask(int[] size, float p, *, ScalarType? dtype=None, Layout? layout=None,
    Device? device=None, bool? pin_memory=None) -> Tensor""",
    on_device=True,
    hints=("dtype",),  # the precision in which the chip takes `p`
)
def npu_dropout_gen_mask(
    size: list[int],
    p: float,
    device: torch.device | None,
    layout: torch.layout | None = None,
    pin_memory: bool | None = None,
) -> Tensor:
    """A mask of one bit an element, set with probability `1 - p`, drawn from the device's generator."""
    require(device is not None and device.type == "npu", f"device must be an npu, but is {device}")
    return torch.ops.npusim.bit_mask(torch.empty(0, layout=layout, device=device, pin_memory=pin_memory), size, p)


@operator("npu::npu_dropout_backward(Tensor grad_output, Tensor mask, float p) -> Tensor")
def npu_dropout_backward(grad_output: Tensor, mask: Tensor, p: float) -> Tensor:
    """The gradient of dropout, from its bit mask."""
    return drop(grad_output, read_keep(mask, grad_output, 8), p)


def _bit_gradient(grads: Tensors, outputs: Tensors, p: float) -> Arguments:
    return {"self": torch.ops.npu.npu_dropout_backward(grads[0], outputs[1], p)}


@operator("npu::npu_dropout_do_mask(Tensor self, Tensor mask, float p) -> (Tensor, Tensor)", gradient=_bit_gradient)
def npu_dropout_do_mask(self: Tensor, mask: Tensor, p: float) -> tuple[Tensor, Tensor]:
    """Dropout by a given bit mask, and a copy of the mask."""
    return npu_dropout_backward(self, mask, p), mask.clone()


@operator("npu::_npu_dropout(Tensor self, float p) -> (Tensor, Tensor)", gradient=_bit_gradient)
def npu_dropout(self: Tensor, p: float) -> tuple[Tensor, Tensor]:
    """Dropout, and its bit mask."""
    keep = draw_keep(_padded(self.numel()), p, like=self)
    return drop(self, keep[: self.numel()].view(self.shape), p), pack_bits(keep)


@operator("npu::_dropout_with_byte_mask_backward(Tensor grad_output, Tensor mask, float p) -> Tensor")
def byte_mask_backward(grad_output: Tensor, mask: Tensor, p: float) -> Tensor:
    """The gradient of dropout, from its byte mask."""
    return drop(grad_output, read_keep(mask, grad_output, 1), p)


def _byte_gradient(grads: Tensors, outputs: Tensors, p: float) -> Arguments:
    return {"self": torch.ops.npu._dropout_with_byte_mask_backward(grads[0], outputs[1], p)}


@operator("npu::_dropout_with_byte_mask(Tensor self, float p) -> (Tensor, Tensor)", gradient=_byte_gradient)
def byte_mask_dropout(self: Tensor, p: float) -> tuple[Tensor, Tensor]:
    """Dropout, and its byte mask."""
    keep = draw_keep(self.numel(), p, like=self).view(self.shape)
    return drop(self, keep, p), keep.to(torch.uint8)


@operator(
    "npu::dropout_with_byte_mask(Tensor self, float p, bool train) -> Tensor",
    gradient="composite",
    on_device=True,
    deprecated=True,
)
def dropout_with_byte_mask(self: Tensor, p: float, train: bool) -> Tensor:
    """Dropout that keeps a byte mask for backward; without `train`, a copy."""
    return torch.ops.npu._dropout_with_byte_mask(self, p)[0] if train else self.clone()


def _softmax_gradient(grads: Tensors, outputs: Tensors, alpha: float, prob: float, dim: int) -> Arguments:
    found = torch.ops.npu.npu_dropout_with_add_softmax_backward(grads[2], outputs[0], outputs[1], alpha, prob, dim)
    return dict(zip(("self", "x1"), found))


@operator(
    """npu::npu_dropout_with_add_softmax(Tensor self, Tensor x1, Scalar alpha, float prob, int dim)
    -> (Tensor, Tensor, Tensor)""",
    gradient=_softmax_gradient,
    non_differentiable=(0, 1),
    limits="As upstream, `x1` receives the incoming gradient unchanged, not its true gradient.",
    deprecated=True,
)
def npu_dropout_with_add_softmax(self: Tensor, x1: Tensor, alpha: float, prob: float, dim: int) -> Tensors:
    """The byte mask, `softmax(x1 + alpha * self)`, and that after dropout."""
    require_broadcast("x1", x1, self.shape)
    _SOFTMAX_PROBABILITY.check(prob < 1, prob)
    require_range("prob", prob, 0, 1)
    require_dim(dim, self.dim())
    probabilities = torch.add(x1, widen(self), alpha=alpha).softmax(dim).to(self.dtype)
    mask = draw_keep(_padded(self.numel()), prob, like=self).view(torch.uint8)
    return mask, probabilities, byte_mask_backward(probabilities, mask, prob)


@operator(
    """npu::npu_dropout_with_add_softmax_backward(Tensor grad, Tensor mask, Tensor softmax_out, Scalar alpha,
    float prob, int dim) -> (Tensor, Tensor)""",
    shapes="softmax_out[*S] grad[*S]",
)
def npu_dropout_with_add_softmax_backward(
    grad: Tensor, mask: Tensor, softmax_out: Tensor, alpha: float, prob: float, dim: int
) -> tuple[Tensor, Tensor]:
    """The gradient of the scaled scores, and `grad` itself for the other addend."""
    require_range("prob", prob, 0, 1)
    require_dim(dim, grad.dim())
    product = byte_mask_backward(widen(grad), mask, prob)
    if not has_values(grad):
        return softmax_out.new_empty(grad.shape), grad.clone()
    product.mul_(softmax_out)
    product.addcmul_(softmax_out, product.sum(dim, keepdim=True), value=-1)
    return product.mul_(alpha).to(softmax_out.dtype), grad.clone()
