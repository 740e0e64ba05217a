import pytest
import torch
from formulas import assert_near, bfloat, call, check_formula, check_gradients, exact, half, refused, rms
from support import run_op, to_npu

import torch_npu


def rstd(x):
    return (x.square().mean(-1, keepdim=True) + 1e-6).rsqrt()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_rms_norm(dtype):
    x, gamma = torch.randn(2, 3, 32).to(dtype), torch.randn(32).to(dtype)
    y, scale = check_formula("npu_rms_norm", lambda x, g: (rms(x, g), rstd(x)), x, gamma)
    assert (y.dtype, scale.dtype) == (dtype, torch.float32)
    check_gradients(lambda x, g: torch_npu.npu_rms_norm(x, g)[0], rms, x, gamma)


def test_gamma_may_span_several_dimensions():
    def formula(x, gamma):
        return rms(x.flatten(1), gamma.flatten(), 0.1).reshape(x.shape)

    x, gamma = torch.randn(4, 3, 5).transpose(1, 2), torch.randn(5, 3)
    check_gradients(lambda x, g: torch_npu.npu_rms_norm(x, g, 0.1)[0], formula, x, gamma)
    assert call("npu_rms_norm", x, gamma)[1].shape == (4, 1, 1)


def test_large_inputs_agree_across_blocks():
    x, gamma = bfloat(3, 401, 512), bfloat(512)
    check_gradients(lambda x, g: torch_npu.npu_rms_norm(x, g)[0], rms, x, gamma)


def test_squares_do_not_overflow_float16():
    y, _ = call("npu_rms_norm", torch.full((1, 16), 6e4).half(), torch.ones(16).half())
    assert_near(y, torch.ones(1, 16))


def test_no_rows():
    check_gradients(lambda x, g: torch_npu.npu_rms_norm(x, g)[0], rms, torch.randn(0, 8), torch.randn(8))


def test_the_gradient_of_gamma_is_float32():
    x, gamma = half(4, 8), half(8)
    dx, dgamma = run_op("npu_rms_norm_backward", x, x, gamma, rstd(x.float()))
    assert (dx.dtype, dgamma.dtype) == (torch.float16, torch.float32)
    assert_near(dgamma, (exact(x) * rms(exact(x), 1)).sum(0))


def test_gemma_adds_one_to_gamma():
    check_formula("npu_gemma_rms_norm", lambda x, g: (rms(x, 1 + g), rstd(x)), half(3, 16), half(16))


def test_fusions_with_a_sum():
    a, b, gamma = half(3, 16), half(3, 16), half(16)
    total = exact(a + b)
    y = rms(total, exact(gamma))
    assert_near(run_op("npu_add_rms_norm", a, b, gamma), (y, rstd(total), total))
    assert_near(run_op("npu_add_rms_norm_v2_functional", a, b, gamma), (rstd(total), y, total))
    cast = run_op("npu_add_rms_norm_cast", a, b, gamma)
    assert_near(cast, (y, y, rstd(total), total), torch.float16)
    assert cast[0].dtype == torch.float32
    run_op("npu_add_rms_norm_v2", a, b, gamma)
    a, b, gamma = to_npu((a, b, gamma))
    assert_near((torch_npu.npu_add_rms_norm_v2(a, b, gamma), a, b), (rstd(total), y, total))


def test_add_rms_norm_has_no_derivative():
    x = torch.randn(2, 8, device="npu", requires_grad=True)
    with refused("derivative for npu::npu_add_rms_norm is not implemented"):
        torch_npu.npu_add_rms_norm(x, x, x[0])[0].sum().backward()


def test_refusals():
    call("npu_rms_norm", half(2, 8), torch.randn(8))
    with refused("[npu_rms_norm.gamma_dtype]"):
        call("npu_rms_norm", torch.randn(2, 8), half(8))
    with refused("[npu_rms_norm.dtype]"):
        call("npu_rms_norm", torch.ones(2, 8).int(), torch.randn(8))
    with refused("gamma must have the input's last dimensions, but has [4] for [2, 8]"):
        call("npu_rms_norm", half(2, 8), half(4))
    with refused("[npu_add_rms_norm.same_dtype]"):
        call("npu_add_rms_norm", half(2, 8), bfloat(2, 8), half(8))
    with refused("x2 must have shape [2, 8]"):
        call("npu_add_rms_norm", half(2, 8), half(1, 8), half(8))
    with refused("[npu_gemma_rms_norm.same_dtype]"):
        call("npu_gemma_rms_norm", half(2, 8), bfloat(8))


def test_the_result_may_be_changed_before_backward():
    check_gradients(lambda *t: torch_npu.npu_rms_norm(*t)[0].mul_(2), lambda *t: 2 * rms(*t), half(2, 8), half(8))
