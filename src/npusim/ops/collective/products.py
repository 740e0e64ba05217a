"""The matrix product that one rank contributes, quantised or not."""

from dataclasses import replace

import torch
from torch import Tensor

from npusim.numerics.dtypes import FLOATS
from npusim.numerics.preconditions import require_absent
from npusim.numerics.quant.products import dequantize
from npusim.ops.quant.arguments import along, plus, vector
from npusim.ops.quant.operands import Factor, check_bias, factor_product, product, unpack_pair
from npusim.target.errors import require


def multiply(x1: Factor, x2: Factor, bias: Tensor | None = None, group_sizes: list[int] | None = None) -> Tensor:
    """The float32 product of two matrices, with their scales and the bias."""
    if x1.stored.dtype in FLOATS:
        scales = {x1.scale_name: x1.scale, x2.scale_name: x2.scale, "group_sizes": any(group_sizes or ())}
        require_absent(f"when {x1.name} is {x1.stored.dtype}", **scales)
        return _plain_product(x1, x2, bias)
    left, right = unpacked = unpack_pair(x1, x2)
    by_row, by_column, rows, columns = x1.scale, x2.scale, left.shape[0], right.shape[1]
    if by_column is not None and not x2.is_mx and _is_line(by_row, (rows, 1)) and _is_line(by_column, (1, columns)):
        by_row, by_column = None if by_row is None else by_row.flatten(), by_column.flatten()
        if bias is not None and left.is_floating_point():  # unlike an int8 product, this one takes its bias first
            sums = product(left, right)
            sums = plus(sums, check_bias(bias, sums))
            return dequantize(sums, vector(x2.scale_name, by_column, columns), along(x1.scale_name, by_row, sums, 0))
    return factor_product(replace(x1, scale=by_row), replace(x2, scale=by_column), bias, group_sizes, unpacked)


def _is_line(scale: Tensor | None, shape: tuple[int, int]) -> bool:
    return scale is None or scale.dim() == 1 or scale.shape == shape


def _plain_product(x1: Factor, x2: Factor, bias: Tensor | None) -> Tensor:
    left, right, names = x1.stored, x2.stored, f"{x1.name} and {x2.name}"
    is_plain = left.dtype == right.dtype and x1.kind is x2.kind is None
    require(is_plain, f"{names} must have one dtype, but have {x1.kind or left.dtype} and {x2.kind or right.dtype}")
    if left.shape[1] != right.shape[0]:
        depths = f"{left.shape[1]} and {right.shape[0]} in {names}"
        require(False, f"The K-axis in the two inputs of Matmul must be equal, but is {depths}")
    sums = torch.mm(left.float(), right.float())
    return plus(sums, check_bias(bias, sums))
