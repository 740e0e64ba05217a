"""Joining attention over parts of the keys, as ring and context-parallel attention do."""

import itertools

import torch
from torch import Tensor

from npusim.numerics.attention.core import Attended, from_log_sum_exp, merge
from npusim.numerics.attention.layouts import from_bnsd, from_sequence_major, runs, to_bnsd, to_sequence_major
from npusim.numerics.dtypes import FLOATS
from npusim.numerics.preconditions import given, require_choice, require_rank, require_shape
from npusim.ops.attention.training import COPIES
from npusim.ops.limits import DOCSTRINGS, limit
from npusim.ops.registry import operator
from npusim.target.chips import FROM_A2
from npusim.target.errors import require

_SIZES = limit(
    "npu_attention_update.size",
    "merges at most 16 parts, with heads of a multiple of 8 elements, and at most 512",
    "Merge in two rounds, or pad the heads.",
)


@operator(
    "npu::npu_attention_update(Tensor[] lse, Tensor[] local_out, int update_type) -> (Tensor, Tensor)",
    dtypes={"lse": (torch.float32,), "local_out": FLOATS},
    chips=FROM_A2,
)
def npu_attention_update(lse: list[Tensor], local_out: list[Tensor], update_type: int) -> tuple[Tensor, Tensor | None]:
    """Merge outputs by their log-sum-exp, and with `update_type` 1 return the merged one too."""
    require_choice("update_type", update_type, 0, 1)
    require(len(lse) == len(local_out) > 0, f"lse has {len(lse)} tensors and local_out {len(local_out)}; give one each")
    require_rank("local_out", local_out[0], 2)
    rows, size = local_out[0].shape
    for index, (column, out) in enumerate(zip(lse, local_out)):
        require_shape(f"lse[{index}]", column, rows)
        require_shape(f"local_out[{index}]", out, rows, size)
    _SIZES.check(len(lse) <= 16 and size % 8 == 0 and size <= 512, f"{len(lse)} parts with heads of {size}")
    merged = merge([from_log_sum_exp(out, column[:, None]) for column, out in zip(lse, local_out)])
    return merged.out.to(local_out[0].dtype), merged.log_sum_exp()[:, 0] if update_type else None


@operator(
    """npu::npu_ring_attention_update(Tensor prev_attn_out, Tensor prev_softmax_max, Tensor prev_softmax_sum,
    Tensor cur_attn_out, Tensor cur_softmax_max, Tensor cur_softmax_sum, *, Tensor? actual_seq_qlen=None,
    str input_layout="SBH", str input_softmax_layout="") -> (Tensor, Tensor, Tensor)""",
    shape=lambda prev_attn_out, prev_softmax_max, prev_softmax_sum: (prev_attn_out, prev_softmax_max, prev_softmax_sum),
    dtypes={
        "prev_attn_out": FLOATS,
        "actual_seq_qlen": (torch.int64,),
        **{f"{a}_softmax_{b}": (torch.float32,) for a, b in itertools.product(("prev", "cur"), ("max", "sum"))},
    },
    chips=FROM_A2,
    source=DOCSTRINGS,
)
def npu_ring_attention_update(
    prev_attn_out: Tensor,
    prev_softmax_max: Tensor,
    prev_softmax_sum: Tensor,
    cur_attn_out: Tensor,
    cur_softmax_max: Tensor,
    cur_softmax_sum: Tensor,
    actual_seq_qlen: Tensor | None,
    input_layout: str,
    input_softmax_layout: str,
) -> tuple[Tensor, ...]:
    """Merge two results of `npu_fusion_attention`: outputs, softmax maxima and softmax sums."""
    require_choice("input_layout", input_layout, "SBH", "TND")
    require_choice("input_softmax_layout", input_softmax_layout, "", "SBH", "TND")
    require_rank("prev_attn_out", prev_attn_out, 3)
    require_shape("cur_attn_out", cur_attn_out, *prev_attn_out.shape)
    dtype, packed = prev_attn_out.dtype, input_layout == "TND"
    require(cur_attn_out.dtype == dtype, f"cur_attn_out must have the same dtype, {dtype}, not {cur_attn_out.dtype}")
    require_rank("prev_softmax_max", prev_softmax_max, 3 if packed else 4)
    outs = [to_bnsd(out, input_layout, prev_softmax_max.shape[1], "attn_out") for out in (prev_attn_out, cur_attn_out)]
    batch, heads, tokens, _ = outs[0].shape
    shape = (tokens, heads, COPIES) if packed else (batch, heads, tokens, COPIES)
    sequences = []  # those whose statistics run head by head
    if packed:
        ends = given("actual_seq_qlen", actual_seq_qlen, "in layout TND").flatten().tolist()
        sequences = [] if input_softmax_layout == "TND" else runs(ends, tokens, "actual_seq_qlen")

    def load(stored: Tensor) -> Tensor:
        require_shape("each softmax maximum and sum", stored, *shape)
        column = stored[..., :1]
        return to_bnsd(from_sequence_major(column, sequences), "TND", heads, "softmax") if packed else column

    def store(column: Tensor) -> Tensor:
        return (to_sequence_major(from_bnsd(column, "TND"), sequences) if packed else column).expand(shape).contiguous()

    earlier = Attended(outs[0], load(prev_softmax_max), load(prev_softmax_sum))
    out, maximum, total = merge([earlier, Attended(outs[1], load(cur_softmax_max), load(cur_softmax_sum))])
    return from_bnsd(out, input_layout, dtype), store(maximum), store(total)
