import pytest
import torch
import torch.nn.functional as F
from formulas import assert_near, bfloat, call, check_gradients, half, refused
from quant_formulas import E4M3, E5M2, float4_values, int8, integers, mx_factors, normal, pack, positive, same
from support import run_op, to_npu

import torch_npu

SIZES = [2, 0, 7]
ENDS = torch.tensor([2, 2, 9])
OWNERS = [0] * 2 + [2] * 7
ROWS = {"group_list": ENDS, "split_item": 2, "group_type": 0}


def product(x, weight):
    return torch.einsum("mk,mkn->mn", x.double(), weight.double()[OWNERS])


def grouped(x, weight, **options):
    lists = {name: [value] if isinstance(value, torch.Tensor) else value for name, value in options.items()}
    return run_op("npu_grouped_matmul", [x], [weight], **ROWS, **lists)[0]


def packed(scale):
    return torch_npu.npu_trans_quant_param(scale.flatten().npu()).cpu().view(scale.shape)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("transposed", [False, True])
def test_floats(dtype, transposed):
    x, weight = normal(9, 16, dtype=dtype), normal(3, 16, 8, dtype=dtype)
    weight = weight.mT.contiguous().mT if transposed else weight
    bias = normal(3, 8, dtype=torch.float16 if dtype == torch.float16 else torch.float32)
    assert_near(grouped(x, weight), product(x, weight))
    assert_near(grouped(x, weight, bias=bias), product(x, weight) + bias[OWNERS])


def test_halves_add_in_float32():
    x = torch.tensor([2048.0] + [1] * 16).half().repeat(9, 1)
    assert (grouped(x, torch.ones(3, 17, 2).half()) == 2064).all()


@pytest.mark.parametrize(("kind", "listed"), [(1, SIZES), (2, [[0, 2], [2, 7], [1, 0]])])
def test_other_group_lists(kind, listed):
    x, weight = half(9, 16), half(3, 16, 8)
    found = run_op(
        "npu_grouped_matmul", [x], [weight], **ROWS | {"group_list": torch.tensor(listed)}, group_list_type=kind
    )
    assert_near(found, product(x, weight))


def test_rows_past_the_last_group_are_zero():
    x, weight = half(11, 16), half(3, 16, 8)
    assert_near(grouped(x, weight), F.pad(product(x[:9], weight), (0, 0, 0, 2)))


@pytest.mark.parametrize("many_x", [False, True])
@pytest.mark.parametrize("split_item", [0, 3])
@pytest.mark.parametrize("ends", [ENDS, ENDS.tolist()])
def test_lists_of_tensors(many_x, split_item, ends):
    x, weight = half(9, 16), half(3, 16, 8)
    options = to_npu({"group_list": ends, "split_item": split_item, "group_type": 0})
    found = torch_npu.npu_grouped_matmul(to_npu(x.split(SIZES) if many_x else [x]), list(weight.npu()), **options)
    assert_near(found, product(x, weight).split(9 if split_item else SIZES))


def test_ungrouped_products_of_any_shapes():
    x, weight = [half(2, 3, 4), half(1, 5, 6)], [half(4, 7), half(6, 2)]
    found = run_op("npu_grouped_matmul", x, weight, group_type=-1)
    assert_near(found, [a.double() @ b.double() for a, b in zip(x, weight)])


def test_the_usual_autograd_function():
    """Models wrap the operator, which has no gradient, and get the weight's from `group_type` 2."""

    def multiply(a, b, group_type=0):
        return torch_npu.npu_grouped_matmul([a], [b], **to_npu(ROWS) | {"group_type": group_type})[0]

    class Product(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, weight):
            ctx.save_for_backward(x, weight)
            return multiply(x, weight)

        @staticmethod
        def backward(ctx, grad):
            x, weight = ctx.saved_tensors
            return multiply(grad, weight.mT), multiply(x.T, grad, 2)

    check_gradients(Product.apply, product, bfloat(9, 16), bfloat(3, 16, 8))
    run_op("npu_grouped_matmul", [half(9, 4).T], [half(9, 8)], **ROWS | {"group_type": 2})


def test_int8():
    x, weight, bias = integers(9, 16), integers(3, 16, 8), integers(3, 8, dtype=torch.int32)
    scale, tokens = positive(3, 8) / 256, positive(9)
    sums = product(x, weight) + bias[OWNERS]
    same(grouped(x, weight, bias=bias, output_dtype=torch.int32), sums.int())
    same(grouped(x, weight, bias=bias, scale=packed(scale)), int8(sums * scale[OWNERS]))
    found = grouped(x, weight, bias=bias, scale=scale.bfloat16(), per_token_scale=tokens, output_dtype=torch.bfloat16)
    same(found, (sums * scale[OWNERS] * tokens[:, None]).bfloat16())


@pytest.mark.parametrize(
    ("act_type", "formula"),
    [(1, F.relu), (2, lambda y: F.gelu(y, approximate="tanh")), (4, lambda y: y * (1.702 * y).sigmoid()), (5, F.silu)],
)
def test_activations(act_type, formula):
    x, weight, scale = integers(9, 16), integers(3, 16, 8), positive(3, 8) / 4096
    options = {"per_token_scale": torch.ones(9), "output_dtype": torch.float16, "act_type": act_type}
    assert_near(grouped(x, weight, scale=scale, **options), formula(product(x, weight) * scale[OWNERS]))


def test_quantised_weights():
    x, weight = half(9, 16), integers(3, 16, 8, low=-8, high=8)
    scale, offset = positive(3, 2, 8, dtype=torch.float16), integers(3, 2, 8, low=-2, high=2, dtype=torch.float16)
    found = grouped(x, weight, antiquant_scale=scale[:, 0], antiquant_offset=offset[:, 0])
    assert_near(found, product(x, (weight + offset[:, :1]) * scale[:, :1]))
    found = grouped(x, pack(weight), antiquant_scale=scale, antiquant_offset=offset)
    assert_near(found, product(x, (weight + offset.repeat_interleave(8, 1)) * scale.repeat_interleave(8, 1)))


def test_int4_weights_with_integer_tokens():
    weight, scale, tokens = integers(3, 16, 8, low=-8, high=8), positive(3, 2, 8), positive(9)
    scaled = weight * scale.repeat_interleave(8, 1)
    options = {"scale": packed(scale), "per_token_scale": tokens, "output_dtype": torch.float16}
    x = integers(9, 16)
    assert_near(grouped(x, pack(weight), bias=8 * scaled.sum(1), **options), product(x, scaled) * tokens[:, None])
    x = integers(9, 16, low=-8, high=8)
    assert_near(grouped(pack(x), pack(weight), **options), product(x, scaled) * tokens[:, None])


def mx_operands():
    """Paired scale bytes for 9 rows and for 3 weights of 16 columns, with k = 64, and the factors they stand for."""
    rows, columns = (integers(*shape, 2, low=124, high=128, dtype=torch.uint8) for shape in ((9, 1), (3, 1, 16)))
    factors = mx_factors(rows, 64), mx_factors(columns.transpose(1, 2), 64).mT
    return rows.view(torch.float8_e8m0fnu), columns.view(torch.float8_e8m0fnu), *factors


def test_microscaled_floats(use_chip):
    use_chip("950")
    rows, columns, left, right = mx_operands()
    options = {"scale": columns, "per_token_scale": rows, "output_dtype": torch.float32}
    x, weight = normal(9, 64, dtype=E4M3), normal(3, 64, 16, dtype=E5M2)
    assert_near(grouped(x, weight, **options), product(x.double() * left, weight.double() * right))
    x, weight = integers(9, 32).view(torch.uint8), integers(3, 16, 32).view(torch.uint8)
    kinds = dict.fromkeys(("x_dtype", "weight_dtype"), torch_npu.float4_e2m1fn_x2)
    expected = product(float4_values(x) * left, float4_values(weight).mT * right)
    assert_near(grouped(x, weight.mT, **options, **kinds), expected)


def test_float8_in_blocks(use_chip):
    use_chip("950")
    x, weight = normal(9, 256, dtype=E4M3), normal(3, 256, 130, dtype=E4M3)
    rows, blocks = positive(9, 2), positive(3, 2, 2)
    factors = blocks.repeat_interleave(128, 1).repeat_interleave(128, 2)[..., :130]
    found = grouped(x, weight, scale=blocks, per_token_scale=rows, output_dtype=torch.float32)
    assert_near(found, product(x.double() * rows.repeat_interleave(128, 1), weight.double() * factors))


@pytest.mark.parametrize(
    ("dtype", "k", "refused_shape", "n"),
    [(torch.float16, 32, (360, 32), 368), (torch.float16, 368, (32, 360), 32), (torch.int8, 16, (16, 368), 384)],
)
def test_nz_weights_must_fill_their_tiles(internal_formats, dtype, k, refused_shape, n):
    def multiply(k, n, layout):
        x, weight = integers(9, k, low=-2, high=2, dtype=dtype), integers(3, k, n, low=-2, high=2, dtype=dtype)
        options = to_npu(ROWS) | {"output_dtype": torch.int32 if dtype == torch.int8 else dtype}
        found = torch_npu.npu_grouped_matmul([x.npu()], [torch_npu.npu_format_cast(weight.npu(), layout)], **options)
        assert_near(found, product(x, weight))

    with refused("[npu_grouped_matmul.nz_alignment]"):
        multiply(*refused_shape, torch_npu.Format.FRACTAL_NZ)
    multiply(*refused_shape, torch_npu.Format.ND)
    multiply(k, n, torch_npu.Format.FRACTAL_NZ)


@pytest.mark.parametrize(
    ("options", "phrase"),
    [
        ({"group_list": torch.tensor([2, 0, 7])}, "running totals that never fall"),
        ({"group_list": ENDS, "group_list_type": 1}, "cover at most the 9 entries"),
        ({"group_list": ENDS[1:]}, "group_list must have shape [3]"),
        ({"group_list": torch.tensor([[3, 9]]), "group_list_type": 2}, "only the 3 groups that have a weight"),
        ({"group_list": None}, "without a group_list"),
        ({"group_type": None}, "Requires manual passing group_type"),
        ({"bias": [half(2, 8)]}, "where e is 3 and n is 8, but has [2, 8]"),
        ({"scale": [torch.ones(3, 8)]}, "need a quantised x"),
        ({"weight": [half(3, 12, 8)]}, "k of x and weight should be equal, but they are 16 and 12"),
    ],
)
def test_bad_calls(options, phrase):
    with refused(phrase):
        call("npu_grouped_matmul", **{"x": [half(9, 16)], "weight": [half(3, 16, 8)]} | ROWS | options)


def test_torch_grouped_mm():
    ends = ENDS.int().npu()
    check_gradients(lambda x, weight: torch._grouped_mm(x, weight, ends), product, bfloat(9, 16), bfloat(3, 16, 8))
    check_gradients(torch._grouped_mm, torch.bmm, half(2, 8, 16), half(2, 16, 8))


def test_torch_scaled_grouped_mm(use_chip):
    x, weight, rows, columns = normal(9, 64, dtype=E4M3), normal(3, 64, 16, dtype=E5M2), positive(9), positive(3, 16)
    with refused("[_scaled_grouped_mm.chip]"):
        torch._scaled_grouped_mm(*to_npu((bfloat(9, 64), bfloat(3, 64, 16), rows, columns, ENDS.int())))
    use_chip("950")
    operands = to_npu((x, weight, rows, columns, ENDS.int()))
    assert_near(torch._scaled_grouped_mm(*operands), product(x, weight) * rows[:, None] * columns[OWNERS])
    with refused("[_scaled_grouped_mm.out_dtype]"):
        torch._scaled_grouped_mm(*operands, out_dtype=torch.float16)
    with refused("does not support bias"):
        torch._scaled_grouped_mm(*operands, bias=operands[3])
    rows, columns, left, right = mx_operands()
    found = torch._scaled_grouped_mm(*to_npu((x, weight, rows, columns, ENDS.int())))
    assert_near(found, product(x.double() * left, weight.double() * right))


@pytest.mark.skipif(not hasattr(F, "scaled_grouped_mm"), reason="added in torch 2.10")
def test_functional_scaled_grouped_mm(use_chip):
    def multiply(width):
        a, b, left, right, ends = to_npu((x, weight[..., :width], rows, columns[:, :width], ENDS.int()))
        return F.scaled_grouped_mm(a, b, left, F.ScalingType.RowWise, right, F.ScalingType.RowWise, offs=ends)

    use_chip("950")
    x, weight, rows, columns = normal(9, 64, dtype=E4M3), normal(3, 64, 16, dtype=E4M3), positive(9), positive(3, 16)
    assert_near(multiply(16), product(x, weight) * rows[:, None] * columns[OWNERS])
    with refused("[_scaled_grouped_mm_v2.alignment]"):
        multiply(8)
