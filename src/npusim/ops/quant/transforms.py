"""Quantisation that first spreads outliers with a matrix."""

import math

import torch
from torch import Tensor

from npusim.numerics.dtypes import HALVES
from npusim.numerics.preconditions import require_absent, require_choice, require_shape
from npusim.numerics.quant.microscaling import MX_BLOCK, block_maxima, mx_quantize
from npusim.numerics.quant.number_formats import E2M1, FLOAT8, INT4, INT8, INT32
from npusim.numerics.quant.products import spread
from npusim.numerics.quant.quantiser import quantize_dynamic
from npusim.ops.limits import DOCSTRINGS, check_same_dtype, limit, same_dtype, warn_unread
from npusim.ops.quant.arguments import vector
from npusim.ops.quant.chip_formats import number_format
from npusim.ops.registry import operator
from npusim.target.chips import A2_A3, FROM_A2, ONLY_950
from npusim.target.errors import require

_KRONECKER_DTYPES = same_dtype("npu_kronecker_quant", "x", "kronecker_p1", "kronecker_p2", source=DOCSTRINGS)
_ROTATE_DTYPES = same_dtype("npu_rotate_quant", "x", "rotation")
_ROTATE_SHAPES = limit(
    "npu_rotate_quant.shapes",
    "needs a 2-D `x` of width 128 to 16000 and one `rotation` of size 16 to 1024 before the 950",
    "Rotate with torch.matmul, then call npu_dynamic_quant.",
    A2_A3,
    proof="sample(npu_rotate_quant, x=f16(3, <<64|128>>))",
)
_ROTATE_RESULT = limit(
    "npu_rotate_quant.dst_dtype",
    "gives only MX float8 or float4 on the 950",
    "Set dst_dtype to one.",
    ONLY_950,
    proof="sample(npu_rotate_quant[1], alpha=None, dst_dtype=torch.<<int8|float8_e4m3fn>>)",
)


def _product(a: Tensor, b: Tensor) -> Tensor:
    """The matrix unit hands its float32 sums on in the dtype of its operands."""
    return (a.float() @ b.float()).to(a.dtype)


@operator(
    """npu::npu_kronecker_quant(Tensor x, Tensor kronecker_p1, Tensor kronecker_p2, float? clip_ratio=None,
    int? dst_dtype=None, float? dst_type_max=None) -> (Tensor out, Tensor quant_scale)""",
    dtypes={"x": HALVES},
    chips=FROM_A2,
    source=DOCSTRINGS,
    limits="`clip_ratio` is taken only for int4, and `dst_type_max` is read only for float4.",
    shapes="x[_,M+,_+] kronecker_p1[M,M]",
)
def npu_kronecker_quant(
    x: Tensor,
    kronecker_p1: Tensor,
    kronecker_p2: Tensor,
    clip_ratio: float | None,
    dst_dtype: int | None,
    dst_type_max: float | None,
) -> tuple[Tensor, Tensor]:
    """`p1 @ x[i] @ p2` for each token i, as int4 with one scale or as MX float4."""
    kind = number_format(dst_dtype, (INT32, INT4, E2M1), "dst_dtype", default=INT4)
    clip_ratio = 1.0 if clip_ratio is None else clip_ratio
    require(0 < clip_ratio <= 1, f"clip_ratio must lie in (0, 1], but is {clip_ratio}")
    check_same_dtype(_KRONECKER_DTYPES, x, kronecker_p1, kronecker_p2)
    if kind is not E2M1 or kronecker_p2.numel():
        require_shape("kronecker_p2", kronecker_p2, x.shape[2], x.shape[2])
        x = _product(x, kronecker_p2)
    values = _product(kronecker_p1, x)
    if kind is not E2M1:
        warn_unread("for int4", dst_type_max=bool(dst_type_max))
        return quantize_dynamic(values, INT4, (1, 2), highest=INT4.highest / clip_ratio)
    require_absent("unless dst_dtype is int4", clip_ratio=clip_ratio != 1)
    codes, scales = mx_quantize(values.flatten(1), E2M1, scale_alg=2 if dst_type_max else 0, highest=dst_type_max or 0)
    return codes.view(torch.float4_e2m1fn_x2), scales.view(torch.float8_e8m0fnu)


@operator(
    """npu::npu_rotate_quant(Tensor x, Tensor rotation, *, Tensor? alpha=None, int? dst_dtype=None, int? axis=-1,
    str? round_mode="rint", int? scale_alg=0, float? dst_type_max=0.0, bool? transpose_y=False) -> (Tensor, Tensor)""",
    dtypes={"x": HALVES},
    chips=FROM_A2,
    shapes="x[...,_+] rotation[K+,K]|[_,K+,K]",
)
def npu_rotate_quant(
    x: Tensor,
    rotation: Tensor,
    alpha: Tensor | None,
    dst_dtype: int | None,
    axis: int | None,
    round_mode: str | None,
    scale_alg: int | None,
    dst_type_max: float | None,
    transpose_y: bool | None,
) -> tuple[Tensor, Tensor]:
    """Rotate, then quantise by token or by MX block.
    Each run of K values in a row is multiplied by a K by K matrix: one for all runs, or one for each.
    """
    kind = number_format(dst_dtype, (INT8, INT4, E2M1, *FLOAT8), "dst_dtype")
    require(not transpose_y, "the parameter transpose_y only supports False, but is True")
    require_choice("axis", axis, None, -1, x.dim() - 1)
    size, runs = rotation.shape[-1], x.shape[-1] // rotation.shape[-1]
    require(x.shape[-1] % size == 0, f"rotation's size {size} must divide x's last in {list(x.shape)}")
    require_shape("rotation", rotation, *[runs] * (rotation.dim() - 2), size, size)
    check_same_dtype(_ROTATE_DTYPES, x, rotation)
    _ROTATE_RESULT.check(not kind.is_integer, kind)
    fits = x.dim() == rotation.dim() == 2 and 128 <= x.shape[-1] <= 16000 and 16 <= size <= 1024
    _ROTATE_SHAPES.check(fits, f"{list(x.shape)} and {list(rotation.shape)}")
    by_run = x.reshape(math.prod(x.shape[:-1]), runs, size).transpose(0, 1)
    values = _product(by_run, rotation).transpose(0, 1).reshape(x.shape)
    if kind.is_integer:
        require_absent(f"for {kind}", alpha=alpha, scale_alg=bool(scale_alg), dst_type_max=bool(dst_type_max))
        return quantize_dynamic(values, kind, rounding=round_mode)
    if alpha is not None:
        vector("alpha", alpha, 1)
        share = torch.where((alpha > 0) & (alpha < 1), alpha, 1).reshape(())
        bound = spread(block_maxima(values.abs(), MX_BLOCK), MX_BLOCK, x.shape[-1]) * share
        values = values.clamp(-bound, bound)
    codes, scales = mx_quantize(values, kind, rounding=round_mode, scale_alg=scale_alg or 0, highest=dst_type_max or 0)
    return codes, scales.view(torch.float8_e8m0fnu)
