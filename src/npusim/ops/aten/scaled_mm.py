"""`torch._scaled_mm`: the 950's `npu_quant_matmul` of float8 matrices, under ATen's name."""

import torch
from torch import Tensor

from npusim.numerics.dtypes import FLOATS, HALVES, SCALAR_TYPES
from npusim.ops.aten.stand_ins import stand_in
from npusim.ops.limits import limit
from npusim.ops.quant.matmul import npu_quant_matmul
from npusim.rules.proof import Proof
from npusim.rules.rule import Rule
from npusim.target import machine
from npusim.target.chips import BEFORE_950
from npusim.target.errors import require

_SOURCE = "op-plugin:op_plugin/ops/opapi/ScaledMmKernelNpuOpApi.cpp"
_CHIP = Rule(
    "_scaled_mm.chip",
    "`torch._scaled_mm` exists only on the 950",
    "Use npu_quant_matmul with int8, or target the 950.",
    _SOURCE,
    BEFORE_950,
    proof=Proof(
        "torch._scaled_mm(e4m3(16, 32), e4m3(16, 32).t(), f32(), f32(), out_dtype=torch.bfloat16)", chip="<<910B|950>>"
    ),
)
_DTYPES = limit(
    "_scaled_mm.dtypes",
    "takes at most one float8_e5m2 matrix, and a `bias` only in the half dtype of the result",
    "Keep one matrix in float8_e4m3fn. Cast the bias, or add it afterwards.",
    source=_SOURCE,
    proof=Proof(
        "torch._scaled_mm(<<e5m2|e4m3>>(16, 32), e5m2(16, 32).t(), f32(), f32(), out_dtype=torch.bfloat16)", chip="950"
    ),
)
_CODES = {dtype: code for code, dtype in SCALAR_TYPES.items()}


def _require_operand(name: str, matrix: Tensor, scale: Tensor) -> None:
    is_float8 = matrix.dtype in (torch.float8_e4m3fn, torch.float8_e5m2)
    require(is_float8, f"mat_{name} must be float8 type, but is {matrix.dtype}")
    require(matrix.dim() == 2, f"mat_{name} must be a matrix, but has shape {list(matrix.shape)}")
    is_scale = scale.dtype in (torch.float32, torch.float8_e8m0fnu)
    require(is_scale, f"scale_{name} must be float32 or float8_e8m0 type, but is {scale.dtype}")


def _require_bias(bias: Tensor, columns: int, dtype: torch.dtype) -> None:
    require(bias.numel() == columns, f"Bias must be size {columns}, but has {bias.numel()} elements")
    _DTYPES.require(dtype != torch.float32, "Bias is not supported when out_dtype is set to Float32")
    _DTYPES.require(bias.dtype in HALVES, f"Bias must be BFloat16 or Half, but is {bias.dtype}")
    wanted = "Float16" if dtype == torch.float16 else "BFloat16"
    _DTYPES.require(bias.dtype == dtype, f"Bias must be {wanted} to compute such a result, but is {bias.dtype}")


@stand_in("_scaled_mm")
def _scaled_mm(
    a: Tensor,
    b: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    bias: Tensor | None = None,
    scale_result: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    use_fast_accum: bool = False,  # the chip has one way to add, so this changes nothing there either
) -> Tensor:
    _CHIP.broken(f"_scaled_mm is supported only on the Ascend950 platform, not on {machine.chip().name}")
    _require_operand("a", a, scale_a)
    _require_operand("b", b, scale_b)
    has_e4m3 = torch.float8_e4m3fn in (a.dtype, b.dtype)
    _DTYPES.require(has_e4m3, "Multiplication of two Float8_e5m2 matrices is not supported")
    require(a.shape[1] == len(b), f"mat_a and mat_b shapes cannot be multiplied ({list(a.shape)}, {list(b.shape)})")
    require(scale_result is None, "scale_result is not supported currently, as no result is float8")
    require(out_dtype in (None, *FLOATS), f"out_dtype must be Float32, BFloat16, or Float16, but is {out_dtype}")
    if bias is not None:
        _require_bias(bias, b.shape[1], out_dtype or torch.bfloat16)
    if scale_a.numel() in (1, len(a)) and scale_b.numel() in (1, b.shape[1]) and scale_a.dtype == torch.float32:
        scale_a, scale_b = scale_a.flatten(), scale_b.flatten()
    code = None if out_dtype is None else _CODES[out_dtype]
    return npu_quant_matmul(a, b, scale_b, None, scale_a, bias, code, None, None, None, None, None, None)


@stand_in("_scaled_mm_v2")
def _scaled_mm_v2(
    a: Tensor,
    b: Tensor,
    scale_a: list[Tensor],
    recipe_a: list[int],
    swizzle_a: list[int],
    scale_b: list[Tensor],
    recipe_b: list[int],
    swizzle_b: list[int],
    bias: Tensor | None,
    out_dtype: torch.dtype | None,
    contraction_dim: list[int] | None = None,
    use_fast_accum: bool = False,
) -> Tensor:
    """As on the chip, the shapes and dtype of the scales pick the recipe."""
    is_single = len(scale_a) == len(scale_b) == len(recipe_a) == len(recipe_b) == 1
    require(is_single, "Unsupported scaling configuration: give each matrix one scale and one recipe")
    require(not any((*swizzle_a, *swizzle_b)), "the chip takes no swizzled scales: leave swizzle_a and swizzle_b out")
    is_plain = not contraction_dim or [dim % 2 for dim in contraction_dim] == [1, 0]
    require(is_plain, f"contraction_dim must have exactly 2 elements, [1, 0], but is {contraction_dim}")
    return _scaled_mm(a, b, scale_a[0], scale_b[0], bias, None, out_dtype)
