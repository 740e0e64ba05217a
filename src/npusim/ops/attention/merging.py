"""Joining attention over parts of the keys, as ring and context-parallel attention do."""

import torch
from torch import Tensor

from npusim.numerics.attention.core import Attended, from_log_sum_exp, merge
from npusim.numerics.attention.layouts import from_bnsd, runs, to_bnsd
from npusim.numerics.dtypes import FLOATS
from npusim.numerics.preconditions import given, has_values, require_choice, require_values
from npusim.numerics.shapes import require_shapes
from npusim.ops.attention.training import load_statistics, store_statistics
from npusim.ops.limits import DOCSTRINGS, check_same_dtype, limit, same_dtype, warn_unread
from npusim.ops.registry import operator
from npusim.target.chips import FROM_A2
from npusim.target.errors import require

_SIZES = limit(
    "npu_attention_update.size",
    "merges at most 16 parts, with heads of a multiple of 8 elements, and at most 512",
    "Merge in two rounds, or pad the heads.",
    proof="sample(npu_attention_update, local_out=[f16(3, <<12|16>>)] * 2)",
)
_SAME_DTYPE = same_dtype("npu_ring_attention_update", "prev_attn_out", "cur_attn_out", source=DOCSTRINGS)
_STATISTICS = ("prev_softmax_max", "prev_softmax_sum", "cur_softmax_max", "cur_softmax_sum")


@operator(
    "npu::npu_attention_update(Tensor[] lse, Tensor[] local_out, int update_type) -> (Tensor, Tensor)",
    shapes="local_out[T,D] lse[T]",
    dtypes={"lse": (torch.float32,), "local_out": FLOATS},
    chips=FROM_A2,
)
def npu_attention_update(lse: list[Tensor], local_out: list[Tensor], update_type: int) -> tuple[Tensor, Tensor | None]:
    """Merge outputs by their log-sum-exp, and with `update_type` 1 return the merged one too."""
    require_choice("update_type", update_type, 0, 1)
    require(len(lse) == len(local_out) > 0, f"lse has {len(lse)} tensors and local_out {len(local_out)}; give one each")
    size = local_out[0].shape[1]
    _SIZES.check(len(lse) <= 16 and size % 8 == 0 and size <= 512, f"{len(lse)} parts of local_out, of {size}")
    merged = merge([from_log_sum_exp(out, column[:, None]) for column, out in zip(lse, local_out)])
    return merged.out.to(local_out[0].dtype), merged.log_sum_exp()[:, 0] if update_type else None


@operator(
    """npu::npu_ring_attention_update(Tensor prev_attn_out, Tensor prev_softmax_max, Tensor prev_softmax_sum,
    Tensor cur_attn_out, Tensor cur_softmax_max, Tensor cur_softmax_sum, *, Tensor? actual_seq_qlen=None,
    str input_layout="SBH", str input_softmax_layout="") -> (Tensor, Tensor, Tensor)""",
    shapes="""prev_attn_out[X,Y,Z] cur_attn_out[X,Y,Z] prev_softmax_max[*S,8] prev_softmax_sum[*S,8]
    cur_softmax_max[*S,8] cur_softmax_sum[*S,8]""",
    dtypes={"prev_attn_out": FLOATS, "actual_seq_qlen": (torch.int64,), **dict.fromkeys(_STATISTICS, (torch.float32,))},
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
    check_same_dtype(_SAME_DTYPE, prev_attn_out, cur_attn_out)
    packed, by_token = input_layout == "TND", input_softmax_layout == "TND"
    shapes = "prev_attn_out[X,Y,_] prev_softmax_max" + ("[X,Y,8]" if packed else "[Y,_,X,8]")
    require_shapes(shapes, prev_attn_out=prev_attn_out, prev_softmax_max=prev_softmax_max)
    by_head = []
    if not packed:
        warn_unread("in layout SBH", actual_seq_qlen=actual_seq_qlen, input_softmax_layout=by_token)
    elif has_values(ends := given("actual_seq_qlen", actual_seq_qlen, "in layout TND")) and not by_token:
        by_head = runs(ends.flatten().tolist(), len(prev_attn_out), "actual_seq_qlen", require_values)

    def part(name: str, out: Tensor, *statistics: Tensor) -> Attended:
        columns = (load_statistics(stored, packed, by_head) for stored in statistics)
        return Attended(to_bnsd(out, input_layout, prev_softmax_max.shape[1], name), *columns)

    earlier = part("prev_attn_out", prev_attn_out, prev_softmax_max, prev_softmax_sum)
    out, *columns = merge([earlier, part("cur_attn_out", cur_attn_out, cur_softmax_max, cur_softmax_sum)])
    statistics = (store_statistics(column, packed, by_head) for column in columns)
    return from_bnsd(out, input_layout, prev_attn_out.dtype), *statistics
