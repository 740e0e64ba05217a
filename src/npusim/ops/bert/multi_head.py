"""`npu_multi_head_attention`: the four projections and the attention between them."""

import torch
from torch import Tensor

from npusim.device.calls import Arguments
from npusim.numerics.bits import pack_bits
from npusim.numerics.dtypes import widen
from npusim.numerics.preconditions import require_broadcast, require_shape
from npusim.numerics.sizes import ceil_div
from npusim.ops.bert.steps import attend_backward, merge_heads, project, project_backward, split_heads
from npusim.ops.dropout import draw_keep, drop, read_keep
from npusim.ops.limits import limit, page
from npusim.ops.registry import OPERATORS, Tensors, operator

_INPUTS = ("query", "key", "value")
_WEIGHTS = ("query_weight", "key_weight", "value_weight", "out_proj_weight")
_BIASES = ("query_bias", "key_bias", "value_bias", "out_proj_bias")
_ALIGNMENT = limit(
    "npu_multi_head_attention.size",
    "needs `attn_head_num`, `attn_dim_per_head`, `src_len` and `tgt_len` to be multiples of 16",
    "Pad the sequences, or use npu_fusion_attention.",
    source="op-plugin:op_plugin/ops/aclops/MultiHeadAttentionKernelNpu.cpp",
)


def _shape(
    query: Tensor, key: Tensor, attn_head_num: int, src_len: int, tgt_len: int, softmax_use_float: bool
) -> Tensors:
    queries, keys = split_heads(query, tgt_len, attn_head_num), split_heads(key, src_len, attn_head_num)
    scores = query.new_empty(*queries.shape[:3], src_len)
    mask = query.new_empty(ceil_div(scores.numel(), 8), dtype=torch.uint8)
    return query, mask, queries, keys, keys, scores.float() if softmax_use_float else scores, scores, query


def _gradient(grads: Tensors, outputs: Tensors, arguments: Arguments) -> Arguments:
    saved = ("dropout_mask", "query_res", "key_res", "value_res", "attn_scores", "attn_res", "context")
    known = {**arguments, **dict(zip(saved, outputs[1:])), "y_grad": grads[0]}
    backward = OPERATORS["npu::npu_multi_head_attention_backward"]
    return dict(zip((*_WEIGHTS, *_INPUTS, *_BIASES), backward.overload(*map(known.get, backward.defaults))))


@operator(
    """npu::npu_multi_head_attention(Tensor query, Tensor key, Tensor value, Tensor query_weight, Tensor key_weight,
    Tensor value_weight, Tensor attn_mask, Tensor out_proj_weight, Tensor? query_bias, Tensor? key_bias,
    Tensor? value_bias, Tensor? out_proj_bias, Tensor? dropout_mask, int attn_head_num, int attn_dim_per_head,
    int src_len, int tgt_len, float dropout_prob, bool softmax_use_float)
    -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)""",
    shape=_shape,
    gradient=_gradient,
    non_differentiable=tuple(range(1, 8)),
    dtypes=dict.fromkeys((*_INPUTS, *_WEIGHTS), (torch.float16,)),
    source=page("npu_multi_head_attention", beta=True),
    deprecated=True,
)
def npu_multi_head_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    query_weight: Tensor,
    key_weight: Tensor,
    value_weight: Tensor,
    attn_mask: Tensor,
    out_proj_weight: Tensor,
    query_bias: Tensor | None,
    key_bias: Tensor | None,
    value_bias: Tensor | None,
    out_proj_bias: Tensor | None,
    dropout_mask: Tensor | None,
    attn_head_num: int,
    attn_dim_per_head: int,
    src_len: int,
    tgt_len: int,
    dropout_prob: float,
    softmax_use_float: bool,
) -> Tensors:
    """Multi-head attention with its four projections, and the steps that backward needs.

    It is a chain of kernels, so each step is rounded to the input's dtype.
    """
    sizes, width = [attn_head_num, attn_dim_per_head, src_len, tgt_len], attn_head_num * attn_dim_per_head
    _ALIGNMENT.check(all(size % 16 == 0 for size in sizes), sizes)
    require_shape("query", query, None, width)
    queries = split_heads(project(query, query_weight.T, query_bias), tgt_len, attn_head_num) * attn_dim_per_head**-0.5
    require_shape("key", key, len(queries) * src_len, width)
    require_shape("value", value, *key.shape)
    keys = split_heads(project(key, key_weight.T, key_bias), src_len, attn_head_num)
    values = split_heads(project(value, value_weight.T, value_bias), src_len, attn_head_num)

    scores = project(queries, keys.mT, None)
    require_broadcast("attn_mask", attn_mask, scores.shape)
    probabilities = scores.add_(attn_mask).softmax(-1, torch.float32 if softmax_use_float else None)
    if dropout_mask is None or dropout_prob == 0:
        keep = draw_keep(scores.numel(), dropout_prob).view(scores.shape)
    else:
        keep = read_keep(dropout_mask, scores, 8)
    kept = drop(probabilities.to(query.dtype), keep, dropout_prob)
    context = merge_heads(project(kept, values, None))
    result = project(context, out_proj_weight.T, out_proj_bias)
    return result, pack_bits(keep), queries, keys, values, probabilities, kept, context


def _backward_shape(query: Tensor, key: Tensor, query_weight: Tensor) -> Tensors:
    return *[query_weight] * 4, query, key, key, *[query_weight[:1]] * 4


@operator(
    """npu::npu_multi_head_attention_backward(Tensor query, Tensor key, Tensor value, Tensor query_weight,
    Tensor key_weight, Tensor value_weight, Tensor out_proj_weight, Tensor? query_bias, Tensor? key_bias,
    Tensor? value_bias, Tensor? out_proj_bias, Tensor query_res, Tensor key_res, Tensor value_res, Tensor attn_scores,
    Tensor attn_res, Tensor context, Tensor y_grad, Tensor dropout_mask, int attn_head_num, int attn_dim_per_head,
    int src_len, int tgt_len, float dropout_prob, bool softmax_use_float)
    -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)""",
    shape=_backward_shape,
    hints=(*_BIASES, "attn_res", "attn_head_num", "src_len", "tgt_len", "softmax_use_float"),
    limits="Sizes are read from the saved tensors, and every bias gradient is computed.",
)
def npu_multi_head_attention_backward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    query_weight: Tensor,
    key_weight: Tensor,
    value_weight: Tensor,
    out_proj_weight: Tensor,
    query_res: Tensor,
    key_res: Tensor,
    value_res: Tensor,
    attn_scores: Tensor,
    context: Tensor,
    y_grad: Tensor,
    dropout_mask: Tensor,
    attn_dim_per_head: int,
    dropout_prob: float,
) -> Tensors:
    """The gradients of the four weights, the three inputs and the four biases."""
    last = project_backward(y_grad, context, out_proj_weight.T)
    keep = read_keep(dropout_mask, attn_scores, 8) if dropout_prob else torch.tensor(True)
    dq, dk, dv = attend_backward(last[0], query_res, key_res, value_res, widen(attn_scores), keep, dropout_prob)
    layers = (dq * attn_dim_per_head**-0.5, query, query_weight), (dk, key, key_weight), (dv, value, value_weight)
    inputs, kernels, biases = zip(
        *(project_backward(merge_heads(grad), x, weight.T) for grad, x, weight in layers), last
    )
    found = *(kernel.T for kernel in kernels), *inputs[:3], *(bias[None] for bias in biases)
    return tuple(each.to(query.dtype) for each in found)
