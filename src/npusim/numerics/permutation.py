"""The one token permutation.

Each token makes `k` choices of expert. Sorting all choices by expert gives the rows that the experts work on:
`order[row]` is the choice in a row, and `slots[choice]` is the row of a choice. A slot that is no row was dropped.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from npusim.numerics.preconditions import has_values, lies_within, require_within

_BLOCK = 1 << 18  # elements widened at a time, so that they stay in the cache


def are_within(places: Tensor, count: int) -> bool:
    """Whether there are values, and all lie in [0, count)."""
    return has_values(places) and places.numel() > 0 and lies_within(places, 0, count)


def require_slots(name: str, slots: Tensor, row_count: int) -> None:
    """Each is a row, or marks a dropped choice: by -1, or by a row that was cut off the end of the permutation."""
    if has_values(slots) and not are_within(slots, row_count):
        require_within(name, slots, -1, max(row_count, slots.numel()))


def invert(order: Tensor) -> Tensor:
    """The inverse of a permutation, as int32."""
    places = torch.arange(order.shape[0], dtype=torch.int32, device=order.device)
    return torch.zeros_like(places).scatter_(0, order, places)


def sort_by_expert(experts: Tensor) -> tuple[Tensor, Tensor]:
    """Returns `order` and `slots`. The choices of one expert keep their order."""
    chosen = experts.flatten()
    if has_values(chosen) and len(chosen) > 1024 and are_within(chosen, 1 << 16):  # NumPy sorts 16 bits by radix
        order = torch.from_numpy(chosen.numpy().astype("uint16").argsort(kind="stable"))
    else:
        order = chosen.argsort(stable=True)
    return order, invert(order)


def count_choices(experts: Tensor, expert_count: int) -> Tensor:
    """How often each expert is chosen, as int64. Other numbers are not counted."""
    chosen = experts.flatten().long()
    if are_within(chosen, expert_count):
        return chosen.bincount(minlength=expert_count)
    bins = chosen.masked_fill((chosen < 0) | (chosen >= expert_count), expert_count)
    return chosen.new_zeros(expert_count + 1).scatter_add_(0, bins, torch.ones_like(bins))[:expert_count]


def take_rows(rows: Tensor, places: Tensor) -> Tensor:
    """`rows[places]` for one-dimensional places, with zeros where a place is no row."""
    if not has_values(rows) or rows.shape[0] == 0:
        return rows.new_zeros(places.shape[0], *rows.shape[1:])
    if rows.is_floating_point() and rows.dtype.itemsize == 1:  # not all of these have indexing kernels
        return take_rows(rows.view(torch.uint8), places).view(rows.dtype)
    if are_within(places, rows.shape[0]):
        return rows.index_select(0, places)
    inside = places.clamp(0, rows.shape[0] - 1)
    return rows.index_select(0, inside).index_fill_(0, (inside != places).nonzero()[:, 0], 0)


def combine(rows: Tensor, slots: Tensor, weights: Tensor | None = None, dtype: torch.dtype | None = None) -> Tensor:
    """For `slots` and `weights` of shape [tokens, k], each token's weighted sum of its rows, added in float32."""
    (tokens, k), width, dtype = slots.shape, rows.shape[1], dtype or rows.dtype
    if not has_values(rows) or not rows.numel() or not slots.numel():
        return rows.new_zeros(tokens, width, dtype=dtype)
    if weights is None and k == 1:
        return take_rows(rows, slots.flatten()).to(dtype)
    weights = torch.ones(tokens, k) if weights is None else weights.float()
    if rows.dtype == torch.float32 and are_within(slots, len(rows)):
        return F.embedding_bag(slots, rows.detach(), mode="sum", per_sample_weights=weights.detach()).to(dtype)
    result = rows.new_empty(tokens, 1, width, dtype=dtype)
    step = max(1, _BLOCK // (k * width))
    for sums, places, factors in zip(result.split(step), slots.split(step), weights[:, None].split(step)):
        sums.copy_(torch.bmm(factors, take_rows(rows, places.flatten()).float().view(-1, k, width)))
    return result.view(tokens, width)


def combine_backward(
    grad: Tensor, slots: Tensor, row_count: int, rows: Tensor | None, weights: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    """The gradients of `combine` for its rows, which no two slots share, and in float32 for its weights."""
    k = slots.shape[1]
    places = slots.flatten().long()
    places = places.masked_fill((places < 0) | (places >= row_count), row_count)
    choices = torch.arange(places.shape[0], device=places.device)
    order = places.new_full((row_count + 1,), -1).scatter_(0, places, choices)[:row_count]
    if weights is None or rows is None:
        return take_rows(grad, order // k), None
    grad_rows = combine(grad, order[:, None] // k, take_rows(weights.flatten(), order)[:, None])
    grad_weights = grad.new_empty(slots.shape, dtype=torch.float32)
    if has_values(grad) and slots.numel():
        step = max(1, _BLOCK // max(1, k * grad.shape[1]))
        for products, part, seeds in zip(grad_weights.split(step), slots.split(step), grad.split(step)):
            taken = take_rows(rows, part.flatten()).float().unflatten(0, part.shape)
            products.copy_(torch.bmm(seeds[:, None].float(), taken.mT)[:, 0])
    return grad_rows, grad_weights


def add_rows(rows: Tensor, tokens: Tensor, token_count: int) -> Tensor:
    """The float32 sum of each token's rows, for when tokens have different numbers of rows."""
    return rows.new_zeros(token_count, rows.shape[1], dtype=torch.float32).index_add_(0, tokens.long(), rows.float())
