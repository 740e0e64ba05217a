"""Grouped products that add to an accumulator: the weight gradients of experts, summed over micro-batches."""

from torch import Tensor

from npusim.numerics.preconditions import require_choice
from npusim.numerics.quant.number_formats import FLOAT8, HIFLOAT8
from npusim.ops.bodies import returning_copy
from npusim.ops.limits import limit
from npusim.ops.matmul.experts import axis_products
from npusim.ops.matmul.grouped import require_mx_code
from npusim.ops.matmul.groups import read_groups
from npusim.ops.quant.operands import Factor
from npusim.ops.registry import operator
from npusim.target.chips import A2_A3
from npusim.target.errors import require

_SHAPES, _QUANT_SHAPES = "x[K,M] weight[K,N] group_list[E]", "x1[M,K] x2[K,N] group_list[E]"
_TOTALS_ONLY = limit(
    "npu_grouped_matmul_add.group_list_type",
    "reads `group_list` as running totals whatever `group_list_type` says, so it must be 0",
    "Pass group_list.cumsum(0).",
    A2_A3,
    "op-plugin:op_plugin/ops/opapi/GroupedMatmulAddNpuOpApi.cpp",
    proof="sample(npu_grouped_matmul_add, group_list=i64([0, 0, 6]), group_list_type=<<1|0>>)",
)


def _products(total: Tensor, x: Factor, whole: Factor, group_list: Tensor, list_type: int | None) -> Tensor:
    require_choice("group_list_type", list_type or 0, 0, 1)
    count = group_list.shape[0]
    products = axis_products(x, whole, read_groups(group_list, list_type, count, x.stored.shape[1]), count)
    require(
        products.numel() == total.numel(),
        f"self must hold the products, of shape {list(products.shape)}, but has shape {list(total.shape)}",
    )
    return products.view(total.shape)


@operator(
    """npu::npu_grouped_matmul_add_(Tensor(a!) self, Tensor x, Tensor weight, Tensor group_list, *,
    bool transpose_x=True, bool transpose_weight=False, int group_type=2, int? group_list_type=0) -> Tensor(a!)""",
    shapes=_SHAPES,
)
def npu_grouped_matmul_add_(
    self: Tensor,
    x: Tensor,
    weight: Tensor,
    group_list: Tensor,
    transpose_x: bool,
    transpose_weight: bool,
    group_type: int,
    group_list_type: int | None,
) -> Tensor:
    """Add to `self`, for each group of rows, that part of `x` transposed times that part of `weight`."""
    require_choice("transpose_x", transpose_x, True)
    require_choice("transpose_weight", transpose_weight, False)
    require_choice("group_type", group_type, 2)
    _TOTALS_ONLY.check(not group_list_type, group_list_type)
    return self.add_(_products(self, Factor("x", x.T), Factor("weight", weight), group_list, group_list_type))


operator(
    """npu::npu_grouped_matmul_add(Tensor self, Tensor x, Tensor weight, Tensor group_list, *, bool transpose_x=True,
    bool transpose_weight=False, int group_type=2, int? group_list_type=0) -> Tensor""",
    writes=("self",),
    shapes=_SHAPES,
)(returning_copy(npu_grouped_matmul_add_))


@operator(
    """npu::npu_add_quant_gmm_(Tensor(a!) self, Tensor x1, Tensor x2, Tensor x2_scale, Tensor group_list, *,
    Tensor? x1_scale=None, int? group_list_type=0, int[]? group_sizes=None, int? x1_dtype=None, int? x2_dtype=None,
    int? x1_scale_dtype=None, int? x2_scale_dtype=None) -> Tensor(a!)""",
    in_place=True,
    shapes=_QUANT_SHAPES,
)
@operator(
    """npu::npu_add_quant_gmm(Tensor self, Tensor x1, Tensor x2, Tensor x2_scale, Tensor group_list, *,
    Tensor? x1_scale=None, int? group_list_type=0, int[]? group_sizes=None, int? x1_dtype=None, int? x2_dtype=None,
    int? x1_scale_dtype=None, int? x2_scale_dtype=None) -> Tensor""",
    shapes=_QUANT_SHAPES,
)
def npu_add_quant_gmm(
    self: Tensor,
    x1: Tensor,
    x2: Tensor,
    x2_scale: Tensor,
    group_list: Tensor,
    x1_scale: Tensor | None,
    group_list_type: int | None,
    group_sizes: list[int] | None,
    x1_dtype: int | None,
    x2_dtype: int | None,
    x1_scale_dtype: int | None,
    x2_scale_dtype: int | None,
) -> Tensor:
    """`self` plus the scaled products of eight-bit floats over each group's stretch of the summed axis."""
    require(group_sizes is None, "group_sizes is not supported currently.")
    require_mx_code(x1_scale_dtype=x1_scale_dtype, x2_scale_dtype=x2_scale_dtype)
    left, right = (
        Factor("x1", x1, x1_scale, x1_dtype, x1_scale_dtype),
        Factor("x2", x2, x2_scale, x2_dtype, x2_scale_dtype),
    )
    for matrix in (left, right):
        require_choice(f"the dtype of {matrix.name}", matrix.kind or matrix.stored.dtype, *FLOAT8, HIFLOAT8)
    return self + _products(self, left, right, group_list, group_list_type)
