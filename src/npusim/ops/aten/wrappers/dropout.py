"""`native_dropout`, which `F.dropout` calls. Its mask has one bit an element."""

from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from npusim.ops.aten.wrappers.declaration import Kernel, gives, replaces, wrapper
from npusim.ops.dropout import npu_dropout_backward
from npusim.rules.rule import Rule

_SOURCE = wrapper("NativeDropout")
_inside_torchs = ContextVar("inside_torchs", default=False)  # each level of a transform comes by here

BIT_MASK = Rule(
    "native_dropout.mask",
    "the mask of `native_dropout` is flat uint8 with one bit an element, not bools of the input's shape",
    "Draw a mask of your own if you need to read it.",
    _SOURCE,
    severity="warning",
    proof="assert torch.native_dropout(f32(4, 8), 0.5, <<True|False>>)[1].shape == (4, 8)",
)
SECOND_GRADIENT = Rule(
    "native_dropout.second_gradient",
    "dropout has no second derivative, because torch's formula for it multiplies by the mask of bits",
    "Multiply by a mask of your own: x * torch.empty_like(x).bernoulli_(1 - p) / (1 - p).",
    _SOURCE,
    proof="""
        x = f32(4, 8).requires_grad_()
        (slope,) = torch.autograd.grad(F.dropout(x, <<0.5|0.0>>).square().sum(), x, create_graph=True)
        slope.sum().backward()
    """,
)


class NativeDropout(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, p: float) -> tuple[Tensor, Tensor]:
        with torch._C._AutoDispatchBelowAutograd():
            result, mask = torch.ops.npu._npu_dropout.default(input, p)
        ctx.save_for_backward(mask)
        ctx.set_materialize_grads(False)
        ctx.p = p
        return result, mask

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, None]:
        return None if grads[0] is None else NativeDropoutBackward.apply(grads[0], *ctx.saved_tensors, ctx.p), None


class NativeDropoutBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, grad: Tensor, mask: Tensor, p: float) -> Tensor:
        ctx.mask, ctx.p = mask, p
        return torch.ops.npu.npu_dropout_backward.default(grad, mask, p)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None, None]:
        SECOND_GRADIENT.broken(
            f"The size of tensor a ({grads[0].shape[-1:].numel()}) must match the size of tensor b ({len(ctx.mask)})"
        )
        return NativeDropoutBackward.apply(grads[0], ctx.mask, ctx.p), None, None


@replaces(BIT_MASK, "native_dropout")
def _dropout(usual: Kernel, input: Tensor, p: float, train: bool | None) -> tuple[Tensor, Tensor]:
    """Tensor subclasses and torch's transforms have rules of their own for a mask of bools, and so keep it."""
    is_transformed = torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0
    is_subclass = torch._C._dispatch_keys(input).has(torch._C.DispatchKey.Python)
    draws = train is not False and 0 < p < 1 and input.is_floating_point()
    if draws and not (is_transformed or is_subclass or _inside_torchs.get()):
        return NativeDropout.apply(input, p)
    outer = _inside_torchs.set(True)
    try:
        return usual(input, p, train)
    finally:
        _inside_torchs.reset(outer)


@gives(BIT_MASK, "native_dropout_backward", dtypes=(torch.uint8,))
def _backward(usual: Kernel, grad: Tensor, mask: Tensor, scale: float) -> Tensor:
    if mask.dtype != torch.uint8 or mask.shape == grad.shape or not mask.numel():
        return usual(grad, mask, scale)
    return npu_dropout_backward(grad, mask, 0) * scale
