"""Samples of the quantisers, alone and after a normalisation or an activation."""

import torch

from npusim.numerics.dtypes import FLOAT4_E2M1FN_X2, FLOAT8_E4M3FN, HIFLOAT8, INT4
from npusim.ops.samples import Calls, call, floats, int8s, integers, listed, samples, scales

_F16, _F32, _I64 = torch.float16, torch.float32, torch.int64


@samples("npu_quantize")
def _quantize() -> Calls:
    yield call(floats(2, 3, 8), scales(3), integers(3, high=4), torch.qint8)
    yield call(floats(3, 8), scales(8, dtype=_F16), None, torch.quint4x2, -1, False)


@samples("_quantize_per_tensor_impl.out")
def _quantize_per_tensor_impl() -> Calls:
    yield call(floats(3, 8), scales(1), listed([2]), torch.qint8, result=int8s(3, 8))


@samples("_quantize_per_channel_impl.out")
def _quantize_per_channel_impl() -> Calls:
    yield call(floats(3, 8), scales(3), integers(3, high=4), 0, torch.qint8, result=int8s(3, 8))


@samples("atb::_npu_quantize_per_tensor")
def _atb_quantize() -> Calls:
    yield call(floats(3, 32), scales(32, dtype=_F16), int8s(32), int8s(3, 32))


@samples("npu_anti_quant")
def _anti_quant() -> Calls:
    yield call(int8s(3, 8), scales(8), offset=scales(8))
    yield call(integers(3, 2, high=999), scales(16), dst_dtype=torch.bfloat16, src_dtype=torch.quint4x2)


@samples("npu_group_quant")
def _group_quant() -> Calls:
    yield call(floats(5, 8), scales(2, 8), listed([2, 5]), offset=scales(1))
    yield call(floats(5, 8), scales(1, 8), listed([5]), dst_dtype=torch.quint4x2)


@samples("npu_quant_max", chip="950")
def _quant_max() -> Calls:
    yield call(floats(5, 8), scales(1))
    yield call(floats(5, 2, 4), scales(2), round_mode="round", dst_dtype=HIFLOAT8, group_list=listed([2, 5], _I64))


@samples("npu_dequant_bias")
def _dequant_bias() -> Calls:
    yield call(integers(3, 8, high=99), scales(8), scales(3), floats(8))
    yield call(integers(3, 8, high=99), scales(8), None, None, output_dtype=torch.bfloat16)


@samples("npu_trans_quant_param")
def _trans_quant_param() -> Calls:
    yield call(scales(8))
    yield call(scales(1, 8), scales(1, 8), 1)


@samples("npu_quant_scatter", "npu_quant_scatter_")
def _quant_scatter() -> Calls:
    yield call(int8s(2, 6, 16), listed([4, 0]), floats(2, 2, 16), scales(16), integers(16, high=4))
    yield call(int8s(3, 2, 6, 16), listed([[2, 1], [0, 5]]), floats(2, 2, 1, 16), scales(16))


@samples("npu_dtype_cast", chip="950")
def _dtype_cast() -> Calls:
    yield call(floats(3, 8), _F32)
    yield call(floats(3, 8), FLOAT4_E2M1FN_X2)
    yield call(integers(3, 8, high=99, dtype=torch.uint8), _F16, HIFLOAT8)


@samples("_npu_dtype_cast", "_npu_dtype_cast_backward", "npu_dtype_cast_backward")
def _plain_cast() -> Calls:
    yield call(floats(8, 3).t(), _F32)


@samples("npu_dtype_cast_")
def _dtype_cast_in_place() -> Calls:
    yield call(floats(3, 8), scales(3, 8))


@samples("npu_ifmr")
def _ifmr() -> Calls:
    data = floats(4, 8, dtype=_F32)
    histogram = data.min()[None], data.max()[None], data.histc(16).cumsum(0).int()
    for with_offset in (False, True):
        yield call(data, *histogram, 0.99, 0.99, 0.7, 1.3, 0.2, with_offset)


@samples("npu_dynamic_quant", "npu_dynamic_quant_asymmetric", chip="950")
def _dynamic_quant() -> Calls:
    yield call(floats(2, 3, 8), dst_type=INT4)
    yield call(floats(5, 8), smooth_scales=floats(2, 8), group_index=listed([2, 5]))
    yield call(floats(5, 8), smooth_scales=floats(5), dst_type=HIFLOAT8, quant_mode="perchannel", dst_type_max=15.0)


@samples("npu_dynamic_block_quant")
def _block_quant() -> Calls:
    yield call(floats(3, 200), min_scale=0.5)


@samples("npu_grouped_dynamic_block_quant")
def _grouped_block_quant() -> Calls:
    yield call(floats(5, 200), listed([2, 5]))
    yield call(floats(2, 5, 64), listed([2, 5]), dst_type=FLOAT8_E4M3FN, row_block_size=128, col_block_size=64)


@samples("npu_dynamic_mx_quant", chip="950")
def _mx_quant() -> Calls:
    yield call(floats(3, 96), scale_alg=2, dst_type_max=7.0)
    yield call(floats(70, 3), axis=0, dst_type=FLOAT8_E4M3FN, block_size=64, scale_alg=1, max_low_bound=0.1)


@samples("npu_dynamic_mx_quant_with_dual_axis", "npu_dynamic_block_mx_quant", chip="950")
def _mx_quant_both() -> Calls:
    yield call(floats(3, 96))
    yield call(floats(2, 40, 8), dst_type=FLOAT8_E4M3FN)


@samples("npu_grouped_dynamic_mx_quant", chip="950")
def _grouped_mx_quant() -> Calls:
    yield call(floats(70, 4), listed([20, 70]))


@samples("npu_dynamic_dual_level_mx_quant")
def _dual_level_mx_quant() -> Calls:
    yield call(floats(2, 576), smooth_scale=floats(576))


@samples("npu_anti_mx_quant", chip="950")
def _anti_mx_quant() -> Calls:
    exponents = integers(3, 2, 2, low=120, high=130, dtype=torch.uint8)
    yield call(floats(3, 96, dtype=torch.float8_e4m3fn), exponents)
    yield call(integers(3, 64, high=256, dtype=torch.uint8), exponents, src_type=FLOAT4_E2M1FN_X2)


@samples("npu_kronecker_quant", chip="950")
def _kronecker_quant() -> Calls:
    yield call(floats(3, 4, 8), floats(4, 4), floats(8, 8), 0.9)
    yield call(floats(3, 4, 8), floats(4, 4), floats(8, 8), dst_dtype=FLOAT4_E2M1FN_X2, dst_type_max=7.0)


@samples("npu_rotate_quant")
def _rotate_quant() -> Calls:
    yield call(floats(3, 128), floats(16, 16))


@samples("npu_rotate_quant", chip="950")
def _rotate_to_mx() -> Calls:
    yield call(floats(2, 3, 64), floats(2, 32, 32), alpha=listed([0.5], torch.bfloat16), dst_dtype=FLOAT8_E4M3FN)


@samples("npu_rms_norm_quant")
def _rms_norm_quant() -> Calls:
    yield call(floats(3, 32), floats(32), floats(32), scales(1, dtype=_F16), int8s(1))


@samples("atb::_npu_quant_rms_norm")
def _atb_rms_norm_quant() -> Calls:
    yield call(floats(3, 32), floats(1, 32), floats(1, 32), scales(1, dtype=_F16), int8s(1), int8s(3, 32))


@samples("npu_rms_norm_quant_v2", chip="950")
def _rms_norm_quant_v2() -> Calls:
    yield call(floats(3, 32), floats(32), scales(1), dst_dtype=INT4)
    yield call(floats(3, 32), floats(32), scales(32), offset=scales(32), beta=floats(32), div_mode=False)


@samples("npu_add_rms_norm_quant")
def _add_rms_norm_quant() -> Calls:
    addends, zeros = (floats(3, 32), floats(3, 32), floats(32)), integers(32, high=4)
    yield call(*addends, scales(32), None)
    yield call(*addends, scales(32), zeros, floats(32), scales(32), zeros, div_mode=False)


@samples("npu_add_rms_norm_dynamic_quant")
def _add_rms_norm_dynamic_quant() -> Calls:
    addends = floats(3, 32), floats(3, 32), floats(32)
    yield call(*addends, output_mask=[False, True], y_dtype=INT4)
    yield call(*addends, smooth_scale1=floats(32), smooth_scale2=floats(32), beta=floats(32))


@samples("npu_rms_norm_dynamic_mx_quant", chip="950")
def _rms_norm_mx_quant() -> Calls:
    yield call(floats(3, 64), floats(64), beta=floats(64))


@samples("npu_add_rms_norm_dynamic_mx_quant", chip="950")
def _add_rms_norm_mx_quant() -> Calls:
    yield call(floats(3, 64), floats(3, 64), floats(64), beta=floats(64), scale_alg=1, dst_type=FLOAT8_E4M3FN)


@samples("_npu_rms_norm_backward_quant", chip="950")
def _rms_norm_backward_quant() -> Calls:
    yield call(floats(3, 32), floats(3, 32), scales(3, 1), floats(32), scales(1), offset_x=listed([2]))


@samples("npu_gelu_quant")
def _gelu_quant() -> Calls:
    yield call(floats(3, 8), approximate="tanh")
    yield call(floats(3, 8), input_scale=floats(8), input_offset=floats(8), quant_mode="static")


@samples("npu_swiglu_quant")
def _swiglu_quant() -> Calls:
    yield call(floats(5, 16), smooth_scales=scales(2, 8), offsets=scales(2, 8), group_index=listed([2, 4]))
    yield call(floats(2, 3, 16), activate_left=True, quant_mode=1, dst_type=torch.quint4x2)


@samples("npu_dequant_swiglu_quant")
def _dequant_swiglu_quant() -> Calls:
    sums, counts = integers(5, 64, high=9), listed([1, 3], _I64)
    yield call(sums, weight_scale=scales(2, 64), activation_scale=scales(5, 1), group_index=counts, quant_mode=1)
    yield call(sums, weight_scale=scales(1, 64), activation_scale=scales(5), bias=integers(64, high=9), swiglu_mode=2)
    yield call(floats(5, 64), quant_scale=scales(1, 32), quant_offset=scales(1, 32), swiglu_mode=1, clamp_limit=1.0)


@samples("npu_swiglu_mx_quant", chip="950")
def _swiglu_mx_quant() -> Calls:
    yield call(floats(5, 64), group_index=listed([1, 3], _I64), swiglu_mode=1, scale_alg=2, max_dtype_value=7.0)
    yield call(floats(5, 64), group_index=listed([1, 5], _I64), group_mode=1, axis=-2, dst_type=FLOAT8_E4M3FN)


@samples("npu_swiglu_mx_quant_with_dual_axis", chip="950")
def _swiglu_mx_quant_both() -> Calls:
    yield call(floats(2, 5, 64))
    yield call(floats(5, 64), group_index=listed([1, 4], _I64), activate_left=False)


@samples("_npu_swiglu_backward_mx_quant_with_dual_axis", chip="950")
def _swiglu_backward_mx_quant() -> Calls:
    yield call(floats(2, 5, 64), floats(2, 5, 32))
    yield call(floats(5, 64), floats(5, 32), group_index=listed([1, 4], _I64), activate_left=False)


@samples("npu_swiglu_group_quant", chip="950")
def _swiglu_group_quant() -> Calls:
    yield call(floats(5, 16), scale=scales(1), quant_mode=2, clamp_limit=1.0)
    yield call(floats(5, 16), weight=scales(5, 1), group_index=listed([1, 3], _I64), quant_mode=3, output_origin=True)


@samples("npu_swiglu_group_quant_backward", chip="950")
def _swiglu_group_quant_backward() -> Calls:
    yield call(floats(5, 8), floats(5, 16), clamp_limit=1.0)
    yield call(
        floats(5, 8), floats(5, 16), weight=scales(5, 1), y_origin=floats(5, 8), group_index=listed([1, 3], _I64)
    )
