"""Limits of the products and norms that are fused with a quantiser, an activation or routing."""

import torch
from torch import Tensor

from npusim.numerics.dtypes import HALVES
from npusim.ops.limits import bound
from npusim.ops.matmul.grouped_rules import is_tiled
from npusim.target.chips import A2_A3, Family

_SWIGLU = "npu_grouped_matmul_swiglu_quant_v2"
_FINALIZE = "npu_grouped_matmul_finalize_routing"


def _is_plain_int8(weight: Tensor) -> bool:
    """In five dimensions, a weight is laid out in tiles already."""
    return weight.dtype == torch.int8 and weight.dim() < 5 and not is_tiled(weight)


@bound(
    f"{_SWIGLU}.nz_weight",
    "takes an int8 weight only in FRACTAL_NZ",
    "Cast it with torch_npu.npu_format_cast(weight, 29).",
    A2_A3,
    doubtful=True,
    proof=f"torch_npu.{_SWIGLU}(i8(2, 32), [<<i8(1, 32, 64)|nz(i8(1, 32, 64))>>], [f32(1, 64)], f32(2), i64([2]))",
)
def _gated_weight_is_tiled(weight: list[Tensor]) -> bool:
    return not _is_plain_int8(weight[0])


@bound(
    f"{_SWIGLU}.depth",
    "needs K below 65536, and with an int4 weight below 20000",
    "Use npu_grouped_matmul and npu_dequant_swiglu_quant.",
    A2_A3,
    proof=f"k = <<65536|32>>; torch_npu.{_SWIGLU}(i8(1, k), [nz(i8(1, k, 32))], [f32(1, 32)], f32(1), i64([1]))",
)
def _gated_depth_fits(x: Tensor, weight: list[Tensor]) -> bool:
    return x.shape[-1] * (8 if x.dtype == torch.int32 else 1) < (65536 if weight[0].dtype == torch.int8 else 20000)


@bound(
    f"{_FINALIZE}.sizes",
    "takes up to 131072 rows; an int8 weight in FRACTAL_NZ, of up to 256 experts, K a multiple of 16 and N one of 32 "
    "from 256; and an int4 weight only with K 2048 and N 7168",
    "Use npu_grouped_matmul and npu_moe_finalize_routing.",
    A2_A3,
    doubtful=True,
    proof=f"n = <<64|256>>; sample({_FINALIZE}, w=nz(i8(3, 16, n)), scale=f32(3, n), shared_input=bf16(2, n))",
)
def _routed_sizes_fit(x: Tensor, w: Tensor, scale: Tensor | None) -> bool:
    (rows, depth), width = x.shape, w.shape[-1] if scale is None else scale.shape[-1]
    if w.dtype != torch.int8:
        return rows <= 131072 and (depth, width) == (2048, 7168)
    sizes_fit = rows <= 131072 and len(w) <= 256 and depth % 16 == width % 32 == 0 and width >= 256
    return sizes_fit and not _is_plain_int8(w)


@bound(
    "npu_transpose_batchmatmul.alignment",
    "needs K and N divisible by 16, and B * K below 65536 when `perm_x1` swaps",
    "Pad them, or use torch.bmm and a transpose.",
    A2_A3,
    doubtful=True,
    proof="torch_npu.npu_transpose_batchmatmul(f16(2, 3, 16), f16(2, 16, <<8|16>>), perm_y=[1, 0, 2])",
)
def _batched_sizes_fit(input: Tensor, weight: Tensor, perm_x1: list[int] | None) -> bool:
    strides_fit = perm_x1 != [1, 0, 2] or input.shape[1] * input.shape[2] < 65536
    return strides_fit and weight.shape[1] % 16 == weight.shape[2] % 16 == 0


@bound(
    "npu_rms_norm_quant.halves",
    "before the 950 takes `x` and `scale` in one of float16 and bfloat16",
    "Cast the scale to the dtype of x.",
    proof="torch_npu.npu_rms_norm_quant(f16(2, 32), f16(32), f16(32), <<f32|f16>>(1), i8(1))",
)
def _scale_is_half(x: Tensor, scale: Tensor) -> bool:
    return x.dtype == scale.dtype and x.dtype in HALVES


@bound(
    "npu_rms_norm_quant.short_rows",
    "needs rows of at least 32 bytes on the 310P",
    "Write it with plain operators for rows this short.",
    (Family.P310,),
    proof="n = <<8|16>>; torch_npu.npu_rms_norm_quant(f16(2, n), f16(n), f16(n), f16(1), i8(1))",
)
def _rows_fill_a_block(x: Tensor) -> bool:
    return x.shape[-1] * x.itemsize >= 32


@bound(
    "npu_add_rms_norm_dynamic_quant.factor_dtypes",
    "needs `beta` and the smoothing scales in the dtype of `x1`",
    "Cast them.",
    proof="x = f16(2, 32); torch_npu.npu_add_rms_norm_dynamic_quant(x, x, f16(32), smooth_scale1=<<f32|f16>>(32))",
)
def _factors_match(x1: Tensor, smooth_scale1: Tensor | None, smooth_scale2: Tensor | None, beta: Tensor | None) -> bool:
    return all(factor is None or factor.dtype == x1.dtype for factor in (smooth_scale1, smooth_scale2, beta))


@bound(
    "npu_moe_re_routing.tokens",
    "takes tokens of fewer than 16384 elements, in float16, bfloat16 or int8",
    "Gather the tokens with index_select.",
    A2_A3,
    proof="torch_npu.npu_moe_re_routing(f16(2, <<16384|16383>>), i32([[1, 1]]))",
)
def _tokens_fit(tokens: Tensor) -> bool:
    return tokens.shape[1] < 16384 and tokens.dtype in (*HALVES, torch.int8)
