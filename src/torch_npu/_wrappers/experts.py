"""Mixture-of-experts operators whose Python signatures differ from their schemas."""

import torch
from torch import Tensor

__all__ = ["npu_moe_compute_expert_tokens", "npu_moe_finalize_routing"]


def npu_moe_compute_expert_tokens(sorted_experts: Tensor, num_experts: int = 1) -> Tensor:
    return torch.ops.npu.npu_moe_compute_expert_tokens(sorted_experts, num_experts)


def npu_moe_finalize_routing(
    expanded_permuted_rows: Tensor,
    skip1: Tensor | None,
    skip2: Tensor | None,
    bias: Tensor | None,
    scales: Tensor | None,
    expanded_src_to_dst_row: Tensor,
    export_for_source_row: Tensor | None,
    drop_pad_mode: int = 0,
) -> Tensor:
    indices = (expanded_src_to_dst_row, export_for_source_row)
    return torch.ops.npu.npu_moe_finalize_routing(
        expanded_permuted_rows, skip1, skip2, bias, scales, *indices, drop_pad_mode
    )
