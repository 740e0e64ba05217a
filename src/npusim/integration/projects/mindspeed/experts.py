"""The extensions behind `--use-fused-moe-token-permute-and-unpermute`. They take only bfloat16."""

import torch
from torch import Tensor

from npusim.integration.adapters import host_function
from npusim.numerics.preconditions import require_dtype


@host_function("npu_moe_token_permute::npu_moe_token_permute")
def permute(
    tokens: Tensor, indices: Tensor, num_out_tokens: int | None = 0, padded_mode: bool | None = False
) -> list[Tensor]:
    require_dtype((torch.bfloat16,), tokens=tokens)
    return list(torch.ops.npu.npu_moe_token_permute(tokens, indices, num_out_tokens, bool(padded_mode)))


@host_function("npu_moe_token_unpermute::npu_moe_token_unpermute")
def unpermute(
    permuted_tokens: Tensor,
    sorted_indices: Tensor,
    probs: Tensor | None = None,
    padded_mode: bool | None = False,
    restore_shape: list[int] | None = None,
) -> Tensor:
    require_dtype((torch.bfloat16,), permuted_tokens=permuted_tokens, probs=probs)
    require_dtype((torch.int32,), sorted_indices=sorted_indices)
    return torch.ops.npu.npu_moe_token_unpermute(
        permuted_tokens, sorted_indices, probs, bool(padded_mode), restore_shape
    )
