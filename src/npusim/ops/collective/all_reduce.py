"""The product of a row-parallel layer, summed over the ranks."""

import torch
from torch import Tensor

from npusim.hccl.communicator import Communicator
from npusim.numerics.dtypes import FLOATS, HALVES
from npusim.numerics.preconditions import given, require_absent, require_choice, require_shape
from npusim.numerics.quant.number_formats import named_type
from npusim.numerics.quant.quantiser import quantize
from npusim.numerics.shapes import require_shapes
from npusim.ops.collective import groups
from npusim.ops.collective.groups import check_group_size, find_group, kernel_file
from npusim.ops.collective.products import multiply
from npusim.ops.limits import limit, page, warn_unread
from npusim.ops.quant.arguments import as_rows, plain_dtype, plus
from npusim.ops.quant.operands import Factor, check_bias
from npusim.ops.quant.weights import npu_weight_quant_batchmatmul
from npusim.ops.registry import operator
from npusim.rules.proof import Proof
from npusim.target.chips import Family
from npusim.target.errors import require

_NAME = "npu_mm_all_reduce_base"
_SIZES = groups.group_sizes(
    f"{_NAME}.world_size",
    f"`{_NAME}`",
    (1, 2, 4, 8),
    page(_NAME),
    (Family.A2,),
    proof=Proof("torch_npu.npu_mm_all_reduce_base(f16(3, 16), f16(16, 8), hcom)", ranks="<<3|2>>"),
)
_ABSENT = limit(
    f"{_NAME}.chip",
    "does not exist on the 910_93",
    "Call torch.matmul and then all_reduce.",
    (Family.A3,),
)
_DTYPE = limit(
    f"{_NAME}.dtype",
    "takes no float32 `x1`",
    "Cast x1 and x2 to float16 or bfloat16.",
    proof=Proof("torch_npu.npu_mm_all_reduce_base(<<f32|f16>>(3, 16), <<f32|f16>>(16, 8), hcom)", ranks=2),
)
_LIKE_RESULT = limit(
    f"{_NAME}.result_dtype",
    "needs `x3` and the `comm_quant` scales in the result's dtype",
    "Cast them.",
    source=kernel_file("MatmulAllReduceBaseKernelNpuOpApi"),
    proof=Proof("sample(npu_mm_all_reduce_base, x3=<<f32|f16>>(2, 3, 8))", ranks=2),
)


def _result_dtype(x1: Tensor, dequant_scale: Tensor | None, y_dtype: int | None, x1_dtype: int | None) -> torch.dtype:
    if x1.dtype not in FLOATS and (x1.dtype != torch.int8 or x1_dtype is not None):
        require(y_dtype is not None, "input dtype is fp8 or fp4, but no input y_dtype")
        return plain_dtype("y_dtype", y_dtype, FLOATS)
    is_wide = dequant_scale is not None and dequant_scale.dtype == torch.bfloat16
    dtype = x1.dtype if x1.dtype in FLOATS else torch.bfloat16 if is_wide else torch.float16
    warn_unread(f"when x1 is {x1.dtype}", y_dtype=y_dtype is not None and named_type(y_dtype) != dtype)
    return dtype


def _sum_in_int8(group: Communicator, share: Tensor, first: Tensor, second: Tensor) -> Tensor:
    """Each rank's share travels as int8 in units of `first`, and their sum as int8 in units of `second`."""
    first, second = first.flatten().float(), second.flatten().float()
    total = group.all_reduce(quantize(share, first, divide=True).int(), collective=_NAME)
    return quantize(total, first / second) * second


@operator(
    """npu::npu_mm_all_reduce_base(Tensor x1, Tensor x2, str hcom, *, str reduce_op='sum', Tensor? bias=None,
    Tensor? antiquant_scale=None, Tensor? antiquant_offset=None, Tensor? x3=None, Tensor? dequant_scale=None,
    Tensor? pertoken_scale=None, Tensor? comm_quant_scale_1=None, Tensor? comm_quant_scale_2=None,
    int antiquant_group_size=0, int comm_turn=0, int[]? group_sizes=None, int? y_dtype=None, int? x1_dtype=None,
    int? x2_dtype=None, int? dequant_scale_dtype=None, int? pertoken_scale_dtype=None, int comm_quant_mode=0,
    str? comm_mode=None) -> Tensor""",
    shapes="x1[_,_]|[_,_,_] x2[_,_]",
    limits="`y_dtype` is read only for float8 and float4, and otherwise warns.",
)
def npu_mm_all_reduce_base(
    x1: Tensor,
    x2: Tensor,
    hcom: str,
    reduce_op: str,
    bias: Tensor | None,
    antiquant_scale: Tensor | None,
    antiquant_offset: Tensor | None,
    x3: Tensor | None,
    dequant_scale: Tensor | None,
    pertoken_scale: Tensor | None,
    comm_quant_scale_1: Tensor | None,
    comm_quant_scale_2: Tensor | None,
    antiquant_group_size: int,
    group_sizes: list[int] | None,
    y_dtype: int | None,
    x1_dtype: int | None,
    x2_dtype: int | None,
    dequant_scale_dtype: int | None,
    pertoken_scale_dtype: int | None,
    comm_mode: str | None,
) -> Tensor:
    """The sum over ranks of `x1 @ x2 + bias + x3`: every rank's `bias` and `x3` count."""
    _ABSENT.check(False, "a call on that chip")
    _DTYPE.check(x1.dtype != torch.float32, x1.dtype)
    require_choice("reduce_op", reduce_op, "sum")
    require(
        x1.is_floating_point() or not x2.is_floating_point(),
        f"when neither dtype of x1 or dtype of x2 is vaild: an x1 of {x1.dtype} needs an integer x2, not {x2.dtype}",
    )
    dtype, rows = _result_dtype(x1, dequant_scale, y_dtype, x1_dtype), as_rows(x1)

    if x1.dtype in HALVES and x2.dtype not in FLOATS:
        unread = {
            "dequant_scale": dequant_scale,
            "pertoken_scale": pertoken_scale,
            "group_sizes": any(group_sizes or ()),
        }
        require_absent("when only x2 is quantised", **unread)
        antiquant_scale = given("antiquant_scale", antiquant_scale, f"for an x2 of {x2.dtype}")
        Factor("x2", x2, code=x2_dtype, antiquant_scale=antiquant_scale).width(x1.shape[-1])  # errors name x2
        share = npu_weight_quant_batchmatmul(
            rows, x2, antiquant_scale, antiquant_offset, None, None, None, antiquant_group_size, 0, x2_dtype
        ).float()
        share = plus(share, check_bias(bias, share))
    else:
        unread = {"antiquant_scale": antiquant_scale, "antiquant_offset": antiquant_offset}
        require_absent("unless x1 is half and x2 quantised", **unread, antiquant_group_size=bool(antiquant_group_size))
        if pertoken_scale is not None and x1.dim() == 3 and pertoken_scale.dim() > 2:
            pertoken_scale = pertoken_scale.flatten(0, 1) if pertoken_scale.shape[0] == x1.shape[0] else pertoken_scale
        left = Factor("x1", rows, pertoken_scale, x1_dtype, pertoken_scale_dtype, "pertoken_scale")
        right = Factor("x2", x2, dequant_scale, x2_dtype, dequant_scale_dtype, "dequant_scale")
        share = multiply(left, right, bias, group_sizes)

    shape = (*x1.shape[:-1], share.shape[1])
    scales = {"comm_quant_scale_1": comm_quant_scale_1, "comm_quant_scale_2": comm_quant_scale_2}
    require_shapes("comm_quant_scale_1[n]|[1,n] comm_quant_scale_2[n]|[1,n]", n=shape[-1], **scales)
    for name, tensor in {"x3": x3, **scales}.items():
        if tensor is not None and tensor.dtype != dtype:
            _LIKE_RESULT.broken(f"{name} with dtype {tensor.dtype} doesn't match the output dtype {dtype}")
    if x3 is not None:
        require_shape("x3", x3, *shape)
        share = share + as_rows(x3)
    require(
        (comm_quant_scale_1 is None) == (comm_quant_scale_2 is None),
        "comm_quant_scale_1 and comm_quant_scale_2 should both be null or not null",
    )
    require(
        comm_quant_scale_1 is None or x1.dtype == torch.int8, f"comm_quant_scale_1 needs an int8 x1, not {x1.dtype}"
    )
    group = find_group(hcom, None, x1, comm_mode)
    check_group_size(_SIZES, group.size)
    share = share.to(dtype)  # shares travel in the result's dtype
    if comm_quant_scale_1 is not None and comm_quant_scale_2 is not None:
        return _sum_in_int8(group, share, comm_quant_scale_1, comm_quant_scale_2).to(dtype).view(shape)
    return group.all_reduce(share.float(), collective=_NAME).to(dtype).view(shape)
