"""Speculative decoding: the inputs of a draft model, from those of its target."""

import torch
from torch import Tensor

from npusim.integration.adapters import adapter
from npusim.numerics.preconditions import has_values, require_range, require_values
from npusim.ops.registry import Tensors


@adapter(
    """_C_ascend::npu_copy_and_expand_eagle_inputs(Tensor target_token_ids, Tensor target_positions,
    Tensor next_token_ids, Tensor query_start_loc, Tensor query_end_loc, int padding_token_id,
    int parallel_drafting_token_id, int num_padding_slots_per_request, bool shift_input_ids, int total_draft_tokens)
    -> (Tensor out_input_ids, Tensor out_positions, Tensor out_is_rejected_token_mask, Tensor out_is_masked_token_mask,
    Tensor out_new_token_indices, Tensor out_hidden_state_mapping)""",
    shapes="target_token_ids[T] target_positions[_] next_token_ids[B] query_start_loc[B+1] query_end_loc[B]",
)
def npu_copy_and_expand_eagle_inputs(
    target_token_ids: Tensor,
    target_positions: Tensor,
    next_token_ids: Tensor,
    query_start_loc: Tensor,
    query_end_loc: Tensor,
    padding_token_id: int,
    parallel_drafting_token_id: int,
    num_padding_slots_per_request: int,
    shift_input_ids: bool,
    total_draft_tokens: int,
) -> Tensors:
    """For each request: its accepted tokens, the next one, those to be drafted, and padding for the rejected."""
    slots, tokens = num_padding_slots_per_request, target_token_ids
    require_range("num_padding_slots_per_request", slots, 1)
    require_range("total_draft_tokens", total_draft_tokens, 0)
    ids, positions = (tokens.new_zeros(total_draft_tokens, dtype=torch.int32) for _ in range(2))
    is_rejected, is_masked = (torch.zeros_like(ids, dtype=torch.int8) for _ in range(2))
    new_places, moved_to = ids.new_zeros(next_token_ids.shape[0], slots), ids.new_zeros(tokens.shape)
    bounds = (
        zip(query_start_loc.tolist(), query_end_loc.tolist(), query_start_loc[1:].tolist()) if has_values(ids) else ()
    )
    for request, (start, last, stop) in enumerate(bounds):
        is_ordered = 0 <= start <= last < stop <= min(len(tokens), len(target_positions) + stop - start - 1)
        require_values(is_ordered, f"request {request} has the tokens {start} to {stop}, and accepts up to {last}")
        accepted, first = tokens[start + shift_input_ids : last + 1], start + request * (slots - shift_input_ids)
        new = first + len(accepted)
        rejected, end = new + slots, new + slots + stop - last - 1
        require_values(end <= total_draft_tokens, f"total_draft_tokens is {total_draft_tokens}, but {end} are needed")
        ids[first:new], ids[new] = accepted, next_token_ids[request]
        ids[new + 1 : rejected], is_masked[new + 1 : rejected] = parallel_drafting_token_id, 1
        ids[rejected:end], is_rejected[rejected:end] = padding_token_id, 1
        positions[first:rejected] = target_positions[start] + torch.arange(rejected - first)
        new_places[request] = torch.arange(new, rejected)
        if shift_input_ids:
            moved_to[start:stop] = first + torch.arange(stop - start)
    return ids, positions, is_rejected, is_masked, new_places.flatten(), moved_to
