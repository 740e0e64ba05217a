"""What HCCL refuses."""

import functools
from collections.abc import Sequence

import torch

from npusim.device import formats
from npusim.numerics.dtypes import short_name
from npusim.rules.proof import Proof
from npusim.rules.rule import Rule
from npusim.target import errors
from npusim.target.chips import BEFORE_950
from npusim.target.errors import Code

_GROUP = "pytorch:torch_npu/csrc/distributed/ProcessGroupHCCL.cpp"

_REDUCIBLE = (torch.int8, torch.int16, torch.int32, torch.int64, torch.float16, torch.bfloat16, torch.float32)
_REDUCIBLE_ON_950 = (torch.float64, torch.uint64)
_WIDENED = (torch.bool, torch.uint8)
_TRANSFER_ONLY = (torch.uint16, torch.uint32, torch.float8_e4m3fn, torch.float8_e5m2)
_TRANSFERABLE = {*_REDUCIBLE, *_REDUCIBLE_ON_950, *_WIDENED, *_TRANSFER_ONLY}

require = functools.partial(errors.require, module="DIST")
_rule = functools.partial(Rule, code=(Code.PARAM, "DIST"))

DTYPE = _rule(
    "hccl.dtype",
    "HCCL carries only bool, integers, float16, bfloat16, float32, float64, float8_e4m3fn and float8_e5m2",
    "Send a view of the tensor in one of those dtypes, such as torch.view_as_real(x) or x.view(torch.uint8).",
    "pytorch:torch_npu/csrc/distributed/HCCLUtils.cpp",
    proof=Proof("dist.broadcast(e8m0(4)<<|.view(torch.uint8)>>, 0)", ranks=2),
)
REDUCE_DTYPE = _rule(
    "hccl.reduce_dtype",
    "HCCL does not reduce float8, uint16 or uint32, and `reduce_scatter` takes no bool or uint8",
    "Cast to int32, int64 or float32 before the collective.",
    _GROUP,
    proof=Proof("dist.reduce_scatter_tensor(<<u8(2), u8(4)|i32(2), i32(4)>>)", ranks=2),
)
REDUCE_64_BIT = _rule(
    "hccl.reduce_64_bit",
    "HCCL reduces float64 and uint64 only on the 950",
    "Reduce in float32 or int64, or on the CPU in a group with the backend 'cpu:gloo,npu:hccl'.",
    _GROUP,
    BEFORE_950,
    proof=Proof("dist.all_reduce(<<f64|f32>>(4))", ranks=2),
)
REDUCE_OP = _rule(
    "hccl.reduce_op",
    "HCCL has no `BAND`, `BOR` or `BXOR`, and `PREMUL_SUM` only for floating-point tensors",
    "Use MIN or MAX on flags, or all_gather the values and combine them on each rank.",
    _GROUP,
    proof=Proof("dist.all_reduce(i32(4), dist.ReduceOp.<<BOR|MAX>>)", ranks=2),
)
CONTIGUOUS = _rule(
    "hccl.contiguous",
    "HCCL takes only contiguous tensors",
    "Pass x.contiguous().",
    _GROUP,
    proof=Proof("dist.all_reduce(f32(4, 4)[:, :2]<<|.contiguous()>>)", ranks=2),
)
FORMAT_OFFSET = _rule(
    "hccl.format_offset",
    "HCCL takes a tensor in an internal format only if it starts where its storage does",
    "Cast the tensor to a base format, or clone the slice.",
    _GROUP,
    proof=Proof("dist.all_reduce(nz(f16(2, 16, 16))<<[1:]|>>)", ranks=2),
)
GATHER = _rule(
    "hccl.gather",
    "HCCL has no `gather`: it runs as an `all_gather`, so every rank receives all the data",
    "Call torch.npu.use_compatible_impl(True) on a 910B or 910_93, or call all_gather yourself.",
    "pytorch:torch_npu/distributed/distributed_c10d.py",
    severity="warning",
    proof=Proof(
        """
            parts = [f32(4), f32(4)]
            for root in range(2):
                dist.<<gather(f32(4), parts if rank == root else None, root)|all_gather(parts, f32(4))>>
        """,
        ranks=2,
    ),
)
MISMATCH = _rule(
    "hccl.mismatch",
    "The ranks of a group must agree on each collective, its reduction, root, dtype and element counts",
    "Make every rank reach the same calls in the same order, with tensors of matching size and dtype.",
    _GROUP,
    proof=Proof("dist.all_reduce(f32(4<< + rank|>>))", ranks=2),
)
SHAPE_MISMATCH = _rule(
    "hccl.shape_mismatch",
    "HCCL sees element counts only, so ranks whose shapes differ combine unrelated elements",
    "Give the tensor the same shape on every rank.",
    _GROUP,
    severity="warning",
    proof=Proof("dist.all_reduce(f32(2, 3)<<.view([(2, 3), (3, 2)][rank])|>>)", ranks=2),
)


device_types = {"npu"}  # `npusim size` adds the CPU where it replaces Gloo


def report_mismatch(message: str) -> None:
    MISMATCH.broken(message)
    require(False, message)  # even with the rule off, such a call has no result to go on with


def check_tensors(tensors: Sequence[torch.Tensor], *, any_dense_layout: bool = False, any_layout: bool = False) -> None:
    for tensor in tensors:
        require(tensor.device.type in device_types and not tensor.is_sparse, "Tensors must be NPU and dense", Code.TYPE)
        require(tensor.device == tensors[0].device, "Tensors must be on same NPU device", Code.TYPE)
        if tensor.dtype not in _TRANSFERABLE:
            DTYPE.broken(f"Unsupported data type for HCCL process group: {short_name(tensor.dtype)}")
        if not (any_layout or tensor.is_contiguous()):
            _check_layout(tensor, any_dense_layout)
        if tensor.storage_offset() and formats.is_internal(formats.format_of(tensor)):
            FORMAT_OFFSET.broken("For a tensor of internal format, it's storage_offset must be 0")


def _check_layout(tensor: torch.Tensor, any_dense_layout: bool) -> None:
    layout = f"shape {tuple(tensor.shape)} has strides {tensor.stride()}"
    if any_dense_layout:
        dense = torch.ops.aten.is_non_overlapping_and_dense(tensor)
        CONTIGUOUS.require(dense, f"Tensors must be non-overlapping and dense, but {layout}")
    else:
        channels_last = (torch.channels_last, torch.channels_last_3d)
        dense = any(tensor.is_contiguous(memory_format=order) for order in channels_last)
        CONTIGUOUS.require(dense, f"Tensors must be contiguous, but {layout}")


def check_reduction(collective: str, op: str, dtype: torch.dtype) -> None:
    unsupported = f"HCCL {collective}: Unsupported data type {short_name(dtype)}"
    if dtype in _REDUCIBLE_ON_950:
        REDUCE_64_BIT.broken(unsupported)
    elif dtype in _TRANSFER_ONLY or (dtype in _WIDENED and collective == "reduce_scatter"):
        REDUCE_DTYPE.broken(unsupported)
    if op in ("BAND", "BOR", "BXOR"):
        REDUCE_OP.broken(f"Cannot use ReduceOp.{op} with HCCL")
    elif op == "PREMUL_SUM" and not dtype.is_floating_point:
        REDUCE_OP.broken(f"PreMulSum Data type must be half, float, bfloat16 or double, not {short_name(dtype)}")
