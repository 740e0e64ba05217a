"""Token permutation for training, from a [tokens, experts] map of who goes where.

Without `drop_and_pad` every token has the same number of experts, and `sorted_indices` holds slots. With it every
expert has the same number of rows, and `sorted_indices` holds the token in each row.
"""

import torch
from torch import Tensor

from npusim.device.calls import Arguments
from npusim.numerics.dtypes import FLOATS, INDICES
from npusim.numerics.permutation import add_rows, combine, combine_backward, sort_by_expert
from npusim.numerics.preconditions import (
    given,
    has_values,
    require_range,
    require_shape,
    require_values,
    require_within,
)
from npusim.ops.limits import DOCSTRINGS
from npusim.ops.moe.token_permute import CHOICE_LIMIT, slots_by_token
from npusim.ops.registry import Tensors, operator
from npusim.target.errors import require

Results = tuple[Tensor | None, ...]

_MAPS = (torch.bool, torch.int8)
_UNPERMUTE_SHAPES = "sorted_indices[R] permuted_tokens[R,_] restore_shape[2] probs[T,E] routing_map[T,E]"
_UNPERMUTE_DTYPES = {"permuted_tokens": FLOATS, "sorted_indices": INDICES, "probs": FLOATS, "routing_map": _MAPS}


def _experts_of_tokens(marks: Tensor | None, k: int) -> Tensor:
    """Each token's `k` experts in ascending order."""
    routing_map = given("routing_map", marks, "to choose among probs")
    if not has_values(routing_map):
        return routing_map.new_empty(routing_map.shape[0], k, dtype=torch.int64)
    counts = routing_map.count_nonzero(1)
    if (counts != k).any():
        found = f"{int(counts.min())} to {int(counts.max())}"
        require_values(False, f"routing_map must mark {k} experts for every token, but marks {found}")
    return routing_map.nonzero()[:, 1].view(len(routing_map), k)


def _rows_each(name: str, rows: Tensor, count: int, owners: str) -> int:
    each = rows.shape[0] // count if count else 0
    require(each * count == rows.shape[0], f"{name}: {rows.shape[0]} entries do not divide among {count} {owners}")
    return each


def _experts_of_rows(rows: Tensor, expert_count: int, name: str = "sorted_indices") -> Tensor:
    """The expert of each row when all have one capacity."""
    capacity = _rows_each(name, rows, expert_count, "experts")
    return torch.arange(expert_count, device=rows.device)[:, None].expand(-1, capacity).flatten()


def _slots(indices: Tensor, tokens: int, name: str = "sorted_indices") -> Tensor:
    require_within(name, indices, 0, indices.shape[0])
    return slots_by_token(indices, tokens, _rows_each(name, indices, tokens, "tokens"))


def _permute_gradient(
    grads: Tensors, outputs: Tensors, routing_map: Tensor, probs: Tensor | None, drop_and_pad: bool
) -> Arguments:
    tokens, experts = routing_map.shape
    found = torch.ops.npu.npu_moe_token_permute_with_routing_map_grad(
        grads[0], None if probs is None else grads[1], outputs[2], routing_map, experts, tokens, drop_and_pad
    )
    return {"tokens": found[0], "probs": None if probs is None else found[1].view(probs.shape)}


@operator(
    """npu::npu_moe_token_permute_with_routing_map(Tensor tokens, Tensor routing_map, *, Tensor? probs=None,
    int? num_out_tokens=None, bool drop_and_pad=False) -> (Tensor, Tensor, Tensor)""",
    shapes="tokens[T,_] routing_map[T,_]",
    gradient=_permute_gradient,
    non_differentiable=(2,),
    unsaved=lambda: ("tokens", "probs", 0, 1),
    dtypes={"tokens": FLOATS, "probs": FLOATS, "routing_map": _MAPS},
    source=DOCSTRINGS,
)
def npu_moe_token_permute_with_routing_map(
    tokens: Tensor, routing_map: Tensor, probs: Tensor | None, num_out_tokens: int | None, drop_and_pad: bool
) -> Results:
    """The tokens and `probs` that `routing_map` marks, sorted by expert, and the index that undoes it."""
    count, expert_count = routing_map.shape
    rows = count if num_out_tokens is None else num_out_tokens
    require_range("num_out_tokens", rows, 0, routing_map.numel())
    require(probs is None or probs.numel() == routing_map.numel(), "probs must have as many elements as routing_map")
    if drop_and_pad:
        ranked = routing_map.T.to(torch.int8).argsort(dim=1, descending=True, stable=True)
        sources = ranked[:, : rows // max(expert_count, 1)].flatten()
        experts, sorted_indices = _experts_of_rows(sources, expert_count), sources.int()
    else:
        k = rows // count if count else 0
        CHOICE_LIMIT.check(k <= 512, k)
        chosen = _experts_of_tokens(routing_map, k)
        order, sorted_indices = sort_by_expert(chosen)
        sources, experts = order // max(k, 1), chosen.flatten()[order]
    permuted_probs = None if probs is None else probs.reshape(routing_map.shape)[sources, experts]
    return tokens.index_select(0, sources), permuted_probs, sorted_indices


@operator(
    """npu::npu_moe_token_permute_with_routing_map_grad(Tensor permuted_token_out_grad, Tensor? probs_grad,
    Tensor sorted_indices, Tensor routing_map, SymInt experts_num, SymInt tokens_num, bool drop_and_pad)
    -> (Tensor, Tensor)""",
    shapes="sorted_indices[R] permuted_token_out_grad[R,_] probs_grad[R] routing_map[tokens_num,experts_num]",
)
def npu_moe_token_permute_with_routing_map_grad(
    permuted_token_out_grad: Tensor,
    probs_grad: Tensor | None,
    sorted_indices: Tensor,
    routing_map: Tensor,
    experts_num: int,
    tokens_num: int,
    drop_and_pad: bool,
) -> Results:
    """The gradients of the tokens and of `probs`."""
    grad_probs = None if probs_grad is None else probs_grad.new_zeros(tokens_num, experts_num)
    if drop_and_pad:
        require_within("sorted_indices", sorted_indices, 0, tokens_num)
        grad = add_rows(permuted_token_out_grad, sorted_indices, tokens_num)
        if grad_probs is not None and probs_grad is not None:
            grad_probs[sorted_indices, _experts_of_rows(sorted_indices, experts_num)] = probs_grad
    else:
        slots = _slots(sorted_indices, tokens_num)
        grad = combine(permuted_token_out_grad, slots)
        if grad_probs is not None and probs_grad is not None:
            grad_probs.scatter_(1, _experts_of_tokens(routing_map, slots.shape[1]), probs_grad[slots])
    return grad.to(permuted_token_out_grad.dtype), grad_probs


def _unpermute_gradient(
    grads: Tensors,
    permuted_tokens: Tensor,
    sorted_indices: Tensor,
    restore_shape: list[int],
    probs: Tensor | None,
    routing_map: Tensor | None,
    drop_and_pad: bool,
) -> Arguments:
    rows = sorted_indices  # in the padded mode the backward operator takes (row, token) pairs in any order
    if drop_and_pad:
        rows = torch.arange(rows.shape[0], dtype=rows.dtype, device=rows.device)
    kept = None if probs is None else permuted_tokens
    found = torch.ops.npu.npu_moe_token_unpermute_with_routing_map_grad(
        grads[0], rows, sorted_indices, routing_map, kept, probs, drop_and_pad, restore_shape
    )
    return dict(zip(("permuted_tokens", "probs"), found))


@operator(
    """npu::_npu_moe_token_unpermute_with_routing_map(Tensor permuted_tokens, Tensor sorted_indices,
    int[] restore_shape, *, Tensor? probs=None, Tensor? routing_map=None, bool drop_and_pad=False)
    -> (Tensor, Tensor, Tensor, Tensor)""",
    gradient=_unpermute_gradient,
    non_differentiable=(1, 2, 3),
    unsaved=lambda probs: (0, "permuted_tokens") if probs is None else (0,),
    shapes=_UNPERMUTE_SHAPES,
)
def _npu_moe_token_unpermute_with_routing_map(
    permuted_tokens: Tensor,
    sorted_indices: Tensor,
    restore_shape: list[int],
    probs: Tensor | None,
    routing_map: Tensor | None,
    drop_and_pad: bool,
) -> Results:
    """The unpermuted tokens, then the rows in order of token, the token of each, and the weights that were used."""
    (count, hidden), weights = restore_shape, None
    require_range("restore_shape", restore_shape, 0)
    require_shape("permuted_tokens, by restore_shape,", permuted_tokens, None, hidden)
    if (table := routing_map if probs is None else probs) is not None:
        require_shape("probs or routing_map, by restore_shape,", table, count, None)
    if drop_and_pad:
        require_within("sorted_indices", sorted_indices, 0, count)
        weighted = permuted_tokens
        if probs is not None:
            weights = probs[sorted_indices, _experts_of_rows(sorted_indices, probs.shape[1])]
            weighted = permuted_tokens * weights.float()[:, None]
        result = add_rows(weighted, sorted_indices, count).to(permuted_tokens.dtype)
        tokens, rows = sorted_indices.sort(stable=True)
    else:
        slots = _slots(sorted_indices, count)
        if probs is not None:
            weights = probs.gather(1, _experts_of_tokens(routing_map, slots.shape[1]))
        result, rows = combine(permuted_tokens, slots, weights), sorted_indices
        tokens = torch.arange(count, device=slots.device)[:, None].expand_as(slots).flatten()
    kind = sorted_indices.dtype
    return result, rows.to(kind), tokens.to(kind), None if weights is None else weights.flatten()


@operator(
    """npu::npu_moe_token_unpermute_with_routing_map(Tensor permuted_tokens, Tensor sorted_indices,
    int[] restore_shape, *, Tensor? probs=None, Tensor? routing_map=None, bool drop_and_pad=False) -> Tensor""",
    gradient=_unpermute_gradient,
    unsaved=lambda probs: (0, "permuted_tokens") if probs is None else (0,),
    shapes=_UNPERMUTE_SHAPES,
)
def npu_moe_token_unpermute_with_routing_map(
    permuted_tokens: Tensor,
    sorted_indices: Tensor,
    restore_shape: list[int],
    probs: Tensor | None,
    routing_map: Tensor | None,
    drop_and_pad: bool,
) -> Tensor | None:
    """Each token's sum of its rows, weighted by the entries of `probs` that `routing_map` marks."""
    return _npu_moe_token_unpermute_with_routing_map(
        permuted_tokens, sorted_indices, restore_shape, probs, routing_map, drop_and_pad
    )[0]


@operator(
    """npu::npu_moe_token_unpermute_with_routing_map_grad(Tensor unpermuted_tokens_grad, Tensor out_index,
    Tensor permuted_token_id, Tensor? routing_map, Tensor? permuted_tokens, Tensor? probs, bool drop_and_pad,
    int[] restore_shape) -> (Tensor, Tensor)""",
    shapes="""unpermuted_tokens_grad[T,H] out_index[R] permuted_token_id[R] permuted_tokens[R,H] probs[T,E]
    routing_map[T,E]""",
)
def npu_moe_token_unpermute_with_routing_map_grad(
    unpermuted_tokens_grad: Tensor,
    out_index: Tensor,
    permuted_token_id: Tensor,
    routing_map: Tensor | None,
    permuted_tokens: Tensor | None,
    probs: Tensor | None,
    drop_and_pad: bool,
    restore_shape: list[int] | None = None,
) -> Results:
    """The gradients of the rows and of `probs`."""
    require_shape("unpermuted_tokens_grad, by restore_shape,", unpermuted_tokens_grad, *restore_shape or (None, None))
    require(probs is None or permuted_tokens is not None, "the gradient of probs needs permuted_tokens")
    grad, row_count, tokens = unpermuted_tokens_grad, out_index.shape[0], permuted_token_id
    if drop_and_pad:  # each row counts as a token of its own, with one choice
        require_within("permuted_token_id", tokens, 0, grad.shape[0])
        require_within("out_index", out_index, 0, row_count)
        grad, slots = grad.index_select(0, tokens), out_index[:, None]
    else:
        slots = _slots(out_index, grad.shape[0], "out_index")
        tokens = torch.arange(grad.shape[0], device=grad.device)
    if probs is None:
        return combine_backward(grad, slots, row_count, None, None)
    if drop_and_pad:
        experts = _experts_of_rows(out_index, probs.shape[1], "out_index")[slots]
    else:
        experts = _experts_of_tokens(routing_map, slots.shape[1])
    places = (tokens[:, None], experts)
    grad_rows, grad_weights = combine_backward(grad, slots, row_count, permuted_tokens, probs[places])
    assert grad_weights is not None
    return grad_rows, grad.new_zeros(probs.shape).index_put_(places, grad_weights.to(grad.dtype))
