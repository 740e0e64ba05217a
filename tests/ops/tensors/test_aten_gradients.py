import math

import pytest
import torch
from support import run_op
from torch.testing import assert_close


def autograd(function, x):
    """A random gradient of the result, and the gradient of `x` that PyTorch makes of it."""
    result, pull = torch.func.vjp(function, x)
    grad = torch.randn_like(result)
    return grad, pull(grad)[0]


def test_gather():
    index = torch.tensor([[0, 0, 2], [1, 3, 3]])
    grad, expected = autograd(lambda x: x.gather(1, index), torch.randn(2, 4))
    assert_close(run_op("npu_gather_backward", grad, [2, 4], 1, index, False), expected)


@pytest.mark.parametrize("p", [1, 2, 3, math.inf])
def test_renorm(p):
    x = torch.randn(4, 3) * torch.tensor([0.01, 3, 5])
    grad, expected = autograd(lambda x: x.renorm(p, 1, 1.0), x)
    assert_close(run_op("npu_renorm_backward", grad, x, p, 1, 1.0), expected)


@pytest.mark.parametrize(
    ("kind", "repeats", "dim"),
    [("int", 2, None), ("int", 3, -1), ("tensor", torch.tensor([2, 0, 3]), 1), ("tensor", torch.tensor([2]), 0)],
)
def test_repeat_interleave(kind, repeats, dim):
    x = torch.randn(2, 3)
    grad, expected = autograd(lambda x: x.repeat_interleave(repeats, dim), x)
    assert_close(run_op(f"repeat_interleave_backward_{kind}", grad, x, repeats, dim), expected)


@pytest.mark.parametrize(("normalization", "norm"), [(0, "backward"), (1, "ortho"), (2, "forward")])
@pytest.mark.parametrize("length", [5, 6])
@pytest.mark.usefixtures("rules_off")  # opcheck compares with isclose, which refuses complex tensors
def test_real_fourier_transforms(normalization, norm, length):
    grad, expected = autograd(lambda x: torch.fft.rfft2(x, norm=norm), torch.randn(3, length))
    assert_close(run_op("fft_r2c_backward", grad, [0, 1], normalization, True, length), expected)
    grad, expected = autograd(lambda x: torch.fft.irfft2(x, (3, length), norm=norm), grad)
    assert_close(run_op("fft_c2r_backward", grad, [0, 1], 2 - normalization), expected)


@pytest.mark.parametrize(("dtype", "onesided"), [(torch.float32, True), (torch.float32, False), (torch.cfloat, False)])
@pytest.mark.usefixtures("rules_off")  # opcheck compares with isclose, which refuses complex tensors
def test_stft(dtype, onesided):
    x, window = torch.randn(2, 21, dtype=dtype), torch.rand(6)
    grad, expected = autograd(lambda x: torch.stft(x, 8, 3, 6, window, False, "reflect", True, onesided, True), x)
    assert_close(run_op("stft_backward", grad, x, 8, 3, 6, window, True, onesided, True), expected)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_repeats_add_up_their_gradients_in_float32(dtype):
    x = torch.ones(2, 3, dtype=dtype).npu().requires_grad_()
    x.repeat_interleave(torch.tensor([4096, 0, 2]).npu(), 1).sum().backward()
    assert x.grad.tolist() == [[4096, 0, 2]] * 2


def test_half_precision_index_add_rounds_once():
    x, index, terms = torch.randn(2, 5).half(), torch.tensor([3, 0, 3, 3]).int(), torch.randn(2, 4).half()
    expected = x.float().index_add(1, index, terms.float(), alpha=0.3).half()
    assert torch.equal(x.npu().index_add(1, index.npu(), terms.npu(), alpha=0.3).cpu(), expected)
    with pytest.raises((IndexError, RuntimeError), match="out of"):
        x.npu().index_add_(1, index.npu() + 2, terms.npu())
