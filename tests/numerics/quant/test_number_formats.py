import ml_dtypes
import pytest
import torch
from quant_formulas import E4M3, E5M2, float4_values, int4_values, integers, normal, same
from support import run_op

import torch_npu
from npusim.numerics.quant import products
from npusim.numerics.quant.number_formats import E1M2, E2M1, HIFLOAT8, INT8, encode
from npusim.ops.quant.chip_formats import decode

EVERY_HALF = torch.arange(-(2**15), 2**15).short().view(torch.float16).float()
FINITE = EVERY_HALF[EVERY_HALF.isfinite()]


def test_float4_rounds_every_half_as_ml_dtypes_does():
    values = torch.cat([FINITE, FINITE.nextafter(torch.tensor(9.0)), FINITE.nextafter(torch.tensor(-9.0))])
    expected = values.numpy().astype(ml_dtypes.float4_e2m1fn).astype("float32")
    same(float4_values(encode(values, E2M1)), torch.from_numpy(expected))


@pytest.mark.parametrize(
    ("rounding", "expected"),
    [("rint", [0, 2, -2, 4, 6, -0.5]), ("round", [0.5, 3, -3, 6, 6, -0.5]), ("floor", [0, 2, -3, 4, 6, -1])],
)
def test_float4_rounding_modes(rounding, expected):
    values = torch.tensor([0.25, 2.5, -2.5, 5, 100, -0.6])
    assert float4_values(encode(values, E2M1, rounding)).tolist() == expected


def test_float4_e1m2_counts_quarters():
    same(decode(encode(FINITE, E1M2), E1M2), (FINITE * 4).round().clamp(-7, 7) / 4)


def test_hifloat8_precision_tapers_with_the_exponent():
    """Three mantissa bits up to exponent 3, two up to 7, one up to 15, and bare powers of two down to -22."""
    expected = {0.0, *(2.0**exponent for exponent in range(-22, -15))}
    for exponent in range(-15, 16):
        steps = 8 if abs(exponent) <= 3 else 4 if abs(exponent) <= 7 else 2
        expected |= {2.0**exponent * (1 + step / steps) for step in range(steps)}
    codes = torch.arange(256).to(torch.uint8)
    values = decode(codes, HIFLOAT8)
    assert set(values[:128].tolist()) == expected - {1.5 * 2**15} | {float("inf")}
    assert values[0x08] == 1 and values[0x80].isnan()
    same(values[129:], -values[1:128])
    same(encode(values, HIFLOAT8, saturate=False), codes)


def test_hifloat8_takes_the_nearest_value_and_ties_away_from_zero():
    grid = decode(torch.arange(128).to(torch.uint8), HIFLOAT8).sort(descending=True).values[1:].double()
    values = FINITE[::7].abs()
    nearest = grid[(values[:, None] - grid).abs().argmin(1)]  # the first, so the larger, of two as near
    same(decode(encode(values, HIFLOAT8), HIFLOAT8), nearest.float())


def test_integers_saturate_and_take_nan_as_zero():
    values = torch.tensor([0.5, 1.5, -2.5, 300, -torch.inf, torch.nan])
    assert encode(values, INT8).tolist() == [0, 2, -2, 127, -128, 0]
    assert encode(values, INT8, "round").tolist() == [1, 2, -3, 127, -128, 0]


@pytest.mark.parametrize("integer_kernel", [True, False])
def test_integer_products_are_exact_in_every_layout(monkeypatch, integer_kernel):
    if not integer_kernel:
        monkeypatch.setattr(products, "_has_integer_kernel", lambda: False)
    a, b = integers(5, 3000, low=100), integers(3000, 6, high=-100)  # the sums pass 2**24
    pairs = [
        (a, b),
        (a.t().contiguous().t(), b.t().contiguous().t()),
        (a[:1].expand(5, -1), b[:, :1].expand(-1, 6)),
        (a[0][:, None].t(), b),
        (a[:, :1], b[0][:, None].t()),
        (a[:, ::2], b[::2]),
        (a.expand(2, 5, -1), b),
        (a, b.expand(2, -1, 6)),
        (a[:0], b),
        (a[:, :0], b[:0]),
        (a[:2, :600], wide := integers(600, 2100)),  # widened in several pieces, in either layout
        (a[:2, :600], wide.t().contiguous().t()),
    ]
    for left, right in pairs:
        same(products.int_matmul(left, right), left.int() @ right.int())


@pytest.mark.parametrize(
    "name", ["npu_dtype_cast", "_npu_dtype_cast", "npu_dtype_cast_backward", "_npu_dtype_cast_backward"]
)
@pytest.mark.parametrize("dtype", [torch.float16, torch.int32, torch.float32])
def test_cast_between_torch_dtypes(name, dtype):
    x = normal(3, 4) * 10
    same(run_op(name, x, dtype), x.to(dtype))


def test_cast_in_place():
    target, source = torch.zeros(3, dtype=torch.float16).npu(), normal(3)
    assert torch_npu.npu_dtype_cast_(target, source.npu()) is target
    same(target.cpu(), source.half())


def test_cast_has_a_gradient_that_joins_the_graph():
    x, grad = normal(4).npu().requires_grad_(), normal(4, dtype=torch.float16)
    (found,) = torch.autograd.grad(torch_npu.npu_dtype_cast(x, torch.float16), x, grad.npu(), create_graph=True)
    same(found.detach().cpu(), grad.float())
    assert found.grad_fn.name() == "NpuDtypeCastBackward"


def test_cast_does_not_keep_its_input_for_backward():
    x = normal(4).npu().requires_grad_()
    result = torch_npu.npu_dtype_cast(x, torch.float16)
    x.detach().zero_()
    for _ in range(2):
        assert torch.autograd.grad(result.sum(), x)[0].tolist() == [1] * 4


def test_cast_packs_four_bit_values(on_950):
    x = torch.tensor([[0.5, -6, 3, 1]])
    packed = run_op("npu_dtype_cast", x, torch_npu.float4_e2m1fn_x2)
    assert packed.tolist() == [[0xF1, 0x25]]
    same(run_op("npu_dtype_cast", packed, torch.float32, torch_npu.float4_e2m1fn_x2), x)
    assert int4_values(run_op("npu_dtype_cast", x.int(), torch_npu.int4)).tolist() == [[0, -6, 3, 1]]
    with pytest.raises(RuntimeError, match="divisible by 2"):
        run_op("npu_dtype_cast", x[:, :3], torch_npu.float4_e2m1fn_x2, opcheck=())


@pytest.mark.parametrize(("code", "dtype"), [(291, E5M2), (292, E4M3), (E4M3, E4M3)])
def test_only_the_950_casts_to_float8(use_chip, code, dtype):
    x = normal(8)
    with pytest.raises(RuntimeError, match=r"not supported on Ascend910B3(.|\n)*dtype.narrow_float"):
        torch_npu.npu_dtype_cast(x.npu(), code)
    use_chip("950")
    same(run_op("npu_dtype_cast", x, code).view(torch.uint8), x.to(dtype).view(torch.uint8))
