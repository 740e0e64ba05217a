"""Products that gather their rows from the ranks first, or sum and scatter them afterwards."""

import torch
from torch import Tensor

from npusim.hccl.communicator import Communicator
from npusim.numerics.dtypes import FLOATS
from npusim.numerics.preconditions import has_values, require_choice
from npusim.numerics.quant.packing import PACKED_SCALES
from npusim.ops.collective import groups
from npusim.ops.collective.groups import check_group_size, find_group, kernel_file
from npusim.ops.collective.products import multiply
from npusim.ops.limits import page, warn_unread
from npusim.ops.quant.arguments import plain_dtype
from npusim.ops.quant.operands import Factor
from npusim.ops.registry import operator
from npusim.rules.proof import Proof
from npusim.rules.rule import Rule
from npusim.target.chips import A2_A3, FROM_A2, Family
from npusim.target.errors import require

_SUBJECT = "the all-gather and reduce-scatter products"
_SHAPES = "self[_,_] x2[_,_] x1_scale[_,...]"
_OUTPUT_DTYPE = "`output_dtype` is read only with a floating `x2_scale`, and otherwise warns."
_PAGE = page("npu_all_gather_base_mm")
_SIZES = (
    groups.group_sizes(
        "sequence_mm.world_size_910b",
        _SUBJECT,
        (2, 4, 8),
        _PAGE,
        (Family.A2,),
        proof=Proof(
            "torch_npu.npu_all_gather_base_mm(f16(4, 256), f16(256, 8), hcom, dist.get_world_size())", ranks="<<3|2>>"
        ),
    ),
    groups.group_sizes(
        "sequence_mm.world_size_910_93",
        _SUBJECT,
        (2, 4, 8, 16, 32),
        _PAGE,
        (Family.A3,),
        proof=Proof(
            "torch_npu.npu_all_gather_base_mm(f16(4, 256), f16(256, 8), hcom, dist.get_world_size())", ranks="<<3|2>>"
        ),
    ),
    groups.group_sizes(
        "sequence_mm.world_size_950",
        _SUBJECT,
        (2, 4, 8, 16, 32, 64),
        kernel_file("AllGatherQuantMatmulKernelNpuOpApi"),
        (Family.A5,),
        proof=Proof(
            "torch_npu.npu_all_gather_base_mm(f16(4, 256), f16(256, 8), hcom, dist.get_world_size())", ranks="<<3|2>>"
        ),
    ),
)
_DEPTH = Rule(
    "sequence_mm.depth",
    "The all-gather and reduce-scatter products need an inner dimension from 256 to 65534",
    "Pad the inner dimension with zeros, or call the product and the collective apart.",
    _PAGE,
    proof=Proof("torch_npu.npu_all_gather_base_mm(f16(4, <<128|256>>), f16(<<128|256>>, 8), hcom, 2)", ranks=2),
)
_DTYPE = Rule(
    "sequence_mm.dtype",
    "The all-gather and reduce-scatter products take no float32 matrices",
    "Cast both matrices to float16 or bfloat16.",
    _PAGE,
    proof=Proof("torch_npu.npu_all_gather_base_mm(<<f32|f16>>(4, 256), <<f32|f16>>(256, 8), hcom, 2)", ranks=2),
)
_QUANT_MODE = Rule(
    "sequence_mm.comm_mode",
    "Before the 950, the all-gather and reduce-scatter products take scales only with `comm_mode='aiv'`",
    "Pass comm_mode='aiv'.",
    kernel_file("AllGatherBaseMatmulKernelNpuOpApi"),
    A2_A3,
    proof=Proof('sample(npu_all_gather_base_mm[1], comm_mode=<<"ai_cpu"|"aiv">>)', ranks=2),
)
_BIAS = Rule(
    "sequence_mm.bias",
    "Before the 950, the all-gather and reduce-scatter products support only a `bias` of zeros",
    "Add the bias to the result.",
    _PAGE,
    A2_A3,
    "warning",
    reads_values=True,
    proof=Proof("sample(npu_all_gather_base_mm, bias=<<f16(8)|None>>)", ranks=2),
)
_RESULT = Rule(
    "sequence_mm.y_dtype",
    "The all-gather and reduce-scatter products of halves give the dtype of their inputs",
    "Leave y_dtype out, and cast the result.",
    kernel_file("AllGatherQuantMatmulKernelNpuOpApi"),
    proof=Proof(
        "torch_npu.npu_all_gather_quant_mm(f16(4, 256), f16(256, 8), hcom, 2, y_dtype=torch.<<float32|float16>>)",
        chip="950",
        ranks=2,
    ),
)


def _checked_group(
    x1: Factor, x2: Factor, bias: Tensor | None, hcom: str, world_size: int, comm_mode: str | None
) -> Communicator:
    for sizes in _SIZES:
        check_group_size(sizes, world_size)
    _DTYPE.require(x1.stored.dtype != torch.float32, "x1 not implemented for DT_FLOAT")
    if x2.scale is not None and comm_mode in (None, "ai_cpu"):
        _QUANT_MODE.broken("When comm_mode is ai_cpu, quantization not supported.")
    depth = x1.stored.shape[1]
    if x1.code is None and x1.stored.dtype != torch.int32:  # packed values count for more
        _DEPTH.require(256 <= depth < 65535, f"The k-axis should be in range [256, 65535), but it is {depth} in self")
    if bias is not None and has_values(bias) and bias.any():
        _BIAS.broken("a bias that is not zero is not supported on this chip")
    return find_group(hcom, world_size, x1.stored, comm_mode)


def _base_dtype(x1: Tensor, x2_scale: Tensor | None, output_dtype: torch.dtype | None) -> torch.dtype:
    if x2_scale is not None and x2_scale.dtype not in PACKED_SCALES:
        return plain_dtype("output_dtype", output_dtype or torch.bfloat16, FLOATS)
    dtype = x1.dtype if x2_scale is None else torch.float16
    warn_unread("without a floating x2_scale", output_dtype=output_dtype not in (None, dtype))
    return dtype


def _quant_dtype(x1: Tensor, y_dtype: int | None) -> torch.dtype:
    is_plain = x1.dtype in FLOATS
    require(is_plain or y_dtype is not None, "y_dtype should be provided when input dtype is not bf16 or fp16")
    dtype = x1.dtype if y_dtype is None else plain_dtype("y_dtype", y_dtype, FLOATS)
    if is_plain and dtype != x1.dtype:
        _RESULT.broken(f"When input is float16 or bfloat16, output should be the same as input dtype: y_dtype {dtype}")
    return dtype


def _gathered(group: Communicator, x1: Factor, name: str) -> Factor:
    """Scales travel with their rows, but a float8 matrix's single scale is each rank's own."""
    single = x1.scale is not None and x1.scale.shape == (1,) and x1.stored.dtype not in (torch.int8, torch.int32)
    return x1.moved(lambda rows: group.all_gather(rows, name).flatten(0, 1), with_scale=not single)


def scattered(group: Communicator, share: Tensor, name: str) -> Tensor:
    """This rank's rows of the sum of all shares."""
    rows, columns = share.shape
    if rows % group.size:
        require(False, f"The M-axis of x1 should be divisible by world_size {group.size}, but is {rows}")
    parts = share.float().view(group.size, rows // group.size, columns)
    return group.reduce_scatter(parts.new_empty(parts.shape[1:]), parts.unbind(), collective=name).to(share.dtype)


@operator(
    """npu::npu_all_gather_base_mm(Tensor self, Tensor x2, str hcom, int world_size, *, Tensor? bias=None,
    Tensor? x1_scale=None, Tensor? x2_scale=None, int gather_index=0, bool gather_output=True, int comm_turn=0,
    ScalarType? output_dtype=None, str? comm_mode=None) -> (Tensor, Tensor)""",
    shapes=_SHAPES,
    chips=FROM_A2,
    limits=_OUTPUT_DTYPE,
)
def npu_all_gather_base_mm(
    self: Tensor,
    x2: Tensor,
    hcom: str,
    world_size: int,
    bias: Tensor | None,
    x1_scale: Tensor | None,
    x2_scale: Tensor | None,
    gather_output: bool,
    output_dtype: torch.dtype | None,
    comm_mode: str | None,
) -> tuple[Tensor, Tensor]:
    """Every rank's rows times this rank's `x2`, and those rows."""
    left, right = Factor("self", self, x1_scale, scale_name="x1_scale"), Factor("x2", x2, x2_scale)
    dtype = _base_dtype(self, x2_scale, output_dtype)
    left = _gathered(_checked_group(left, right, bias, hcom, world_size, comm_mode), left, "npu_all_gather_base_mm")
    return multiply(left, right, bias).to(dtype), left.stored if gather_output else self.new_empty(0)


@operator(
    """npu::npu_all_gather_quant_mm(Tensor self, Tensor x2, str hcom, int world_size, *, Tensor? bias=None,
    Tensor? x1_scale=None, Tensor? x2_scale=None, Tensor? quant_scale=None, int block_size=0, int gather_index=0,
    bool gather_output=True, int comm_turn=0, int[]? group_sizes=None, bool amax_output=False, int? y_dtype=None,
    int? x1_dtype=None, int? x2_dtype=None, int? x1_scale_dtype=None, int? x2_scale_dtype=None,
    str? comm_mode=None) -> (Tensor, Tensor, Tensor)""",
    shapes=_SHAPES,
)
def npu_all_gather_quant_mm(
    self: Tensor,
    x2: Tensor,
    hcom: str,
    world_size: int,
    bias: Tensor | None,
    x1_scale: Tensor | None,
    x2_scale: Tensor | None,
    gather_output: bool,
    group_sizes: list[int] | None,
    y_dtype: int | None,
    x1_dtype: int | None,
    x2_dtype: int | None,
    x1_scale_dtype: int | None,
    x2_scale_dtype: int | None,
    comm_mode: str | None,
) -> tuple[Tensor, Tensor, None]:
    """`npu_all_gather_base_mm` that also takes float8 and float4, with scales for the tensor, blocks or MX blocks."""
    left = Factor("self", self, x1_scale, x1_dtype, x1_scale_dtype, "x1_scale")
    right = Factor("x2", x2, x2_scale, x2_dtype, x2_scale_dtype)
    dtype = _quant_dtype(self, y_dtype)
    left = _gathered(_checked_group(left, right, bias, hcom, world_size, comm_mode), left, "npu_all_gather_quant_mm")
    return multiply(left, right, bias, group_sizes).to(dtype), left.stored if gather_output else self.new_empty(0), None


@operator(
    """npu::npu_mm_reduce_scatter_base(Tensor self, Tensor x2, str hcom, int world_size, *, str reduce_op='sum',
    Tensor? bias=None, Tensor? x1_scale=None, Tensor? x2_scale=None, int comm_turn=0, ScalarType? output_dtype=None,
    str? comm_mode=None) -> Tensor""",
    shapes=_SHAPES,
    chips=FROM_A2,
    limits=_OUTPUT_DTYPE,
)
def npu_mm_reduce_scatter_base(
    self: Tensor,
    x2: Tensor,
    hcom: str,
    world_size: int,
    reduce_op: str,
    bias: Tensor | None,
    x1_scale: Tensor | None,
    x2_scale: Tensor | None,
    output_dtype: torch.dtype | None,
    comm_mode: str | None,
) -> Tensor:
    """This rank's rows of the sum of all ranks' products."""
    require_choice("reduce_op", reduce_op, "sum")
    left, right = Factor("self", self, x1_scale, scale_name="x1_scale"), Factor("x2", x2, x2_scale)
    group = _checked_group(left, right, bias, hcom, world_size, comm_mode)
    share = multiply(left, right, bias).to(_base_dtype(self, x2_scale, output_dtype))
    return scattered(group, share, "npu_mm_reduce_scatter_base")


@operator(
    """npu::npu_quant_mm_reduce_scatter(Tensor self, Tensor x2, str hcom, int world_size, *, str reduce_op='sum',
    Tensor? bias=None, Tensor? x1_scale=None, Tensor? x2_scale=None, Tensor? quant_scale=None, int block_size=0,
    int comm_turn=0, int[]? group_sizes=None, bool amax_output=False, int? y_dtype=None, int? x1_dtype=None,
    int? x2_dtype=None, int? x1_scale_dtype=None, int? x2_scale_dtype=None,
    str? comm_mode=None) -> (Tensor, Tensor)""",
    shapes=_SHAPES,
    chips=FROM_A2,
    source=page("npu_mm_reduce_scatter_base"),
)
def npu_quant_mm_reduce_scatter(
    self: Tensor,
    x2: Tensor,
    hcom: str,
    world_size: int,
    reduce_op: str,
    bias: Tensor | None,
    x1_scale: Tensor | None,
    x2_scale: Tensor | None,
    group_sizes: list[int] | None,
    y_dtype: int | None,
    x1_dtype: int | None,
    x2_dtype: int | None,
    x1_scale_dtype: int | None,
    x2_scale_dtype: int | None,
    comm_mode: str | None,
) -> tuple[Tensor, None]:
    """`npu_mm_reduce_scatter_base` that also takes float8 and float4, with scales for tensors, blocks or MX blocks."""
    require_choice("reduce_op", reduce_op, "sum")
    left = Factor("self", self, x1_scale, x1_dtype, x1_scale_dtype, "x1_scale")
    right = Factor("x2", x2, x2_scale, x2_dtype, x2_scale_dtype)
    group = _checked_group(left, right, bias, hcom, world_size, comm_mode or "aiv")
    share = multiply(left, right, bias, group_sizes).to(_quant_dtype(self, y_dtype))
    return scattered(group, share, "npu_quant_mm_reduce_scatter"), None
