"""The core's kernels on rows agree with the Python bodies, which take the same calls once the kernels refuse them."""

import itertools
import math

import pytest
import torch

import torch_npu
from npusim.device.calls import tensors
from npusim.device.core import native
from npusim.numerics.dtypes import FLOATS, HALVES
from npusim.ops import row_kernels

WIDTHS = (2, 30, 64, 1030)  # less than a vector, and several with a remainder
SPECIAL = [0.0, -0.0, 1e-40, 1e-7, -3e-5, 87.0, -88.0, -104.0, 6e4, -6e4, 3e38, -3e38, math.inf, -math.inf, math.nan]

pytestmark = pytest.mark.usefixtures("rules_off")


@pytest.fixture
def both(monkeypatch):
    """The results of a call by the kernel, and by the body."""

    def call(function, *arguments):
        arguments = [each.npu() if isinstance(each, torch.Tensor) else each for each in arguments]
        usual, results = row_kernels.take, []
        for uses_kernel in (True, False):
            answers = []
            monkeypatch.setattr(row_kernels, "take", lambda *x: answers.append(usual(*x)) or uses_kernel)  # noqa: B023
            native.forget_recipes()
            results.append([each.cpu() for each in tensors(function(*arguments))])
            assert answers == [True]
        monkeypatch.setattr(row_kernels, "take", usual)
        return results

    return call


def assert_rounded_alike(found, expected, atol=0.0):
    """Sums in another order may move a float32 by a few steps, and so now and then a half by one."""
    for ours, theirs in zip(found, expected, strict=True):
        steps = 1 if ours.dtype in HALVES else 8
        step, least = torch.finfo(ours.dtype).eps, torch.finfo(ours.dtype).tiny
        torch.testing.assert_close(ours, theirs, rtol=steps * step, atol=max(atol, least * step), equal_nan=True)
        if ours.dtype in HALVES and not atol:
            assert (ours.nan_to_num() != theirs.nan_to_num()).sum() <= 1 + ours.numel() // 500


def rows(*shape, dtype):
    """With gaps between them, as a slice of a projection has."""
    return torch.randn(*shape[:-1], shape[-1] + 3).to(dtype).npu()[..., 1:-2]


@pytest.mark.parametrize("dtype", FLOATS)
def test_swiglu(both, dtype):
    for width in WIDTHS:
        assert_rounded_alike(*both(torch_npu.npu_swiglu, rows(3, 40, width, dtype=dtype)))
    assert_rounded_alike(*both(torch_npu.npu_swiglu, rows(8, dtype=dtype)))
    gates = torch.linspace(-80, 80, 4001)
    assert_rounded_alike(*both(torch_npu.npu_swiglu, torch.stack((gates, torch.ones(4001)), 1).to(dtype)))
    pairs = torch.tensor(list(itertools.product(SPECIAL, [0.0, -1.0, 2.0, math.inf, math.nan])))
    assert_rounded_alike(*both(torch_npu.npu_swiglu, pairs.to(dtype)), atol=1e-35)


@pytest.mark.parametrize("dtype", FLOATS)
def test_rms_norm(both, dtype):
    for width in WIDTHS:
        x = rows(3, 40, width, dtype=dtype).transpose(0, 1)
        assert_rounded_alike(*both(torch_npu.npu_rms_norm, x, rows(width, dtype=dtype), 1e-5))
    special = torch.tensor([[value, 1.0] for value in SPECIAL] + [[0.0, 0.0]]).to(dtype)
    assert_rounded_alike(*both(torch_npu.npu_rms_norm, special, torch.ones(2, dtype=dtype)))


@pytest.mark.parametrize("dtype", FLOATS)
def test_rotation(both, dtype):
    for width, table in itertools.product(WIDTHS, [(1, 5, 1), (2, 5, 3), (5, 1), ()]):
        x, cos, sin = rows(2, 3, 5, width, dtype=dtype).transpose(1, 2), *rows(2, *table, width, dtype=dtype)
        assert_rounded_alike(*both(torch_npu.npu_rotary_mul, x, cos, sin), atol=1e-6)  # the two terms may cancel


@pytest.mark.parametrize("dtype", HALVES)
def test_every_half_is_widened_and_rounded_as_torch_does(dtype):
    every = torch.arange(1 << 16).short().view(dtype).view(-1, 64)
    for factor in (1.0, 1.5, 0.375, 3.0):  # the products are exact, and many are ties, subnormal or too large
        x, cos = torch.cat((every, torch.zeros_like(every)), 1), torch.full([128], factor, dtype=dtype)
        found = row_kernels.rotate_halves(x, cos, torch.zeros_like(cos))[:, :64]
        torch.testing.assert_close(found, (every.float() * factor).to(dtype), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", FLOATS)
def test_quantisation(both, dtype):
    special = torch.tensor([[value, 1.0, 0.0] for value in SPECIAL] + [[value, 0, -value] for value in SPECIAL])
    ties = torch.arange(-254, 255)[None] / 2
    for x in (special.to(dtype), ties.to(dtype), *(rows(3, 40, width, dtype=dtype) for width in WIDTHS)):
        torch.testing.assert_close(*both(torch_npu.npu_dynamic_quant, x), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("kept", [None, 7, -3, 1000])
def test_permutation(both, kept):
    for choices in ((40,), (40, 3)):
        x, experts = rows(40, 1030, dtype=torch.bfloat16), torch.randint(4, choices)
        torch.testing.assert_close(*both(torch_npu.npu_moe_token_permute, x, experts, kept), rtol=0, atol=0)


def test_other_calls_are_left_to_the_bodies():
    x = torch.ones(4, 4)
    assert row_kernels.take(x, x[0])
    for other in (x.t(), x.half(), x[:0], x[0, 0], x.to("meta"), x.clone().requires_grad_(), x._neg_view().long()):
        assert not row_kernels.take(x, other)
