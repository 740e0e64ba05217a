"""Moving a decoder's batch on by the tokens that were sampled."""

import torch
import torch.nn.functional as F
from torch import Tensor

from npusim.numerics.preconditions import has_values, require_range, require_shape, require_within
from npusim.ops.limits import limit
from npusim.ops.registry import operator
from npusim.target import machine
from npusim.target.chips import FROM_A2
from npusim.target.errors import require

_PADDED_BATCH = limit(
    "npu_advance_step_flashattn.num_seqs",
    "needs `num_seqs` above `num_queries` unless it is given `spec_token`",
    "Pad the batch with one more sequence.",
    proof="sample(npu_advance_step_flashattn, sampled_token_ids=i64(<<3|2>>, 1), num_queries=<<3|2>>)",
)
_DRAFTS = limit(
    "npu_advance_step_flashattn.num_queries",
    "needs `num_seqs` equal to `num_queries` when it is given `spec_token`",
    "Pass the number of sequences for both.",
    proof="sample(npu_advance_step_flashattn[1], num_queries=<<1|2>>)",
)


@operator(
    """npu::npu_advance_step_flashattn(Tensor(a!) input_tokens, Tensor sampled_token_ids, Tensor(b!) input_positions,
    Tensor(c!) seq_lens, Tensor(d!) slot_mapping, Tensor block_tables, int num_seqs, int num_queries, int block_size, *,
    Tensor? spec_token=None, Tensor? accepted_num=None) -> ()""",
    shapes="block_tables[num_seqs,_+] spec_token[num_seqs,_] accepted_num[num_seqs]",
    dtypes=dict.fromkeys(
        ("input_tokens", "sampled_token_ids", "input_positions", "seq_lens", "slot_mapping", "block_tables"),
        (torch.int64,),
    ),
    chips=FROM_A2,
    limits="Without `spec_token` the chip stops after one query for each vector core; here all of them advance.",
)
def npu_advance_step_flashattn(
    input_tokens: Tensor,
    sampled_token_ids: Tensor,
    input_positions: Tensor,
    seq_lens: Tensor,
    slot_mapping: Tensor,
    block_tables: Tensor,
    num_seqs: int,
    num_queries: int,
    block_size: int,
    spec_token: Tensor | None,
    accepted_num: Tensor | None,
) -> None:
    """Updates a decoder's tokens, positions, lengths and cache slots in place for the next step."""
    require_range("block_size", block_size, 1)
    require_range("num_queries", num_queries, 1, num_seqs)
    require((spec_token is None) == (accepted_num is None), "spec_token and accepted_num go together")
    width = 1 if spec_token is None else 1 + spec_token.shape[1]
    state = {"input_tokens": input_tokens, "input_positions": input_positions, "seq_lens": seq_lens}
    for name, tensor in (*state.items(), ("slot_mapping", slot_mapping)):
        require_shape(name, tensor, num_seqs * width)
    require_shape("sampled_token_ids", sampled_token_ids, num_queries if spec_token is None else num_seqs, width)
    rule, fits = (_PADDED_BATCH, num_seqs > num_queries) if spec_token is None else (_DRAFTS, num_seqs == num_queries)
    rule.check(fits, f"{num_seqs} and {num_queries}")
    if not has_values(input_tokens):
        return
    block_count, sequences = block_tables.shape[1], torch.arange(num_seqs)

    if spec_token is None or accepted_num is None:
        tokens, positions = sampled_token_ids[:, 0], seq_lens[:num_queries].clone()
        require_within("seq_lens", positions, 0, block_count * block_size)
        # The chip looks every block up in the table's first row, and adds the start of the sequence's own row.
        blocks = block_tables[0, positions // block_size] + block_count * sequences[:num_queries]
        padding = slice(num_queries, None, machine.chip().vector_cores or num_seqs)  # it clears one entry a round
        input_tokens[padding], input_positions[padding], slot_mapping[padding] = 0, 0, -1
    else:
        last = F.pad(sampled_token_ids, (0, 1), value=-1).argmin(1) - 1  # -1 fills the places of rejected tokens
        tokens = torch.cat((sampled_token_ids[sequences, last, None], spec_token), 1).flatten()
        positions = input_positions + accepted_num.repeat_interleave(width) + 1
        require_within("the new input_positions", positions, 0, block_count * block_size)
        blocks = block_tables[sequences.repeat_interleave(width), positions // block_size]
    live = slice(len(tokens))
    input_tokens[live], input_positions[live], seq_lens[live] = tokens, positions, positions + 1
    slot_mapping[live] = blocks * block_size + positions % block_size
