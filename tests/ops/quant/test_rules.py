"""Rules that many quantising operators share, and what a chip computes in spite of one."""

import pytest
import torch
from formulas import ones
from support import to_npu

import torch_npu

i8, i32, u8 = ones(torch.int8), ones(torch.int32), ones(torch.uint8)
f8, f16, bf16, f32 = ones(torch.float8_e4m3fn), ones(torch.float16), ones(torch.bfloat16), ones(torch.float32)
HALF = {"output_dtype": torch.float16}
MATMUL = {"x1": i8(2, 8), "x2": i8(8, 8), "scale": f32(1), **HALF}
MX_MATMUL = {"x1": f8(2, 128), "x2": f8(8, 128).t(), "scale": u8(8, 2, 2).transpose(0, 1), **HALF}
MX_MATMUL |= {"pertoken_scale": u8(2, 2, 2), "scale_dtype": 293, "pertoken_scale_dtype": 293}
WEIGHTS = {"x": f16(2, 16), "weight": i8(16, 8), "antiquant_scale": f16(1)}
NORM = {"x": f16(2, 32), "gamma": f16(32), "beta": f16(32), "scale": f16(1), "offset": i8(1)}
ADD_NORM = {"x1": f16(2, 32), "x2": f16(2, 32), "gamma": f16(32)}
QUANTIZE = {"self": f16(2, 8), "scales": f16(8), "zero_points": f16(8), "dtype": torch.qint8, "div_mode": False}
ROTATE = {"x": f16(2, 128), "rotation": f16(32, 32)}
KRONECKER = {"x": f16(1, 8, 8), "kronecker_p1": f16(8, 8), "kronecker_p2": f16(8, 8)}
CONV = {"input": i8(1, 1, 2, 2), "weight": i8(1, 1, 1, 1), "scale": torch.ones(1).long(), **HALF}
GROUPED = {"x": bf16(1, 64), "group_index": torch.ones(1).long(), "quant_mode": 1}


def call(name, arguments):
    arguments = to_npu(arguments)
    return getattr(torch_npu, name)(*([arguments.pop("self")] if "self" in arguments else []), **arguments)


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
