"""The operands of quantised matrix products, and the one product that applies their scales."""

import copy
import functools
import math
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass

import torch
from torch import Tensor

from npusim.numerics.preconditions import given, require_absent, require_broadcast, require_choice, require_range
from npusim.numerics.quant.microscaling import MX_BLOCK, apply_mx_scales
from npusim.numerics.quant.number_formats import (
    BYTE_FORMATS,
    E2M1,
    E8M0,
    FLOAT4,
    INT4,
    INT8,
    NumberFormat,
    TypeCode,
    named_type,
)
from npusim.numerics.quant.packing import PACKED_SCALES, packed_dim, truncate_scale, unpack_int4, unpack_scale
from npusim.numerics.quant.products import dequantize, int_matmul, spread
from npusim.numerics.shapes import require_shapes
from npusim.numerics.sizes import ceil_div
from npusim.ops.limits import page
from npusim.ops.quant.arguments import plus, require_batches, require_matrices, vector
from npusim.ops.quant.chip_formats import decode, find_format, number_format
from npusim.rules.proof import Proof
from npusim.rules.rule import Rule
from npusim.target.errors import require

_PACKED_LAYOUT = Rule(
    "quant_matmul.packed_layout",
    "A four-bit weight that is packed along k must be a transposed view of a contiguous `[n, k]` weight",
    "Pass weight.t() without making it contiguous.",
    "op-plugin:op_plugin/ops/opapi/WeightQuantBatchMatmulV2KernelNpuOpApi.cpp",
    proof="sample(npu_weight_quant_batchmatmul[1], weight=i32(8, 8).t()<<.contiguous()|>>)",
)
_MX_NAMED = Rule(
    "quant_matmul.mx_scale_dtype",
    "A product reads bytes as MX scales only if their dtype, or their `*_dtype` argument, is float8_e8m0fnu",
    "Pass torch_npu.float8_e8m0fnu as the scale's dtype argument, or view the scale as torch.float8_e8m0fnu.",
    page("npu_add_quant_matmul_"),
    proof=Proof("sample(npu_add_quant_matmul_, x1_scale_dtype=<<None|torch_npu.float8_e8m0fnu>>)", chip="950"),
)
_FORMATS = (*BYTE_FORMATS, INT4, *FLOAT4)


@dataclass
class Factor:
    """An operand of a product, or a stack of them, as stored. The codes name the formats that torch has no dtype for.

    The names are those of the caller's arguments, for errors. Only a weight has the last four fields.
    """

    name: str
    stored: Tensor
    scale: Tensor | None = None
    code: int | None = None
    scale_code: TypeCode | None = None
    scale_name: str = ""
    _: KW_ONLY
    bias: Tensor | None = None
    offset: Tensor | None = None
    antiquant_scale: Tensor | None = None
    antiquant_offset: Tensor | None = None

    def __post_init__(self) -> None:
        self.scale_name = name = self.scale_name or f"{self.name}_scale"
        if self.scale is not None and (self.is_mx or self.scale_code is not None):
            dtype = self.scale.dtype
            named = dtype if self.scale_code is None else named_type(self.scale_code)
            if self.is_mx and find_format(named) is not E8M0:
                _MX_NAMED.check(False, f"{name} as {named}")
            fitting = (named,) if self.is_mx else PACKED_SCALES if dtype in PACKED_SCALES else (dtype,)
            require_choice(f"the dtype code of {name}", named, *fitting)

    @property
    def is_mx(self) -> bool:
        """No other scale has one byte. Bytes that are not named as MX scales have broken a rule by now."""
        return self.scale is not None and self.scale.itemsize == 1

    @functools.cached_property
    def kind(self) -> NumberFormat | None:
        """None for ordinary floats. An int32 holds eight int4, and a float32 that has scales eight float4."""
        dtype = self.stored.dtype
        code = dtype if self.code is None else named_type(self.code)
        if code == dtype and dtype in (torch.int8, torch.int32):
            return INT8 if dtype == torch.int8 else INT4
        if code == dtype and dtype.is_floating_point and dtype.itemsize > 1:
            is_scaled = self.scale is not None or self.antiquant_scale is not None
            return find_format(E2M1.code) if dtype == torch.float32 and is_scaled else None
        kind = number_format(code, _FORMATS, f"the dtype of {self.name}")
        if kind.per_item == 1 and dtype.itemsize > 1:
            require(False, f"{self.name} must have one-byte elements to hold {kind}, but is {dtype}")
        return kind

    @property
    def packing(self) -> int:
        """How many values an element holds."""
        return 2 * self.stored.itemsize if self.kind and self.kind.per_item > 1 else 1

    def width(self, depth: int) -> int:
        """The columns of a right matrix that sums `depth` values. Four-bit values may be packed along either side."""
        rows, columns = self.stored.shape[-2:]
        if rows == depth:
            return columns * self.packing
        if rows * self.packing != depth:
            require(False, f"The k of x and {self.name} should be equal, but they are {depth} and {rows}")
        return columns

    def unpacked(self, dim: int = -1) -> Tensor:
        """Integers as int8, so that their products can be exact, and narrow floats as float32."""
        if self.kind is None or self.kind is INT8:
            return self.stored.view(torch.int8) if self.kind and self.stored.dtype != torch.int8 else self.stored
        return unpack_int4(self.stored, dim) if self.kind is INT4 else decode(self.stored, self.kind, dim)

    def __copy__(self) -> "Factor":
        """Grouped products copy one for each expert, and `copy`'s own way takes several times as long."""
        other = object.__new__(Factor)
        vars(other).update(vars(self))
        return other

    def moved(self, move: Callable[[Tensor], Tensor], with_scale: bool) -> "Factor":
        other = copy.copy(self)
        other.stored = move(self.stored)
        other.scale = move(self.scale) if with_scale and self.scale is not None else self.scale
        return other

    def for_floats(self) -> "Factor":
        """A weight with the scale and offset that make floats of it. Here uint8 needs no code to be an MX scale."""
        scale = self.antiquant_scale
        code = E8M0.code if scale is not None and scale.dtype == torch.uint8 else None
        return Factor(self.name, self.stored, scale, self.code, code, "antiquant_scale", offset=self.antiquant_offset)


def unpack_quantised(matrix: Factor, depth: int | None = None) -> Tensor:
    """Unpack a left matrix, or with `depth`, the size of the dimension that is summed over, a right one."""
    name, stored = matrix.name, matrix.stored
    require_matrices(name, stored)
    if matrix.kind is None:
        require(False, f"the dtype of {name} must be one of {list(_FORMATS)}, but is {stored.dtype}")
    if depth is None:
        return matrix.unpacked(packed_dim(stored) if matrix.kind in FLOAT4 else -1)
    if stored.shape[-2] == depth:
        return matrix.unpacked()
    matrix.width(depth)
    if 1 not in stored.shape[-2:]:
        complaint = f"The k of x and {name} should be equal, but {name} is not transposed"
        _PACKED_LAYOUT.require(stored.stride(-2) == 1, complaint)
    return matrix.unpacked(-2)


def unpack_pair(x1: Factor, x2: Factor) -> tuple[Tensor, Tensor]:
    left = unpack_quantised(x1)
    right = unpack_quantised(x2, left.shape[-1])
    require_batches(x1.name, left, x2.name, right)
    if left.dtype != right.dtype:
        require(False, f"{x1.name} and {x2.name} must both be integers or floats, but are {x1.kind} and {x2.kind}")
    if x1.scale is not None and x1.is_mx != x2.is_mx:
        require(False, f"{x1.scale_name} and {x2.scale_name} must both be float8_e8m0fnu, or neither")
    return left, right


def product(left: Tensor, right: Tensor) -> Tensor:
    """Exact int32 for integers, and otherwise float32."""
    if left.dtype == right.dtype == torch.int8:
        return int_matmul(left, right)
    return left.float() @ right.float()


def spread_blocks(name: str, table: Tensor, values: Tensor, blocks: tuple[int, int]) -> Tensor:
    """Repeat a table with one entry for each block of a matrix. A block size of 0 is found from the shapes."""
    require_matrices(name, table)
    for dim, asked in zip((-2, -1), blocks):
        size, count = values.shape[dim], table.shape[dim]
        block = asked or (size // count if count and size % count == 0 else 0)
        if (not block or ceil_div(size, block) != count) and (size or count):
            found = f"{name} of shape {list(table.shape)}"
            require(False, f"{found} does not fit {list(values.shape)} in groups of {blocks}")
        table = table if count <= 1 or block == 1 else spread(table, block, size, dim)
    require_broadcast(name, table, values.shape)
    return table


def mx_scaled(name: str, values: Tensor, scale: Tensor, dim: int) -> Tensor:
    """Values times their MX scales along `dim`. Scales of over two dimensions come in pairs."""
    if scale.dim() <= 2:
        blocks = (1, MX_BLOCK) if dim == -1 else (MX_BLOCK, 1)
        return values * spread_blocks(name, decode(scale, E8M0), values, blocks)
    shape = [*values.shape, 2]
    shape[dim - 1] = ceil_div(shape[dim - 1], 2 * MX_BLOCK)
    require_broadcast(name, scale, shape)
    if scale.shape[-1] != 2 or scale.shape[dim - 1] != shape[dim - 1]:
        require(False, f"{name} must have shape {shape}, but has {list(scale.shape)}")
    return apply_mx_scales(values.float(), scale, dim)


def _row_scale(name: str, scale: Tensor | None, sums: Tensor) -> Tensor | None:
    if scale is None:
        return None
    if scale.dim() == 1 and scale.shape[0] == math.prod(sums.shape[:-1]):
        return unpack_scale(scale).reshape(*sums.shape[:-1], 1)
    require_shapes(f"{name}[m|1]|[m,1]", m=sums.shape[-2], **{name: scale})
    return unpack_scale(scale).reshape(scale.shape[0], 1)


def check_bias(bias: Tensor | None, sums: Tensor) -> Tensor | None:
    """A bias is `[n]`, `[1, n]`, or `[batch, 1, n]` for one batch dimension."""
    if bias is not None:
        shapes = "bias[n]|[1,n]|[batch,1,n]" if sums.dim() == 3 else "bias[n]|[1,n]"
        require_shapes(shapes, bias=bias, batch=sums.shape[0], n=sums.shape[-1])
    return bias


def factor_product(
    x1: Factor,
    x2: Factor,
    bias: Tensor | None = None,
    group_sizes: list[int] | None = None,
    unpacked: tuple[Tensor, Tensor] | None = None,
) -> Tensor:
    """The float32 product, with scales for each tensor, row and column, block, or MX block."""
    (left, right), by_row, scale = unpacked or unpack_pair(x1, x2), x1.scale, given(x2.scale_name, x2.scale)
    if group_sizes:
        require(len(group_sizes) == 3, f"group_sizes only support input with three elements, but got {group_sizes}")
        require_range("group_sizes", group_sizes, 0, 65535)
    rows, columns, depth = group_sizes or (0, 0, 0)
    if x2.is_mx:
        fits = max(rows, columns) <= 1 and depth in (0, MX_BLOCK)
        require(fits, f"group_sizes must be [1, 1, 32] for MX scales, but are {group_sizes}")
        left = left if by_row is None else mx_scaled(x1.scale_name, left, by_row, -1)
        sums = product(left, mx_scaled(x2.scale_name, right, scale, -2))
        return plus(sums, check_bias(bias, sums))

    factor = unpack_scale(scale)
    if factor.dim() > 1 and (depth or factor.shape[-2] > 1 or (by_row is not None and by_row.dim() > 1)):
        if by_row is not None and by_row.dim() > 1:
            blocks = (rows, depth if by_row.shape[-1] > 1 else 0)
            left, by_row = left * spread_blocks(x1.scale_name, by_row, left, blocks), None
        sums = product(left, right * spread_blocks(x2.scale_name, factor, right, (depth, columns)))
        return dequantize(sums, None, _row_scale(x1.scale_name, by_row, sums), check_bias(bias, sums))

    if depth and depth < left.shape[-1]:
        require_absent(f"where {x2.scale_name} has one value for a whole column", group_sizes=group_sizes)
    sums = product(left, right)
    by_row, bias = _row_scale(x1.scale_name, by_row, sums), check_bias(bias, sums)
    if scale.dtype in PACKED_SCALES:  # the matrix unit applies this scale itself, after any bias
        sums, bias, factor = plus(sums, bias), None, truncate_scale(factor)
    return dequantize(sums, vector(x2.scale_name, factor, sums.shape[-1]), by_row, bias)
