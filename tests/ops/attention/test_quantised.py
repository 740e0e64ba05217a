import pytest
import torch
from attention_formulas import operands, scores_of
from support import run_op

import torch_npu
from npusim.numerics.quant.number_formats import HIFLOAT8, encode
from npusim.ops.quant.chip_formats import decode


def stored(tensor, block):
    """Codes, scales, and the values that they stand for."""
    scale = torch.rand(*tensor.shape[:2], -(-tensor.shape[2] // block), 1) + 0.5
    return encode(tensor, HIFLOAT8), scale, rounded(tensor, 1) * scale[:, :, torch.arange(tensor.shape[2]) // block]


def rounded(values, factor):
    return decode(encode((values * factor).float(), HIFLOAT8), HIFLOAT8).double() / factor


def assert_near(found, exact):
    """A weight at the edge between two codes may round the other way, so compare in the mean."""
    assert found.dtype == torch.bfloat16
    assert (found - exact).norm() < 2**-8 * exact.norm()


def test_forward(use_chip):
    tensors = operands(batch=1, key_heads=4, queries=130, keys=520)
    codes, scales, (query, key, value) = zip(*map(stored, tensors, (128, 256, 512)))
    options = dict(zip(("d_scale_q", "d_scale_k", "d_scale_v"), scales), p_scale=torch.tensor([3.0]), scale=0.2)
    with pytest.raises(RuntimeError, match=r"\[npu_quant_fusion_attention\.chip\]"):
        run_op("npu_quant_fusion_attention", *codes, 4, "BNSD", opcheck=(), **options)
    use_chip("950")
    with pytest.raises(RuntimeError, match=r"\[npu_quant_fusion_attention\.hifloat8\]"):
        run_op("npu_quant_fusion_attention", *codes, 4, "BNSD", opcheck=(), **options)
    options["query_dtype"] = torch_npu.hifloat8
    out, maximum, total = run_op(
        "npu_quant_fusion_attention", *codes, 4, "BNSD", opcheck=("test_faketensor",), **options
    )[:3]
    scores = scores_of(query, key, 0.2)
    weights = (scores - scores.amax(3, keepdim=True)).exp()
    assert_near(out, rounded(weights, 3) @ value / weights.sum(3, keepdim=True))
    torch.testing.assert_close(maximum + total.log(), scores.logsumexp(3, keepdim=True).float())


def test_backward(use_chip):
    use_chip("950")
    tensors = operands(batch=1, key_heads=4, queries=520, keys=30)
    codes, scales, (query, key, value, dy) = zip(
        *(stored(part, 512) for part in (*tensors, torch.randn(1, 4, 520, 16)))
    )
    scores = scores_of(query, key, 0.2)
    weights, maximum = scores.softmax(3), scores.amax(3, keepdim=True)
    out = (weights @ value).bfloat16()
    slopes = rounded(weights * (dy @ value.mT - (dy * out).sum(3, keepdim=True)), 5)
    options = {"softmax_max": maximum.float(), "softmax_sum": (scores - maximum).exp().sum(3, keepdim=True).float()}
    options |= {
        "attention_in": out,
        "scale_value": 0.2,
        "query_dtype": torch_npu.hifloat8,
        "p_scale": torch.tensor([9.0]),
        "ds_scale": torch.tensor([5.0]),
    }
    name = "npu_quant_fusion_attention_backward"
    found = run_op(name, *codes, 4, "BNSD", *scales, opcheck=("test_faketensor",), **options)
    for grad, exact in zip(found, (0.2 * slopes @ key, 0.2 * slopes.mT @ query, rounded(weights, 9).mT @ dy)):
        assert_near(grad, exact)
