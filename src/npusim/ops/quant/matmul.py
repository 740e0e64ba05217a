"""`npu_quant_matmul`: the matrix product whose two operands are both quantised."""

import torch
from torch import Tensor

from npusim.numerics.dtypes import FLOATS, HALVES, short_name
from npusim.numerics.quant.number_formats import INT4, INT8, encode
from npusim.numerics.quant.packing import PACKED_SCALES, pack_scale, unpack_offset, unpack_scale
from npusim.ops.limits import limit
from npusim.ops.quant.arguments import along, cann_page, plain_dtype, plus, times, vector
from npusim.ops.quant.operands import check_bias, is_mx, operand, product, scaled_product, spread_blocks
from npusim.ops.registry import operator
from npusim.target.chips import BEFORE_950
from npusim.target.errors import require

_INTEGER_DTYPES = limit(
    "npu_quant_matmul.dtypes",
    "on integers takes only the combinations of scale, offset, bias and output dtypes that its page lists",
    "Use a float32 scale and an int32 bias; pertoken_scale needs a half output, and offset an int8 one.",
    source=cann_page("matmul/quant_batch_matmul_v4", "QuantMatmulV5"),
)
_WIDTH = limit(
    "npu_quant_matmul.width",
    "needs inner dimensions of at most 65535",
    "Split the product, or transpose x2.",
    BEFORE_950,
)
_NOT_EMPTY = limit(
    "npu_quant_matmul.empty", "takes no empty operand before the 950", "Skip the call for an empty batch.", BEFORE_950
)
_RANK = limit("npu_quant_matmul.rank", "takes operands of 2 to 6 dimensions", "Flatten the batch dimensions.")
_SCALE_LAYOUT = limit(
    "npu_quant_matmul.scale_layout",
    "needs each block scale to be transposed in memory exactly when its operand is",
    "Transpose the scale together with its operand, and make neither contiguous afterwards.",
    source="op-plugin:op_plugin/ops/opapi/QuantMatmulKernelNpuOpApi.cpp",
)


def _check_layout(name: str, matrix: Tensor, scale: Tensor, mx: bool) -> None:
    """The two dimensions of an MX scale that follow its matrix come before the pair."""
    orders = {
        tensor.stride(dim + 1) == tensor.stride(dim) * tensor.shape[dim]
        for tensor, dim in ((matrix, -2), (scale, -3 if mx and scale.dim() > 2 else -2))
        if tensor.shape[dim] > 1 or tensor.shape[dim + 1] > 1
    }
    if len(orders) > 1:
        _SCALE_LAYOUT.check(False, f"strides {matrix.stride()} and {scale.stride()} for {name}")


def _check_operands(x1: Tensor, x2: Tensor, x1_scale: Tensor | None, x2_scale: Tensor, mx: bool) -> None:
    shapes = x1.shape, x2.shape
    _RANK.check(x1.dim() <= 6 and x2.dim() <= 6, shapes)
    _NOT_EMPTY.check(x1.numel() > 0 and x2.numel() > 0, shapes)
    _WIDTH.check(all(x.shape[-1 if x.stride(-1) == 1 else -2] <= 65535 for x in (x1, x2)), shapes)
    in_carrier = x1.itemsize == 1 and x2.itemsize == 4
    if x1_scale is None or min(x1_scale.dim(), x2_scale.dim()) < 2 or in_carrier:
        return
    if mx or (x1_scale.dim(), x2_scale.dim()) == (x1.dim(), x2.dim()):
        _check_layout("x1 and pertoken_scale", x1, x1_scale, mx)
        _check_layout("x2 and scale", x2, x2_scale, mx)


def _integer_dtypes_fit(
    scale: Tensor, offset: Tensor | None, pertoken_scale: Tensor | None, bias: Tensor | None, result: torch.dtype
) -> bool:
    """The table for int8 by int8 and int4 by int4, with scales for whole rows and columns."""
    if scale.dtype not in (torch.float32, torch.bfloat16, *PACKED_SCALES) or result == torch.float32:
        return False
    if scale.dtype == torch.bfloat16 and result not in (torch.bfloat16, torch.int32):
        return False
    if offset is not None and (result != torch.int8 or offset.dtype != torch.float32):
        return False
    on_vector_unit = scale.dtype not in PACKED_SCALES and result in HALVES
    if pertoken_scale is not None:
        if not on_vector_unit or pertoken_scale.dtype != torch.float32:
            return False
    elif result != torch.bfloat16:
        on_vector_unit = False
    return bias is None or bias.dtype in ((torch.int32, torch.float32, result) if on_vector_unit else (torch.int32,))


@operator(
    """npu::npu_quant_matmul(Tensor x1, Tensor x2, Tensor scale, *, Tensor? offset=None, Tensor? pertoken_scale=None,
    Tensor? bias=None, int? output_dtype=None, int? x1_dtype=None, int? x2_dtype=None, int? pertoken_scale_dtype=None,
    int? scale_dtype=None, int[]? group_sizes=None, Tensor? y_scale=None) -> Tensor""",
    limits="An int32 result is not scaled. With int8 by int4, `y_scale` has no effect.",
)
def npu_quant_matmul(
    x1: Tensor,
    x2: Tensor,
    scale: Tensor,
    offset: Tensor | None,
    pertoken_scale: Tensor | None,
    bias: Tensor | None,
    output_dtype: int | None,
    x1_dtype: int | None,
    x2_dtype: int | None,
    pertoken_scale_dtype: int | None,
    scale_dtype: int | None,
    group_sizes: list[int] | None,
    y_scale: Tensor | None,
) -> Tensor:
    """The product of two quantised matrices, with scales for tensors, rows, columns, blocks or MX blocks."""
    a = operand("x1", x1, x1_dtype)
    b = operand("x2", x2, x2_dtype, depth=a.values.shape[-1])
    left, right, columns = a.values, b.values, b.values.shape[-1]
    require(
        a.kind.is_integer == b.kind.is_integer,
        f"x1 and x2 must both be integers or floats, but are {a.kind} and {b.kind}",
    )
    dtype = plain_dtype("output_dtype", output_dtype, (torch.int8, *FLOATS, torch.int32))
    mx = is_mx(scale, scale_dtype)
    require(
        pertoken_scale is None or is_mx(pertoken_scale, pertoken_scale_dtype) == mx,
        "scale and pertoken_scale must both be float8_e8m0fnu, or neither",
    )
    _check_operands(x1, x2, pertoken_scale, scale, mx)

    if a.kind is INT8 and x2.dtype == torch.int32:
        # The chip splits x1 into two signed nibbles, which takes 8 from it; `offset` is 8 times x2's column sums.
        left = left if offset is None else left.float() - 8
        sums = plus(scaled_product(left, right, None, scale, bias, group_sizes), vector("offset", offset, columns))
        return _stored(times(sums, along("pertoken_scale", pertoken_scale, sums, -2)), dtype)
    if a.kind is INT4 and offset is not None and offset.dim() == 2:  # a zero point for each group of a column
        right, offset = right - spread_blocks("offset", offset.float(), right, (0, 1)), None
    elif a.kind.is_integer and a.kind is b.kind and scale.dim() == 1:
        given = {"scale": scale, "offset": offset, "pertoken_scale": pertoken_scale, "bias": bias}
        if not _integer_dtypes_fit(scale, offset, pertoken_scale, bias, dtype):
            found = ", ".join(f"{name} {short_name(t.dtype)}" for name, t in given.items() if t is not None)
            _INTEGER_DTYPES.check(False, f"{found} for {dtype}")
    if dtype == torch.int32:  # no scale takes part
        sums = product(left, right)
        return plus(sums, check_bias(bias, sums)).int()

    offset = vector("offset", offset, columns)
    if scale.dtype == torch.float32 and pertoken_scale is None and not (dtype == torch.bfloat16 and a.kind.is_integer):
        scale = pack_scale(scale)
    values = scaled_product(left, right, pertoken_scale, scale, bias, group_sizes, mx)
    if offset is not None:
        values = values + offset.round().clamp(-256, 255)
    elif dtype == torch.int8 and scale.dtype in PACKED_SCALES:
        values = values + unpack_offset(scale).flatten()
    return _stored(times(values, None if y_scale is None else vector("y_scale", unpack_scale(y_scale), columns)), dtype)


def _stored(values: Tensor, dtype: torch.dtype) -> Tensor:
    return encode(values, INT8) if dtype == torch.int8 else values.to(dtype)
