"""Samples of the products of quantised matrices, and makers of their operands."""

import torch
from torch import Tensor

from npusim.numerics.dtypes import CANN_TYPES, FLOAT4_E2M1FN_X2, FLOAT8_E4M3FN, FLOAT8_E8M0FNU
from npusim.numerics.quant.packing import pack_int4, pack_scale
from npusim.ops.samples import Calls, call, floats, int8s, integers, samples, scales, tiled

FLOAT16, BFLOAT16, FLOAT32 = (CANN_TYPES[name] for name in ("float16", "bfloat16", "float32"))


def float8s(*shape: int) -> Tensor:
    return floats(*shape, dtype=torch.float8_e4m3fn)


def int4s(*shape: int) -> Tensor:
    return pack_int4(int8s(*shape))


def mx_scales(*shape: int) -> Tensor:
    return integers(*shape, low=125, high=129, dtype=torch.uint8)


def packed_scales(*shape: int) -> Tensor:
    return pack_scale(scales(*shape))


@samples("npu_quant_matmul")
def _integers() -> Calls:
    yield call(int8s(2, 3, 16), int8s(2, 16, 8), packed_scales(8), offset=scales(8), bias=integers(8, high=9))
    yield call(int4s(3, 16), int4s(8, 16).t(), scales(8), pertoken_scale=scales(3), output_dtype=BFLOAT16)
    options = {"offset": scales(8), "pertoken_scale": scales(3, 1), "group_sizes": [0, 0, 8], "output_dtype": FLOAT16}
    yield call(int8s(3, 16), int4s(16, 8), packed_scales(2, 8), **options)


@samples("npu_quant_matmul", chip="950")
def _narrow_floats() -> Calls:
    options = {"pertoken_scale": scales(3, 2), "group_sizes": [1, 4, 8], "y_scale": packed_scales(8)}
    yield call(float8s(3, 16), float8s(16, 8), scales(2, 2), output_dtype=FLOAT32, **options)
    mx = {"pertoken_scale": mx_scales(3, 1, 2), "scale_dtype": FLOAT8_E8M0FNU, "pertoken_scale_dtype": FLOAT8_E8M0FNU}
    kinds = {"x1_dtype": FLOAT4_E2M1FN_X2, "x2_dtype": FLOAT4_E2M1FN_X2, "output_dtype": FLOAT16}
    yield call(int8s(3, 32), int8s(8, 32).t(), mx_scales(8, 1, 2).transpose(0, 1), **mx, **kinds)


@samples("npu_quant_matmul_gelu")
def _gelu() -> Calls:
    yield call(int8s(3, 16), int8s(16, 8), scales(3), scales(8), bias=floats(8), approximate="gelu_tanh")


@samples("npu_quant_matmul_reduce_sum")
def _reduce_sum() -> Calls:
    yield call(int8s(2, 3, 32), tiled(int8s(2, 32, 32)), x1_scale=scales(2, 3), x2_scale=scales(32).bfloat16())


@samples("npu_quant_matmul_dequant")
def _dequant() -> Calls:
    yield call(floats(3, 16), int8s(8, 16), scales(8), smooth_scale=floats(16))
    yield call(floats(3, 16), int8s(8, 16), packed_scales(8), x_scale=scales(1), quant_mode="pertensor")


@samples("npu_add_quant_matmul", "npu_add_quant_matmul_")
def _add() -> Calls:
    mx = {"x1_scale": mx_scales(3, 1, 2), "x1_scale_dtype": FLOAT8_E8M0FNU, "x2_scale_dtype": FLOAT8_E8M0FNU}
    yield call(scales(3, 8), float8s(3, 64), float8s(64, 8), mx_scales(1, 8, 2), group_sizes=[1, 1, 32], **mx)


@samples("npu_transpose_quant_batchmatmul")
def _transposed() -> Calls:
    options = {"x1_scale": scales(3), "x2_scale": scales(128), "perm_x1": [1, 0, 2], "perm_y": [1, 0, 2]}
    yield call(float8s(3, 2, 512), float8s(2, 512, 128), FLOAT16, **options)
    left, right = (mx_scales(*shape, 1, 2).view(torch.float8_e8m0fnu) for shape in ((3, 2), (2, 8)))
    yield call(float8s(3, 2, 64), float8s(2, 8, 64), BFLOAT16, x1_scale=left, x2_scale=right, perm_x2=[0, 2, 1])


@samples("npu_dual_level_quant_matmul")
def _dual_level() -> Calls:
    levels = scales(3, 1), scales(1, 16), mx_scales(3, 8, 2), mx_scales(16, 8, 2)
    yield call(int8s(3, 256), tiled(int8s(16, 256)), *levels, bias=scales(16))


@samples("npu_convert_weight_to_int4pack")
def _pack() -> Calls:
    yield call(integers(4, 16, low=-8, high=8))


@samples("npu_weight_quant_batchmatmul")
def _weights() -> Calls:
    yield call(floats(3, 16), int8s(16, 8), floats(8), floats(8), scales(8), scales(8), floats(8))
    yield call(floats(3, 64), int4s(8, 64).t(), floats(2, 8), floats(2, 8), antiquant_group_size=32)


@samples("npu_weight_quant_preprocess")
def _preprocess() -> Calls:
    kinds = FLOAT8_E4M3FN, FLOAT4_E2M1FN_X2, FLOAT8_E8M0FNU
    yield call(int8s(8, 64).t(), mx_scales(8, 2, 2).transpose(0, 1), *kinds, None, floats(8), FLOAT8_E8M0FNU, 32)


@samples("npu_quant_conv2d")
def _convolution() -> Calls:
    geometry = [2, 1], [1, 2], [1, 1], 2
    yield call(
        int8s(1, 4, 5, 5), int8s(6, 2, 3, 3), packed_scales(6), *geometry, 3, "rint", FLOAT16, integers(6, high=9)
    )
