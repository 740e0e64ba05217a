"""What the chips refuse in `npu_grouped_matmul`."""

import torch
from torch import Tensor

from npusim.device.formats import format_of
from npusim.numerics.dtypes import FLOATS, short_name
from npusim.numerics.quant.number_formats import INT8
from npusim.numerics.quant.packing import PACKED_SCALES
from npusim.ops.limits import limit
from npusim.ops.quant.operands import Factor
from npusim.target.chips import BEFORE_950, Family

_NAME = "npu_grouped_matmul"

_TILES = limit(
    f"{_NAME}.nz_alignment",
    "needs K and N of a FRACTAL_NZ weight divisible by 16, and for int8 the inner one (N, unless transposed) by 32",
    "Pad the weight, or leave it in ND format.",
    source="sgl-project/sglang#21209",
    proof="sample(npu_grouped_matmul, weight=[nz(f16(3, 16, <<8|16>>))], bias=None)",
)
_INNER_AXIS = limit(
    f"{_NAME}.inner_axis",
    "needs the inner axis of `x` and `weight` below 65536",
    "Split the matrices.",
    BEFORE_950,
    proof="sample(npu_grouped_matmul, weight=[f16(3, 16, <<65536|128>>)], bias=None)",
)
_TENSOR_COUNT = limit(
    f"{_NAME}.tensor_count",
    "takes lists of at most 128 tensors",
    "Stack the weights in one tensor.",
    BEFORE_950,
    proof="""
        x = [f16(16, 16)] * <<129|128>>
        torch_npu.npu_grouped_matmul(x, x, group_type=-1)
    """,
)
_ONE_DTYPE = limit(
    f"{_NAME}.same_dtype",
    "needs one floating dtype for `x`, `weight` and the result when nothing is quantised",
    "Cast the weight to the dtype of x; autocast does not do it for this operator.",
)
_BIAS_DTYPE = limit(
    f"{_NAME}.bias_dtype",
    "needs a float16 `bias` for float16 `x`, and a float32 one for bfloat16 or float32",
    "Cast the bias.",
    BEFORE_950,
    proof="sample(npu_grouped_matmul, bias=[<<f32|f16>>(3, 8)])",
)
_SCALE_DTYPE = limit(
    f"{_NAME}.scale_dtype",
    "turns int8 products into float16 with a float32 `scale`, bfloat16 with bfloat16, int8 with int64, or int32",
    "Cast the scale, or change output_dtype.",
    BEFORE_950,
    proof="sample(npu_grouped_matmul[1], scale=[<<bf16|f32>>(3, 8)], act_type=0)",
)
_FLOAT16_ONLY = limit(
    f"{_NAME}.float16",
    "takes only float16 on the 310P",
    "Use float16.",
    (Family.P310,),
    proof="sample(npu_grouped_matmul, x=[<<f32|f16>>(6, 16)], weight=[<<f32|f16>>(3, 16, 16)], bias=None)",
)
_RANK = limit(
    f"{_NAME}.rank",
    "takes an `x` of at most 6 dimensions",
    "Flatten the batch dimensions.",
    proof="sample(npu_grouped_matmul.List[2], x=[f16(<<1, |>>1, 1, 1, 2, 3, 4)])",
)
UNGROUPED = limit(
    f"{_NAME}.ungrouped",
    "with `group_type` -1 takes no `group_list`, and `split_item` 0 or 1",
    "Pass group_type=0 to group the rows.",
    proof="sample(npu_grouped_matmul.List[2], x=[f16(3, 4)], split_item=<<2|0>>)",
)


def is_transposed(matrix: Tensor) -> bool:
    """A matrix with a side of one is as much one as the other, and counts as not transposed."""
    return matrix.stride(-2) == 1 and matrix.stride(-1) == matrix.shape[-2] > 1 and matrix.shape[-1] > 1


def is_tiled(weight: Tensor) -> bool:
    return format_of(weight).name.startswith("FRACTAL_NZ")


def check_tiles(weight: Tensor) -> None:
    if weight.dtype in (torch.int8, torch.float16, torch.bfloat16) and is_tiled(weight):
        outer, inner = weight.mT.shape[-2:] if is_transposed(weight) else weight.shape[-2:]
        _TILES.check(outer % 16 == 0 and inner * weight.element_size() % 32 == 0, f"a weight of {list(weight.shape)}")


def check_matrices(x: list[Tensor], weight: list[Tensor]) -> None:
    _TENSOR_COUNT.check(max(len(x), len(weight)) <= 128, max(len(x), len(weight)))
    for matrix in (*x, *weight):
        _INNER_AXIS.check(matrix.shape[-2 if is_transposed(matrix) else -1] < 65536, matrix.shape)
    for matrix in x:
        _RANK.check(matrix.dim() <= 6, matrix.shape)
    for matrix in weight:
        check_tiles(matrix)


def check_dtype_mix(x: Tensor, expert: Factor, dtype: torch.dtype) -> None:
    weight, bias, scale = expert.stored, expert.bias, expert.scale
    found = f"x in {short_name(x.dtype)}, weight in {short_name(weight.dtype)} and a result in {short_name(dtype)}"
    _FLOAT16_ONLY.check(x.dtype == weight.dtype == torch.float16, found)
    is_int8 = x.dtype == torch.int8 and expert.kind is INT8
    if expert.kind is None:
        _ONE_DTYPE.check(x.dtype == weight.dtype == dtype and dtype in FLOATS, found)
    if bias is not None and x.dtype in FLOATS:
        wanted = torch.float16 if x.dtype == torch.float16 else torch.float32
        _BIAS_DTYPE.check(bias.dtype == wanted, f"{short_name(bias.dtype)} for {short_name(x.dtype)}")
    if is_int8 and dtype != torch.int32:
        pairs = {
            torch.float16: (torch.float32,),
            torch.bfloat16: (torch.bfloat16, torch.float32) if is_tiled(weight) else (torch.bfloat16,),
            torch.int8: PACKED_SCALES,
        }
        given = None if scale is None else scale.dtype
        _SCALE_DTYPE.check(given in pairs.get(dtype, ()), f"a scale in {given} for {dtype}")
