import pytest
import torch
from formulas import assert_near, call, check_formula, check_gradients, exact, half, refused, rms
from support import run_op

import torch_npu

pytestmark = pytest.mark.usefixtures("on_950")


def pre(x, phi, alpha, bias, gamma=None):
    logits = rms(x.flatten(-2), 1 if gamma is None else gamma.flatten()) @ phi.T
    h_pre = torch.sigmoid(alpha[0] * logits[..., :4] + bias[:4]) + 1e-6
    h_post = 2 * torch.sigmoid(alpha[1] * logits[..., 4:8] + bias[4:8])
    h_res = (alpha[2] * logits[..., 8:] + bias[8:]).unflatten(-1, (4, 4)) if len(alpha) == 3 else torch.zeros(1)
    return (h_pre[..., None] * x).sum(-2), h_post, h_res


def pre_operands(*tokens, rows=24):
    return half(*tokens, 4, 16), torch.randn(rows, 64) / 8, torch.rand(3 if rows == 24 else 2), torch.randn(rows)


@pytest.mark.parametrize("tokens, rows", [((5,), 24), ((2, 3), 24), ((5,), 8)])
def test_pre(tokens, rows):
    operands = pre_operands(*tokens, rows=rows)
    found = run_op("npu_mhc_pre", *operands)
    assert_near(found[:3], pre(*exact(operands)))
    assert found[3:] == (None, None, None)


@pytest.mark.parametrize("gamma", [(), (torch.linspace(-1, 2, 64).view(4, 16),)])
def test_pre_gradients(gamma):
    def joined(outputs):
        return torch.cat([part.flatten().to(outputs[0].dtype) for part in outputs[:3]])

    def operator(x, phi, alpha, bias, gamma=None, out_flag=1):
        return joined(torch_npu.npu_mhc_pre(x, phi, alpha, bias, gamma=gamma, out_flag=out_flag))

    operands = pre_operands(2, 3)
    check_gradients(operator, lambda *parts: joined(pre(*parts)), *operands, *gamma)
    with refused("out_flag=1 must be given"):
        operator(*(part.npu().requires_grad_() for part in operands), out_flag=0).sum().backward()


def test_pre_backward_adds_the_other_gradient_of_x():
    x, phi, alpha, bias = pre_operands(5)
    h_in, h_post, h_res, *saved = call("npu_mhc_pre", x, phi, alpha, bias, out_flag=1)
    arguments = x, phi, alpha, h_in, h_post, h_res, *saved, h_post
    alone = call("npu_mhc_pre_backward", *arguments)[0]
    assert_near(run_op("npu_mhc_pre_backward", *arguments, grad_x_post=x)[0], alone.double() + x)


def post(x, h_res, h_out, h_post):
    mixed = x if h_res is None else torch.einsum("...ij,...id->...jd", h_res, x)
    return mixed + torch.einsum("...j,...d->...jd", h_post, h_out)


def test_post_and_its_gradients():
    x, h_res, h_out, h_post = half(2, 3, 4, 8), torch.randn(2, 3, 4, 4), half(2, 3, 8), torch.randn(2, 3, 4)
    check_formula("npu_mhc_post", post, x, h_res, h_out, h_post)
    check_gradients(torch_npu.npu_mhc_post, post, x, h_res, h_out, h_post)
    check_gradients(
        lambda x, *others: torch_npu.npu_mhc_post(x, None, *others),
        lambda x, *others: post(x, None, *others),
        *(x, h_out, h_post),
    )
    assert run_op("npu_mhc_post_backward", x, x, None, h_out, h_post)[1].shape == h_res.shape
    with refused("h_res dtype must be FLOAT32"):
        call("npu_mhc_post", x, h_res.half(), h_out, h_post)


def sinkhorn(x):
    x = x.softmax(-1) + 1e-6
    for axis in (-2, -1, -2, -1, -2):
        x = x / (x.sum(axis, keepdim=True) + 1e-6)
    return x


@pytest.mark.parametrize("shape", [(3, 4, 4), (2, 70, 6, 6), (7500, 8, 8)])  # the last has several tiles for each core
def test_sinkhorn_and_its_gradient(shape):
    x = torch.randn(shape)
    check_gradients(lambda x: torch_npu.npu_mhc_sinkhorn(x, num_iters=3, out_flag=1)[0], sinkhorn, x)


def test_sinkhorn_saves_its_steps_only_when_asked():
    x = torch.randn(5, 4, 4)
    y, *saved = run_op("npu_mhc_sinkhorn", x, out_flag=1)
    assert run_op("npu_mhc_sinkhorn", x)[1:] == (None, None)
    assert_near(y.sum(1), torch.ones(5, 4))
    assert_near(run_op("npu_mhc_sinkhorn_backward", torch.ones_like(y), *saved), torch.zeros_like(x))
    with refused("must be what npu_mhc_sinkhorn saved"):
        call("npu_mhc_sinkhorn_backward", y, saved[0][1:], saved[1])


def test_what_the_chip_refuses_is_computed_without_rules(rules_off):
    assert call("npu_mhc_pre", *pre_operands(0))[0].shape == (0, 16)
    assert call("npu_mhc_sinkhorn", torch.empty(0, 4, 4))[0].shape == (0, 4, 4)
    x = torch.randn(3, 9, 9)
    check_gradients(lambda x: torch_npu.npu_mhc_sinkhorn(x, num_iters=3, out_flag=1)[0], sinkhorn, x)
