import pytest
import torch
from support import run_op

import torch_npu


def test_sign_bits_put_the_first_element_in_the_lowest_bit():
    packed = run_op("npu_sign_bits_pack", torch.tensor([1.0, -1, 0, -2, -3, -4, -5, -6, -1, 5]), 2)
    assert packed.tolist() == [[0b101], [0b10]]
    signs = run_op("npu_sign_bits_unpack", packed.flatten(), 2, torch.float16)
    assert signs.dtype == torch.float16
    assert signs.tolist() == [[1, -1, 1, -1, -1, -1, -1, -1], [-1, 1, -1, -1, -1, -1, -1, -1]]


def test_sign_bits_refusals():
    with pytest.raises(RuntimeError, match="size must divide"):
        torch_npu.npu_sign_bits_pack(torch.ones(16).npu(), 3)
    with pytest.raises(RuntimeError, match="only float16 or float32"):
        torch_npu.npu_sign_bits_unpack(torch.ones(2, dtype=torch.uint8).npu(), 1, torch.bfloat16)


def encode(x, fixed=1024, var=400_000):
    buffers = [torch.zeros(size, dtype=torch.uint8).npu() for size in (x.nbytes - x.numel(), fixed, var)]
    return torch_npu.npu_hans_encode(x, True, False, out=(torch.zeros(256).int().npu(), *buffers))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_hans_round_trip_is_exact(dtype):
    x = torch.randn(128, 256).to(dtype).npu()
    pdf, *buffers = encode(x)
    assert pdf[128:].sum() == (x < 0).sum() and pdf.sum() == x.numel()
    assert torch.equal(torch_npu.npu_hans_decode(*buffers, pdf, out=torch.empty_like(x)), x)


def test_hans_refuses_a_small_tensor_and_small_buffers():
    with pytest.raises(RuntimeError, match="at least 32768"):
        encode(torch.ones(32704).npu())
    with pytest.raises(RuntimeError, match="worst case"):
        encode(torch.ones(32768).npu(), var=32768)
