"""Calls that the CPU takes, and a wrapper refuses before it reaches a kernel."""

import math
from typing import Any

import torch
from torch import Tensor

from npusim.numerics.dtypes import FLOATS
from npusim.ops import cann
from npusim.ops.aten.wrappers.declaration import breaks, wrapper
from npusim.ops.aten.wrappers.names import cpp_type, scalar_type
from npusim.rules.rule import Rule
from npusim.target.chips import FROM_A2
from npusim.target.errors import Code

_TYPE, _VALUE = (Code.TYPE, "OPS"), (Code.VALUE, "OPS")
_WIDE = (torch.float64, torch.complex64, torch.complex128)
_FLOAT32_MAX = torch.finfo(torch.float32).max

breaks(
    Rule(
        "svd.dtype",
        "`linalg.svd`, and with it `svdvals`, `pinv` and the nuclear norm, takes only float32",
        "Use float32, or do this step on the CPU.",
        wrapper("LinalgSvd"),
        code=_TYPE,
        proof="torch.linalg.svd(<<f64|f32>>(3, 3))",
    ),
    "_linalg_svd",
    lambda A: f"svd_npu only supported Float, but get{cpp_type(A.dtype)}",
    dtypes=(*_WIDE, torch.float16, torch.bfloat16),
    inside_composites=True,
    with_jit=True,
)
breaks(
    Rule(
        "isin.float64",
        "`isin` sorts when there are many test elements, and that sort refuses float64",
        "Use float32 or integers.",
        wrapper("IsIn"),
        code=_TYPE,
        proof="torch.isin(f64(2), f64(<<20|2>>))",
    ),
    "isin.Tensor_Tensor isin.Tensor_Tensor_out",
    lambda elements, test_elements: (
        0 < int(10 * elements.numel() ** 0.145) <= test_elements.numel() and "Input data type should not be float64"
    ),
    dtypes=(torch.float64,),
)
breaks(
    Rule(
        "random.dtype",
        "`randint` and `random_` refuse uint16, uint32 and uint64",
        "Draw int64, and cast.",
        wrapper("Random"),
        code=_TYPE,
        proof='torch.randint(0, 9, [4], dtype=torch.<<uint16|int64>>, device="npu")',
    ),
    "random_.from",
    lambda self: f"self scalar_type:{scalar_type(self.dtype)}is not surpported.",
    dtypes=(torch.uint16, torch.uint32, torch.uint64),
)
breaks(
    Rule(
        "affine_grid.gradient",
        "`affine_grid` has a gradient only for images, and none for volumes",
        "Build the grid with matmul, or on the CPU.",
        wrapper("AffineGridGeneratorBackward"),
        proof="""
            theta = f32(<<1, 3, 4|1, 2, 3>>).requires_grad_()
            F.affine_grid(theta, [<<1, |>>1, 2, 2, 2], align_corners=True).sum().backward()
        """,
    ),
    "affine_grid_generator_backward",
    lambda: "AffineGridGeneratorBackward needs 4d (spatial) input.",
    above_rank=4,
    with_jit=True,
)
breaks(
    Rule(
        "pdist.p",
        "the `p` of `pdist`, and of the gradient of `cdist`, must fit float32",
        'Pass p=float("inf").',
        wrapper("Pdist"),
        code=_TYPE,
        proof="torch.pdist(f32(3, 2), <<1e39|3>>)",
    ),
    "pdist _pdist_forward _cdist_backward",
    lambda p: _FLOAT32_MAX < p < math.inf and "p dose not support float64 currently.",
)
breaks(
    Rule(
        "native_dropout_backward.scale",
        "the scale of `native_dropout_backward` is 0, or at least 1",
        "Pass 1 / (1 - p).",
        wrapper("NativeDropout"),
        code=_VALUE,
        proof="torch.ops.aten.native_dropout_backward(f32(4), u8(16), <<0.5|2.0>>)",
    ),
    "native_dropout_backward",
    lambda scale: (
        not (scale == 0 or scale >= 1)
        and f"native_dropout_backward scale has to be 0 or greater than or equal to 1, but got {scale:g}"
    ),
)
breaks(
    Rule(
        "lstm_cell.fused_dtype",
        "`_thnn_fused_lstm_cell` takes only float32 and float16",
        "Use float32 or float16.",
        wrapper("LstmCell"),
        proof="torch.ops.aten._thnn_fused_lstm_cell(<<bf16|f16>>(1, 8), <<bf16|f16>>(1, 8), <<bf16|f16>>(1, 2))",
    ),
    "_thnn_fused_lstm_cell",
    lambda: "lstm_cell input_gates must be float or half",
    dtypes=(torch.bfloat16, torch.float64),
)
breaks(
    Rule(
        "right_shift.broadcast",
        "the result of `>>` has the shape of its left operand, so only the right one may broadcast",
        "Expand the left operand first.",
        wrapper("__Rshift__"),
        code=cann.CALL_FAILED,
        proof="i32(4, <<1|8>>).__rshift__(i32(8))",
    ),
    "__rshift__.Tensor",
    lambda self, other: (
        isinstance(other, Tensor)
        and (shape := torch.broadcast_shapes(self.shape, other.shape)) != self.shape
        and cann.refusal("aclnnRightShift", f"out has the shape {list(self.shape)}, but needs {list(shape)}.")
    ),
)


def is_one_batch(*lists: list[Tensor]) -> bool:
    """Whether torch would hand the lists to one kernel, and not go through them a tensor at a time."""
    first = lists[0][0]
    is_dense = torch.ops.aten.is_non_overlapping_and_dense
    return all(
        (tensor.dtype, tensor.device) == (first.dtype, first.device)
        and is_dense(tensor)
        and all(size == 1 or own == led for size, own, led in zip(tensor.shape, tensor.stride(), leader.stride()))
        for each in lists
        for tensor, leader in zip(each, lists[0])
    )


def _foreach(self: list[Tensor], arguments: dict[str, Any]) -> str | None:
    dtype, others = self[0].dtype, (arguments[name] for name in ("tensor1", "tensor2") if name in arguments)
    numbers = arguments.get("scalars", [arguments.get("scalar", 1)])
    promotes = isinstance(numbers, list) and any(torch.result_type(self[0], number) != dtype for number in numbers)
    if dtype in FLOATS or promotes or not is_one_batch(self, *others):
        return None
    return "input must be half, float or bfloat16"


FOREACH_DTYPE = Rule(
    "foreach.dtype",
    "many `_foreach_` operators, and so the optimisers that use them, refuse float64 and complex tensors",
    "Use float32, or pass foreach=False to the optimiser.",
    wrapper("ForeachDiv"),
    FROM_A2,
    code=_TYPE,
    proof="torch._foreach_div_([<<f64|f32>>(4)], [2.0])",
)
_FOREACH = "exp expm1 log log10 log1p log2 neg reciprocal div.Scalar div.ScalarList addcmul.Tensor"
for _packet, _dot, _overload in (name.partition(".") for name in _FOREACH.split()):
    _both = " ".join(f"_foreach_{_packet}{form}{_dot}{_overload}" for form in ("", "_"))
    breaks(FOREACH_DTYPE, _both, _foreach, dtypes=_WIDE, dtypes_of=("self",))
breaks(FOREACH_DTYPE, "_foreach_zero_", _foreach, dtypes=_WIDE)
breaks(
    FOREACH_DTYPE,
    "_foreach_sub.Scalar _foreach_sub_.Scalar",
    _foreach,
    dtypes=(*_WIDE, torch.uint8, torch.int8, torch.int16, torch.int64),
)
