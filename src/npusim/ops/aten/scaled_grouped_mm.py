"""`torch._scaled_grouped_mm`: the 950's grouped product of float8 matrices, under ATen's name."""

import torch
from torch import Tensor

from npusim.numerics.dtypes import FLOATS
from npusim.numerics.shapes import require_shapes
from npusim.ops.aten.stand_ins import stand_in
from npusim.ops.limits import limit
from npusim.ops.matmul.experts import row_products
from npusim.ops.matmul.groups import read_groups
from npusim.ops.quant.operands import Factor
from npusim.rules.proof import Proof
from npusim.rules.rule import Rule
from npusim.target import machine
from npusim.target.chips import BEFORE_950
from npusim.target.errors import Code, require

_SOURCE = "op-plugin:op_plugin/ops/opapi/ScaledGroupMm{}KernelNpuOpApi.cpp"
_CHIP = Rule(
    "_scaled_grouped_mm.chip",
    "`torch._scaled_grouped_mm` exists only on the 950",
    "Use npu_grouped_matmul with int8 or float16, or target the 950.",
    _SOURCE.format(""),
    BEFORE_950,
    proof=Proof(
        """
            a, b, offs = e4m3(4, 16), e4m3(2, 16, 16).mT, i32([2, 4])
            torch._scaled_grouped_mm(a, b, f32(4), f32(2, 16), offs)
        """,
        chip="<<910B|950>>",
    ),
)
_OUT_DTYPE = limit(
    "_scaled_grouped_mm.out_dtype",
    "on NPU only supports BF16 output type",
    "Leave out_dtype at bfloat16, and cast the result.",
    source=_SOURCE.format(""),
    proof=Proof(
        """
            a, b, offs = e4m3(4, 16), e4m3(2, 16, 16).mT, i32([2, 4])
            torch._scaled_grouped_mm(a, b, f32(4), f32(2, 16), offs, out_dtype=torch.<<float16|bfloat16>>)
        """,
        chip="950",
    ),
)
_OFFSETS = limit(
    "_scaled_grouped_mm.offs_dtype",
    "needs `offs` in int32",
    "Cast it.",
    source=_SOURCE.format(""),
    proof=Proof(
        """
            a, b, offs = e4m3(4, 16), e4m3(2, 16, 16).mT, <<i64|i32>>([2, 4])
            torch._scaled_grouped_mm(a, b, f32(4), f32(2, 16), offs)
        """,
        chip="950",
    ),
)
_ALIGNMENT = limit(
    "_scaled_grouped_mm_v2.alignment",
    "needs K and N to be a multiple of 16",
    "Pad them.",
    source=_SOURCE.format("V2"),
    proof=Proof(
        """
            a, b, offs = e4m3(4, <<24|32>>), e4m3(2, 16, <<24|32>>).mT, i32([2, 4])
            torch._scaled_grouped_mm_v2(a, b, [f32(4)], [1], [], [f32(2, 16)], [1], [], offs)
        """,
        chip="950",
    ),
)


def _operand(side: str, matrix: Tensor, scale: Tensor, mx_ranks: tuple[int, ...]) -> Factor:
    require(matrix.dim() in (2, 3), f"mat_{side} dimension must be 2D or 3D, but is {matrix.dim()}D")
    known = scale.dtype in (torch.float32, torch.float8_e8m0fnu)
    require(known, f"scale_{side} must be float32 or float8_e8m0fnu, but is {scale.dtype}")
    operand = Factor(f"mat_{side}", matrix, scale, scale_name=f"scale_{side}")
    ranks, mode = (mx_ranks, "mx") if operand.is_mx else ((1, 2), "fp8")
    allowed = " or ".join(f"{rank}D" for rank in ranks)
    require(scale.dim() in ranks, f"scale_{side} dimension must be {allowed} for {mode}, but is {scale.dim()}D")
    return operand


@stand_in("_scaled_grouped_mm")
def _scaled_grouped_mm(
    a: Tensor,
    b: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    offs: Tensor | None = None,
    bias: Tensor | None = None,
    scale_result: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    use_fast_accum: bool = False,  # the chip has one way to add, so this changes nothing there either
) -> Tensor:
    _CHIP.broken(f"_scaled_grouped_mm is supported only on the Ascend950 platform, not on {machine.chip().name}")
    x, weight = _operand("a", a, scale_a, (2, 3)), _operand("b", b, scale_b, (2, 3, 4))
    shapes = f"{list(a.shape)} and {list(b.shape)}"
    require(a.shape[-1] == b.shape[-2], f"contraction dimension mismatch between mat_a and mat_b: {shapes}")
    for name, unused in (("bias", bias), ("scale_result", scale_result)):
        require(unused is None, f"NPU _scaled_grouped_mm does not support {name} yet")
    require((offs is not None) == (2 in (a.dim(), b.dim())), "offsets required when using 2D input tensor, only then")
    if offs is not None:
        require(offs.dim() == 1, f"offsets tensor must be 1D, but has shape {list(offs.shape)}")
        _OFFSETS.require(offs.dtype == torch.int32, f"offsets data type must be int32, but is {offs.dtype}")
    _OUT_DTYPE.check(out_dtype in (None, torch.bfloat16), out_dtype)
    advice = f"pass a 2D mat_a and a 3D mat_b, not {shapes}"
    require(b.dim() == 3 and (a.dim() == 2 or len(b) > 1), f"K_SPLIT (group_type=2) is not supported yet: {advice}")
    require(a.dim() == 2, f"the chip groups only the rows of mat_a: {advice}")
    assert offs is not None
    is_quantised = a.dtype not in FLOATS and b.dtype not in FLOATS
    require(is_quantised, f"mat_a and mat_b must be quantised, but are {a.dtype} and {b.dtype}")
    require(scale_a.dtype == scale_b.dtype, f"scale_a is {scale_a.dtype}, but scale_b is {scale_b.dtype}")
    weight.scale = scale_b[None] if weight.is_mx and scale_b.dim() == 3 else scale_b
    scales = "scale_a[m,_,2] scale_b[e,_,_,2]" if weight.is_mx else "scale_a[m] scale_b[e,n]"
    require_shapes(scales, scale_a=scale_a, scale_b=weight.scale, m=len(a), e=len(b), n=b.shape[2])
    return row_products(x, [weight], read_groups(offs.long(), 0, len(b), len(a))).to(out_dtype or torch.bfloat16)


@stand_in("_scaled_grouped_mm_v2")
def _scaled_grouped_mm_v2(
    a: Tensor,
    b: Tensor,
    scale_a: list[Tensor],
    recipe_a: list[int],
    swizzle_a: list[int],
    scale_b: list[Tensor],
    recipe_b: list[int],
    swizzle_b: list[int],
    offs: Tensor | None = None,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    contraction_dim: list[int] | None = None,
    use_fast_accum: bool = False,
) -> Tensor:
    """As on the chip, the dtype of the scales picks the recipe."""
    float8 = {a.dtype, b.dtype} <= {torch.float8_e4m3fn, torch.float8_e5m2}
    is_known = float8 and recipe_a and recipe_b and len(scale_a) == len(scale_b) == 1
    advice = "pass float8 matrices, each with one scale and a recipe"
    require(is_known, f"failed to find valid scaled gemm implementation: {advice}", Code.VALUE, error=ValueError)
    require(not any((*swizzle_a, *swizzle_b)), "the chip takes no swizzled scales: leave swizzle_a and swizzle_b out")
    require(not contraction_dim, f"contraction_dim must be left out, but is {contraction_dim}")
    _ALIGNMENT.check(all(size % 16 == 0 for size in b.shape[-2:]), list(b.shape))
    return _scaled_grouped_mm(a, b, scale_a[0], scale_b[0], offs, bias, None, out_dtype)
