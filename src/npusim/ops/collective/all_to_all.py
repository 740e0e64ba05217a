"""Products with an all-to-all before or after them, which trades a split of rows for a split of columns."""

import torch
from torch import Tensor

from npusim.hccl.communicator import Communicator
from npusim.numerics.dtypes import FLOATS, HALVES
from npusim.numerics.preconditions import require_absent, require_choice
from npusim.numerics.quant.number_formats import E5M2, FLOAT8, INT8
from npusim.numerics.quant.quantiser import quantize_dynamic
from npusim.numerics.shapes import require_shapes
from npusim.ops.collective import groups
from npusim.ops.collective.groups import check_group_size, find_group, kernel_file
from npusim.ops.collective.products import multiply
from npusim.ops.quant.arguments import plain_dtype, times, vector
from npusim.ops.quant.chip_formats import find_format, number_format
from npusim.ops.quant.operands import Factor
from npusim.ops.registry import operator
from npusim.rules.proof import Proof
from npusim.target import machine
from npusim.target.chips import FROM_A2, Family
from npusim.target.errors import require

_SIZES = groups.group_sizes(
    "all_to_all_mm.world_size",
    "the all-to-all products",
    (2, 4, 8, 16),
    kernel_file("AlltoAllMatmulKernelNpuOpApi"),
    proof=Proof(
        """
            size = dist.get_world_size()
            torch_npu.npu_all_to_all_matmul(f16(6, 8), f16(8 * size, 6), hcom, size)
        """,
        ranks="<<3|2>>",
    ),
)
_QUANT_CHIPS = (Family.A2, Family.A5)
_PER_CHANNEL, _PER_TOKEN, _MX, _DYNAMIC = 2, 3, 6, 7
_UNDEFINED = -1
_MATRICES = "x1[_,_] x2[_,_]"


def _checked_group(x1: Tensor, hcom: str, world_size: int, comm_mode: str | None) -> Communicator:
    check_group_size(_SIZES, world_size)
    return find_group(hcom, world_size, x1, comm_mode)


def _traded(group: Communicator, parts: Tensor, name: str) -> Tensor:
    """Send `parts[r]` to rank r, and stack what arrives."""
    return group.all_to_all(parts, [1] * group.size, [1] * group.size, name)


def _rows_for_columns(group: Communicator, rows: Tensor, name: str) -> Tensor:
    """`[m, h, ...]` on each rank becomes `[m / ranks, h * ranks, ...]`."""
    if rows.shape[0] % group.size:
        require(False, f"The x1 first-axis should be divisible by world_size {group.size}, but is {rows.shape[0]}")
    parts = rows.unflatten(0, (group.size, rows.shape[0] // group.size))
    return _traded(group, parts, name).transpose(0, 1).flatten(1, 2)


def _columns_for_rows(group: Communicator, matrix: Tensor, name: str) -> Tensor:
    """`[m, n]` on each rank becomes `[m * ranks, n / ranks]`."""
    if matrix.shape[1] % group.size:
        require(False, f"The x2 second-axis should be divisible by world_size {group.size}, but is {matrix.shape[1]}")
    parts = matrix.unflatten(1, (group.size, matrix.shape[1] // group.size)).transpose(0, 1)
    return _traded(group, parts.contiguous(), name).flatten(0, 1)


def _quant_dtype(y_dtype: int | None, common_quant_mode: int | None, comm_quant_dtype: int | None) -> torch.dtype:
    require_choice("common_quant_mode", common_quant_mode, None, 0)
    require_choice("comm_quant_dtype", comm_quant_dtype, None, _UNDEFINED)
    return torch.float32 if y_dtype in (None, _UNDEFINED) else plain_dtype("y_dtype", y_dtype, FLOATS)


def _require_modes(x2: Factor, x1_mode: int, x2_mode: int | None, *x1_modes: int) -> None:
    require_choice("x1_quant_mode", x1_mode, *((_MX,) if x2.is_mx else x1_modes))
    require_choice("x2_quant_mode", _PER_CHANNEL if x2_mode is None else x2_mode, _MX if x2.is_mx else _PER_CHANNEL)


@operator(
    """npu::npu_all_to_all_matmul(Tensor x1, Tensor x2, str hcom, int world_size, Tensor? bias=None,
    int[]? all2all_axes=None, bool all2all_out_flag=True, str? comm_mode=None) -> (Tensor, Tensor)""",
    dtypes={"x1": HALVES},
    shapes=_MATRICES,
    chips=FROM_A2,
)
def npu_all_to_all_matmul(
    x1: Tensor,
    x2: Tensor,
    hcom: str,
    world_size: int,
    bias: Tensor | None,
    all2all_axes: list[int] | None,
    all2all_out_flag: bool,
    comm_mode: str | None,
) -> tuple[Tensor, Tensor | None]:
    """Trade `[m, h]` for `[m / ranks, h * ranks]`, then multiply. Also returns the traded matrix."""
    require_choice("all2all_axes", all2all_axes, None, [], [-2, -1])
    left = _rows_for_columns(_checked_group(x1, hcom, world_size, comm_mode), x1, "npu_all_to_all_matmul")
    return multiply(Factor("x1", left), Factor("x2", x2), bias).to(x1.dtype), left if all2all_out_flag else None


@operator(
    """npu::npu_matmul_all_to_all(Tensor x1, Tensor x2, str hcom, int world_size, Tensor? bias=None,
    int[]? all2all_axes=None, str? comm_mode=None) -> Tensor""",
    dtypes={"x1": HALVES},
    shapes=_MATRICES,
    chips=FROM_A2,
)
def npu_matmul_all_to_all(
    x1: Tensor,
    x2: Tensor,
    hcom: str,
    world_size: int,
    bias: Tensor | None,
    all2all_axes: list[int] | None,
    comm_mode: str | None,
) -> Tensor:
    """Multiply, then trade `[m, n]` for `[m * ranks, n / ranks]`."""
    require_choice("all2all_axes", all2all_axes, None, [], [-1, -2])
    group = _checked_group(x1, hcom, world_size, comm_mode)
    product = multiply(Factor("x1", x1), Factor("x2", x2), bias)
    return _columns_for_rows(group, product.to(x1.dtype), "npu_matmul_all_to_all")


@operator(
    """npu::npu_all_to_all_quant_matmul(Tensor x1, Tensor x2, str hcom, int world_size, *, bool all2all_out_flag=True,
    Tensor? bias=None, Tensor? x1_scale=None, Tensor? x2_scale=None, Tensor? common_scale=None, Tensor? x1_offset=None,
    Tensor? x2_offset=None, int? x1_quant_mode=None, int? x2_quant_mode=None, int? common_quant_mode=None,
    int[]? group_sizes=None, int[]? all2all_axes=None, int? comm_quant_dtype=None, int? x1_quant_dtype=None,
    int? x1_dtype=None, int? x2_dtype=None, int? x1_scale_dtype=None, int? x2_scale_dtype=None,
    int? output_scale_dtype=None, int? comm_scale_dtype=None, int? y_dtype=None,
    str? comm_mode=None) -> (Tensor, Tensor)""",
    shapes=_MATRICES,
    limits="`x1_quant_mode` must be 6 (MX) or 7 (dynamic), and in mode 7 the weight has eight bits. "
    "Only mode 7 reads `x1_quant_dtype`.",
)
def npu_all_to_all_quant_matmul(
    x1: Tensor,
    x2: Tensor,
    hcom: str,
    world_size: int,
    all2all_out_flag: bool,
    bias: Tensor | None,
    x1_scale: Tensor | None,
    x2_scale: Tensor | None,
    x1_quant_mode: int | None,
    x2_quant_mode: int | None,
    common_quant_mode: int | None,
    group_sizes: list[int] | None,
    all2all_axes: list[int] | None,
    comm_quant_dtype: int | None,
    x1_quant_dtype: int | None,
    x1_dtype: int | None,
    x2_dtype: int | None,
    x1_scale_dtype: int | None,
    x2_scale_dtype: int | None,
    y_dtype: int | None,
    comm_mode: str | None,
) -> tuple[Tensor, Tensor | None]:
    """`npu_all_to_all_matmul` with MX operands, or quantising each traded row; `x1_scale` then smooths its columns."""
    require_choice("all2all_axes", all2all_axes, None, [], [-2, -1])
    left = Factor("x1", x1, x1_scale, x1_dtype, x1_scale_dtype)
    right = Factor("x2", x2, x2_scale, x2_dtype, x2_scale_dtype)
    _require_modes(right, _DYNAMIC if x1_quant_mode is None else x1_quant_mode, x2_quant_mode, _DYNAMIC)
    dtype = _quant_dtype(y_dtype, common_quant_mode, comm_quant_dtype)
    require(right.is_mx or x1.dtype in HALVES, f"dynamic quantisation needs a half x1, but it is {x1.dtype}")
    require(right.is_mx or x2.itemsize == 1, f"dynamic quantisation needs an eight-bit x2, but it is {x2.dtype}")
    require_shapes("x1[M,_] x1_scale[M,_,2]|[M,_]" if right.is_mx else "x1[_,_+]", x1=x1, x1_scale=x1_scale)
    group = _checked_group(x1, hcom, world_size, comm_mode)
    left = traded = left.moved(lambda rows: _rows_for_columns(group, rows, "npu_all_to_all_quant_matmul"), right.is_mx)
    if right.is_mx:
        is_other = x1_quant_dtype not in (None, _UNDEFINED) and find_format(x1_quant_dtype) is not left.kind
        require_absent("with MX operands", x1_quant_dtype=is_other)
    else:
        kinds = FLOAT8 if machine.chip().family is Family.A5 else (INT8,)
        kind = number_format(x1_quant_dtype, kinds, "x1_quant_dtype", default=E5M2 if E5M2 in kinds else INT8)
        smoothed = times(left.stored.float(), vector("x1_scale", x1_scale, left.stored.shape[1]))
        left = Factor("x1", *quantize_dynamic(smoothed, kind))
    return multiply(left, right, bias, group_sizes).to(dtype), traded.stored if all2all_out_flag else None


@operator(
    """npu::npu_quant_matmul_all_to_all(Tensor x1, Tensor x2, str hcom, int world_size, Tensor? bias=None,
    Tensor? x1_scale=None, Tensor? x2_scale=None, Tensor? common_scale=None, Tensor? x1_offset=None,
    Tensor? x2_offset=None, int? x1_quant_mode=None, int? x2_quant_mode=None, int? common_quant_mode=None,
    int[]? group_sizes=None, int[]? all2all_axes=None, int? comm_quant_dtype=None, int? x1_dtype=None,
    int? x2_dtype=None, int? x1_scale_dtype=None, int? x2_scale_dtype=None, int? output_scale_dtype=None,
    int? comm_scale_dtype=None, int? y_dtype=None, str? comm_mode=None) -> Tensor""",
    shapes=_MATRICES,
)
def npu_quant_matmul_all_to_all(
    x1: Tensor,
    x2: Tensor,
    hcom: str,
    world_size: int,
    bias: Tensor | None,
    x1_scale: Tensor | None,
    x2_scale: Tensor | None,
    x1_quant_mode: int | None,
    x2_quant_mode: int | None,
    common_quant_mode: int | None,
    group_sizes: list[int] | None,
    all2all_axes: list[int] | None,
    comm_quant_dtype: int | None,
    x1_dtype: int | None,
    x2_dtype: int | None,
    x1_scale_dtype: int | None,
    x2_scale_dtype: int | None,
    y_dtype: int | None,
    comm_mode: str | None,
) -> Tensor:
    """`npu_matmul_all_to_all` with scales for each row and column, or MX scales."""
    require_choice("all2all_axes", all2all_axes, None, [], [-1, -2])
    left = Factor("x1", x1, x1_scale, x1_dtype, x1_scale_dtype)
    right = Factor("x2", x2, x2_scale, x2_dtype, x2_scale_dtype)
    _require_modes(right, _PER_TOKEN if x1_quant_mode is None else x1_quant_mode, x2_quant_mode, _PER_TOKEN)
    require(x1_scale is not None, "x1_scale must be given, but is None")
    dtype = _quant_dtype(y_dtype, common_quant_mode, comm_quant_dtype)
    group = _checked_group(x1, hcom, world_size, comm_mode)
    return _columns_for_rows(group, multiply(left, right, bias, group_sizes).to(dtype), "npu_quant_matmul_all_to_all")
