"""`npu_fused_attention_score`, and the projections that come before it."""

import functools
from typing import Any

import torch
from torch import Tensor

from npusim.device.calls import Arguments
from npusim.numerics.dtypes import widen
from npusim.numerics.preconditions import has_values, require_broadcast, require_range
from npusim.ops.bert.steps import attend_backward, merge_heads, project, project_backward, split_heads
from npusim.ops.dropout import byte_mask_dropout, read_keep
from npusim.ops.limits import page
from npusim.ops.registry import Tensors, operator

_LAYERS = "query_layer[B,N+,S+,D] key_layer[B,N,K,D] value_layer[B,N,K,D]"
_SAVED = f"{_LAYERS} softmax_output[B,N,S,K] grad_output[B*S,N*D]"


def _gradient(grads: Tensors, outputs: Tensors, arguments: Arguments) -> Arguments:
    query, key, value, _, scale, keep_prob, *_ = arguments.values()
    backward = torch.ops.npu.npu_fused_attention_score_backward
    return dict(zip(arguments, backward(grads[0], outputs[1], query, key, value, outputs[2], scale, keep_prob)))


@operator(
    """npu::npu_fused_attention_score_fwd(Tensor query_layer, Tensor key_layer, Tensor value_layer,
    Tensor attention_mask, Scalar scale, float keep_prob, bool query_transpose=False, bool key_transpose=False,
    bool bmm_score_transpose_a=False, bool bmm_score_transpose_b=False, bool value_transpose=False,
    bool dx_transpose=False) -> (Tensor, Tensor, Tensor)""",
    shapes=_LAYERS,
    gradient=_gradient,
    non_differentiable=(1,),
    dtypes=dict.fromkeys(("query_layer", "key_layer", "value_layer", "attention_mask"), (torch.float16,)),
    source=page("npu_fused_attention_score", beta=True),
)
def npu_fused_attention_score_fwd(
    query_layer: Tensor, key_layer: Tensor, value_layer: Tensor, attention_mask: Tensor, scale: float, keep_prob: float
) -> Tensors:
    """The context as a matrix of tokens, the probabilities before dropout, and the byte mask."""
    require_range("keep_prob", keep_prob, 0, 1)
    scores = widen(query_layer) @ widen(key_layer).mT
    require_broadcast("attention_mask", attention_mask, scores.shape)
    probabilities = scores.mul_(scale).add_(attention_mask).softmax(-1)
    if has_values(scores):
        kept, mask = byte_mask_dropout(probabilities, 1 - keep_prob)
    else:
        kept, mask = probabilities, probabilities.to(torch.uint8)
    dtype = query_layer.dtype
    return merge_heads(kept @ widen(value_layer)).to(dtype), probabilities.to(dtype), mask.flatten()


@operator(
    """npu::npu_fused_attention_score(Tensor query_layer, Tensor key_layer, Tensor value_layer, Tensor attention_mask,
    Scalar scale, float keep_prob, bool query_transpose=False, bool key_transpose=False,
    bool bmm_score_transpose_a=False, bool bmm_score_transpose_b=False, bool value_transpose=False,
    bool dx_transpose=False) -> Tensor""",
    gradient="composite",
    on_device=True,
    deprecated=True,
)
def npu_fused_attention_score(
    query_layer: Tensor, key_layer: Tensor, value_layer: Tensor, attention_mask: Tensor, scale: float, keep_prob: float
) -> Tensor:
    """`dropout(softmax(scale * query @ key.T + mask)) @ value`, as a matrix of tokens."""
    forward = torch.ops.npu.npu_fused_attention_score_fwd
    return forward(query_layer, key_layer, value_layer, attention_mask, scale, keep_prob)[0]


@operator(
    """npu::npu_fused_attention_score_backward(Tensor grad_output, Tensor softmax_output, Tensor query_layer,
    Tensor key_layer, Tensor value_layer, Tensor mask, Scalar scale, float keep_prob, bool query_transpose=False,
    bool key_transpose=False, bool value_transpose=False, bool dx_transpose=False) -> (Tensor, Tensor, Tensor)""",
    shapes=_SAVED,
)
def npu_fused_attention_score_backward(
    grad_output: Tensor,
    softmax_output: Tensor,
    query_layer: Tensor,
    key_layer: Tensor,
    value_layer: Tensor,
    mask: Tensor,
    scale: float,
    keep_prob: float,
) -> Tensors:
    """The gradients of the query, the key and the value, split into heads."""
    require_range("keep_prob", keep_prob, 0, 1)
    keep = read_keep(mask, softmax_output, 1)
    dq, dk, dv = attend_backward(grad_output, query_layer, key_layer, value_layer, softmax_output, keep, 1 - keep_prob)
    return tuple(each.to(grad_output.dtype) for each in (dq * scale, dk * scale, dv))


@operator(
    """npu::npu_fused_attention_score_grad(Tensor grad_output, Tensor softmax_output, Tensor query_layer,
    Tensor key_layer, Tensor value_layer, Tensor mask, Scalar scale, float keep_prob, bool query_transpose=False,
    bool key_transpose=False, bool value_transpose=False, bool dx_transpose=False) -> (Tensor, Tensor, Tensor)""",
    shapes=_SAVED,
    summary="The gradients of the query, the key and the value, each as a matrix of tokens.",
)
@functools.wraps(npu_fused_attention_score_backward)
def _backward_as_tokens(**arguments: Any) -> Tensors:
    return tuple(map(merge_heads, npu_fused_attention_score_backward(**arguments)))


@operator(
    """npu::npu_fused_attention_layernorm_qkv_fwd(Tensor x, Tensor kernel_query, Tensor kernel_key, Tensor kernel_value,
    Tensor gamma, Tensor beta, Tensor? bias_query=None, Tensor? bias_key=None, Tensor? bias_value=None,
    int seq_len=128, int num_heads=12, float eps=1e-05) -> Tensor[]""",
    shapes="""x[_,W+] kernel_query[W,W] kernel_key[W,W] kernel_value[W,W] gamma[W] beta[W] bias_query[W]|[1,W]
    bias_key[W]|[1,W] bias_value[W]|[1,W]""",
)
def npu_fused_attention_layernorm_qkv_fwd(
    x: Tensor,
    kernel_query: Tensor,
    kernel_key: Tensor,
    kernel_value: Tensor,
    gamma: Tensor,
    beta: Tensor,
    bias_query: Tensor | None,
    bias_key: Tensor | None,
    bias_value: Tensor | None,
    seq_len: int,
    num_heads: int,
    eps: float,
) -> list[Tensor]:
    """The normalised tokens, their three projections split into heads, and each token's mean and variance."""
    variance, mean = torch.var_mean(widen(x), 1, correction=0)
    norm = torch.layer_norm(widen(x), x.shape[1:], widen(gamma), widen(beta), eps).to(x.dtype)
    layers = (kernel_query, bias_query), (kernel_key, bias_key), (kernel_value, bias_value)
    heads = [split_heads(project(norm, kernel, bias), seq_len, num_heads) for kernel, bias in layers]
    return [norm, *(each.to(kernel_query.dtype) for each in (*heads, mean, variance))]


@operator(
    """npu::npu_fused_attention_qkv_grad(Tensor grad_output_query, Tensor grad_output_key, Tensor grad_output_value,
    Tensor query_kernel, Tensor key_kernel, Tensor value_kernel, Tensor hidden_states, Tensor grad_output_ln)
    -> Tensor[]""",
    shapes="""hidden_states[T,W] query_kernel[W,Q] key_kernel[W,K] value_kernel[W,V] grad_output_query[T,Q]
    grad_output_key[T,K] grad_output_value[T,V] grad_output_ln[T,W]""",
)
def npu_fused_attention_qkv_grad(
    grad_output_query: Tensor,
    grad_output_key: Tensor,
    grad_output_value: Tensor,
    query_kernel: Tensor,
    key_kernel: Tensor,
    value_kernel: Tensor,
    hidden_states: Tensor,
    grad_output_ln: Tensor,
) -> list[Tensor]:
    """The gradients of the tokens (added to `grad_output_ln`), of the three kernels and of their biases."""
    layers = (grad_output_query, query_kernel), (grad_output_key, key_kernel), (grad_output_value, value_kernel)
    tokens, kernels, biases = zip(*(project_backward(grad, hidden_states, kernel) for grad, kernel in layers))
    total = sum(tokens, widen(grad_output_ln)).to(hidden_states.dtype)
    return [total, *(each.to(query_kernel.dtype) for each in (*kernels, *biases))]
