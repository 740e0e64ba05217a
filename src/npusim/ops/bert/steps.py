"""The steps that these operators share."""

from torch import Tensor

from npusim.numerics.dtypes import widen
from npusim.ops.activations.softmax import softmax_backward
from npusim.ops.dropout import drop
from npusim.target.errors import require


def project(x: Tensor, kernel: Tensor, bias: Tensor | None) -> Tensor:
    product = widen(x) @ widen(kernel)
    return (product if bias is None else product + bias).to(x.dtype)


def project_backward(grad: Tensor, x: Tensor, kernel: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    grad = widen(grad)
    return grad @ widen(kernel).T, widen(x).T @ grad, grad.sum(0)


def split_heads(rows: Tensor, length: int, heads: int) -> Tensor:
    tokens, features = rows.shape
    fits = length > 0 and heads > 0 and tokens % length == 0 and features % heads == 0
    require(fits, f"tokens of shape {list(rows.shape)} do not split into seq_len={length} and num_heads={heads}")
    return rows.reshape(tokens // length, length, heads, features // heads).transpose(1, 2)


def merge_heads(heads: Tensor) -> Tensor:
    return heads.transpose(1, 2).flatten(2).flatten(0, 1)


def attend_backward(
    grad: Tensor, query: Tensor, key: Tensor, value: Tensor, probabilities: Tensor, keep: Tensor, p: float
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of `dropout(softmax(query @ key.mT)) @ value`, split into heads like the arguments."""
    grad = split_heads(widen(grad), query.shape[2], query.shape[1])
    grad_scores = softmax_backward(drop(grad @ widen(value).mT, keep, p), probabilities)
    return grad_scores @ widen(key), grad_scores.mT @ widen(query), drop(widen(probabilities), keep, p).mT @ grad
