"""Floyd attention: the pair (i, k) attends over each j, through the edges (i, j) and (j, k)."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from npusim.device.calls import Arguments
from npusim.numerics.attention.core import LOWEST
from npusim.numerics.dtypes import HALVES
from npusim.numerics.preconditions import has_values
from npusim.ops.attention.training import COPIES
from npusim.ops.bodies import takes
from npusim.ops.limits import check_same_dtype, limit, page, same_dtype
from npusim.ops.registry import operator
from npusim.target.chips import A2_A3

_NAME = "npu_fused_floyd_attention"
_OPERANDS = ("query_ik", "key_ij", "value_ij", "key_jk", "value_jk")
_SHAPES = """query_ik[B,H,N,M,D] key_ij[B,H,N,K+,D] value_ij[B,H,N,K,D] key_jk[B,H,K,M,D] value_jk[B,H,K,M,D]
    atten_mask[B,1,N,1,K]"""
_SCORES_AT_ONCE = 1 << 22

_SAME_DTYPE = same_dtype(_NAME, *_OPERANDS)
_SIZES = limit(
    f"{_NAME}.size",
    "takes N in multiples of 16, M and K in multiples of 128, and heads of 32, 64 or 128",
    "Pad the inputs, and mask the padding.",
    proof="""
        x, y = f16(1, 1, 16, 128, <<16|32>>), f16(1, 1, 128, 128, <<16|32>>)
        torch_npu.npu_fused_floyd_attention(x, x, x, y, y)
    """,
)


def _scores(rows: Tensor, by_i: Tensor, by_k: Tensor) -> Tensor:
    return rows @ by_i.mT + torch.einsum("bhikd,bhjkd->bhikj", rows, by_k)


def _mix(weights: Tensor, by_i: Tensor, by_k: Tensor) -> Tensor:
    return weights @ by_i + torch.einsum("bhikj,bhjkd->bhikd", weights, by_k)


@dataclass
class _Floyd:
    query_ik: Tensor
    key_ij: Tensor
    value_ij: Tensor
    key_jk: Tensor
    value_jk: Tensor
    atten_mask: Tensor | None
    scale_value: float

    def __post_init__(self) -> None:
        (count_i, count_k, size), count_j = self.query_ik.shape[2:], self.key_ij.shape[3]
        check_same_dtype(_SAME_DTYPE, *self.operands)
        aligned = count_i % 16 == count_j % 128 == count_k % 128 == 0 and size in (32, 64, 128)
        _SIZES.check(aligned, f"N={count_i}, M={count_k} and D={size} in query_ik, and K={count_j} in key_ij")

    @property
    def operands(self) -> tuple[Tensor, ...]:
        return tuple(getattr(self, name) for name in _OPERANDS)

    def blocks(self) -> Iterator[tuple[tuple[slice, ...], Tensor]]:
        """The index of some values of i, and their masked scores. Without values there are none."""
        if not has_values(self.query_ik):
            return
        key_jk = self.key_jk.float()
        step = max(1, _SCORES_AT_ONCE // max(1, key_jk.shape[:4].numel()))
        for start in range(0, self.query_ik.shape[2], step):
            part = slice(None), slice(None), slice(start, start + step)
            scores = _scores(self.query_ik[part].float(), self.key_ij[part].float(), key_jk).mul_(self.scale_value)
            yield part, scores if self.atten_mask is None else scores.masked_fill_(self.atten_mask[part].bool(), LOWEST)


def _gradient(arguments: Arguments, grads: tuple[Tensor, ...], outputs: tuple[Tensor, ...]) -> Arguments:
    saved = dict(zip(("softmax_max", "softmax_sum", "attention_out"), outputs))
    return dict(zip(_OPERANDS, torch.ops.npu.npu_fused_floyd_attention_backward(grads[2], **arguments, **saved)))


_OPTIONS: dict[str, Any] = {
    "dtypes": {"query_ik": HALVES, "atten_mask": (torch.bool, torch.uint8)},
    "chips": A2_A3,
    "source": page(_NAME),
}


@operator(
    """npu::npu_fused_floyd_attention(Tensor query_ik, Tensor key_ij, Tensor value_ij, Tensor key_jk, Tensor value_jk,
    *, Tensor? atten_mask=None, float scale_value=1.) -> (Tensor, Tensor, Tensor)""",
    shapes=_SHAPES,
    gradient=_gradient,
    non_differentiable=(0, 1),
    **_OPTIONS,
)
@takes(_Floyd)
def npu_fused_floyd_attention(call: _Floyd) -> tuple[Tensor, ...]:
    """The softmax's maximum and sum, and attention with keys `key_ij + key_jk` and values `value_ij + value_jk`."""
    out, value_jk = call.query_ik.new_empty(call.query_ik.shape), call.value_jk.float()
    maximum, total = (value_jk.new_empty(*out.shape[:4], COPIES) for _ in range(2))
    for part, scores in call.blocks():
        maximum[part] = largest = scores.amax(4, keepdim=True)
        total[part] = summed = scores.sub_(largest).exp_().sum(4, keepdim=True)
        out[part] = _mix(scores, call.value_ij[part].float(), value_jk) / summed
    return maximum, total, out


@operator(
    """npu::npu_fused_floyd_attention_backward(Tensor grad_output, Tensor query_ik, Tensor key_ij, Tensor value_ij,
    Tensor key_jk, Tensor value_jk, Tensor attention_out, Tensor softmax_max, Tensor softmax_sum, *,
    Tensor? atten_mask=None, float scale_value=1.) -> (Tensor, Tensor, Tensor, Tensor, Tensor)""",
    shapes=f"{_SHAPES} grad_output[B,H,N,M,D] attention_out[B,H,N,M,D] softmax_max[B,H,N,M,8] softmax_sum[B,H,N,M,8]",
    **_OPTIONS,
)
@takes(_Floyd)
def npu_fused_floyd_attention_backward(
    call: _Floyd, grad_output: Tensor, attention_out: Tensor, softmax_max: Tensor, softmax_sum: Tensor
) -> tuple[Tensor, ...]:
    """The gradients of the five operands."""
    found = [tensor.new_zeros(tensor.shape, dtype=torch.float32) for tensor in call.operands]
    key_jk, value_jk = call.key_jk.float(), call.value_jk.float()
    for part, scores in call.blocks():
        query, grad = call.query_ik[part].float(), grad_output[part].float()
        weights = scores.sub_(softmax_max[part][..., :1]).exp_().div_(softmax_sum[part][..., :1])
        slopes = _scores(grad, call.value_ij[part].float(), value_jk)
        slopes.sub_((grad * attention_out[part]).sum(4, keepdim=True)).mul_(weights).mul_(call.scale_value)
        found[0][part] = _mix(slopes, call.key_ij[part].float(), key_jk)
        for position, (factors, rows) in enumerate(((slopes, query), (weights, grad)), 1):
            found[position][part] = factors.mT @ rows
            found[position + 2] += torch.einsum("bhikj,bhikd->bhjkd", factors, rows)
    return tuple(grad.to(operand.dtype) for grad, operand in zip(found, call.operands))
