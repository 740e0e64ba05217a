import pytest
import torch
import torch.nn.functional as F
from quant_formulas import E4M3, integers, is_mx_e4m3, normal, per_token, positive, rounds_to, same
from support import run_op, to_npu
from torch.testing import assert_close

import torch_npu

HALF = torch.float16
X, RESIDUAL = normal(6, 128, dtype=HALF), normal(6, 128, dtype=HALF, seed=1)
GAMMA, BETA = positive(128, dtype=HALF), normal(128, dtype=HALF)
SCALE, OFFSET = torch.tensor([1 / 32]), torch.tensor([3], dtype=torch.int8)
TOTAL = X.double() + RESIDUAL


def norm(x):
    return F.rms_norm(x.double(), [128], GAMMA.double(), 1e-6)


def swiglu(x):
    return F.silu(x.double()[:, :64]) * x[:, 64:]


def swapped(x):
    return x.roll(64, 1)


def hifloat8(values):
    return run_op("npu_dtype_cast", values.float(), torch_npu.hifloat8, opcheck=())


def test_rms_norm_quant():
    expected = (norm(X) + BETA) * 32 + 3
    rounds_to(run_op("npu_rms_norm_quant", X, GAMMA, BETA, SCALE.half(), OFFSET), expected)
    out = torch.empty(6, 128, dtype=torch.int8).npu()
    torch.ops.atb._npu_quant_rms_norm(*to_npu((X, GAMMA, BETA, SCALE.half(), OFFSET)), out, 1e-6)
    rounds_to(out.cpu(), expected)


def test_rms_norm_quant_v2_keeps_its_statistic_for_training(on_950):
    codes, rstd = run_op("npu_rms_norm_quant_v2", X, GAMMA, 1 / SCALE, div_mode=False)
    rounds_to(codes, norm(X) * 32)
    assert rstd.numel() == 0
    _, rstd = run_op("npu_rms_norm_quant_v2", X.clone().requires_grad_(), GAMMA, SCALE, opcheck=())
    same(rstd, (X.double().square().mean(1, keepdim=True) + 1e-6).rsqrt().float())


def test_add_rms_norm_quant():
    scales, zeros = positive(128) / 8, integers(128, low=-5, high=5).int()
    first, second, total = run_op("npu_add_rms_norm_quant", X, RESIDUAL, GAMMA, scales, zeros, BETA, scales * 2)
    rounds_to(first, (norm(TOTAL) + BETA) / scales + zeros)
    rounds_to(second, (norm(TOTAL) + BETA) / scales / 2)
    same(total, TOTAL.half())


def test_add_rms_norm_dynamic_quant():
    smooth = {"smooth_scale1": BETA, "smooth_scale2": GAMMA}
    first, second, total, *scales = run_op("npu_add_rms_norm_dynamic_quant", X, RESIDUAL, GAMMA, **smooth)
    per_token(first, scales[0], norm(TOTAL) * BETA)
    per_token(second, scales[1], norm(TOTAL) * GAMMA)
    same(total, TOTAL.half())
    first, _, _, scale, _ = run_op("npu_add_rms_norm_dynamic_quant", X, RESIDUAL, GAMMA)
    per_token(first, scale, norm(TOTAL))


def test_norms_to_mx(on_950):
    is_mx_e4m3(*run_op("npu_rms_norm_dynamic_mx_quant", X, GAMMA, dst_type=E4M3)[:2], norm(X).half())
    codes, total, scales, _ = run_op("npu_add_rms_norm_dynamic_mx_quant", X, RESIDUAL, GAMMA, dst_type=E4M3)
    is_mx_e4m3(codes, scales, norm(TOTAL).half())
    same(total, TOTAL.half())


def test_rms_norm_backward_quant(on_950):
    x, gamma = X.double().requires_grad_(), GAMMA.double().requires_grad_()
    F.rms_norm(x, [128], gamma, 0.0).backward(RESIDUAL.double())
    rstd = X.float().square().mean(1, keepdim=True).rsqrt()
    codes, dgamma = run_op("_npu_rms_norm_backward_quant", RESIDUAL, X, rstd, GAMMA, SCALE)
    rounds_to(codes, x.grad * 32)
    assert_close(dgamma, gamma.grad.float())


def test_gelu_quant():
    per_token(*run_op("npu_gelu_quant", X, approximate="tanh"), F.gelu(X.double(), approximate="tanh"))
    codes, _ = run_op("npu_gelu_quant", X, input_scale=GAMMA * 40, input_offset=BETA, quant_mode="static")
    rounds_to(codes, F.gelu(X.double()) * (GAMMA * 40) + BETA)


def test_swiglu_quant():
    smooth, offsets, rows = positive(2, 64) * 20, normal(2, 64), [0, 0, 1, 1, 1, 1]
    options = {"smooth_scales": smooth, "group_index": torch.tensor([2, 6]).int()}
    codes, _ = run_op("npu_swiglu_quant", X, offsets=offsets, **options)
    rounds_to(codes, swiglu(swapped(X)) * smooth[rows] + offsets[rows])
    codes, factor = run_op("npu_swiglu_quant", X, activate_left=True, quant_mode=1, **options)
    per_token(codes, 1 / factor, swiglu(X) * smooth[rows])


def test_dequant_swiglu_quant_by_groups():
    x, weights, tokens, smooth = integers(6, 128).int(), positive(2, 128) / 8, positive(6), positive(2, 64)
    options = {"weight_scale": weights, "activation_scale": tokens, "quant_scale": smooth, "activate_left": True}
    rows = [0, 1, 1, 1]
    values = swiglu(x[:4] * weights[rows] * tokens[:4, None])
    codes, scale = run_op("npu_dequant_swiglu_quant", x, group_index=torch.tensor([1, 3]), quant_mode=1, **options)
    per_token(codes[:4], scale[:4], values * smooth[rows])
    assert not codes[4:].any()
    codes, _ = run_op("npu_dequant_swiglu_quant", x, group_index=torch.tensor([1, 3]), quant_offset=smooth, **options)
    rounds_to(codes[:4], values / smooth[rows] + smooth[rows])


@pytest.mark.parametrize("mode", [1, 2])
def test_clipped_dequant_swiglu_quant(mode):
    gate, linear = (X[:, ::2], X[:, 1::2]) if mode == 1 else X.chunk(2, 1)
    gate, linear = gate.double().clamp(max=1), linear.double().clamp(-1, 1)
    options = {"swiglu_mode": mode, "clamp_limit": 1.0, "glu_alpha": 2.0, "glu_bias": 0.5, "activate_left": True}
    found = run_op("npu_dequant_swiglu_quant", X, quant_mode=1, **options)
    per_token(*found, gate * (2 * gate).sigmoid() * (linear + 0.5))


def test_swiglu_to_mx(on_950):
    is_mx_e4m3(*run_op("npu_swiglu_mx_quant", X, dst_type=E4M3), swiglu(swapped(X)).half())
    found = run_op("npu_swiglu_mx_quant_with_dual_axis", X, scale_alg=0)
    is_mx_e4m3(*found[:2], swiglu(X).half())
    is_mx_e4m3(*found[2:], swiglu(X).half(), 0)


def test_swiglu_backward_to_mx(on_950):
    x, grad = X.double().requires_grad_(), RESIDUAL[:, :64]
    swiglu(swapped(x)).backward(grad.double())
    found = run_op("_npu_swiglu_backward_mx_quant_with_dual_axis", X, grad, activate_left=False, scale_alg=0)
    is_mx_e4m3(*found[:2], x.grad.half())
    is_mx_e4m3(*found[2:], x.grad.half(), 0)


def test_swiglu_group_quant(on_950):
    weight, counts, rows = positive(6, 1), torch.tensor([2, 4]), [0, 0, 1, 1, 1, 1]
    values, options = swiglu(X) * weight, {"weight": weight, "group_index": counts}
    codes, scale, _ = run_op("npu_swiglu_group_quant", X, quant_mode=3, **options)
    assert_close(scale, torch.stack([part.abs().max() / 15 for part in values.split([2, 4])]).float())
    same(codes, hifloat8(values / scale[rows, None]))
    codes, *_ = run_op("npu_swiglu_group_quant", X, quant_mode=2, scale=scale, **options)
    same(codes, hifloat8(values * scale[rows, None]))


def test_swiglu_group_quant_backward(on_950):
    x, weight, grad = normal(6, 128).requires_grad_(), positive(6, 1).requires_grad_(), normal(6, 64)
    origin = F.silu(x[:, :64].clamp(max=1)) * x[:, 64:].clamp(-1, 1)
    (origin * weight).backward(grad)
    options = {"weight": weight.detach(), "y_origin": origin.detach(), "clamp_limit": 1.0}
    assert_close(run_op("npu_swiglu_group_quant_backward", grad, x.detach(), **options), (x.grad, weight.grad))
