"""`npu_quant_matmul`: the matrix product whose two operands are both quantised."""

import torch
from torch import Tensor

from npusim.device.formats import format_of, is_internal
from npusim.numerics.dtypes import FLOATS, HALVES, short_name
from npusim.numerics.preconditions import require_absent
from npusim.numerics.quant.number_formats import INT4, INT8, encode
from npusim.numerics.quant.packing import PACKED_SCALES, pack_scale, unpack_offset, unpack_scale
from npusim.ops import cann
from npusim.ops.limits import limit
from npusim.ops.quant.arguments import along, plain_dtype, plus, times, vector
from npusim.ops.quant.operands import Factor, check_bias, factor_product, product, spread_blocks, unpack_pair
from npusim.ops.registry import operator
from npusim.rules.proof import Proof
from npusim.target.chips import BEFORE_950

_INTEGER_DTYPES = limit(
    "npu_quant_matmul.dtypes",
    "on integers takes only the combinations of scale, offset, bias and output dtypes that its page lists",
    "Use a float32 scale and an int32 bias; pertoken_scale needs a half output, and offset an int8 one.",
    proof="torch_npu.npu_quant_matmul(i8(3, 16), i8(16, 8), f32(8), bias=<<f32|i32>>(8))",
)
_SCALES = (*PACKED_SCALES, torch.bfloat16, torch.float32)
_SCALE_DTYPE = limit(
    "npu_quant_matmul.scale_dtype",
    "on integers takes no float16 `scale`",
    "Keep the scale in float32, also in a float16 model.",
    source="vllm-project/vllm-ascend#6636",
    code=cann.CALL_FAILED,
    proof="torch_npu.npu_quant_matmul(i8(3, 16), i8(16, 8), <<f16|f32>>(8))",
)
_WIDTH = limit(
    "npu_quant_matmul.width",
    "needs inner dimensions of at most 65535",
    "Split the product, or transpose x2.",
    BEFORE_950,
    proof="torch_npu.npu_quant_matmul(i8(1, <<65536|65535>>), i8(<<65536|65535>>, 8), f32(8))",
)
_NOT_EMPTY = limit(
    "npu_quant_matmul.empty",
    "takes no empty operand before the 950",
    "Skip the call for an empty batch.",
    BEFORE_950,
    proof="torch_npu.npu_quant_matmul(i8(<<0|3>>, 16), i8(16, 8), f32(8))",
)
_RANK = limit(
    "npu_quant_matmul.rank",
    "takes operands of 2 to 6 dimensions",
    "Flatten the batch dimensions.",
    proof="torch_npu.npu_quant_matmul(i8(<<1, |>>1, 1, 1, 1, 3, 16), i8(16, 8), f32(8))",
)
_SCALE_LAYOUT = limit(
    "npu_quant_matmul.scale_layout",
    "needs each block scale to be transposed in memory exactly when its operand is",
    "Transpose the scale together with its operand, and make neither contiguous afterwards.",
    source="op-plugin:op_plugin/ops/opapi/QuantMatmulKernelNpuOpApi.cpp",
    proof=Proof(
        """
            x2, scale = e4m3(256, 256).t(), f32(2, 2)<<|.t()>>
            torch_npu.npu_quant_matmul(e4m3(4, 256), x2, scale, pertoken_scale=f32(4, 2), output_dtype=torch.bfloat16,
                group_sizes=[1, 128, 128])
        """,
        chip="950",
    ),
)


def _check_operands(x1: Factor, x2: Factor) -> None:
    a, b, mx = x1.stored, x2.stored, x2.is_mx
    shapes = {"x1": a.shape, "x2": b.shape}
    _RANK.check(a.dim() <= 6 and b.dim() <= 6, shapes)
    _NOT_EMPTY.check(a.numel() > 0 and b.numel() > 0, shapes)
    _WIDTH.check(all(x.shape[-1 if x.stride(-1) == 1 else -2] <= 65535 for x in (a, b)), shapes)
    in_carrier = a.itemsize == 1 and b.itemsize == 4
    if x1.scale is None or x2.scale is None or min(x1.scale.dim(), x2.scale.dim()) < 2 or in_carrier:
        return
    if mx or (x1.scale.dim(), x2.scale.dim()) == (a.dim(), b.dim()):
        for name, matrix, scale in (("x1 and pertoken_scale", a, x1.scale), ("x2 and scale", b, x2.scale)):
            orders = {  # the two dimensions of an MX scale that follow its matrix come before the pair
                bool(tensor.stride(dim + 1) == tensor.stride(dim) * tensor.shape[dim])
                for tensor, dim in ((matrix, -2), (scale, -3 if mx and scale.dim() > 2 else -2))
                if tensor.shape[dim] > 1 or tensor.shape[dim + 1] > 1
            }
            _SCALE_LAYOUT.check(len(orders) < 2, f"strides {matrix.stride()} and {scale.stride()} for {name}")


def _integer_dtypes_fit(
    scale: Tensor, offset: Tensor | None, pertoken_scale: Tensor | None, bias: Tensor | None, result: torch.dtype
) -> bool:
    """The table for int8 by int8 and int4 by int4, with scales for whole rows and columns."""
    if result == torch.float32:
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
    limits="An int32 result is not scaled. It takes no `y_scale`, and nor does int8 by int4.",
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
    a = Factor("x1", x1, pertoken_scale, x1_dtype, pertoken_scale_dtype, "pertoken_scale")
    b = Factor("x2", x2, scale, x2_dtype, scale_dtype, "scale")
    left, right = unpack_pair(a, b)
    dtype, columns = plain_dtype("output_dtype", output_dtype, (torch.int8, *FLOATS, torch.int32)), right.shape[-1]
    _check_operands(a, b)

    if a.kind is INT8 and x2.dtype == torch.int32:
        require_absent("with int8 by int4", y_scale=y_scale)
        # The chip splits x1 into two signed nibbles, which takes 8 from it; `offset` is 8 times x2's column sums.
        a.scale, unpacked = None, (left if offset is None else left.float() - 8, right)
        sums = plus(factor_product(a, b, bias, group_sizes, unpacked), vector("offset", offset, columns))
        return _stored(times(sums, along("pertoken_scale", pertoken_scale, sums, -2)), dtype)
    if a.kind is INT4 and offset is not None and offset.dim() == 2:  # a zero point for each group of a column
        right, offset = right - spread_blocks("offset", offset.float(), right, (0, 1)), None
    elif left.dtype == torch.int8 and a.kind is b.kind and scale.dim() == 1:
        given = {"scale": scale, "offset": offset, "pertoken_scale": pertoken_scale, "bias": bias}
        if scale.dtype not in _SCALES:
            kernel = "aclnnQuantMatmulWeightNz" if is_internal(format_of(x2)) else "aclnnQuantMatmulV5"
            _SCALE_DTYPE.broken(cann.wrong_dtype(kernel, "scale", scale.dtype, _SCALES))
        elif not _integer_dtypes_fit(scale, offset, pertoken_scale, bias, dtype):
            found = ", ".join(f"{name} {short_name(t.dtype)}" for name, t in given.items() if t is not None)
            _INTEGER_DTYPES.check(False, f"{found} for {dtype}")
    if dtype == torch.int32:  # no scale takes part
        require_absent("with an int32 result", offset=offset, pertoken_scale=pertoken_scale, y_scale=y_scale)
        sums = product(left, right)
        return plus(sums, check_bias(bias, sums)).int()

    offset = vector("offset", offset, columns)
    on_vector_unit = pertoken_scale is not None or (dtype == torch.bfloat16 and left.dtype == torch.int8)
    if scale.dtype == torch.float32 and not on_vector_unit:
        b.scale = pack_scale(scale)
    values = factor_product(a, b, bias, group_sizes, (left, right))
    if offset is not None:
        values = values + offset.round().clamp(-256, 255)
    elif dtype == torch.int8 and scale.dtype in PACKED_SCALES:
        values = values + unpack_offset(scale).flatten()
    return _stored(times(values, None if y_scale is None else vector("y_scale", unpack_scale(y_scale), columns)), dtype)


def _stored(values: Tensor, dtype: torch.dtype) -> Tensor:
    return encode(values, INT8) if dtype == torch.int8 else values.to(dtype)
