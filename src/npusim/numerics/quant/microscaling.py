"""MX block scaling: each block of values shares one power of two, stored as float8_e8m0fnu in a uint8 tensor.

Scales come in pairs: values of shape `[..., n, ...]` in blocks of 32 have scales `[..., ceil(n / 64), ..., 2]`.
"""

import math

import torch

from npusim.numerics.preconditions import has_values, require_absent
from npusim.numerics.quant.number_formats import E2M1, E8M0, FLOAT4, FLOAT8, NumberFormat, encode, values_of
from npusim.numerics.quant.products import spread
from npusim.numerics.sizes import ceil_div
from npusim.target.errors import require

MX_FORMATS = (*FLOAT8, *FLOAT4)
MX_BLOCK = 32
_MANTISSA = (1 << 23) - 1


def _moved(tensor: torch.Tensor, source: int, destination: int) -> torch.Tensor:
    """Most blocks lie along the last dimension, and idle views would be much of a small call."""
    return tensor if (source - destination) % tensor.dim() == 0 else tensor.movedim(source, destination)


def _in_blocks(values: torch.Tensor, block: int, dim: int) -> torch.Tensor:
    """`dim` moved to the end as `[count, block]`, padded with zeros."""
    rows = _moved(values, dim, -1)
    count = ceil_div(rows.shape[-1], block)
    if missing := count * block - rows.shape[-1]:  # `pad` takes no symbolic size
        rows = torch.cat((rows, rows.new_zeros(*rows.shape[:-1], missing)), -1)
    return rows.unflatten(-1, (count, block))


def block_maxima(sizes: torch.Tensor, block: int, dim: int = -1) -> torch.Tensor:
    """The largest of each `block` magnitudes along `dim`; the last block may be short."""
    if has_values(sizes) and 0 < sizes.shape[dim] < block:  # padding to a huge block would cost memory
        block = sizes.shape[dim]
    return _in_blocks(sizes, block, dim).amax(-1).movedim(-1, dim)


def shared_exponents(
    maxima: torch.Tensor, kind: NumberFormat, scale_alg: int = 0, highest: float = 0.0
) -> torch.Tensor:
    """The e8m0 code for blocks with these float32 maxima.

    Algorithm 0, from the OCP specification, aligns exponents and lets the largest values saturate. Algorithms 1
    (float8) and 2 (float4_e2m1) take the least power of two that brings the maximum within `highest`.
    """
    algorithms = [0, 1] if kind in FLOAT8 else [0, 2] if kind is E2M1 else [0]
    require(scale_alg in algorithms, f"scale_alg must be one of {algorithms} for {kind}, but is {scale_alg}")
    require_absent("unless scale_alg is 2", dst_type_max=highest != 0 and scale_alg != 2)
    require(highest == 0 or 6 <= highest <= 12, f"dst_type_max must be 0 or from 6 to 12, but is {highest}")
    if scale_alg == 0:
        codes = (maxima.view(torch.int32) >> 23) - math.floor(math.log2(kind.highest))
    else:
        bits = (maxima / (highest or kind.highest)).view(torch.int32)
        codes = (bits >> 23) + (bits & _MANTISSA > torch.where(bits > _MANTISSA, 0, 1 << 22))
    return torch.where(maxima < math.inf, codes.clamp_(0, 254), 255).to(torch.uint8)


def pair_scales(codes: torch.Tensor, dim: int = -1) -> torch.Tensor:
    """Pad `dim` with zeros to an even length, and move each pair of neighbours to a new last dimension."""
    return _moved(_in_blocks(codes, 2, dim), -2, dim % codes.dim()).contiguous()


def unpair_scales(scales: torch.Tensor, dim: int = -1) -> torch.Tensor:
    """The inverse of `pair_scales`, padding included. `dim` counts the dimensions of the values."""
    dim %= scales.dim() - 1
    return scales.movedim(-1, dim + 1).flatten(dim, dim + 1)


def mx_quantize(
    x: torch.Tensor,
    kind: NumberFormat,
    dim: int = -1,
    *,
    block: int = MX_BLOCK,
    rounding: str | None = None,
    scale_alg: int = 0,
    highest: float = 0.0,
    least_maximum: float = 0.0,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns codes (float4 packed along the last dimension, whatever `dim` is) and paired uint8 scales."""
    blocks = _in_blocks(x, block, dim)
    work = blocks.to(torch.float32, copy=True)  # the one large temporary
    codes = shared_exponents(work.abs_().amax(-1).clamp_(min=least_maximum), kind, scale_alg, highest)
    work.copy_(blocks).div_(values_of(codes, E8M0)[..., None]).clamp_(kind.lowest, kind.highest)
    scaled = _moved(work.flatten(-2).narrow(-1, 0, x.shape[dim]), -1, dim)
    return encode(scaled, kind, rounding, saturate=False), pair_scales(_moved(codes, -1, dim), dim)


def apply_mx_scales(values: torch.Tensor, scales: torch.Tensor, dim: int = -1, block: int = MX_BLOCK) -> torch.Tensor:
    """Decoded `values` times their paired scales along `dim`. Other dimensions broadcast."""
    dim = dim - values.dim() if dim >= 0 else dim
    pairs = ceil_div(values.shape[dim], 2 * block)
    require(
        scales.dim() > -dim and scales.shape[-1] == 2 and scales.shape[dim - 1] == pairs,
        f"MX scales for values of shape {list(values.shape)} must have size {pairs} in dimension {dim - 1} "
        f"and 2 in the last, but have shape {list(scales.shape)}",
    )
    return values * spread(unpair_scales(values_of(scales, E8M0), dim), block, values.shape[dim], dim)
