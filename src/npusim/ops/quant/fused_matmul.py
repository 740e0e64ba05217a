"""Quantised matrix products fused with an activation, a sum, a transposition or a second level of scales."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from npusim.device.formats import format_of
from npusim.numerics.dtypes import FLOATS, HALVES
from npusim.numerics.preconditions import given, require_choice, require_shape
from npusim.numerics.quant.number_formats import E2M1, E4M3, FLOAT8, HIFLOAT8, encode
from npusim.numerics.quant.packing import PACKED_SCALES, unpack_scale
from npusim.numerics.quant.products import dequantize, int_matmul
from npusim.numerics.quant.quantiser import quantize, quantize_dynamic
from npusim.ops.limits import limit, page
from npusim.ops.quant.arguments import plain_dtype, plus, times, vector
from npusim.ops.quant.chip_formats import decode, find_format
from npusim.ops.quant.mx import OUTER_BLOCK
from npusim.ops.quant.operands import Factor, check_bias, factor_product, mx_scaled, spread_blocks, unpack_pair
from npusim.ops.registry import operator
from npusim.rules.rule import Rule
from npusim.target.chips import FROM_A2, ONLY_950
from npusim.target.errors import require

_TRANSPOSED = limit(
    "npu_transpose_quant_batchmatmul.operands",
    "takes float8 or HiFloat8: for MX scales only float8_e4m3fn with k a multiple of 64, and for float8 with row and "
    "column scales only k = 512 and n = 128",
    "Permute the operands, and call npu_quant_matmul.",
    proof="sample(npu_transpose_quant_batchmatmul, x1=e4m3(3, 2, <<256|512>>), x2=e4m3(2, <<256|512>>, 128))",
)
_GELU_OPERANDS = limit(
    "npu_quant_matmul_gelu.operands",
    "takes int8 by int8, or int4 by int4",
    "Call npu_quant_matmul, and then gelu.",
    proof="sample(npu_quant_matmul_gelu, x2=<<i32(16, 1)|i8(16, 8)>>)",
)
_NEEDS_NZ = Rule(
    "quant_matmul.needs_nz",
    "`npu_quant_matmul_reduce_sum` and `npu_dual_level_quant_matmul` take `x2` only in FRACTAL_NZ",
    "Set torch.npu.config.allow_internal_format = True, and cast x2 with npu_format_cast(x2, 29).",
    page("npu_quant_matmul_reduce_sum"),
    proof="sample(npu_quant_matmul_reduce_sum, x2=<<i8(2, 32, 32)|nz(i8(2, 32, 32))>>)",
)


def quantize_tokens(values: Tensor, x_scale: Tensor | None, quant_mode: str | None) -> tuple[Tensor, Tensor]:
    """Int8 codes and each row's scale, which is found from the values unless it is given."""
    require_choice("quant_mode", quant_mode, None, "pertoken", "pertensor")
    if x_scale is None:
        require(quant_mode != "pertensor", "x_scale must be given when quant_mode is 'pertensor', but is None")
        return quantize_dynamic(values)
    require_shape("x_scale", x_scale, 1 if quant_mode == "pertensor" else values.shape[0])
    return quantize(values, x_scale[:, None], divide=True), x_scale.expand(values.shape[0])


def _require_nz(x2: Tensor) -> None:
    found = format_of(x2).name
    _NEEDS_NZ.require(found.startswith("FRACTAL_NZ"), f"only support x2's format is nz, but it is {found}")


@operator(
    """npu::npu_quant_matmul_gelu(Tensor x1, Tensor x2, Tensor x1_scale, Tensor x2_scale, *, Tensor? bias=None,
    str? approximate='gelu_erf') -> Tensor""",
    dtypes={"x1_scale": (torch.float32,), "x2_scale": (torch.float32, torch.bfloat16), "bias": (*FLOATS, torch.int32)},
    chips=FROM_A2,
)
def npu_quant_matmul_gelu(
    x1: Tensor, x2: Tensor, x1_scale: Tensor, x2_scale: Tensor, bias: Tensor | None, approximate: str | None
) -> Tensor:
    """The GELU of a scaled product of int8 or int4 matrices."""
    _GELU_OPERANDS.require(
        x1.dtype == x2.dtype and x1.dtype in (torch.int8, torch.int32),
        f"Only A4W4 (int4/int32) or A8W8 (int8) quantization is supported, but x1 is {x1.dtype} and x2 {x2.dtype}",
    )
    require(
        approximate in (None, "gelu_tanh", "gelu_erf"),
        f"approximate must be 'gelu_tanh' or 'gelu_erf', but got: {approximate}",
    )
    values = factor_product(Factor("x1", x1, x1_scale), Factor("x2", x2, x2_scale), bias)
    wide_range = any(factor is not None and factor.dtype == torch.bfloat16 for factor in (x2_scale, bias))
    activated = functional.gelu(values, approximate="tanh" if approximate == "gelu_tanh" else "none")
    return activated.to(torch.bfloat16 if wide_range else torch.float16)


@operator(
    """npu::npu_quant_matmul_reduce_sum(Tensor x1, Tensor x2, *, Tensor? x1_scale=None,
    Tensor? x2_scale=None) -> Tensor""",
    dtypes={"x1": (torch.int8,), "x2": (torch.int8,), "x1_scale": (torch.float32,), "x2_scale": (torch.bfloat16,)},
    shapes="x1[B,M,K] x2[B,K,N] x1_scale[B,M] x2_scale[N]",
    chips=FROM_A2,
)
def npu_quant_matmul_reduce_sum(x1: Tensor, x2: Tensor, x1_scale: Tensor | None, x2_scale: Tensor | None) -> Tensor:
    """Scaled products of int8 matrices, summed over the batch."""
    x1_scale, x2_scale = given("x1_scale", x1_scale), given("x2_scale", x2_scale)
    _require_nz(x2)
    return dequantize(int_matmul(x1, x2), x2_scale, x1_scale[..., None]).sum(0).bfloat16()


@operator(
    """npu::npu_quant_matmul_dequant(Tensor x, Tensor quantized_weight, Tensor weight_scale, *, Tensor? bias=None,
    Tensor? x_scale=None, Tensor? x_offset=None, Tensor? smooth_scale=None, str? quant_mode='pertoken') -> Tensor""",
    shapes="x[M,K+] quantized_weight[N,K] weight_scale[N]",
)
def npu_quant_matmul_dequant(
    x: Tensor,
    quantized_weight: Tensor,
    weight_scale: Tensor,
    x_scale: Tensor | None,
    smooth_scale: Tensor | None,
    quant_mode: str | None,
) -> Tensor:
    """Quantise `x` and multiply by an `[n, k]` weight. An int64 `weight_scale` already includes `x_scale`."""
    values = times(x.float(), vector("smooth_scale", smooth_scale, x.shape[1]))
    codes, x_scale = quantize_tokens(values, x_scale, quant_mode)
    by_row = None if weight_scale.dtype in PACKED_SCALES else x_scale[:, None]
    return dequantize(int_matmul(codes, quantized_weight.t()), unpack_scale(weight_scale), by_row).to(x.dtype)


_ADD_OPTIONS: dict[str, Any] = {
    "dtypes": {"self": (torch.float32,)},
    "chips": ONLY_950,
    "source": page("npu_add_quant_matmul_"),
}


@operator(
    """npu::npu_add_quant_matmul_(Tensor(a!) self, Tensor x1, Tensor x2, Tensor x2_scale, *, Tensor? x1_scale=None,
    int[]? group_sizes=None, int? x1_dtype=None, int? x2_dtype=None, int? x1_scale_dtype=None,
    int? x2_scale_dtype=None) -> Tensor(a!)""",
    in_place=True,
    **_ADD_OPTIONS,
)
@operator(
    """npu::npu_add_quant_matmul(Tensor self, Tensor x1, Tensor x2, Tensor x2_scale, *, Tensor? x1_scale=None,
    int[]? group_sizes=None, int? x1_dtype=None, int? x2_dtype=None, int? x1_scale_dtype=None,
    int? x2_scale_dtype=None) -> Tensor""",
    **_ADD_OPTIONS,
)
def npu_add_quant_matmul(
    self: Tensor,
    x1: Tensor,
    x2: Tensor,
    x2_scale: Tensor,
    x1_scale: Tensor | None,
    group_sizes: list[int] | None,
    x1_dtype: int | None,
    x2_dtype: int | None,
    x1_scale_dtype: int | None,
    x2_scale_dtype: int | None,
) -> Tensor:
    """`self` plus the scaled product of two quantised matrices."""
    left, right = (
        Factor("x1", x1, x1_scale, x1_dtype, x1_scale_dtype),
        Factor("x2", x2, x2_scale, x2_dtype, x2_scale_dtype),
    )
    values = factor_product(left, right, None, group_sizes)
    require_shape("self", self, *values.shape)
    return self + values


@operator(
    """npu::npu_transpose_quant_batchmatmul(Tensor x1, Tensor x2, int dtype, *, Tensor? bias=None,
    Tensor? x1_scale=None, Tensor? x2_scale=None, int[]? group_sizes=None, int[]? perm_x1=None, int[]? perm_x2=None,
    int[]? perm_y=None, int? batch_split_factor=1, int? x1_dtype=None, int? x2_dtype=None) -> Tensor""",
    shapes="x1[_,B,_] x2[B,_,_]",
    chips=ONLY_950,
)
def npu_transpose_quant_batchmatmul(
    x1: Tensor,
    x2: Tensor,
    dtype: int,
    x1_scale: Tensor | None,
    x2_scale: Tensor | None,
    group_sizes: list[int] | None,
    perm_x1: list[int] | None,
    perm_x2: list[int] | None,
    perm_y: list[int] | None,
    x1_dtype: int | None,
    x2_dtype: int | None,
) -> Tensor:
    """A batched product of eight-bit floats.
    `[m, batch, k]` by `[batch, k, n]` gives `[m, batch, n]`. An MX scale is permuted like its matrix.
    """
    require_choice("perm_x1", perm_x1, None, [1, 0, 2])
    require_choice("perm_x2", perm_x2, None, [0, 1, 2], [0, 2, 1])
    require_choice("perm_y", perm_y, None, [1, 0, 2])
    x2_scale, order = given("x2_scale", x2_scale), perm_x2 or [0, 1, 2]
    if x2_scale.dim() == 4:
        x2_scale = x2_scale.permute(*order, 3)
    if x1_scale is not None and x1_scale.dim() == 4:
        x1_scale = x1_scale.transpose(0, 1)
    a, b = Factor("x1", x1.transpose(0, 1), x1_scale, x1_dtype), Factor("x2", x2.permute(order), x2_scale, x2_dtype)
    unpacked = unpack_pair(a, b)
    kinds, (depth, columns) = {a.kind, b.kind}, unpacked[1].shape[1:]
    if b.is_mx:
        fits = kinds == {E4M3} and depth % 64 == 0
    else:
        fits = kinds == {HIFLOAT8} or (kinds <= set(FLOAT8) and (depth, columns) == (512, 128))
    _TRANSPOSED.check(fits, f"{a.kind} for x1 and {b.kind} for x2, with k = {depth} and n = {columns}")
    values = factor_product(a, b, None, group_sizes, unpacked).transpose(0, 1)
    if find_format(dtype) is HIFLOAT8:
        return encode(values, HIFLOAT8)
    return values.to(plain_dtype("dtype", dtype, HALVES))


@operator(
    """npu::npu_dual_level_quant_matmul(Tensor x1, Tensor x2, Tensor x1_level0_scale, Tensor x2_level0_scale,
    Tensor x1_level1_scale, Tensor x2_level1_scale, *, Tensor? bias=None, int output_dtype=15) -> Tensor""",
    shapes="x1[M,K] x2[N,K] x1_level1_scale[M,_,2] x2_level1_scale[N,_,2]",
    chips=ONLY_950,
    source="op-plugin:op_plugin/ops/opapi/DualLevelQuantMatmulKernelNpuOpApi.cpp",
)
def npu_dual_level_quant_matmul(
    x1: Tensor,
    x2: Tensor,
    x1_level0_scale: Tensor,
    x2_level0_scale: Tensor,
    x1_level1_scale: Tensor,
    x2_level1_scale: Tensor,
    bias: Tensor | None,
    output_dtype: int,
) -> Tensor:
    """A product of matrices with both MX scales and a float32 scale for each 512 values.
    Both operands are float4, packed along k: `[m, k / 2]` and `[n, k / 2]`. `x2_level0_scale` is `[k / 512, n]`.
    """
    _require_nz(x2)
    left = mx_scaled("x1_level1_scale", decode(x1, E2M1), x1_level1_scale, -1)
    right = mx_scaled("x2_level1_scale", decode(x2, E2M1), x2_level1_scale, -1).t()
    left = left * spread_blocks("x1_level0_scale", x1_level0_scale, left, (1, OUTER_BLOCK))
    sums = left @ (right * spread_blocks("x2_level0_scale", x2_level0_scale, right, (OUTER_BLOCK, 1)))
    return plus(sums, check_bias(bias, sums)).to(plain_dtype("output_dtype", output_dtype, HALVES))
