"""Limits of the grouped and quantised products, and of the quantisers that feed them."""

import torch
from torch import Tensor

from npusim.numerics.dtypes import FLOATS, HALVES
from npusim.numerics.quant.number_formats import named_type
from npusim.numerics.quant.packing import PACKED_SCALES
from npusim.ops.limits import bound
from npusim.ops.matmul.grouped_rules import is_tiled, is_transposed
from npusim.target.chips import A2_A3, Family
from npusim.target.errors import BAD_PARAMETER

TensorList = list[Tensor] | None

_P310 = (Family.P310,)
_P310_RESULTS = (torch.int8, torch.float16)
_GROUPED = "npu_grouped_matmul"
_WEIGHT_ONLY = "npu_weight_quant_batchmatmul"
_ROWS = "split_item=2, group_type=0, group_list=i64([2, 4])"


@bound(
    f"{_GROUPED}.mixed_layouts",
    "needs every tensor of `weight` transposed, or none",
    "Make them all contiguous.",
    proof=f"torch_npu.{_GROUPED}([f16(4, 16)], [f16(16, 16), f16(16, 16)<<.t()|>>], {_ROWS})",
)
def _weights_lie_alike(weight: list[Tensor]) -> bool:
    return len(weight) == 1 or len({is_transposed(matrix) for matrix in weight if min(matrix.shape) > 1}) <= 1


@bound(
    f"{_GROUPED}.pairs",
    "takes `group_list_type` 2 only for int8 by int8, grouped by rows",
    "Pass the size of every group, with group_list_type=1.",
    proof=f"""
        groups = <<i64([[0, 2], [1, 2]])|i64([2, 2])>>
        torch_npu.{_GROUPED}(
            [f16(4, 16)], [f16(2, 16, 16)], split_item=2, group_type=0, group_list=groups, group_list_type=<<2|1>>
        )
    """,
    doubtful=True,
)
def _pairs_serve_int8(x: list[Tensor], weight: list[Tensor], group_type: int, group_list_type: int) -> bool:
    return group_list_type != 2 or (x[0].dtype == weight[0].dtype == torch.int8 and group_type == 0)


@bound(
    f"{_GROUPED}.quantised_sum",
    "takes `group_type` 2 only when nothing is quantised",
    "Dequantise the operands first.",
    proof=f"""
        x, weight, dtype = <<i8(4, 16), i8(4, 16), torch.int32|f16(4, 16), f16(4, 16), None>>
        torch_npu.{_GROUPED}([x.t()], [weight], split_item=2, group_type=2, group_list=i64([2, 4]), output_dtype=dtype)
    """,
)
def _sums_floats(weight: list[Tensor], group_type: int | None) -> bool:
    return group_type != 2 or weight[0].dtype in FLOATS


@bound(
    f"{_GROUPED}.antiquant",
    "needs `antiquant_scale` and its offset in the dtype of `x`, and for an int8 weight one for each column",
    "Cast them. Scales by groups of rows need an int4 weight.",
    proof=f"""
        scales = {{"antiquant_scale": [<<f32|f16>>(2, 16)], "antiquant_offset": [f16(2, 16)]}}
        torch_npu.{_GROUPED}([f16(4, 16)], [i8(2, 16, 16)], **scales, {_ROWS})
    """,
)
def _antiquant_fits(
    x: list[Tensor], weight: list[Tensor], antiquant_scale: TensorList, antiquant_offset: TensorList
) -> bool:
    if not antiquant_scale or x[0].dtype not in HALVES:
        return True
    scale = antiquant_scale[0]
    by_groups = weight[0].dtype == torch.int8 and scale.dim() == weight[0].dim() and scale.shape[-2] > 1
    return not by_groups and all(factor.dtype == x[0].dtype for factor in (*antiquant_scale, *(antiquant_offset or ())))


_INT8_CALL = f"torch_npu.{_GROUPED}([i8(4, 16)], [i8(2, 16, 16)], scale=[bf16(2, 16)], output_dtype=torch.bfloat16"


@bound(
    f"{_GROUPED}.token_scale_dtype",
    "needs `per_token_scale` in float32",
    "Cast it.",
    proof=f"{_INT8_CALL}, per_token_scale=[<<bf16|f32>>(4)], {_ROWS})",
)
def _token_scales_are_float32(per_token_scale: TensorList) -> bool:
    return not per_token_scale or per_token_scale[0].dtype == torch.float32


@bound(
    f"{_GROUPED}.integer_bias",
    "needs an int32 `bias` for int8 by int8",
    "Divide the bias by the scales, and round it.",
    doubtful=True,
    proof=f"{_INT8_CALL}, bias=[<<f32|i32>>(2, 16)], {_ROWS})",
)
def _integer_bias_fits(x: list[Tensor], weight: list[Tensor], bias: TensorList) -> bool:
    return not bias or not x[0].dtype == weight[0].dtype == torch.int8 or bias[0].dtype == torch.int32


@bound(
    f"{_GROUPED}.listed_groups",
    "with `group_list` as a list takes no `per_token_scale` or `act_type`, and `scale` only in int64",
    "Pass group_list as an int64 tensor on the device.",
    proof=f"{_INT8_CALL}, split_item=2, group_type=0, group_list=<<[2, 4]|i64([2, 4])>>)",
)
def _list_serves(group_list: object, scale: TensorList, per_token_scale: TensorList, act_type: int | None) -> bool:
    if not isinstance(group_list, list):
        return True
    return not (per_token_scale or act_type) and (not scale or scale[0].dtype in PACKED_SCALES)


@bound(
    f"{_GROUPED}.stacked_only",
    "on the 310P takes one `x` and one stack of weights, grouped by rows, with N a multiple of 16",
    "Stack the weights, and pad N.",
    _P310,
    proof=f"torch_npu.{_GROUPED}([f16(4, 16)], [f16(2, 16, <<8|16>>)], {_ROWS})",
)
def _is_stacked(x: list[Tensor], weight: list[Tensor], group_type: int | None) -> bool:
    return len(x) == 1 and weight[0].dim() == 3 and weight[0].shape[2] % 16 == 0 and group_type == 0


@bound(
    "npu_quant_matmul.int8_only",
    "on the 310P takes int8 operands, and gives int8 or float16",
    "Ask for float16.",
    _P310,
    proof="torch_npu.npu_quant_matmul(i8(4, 32), i8(32, 32).t(), f32(32), output_dtype=torch.<<int32|float16>>)",
)
def _is_plain_int8(x1: Tensor, x2: Tensor, output_dtype: int | None) -> bool:
    return x1.dtype == x2.dtype == torch.int8 and (output_dtype is None or named_type(output_dtype) in _P310_RESULTS)


@bound(
    "npu_quant_matmul.token_scale",
    "takes no `pertoken_scale` on the 310P",
    "Multiply the result by it.",
    _P310,
    doubtful=True,
    proof="""
        by_token = <<f32(4)|None>>
        torch_npu.npu_quant_matmul(i8(4, 32), i8(32, 32), f32(32), pertoken_scale=by_token, output_dtype=torch.float16)
    """,
)
def _has_no_token_scale(pertoken_scale: Tensor | None) -> bool:
    return pertoken_scale is None


@bound(
    "npu_quant_matmul.nz_transposed",
    "on the 310P needs a FRACTAL_NZ `x2` to be transposed (only transpose_x1 false and transpose_x2 true)",
    "Cast the [n, k] weight to FRACTAL_NZ, and pass its .t().",
    _P310,
    "vllm-project/vllm-ascend#1736",
    proof="torch_npu.npu_quant_matmul(i8(4, 32), nz(i8(32, 32))<<|.t()>>, f32(32), output_dtype=torch.float16)",
)
def _tiles_are_transposed(x2: Tensor) -> bool:
    return not is_tiled(x2) or x2.stride(-2) == 1


@bound(
    "npu_quant_matmul.packed_rows",
    "needs an `x1` of packed int4 to be contiguous",
    "Call x1.contiguous().",
    proof="torch_npu.npu_quant_matmul(i32(4, 4)<<.t()|>>, i32(32, 4), f32(32), output_dtype=torch.float16)",
)
def _packed_rows_are_contiguous(x1: Tensor) -> bool:
    return x1.dtype != torch.int32 or x1.is_contiguous()


@bound(
    f"{_WEIGHT_ONLY}.nz_group_size",
    "with an int4 weight in FRACTAL_NZ needs groups of 64 or 128 (antiquantGroupSize should be 128 or 64)",
    "Quantise in groups of 128, or leave the weight in ND format.",
    A2_A3,
    "vllm-project/vllm-ascend#5603",
    status=BAD_PARAMETER,
    proof=f"""
        weight = torch_npu.npu_convert_weight_to_int4pack(<<nz(i32(512, 64))|i32(512, 64)>>)
        torch_npu.{_WEIGHT_ONLY}(f16(2, 512), weight, f16(2, 64), antiquant_group_size=256)
    """,
)
def _tiled_groups_fit(weight: Tensor, antiquant_group_size: int) -> bool:
    return antiquant_group_size in (0, 64, 128) or weight.dtype != torch.int32 or not is_tiled(weight)


@bound(
    f"{_WEIGHT_ONLY}.nz_layout",
    "needs an int4 weight in FRACTAL_NZ transposed; in groups, untransposed, with whole groups and N a multiple of 64",
    "Leave the weight in ND format.",
    A2_A3,
    proof=f"""
        n = <<32|64>>
        weight = torch_npu.npu_convert_weight_to_int4pack(nz(i32(256, n)))
        torch_npu.{_WEIGHT_ONLY}(f16(2, 256), weight, f16(2, n), antiquant_group_size=128)
    """,
)
def _tiles_fit(x: Tensor, weight: Tensor, antiquant_scale: Tensor, antiquant_group_size: int) -> bool:
    if weight.dtype != torch.int32 or not is_tiled(weight):
        return True
    depth, is_turned = x.shape[-1], weight.shape[-2] != x.shape[-1]
    if not antiquant_group_size:
        return is_turned
    return not is_turned and depth % antiquant_group_size == 0 and antiquant_scale.shape[-1] % 64 == 0


@bound(
    f"{_WEIGHT_ONLY}.size",
    "takes no empty operand, and K, N and the M of a transposed `x` up to 65535",
    "Split the product, or skip it for an empty batch.",
    proof=f"n = <<65536|65535>>; torch_npu.{_WEIGHT_ONLY}(f16(1, 2), i8(2, n), f16(n))",
)
def _sizes_fit(x: Tensor, weight: Tensor) -> bool:
    depth, packing = x.shape[-1], 8 if weight.dtype == torch.int32 else 1
    width = weight.shape[-1] * (packing if weight.shape[-2] == depth else 1)
    return x.numel() > 0 and width > 0 and max(depth, width, x.shape[-2] * is_transposed(x)) <= 65535


@bound(
    f"{_WEIGHT_ONLY}.offset",
    "needs `antiquant_offset` in the shape and dtype of `antiquant_scale`, or in int32 beside an int64 one",
    "Cast and expand the offset.",
    proof=f"torch_npu.{_WEIGHT_ONLY}(f16(2, 32), i8(32, 16), f16(16), <<f32|f16>>(16))",
)
def _offset_matches(antiquant_scale: Tensor, antiquant_offset: Tensor | None) -> bool:
    if antiquant_offset is None:
        return True
    dtype = torch.int32 if antiquant_scale.dtype in PACKED_SCALES else antiquant_scale.dtype
    return antiquant_offset.dtype == dtype and antiquant_offset.numel() == antiquant_scale.numel()


@bound(
    f"{_WEIGHT_ONLY}.packed_scale",
    "takes an int64 `antiquant_scale` only for float16 by a transposed int8 weight in ND, with M up to 96, K and N "
    "multiples of 64, and no `quant_scale`",
    "Pass the scale in the dtype of x.",
    proof=f"""
        scale = torch_npu.npu_trans_quant_param(f32(64))
        torch_npu.{_WEIGHT_ONLY}(f16(<<97|96>>, 64), i8(64, 64).t(), scale)
    """,
)
def _packed_scale_serves(x: Tensor, weight: Tensor, antiquant_scale: Tensor, quant_scale: Tensor | None) -> bool:
    if antiquant_scale.dtype not in PACKED_SCALES:
        return True
    dtypes_fit = x.dtype == torch.float16 and weight.dtype == torch.int8 and quant_scale is None
    sizes_fit = x.shape[0] <= 96 and all(size % 64 == 0 for size in weight.shape)
    return dtypes_fit and sizes_fit and is_transposed(weight) and not (is_transposed(x) or is_tiled(weight))


@bound(
    f"{_WEIGHT_ONLY}.quant_scale",
    "quantises its result only with a weight in ND format",
    "Quantise the result with npu_quantize.",
    proof=f"torch_npu.{_WEIGHT_ONLY}(f16(2, 32), <<nz(i8(32, 32))|i8(32, 32)>>, f16(32), quant_scale=f32(32))",
)
def _quantises_from_rows(weight: Tensor, quant_scale: Tensor | None) -> bool:
    return quant_scale is None or not is_tiled(weight)


@bound(
    f"{_WEIGHT_ONLY}.int8_only",
    "on the 310P takes only an int8 weight, and no `quant_scale`",
    "Quantise the weight to int8.",
    _P310,
    proof=f"torch_npu.{_WEIGHT_ONLY}(f16(2, 32), <<i32(32, 4)|i8(32, 32)>>, f16(32))",
)
def _weight_is_int8(weight: Tensor, quant_scale: Tensor | None) -> bool:
    return weight.dtype == torch.int8 and quant_scale is None


@bound(
    "npu_quantize.factor_dtypes",
    "needs `scales` in float32 or the dtype of the input, and with `div_mode` not in float16, nor `zero_points`",
    "Pass float32 scales, and with div_mode int32 zero points.",
    proof="torch_npu.npu_quantize(f16(2, 32), <<bf16|f16>>(32), None, torch.qint8, -1, False)",
    doubtful=True,
)
def _scales_fit(self: Tensor, scales: Tensor, zero_points: Tensor | None, div_mode: bool) -> bool:
    if div_mode:
        return all(factor is None or factor.dtype != torch.float16 for factor in (scales, zero_points))
    return scales.dtype in (torch.float32, self.dtype)


@bound(
    "npu_grouped_matmul_swiglu_quant.nz_weight",
    "needs an int8 weight in FRACTAL_NZ (The dimnum of storageShape for second input (weight) must be 5)",
    "Set torch.npu.config.allow_internal_format = True, and pass torch_npu.npu_format_cast(weight, 29).",
    A2_A3,
    "vllm-project/vllm-ascend#4889",
    status=BAD_PARAMETER,
    proof="sample(npu_grouped_matmul_swiglu_quant, weight=<<i8(3, 32, 32)|nz(i8(3, 32, 32))>>)",
)
def _gated_weight_is_tiled(weight: Tensor) -> bool:
    return weight.dtype != torch.int8 or weight.dim() == 5 or is_tiled(weight)
