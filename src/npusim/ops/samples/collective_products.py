"""Samples of the matrix products that are fused with a collective."""

import torch

from npusim.numerics.dtypes import FLOAT8_E4M3FN, FLOAT8_E8M0FNU, HIFLOAT8
from npusim.ops.samples import Calls, call, floats, int8s, samples, scales
from npusim.ops.samples.quant_matmul import FLOAT16, float8s, mx_scales

_MX = {"x1_scale_dtype": FLOAT8_E8M0FNU, "x2_scale_dtype": FLOAT8_E8M0FNU, "y_dtype": FLOAT16}
_COUNTS = [1, 2, 1, 2]  # by rank, then by expert


@samples("npu_mm_all_reduce_base", ranks=2)
def _all_reduce(hcom: str, rank: int) -> Calls:
    yield call(floats(2, 3, 16), floats(16, 8), hcom, bias=floats(8), x3=floats(2, 3, 8))
    options = {"antiquant_scale": floats(2, 8), "antiquant_offset": floats(2, 8), "antiquant_group_size": 32}
    yield call(floats(3, 64), int8s(64, 8), hcom, **options)
    units = {f"comm_quant_scale_{step}": scales(8, dtype=torch.float16) for step in (1, 2)}
    yield call(int8s(3, 16), int8s(16, 8), hcom, dequant_scale=scales(8), pertoken_scale=scales(3), **units)


@samples("npu_all_gather_base_mm", "npu_mm_reduce_scatter_base", ranks=2)
def _sequence_parallel(hcom: str, rank: int) -> Calls:
    yield call(floats(4, 256), floats(256, 8), hcom, 2, bias=floats(8) * 0)
    yield call(int8s(4, 256), int8s(256, 8), hcom, 2, x1_scale=scales(4, 1), x2_scale=scales(1, 8), comm_mode="aiv")


@samples("npu_all_gather_quant_mm", "npu_quant_mm_reduce_scatter", chip="950", ranks=2)
def _quantised_sequence_parallel(hcom: str, rank: int) -> Calls:
    matrices = float8s(4, 256), float8s(256, 8), hcom, 2
    yield call(*matrices, bias=scales(8), x1_scale=scales(1), x2_scale=scales(1), y_dtype=FLOAT16)
    yield call(*matrices, x1_scale=mx_scales(4, 4, 2), x2_scale=mx_scales(4, 8, 2), group_sizes=[1, 1, 32], **_MX)


@samples("npu_all_to_all_matmul", ranks=2)
def _trade_first(hcom: str, rank: int) -> Calls:
    yield call(floats(4, 8), floats(16, 6), hcom, 2, floats(6), [-2, -1])


@samples("npu_matmul_all_to_all", ranks=2)
def _trade_last(hcom: str, rank: int) -> Calls:
    yield call(floats(4, 8), floats(8, 6), hcom, 2, floats(6), [-1, -2])


@samples("npu_all_to_all_quant_matmul", chip="950", ranks=2)
def _quantised_trade_first(hcom: str, rank: int) -> Calls:
    options = {"bias": scales(6), "x1_scale": scales(16), "x2_scale": scales(6), "x1_quant_dtype": FLOAT8_E4M3FN}
    yield call(floats(4, 8), float8s(16, 6), hcom, 2, **options)
    mx = {"x1_scale": mx_scales(4, 1, 2), "x2_scale": mx_scales(2, 6, 2), "x1_quant_mode": 6, "x2_quant_mode": 6}
    yield call(float8s(4, 64), float8s(128, 6), hcom, 2, **mx, **_MX)


@samples("npu_quant_matmul_all_to_all", ranks=2)
def _quantised_trade_last(hcom: str, rank: int) -> Calls:
    yield call(int8s(4, 8), int8s(8, 6), hcom, 2, scales(6), scales(4), scales(6), y_dtype=FLOAT16)


@samples("npu_alltoallv_gmm", "npu_gmm_alltoallv", ranks=2)
def _grouped(hcom: str, rank: int) -> Calls:
    shared = {"mm_x": floats(3, 8), "mm_weight": floats(5, 8), "trans_mm_weight": True}
    yield call(floats(6, 8), floats(2, 8, 4), hcom, 2, _COUNTS, _COUNTS, **shared)


@samples("npu_alltoallv_quant_gmm", "npu_quant_gmm_alltoallv", chip="950", ranks=2)
def _quantised_grouped(hcom: str, rank: int) -> Calls:
    routes, names = (hcom, 2, _COUNTS, _COUNTS, FLOAT16), ("gmm_x", "gmm_weight", "mm_x", "mm_weight")
    modes = {f"{name}_quant_mode": 1 for name in names} | {f"{name}_dtype": HIFLOAT8 for name in names}
    shared = {"mm_x": int8s(3, 8), "mm_weight": int8s(8, 5), "mm_x_scale": scales(1), "mm_weight_scale": scales(1)}
    yield call(int8s(6, 8), int8s(2, 8, 4), scales(1), scales(1), *routes, mm_y_dtype=FLOAT16, **shared, **modes)
    modes = {f"{name}_quant_mode": 6 for name in names[:2]}
    modes |= {f"{name}_scale_dtype": FLOAT8_E8M0FNU for name in names[:2]}
    yield call(float8s(6, 64), float8s(2, 64, 4), mx_scales(6, 1, 2), mx_scales(2, 1, 4, 2), *routes, **modes)
