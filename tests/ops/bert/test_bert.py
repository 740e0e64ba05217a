import pytest
import torch
from support import assert_same_gradients, run_op, to_npu
from torch.nn import functional
from torch.testing import assert_close

import torch_npu

# These operators round each step to float16, and the references round only their results.
STEPWISE_HALF = {"atol": 1e-2, "rtol": 1e-2}


def heads(tokens, length, count):
    return tokens.view(-1, length, count, tokens.shape[1] // count).permute(0, 2, 1, 3)


def attention(query, key, value, mask, scale, gain=1):
    probabilities = (query.float() @ key.float().mT * scale + mask).softmax(-1)
    context = (probabilities * gain) @ value.float()
    return context.permute(0, 2, 1, 3).reshape(-1, query.shape[1] * query.shape[3])


def test_attention_score_without_dropout():
    layers, mask = torch.randn(3, 2, 2, 4, 8).half(), torch.randn(2, 1, 4, 4).half()
    assert_same_gradients(
        lambda *x: torch_npu.npu_fused_attention_score(*x, mask.npu(), 0.3, 1.0),
        lambda *x: attention(*x, mask, 0.3).half(),
        *layers,
        **STEPWISE_HALF,
    )
    with pytest.raises(RuntimeError, match="DT_FLOAT,"):
        torch_npu.npu_fused_attention_score(*layers.float().npu(), mask.npu(), 0.3, 1.0)


def test_attention_score_replays_its_dropout_mask():
    layers, mask = torch.randn(3, 2, 2, 4, 8).half(), torch.zeros(2, 1, 4, 4).half()
    context, probabilities, keep = run_op("npu_fused_attention_score_fwd", *layers, mask, 0.3, 0.5)
    expected, pull = torch.func.vjp(lambda *x: attention(*x, mask, 0.3, 2 * keep.view(2, 2, 4, 4)).half(), *layers)
    assert 0 < keep.sum() < 64
    assert_close(context, expected)
    arguments = context, probabilities, *layers, keep, 0.3, 0.5
    assert_close(run_op("npu_fused_attention_score_backward", *arguments), pull(context), **STEPWISE_HALF)
    as_tokens = run_op("npu_fused_attention_score_grad", *arguments)
    assert_close([heads(each, 4, 2) for each in as_tokens], pull(context), **STEPWISE_HALF)


def test_projections_and_their_gradients():
    x, kernels, (gamma, beta, *biases) = torch.randn(6, 8), torch.randn(3, 8, 8), torch.randn(5, 8)
    found = run_op("npu_fused_attention_layernorm_qkv_fwd", x, *kernels, gamma, beta, *biases, 3, 2)
    norm = functional.layer_norm(x, [8], gamma, beta)

    def project(x, *parameters):
        return [*(x @ kernel + bias for kernel, bias in zip(parameters[:3], parameters[3:])), x]

    projected, pull = torch.func.vjp(project, norm, *kernels, *biases)
    assert_close(found, [norm, *(heads(each, 3, 2) for each in projected[:3]), x.mean(1), x.var(1, correction=0)])
    seeds = list(torch.randn(4, 6, 8))
    assert_close(run_op("npu_fused_attention_qkv_grad", *seeds[:3], *kernels, norm, seeds[3]), pull(seeds))


@pytest.mark.parametrize("p", [0.0, 0.5])
def test_multi_head_attention(p):
    tokens = [torch.randn(rows, 256).half() for rows in (16, 32, 32)]
    operands = *tokens, *(torch.randn(4, 256, 256) / 16).half(), *torch.randn(4, 256).half()
    mask, keep = torch.randn(1, 1, 16, 32).half(), torch.full([1024], 0b01010101, dtype=torch.uint8)

    def arguments(*x):
        return *x[:6], *to_npu([mask]), *x[6:], keep.npu(), 16, 16, 32, 16, p, True

    def plain(*x):
        x = [each.float() for each in x]
        layers = (heads(functional.linear(x[at], x[3 + at], x[7 + at]), len(x[at]), 16) for at in range(3))
        context = attention(*layers, mask, 0.25, torch.tensor([2, 0] * 16) if p else 1)
        return functional.linear(context, x[6], x[10]).half()

    run_op("npu_multi_head_attention", *arguments(*operands))
    assert_same_gradients(
        lambda *x: torch_npu.npu_multi_head_attention(*arguments(*x))[0], plain, *operands, atol=2**-5, rtol=0
    )  # the weights' gradients pass 32, where float16 has steps of this size
    with pytest.raises(RuntimeError, match="multiples of 16"):
        torch_npu.npu_multi_head_attention(*arguments(*to_npu(operands))[:-6], 8, 32, 32, 16, p, True)


def test_multi_head_backward_checks_its_sizes():
    def backward(heads, *sizes):
        tokens, weight = torch.ones(16, 16 * heads).half(), torch.ones(16 * heads, 16 * heads).half()
        saved = *[torch.ones(1, heads, 16, 16).half()] * 5, tokens, tokens, torch.empty(0, dtype=torch.uint8)
        operands = *[tokens] * 3, *[weight] * 4, *[None] * 4
        return run_op("npu_multi_head_attention_backward", *operands, *saved, *sizes, 0.0, False, opcheck=())

    assert backward(16, 16, 16, 16, 16)[0].shape == (256, 256)
    with pytest.raises(RuntimeError, match="src_len is 32"):
        backward(16, 16, 16, 32, 16)
    with pytest.raises(RuntimeError, match="multiples of 16"):
        backward(8, 8, 16, 16, 16)
