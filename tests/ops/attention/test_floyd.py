import torch
from attention_formulas import assert_rounds_to
from support import run_op, to_npu

import torch_npu
from npusim.ops.attention import floyd


def operands(count_i, count_k, count_j, size, dtype):
    shapes = [(count_i, count_k), (count_i, count_j), (count_i, count_j), (count_j, count_k), (count_j, count_k)]
    return [torch.randn(1, 2, *shape, size).to(dtype) for shape in shapes]


def test_result_and_gradients(monkeypatch):
    monkeypatch.setenv("NPUSIM_RULES", "off")  # for small float32 inputs
    monkeypatch.setattr(floyd, "_SCORES_AT_ONCE", 80)
    leaves = [tensor.requires_grad_() for tensor in operands(3, 4, 5, 8, torch.float32)]
    mask = (torch.rand(1, 1, 3, 1, 5) < 0.4) & (torch.arange(5) > 0)
    keys, values = (ij[:, :, :, None] + jk.transpose(2, 3)[:, :, None] for ij, jk in [leaves[1::2], leaves[2::2]])
    scores = (0.3 * leaves[0][..., None, :] * keys).sum(5).masked_fill(mask, -torch.inf)
    exact = (scores.softmax(4)[..., None] * values).sum(4)

    maximum, total, out = run_op("npu_fused_floyd_attention", *leaves, atten_mask=mask, scale_value=0.3)
    assert_rounds_to(out, exact)
    assert_rounds_to((maximum + total.log())[..., 7], scores.logsumexp(4))
    on_chip, dy = to_npu(leaves), torch.randn(exact.shape)
    out = torch_npu.npu_fused_floyd_attention(*on_chip, atten_mask=mask.npu(), scale_value=0.3)[2]
    for grad, expected in zip(torch.autograd.grad(out, on_chip, dy.npu()), torch.autograd.grad(exact, leaves, dy)):
        assert_rounds_to(grad, expected)
