"""Defects in the kernels behind ATen's operators."""

import torch
from torch import Tensor

from npusim.ops.defects import defect
from npusim.target.chips import Family


@defect(
    "right_shift.mixed_dtypes",
    "`>>` of an int32 tensor by an int64 one with no dimensions crashes the kernel (507018, aicpu exception)",
    "Shift by a Python int, or by a tensor of the same dtype.",
    "triton-lang/triton-ascend#472",
    operators="aten::__rshift__.Tensor aten::__irshift__.Tensor",
    dtypes=(torch.int64,),
    proof="i32(4, 4) >> <<i64([0, 4])[1]|4>>",
)
def _shifts_by_a_wider_scalar(self: Tensor, other: Tensor) -> bool:
    return self.dtype == torch.int32 and self.dim() > 0 and not other.dim() and not other.is_cpu


@defect(
    "index_put.mask",
    "`x[mask] = rows` crashes the kernel (507018, aicpu exception), and every later operator fails",
    "Use x.index_copy_(0, mask.nonzero()[:, 0], rows).",
    "Ascend/pytorch#153",
    (Family.P310,),
    operators="aten::index_put aten::index_put_ aten::_index_put_impl_",
    proof="""
        x, rows, mask = f16(171, 2048), f16(20, 2048), torch.arange(171).npu() < 20
        <<x[mask] = rows|x.index_copy_(0, mask.nonzero()[:, 0], rows)>>
    """,
)
def _puts_rows_by_mask(self: Tensor, indices: list[Tensor | None], values: Tensor) -> bool:
    masks = [index for index in indices if index is not None and index.dtype == torch.bool]
    return len(masks) == len(indices) == 1 and masks[0].dim() < self.dim() and values.dim() > 1 and values.numel() > 0


@defect(
    "index_fill.int32",
    "`index_fill` of int32 is refused (call aclnnInplaceIndexFill failed, 161002)",
    "Use torch.where with a mask of the rows.",
    "vllm-project/vllm-ascend#11191",
    (Family.P310,),
    operators=" ".join(f"aten::index_fill{end}.int_{kind}" for end in ("", "_") for kind in ("Scalar", "Tensor")),
    dtypes=(torch.int32,),
    proof="<<i32|f32>>(4, 2).index_fill_(0, i64([1]), -1)",
)
def _fills_int32(self: Tensor) -> bool:
    return self.dtype == torch.int32 and self.numel() > 0
