"""Token permutation for training, from each token's list of experts."""

import math

import torch
from torch import Tensor

from npusim.device.calls import Arguments
from npusim.numerics.dtypes import FLOATS, INDICES
from npusim.numerics.permutation import combine, combine_backward, require_slots, sort_by_expert
from npusim.numerics.preconditions import has_values, require_range, require_shape
from npusim.ops import row_kernels
from npusim.ops.limits import DOCSTRINGS, limit, warn_unread
from npusim.ops.registry import Tensors, operator
from npusim.target.chips import A2_A3, FROM_A2
from npusim.target.errors import require

_UNPERMUTE_DTYPES = {"permuted_tokens": FLOATS, "sorted_indices": INDICES, "probs": FLOATS}
_UNPERMUTE_SHAPES = "permuted_tokens[_,_] sorted_indices[_] probs[_,_]"
CHOICE_LIMIT = limit(
    "npu_moe_token_permute.top_k",
    "and its relatives take at most 512 experts for a token",
    "Choose fewer experts for each token.",
    A2_A3,
    DOCSTRINGS,
    proof="torch_npu.npu_moe_token_permute(f16(1, 8), i32(1, <<513|512>>))",
)


def _require_unpadded(padded_mode: bool) -> None:
    require(not padded_mode, "padded_mode must be False: no chip supports the padded mode")


def slots_by_token(sorted_indices: Tensor, tokens: int, k: int) -> Tensor:
    require(
        sorted_indices.numel() == tokens * k,
        f"sorted_indices must have {k} entries for each of {tokens} tokens, but has shape {list(sorted_indices.shape)}",
    )
    CHOICE_LIMIT.check(k <= 512, k)
    return sorted_indices.reshape(tokens, k)


def _permute_gradient(grads: Tensors, outputs: Tensors, tokens: Tensor, indices: Tensor) -> Arguments:
    backward = torch.ops.npu.npu_moe_token_permute_grad_v2
    return {"tokens": backward(grads[0], outputs[1], tokens.shape[0], tokens.dtype, math.prod(indices.shape[1:]))}


@operator(
    """npu::npu_moe_token_permute(Tensor tokens, Tensor indices, int? num_out_tokens=None, bool padded_mode=False)
    -> (Tensor, Tensor)""",
    shapes="tokens[T,_] indices[T]|[T,_]",
    gradient=_permute_gradient,
    non_differentiable=(1,),
    unsaved=lambda: ("tokens", "indices", 0),
    chips=FROM_A2,
    source=DOCSTRINGS,
)
def npu_moe_token_permute(tokens: Tensor, indices: Tensor, num_out_tokens: int | None, padded_mode: bool) -> Tensors:
    """A copy of each token for each of its experts, sorted by expert, and each choice's row."""
    _require_unpadded(padded_mode)
    k = math.prod(indices.shape[1:])
    CHOICE_LIMIT.check(k <= 512, k)
    order, slots = sort_by_expert(indices)
    order = order[: num_out_tokens or None]
    if row_kernels.take(tokens) and k:
        return row_kernels.spread(tokens, slots.view(-1, k), len(order)), slots
    return tokens.index_select(0, order // k), slots


@operator(
    """npu::npu_moe_token_permute_grad_v2(Tensor grad_permuted_tokens, Tensor sorted_indices, int tokens_size_0,
    ScalarType tokens_dtype, int num_topK, bool padded_mode=False) -> Tensor""",
    shapes="grad_permuted_tokens[_,_]",
)
def npu_moe_token_permute_grad_v2(
    grad_permuted_tokens: Tensor,
    sorted_indices: Tensor,
    tokens_size_0: int,
    tokens_dtype: torch.dtype,
    num_topK: int,
    padded_mode: bool,
) -> Tensor:
    """The gradient of the tokens, from only their number and dtype."""
    _require_unpadded(padded_mode)
    require_range("tokens_size_0", tokens_size_0, 0)
    require_range("num_topK", num_topK, 0)
    require_slots("sorted_indices", sorted_indices, grad_permuted_tokens.shape[0])
    return combine(grad_permuted_tokens, slots_by_token(sorted_indices, tokens_size_0, num_topK), dtype=tokens_dtype)


@operator(
    """npu::npu_moe_token_permute_grad(Tensor tokens, Tensor grad_permuted_tokens, Tensor indices,
    Tensor sorted_indices, bool padded_mode=False) -> Tensor""",
    shapes="tokens[T,H] grad_permuted_tokens[_,H] indices[T]|[T,_]",
)
def npu_moe_token_permute_grad(
    tokens: Tensor, grad_permuted_tokens: Tensor, indices: Tensor, sorted_indices: Tensor, padded_mode: bool
) -> Tensor:
    """The gradient of the tokens: the sum over each one's copies."""
    return npu_moe_token_permute_grad_v2(
        grad_permuted_tokens, sorted_indices, tokens.shape[0], tokens.dtype, math.prod(indices.shape[1:]), padded_mode
    )


def _unpermute_slots(indices: Tensor, probs: Tensor | None, padded_mode: bool, shape: list[int] | None) -> Tensor:
    _require_unpadded(padded_mode)
    warn_unread("without padded_mode", restore_shape=shape)
    return indices[:, None] if probs is None else slots_by_token(indices, *probs.shape)


def _unpermute_gradient(
    grads: Tensors, permuted_tokens: Tensor, sorted_indices: Tensor, probs: Tensor | None
) -> Arguments:
    found = torch.ops.npu.npu_moe_token_unpermute_grad_v2(
        grads[0],
        sorted_indices,
        permuted_tokens.shape[0],
        permuted_tokens.dtype,
        probs,
        permuted_tokens=None if probs is None else permuted_tokens,
    )
    return dict(zip(("permuted_tokens", "probs"), found))


@operator(
    """npu::npu_moe_token_unpermute(Tensor permuted_tokens, Tensor sorted_indices, Tensor? probs=None,
    bool padded_mode=False, int[]? restore_shape=None) -> Tensor""",
    gradient=_unpermute_gradient,
    unsaved=lambda probs: (0, "permuted_tokens") if probs is None else (0,),
    shapes=_UNPERMUTE_SHAPES,
)
def npu_moe_token_unpermute(
    permuted_tokens: Tensor,
    sorted_indices: Tensor,
    probs: Tensor | None,
    padded_mode: bool,
    restore_shape: list[int] | None = None,
) -> Tensor:
    """Each token's sum of its rows, weighted by `probs`; without them, the rows in their first order."""
    slots = _unpermute_slots(sorted_indices, probs, padded_mode, restore_shape)
    if probs is not None and not (has_values(probs) and probs.all()):
        slots = slots.masked_fill(probs == 0, -1)  # the chip does not read such rows, so they may hold anything
    require_slots("sorted_indices", slots, permuted_tokens.shape[0])
    return combine(permuted_tokens, slots, probs)


@operator(
    """npu::_npu_moe_token_unpermute(Tensor permuted_tokens, Tensor sorted_indices, Tensor? probs=None,
    bool padded_mode=False, int[]? restore_shape=None)
    -> (Tensor unpermuted_tokens, Tensor permuted_tokens_for_backward)""",
    gradient=_unpermute_gradient,
    non_differentiable=(1,),
    unsaved=lambda probs: (0, 1, "permuted_tokens") if probs is None else (0, 1),
    shapes=_UNPERMUTE_SHAPES,
)
def _npu_moe_token_unpermute(
    permuted_tokens: Tensor,
    sorted_indices: Tensor,
    probs: Tensor | None,
    padded_mode: bool,
    restore_shape: list[int] | None = None,
) -> Tensors:
    """`npu_moe_token_unpermute`, and a copy of its rows for backward."""
    return npu_moe_token_unpermute(permuted_tokens, sorted_indices, probs, padded_mode, restore_shape), permuted_tokens


@operator(
    """npu::npu_moe_token_unpermute_grad_v2(Tensor grad_unpermuted_tokens, Tensor sorted_indices,
    int permuted_tokens_size_0, ScalarType permuted_tokens_dtype, Tensor? probs=None, bool padded_mode=False,
    int[]? restore_shape=None, Tensor? permuted_tokens=None) -> (Tensor, Tensor)""",
    shapes="grad_unpermuted_tokens[_,H] permuted_tokens[permuted_tokens_size_0,H] sorted_indices[_] probs[_,_]",
)
def npu_moe_token_unpermute_grad_v2(
    grad_unpermuted_tokens: Tensor,
    sorted_indices: Tensor,
    permuted_tokens_size_0: int,
    permuted_tokens_dtype: torch.dtype,
    probs: Tensor | None,
    padded_mode: bool,
    permuted_tokens: Tensor | None,
    restore_shape: list[int] | None = None,
) -> Tensors:
    """The gradients of the rows and of `probs`; the rows themselves are needed only with `probs`."""
    slots = _unpermute_slots(sorted_indices, probs, padded_mode, restore_shape)
    require_shape("grad_unpermuted_tokens", grad_unpermuted_tokens, slots.shape[0], None)
    require(probs is None or permuted_tokens is not None, "the gradient of probs needs permuted_tokens")
    require_range("permuted_tokens_size_0", permuted_tokens_size_0, 0)
    require_slots("sorted_indices", slots, permuted_tokens_size_0)
    grad, grad_probs = combine_backward(grad_unpermuted_tokens, slots, permuted_tokens_size_0, permuted_tokens, probs)
    if probs is None or grad_probs is None:
        return grad.to(permuted_tokens_dtype), grad.new_zeros(())
    return grad.to(permuted_tokens_dtype), grad_probs.to(probs.dtype)


@operator(
    """npu::npu_moe_token_unpermute_grad(Tensor permuted_tokens, Tensor grad_unpermuted_tokens, Tensor sorted_indices,
    Tensor? probs=None, bool padded_mode=False, int[]? restore_shape=None) -> (Tensor, Tensor)""",
    shapes="grad_unpermuted_tokens[_,H] permuted_tokens[_,H] sorted_indices[_] probs[_,_]",
)
def npu_moe_token_unpermute_grad(
    permuted_tokens: Tensor,
    grad_unpermuted_tokens: Tensor,
    sorted_indices: Tensor,
    probs: Tensor | None,
    padded_mode: bool,
    restore_shape: list[int] | None = None,
) -> Tensors:
    """The gradients of the rows and of `probs`."""
    rows, dtype = permuted_tokens.shape[0], permuted_tokens.dtype
    return npu_moe_token_unpermute_grad_v2(
        grad_unpermuted_tokens, sorted_indices, rows, dtype, probs, padded_mode, permuted_tokens, restore_shape
    )
