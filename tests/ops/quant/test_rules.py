"""Each rule refuses one call, and accepts its near twin."""

import re

import pytest
import torch
from formulas import ones
from support import to_npu

import torch_npu
from npusim.ops.registry import OPERATORS
from npusim.target.chips import ONLY_950

i8, i32, u8 = ones(torch.int8), ones(torch.int32), ones(torch.uint8)
f8, f16, bf16, f32 = ones(torch.float8_e4m3fn), ones(torch.float16), ones(torch.bfloat16), ones(torch.float32)
HALF = {"output_dtype": torch.float16}
MATMUL = {"x1": i8(2, 8), "x2": i8(8, 8), "scale": f32(1), **HALF}
MX_MATMUL = {"x1": f8(2, 128), "x2": f8(8, 128).t(), "scale": u8(8, 2, 2).transpose(0, 1), **HALF}
MX_MATMUL |= {"pertoken_scale": u8(2, 2, 2), "scale_dtype": 293, "pertoken_scale_dtype": 293}
WEIGHTS = {"x": f16(2, 16), "weight": i8(16, 8), "antiquant_scale": f16(1)}
NORM = {"x": f16(2, 32), "gamma": f16(32), "beta": f16(32), "scale": f16(1), "offset": i8(1)}
ADD_NORM = {"x1": f16(2, 32), "x2": f16(2, 32), "gamma": f16(32)}
SCATTER = {"self": i8(1, 4, 16), "indices": i32(1), "updates": bf16(1, 1, 16), "quant_scales": f32(1)}
QUANTIZE = {"self": f16(2, 8), "scales": f16(8), "zero_points": f16(8), "dtype": torch.qint8, "div_mode": False}
ROTATE = {"x": f16(2, 128), "rotation": f16(32, 32)}
KRONECKER = {"x": f16(1, 8, 8), "kronecker_p1": f16(8, 8), "kronecker_p2": f16(8, 8)}
CONV = {"input": i8(1, 1, 2, 2), "weight": i8(1, 1, 1, 1), "scale": torch.ones(1).long(), **HALF}
TRANSPOSED = {"x1": f8(1, 1, 512), "x2": f8(1, 512, 128), "dtype": torch.float16, "x2_scale": f32(1)}
GROUPED = {"x": bf16(1, 64), "group_index": torch.ones(1).long(), "quant_mode": 1}

# rule, chip, accepted arguments, the change that is refused
CASES = [
    ("npu_dynamic_quant.dtype", "910B", {"input": f16(2, 8)}, {"input": f32(2, 8)}),
    ("npu_dynamic_quant.same_dtype", "910B", {"input": f16(2, 8), "smooth_scales": f16(8)}, {"smooth_scales": bf16(8)}),
    ("npu_dynamic_quant.quant_mode", "910B", {"input": f16(2, 8)}, {"quant_mode": "pertensor"}),
    ("npu_dynamic_block_quant.block_size", "910B", {"x": f16(2, 8)}, {"row_block_size": 128}),
    ("npu_dynamic_mx_quant.block_size", "950", {"input": f16(2, 64), "block_size": 64}, {"input": f32(2, 64)}),
    ("npu_dynamic_mx_quant.block_multiple", "950", {"input": f16(2, 64), "block_size": 1024}, {"block_size": 1056}),
    ("npu_grouped_dynamic_mx_quant.blocksize", "950", {"x": f16(1, 8), "group_index": i32(1)}, {"blocksize": 64}),
    ("npu_quantize.axis", "910B", QUANTIZE | {"self": f16(8, 8, 8), "axis": -2}, {"axis": -3}),
    ("npu_quant_scatter.quant_axis", "950", SCATTER, {"quant_axis": 1}),
    ("npu_quantize.scale_dtype", "910B", QUANTIZE, {"zero_points": i8(8)}),
    ("npu_anti_quant.dst_dtype", "910B", {"x": i8(8), "scale": f32(1)}, {"dst_dtype": torch.float32}),
    ("npu_quant_scatter.alignment", "910B", SCATTER, {"self": i8(1, 4, 8), "updates": bf16(1, 1, 8)}),
    ("npu_quant_matmul.dtypes", "910B", MATMUL, {"scale": bf16(1)}),
    ("npu_quant_matmul.dtypes", "910B", MATMUL, {"bias": f16(8)}),
    ("npu_quant_matmul.dtypes", "910B", MATMUL, {"offset": f32(1)}),
    ("npu_quant_matmul.empty", "910B", MATMUL, {"x1": i8(0, 8)}),
    ("npu_quant_matmul.rank", "910B", MATMUL | {"x1": i8(1, 1, 1, 1, 2, 8)}, {"x1": i8(1, 1, 1, 1, 1, 2, 8)}),
    ("npu_quant_matmul.width", "910B", MATMUL | {"x2": i8(65536, 8).t()}, {"x2": i8(8, 65536)}),
    ("npu_quant_matmul.scale_layout", "950", MX_MATMUL, {"scale": u8(2, 8, 2)}),
    ("npu_transpose_quant_batchmatmul.operands", "950", TRANSPOSED, {"x2": f8(1, 512, 64)}),
    ("npu_weight_quant_batchmatmul.rank", "910B", WEIGHTS, {"x": f16(1, 2, 16)}),
    ("npu_weight_quant_batchmatmul.scale_dtype", "910B", WEIGHTS, {"antiquant_scale": f32(1)}),
    ("npu_weight_quant_batchmatmul.bias_dtype", "910B", WEIGHTS | {"bias": f16(8)}, {"bias": f32(8)}),
    ("npu_quant_conv2d.output_dtype", "910B", CONV, {"output_dtype": torch.float32}),
    ("npu_rms_norm_quant.offset_dtype", "910B", NORM, {"offset": f16(1)}),
    ("npu_rms_norm_quant.same_dtype", "910B", NORM, {"gamma": f32(32)}),
    (
        "npu_add_rms_norm_quant.same_dtype",
        "910B",
        ADD_NORM | {"scales1": f32(32), "zero_points1": None},
        {"x2": f32(2, 32)},
    ),
    ("npu_add_rms_norm_dynamic_quant.same_dtype", "910B", ADD_NORM, {"gamma": f32(32)}),
    ("npu_add_rms_norm_dynamic_mx_quant.requires_grad", "950", ADD_NORM, {"x2": f16(2, 32).requires_grad_()}),
    ("npu_add_rms_norm_quant.axis", "910B", ADD_NORM | {"scales1": f32(32), "zero_points1": None}, {"axis": 1}),
    ("npu_swiglu_quant.width", "910B", {"x": f16(1, 8192), "quant_mode": 1}, {"x": f16(1, 8194)}),
    ("npu_dequant_swiglu_quant.width", "910B", GROUPED, {"x": bf16(1, 66)}),
    ("npu_rotate_quant.shapes", "910B", ROTATE, {"x": f16(2, 64)}),
    ("npu_rotate_quant.same_dtype", "910B", ROTATE, {"rotation": bf16(32, 32)}),
    ("npu_rotate_quant.dst_dtype", "950", ROTATE | {"dst_dtype": 292}, {"dst_dtype": torch.int8}),
    ("npu_kronecker_quant.same_dtype", "910B", KRONECKER, {"kronecker_p1": f32(8, 8)}),
]


def call(name, arguments):
    arguments = to_npu(arguments)
    return getattr(torch_npu, name)(*([arguments.pop("self")] if "self" in arguments else []), **arguments)


@pytest.mark.parametrize(("rule", "chip", "accepted", "change"), CASES, ids=[case[0] for case in CASES])
def test_rule(use_chip, monkeypatch, rule, chip, accepted, change):
    use_chip(chip)
    name = rule.partition(".")[0]
    call(name, accepted)
    with pytest.raises(RuntimeError, match=re.escape(f"[{rule}]")):
        call(name, accepted | change)
    monkeypatch.setenv("NPUSIM_RULES", "off")
    call(name, accepted | change)


def test_a_weight_packed_along_k_must_stay_transposed():
    call("npu_weight_quant_batchmatmul", WEIGHTS | {"weight": i32(8, 2).t()})
    with pytest.raises(RuntimeError, match=r"quant_matmul\.packed_layout"):
        call("npu_weight_quant_batchmatmul", WEIGHTS | {"weight": i32(2, 8)})


def test_mx_operators_need_the_950(use_chip):
    with pytest.raises(RuntimeError, match=r"not supported on Ascend910B3(.|\n)*npu_dynamic_mx_quant\.chip"):
        call("npu_dynamic_mx_quant", {"input": f16(2, 64)})
    use_chip("950")
    call("npu_dynamic_mx_quant", {"input": f16(2, 64)})


OLDER_CHIPS = ["910A", "310P", "910B", "910_93"]
E5M2, E4M3, HIFLOAT8, FLOAT4 = torch.float8_e5m2, torch.float8_e4m3fn, torch_npu.hifloat8, torch_npu.float4_e2m1fn_x2
BYTES = (E5M2, E4M3, HIFLOAT8)
HIFLOAT8_CONV = {"input": u8(1, 1, 2, 2), "weight": u8(1, 1, 1, 1), "input_dtype": HIFLOAT8, "weight_dtype": HIFLOAT8}
NARROW_RESULTS = [
    ("npu_dtype_cast", {"self": f16(2, 8)}, "dtype", (*BYTES, FLOAT4, torch_npu.float4_e1m2fn_x2)),
    ("npu_dynamic_quant", {"input": f16(2, 8)}, "dst_type", BYTES),
    ("npu_dynamic_quant_asymmetric", {"input": f16(2, 8)}, "dst_type", BYTES),
    ("npu_dynamic_block_quant", {"x": f16(2, 8)}, "dst_type", (E5M2, E4M3)),
    ("npu_quantize", QUANTIZE, "dtype", BYTES),
    ("npu_gelu_quant", {"self": f16(2, 8)}, "dst_type", (E5M2, E4M3)),
    ("npu_rms_norm_quant", NORM, "dst_dtype", BYTES),
    ("npu_add_rms_norm_quant", ADD_NORM | {"scales1": f32(32), "zero_points1": None}, "dst_type", BYTES),
    ("npu_add_rms_norm_dynamic_quant", ADD_NORM, "y_dtype", BYTES),
    ("npu_kronecker_quant", KRONECKER, "dst_dtype", (FLOAT4,)),
    ("npu_rotate_quant", ROTATE, "dst_dtype", (E5M2, E4M3, FLOAT4)),
]
NARROW_CALLS = [
    *((name, arguments | {key: code}) for name, arguments, key, codes in NARROW_RESULTS for code in codes),
    ("npu_dtype_cast", {"self": u8(8), "dtype": torch.float16, "input_dtype": HIFLOAT8}),
    ("npu_anti_quant", {"x": f8(8), "scale": f32(1)}),
    ("npu_anti_quant", {"x": u8(8), "scale": f32(1), "src_dtype": HIFLOAT8}),
    ("npu_convert_weight_to_int4pack", {"weight": f32(8, 8)}),
    ("npu_quant_matmul", MATMUL | {"x1": f8(2, 8), "x2": f8(8, 8)}),
    ("npu_quant_matmul", MX_MATMUL),
    ("npu_weight_quant_batchmatmul", WEIGHTS | {"weight": f8(16, 8)}),
    ("npu_weight_quant_batchmatmul", WEIGHTS | {"weight": f32(16, 1)}),
    ("npu_quant_conv2d", CONV | HIFLOAT8_CONV),
]


@pytest.mark.parametrize(("name", "arguments"), NARROW_CALLS, ids=[name for name, _ in NARROW_CALLS])
def test_only_the_950_has_narrow_floats(use_chip, name, arguments):
    use_chip("950")
    call(name, arguments)
    for chip in OLDER_CHIPS:
        use_chip(chip)
        with pytest.raises(RuntimeError, match=rf"\[(dtype\.narrow_float|{name}\.chip)\]"):
            call(name, arguments)


@pytest.mark.parametrize("chip", OLDER_CHIPS)
def test_older_chips_lack_every_mx_operator(use_chip, chip):
    use_chip(chip)
    for declared in OPERATORS.values():
        if declared.namespace == "npu" and "mx_quant" in declared.name:
            assert declared.chips == ONLY_950, declared.name
            needed = [each for each in declared.overload._schema.arguments if not each.has_default_value()]
            with pytest.raises(RuntimeError, match=rf"\[{declared.name}\.chip\]"):
                declared.overload(*(f16(2, 64).npu() for _ in needed))


def test_atb_takes_at_most_8_dimensions():
    def quantize(rank):
        x, codes = f16(*[1] * rank).npu(), i8(*[1] * rank).npu()
        torch_npu._npu_quantize_per_tensor(x, f16(1).npu() / 4, i8(1).npu(), codes)
        return codes.item()

    assert quantize(8) == 5
    with pytest.raises(RuntimeError, match=r"(?s)at most 8 dimensions, but got 9.*\[atb-rank-limit\]"):
        quantize(9)


def test_older_chips_ignore_the_result_type_of_dequant_swiglu_quant(use_chip):
    with pytest.warns(UserWarning, match=r"npu_dequant_swiglu_quant\.ignored"):
        assert call("npu_dequant_swiglu_quant", GROUPED | {"dst_type": 292})[0].dtype == torch.int8
    use_chip("950")
    assert call("npu_dequant_swiglu_quant", GROUPED | {"dst_type": 292})[0].dtype == torch.float8_e4m3fn
