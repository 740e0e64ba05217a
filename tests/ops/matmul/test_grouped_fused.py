import pytest
import torch
import torch.nn.functional as F
from formulas import assert_near, bfloat, call, half, refused
from quant_formulas import E4M3, integers, is_mx_e4m3, normal, per_token, positive
from support import run_op, to_npu

import torch_npu

ENDS = torch.tensor([2, 2, 6])
OWNERS = [0, 0, 2, 2, 2, 2]
X, WEIGHT, X_SCALE, SCALE = integers(6, 32), integers(3, 32, 16), positive(6) / 16, positive(3, 16) / 256
PRODUCT = torch.einsum("mk,mkn->mn", X.double(), WEIGHT.double()[OWNERS]) * SCALE[OWNERS] * X_SCALE[:, None]


def swiglu(product):
    gate, linear = product.chunk(2, 1)
    return F.silu(gate) * linear


def weight_gradients(x, grad):
    return torch.stack([a.double().T @ b.double() for a, b in zip(x.split([2, 0, 4]), grad.split([2, 0, 4]))])


def test_swiglu_quant():
    tiles = WEIGHT.view(3, 1, 2, 16, 16)
    per_token(*run_op("npu_grouped_matmul_swiglu_quant", X, tiles, ENDS, SCALE, X_SCALE)[:2], swiglu(PRODUCT))


@pytest.mark.parametrize("stacked", [True, False])
def test_swiglu_quant_v2(stacked):
    weights = ([WEIGHT], [SCALE]) if stacked else (list(WEIGHT), list(SCALE))
    smooth, sizes = positive(3, 8), torch.tensor([2, 0, 4])
    found = run_op(
        "npu_grouped_matmul_swiglu_quant_v2", X, *weights, X_SCALE, sizes, smooth_scale=smooth, group_list_type=1
    )
    per_token(*found, swiglu(PRODUCT) * smooth[OWNERS])


def test_microscaled_swiglu_quant(use_chip):
    use_chip("950")
    x, weight = normal(6, 64, dtype=E4M3), normal(3, 64, 128, dtype=E4M3)
    left, right = torch.full((6, 1, 2), 0.25), torch.full((3, 1, 128, 2), 2.0)
    left, right = left.to(torch.float8_e8m0fnu), right.to(torch.float8_e8m0fnu)
    options = {"dequant_mode": 2, "quant_mode": 2, "dequant_dtype": torch.float32, "quant_dtype": E4M3}
    found = call("npu_grouped_matmul_swiglu_quant_v2", x, [weight], [right], left, ENDS, **options)
    is_mx_e4m3(*found, swiglu(torch.einsum("mk,mkn->mn", x.double(), weight.double()[OWNERS]) / 2))


def test_finalize_routing():
    logit, tokens, shared = positive(6), torch.tensor([0, 2, 1, 2, 0, 1]), bfloat(2, 16)
    options = {"scale": SCALE, "pertoken_scale": X_SCALE, "logit": logit, "row_index": tokens, "output_bs": 3}
    options |= {"shared_input": shared, "shared_input_weight": 0.5, "shared_input_offset": 1, "group_list_type": 0}
    expected = torch.eye(3).double()[:, tokens] @ (PRODUCT * logit[:, None]) + F.pad(shared / 2, (0, 0, 1, 0))
    assert_near(run_op("npu_grouped_matmul_finalize_routing", X, WEIGHT, ENDS, **options), expected)
    with refused("row_index must lie in [0, 3)"):
        call("npu_grouped_matmul_finalize_routing", X, WEIGHT, ENDS, **options | {"row_index": tokens + 1})


def test_quantise_multiply_dequantise(use_chip):
    use_chip("310P")
    codes = X.clamp(min=-127).index_fill(1, torch.tensor([0]), 127)
    expected = torch.einsum("mk,mkn->mn", codes.double() / 4, WEIGHT.double()[OWNERS]) * SCALE[OWNERS]
    for options in ({}, {"x_scale": torch.tensor([0.25]), "quant_mode": "pertensor"}):
        found = run_op("npu_quant_grouped_matmul_dequant", codes.half() / 4, WEIGHT.mT, SCALE, ENDS, **options)
        assert_near(found, expected)


@pytest.mark.parametrize("name", ["npu_grouped_matmul_add_", "npu_grouped_matmul_add"])
def test_accumulating_weight_gradients(name):
    total, x, grad = torch.randn(12, 8), half(6, 4), half(6, 8)
    expected = total + weight_gradients(x, grad).flatten(0, 1)
    assert_near(run_op(name, total, x, grad, ENDS, opcheck=("test_faketensor",)), expected)
    changed = total.npu()
    getattr(torch_npu, name)(changed, *to_npu((x, grad, ENDS)))
    assert_near(changed, expected)


@pytest.mark.parametrize("name", ["npu_add_quant_gmm_", "npu_add_quant_gmm"])
def test_accumulating_float8_gradients(use_chip, name):
    use_chip("950")
    total, x, grad = torch.randn(3, 4, 8), normal(6, 4, dtype=E4M3), normal(6, 8, dtype=E4M3)
    left, right = positive(3), positive(3, 8)
    found = run_op(name, total, x.T, grad, right, ENDS, x1_scale=left)
    assert_near(found, total + weight_gradients(x, grad) * left[:, None, None] * right[:, None])
    left, right = 2.0 ** integers(3, 4, 2, low=-2, high=2), 2.0 ** integers(3, 8, 2, low=-2, high=2)
    scales = [scale.to(torch.float8_e8m0fnu) for scale in (left, right)]
    found = run_op(name, total, x.T, grad, scales[1], ENDS, x1_scale=scales[0].transpose(0, 1))
    assert_near(found, total + weight_gradients(x, grad) * left[:, :, None, 0] * right[:, None, :, 0])
