"""Defects in the kernels that route tokens to experts."""

import torch
from torch import Tensor

from npusim.ops.defects import defect
from npusim.target.chips import Family


@defect(
    "npu_moe_gating_top_k_softmax.float32",
    "`npu_moe_gating_top_k_softmax` has a kernel only for float16",
    "Cast the logits to float16.",
    "vllm-project/vllm-ascend@182b75ea84:vllm_ascend/_310p/fused_moe/grouped_topk_router.py",
    (Family.P310,),
    operators="npu::npu_moe_gating_top_k_softmax",
    proof="torch_npu.npu_moe_gating_top_k_softmax(<<f32|f16>>(4, 8), k=2)",
)
def _gates_float32(x: Tensor) -> bool:
    return x.dtype == torch.float32
