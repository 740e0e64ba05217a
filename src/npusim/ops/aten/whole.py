"""Operators and gradients that torch builds from parts, where the chip has one kernel and the parts would refuse.

These stand-ins get the device's tensors, and autograd records what they call.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from npusim.device.calls import find_overload, library
from npusim.device.plans import Plan
from npusim.numerics.dtypes import HALVES
from npusim.ops.registry import write_into
from npusim.target.errors import require


def _in_input_dtype(name: str, input: Tensor, *args: Any) -> Any:
    """The chip's recurrent kernels cast their weights (op-plugin:op_plugin/ops/aclops/LstmCellKernelNpu.cpp)."""
    rest = tree_map_only(Tensor, lambda each: each.to(input.dtype) if each.is_floating_point() else each, args)
    return find_overload(name)._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, input, *rest)


def _inverse(self: Tensor, *, out: Tensor | None = None) -> Tensor:
    result = torch.linalg.inv(self.float()).to(self.dtype)
    return result if out is None else write_into(out, result)


def _complex_stft(self: Tensor, *args: Any) -> Tensor:
    """On the host, because the gradient of torch's framing needs an `index_add` that the chip lacks for complex."""
    return torch.ops.aten.stft.default(*tree_map_only(Tensor, Tensor.cpu, (self, *args))).to(self.device)


def _one_hot(labels: Tensor, num_classes: int = -1) -> Tensor:
    """The result has the labels' dtype, and nothing checks their range (op-plugin:OneHotKernelNpuOpApi.cpp)."""
    require(num_classes >= -1, f"num_classes must be -1 or more, but is {num_classes}")
    require(labels.numel() or num_classes > 0, "can not infer total number of classes from empty tensor")
    require(not labels.is_floating_point(), f"one_hot is only applicable to index tensors, but got {labels.dtype}")
    classes = max(int(labels.max()) + 1, 1) if num_classes == -1 else num_classes
    return (labels.unsqueeze(-1) == torch.arange(classes, device=labels.device)).to(labels.dtype)


_STAND_INS: dict[str, Callable[..., Any]] = {
    **{
        name: functools.partial(_in_input_dtype, name)
        for name in ("aten::lstm_cell", "aten::lstm.input", "aten::lstm.data")
    },
    **dict.fromkeys(("aten::inverse", "aten::inverse.out"), _inverse),
}


def edit_plan(name: str, plan: Plan) -> None:
    if name in _STAND_INS:
        plan.stand_in, plan.stand_in_dtypes = _STAND_INS[name], HALVES
    elif name == "aten::stft":
        plan.stand_in, plan.stand_in_dtypes = _complex_stft, (torch.complex64,)
    elif name == "aten::one_hot":
        plan.stand_in = _one_hot


class _Renorm(torch.autograd.Function):
    """torch's own gradient works in float64, which the chip's kernels refuse, so upstream replaces it."""

    @staticmethod
    def forward(ctx: Any, self: Tensor, *options: Any) -> Tensor:
        ctx.save_for_backward(self)
        ctx.options = options
        with torch._C._AutoDispatchBelowAutograd():
            return torch.renorm(self, *options)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return torch.ops.npu.npu_renorm_backward(grads[0], *ctx.saved_tensors, *ctx.options), None, None, None


def register() -> None:
    library("aten").impl("renorm", _Renorm.apply, "AutogradPrivateUse1")
