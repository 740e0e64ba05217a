import pytest
import torch
import torch.nn.functional as F
from quant_formulas import (
    E4M3,
    float4_values,
    int4_values,
    is_mx_e4m3,
    mx_e4m3,
    mx_factors,
    normal,
    per_token,
    positive,
    rounds_to,
    same,
)
from support import run_op

import torch_npu

HALF = torch.float16


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_dynamic_quant(dtype):
    x, smooth = normal(2, 3, 16, dtype=dtype), positive(2, 16, dtype=dtype)
    per_token(*run_op("npu_dynamic_quant", x), x)
    per_token(*run_op("npu_dynamic_quant", x, smooth_scales=smooth[0]), x.double() * smooth[0])
    grouped = run_op("npu_dynamic_quant", x, smooth_scales=smooth, group_index=torch.tensor([3, 6]).int())
    per_token(*grouped, x.double() * smooth[:, None])
    codes, scale = run_op("npu_dynamic_quant", x, dst_type=torch.quint4x2)
    per_token(int4_values(codes), scale, x, highest=7)


def test_dynamic_quant_of_zero_rows_and_of_no_rows():
    codes, scale = run_op("npu_dynamic_quant", torch.zeros(2, 8, dtype=HALF))
    assert not codes.any() and not scale.any()
    assert [t.shape for t in run_op("npu_dynamic_quant", torch.zeros(0, 8, dtype=HALF))] == [(0, 8), (0,)]


def test_dynamic_quant_modes_of_the_950(use_chip):
    use_chip("950")
    x = normal(3, 16, dtype=HALF)
    codes, scale = run_op("npu_dynamic_quant", x, quant_mode="perchannel")
    per_token(codes.t(), scale, x.t())
    codes, scale = run_op("npu_dynamic_quant", x, quant_mode="pertensor", dst_type=E4M3)
    same(scale, x.float().abs().max()[None] / 448)
    same(codes.float(), (x.float() / scale).to(E4M3).float())


def test_asymmetric_spans_the_whole_range():
    x = normal(3, 16, dtype=HALF) + 2
    codes, scale, offset = run_op("npu_dynamic_quant_asymmetric", x)
    assert codes.amin(1).tolist() == [-128] * 3 and codes.amax(1).tolist() == [127] * 3
    torch.testing.assert_close(scale, (x.float().amax(1) - x.amin(1)) / 255)
    rounds_to(codes, x.double() / scale[:, None] + offset[:, None])


def test_block_quant_with_a_short_last_block():
    x = normal(3, 200, dtype=HALF)
    codes, scales = run_op("npu_dynamic_block_quant", x)
    assert scales.shape == (3, 2)
    for part, scale, values in zip(codes.split(128, 1), scales.t(), x.split(128, 1)):
        per_token(part, scale, values)


def test_grouped_block_quant_restarts_with_each_group(use_chip):
    use_chip("950")
    x, ends = normal(150, 64, dtype=HALF), torch.tensor([10, 150]).int()
    options = {"dst_type": E4M3, "row_block_size": 128, "col_block_size": 64}
    codes, scales = run_op("npu_grouped_dynamic_block_quant", x, ends, **options)
    assert scales.shape == (3, 1)
    for part, scale, values in zip(codes.split([10, 128, 12]), scales, x.float().split([10, 128, 12])):
        same(scale[0], values.abs().max() / 448)
        same(part.float(), (values / scale).to(E4M3).float())


@pytest.mark.usefixtures("on_950")
class TestMicroscaling:
    x = normal(70, 96, dtype=torch.bfloat16) * 2.0 ** normal(70, 1).round().bfloat16()

    @pytest.mark.parametrize("axis", [-1, 0])
    def test_float8(self, axis):
        is_mx_e4m3(*run_op("npu_dynamic_mx_quant", self.x, axis=axis, dst_type=E4M3), self.x, axis)

    def test_float4_is_the_default(self):
        x = torch.tensor([[12.0, -1, 5, 0.4] + [0] * 28], dtype=HALF)
        codes, scales = run_op("npu_dynamic_mx_quant", x)
        assert scales.tolist() == [[[128, 0]]]
        assert float4_values(codes)[0, :4].tolist() == [6, -0.5, 2, 0]

    def test_algorithm_1_takes_the_least_scale_that_does_not_saturate(self):
        _, scales = run_op("npu_dynamic_mx_quant", self.x, dst_type=E4M3, scale_alg=1)
        largest = (self.x / mx_factors(scales, 96)).abs().unflatten(1, (3, 32)).amax(2)
        assert ((largest > 224) & (largest <= 448)).all()

    def test_zero_and_non_finite_blocks(self):
        x = torch.zeros(2, 64, dtype=HALF)
        x[1, 0], x[1, 40] = torch.inf, torch.nan
        codes, scales = run_op("npu_dynamic_mx_quant", x, dst_type=E4M3)
        assert scales.flatten().tolist() == [0, 0, 255, 255]
        assert not codes[0].float().any() and codes[1].float().isnan().all()

    def test_dual_axis(self):
        found = run_op("npu_dynamic_mx_quant_with_dual_axis", self.x, dst_type=E4M3)
        is_mx_e4m3(*found[:2], self.x)
        is_mx_e4m3(*found[2:], self.x, 0)

    def test_groups(self):
        codes, scales = run_op("npu_grouped_dynamic_mx_quant", self.x, torch.tensor([20, 70]).int(), dst_type=E4M3)
        assert scales.shape == (3, 96, 2)
        is_mx_e4m3(codes[:20], scales[:1], self.x[:20], 0)
        is_mx_e4m3(codes[20:], scales[1:2], self.x[20:], 0)

    def test_square_tiles(self):
        x = self.x[:64, :64]
        codes, by_row, by_column = run_op("npu_dynamic_block_mx_quant", x, dst_type=E4M3)
        tiles = 2 ** (F.max_pool2d(x.float().abs()[None], 32)[0].log2().floor() - 8)
        factors = tiles.repeat_interleave(32, 0).repeat_interleave(32, 1)
        same(mx_factors(by_row, 64).float(), factors)
        same(mx_factors(by_column.transpose(0, 1), 64).t().float(), factors)
        same(codes.float(), (x / factors).clamp(-448, 448).to(E4M3).float())

    def test_dual_level(self):
        x = normal(2, 1024, dtype=HALF)
        codes, outer, inner = run_op("npu_dynamic_dual_level_mx_quant", x)
        same(outer, x.float().abs().view(2, 2, 512).amax(2) / 6)
        scaled = (x / outer.repeat_interleave(512, 1)).half()
        same(inner.flatten(1).float(), scaled.float().abs().view(2, 32, 32).amax(2).log2().floor() + 127 - 2)
        wanted = scaled / mx_factors(inner, 1024)
        nearest = (wanted[..., None] - float4_values(torch.arange(16).byte())).abs().amin(-1)
        same((float4_values(codes) - wanted).abs(), nearest)

    def test_anti_mx_quant(self):
        codes, scales = mx_e4m3(self.x)
        found = run_op("npu_anti_mx_quant", codes.to(E4M3), scales, dst_type=torch.float32)
        same(found, (codes * mx_factors(scales, 96)).float())

    @pytest.mark.parametrize(
        ("options", "message"),
        [
            ({"axis": 2}, "axis"),
            ({"block_size": 48}, "divisible by 32.*got 48"),
            ({"scale_alg": 1}, r"scale_alg must be one of \[0, 2\]"),
            ({"dst_type": torch.int8}, "dst_type must be one of.*but is int8"),
            ({"dst_type": E4M3, "round_mode": "floor"}, r"round_mode must be one of \['rint'\]"),
        ],
    )
    def test_bad_arguments(self, options, message):
        with pytest.raises(RuntimeError, match=message):
            torch_npu.npu_dynamic_mx_quant(self.x.npu(), **options)


def test_kronecker_quant():
    x, left, right = (normal(*shape, dtype=HALF) for shape in ((3, 4, 8), (4, 4), (8, 8)))
    codes, scale = run_op("npu_kronecker_quant", x, left, right)
    values = (left.float() @ (x.float() @ right.float()).half().float()).half()
    per_token(int4_values(codes).flatten(1), scale, values.flatten(1), highest=7)


def test_rotate_quant(use_chip):
    x, rotation = normal(3, 128, dtype=HALF), torch.eye(32, dtype=HALF).roll(1, 1) * 2
    rotated = 2 * x.view(3, 4, 32).roll(1, 2).flatten(1)
    per_token(*run_op("npu_rotate_quant", x, rotation), rotated)
    use_chip("950")
    is_mx_e4m3(*run_op("npu_rotate_quant", x, rotation, dst_dtype=E4M3), rotated)


@pytest.mark.parametrize(("with_offset", "codes", "offset"), [(False, (-127, 128), 0), (True, (-28, 228), -100)])
def test_ifmr_finds_the_grid_that_the_data_lies_on(with_offset, codes, offset):
    data = torch.arange(*codes) * 0.25
    cumsum = torch.histc(data, 4096).cumsum(0).int()
    search = (1.0, 1.0, 0.5, 1.6, 0.25)
    found = run_op("npu_ifmr", data, data.min()[None], data.max()[None], cumsum, *search, with_offset)
    assert found[0].item() == pytest.approx(0.25, rel=1e-3) and found[1].item() == offset
