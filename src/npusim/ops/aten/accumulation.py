"""Kernels that the CPU rounds to half precision after every step, and the chip only at the end."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from npusim.device.calls import find_overload
from npusim.device.plans import Plan
from npusim.numerics.dtypes import HALVES, widen
from npusim.ops.aten.rescue import call_widened


def _index_add_(self: Tensor, dim: int, index: Tensor, source: Tensor, *, alpha: Any = 1) -> Tensor:
    """It is also the gradient of `index_select` and `repeat_interleave`. Only the slices that change are widened.

    See hicann/ops-nn:index/inplace_scatter_add/op_host/op_api/aclnn_index_add.cpp.
    """
    if source.dtype != self.dtype or not self.dim() or not source.numel():
        return self.index_add_(dim, index, source, alpha=alpha)
    changed, places = index.unique(return_inverse=True)
    sums = self.index_select(dim, changed).float().index_add_(dim, places, source.float(), alpha=alpha)
    return self.index_copy_(dim, changed.long(), sums.to(self.dtype))


def _index_add(self: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return _index_add_(self.clone(), *args, **kwargs)


def _in_float32(name: str, *args: Any, **kwargs: Any) -> Any:
    floats = {each.dtype for each in (*args, *kwargs.values()) if isinstance(each, Tensor) and each.is_floating_point()}
    return call_widened(name, *args, **kwargs) if len(floats) == 1 else find_overload(name)(*args, **kwargs)


def _norm_backward(name: str, grad: Tensor, input: Tensor, *rest: Any) -> tuple[Tensor | None, ...]:
    """A half input may have float32 parameters. Their gradients are sums over the whole batch."""
    weight = rest[0] if "batch_norm" in name else rest[3]
    wide = [widen(each) if isinstance(each, Tensor) else each for each in (grad, input, *rest)]
    dtypes = (input.dtype, *[input.dtype if weight is None else weight.dtype] * 2)
    return tuple(part if part is None else part.to(dtype) for part, dtype in zip(find_overload(name)(*wide), dtypes))


def _foreach_add(name: str, sign: int, self: list[Tensor], other: list[Tensor], *, alpha: Any = 1) -> Any:
    """The CPU's `add` rounds `alpha * other` to bfloat16, and its `addcmul` does not."""
    if alpha == 1 or any(each.dtype != torch.bfloat16 for each in (*self, *other)):
        return find_overload(name)(self, other, alpha=alpha)
    fused = torch._foreach_addcmul_ if "_." in name else torch._foreach_addcmul
    results = fused(self, other, [torch.ones((), dtype=torch.bfloat16)] * len(self), sign * alpha)
    return None if "_." in name else results


_STEPWISE = """
    binary_cross_entropy binary_cross_entropy_backward binary_cross_entropy_with_logits soft_margin_loss
    soft_margin_loss_backward grid_sampler_2d grid_sampler_2d_backward grid_sampler_3d grid_sampler_3d_backward
    upsample_linear1d upsample_linear1d_backward upsample_bilinear2d upsample_bilinear2d_backward upsample_bicubic2d
    upsample_bicubic2d_backward upsample_trilinear3d upsample_trilinear3d_backward prod prod.dim_int prod.int_out
    upsample_linear1d.out upsample_bilinear2d.out upsample_bicubic2d.out upsample_trilinear3d.out
    slow_conv_transpose2d slow_conv_transpose2d.out
"""
_STAND_INS: dict[str, Callable[..., Any]] = {
    "index_add_": _index_add_,
    "index_add": _index_add,
    **{name: partial(_in_float32, f"aten::{name}") for name in _STEPWISE.split()},
    **{
        name: partial(_norm_backward, f"aten::{name}")
        for name in ("native_batch_norm_backward", "native_layer_norm_backward")
    },
    **{
        f"_foreach_{verb}{form}.List": partial(_foreach_add, f"aten::_foreach_{verb}{form}.List", sign)
        for verb, sign in (("add", 1), ("sub", -1))
        for form in ("", "_")
    },
}


def edit_plan(name: str, plan: Plan) -> None:
    if stand_in := _STAND_INS.get(name.removeprefix("aten::")):
        plan.stand_in, plan.stand_in_dtypes = stand_in, HALVES
