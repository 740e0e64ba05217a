"""Widened kernels agree with float64 to one rounding, whole and in blocks, whatever this CPU has natively."""

import pytest
import torch
import torch.nn.functional as F
from support import assert_same_gradients

from npusim.device.plans import replan
from npusim.numerics.dtypes import HALVES
from npusim.ops.aten import half_precision

CASES = {
    "mm": (torch.mm, (40, 33), (33, 50)),
    "linear": (F.linear, (2, 20, 33), (50, 33), (50,)),
    "addmm": (lambda c, a, b: torch.addmm(c, a, b.T, beta=0.5, alpha=2), (40, 1), (40, 33), (50, 33)),
    "addmm_": (lambda c, a, b: c.clone().addmm_(a, b), (9, 8), (9, 33), (33, 8)),
    "bmm": (torch.bmm, (5, 8, 9), (5, 9, 7)),
    "baddbmm": (torch.baddbmm, (1, 30), (3, 20, 19), (3, 19, 30)),
    "conv": (lambda *tensors: F.conv2d(*tensors, padding=1, groups=2), (5, 4, 6, 6), (6, 2, 3, 3), (6,)),
    "transposed conv": (F.conv_transpose1d, (5, 4, 30), (4, 3, 3)),
}


@pytest.fixture(params=[1 << 22, 256], ids=["whole", "blocks"], autouse=True)
def widened(request, monkeypatch):
    monkeypatch.setattr(half_precision, "BLOCK", request.param)
    monkeypatch.setattr(half_precision, "emulated_dtypes", lambda: HALVES)
    monkeypatch.setattr(half_precision, "MIN_WORK", 0, raising=False)
    replan()
    yield
    monkeypatch.undo()
    replan()


def in_float64(call):
    return lambda *tensors: call(*(tensor.double() for tensor in tensors)).to(tensors[0].dtype)


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("case", CASES)
def test_products(case, dtype):
    call, *shapes = CASES[case]
    tensors = [torch.randn(shape).to(dtype) for shape in shapes]
    assert_same_gradients(call, in_float64(call), *tensors, rtol=2 * torch.finfo(dtype).eps, atol=1e-4)


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("mask_heads", [1, 4])
def test_attention(dtype, mask_heads):
    mask = torch.randn(2, mask_heads, 9, 11).to(dtype)

    def attend(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, mask.to(q), enable_gqa=True)

    tensors = [torch.randn(2, heads, length, 16).to(dtype) for heads, length in ((4, 9), (2, 11), (2, 11))]
    tolerance = 2 * torch.finfo(dtype).eps  # backward starts from the rounded result
    assert_same_gradients(attend, in_float64(attend), *tensors, rtol=tolerance, atol=tolerance)


def test_the_wide_copies_are_not_device_memory():
    x = torch.ones(64, 64, dtype=torch.float16, device="npu")
    torch.npu.reset_peak_memory_stats()
    before = torch.npu.memory_allocated()
    assert (x @ x).nbytes + 512 == torch.npu.max_memory_allocated() - before


def test_bad_shapes_get_the_cpus_message():
    x = torch.ones(8, 9, dtype=torch.float16, device="npu")
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        x @ x
