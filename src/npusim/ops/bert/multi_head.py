"""`npu_multi_head_attention`: the four projections and the attention between them."""

import torch
from torch import Tensor

from npusim.device.calls import Arguments
from npusim.numerics.bits import pack_bits
from npusim.numerics.dtypes import widen
from npusim.numerics.preconditions import has_values, require_broadcast, require_range, require_shape
from npusim.numerics.sizes import ceil_div
from npusim.ops.bert.steps import attend_backward, merge_heads, project, project_backward, split_heads
from npusim.ops.dropout import draw_keep, drop, read_keep
from npusim.ops.limits import limit, page
from npusim.ops.registry import OPERATORS, Tensors, operator
from npusim.target.errors import require

_INPUTS = ("query", "key", "value")
_WEIGHTS = ("query_weight", "key_weight", "value_weight", "out_proj_weight")
_BIASES = ("query_bias", "key_bias", "value_bias", "out_proj_bias")
_ALIGNMENT = limit(
    "npu_multi_head_attention.size",
    "needs `attn_head_num`, `attn_dim_per_head`, `src_len` and `tgt_len` to be multiples of 16",
    "Pad the sequences, or use npu_fusion_attention.",
    source="op-plugin:op_plugin/ops/aclops/MultiHeadAttentionKernelNpu.cpp",
    proof="""
        sample(npu_multi_head_attention[1], query=f16(<<8|16>>, 256), attn_mask=f16(1, 1, <<8|16>>, 32),
            tgt_len=<<8|16>>)
    """,
)
_SHAPES = """query[Q,W+] key[K,W] value[K,W] query_weight[W,W] key_weight[W,W] value_weight[W,W] out_proj_weight[W,W]
    query_bias[W]|[1,W] key_bias[W]|[1,W] value_bias[W]|[1,W] out_proj_bias[W]|[1,W]"""


def _scores_shape(query: Tensor, key: Tensor, heads: int, head_size: int, src_len: int, tgt_len: int) -> list[int]:
    sizes = {"attn_head_num": heads, "attn_dim_per_head": head_size, "src_len": src_len, "tgt_len": tgt_len}
    require(min(sizes.values()) > 0, f"every size must be positive, but they are {sizes}")
    _ALIGNMENT.check(all(size % 16 == 0 for size in sizes.values()), list(sizes.values()))
    batch = query.shape[0] // tgt_len
    fits = query.shape == (batch * tgt_len, heads * head_size) and key.shape[0] == batch * src_len
    require(fits, f"query of shape {list(query.shape)} and key of shape {list(key.shape)} do not fit {sizes}")
    return [batch, heads, tgt_len, src_len]


def _keep(mask: Tensor | None, scores: Tensor, p: float) -> Tensor:
    """Which of the scores dropout keeps: as the bits of the mask say, or else at random."""
    require_range("dropout_prob", p, 0, 1)
    count, mask = scores.numel(), mask if p else None
    if mask is not None:
        found = f"{mask.numel()} elements of {mask.dtype}"
        require(
            mask.dtype == torch.uint8 and mask.numel() * 8 >= count, f"dropout_mask needs {count} bits, not {found}"
        )
    if not has_values(scores):
        return torch.empty_like(scores, dtype=torch.bool)
    return draw_keep(count, p).view(scores.shape) if mask is None else read_keep(mask, scores, 8)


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
    shapes=_SHAPES,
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
    shape = _scores_shape(query, key, attn_head_num, attn_dim_per_head, src_len, tgt_len)
    require_broadcast("attn_mask", attn_mask, shape)
    queries = split_heads(project(query, query_weight.T, query_bias), tgt_len, attn_head_num) * attn_dim_per_head**-0.5
    keys = split_heads(project(key, key_weight.T, key_bias), src_len, attn_head_num)
    values = split_heads(project(value, value_weight.T, value_bias), src_len, attn_head_num)

    scores = project(queries, keys.mT, None)
    probabilities = scores.add_(attn_mask).softmax(-1, torch.float32 if softmax_use_float else None)
    keep = _keep(dropout_mask, scores, dropout_prob)
    kept = drop(probabilities.to(query.dtype), keep, dropout_prob)
    context = merge_heads(project(kept, values, None))
    result = project(context, out_proj_weight.T, out_proj_bias)
    bits = pack_bits(keep) if has_values(keep) else keep.new_empty(ceil_div(keep.numel(), 8), dtype=torch.uint8)
    return result, bits, queries, keys, values, probabilities, kept, context


@operator(
    """npu::npu_multi_head_attention_backward(Tensor query, Tensor key, Tensor value, Tensor query_weight,
    Tensor key_weight, Tensor value_weight, Tensor out_proj_weight, Tensor? query_bias, Tensor? key_bias,
    Tensor? value_bias, Tensor? out_proj_bias, Tensor query_res, Tensor key_res, Tensor value_res, Tensor attn_scores,
    Tensor attn_res, Tensor context, Tensor y_grad, Tensor dropout_mask, int attn_head_num, int attn_dim_per_head,
    int src_len, int tgt_len, float dropout_prob, bool softmax_use_float)
    -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)""",
    shapes=f"""{_SHAPES} context[Q,W] y_grad[Q,W] attn_scores[B,attn_head_num,tgt_len,src_len]
    attn_res[B,attn_head_num,tgt_len,src_len] query_res[B,attn_head_num,tgt_len,attn_dim_per_head]
    key_res[B,attn_head_num,src_len,attn_dim_per_head] value_res[B,attn_head_num,src_len,attn_dim_per_head]""",
    hints=(*_BIASES, "attn_res", "attn_head_num", "src_len", "tgt_len", "softmax_use_float"),
    limits="The sizes must agree with the saved tensors, and every bias gradient is computed.",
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
    _, heads, tgt_len, src_len = attn_scores.shape
    require_shape("attn_scores", attn_scores, *_scores_shape(query, key, heads, attn_dim_per_head, src_len, tgt_len))
    last = project_backward(y_grad, context, out_proj_weight.T)
    keep = _keep(dropout_mask, attn_scores, dropout_prob)
    dq, dk, dv = attend_backward(last[0], query_res, key_res, value_res, widen(attn_scores), keep, dropout_prob)
    layers = (dq * attn_dim_per_head**-0.5, query, query_weight), (dk, key, key_weight), (dv, value, value_weight)
    inputs, kernels, biases = zip(
        *(project_backward(merge_heads(grad), x, weight.T) for grad, x, weight in layers), last
    )
    found = *(kernel.T for kernel in kernels), *inputs[:3], *(bias[None] for bias in biases)
    return tuple(each.to(query.dtype) for each in found)
