"""Limits of the norms, activations and rotary operators."""

import torch
from torch import Tensor

from npusim.ops.limits import bound, page
from npusim.target.chips import A2_A3, Family
from npusim.target.errors import TILING_FAILED

_P310 = (Family.P310,)
_RMS_PAGE = page("npu_rms_norm", beta=True)
_SWIGLU_PAGE = page("npu_swiglu", beta=True)
_SKIP = "Skip the call for an empty batch."
_MERGE = "Merge the leading dimensions."
_SECTIONS = ([16, 24, 24], [24, 20, 20], [8, 12, 12], [16, 16, 16, 16])


@bound(
    "npu_rms_norm.short_rows",
    "needs rows of at least 32 bytes on the 310P",
    "Write it with plain operators for rows this short.",
    _P310,
    _RMS_PAGE,
    proof="n = <<8|16>>; torch_npu.npu_rms_norm(f16(2, n), f16(n))",
)
def _rows_fill_a_block(self: Tensor) -> bool:
    return self.shape[-1] * self.itemsize >= 32


@bound(
    "npu_rms_norm.mixed_dtypes",
    "needs `gamma` in the dtype of the input on the 910A and the 310P",
    "Cast gamma to the dtype of the input.",
    (Family.GEN1, Family.P310),
    _RMS_PAGE,
    proof="torch_npu.npu_rms_norm(f16(2, 64), <<f32|f16>>(64))",
)
def _gamma_matches(self: Tensor, gamma: Tensor) -> bool:
    return self.dtype == gamma.dtype


@bound(
    "npu_rms_norm.rank",
    "like `npu_swiglu` and `npu_gelu` takes at most 8 dimensions",
    _MERGE,
    source=_RMS_PAGE,
    also="npu_swiglu npu_gelu",
    proof="torch_npu.npu_rms_norm(f16(8).view([1] * <<8|7>> + [8]), f16(8))",
)
def _has_few_dimensions(self: Tensor) -> bool:
    return self.dim() <= 8


@bound(
    "npu_add_rms_norm.rank",
    "and its quantising form take at most 8 dimensions",
    _MERGE,
    also="npu_add_rms_norm_quant",
    proof="x = f16(8).view([1] * <<8|7>> + [8]); torch_npu.npu_add_rms_norm(x, x, f16(8))",
)
def _sum_has_few_dimensions(x1: Tensor) -> bool:
    return x1.dim() <= 8


@bound(
    "npu_add_rms_norm.empty",
    "takes no empty tensor",
    _SKIP,
    doubtful=True,
    proof="x = f16(<<0|1>>, 64); torch_npu.npu_add_rms_norm(x, x, f16(64))",
)
def _sum_is_not_empty(x1: Tensor) -> bool:
    return x1.numel() > 0


@bound(
    "npu_swiglu.empty",
    "takes no empty tensor",
    _SKIP,
    source=_SWIGLU_PAGE,
    doubtful=True,
    proof="torch_npu.npu_swiglu(f16(<<0|1>>, 64))",
)
def _is_not_empty(self: Tensor) -> bool:
    return self.numel() > 0


@bound(
    "npu_add_rms_norm_quant.factor_dtypes",
    "takes float32 scales and int32 zero points with float16, and both in bfloat16 with bfloat16",
    "Cast the scales and the zero points.",
    doubtful=True,
    proof="x = f16(2, 64); torch_npu.npu_add_rms_norm_quant(x, x, f16(64), <<f16|f32>>(64), i32(64))",
)
def _factors_match(x1: Tensor, scales1: Tensor, zero_points1: Tensor | None) -> bool:
    scale, zero = (torch.bfloat16,) * 2 if x1.dtype == torch.bfloat16 else (torch.float32, torch.int32)
    return scales1.dtype == scale and (zero_points1 is None or zero_points1.dtype == zero)


@bound(
    "npu_add_rms_norm_quant.short_rows",
    "needs rows of at least 32 elements on the 310P",
    "Use npu_add_rms_norm and npu_quantize.",
    _P310,
    proof="n = <<16|32>>; torch_npu.npu_add_rms_norm_quant(f16(2, n), f16(2, n), f16(n), f32(n), i32(n))",
)
def _rows_are_long(x1: Tensor) -> bool:
    return x1.shape[-1] >= 32


def _spanned(x: Tensor, table: Tensor) -> list[bool]:
    """Of each leading dimension of `x`, whether the table has a row for each of several places."""
    return [size > 1 for size in table.shape[:-1]] if table.dim() == x.dim() else []


@bound(
    "npu_rotary_mul.broadcast",
    "does not share `r1` and `r2` over the first of four dimensions alone",
    "Expand them over that dimension too.",
    A2_A3,
    proof="r = f16(<<1|2>>, 3, 4, 64); torch_npu.npu_rotary_mul(f16(2, 3, 4, 64), r, r)",
)
def _broadcasts_as_listed(self: Tensor, r1: Tensor) -> bool:
    return self.shape[0] == 1 or _spanned(self, r1) != [False, True, True]


@bound(
    "npu_rotary_mul.interleaved_tables",
    "shares `r1` and `r2` over both batch and heads in the mode `interleave`",
    "Fold the batch into the sequence, or use the mode half.",
    A2_A3,
    doubtful=True,
    proof="r = f16(<<2|1>>, 3, 1, 64); torch_npu.npu_rotary_mul(f16(2, 3, 4, 64), r, r, 'interleave')",
)
def _interleaves_by_position(self: Tensor, r1: Tensor, rotary_mode: str, rotate: Tensor | None) -> bool:
    return rotary_mode != "interleave" or rotate is not None or sum(_spanned(self, r1)) <= 1


@bound(
    "npu_rotary_mul.many_heads",
    "in layout BNSD may fail when B * N is large or D is not aligned: above 1024, or no multiple of 32 bytes",
    "Transpose to BSND, or write it with plain operators.",
    A2_A3,
    "modelscope/ms-swift#9329",
    severity="warning",
    status=TILING_FAILED,
    proof="r = f16(1, 1, 2, 32); torch_npu.npu_rotary_mul(f16(<<40|4>>, 32, 2, 32), r, r)",
)
def _has_few_heads(self: Tensor, r1: Tensor, rotary_mode: str) -> bool:
    is_bnsd = _spanned(self, r1)[1:] == [False, True] and self.shape[1] > 1 and rotary_mode == "half"
    return not is_bnsd or (self.shape[0] * self.shape[1] <= 1024 and self.shape[3] * self.itemsize % 32 == 0)


@bound(
    "npu_mrope.sections",
    f"takes only these as `mrope_section`: {', '.join(map(str, _SECTIONS))}",
    "Gather the cosines and sines yourself, and use npu_rotary_mul.",
    A2_A3,
    proof="""
        q, sections = f16(2, 128), <<[32, 16, 16]|[16, 24, 24]>>
        torch_npu.npu_mrope(i64(3, 2), q, q, f16(8, 128), 128, mrope_section=sections)
    """,
)
def _has_known_sections(mrope_section: list[int] | None) -> bool:
    return not any(mrope_section or ()) or mrope_section in _SECTIONS


@bound(
    "npu_apply_rotary_pos_emb.empty",
    "takes no empty tensor",
    _SKIP,
    source=page("apply_rotary_pos_emb"),
    doubtful=True,
    proof="x = f16(1, <<0|1>>, 1, 64); torch_npu.npu_apply_rotary_pos_emb(x, x.clone(), x.clone(), x.clone())",
)
def _query_is_not_empty(query: Tensor) -> bool:
    return query.numel() > 0
