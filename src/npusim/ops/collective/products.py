"""The matrix product that one rank contributes, quantised or not."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from npusim.numerics.dtypes import FLOATS
from npusim.numerics.preconditions import given, require_rank
from npusim.numerics.quant.products import dequantize
from npusim.ops.quant.arguments import along, plus, vector
from npusim.ops.quant.operands import check_bias, is_mx, operand, product, scaled_product
from npusim.target.errors import require


class Matrix(NamedTuple):
    """An operand as it is stored. The codes name the formats that torch has no dtype for."""

    values: Tensor
    scale: Tensor | None = None
    code: int | None = None
    scale_code: int | None = None

    @property
    def is_mx(self) -> bool:
        return is_mx(self.scale, self.scale_code)

    def moved(self, move: Callable[[Tensor], Tensor], with_scale: bool) -> "Matrix":
        scale = move(self.scale) if with_scale and self.scale is not None else self.scale
        return self._replace(values=move(self.values), scale=scale)


def require_two_matrices(x1: Tensor, x2: Tensor) -> None:
    require_rank("x1", x1, 2)
    require_rank("x2", x2, 2)


def multiply(x1: Matrix, x2: Matrix, bias: Tensor | None = None, group_sizes: list[int] | None = None) -> Tensor:
    """The float32 product of two matrices, with their scales and the bias."""
    if x1.values.dtype in FLOATS:
        require(x1.scale is None and x2.scale is None, f"scales need quantised inputs, but x1 is {x1.values.dtype}")
        return _plain_product(x1.values, x2.values, bias)
    left = operand("x1", x1.values, x1.code)
    right = operand("x2", x2.values, x2.code, depth=left.values.shape[-1])
    require(
        left.kind.is_integer == right.kind.is_integer,
        f"x1 and x2 must both be integers or floats, but are {left.kind} and {right.kind}",
    )
    by_row, by_column = x1.scale, given("the scale of x2", x2.scale, f"for {right.kind} inputs")
    require(x1.scale is None or x1.is_mx == x2.is_mx, "the scales must both be float8_e8m0fnu, or neither")
    rows, columns = left.values.shape[0], right.values.shape[1]
    if not x2.is_mx and _is_line(by_row, (rows, 1)) and _is_line(by_column, (1, columns)):
        by_row, by_column = None if by_row is None else by_row.flatten(), by_column.flatten()
        if bias is not None and not left.kind.is_integer:  # unlike an int8 product, this one takes its bias first
            sums = product(left.values, right.values)
            sums = plus(sums, check_bias(bias, sums))
            return dequantize(sums, vector("the scale of x2", by_column, columns), along("x1_scale", by_row, sums, 0))
    return scaled_product(left.values, right.values, by_row, by_column, bias, group_sizes, x2.is_mx)


def _is_line(scale: Tensor | None, shape: tuple[int, int]) -> bool:
    return scale is None or scale.dim() == 1 or scale.shape == shape


def _plain_product(x1: Tensor, x2: Tensor, bias: Tensor | None) -> Tensor:
    require(x1.dtype == x2.dtype, f"x1 and x2 must have one dtype, but have {x1.dtype} and {x2.dtype}")
    if x1.shape[1] != x2.shape[0]:
        require(False, f"The K-axis in the two inputs of Matmul must be equal, but is {x1.shape[1]} and {x2.shape[0]}")
    sums = torch.mm(x1.float(), x2.float())
    return plus(sums, check_bias(bias, sums))
