"""Limits of routing and sampling."""

import torch
from torch import Tensor

from npusim.numerics.dtypes import FLOATS
from npusim.numerics.preconditions import has_values
from npusim.ops.limits import bound
from npusim.target.chips import A2_A3
from npusim.target.releases import before


@bound(
    "npu_moe_init_routing_v2.dtypes",
    "before the 950 takes floating or int8 tokens, and a float32 `scale`",
    "Cast them.",
    proof="torch_npu.npu_moe_init_routing_v2(f16(4, 16), i32(4, 2), scale=<<f16|f32>>(4), expert_num=4)",
)
def _routes_known_dtypes(x: Tensor, scale: Tensor | None) -> bool:
    return x.dtype in (*FLOATS, torch.int8) and (scale is None or scale.dtype == torch.float32)


@bound(
    "npu_moe_init_routing_v2.quant_mode",
    "before the 950 quantises only to int8: `quant_mode` -1, 0 or 1",
    "Pass quant_mode=1.",
    A2_A3,
    doubtful=True,
    proof="torch_npu.npu_moe_init_routing_v2(f16(4, 16), i32(4, 2), expert_num=4, quant_mode=<<13|1>>)",
)
def _quantises_to_int8(quant_mode: int) -> bool:
    return quant_mode <= 1


@bound(
    "npu_moe_finalize_routing.skip2",
    "takes `skip2` only with `skip1`",
    "Pass it as skip1.",
    proof="""
        skips = <<None, f16(4, 16)|f16(4, 16), None>>
        torch_npu.npu_moe_finalize_routing(f16(4, 16), *skips, None, f16(4, 1), i32([0, 1, 2, 3]), None)
    """,
)
def _skips_come_in_order(skip1: Tensor | None, skip2: Tensor | None) -> bool:
    return skip1 is not None or skip2 is None


@bound(
    "npu_moe_gating_top_k.group_size",
    "needs more than 2 experts in a group",
    "Use fewer groups.",
    doubtful=True,
    proof="torch_npu.npu_moe_gating_top_k(f32(4, 8), 2, k_group=1, group_count=<<4|2>>)",
)
def _groups_are_large(x: Tensor, k_group: int, group_count: int) -> bool:
    return k_group == group_count or x.shape[1] > 2 * group_count


@bound(
    "npu_moe_gating_top_k.renorm",
    "takes only `renorm=0`",
    "Divide the weights by their sum yourself.",
    doubtful=True,
    proof="torch_npu.npu_moe_gating_top_k(f32(4, 8), 2, renorm=<<1|0>>)",
)
def _does_not_renormalise(renorm: int) -> bool:
    return not renorm


@bound(
    "npu_top_k_top_p.k",
    "before CANN 9.0.0 takes a `k` of at most 1024",
    "Sort and mask with plain operators for a larger k.",
    source="vllm-project/vllm-ascend#6098",
    severity="warning",
    releases=before("9.0.0"),
    reads_values=True,
    proof="torch_npu.npu_top_k_top_p(f32(1, 2048), f32(1), i32([<<1025|1024>>]))",
)
def _keeps_few(k: Tensor | None) -> bool:
    return k is None or not has_values(k) or bool((k <= 1024).all())
