import pytest
import torch
from formulas import assert_near, call, check_formula, check_gradients, half, refused
from support import run_op

import torch_npu


def test_scaled_masked_softmax():
    def formula(x, *_):
        return torch.where(mask, -1e4, x * 0.5).softmax(-1)

    x, mask = half(2, 2, 32, 32), torch.rand(2, 1, 32, 32) > 0.5
    mask[0, 0, 0] = True
    found = check_formula("npu_scaled_masked_softmax", formula, x, mask, 0.5)
    assert_near(found[0, 0, 0], torch.full((32,), 1 / 32))
    check_gradients(lambda x: torch_npu.npu_scaled_masked_softmax(x, mask.npu(), 0.5), formula, x)


def test_scaled_masked_softmax_refusals():
    mask = torch.zeros(1, 1, 32, 32).bool()
    with refused("[npu_scaled_masked_softmax.size]"):
        call("npu_scaled_masked_softmax", half(1, 1, 32, 30), mask[..., :30])
    with refused("[npu_scaled_masked_softmax.fixed_triu_mask]"):
        call("npu_scaled_masked_softmax", half(1, 1, 32, 32), mask, 1, True)
    with refused("mask must broadcast to [1, 1, 32, 64]"):
        call("npu_scaled_masked_softmax", half(1, 1, 32, 64), mask)


def test_window_attention_softmax():
    x, mask, bias = torch.randn(2, 3, 2, 4, 5), torch.randn(3, 4, 5), torch.randn(2, 4, 5)
    name, expected = "npu_masked_softmax_with_rel_pos_bias", (2 * x + mask[:, None] + bias).softmax(-1)
    assert_near(run_op(name, x, mask, bias, 2.0), expected)
    assert_near(call(name, x.flatten(0, 1), mask, bias, 2.0), expected.flatten(0, 1))
    assert_near(call(name, x, None, bias), (x + bias).softmax(-1))


def test_softmax_in_place_and_back():
    scores, values, grad = torch.randn(2, 3, 4, requires_grad=True), torch.randn(2, 4, 5), torch.randn(2, 3, 5)
    (scores.softmax(-1) @ values).backward(grad)
    buffer = scores.detach().npu()
    torch_npu.npu_attn_softmax_(buffer)
    assert_near(buffer, scores.softmax(-1))
    torch_npu.npu_attn_softmax_backward_(buffer, grad.npu(), values.npu())
    assert_near(buffer, scores.grad)


def test_only_the_default_precision_mode_is_simulated():
    inputs = half(1, 1, 2, 2), None, half(1, 2, 2)
    assert call("npu_masked_softmax_with_rel_pos_bias", *inputs, 1.0, 0).shape == (1, 1, 2, 2)
    with pytest.raises(NotImplementedError, match="inner_precision_mode"):
        call("npu_masked_softmax_with_rel_pos_bias", *inputs, 1.0, 1)
