"""Half-precision products, convolutions and attention in float32, on CPUs where that is quicker.

The chip's matrix unit accumulates in float32 too. Operands are widened a block at a time, in host memory.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from npusim.device import compat
from npusim.device.calls import find_overload
from npusim.device.plans import Plan
from npusim.device.recipes import Repeatable
from npusim.numerics.dtypes import HALVES
from npusim.ops.aten.mixed_products import promoted_product

BLOCK = 1 << 22  # elements in one widened operand
MIN_EXTENT = 4  # thinner products are bound by memory, so reading half the bytes wins

aten = torch.ops.aten


def _spans(length: int, elements_each: int) -> Iterator[slice]:
    step = max(BLOCK // max(elements_each, 1), 1)
    return (slice(start, start + step) for start in range(0, length, step))


def _multiply(left: Tensor, right: Tensor, addend: Tensor | None, beta: Any, alpha: Any) -> Tensor:
    """For matrices and batches of them."""
    plain, fused = (torch.mm, torch.addmm) if left.dim() == 2 else (torch.bmm, torch.baddbmm)
    rows, inner, columns = left.shape[-2], left.shape[-1], right.shape[-1]
    shape = (*left.shape[:-1], columns)
    if max(left.numel(), right.numel(), shape[0] * shape[1] * (columns if left.dim() == 3 else 1)) <= BLOCK:
        a, b = left.float(), right.float()
        return (plain(a, b) if addend is None else fused(addend.float(), a, b, beta=beta, alpha=alpha)).to(left.dtype)
    result = left.new_empty(shape)
    full = None if addend is None else addend.expand(shape)
    if left.dim() == 3:
        for span in _spans(shape[0], max(rows * inner, inner * columns, rows * columns)):
            part = span if span.stop - span.start > 1 else span.start  # one large matrix is split further below
            result[part] = _multiply(left[part], right[part], None if full is None else full[part], beta, alpha)
        return result
    for across in _spans(columns, max(inner, 1024)):
        b = right[:, across].float()
        for down in _spans(rows, max(b.shape)):
            a = left[down].float()
            result[down, across] = (
                plain(a, b) if full is None else fused(full[down, across].float(), a, b, beta=beta, alpha=alpha)
            )
    return result


def _product(name: str, *tensors: Tensor, beta: Any = 1, alpha: Any = 1, out: Tensor | None = None) -> Tensor:
    *addend, left, right = tensors
    rank = 3 if "bmm" in name else 2
    fits = left.dim() == right.dim() == rank and (*left.shape[:-2], left.shape[-1]) == right.shape[:-1]
    if not fits or any(tensor.dtype != left.dtype for tensor in (*tensors, left if out is None else out)):
        return promoted_product(name, *tensors, out=out, **({"beta": beta, "alpha": alpha} if addend else {}))
    result = _multiply(left, right, addend[0] if addend else None, beta, alpha)
    if name.endswith("_"):
        return addend[0].copy_(result)
    return result if out is None else out.resize_(result.shape).copy_(result)


def _wide(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.float()


def _joined(parts: Sequence[Tensor], dim: int = 0) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(list(parts), dim)


def _convolution(input: Tensor, weight: Tensor, bias: Tensor | None, *geometry: Any) -> Tensor:
    if input.dim() < 3 or not input.numel() or any(t is not None and t.dtype != input.dtype for t in (weight, bias)):
        return aten.convolution(input, weight, bias, *geometry)
    filters, offsets = weight.float(), _wide(bias)
    samples = (input[span].float() for span in _spans(len(input), input[0].numel()))
    return _joined([aten.convolution(part, filters, offsets, *geometry).to(input.dtype) for part in samples])


def _convolution_backward(grad: Tensor, input: Tensor, weight: Tensor, *options: Any) -> tuple[Tensor | None, ...]:
    if not input.numel() or not grad.dtype == input.dtype == weight.dtype:
        return aten.convolution_backward(grad, input, weight, *options)
    filters, wanted = weight.float(), options[-1]
    to_input: list[Tensor] = []
    sums: list[Any] = [0, 0]
    for span in _spans(len(input), max(input[0].numel(), grad[0].numel())):
        first, *rest = aten.convolution_backward(grad[span].float(), input[span].float(), filters, *options)
        to_input += [first.to(input.dtype)] if wanted[0] else []
        sums = [total + part if needed else None for total, part, needed in zip(sums, rest, wanted[1:])]
    return _joined(to_input) if wanted[0] else None, *(
        None if total is None else total.to(input.dtype) for total in sums
    )


def _by_heads(name: str, *args: Any, attn_mask: Tensor | None = None, **options: Any) -> tuple[Tensor, ...]:
    """Attention or its backward, a few key heads at a time. Every tensor is (batch, heads, ...)."""
    tensors = [argument for argument in args if isinstance(argument, Tensor)]
    query, key = tensors[1:3] if name.endswith("backward") else tensors[:2]
    if any(tensor.dtype not in (query.dtype, torch.float32) for tensor in tensors) or key.dtype != query.dtype:
        return find_overload(name)(*args, attn_mask=attn_mask, **options)
    heads = key.shape[1]

    def part(tensor: Tensor, span: slice) -> Tensor:
        group = tensor.shape[1] // heads if tensor.dim() > 2 else 0
        return (tensor[:, span.start * group : span.stop * group] if group else tensor).float()

    pieces = []
    for span in _spans(heads, max(query.numel(), key.numel()) // heads):
        mask = None if attn_mask is None else part(attn_mask, span)
        found = find_overload(name)(*(part(t, span) for t in tensors), *args[len(tensors) :], attn_mask=mask, **options)
        pieces.append([result.to(query.dtype) if result.dim() == 4 else result for result in found])
    return tuple(_joined(parts, 1) for parts in zip(*pieces))


_PRODUCTS = "mm mm.out addmm addmm_ addmm.out bmm bmm.out baddbmm baddbmm_ baddbmm.out"
_ATTENTION = "aten::_scaled_dot_product_flash_attention_for_cpu"
_WIDENED: dict[str, tuple[Callable[..., Any], int]] = {
    **{f"aten::{name}": (functools.partial(_product, f"aten::{name}"), MIN_EXTENT) for name in _PRODUCTS.split()},
    **{name: (functools.partial(_by_heads, name), MIN_EXTENT) for name in (_ATTENTION, f"{_ATTENTION}_backward")},
    "aten::convolution": (_convolution, 0),
    "aten::convolution_backward": (_convolution_backward, 0),
}


@functools.cache
def emulated_dtypes() -> tuple[torch.dtype, ...]:
    return tuple(dtype for dtype in HALVES if not compat.has_native_arithmetic(dtype))


def edit_plan(name: str, plan: Plan) -> None:
    if name in _WIDENED:
        widened, plan.stand_in_min_extent = _WIDENED[name]
        plan.stand_in = Repeatable(widened)
        plan.stand_in_dtypes = emulated_dtypes()
