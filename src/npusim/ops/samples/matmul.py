"""Samples of the dense and grouped matrix products."""

import torch
from torch import Tensor

from npusim.numerics.dtypes import FLOAT4_E2M1FN_X2, FLOAT8_E8M0FNU
from npusim.ops.samples import Calls, call, floats, int8s, integers, listed, samples, scales, tiled
from npusim.ops.samples.quant_matmul import BFLOAT16, FLOAT16, FLOAT32, float8s, int4s, mx_scales, packed_scales

_ROWS = {"split_item": 2, "group_type": 0}


def _ends() -> Tensor:
    return listed([2, 2, 6], torch.int64)


@samples("npu_linear")
def _linear() -> Calls:
    yield call(floats(3, 4), floats(5, 4), floats(5))


@samples("npu_linear_backward")
def _linear_backward() -> Calls:
    yield call(floats(3, 5), floats(3, 4), floats(5, 4))


@samples("npu_bmmV2")
def _bmm() -> Calls:
    yield call(floats(2, 3, 4), floats(2, 4, 5), [])
    yield call(floats(2, 3, 4), floats(4, 5), [3, 5])
    yield call(floats(4), floats(4), [])


@samples("npu_bmm_v2_mat1_backward", "npu_bmm_v2_mat2_backward")
def _bmm_backward() -> Calls:
    yield call(floats(2, 4, 4), floats(2, 4, 4), floats(2, 4, 4), [4, 4])
    yield call(floats(1, 1), floats(4), floats(4), [4])


@samples("matmul_double_backward")
def _double_backward() -> Calls:
    yield call(floats(2, 3, 4), floats(4, 5), floats(2, 3, 5), floats(2, 3, 4), floats(4, 5), [True] * 3)
    yield call(floats(4), None, floats(5), floats(4), floats(4, 5), [False, True, True])


@samples("npu_fused_matmul")
def _fused() -> Calls:
    yield call(floats(3, 4), floats(4, 5), bias=floats(5), fused_op_type="relu")
    yield call(floats(2, 3, 4), floats(2, 4, 5), x3=floats(2, 3, 5), fused_op_type="mul")


@samples("npu_transpose_batchmatmul")
def _transposed() -> Calls:
    yield call(floats(3, 2, 4), floats(2, 6, 4), perm_x1=[1, 0, 2], perm_x2=[0, 2, 1], batch_split_factor=2)
    yield call(floats(2, 3, 4), floats(2, 4, 6), scale=packed_scales(12), perm_y=[1, 0, 2])


@samples("atb::_npu_matmul_add_fp32")
def _add_fp32() -> Calls:
    yield call(floats(6, 4), floats(6, 5), scales(4, 5))


@samples("npu_batch_gather_matmul", "npu_batch_gather_matmul_")
def _adapters() -> Calls:
    yield call(floats(3, 12), floats(3, 8), floats(2, 2, 6, 4), listed([1, -1, 0]), floats(2, 2, 4, 8), 1, 0.5, 2, 6)
    yield call(floats(3, 6), floats(3, 4), floats(2, 1, 6, 4), listed([1, 0, 1]))


@samples("npu_ffn")
def _ffn() -> Calls:
    yield call(floats(2, 3, 8), floats(8, 8), floats(4, 8), "swiglu", bias1=floats(8), bias2=floats(8), inner_precise=1)
    options = {"scale": scales(2), "offset": scales(2), "deq_scale1": scales(2, 4), "deq_scale2": scales(2, 8)}
    yield call(int8s(3, 8), int8s(2, 8, 4), int8s(2, 4, 8), "relu", expert_tokens=[1, 2], **options)
    options = {f"antiquant_{part}{n}": floats(2, 4 * n) for part in ("scale", "offset") for n in (1, 2)}
    yield call(floats(3, 8), int8s(2, 8, 4), int8s(2, 4, 8), "gelu", expert_tokens_index=[1, 3], **options)


@samples("npu_grouped_matmul")
def _grouped() -> Calls:
    yield call([floats(6, 16)], [floats(3, 16, 8)], bias=[floats(3, 8)], group_list=_ends(), **_ROWS)
    options = {"scale": [scales(3, 8)], "per_token_scale": [scales(6)], "output_dtype": FLOAT16, "act_type": 1}
    yield call([int8s(6, 16)], [int8s(3, 16, 8)], group_list=_ends(), **options, **_ROWS)
    yield call([floats(6, 4).t()], [floats(6, 8)], group_list=_ends(), split_item=3, group_type=2)


@samples("npu_grouped_matmul")
def _grouped_four_bits() -> Calls:
    options = {"antiquant_scale": [floats(3, 2, 8)], "antiquant_offset": [floats(3, 2, 8)]}
    yield call([floats(6, 16)], [int4s(3, 16, 8)], group_list=_ends(), group_type=0, **options)
    options = {"scale": [packed_scales(3, 1, 8)], "bias": [scales(3, 8)], "offset": [scales(3, 1, 8)]}
    yield call([int8s(6, 16)], [int4s(3, 16, 8)], group_list=_ends(), output_dtype=FLOAT16, **options, **_ROWS)


@samples("npu_grouped_matmul", chip="950")
def _grouped_mx() -> Calls:
    options = {"scale_dtype": FLOAT8_E8M0FNU, "per_token_scale_dtype": FLOAT8_E8M0FNU, "output_dtype": BFLOAT16}
    mx = {"scale": [mx_scales(3, 1, 8, 2)], "per_token_scale": [mx_scales(6, 1, 2)], "weight_dtype": FLOAT4_E2M1FN_X2}
    yield call([float8s(6, 64)], [int8s(3, 8, 32).mT], group_list=_ends(), **mx, **options, **_ROWS)


@samples("npu_grouped_matmul.List")
def _grouped_by_list() -> Calls:
    yield call([floats(6, 4)], [floats(4, 8), floats(4, 2)], group_list=[2, 6], group_type=0)
    yield call([floats(2, 4), floats(4, 8)], [floats(4, 2), floats(8, 2)], group_list=[2, 6], **_ROWS)
    yield call([floats(2, 3, 4)], [floats(4, 8)], bias=[floats(8)], group_type=-1)


@samples("npu_grouped_matmul_add", "npu_grouped_matmul_add_")
def _grouped_add() -> Calls:
    yield call(scales(3, 4, 8), floats(6, 4), floats(6, 8), _ends())


@samples("npu_add_quant_gmm", "npu_add_quant_gmm_", chip="950")
def _grouped_quant_add() -> Calls:
    yield call(scales(3, 4, 8), float8s(6, 4).t(), float8s(6, 8), scales(3, 8), _ends(), x1_scale=scales(3))
    mx = {"x1_scale": mx_scales(3, 4, 2), "x1_scale_dtype": FLOAT8_E8M0FNU, "x2_scale_dtype": FLOAT8_E8M0FNU}
    yield call(scales(3, 4, 8), float8s(6, 4).t(), float8s(6, 8), mx_scales(3, 8, 2), _ends(), **mx)


@samples("npu_grouped_matmul_finalize_routing")
def _finalize_routing() -> Calls:
    sizes, routes = listed([2, 0, 4], torch.int64), {"row_index": integers(6, high=3), "output_bs": 3}
    shared = {"shared_input": floats(2, 8, dtype=torch.bfloat16), "shared_input_offset": 1, "logit": scales(6)}
    yield call(int8s(6, 16), int8s(3, 16, 8), sizes, scale=scales(3, 8), pertoken_scale=scales(6), **shared, **routes)
    options = {"scale": packed_scales(3, 1, 8), "bias": scales(3, 8), "offset": scales(3, 1, 8)}
    yield call(int8s(6, 16), int4s(3, 16, 8), sizes, **options, **routes)


@samples("npu_grouped_matmul_swiglu_quant")
def _swiglu() -> Calls:
    yield call(int8s(6, 32), tiled(int8s(3, 32, 32)), _ends(), scales(3, 32), scales(6))
    yield call(int8s(6, 16), int4s(3, 16, 8), _ends(), packed_scales(3, 8), scales(6), bias=scales(3, 8))


@samples("npu_grouped_matmul_swiglu_quant_v2")
def _swiglu_v2() -> Calls:
    yield call(int8s(6, 16), [int8s(3, 16, 8)], [scales(3, 8)], scales(6), _ends(), smooth_scale=scales(3, 4))
    options = {"weight_assist_matrix": [scales(3, 8)], "dequant_mode": 1}
    yield call(int8s(6, 16), [int4s(3, 16, 8)], [packed_scales(3, 2, 8)], scales(6), _ends(), **options)


@samples("npu_grouped_matmul_swiglu_quant_v2", chip="950")
def _swiglu_mx() -> Calls:
    options = {"weight_scale_dtype": FLOAT8_E8M0FNU, "x_scale_dtype": FLOAT8_E8M0FNU, "quant_dtype": FLOAT4_E2M1FN_X2}
    options |= {"dequant_mode": 2, "quant_mode": 2, "dequant_dtype": FLOAT32}
    yield call(float8s(6, 64), [float8s(3, 64, 8)], [mx_scales(3, 1, 8, 2)], mx_scales(6, 1, 2), _ends(), **options)


@samples("npu_quant_grouped_matmul_dequant")
def _grouped_dequant() -> Calls:
    yield call(floats(6, 16), int8s(3, 32, 16), scales(3, 32), _ends(), smooth_scale=floats(16))
    yield call(floats(6, 16), int8s(3, 16, 16), scales(3, 16), _ends(), x_scale=scales(1), quant_mode="pertensor")
