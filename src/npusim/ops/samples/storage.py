"""Samples of the operators about storage. A module called `formats` would hide the one that the package imports."""

import torch

from npusim.device.formats import Format
from npusim.numerics.dtypes import CANN_TYPES, FLOAT4_E2M1FN_X2
from npusim.ops.samples import Calls, call, floats, int8s, samples, tiled

_ND, _NZ, _NPU = int(Format.ND), int(Format.FRACTAL_NZ), torch.device("npu")


@samples("npu_format_cast", "_npu_format_cast", "npu_format_cast_.acl_format", chip="310P")
def _cast() -> Calls:
    yield call(floats(3, 5), _NZ)
    yield call(tiled(floats(3, 5)), _ND)
    yield call(floats(3, 5), _ND)


@samples("_npu_format_cast.aclnn", chip="950")
def _cast_for_a_partner() -> Calls:
    yield call(int8s(3, 5), _NZ, CANN_TYPES["float16"])


@samples("_npu_format_cast.input_dtype", chip="950")
def _cast_of_packed_values() -> Calls:
    yield call(int8s(3, 4).view(torch.uint8), _NZ, CANN_TYPES["float8_e4m3fn"], FLOAT4_E2M1FN_X2)


@samples("npu_format_cast.Tensor", "npu_format_cast_", chip="310P")
def _cast_with_a_tensor() -> Calls:
    yield call(floats(3, 5), tiled(floats(3, 5)))


@samples("get_npu_format", "get_storage_size")
def _query() -> Calls:
    yield call(floats(3, 5))
    yield call(tiled(floats(3, 5)))


@samples("empty_with_format", unwritten=True)
def _empty() -> Calls:
    yield call([3, 5], dtype=torch.float16, device=_NPU, acl_format=_NZ)
    yield call([3, 5], device=_NPU, base_addr_aligned_kb=4)


@samples("unsafe_empty_with_format", unwritten=True)
def _unsafe_empty() -> Calls:
    for keep_format in (False, True):
        yield call([3, 5], device=_NPU, acl_format=_NZ, keep_format=keep_format)


@samples("empty_with_swapped_memory", unwritten=True)
def _swapped() -> Calls:
    yield call([3, 5], dtype=torch.float16, device=_NPU)


@samples("npu_change_data_ptr")
def _change_data_ptr() -> Calls:
    yield call(floats(2, 3), floats(10), 4)
