"""Quantised weights: packing them, and their product with half-precision tokens."""

import torch
from torch import Tensor

from npusim.numerics.dtypes import HALVES
from npusim.numerics.preconditions import require_choice, require_range, require_rank
from npusim.numerics.quant.number_formats import E2M1, E4M3, E8M0, encode
from npusim.numerics.quant.packing import PACKED_SCALES, pack_int4, pack_scale, unpack_offset, unpack_scale
from npusim.numerics.quant.quantiser import quantize
from npusim.ops.limits import limit, warn_unread
from npusim.ops.quant.arguments import plus, require_batches, require_matrices, vector
from npusim.ops.quant.chip_formats import decode, number_format
from npusim.ops.quant.finishing import finished_on_device, keep_tiles
from npusim.ops.quant.operands import Factor, check_bias, spread_blocks, unpack_quantised
from npusim.ops.registry import operator
from npusim.target.chips import A2_A3, BEFORE_950, ONLY_950
from npusim.target.errors import require

_NAME = "npu_weight_quant_batchmatmul"
_CARRIERS = (torch.int32, torch.float32)
_RANK = limit(
    f"{_NAME}.rank",
    "takes only 2-D operands",
    "Flatten the batch dimensions of x.",
    A2_A3,
    proof="torch_npu.npu_weight_quant_batchmatmul(f16(<<2, 3|6>>, 16), i8(16, 8), f16(8))",
)
_SCALE_DTYPE = limit(
    f"{_NAME}.scale_dtype",
    "needs `antiquant_scale` in the dtype of `x`, or packed as int64",
    "Cast antiquant_scale and antiquant_offset to the dtype of x.",
    BEFORE_950,
    proof="torch_npu.npu_weight_quant_batchmatmul(f16(3, 16), i8(16, 8), <<bf16|f16>>(8))",
)
_BIAS_DTYPE = limit(
    f"{_NAME}.bias_dtype",
    "needs a float16 `bias` for float16 `x`, and a float32 one for bfloat16",
    "Cast the bias.",
    BEFORE_950,
    proof="sample(npu_weight_quant_batchmatmul, bias=<<f32|f16>>(8))",
)
_GROUP_SIZE = limit(
    f"{_NAME}.group_size",
    "needs `antiquant_group_size` to be 0, or a multiple of 32 below k",
    "Quantise in such groups.",
    proof="""
        scale = f16(<<4|2>>, 8)
        torch_npu.npu_weight_quant_batchmatmul(f16(3, 64), i8(64, 8), scale, antiquant_group_size=<<16|32>>)
    """,
)
_CONTIGUOUS = limit(
    "npu_convert_weight_to_int4pack.contiguous",
    "needs a contiguous `weight`",
    "Call weight.contiguous().",
    source="op-plugin:op_plugin/ops/opapi/ConvertWeightToINT4PackKernelNpuOpApi.cpp",
    proof="torch_npu.npu_convert_weight_to_int4pack(i32(16, 16).t()<<|.contiguous()>>)",
)
_PREPROCESS = "op-plugin:op_plugin/ops/opapi/WeightQuantPreprocessKernelNpuOpApi.cpp"
_TRANSPOSED = limit(
    "npu_weight_quant_preprocess.transposed",
    "needs `weight` and `weight_scale` as transposed views",
    "Store both with k innermost, and transpose them without a copy.",
    source=_PREPROCESS,
    proof="sample(npu_weight_quant_preprocess, weight=i8(8, 64).t()<<.contiguous()|>>)",
)


@finished_on_device(
    keep_tiles,
    "npu::npu_convert_weight_to_int4pack(Tensor weight, int inner_k_tiles=0) -> Tensor",
    hints=("inner_k_tiles",),
)
def npu_convert_weight_to_int4pack(weight: Tensor) -> Tensor:
    """Eight int32 values become int4 in one int32. On the 950, eight floats become float4 in one float32."""
    require_rank("weight", weight, 2, 3)
    _CONTIGUOUS.require(weight.is_contiguous(), f"weight should be contiguous, but has strides {weight.stride()}")
    require(weight.dtype in _CARRIERS, f"weight dtype only support int32 and float32, but it is {weight.dtype}")
    require(weight.shape[-1] % 8 == 0, f"weight last dim should be the multiple of 8, but it is {weight.shape[-1]}")
    if weight.dtype == torch.int32:
        return pack_int4(weight)
    return encode(weight, number_format(E2M1.code, [E2M1])).view(torch.float32)


def _per_weight(name: str, factor: Tensor, weight: Tensor, group_size: int) -> Tensor:
    if factor.dim() == 2 and factor.shape[0] > 1 and group_size:
        return spread_blocks(name, factor, weight, (group_size, 1))
    vector(name, factor, weight.shape[-1])
    return factor.flatten()


@operator(
    """npu::npu_weight_quant_batchmatmul(Tensor x, Tensor weight, Tensor antiquant_scale,
    Tensor? antiquant_offset=None, Tensor? quant_scale=None, Tensor? quant_offset=None, Tensor? bias=None,
    int antiquant_group_size=0, int inner_precise=0, int? weight_dtype=None) -> Tensor""",
    dtypes={"x": HALVES, "quant_scale": (torch.float32, *PACKED_SCALES), "quant_offset": (torch.float32,)},
    limits="`inner_precise=1` is as precise as 0. With a packed `quant_scale`, `quant_offset` warns and is not read.",
)
def npu_weight_quant_batchmatmul(
    x: Tensor,
    weight: Tensor,
    antiquant_scale: Tensor,
    antiquant_offset: Tensor | None,
    quant_scale: Tensor | None,
    quant_offset: Tensor | None,
    bias: Tensor | None,
    antiquant_group_size: int,
    inner_precise: int,
    weight_dtype: int | None,
) -> Tensor:
    """Half-precision `x` times `(weight + antiquant_offset) * antiquant_scale`; int8 with `quant_scale`."""
    require_matrices("x", x)
    depth, group = x.shape[-1], antiquant_group_size
    scaled = Factor("weight", weight, code=weight_dtype, antiquant_scale=antiquant_scale).for_floats()
    codes = unpack_quantised(scaled, depth)
    require_batches("x", x, "weight", codes)
    require_choice("inner_precise", inner_precise, 0, 1)
    require_range("antiquant_group_size", group, 0)
    _GROUP_SIZE.check(group == 0 or (group < depth and group % 32 == 0), f"{group} for k = {depth}")
    if antiquant_scale.dim() < 2 or antiquant_scale.shape[0] == 1:
        warn_unread("with one antiquant_scale for each column", antiquant_group_size=0 < group < depth)
    require(quant_scale is not None or quant_offset is None, "quant_offset cannot exist in isolation from quant_scale")
    _RANK.check(x.dim() == weight.dim() == 2, {"x": x.shape, "weight": weight.shape})
    _SCALE_DTYPE.check(antiquant_scale.dtype in (x.dtype, *PACKED_SCALES), f"{antiquant_scale.dtype} for {x.dtype}")
    if bias is not None:
        expected = torch.float16 if x.dtype == torch.float16 else torch.float32
        _BIAS_DTYPE.check(bias.dtype == expected, f"{bias.dtype} for {x.dtype}")

    # The weight reaches the matrix unit in the dtype of x. The vector unit has float16 arithmetic, but no bfloat16.
    exact = antiquant_scale.dtype in PACKED_SCALES
    working = torch.float16 if x.dtype == antiquant_scale.dtype == torch.float16 else torch.float32
    scale = decode(antiquant_scale, E8M0) if scaled.is_mx else unpack_scale(antiquant_scale)
    values = codes.to(working)
    if antiquant_offset is not None:
        values = plus(values, _per_weight("antiquant_offset", antiquant_offset, codes, group))
    values = values * _per_weight("antiquant_scale", scale.to(working), codes, group)
    sums = x.float() @ (values if exact else values.to(x.dtype)).float()
    sums = plus(sums, check_bias(bias, sums))
    if quant_scale is None:
        return sums.to(x.dtype)
    vector("quant_scale", quant_scale, sums.shape[-1])
    if quant_scale.dtype in PACKED_SCALES:
        warn_unread("with a packed quant_scale, which holds the offset", quant_offset=quant_offset)
    else:
        quant_scale = pack_scale(quant_scale.flatten().float(), vector("quant_offset", quant_offset, sums.shape[-1]))
    return quantize(sums, unpack_scale(quant_scale).flatten(), unpack_offset(quant_scale).flatten())


@operator(
    """npu::npu_weight_quant_preprocess(Tensor weight, Tensor weight_scale, int x_dtype, int weight_dtype,
    int weight_scale_dtype, Tensor? weight_offset=None, Tensor? bias=None, int? x_scale_dtype=None,
    int? k_group_size=0) -> (Tensor, Tensor, Tensor, Tensor)""",
    chips=ONLY_950,
    source=_PREPROCESS,
    shapes="weight[_,_]|[_,_,_]",
    on_device=True,  # the results keep their transposed strides
    limits="The chip retiles the weight for speed; here it keeps its values and a base format.",
)
def npu_weight_quant_preprocess(
    weight: Tensor,
    weight_scale: Tensor,
    x_dtype: int,
    weight_dtype: int,
    weight_scale_dtype: int,
    weight_offset: Tensor | None,
    bias: Tensor | None,
    x_scale_dtype: int | None,
    k_group_size: int | None,
) -> tuple[Tensor | None, ...]:
    """Prepare a float4 weight and its MX scales for products with float8 tokens."""
    codes = {"x_dtype": x_dtype, "weight_dtype": weight_dtype}
    codes |= {"x_scale_dtype": x_scale_dtype or 0, "weight_scale_dtype": weight_scale_dtype}
    for (name, code), kind in zip(codes.items(), (E4M3, E2M1, E8M0, E8M0)):
        number_format(code, [kind], f"Unsupported data flow combination: {name}")
    require_choice("k_group_size", k_group_size, None, 0, 32)
    dim = weight.dim() - 2
    require_rank("weight_scale", weight_scale, dim + 3)
    for name, tensor in (("weight", weight), ("weight scale", weight_scale)):
        transposed = tensor.stride(dim + 1) == tensor.stride(dim) * tensor.shape[dim]
        _TRANSPOSED.require(transposed, f"Input {name} tensor should be transposed, but has strides {tensor.stride()}")
    return tuple(None if tensor is None else tensor.clone() for tensor in (weight, weight_scale, weight_offset, bias))
