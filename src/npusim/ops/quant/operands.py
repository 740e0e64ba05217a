"""The operands of quantised matrix products, and the one product that applies their scales."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from npusim.numerics.preconditions import has_values, require_broadcast
from npusim.numerics.quant.microscaling import MX_BLOCK, apply_mx_scales
from npusim.numerics.quant.number_formats import BYTE_FORMATS, E2M1, E8M0, FLOAT4, INT4, INT8, NumberFormat
from npusim.numerics.quant.packing import PACKED_SCALES, packed_dim, truncate_scale, unpack_int4, unpack_scale
from npusim.numerics.quant.products import dequantize, int_matmul, spread
from npusim.numerics.sizes import ceil_div
from npusim.ops.quant.arguments import plus, require_matrices, vector
from npusim.ops.quant.chip_formats import decode, find_format, number_format
from npusim.rules.rule import Rule
from npusim.target.errors import require

_PACKED_LAYOUT = Rule(
    "quant_matmul.packed_layout",
    "A four-bit weight that is packed along k must be a transposed view of a contiguous `[n, k]` weight",
    "Pass weight.t() without making it contiguous.",
    "op-plugin:op_plugin/ops/opapi/WeightQuantBatchMatmulV2KernelNpuOpApi.cpp",
)
_CARRIERS = {torch.int32: INT4, torch.float32: E2M1}  # these hold eight four-bit values to an element


@dataclass
class Operand:
    """Integers as int8, so that their products can be exact, and the other formats as float32."""

    values: Tensor
    kind: NumberFormat


def operand(name: str, stored: Tensor, code: int | None = None, depth: int | None = None) -> Operand:
    """Unpack a left matrix, or with `depth`, the size of the dimension that is summed over, a right one."""
    require_matrices(name, stored)
    if code is None:
        code = _CARRIERS[stored.dtype].code if stored.dtype in _CARRIERS else stored.dtype  # type: ignore[assignment]
    kind = number_format(code, (*BYTE_FORMATS, INT4, *FLOAT4), f"the dtype of {name}")
    if depth is None:
        dim = packed_dim(stored) if kind in FLOAT4 else -1
    else:
        dim = -2 if kind.per_item > 1 and stored.shape[-2] * 2 * stored.itemsize == depth else -1
        if dim == -2 and has_values(stored) and 1 not in stored.shape[-2:]:
            _PACKED_LAYOUT.require(
                stored.stride(-2) == 1, f"The k of x and {name} should be equal, but {name} is not transposed"
            )
    if kind is INT8:
        require(stored.itemsize == 1, f"{name} must have one-byte elements to hold int8")
        values = stored if stored.dtype == torch.int8 else stored.view(torch.int8)
    else:
        values = unpack_int4(stored, dim) if kind is INT4 else decode(stored, kind, dim)
    if depth is not None and values.shape[-2] != depth:
        require(False, f"The k of x and {name} should be equal, but they are {depth} and {values.shape[-2]}")
    return Operand(values, kind)


def is_mx(scale: Tensor | None, code: int | None = None) -> bool:
    return scale is not None and find_format(scale.dtype if code is None else code) is E8M0


def product(left: Tensor, right: Tensor) -> Tensor:
    """Exact int32 for integers, and otherwise float32."""
    if left.dtype == right.dtype == torch.int8:
        return int_matmul(left, right)
    return left.float() @ right.float()


def spread_blocks(name: str, table: Tensor, values: Tensor, blocks: tuple[int, int]) -> Tensor:
    """Repeat a table with one entry for each block of a matrix. A block size of 0 is found from the shapes."""
    require_matrices(name, table)
    for dim, given in zip((-2, -1), blocks):
        size, count = values.shape[dim], table.shape[dim]
        block = given or (size // count if count and size % count == 0 else 0)
        if not block or ceil_div(size, block) != count:
            require(
                False, f"{name} of shape {list(table.shape)} does not fit {list(values.shape)} in groups of {blocks}"
            )
        table = table if count == 1 or block == 1 else spread(table, block, size, dim)
    require_broadcast(name, table, values.shape)
    return table


def _mx_scaled(name: str, values: Tensor, scale: Tensor, dim: int) -> Tensor:
    if scale.dim() > 2:
        return apply_mx_scales(values.float(), scale, dim)
    return values * spread_blocks(name, decode(scale, E8M0), values, (1, MX_BLOCK) if dim == -1 else (MX_BLOCK, 1))


def _row_scale(scale: Tensor | None, sums: Tensor) -> Tensor | None:
    if scale is None:
        return None
    rows = sums.shape[-2]
    if scale.dim() == 1 and scale.shape[0] == math.prod(sums.shape[:-1]):
        return scale.reshape(*sums.shape[:-1], 1)
    if not (scale.shape == (rows,) or scale.shape == (1,) or scale.shape == (rows, 1)):
        require(False, f"the scale of x1 must have shape [{rows}] or [1], but has {list(scale.shape)}")
    return scale.reshape(-1, 1)


def check_bias(bias: Tensor | None, sums: Tensor) -> Tensor | None:
    """A bias is `[n]`, `[1, n]`, or `[batch, 1, n]` for one batch dimension."""
    if bias is not None:
        columns = sums.shape[-1]
        shapes = [(columns,), (1, columns), *([(sums.shape[0], 1, columns)] if sums.dim() == 3 else [])]
        if not any(len(shape) == bias.dim() and bias.shape == shape for shape in shapes):
            require(False, f"bias must have one of the shapes {list(map(list, shapes))}, but has {list(bias.shape)}")
    return bias


def scaled_product(
    left: Tensor,
    right: Tensor,
    left_scale: Tensor | None,
    right_scale: Tensor,
    bias: Tensor | None = None,
    group_sizes: list[int] | None = None,
    mx: bool = False,
) -> Tensor:
    """The float32 product of unpacked operands, with scales for each tensor, row and column, block, or MX block."""
    if group_sizes:
        require(len(group_sizes) == 3, f"group_sizes only support input with three elements, but got {group_sizes}")
        require(
            min(group_sizes) >= 0 and max(group_sizes) <= 65535,
            f"group_sizes must conform to range [0, 65535], but are {group_sizes}",
        )
    rows, columns, depth = group_sizes or (0, 0, 0)
    if mx:
        require(
            max(rows, columns) <= 1 and depth in (0, MX_BLOCK),
            f"group_sizes must be [1, 1, 32] for MX scales, but are {group_sizes}",
        )
        left = left if left_scale is None else _mx_scaled("the scale of x1", left, left_scale, -1)
        sums = product(left, _mx_scaled("the scale of x2", right, right_scale, -2))
        return plus(sums, check_bias(bias, sums))

    packed, factor = right_scale.dtype in PACKED_SCALES, unpack_scale(right_scale)
    if factor.dim() > 1 and (depth or factor.shape[-2] > 1 or (left_scale is not None and left_scale.dim() > 1)):
        if left_scale is not None and left_scale.dim() > 1:
            blocks = (rows, depth if left_scale.shape[-1] > 1 else 0)
            left, left_scale = left * spread_blocks("the scale of x1", left_scale, left, blocks), None
        sums = product(left, right * spread_blocks("the scale of x2", factor, right, (depth, columns)))
        return dequantize(sums, None, _row_scale(left_scale, sums), check_bias(bias, sums))

    sums = product(left, right)
    by_row, bias = _row_scale(None if left_scale is None else unpack_scale(left_scale), sums), check_bias(bias, sums)
    if packed:  # the matrix unit applies this scale itself, after any bias
        sums, bias, factor = plus(sums, bias), None, truncate_scale(factor)
    return dequantize(sums, vector("the scale of x2", factor, sums.shape[-1]), by_row, bias)
