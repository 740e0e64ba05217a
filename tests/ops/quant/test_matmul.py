import pytest
import torch
import torch.nn.functional as F
from quant_formulas import E4M3, float4_values, int8, integers, mx_factors, normal, pack, positive, same
from support import run_op, to_npu
from torch.testing import assert_close

import torch_npu

HALF, BF16 = torch.float16, torch.bfloat16
A, B = integers(5, 64, low=-8, high=8), integers(64, 16, low=-8, high=8)
SUMS, COLUMNS, ROWS, BIAS = A.int() @ B.int(), positive(16), positive(5), integers(16).int()
MX = {"scale_dtype": 293, "pertoken_scale_dtype": 293, "group_sizes": [1, 1, 32]}


def matmul(*args, **kwargs):
    return run_op("npu_quant_matmul", *args, **kwargs)


def mx_scales(rows, depth):
    return integers(rows, depth // 64, 2, low=124, high=130, dtype=torch.uint8)


def nz(tensor):
    return torch_npu.npu_format_cast(tensor.npu(), 29)


def test_int32_result_is_exact_and_unscaled():
    a, b = integers(2, 3, 2100, low=100), integers(2100, 16, low=100)
    same(matmul(a, b, COLUMNS, bias=BIAS, output_dtype=torch.int32), a.int() @ b.int() + BIAS)


def test_int8_result_with_a_plain_or_packed_scale():
    offset = integers(16, low=-9, high=9).float()
    expected = int8((SUMS + BIAS) * COLUMNS + offset)
    same(matmul(A, B, COLUMNS, offset=offset, bias=BIAS), expected)
    same(matmul(A, B, run_op("npu_trans_quant_param", COLUMNS, offset), bias=BIAS), expected)


def test_the_matrix_unit_keeps_19_bits_of_a_scale():
    one, scale = torch.tensor([[3]], dtype=torch.int8), torch.tensor([1 + 2**-10 - 2**-20])
    assert matmul(one, one, scale, output_dtype=HALF).item() == 9
    assert matmul(one, one, scale, pertoken_scale=torch.ones(1), output_dtype=HALF).item() > 9


@pytest.mark.parametrize("dtype", [HALF, BF16])
def test_per_token_scale_and_both_kinds_of_bias(dtype):
    options, scale = {"pertoken_scale": ROWS, "output_dtype": dtype}, ROWS[:, None] * COLUMNS
    same(matmul(A, B, COLUMNS, bias=BIAS, **options), ((SUMS + BIAS) * scale).to(dtype))
    same(matmul(A, B, COLUMNS, bias=BIAS.float(), **options), (SUMS * scale + BIAS).to(dtype))


def test_batches_broadcast():
    a, b = integers(2, 1, 5, 64), integers(3, 64, 16)
    same(matmul(a, b, COLUMNS, output_dtype=BF16), ((a.int() @ b.int()) * COLUMNS).bfloat16())


def test_int4_weights_in_both_layouts():
    for weight in (pack(B), pack(B.t()).t()):
        same(matmul(pack(A), weight, COLUMNS, output_dtype=HALF), (SUMS * COLUMNS).half())


def test_int8_by_grouped_int4():
    a, b, scale = integers(5, 512), integers(512, 16, low=-8, high=8), positive(2, 16) / 16
    weight = b * scale.repeat_interleave(256, 0).double()
    words = run_op("npu_trans_quant_param", scale.flatten()).view(2, 16)
    options = {"offset": 8 * weight.sum(0).float(), "pertoken_scale": ROWS[:, None], "group_sizes": [0, 0, 256]}
    assert_close(matmul(a, pack(b), words, output_dtype=HALF, **options), (a.double() @ weight * ROWS[:, None]).half())


def test_float8_block_scales(use_chip):
    use_chip("950")
    a, b, left, right = normal(5, 256, dtype=E4M3), normal(256, 200, dtype=E4M3), positive(5, 2), positive(2, 2)
    weight = b.double() * right.repeat_interleave(128, 0).repeat_interleave(128, 1)[:, :200]
    found = matmul(a, b, right, pertoken_scale=left, group_sizes=[1, 128, 128], output_dtype=torch.float32)
    assert_close(found, (a.double() * left.repeat_interleave(128, 1) @ weight).float())


@pytest.mark.parametrize("four_bits", [False, True])
def test_mx(use_chip, four_bits):
    use_chip("950")
    if four_bits:
        a, b = (integers(rows, 64, dtype=torch.uint8) for rows in (5, 16))
        values, kinds = float4_values, {"x1_dtype": 296, "x2_dtype": 296}
    else:
        a, b, values, kinds = normal(5, 128, dtype=E4M3), normal(16, 128, dtype=E4M3), torch.Tensor.double, {}
    left, right = mx_scales(5, 128), mx_scales(16, 128)
    found = matmul(a, b.t(), right.transpose(0, 1), pertoken_scale=left, output_dtype=torch.float32, **MX, **kinds)
    assert_close(found, ((values(a) * mx_factors(left, 128)) @ (values(b) * mx_factors(right, 128)).t()).float())


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ((A, B[:60], COLUMNS), {}, "k of x and x2 should be equal, but they are 64 and 60"),
        ((A[0], B, COLUMNS), {}, r"x1 shape dim should be greater than 1.*\[64\]"),
        ((A.half(), B, COLUMNS), {}, "dtype of x1 must be one of.*float16"),
        ((A, B, COLUMNS[:3]), {}, r"must hold 1 or 16 values, but has shape \[3\]"),
        ((A, B, COLUMNS), {"bias": BIAS[:3]}, r"bias must have shape.*n is 16, but has \[3\]"),
        ((A, B, COLUMNS), {"pertoken_scale": ROWS[:3], "output_dtype": HALF}, r"pertoken_scale must .* m is 5"),
        ((A, B, COLUMNS), {"group_sizes": [1, 1]}, "three elements"),
    ],
)
def test_bad_arguments(arguments, options, message):
    with pytest.raises(RuntimeError, match=message):
        matmul(*arguments, **options, opcheck=())


@pytest.mark.parametrize(("name", "approximate"), [("gelu_erf", "none"), ("gelu_tanh", "tanh")])
def test_matmul_gelu(name, approximate):
    found = run_op("npu_quant_matmul_gelu", A, B, ROWS / 16, COLUMNS, bias=BIAS, approximate=name)
    same(found, F.gelu((SUMS + BIAS) * ROWS[:, None] / 16 * COLUMNS, approximate=approximate).half())


def test_reduce_sum_needs_the_nz_format(internal_formats):
    a, b, rows = integers(3, 5, 64, low=-8, high=8), integers(3, 64, 16, low=-8, high=8), positive(3, 5)
    scales = to_npu({"x1_scale": rows, "x2_scale": COLUMNS.bfloat16()})
    found = torch_npu.npu_quant_matmul_reduce_sum(a.npu(), nz(b), **scales)
    same(
        found.cpu(),
        torch.einsum("bmk,bkn,bm,n->mn", a.double(), b.double(), rows.double(), COLUMNS.double()).bfloat16(),
    )
    with pytest.raises(RuntimeError, match=r"quant_matmul\.needs_nz"):
        torch_npu.npu_quant_matmul_reduce_sum(a.npu(), b.npu(), **scales)


def test_matmul_dequant(use_chip):
    use_chip("310P")
    x = normal(5, 64, dtype=HALF)
    scale = x.float().abs().amax(1, keepdim=True) / 127
    found = run_op("npu_quant_matmul_dequant", x, B.t().contiguous(), COLUMNS)
    assert_close(found, ((x / scale).round() @ B.float() * scale * COLUMNS).half())


@pytest.mark.parametrize("name", ["npu_add_quant_matmul", "npu_add_quant_matmul_"])
def test_add_matmul(use_chip, name):
    use_chip("950")
    start, left, right = normal(5, 16), mx_scales(5, 64), mx_scales(16, 64)
    options = {"x1_scale": left, "x1_scale_dtype": 293, "x2_scale_dtype": 293, "group_sizes": [1, 1, 32]}
    found = run_op(name, start, A.to(E4M3), B.to(E4M3), right.transpose(0, 1), **options)
    assert_close(found, start + ((A * mx_factors(left, 64)) @ (B * mx_factors(right, 64).t())).float())


def test_transposed_batches(use_chip):
    use_chip("950")
    a, b = normal(5, 2, 512, dtype=E4M3), normal(2, 512, 128, dtype=E4M3)
    options = {
        "x1_scale": ROWS,
        "x2_scale": positive(128),
        "perm_x1": [1, 0, 2],
        "perm_x2": [0, 1, 2],
        "perm_y": [1, 0, 2],
    }
    expected = torch.einsum("mbk,bkn,m,n->mbn", a.float(), b.float(), ROWS, positive(128))
    assert_close(run_op("npu_transpose_quant_batchmatmul", a, b, HALF, **options), expected.half())


def test_dual_level(use_chip, internal_formats):
    use_chip("950")
    a, b = (integers(rows, 512, dtype=torch.uint8) for rows in (5, 16))
    outer, inner = (positive(5, 2), positive(2, 16)), (mx_scales(5, 1024), mx_scales(16, 1024))
    found = torch_npu.npu_dual_level_quant_matmul(a.npu(), nz(b), *to_npu(outer + inner))
    left = float4_values(a) * mx_factors(inner[0], 1024) * outer[0].repeat_interleave(512, 1)
    right = (float4_values(b) * mx_factors(inner[1], 1024)).t() * outer[1].repeat_interleave(512, 0)
    assert_close(found.cpu(), (left @ right).bfloat16())


class TestWeightQuant:
    x, scale, offset = positive(5, 64, dtype=HALF), positive(2, 16, dtype=HALF), integers(2, 16, low=-3, high=3).half()

    @pytest.mark.parametrize("weight", [B, pack(B), pack(B.t()).t()], ids=["int8", "int4", "int4 transposed"])
    def test_per_channel_and_per_group(self, weight):
        found = run_op("npu_weight_quant_batchmatmul", self.x, weight, self.scale[0], self.offset[0], bias=BIAS.half())
        same(found, (self.x.double() @ ((B + self.offset[0].double()) * self.scale[0]) + BIAS).half())
        found = run_op("npu_weight_quant_batchmatmul", self.x, weight, self.scale, antiquant_group_size=32)
        same(found, (self.x.double() @ (B * self.scale.double().repeat_interleave(32, 0))).half())

    def test_quantised_result(self):
        found = run_op("npu_weight_quant_batchmatmul", self.x, B, self.scale[0], None, COLUMNS, self.offset[0].float())
        same(found, int8(self.x.double() @ (B * self.scale[0].double()) * COLUMNS + self.offset[0]))

    def test_float4_weight(self, use_chip):
        use_chip("950")
        values = float4_values(integers(64, 8, dtype=torch.uint8))
        found = run_op(
            "npu_weight_quant_batchmatmul", self.x, run_op("npu_convert_weight_to_int4pack", values), self.scale[0]
        )
        same(found, (self.x.double() @ (values * self.scale[0]).double()).half())

    def test_preprocess_keeps_values_and_layout(self, use_chip):
        use_chip("950")
        weight, scale = integers(16, 64, dtype=torch.uint8).t(), mx_scales(16, 128).transpose(0, 1)
        found = torch_npu.npu_weight_quant_preprocess(*to_npu((weight, scale)), 292, 296, 293, x_scale_dtype=293)
        for result, given in zip(found, (weight, scale)):
            same(result.cpu(), given)
            assert result.stride() == given.stride()


def test_conv2d_pads_with_offset_x():
    x, weight, bias, scale = integers(1, 4, 5, 5), integers(6, 2, 3, 3), integers(6).int(), positive(6) / 8
    geometry = [2, 1], [1, 2], [1, 1], 2
    found = run_op(
        "npu_quant_conv2d", x, weight, run_op("npu_trans_quant_param", scale), *geometry, 3, "rint", HALF, bias
    )
    sums = F.conv2d(F.pad(x.float(), (2, 2, 1, 1), value=3), weight.float(), bias.float(), (2, 1), groups=2)
    same(found, (sums * scale[:, None, None]).half())
