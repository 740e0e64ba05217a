"""Block-sparse attention: a mask says, for each head, which blocks of queries see which blocks of keys."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from npusim.device.calls import Arguments
from npusim.numerics.attention.core import Attended, Scoring, attend, differentiate, require_matching
from npusim.numerics.attention.layouts import Span, from_bnsd, packed_spans, runs_of, to_bnsd
from npusim.numerics.attention.tiles import Tile
from npusim.numerics.dtypes import HALVES
from npusim.numerics.preconditions import has_values, require_choice, require_range, require_shape
from npusim.numerics.sizes import ceil_div
from npusim.ops.bodies import takes
from npusim.ops.limits import check_same_dtype, limit, page, same_dtype
from npusim.ops.registry import operator
from npusim.target.chips import A2_A3, FROM_A2
from npusim.target.errors import require

_NAME = "npu_block_sparse_attention"
_SAME_DTYPE = same_dtype(_NAME, "query", "key", "value")
_HEAD_SIZE = limit(
    f"{_NAME}.head_size",
    "takes heads of 64 or 128",
    "Pad the heads with zeros.",
    A2_A3,
    proof="""
        x = f16(2, 2, 3, <<32|64>>)
        sample(npu_block_sparse_attention[1], query=x, key=x, value=x)
    """,
)
_GRADIENT_SIZE = limit(
    f"{_NAME}.gradient",
    "has a gradient only for heads of 128",
    "Pad the heads with zeros.",
    A2_A3,
    proof="""
        x, kv = f16(5, 2, <<64|128>>), f16(7, 1, <<64|128>>)
        sample(npu_block_sparse_attention_backward, d_out=x, query=x, key=kv, value=kv, attention_out=x)
    """,
)
_BLOCK_WIDTH = limit(
    f"{_NAME}.block_shape",
    "takes blocks of a multiple of 128 keys",
    "Use wider blocks.",
    A2_A3,
    proof="sample(npu_block_sparse_attention, block_shape=[2, <<64|128>>])",
)
_PRECISION = limit(
    f"{_NAME}.inner_precise",
    "needs `inner_precise=0` for bfloat16",
    "Pass inner_precise=0.",
    A2_A3,
    proof="""
        x = bf16(2, 2, 3, 64)
        sample(npu_block_sparse_attention[1], query=x, key=x, value=x, inner_precise=<<1|0>>)
    """,
)


@dataclass
class _Call:
    query: Tensor
    key: Tensor
    value: Tensor
    block_sparse_mask: Tensor
    block_shape: list[int] | None
    actual_seq_lengths: list[int] | None
    actual_seq_lengths_kv: list[int] | None
    q_input_layout: str
    kv_input_layout: str
    num_key_value_heads: int
    scale_value: float

    def __post_init__(self) -> None:
        require_choice("q_input_layout", self.q_input_layout, "TND", "BNSD")
        require_choice("kv_input_layout", self.kv_input_layout, self.q_input_layout)
        self.q, self.k, self.v = (self.view(name, getattr(self, name)) for name in ("query", "key", "value"))
        require_matching(self.q, self.k, self.v)
        check_same_dtype(_SAME_DTYPE, self.query, self.key, self.value)

    def view(self, name: str, tensor: Tensor) -> Tensor:
        return to_bnsd(tensor, self.q_input_layout, 1, name)

    def _spans(self, height: int, width: int) -> list[Span]:
        """Without values, there are none."""
        queries, keys = self.actual_seq_lengths or [], self.actual_seq_lengths_kv or []
        rows, columns, packed = self.q.shape[2], self.k.shape[2], self.q_input_layout == "TND"
        for name, lengths, most in (("actual_seq_lengths", queries, rows), ("actual_seq_lengths_kv", keys, columns)):
            require(lengths or not (packed or queries or keys), f"{name} must be specified in TND, and with the other")
            require_range(name, lengths, 0, most)
        needed = [ceil_div(max(queries, default=rows), height), ceil_div(max(keys, default=columns), width)]
        batch, _, *blocks = shape = list(self.block_sparse_mask.shape)
        covers = blocks[0] >= needed[0] and blocks[1] >= needed[1]
        require(covers, f"block_sparse_mask must cover {needed} blocks of block_shape, but has shape {shape}")
        if packed:
            key_runs = runs_of(keys, columns, "actual_seq_lengths_kv")
            spans = packed_spans(runs_of(queries, rows, "actual_seq_lengths"), key_runs)
            return spans if has_values(self.query) else []
        sizes = zip(queries or [rows] * batch, keys or [columns] * batch) if has_values(self.query) else ()
        return [Span(n, slice(n, n + 1), slice(0, size[0]), slice(0, size[1])) for n, size in enumerate(sizes)]

    def problems(self) -> Iterator[tuple[Span, tuple[Tensor, Tensor, Tensor, Scoring]]]:
        shape = [128, 128] if self.block_shape is None else self.block_shape[:2]
        require(len(shape) == 2 and min(shape) > 0, f"block_shape must be two positive sizes, but is {shape}")
        _BLOCK_WIDTH.check(shape[1] % 128 == 0, f"block_shape {shape}")
        for span in self._spans(*shape):
            bias = torch.where(self.block_sparse_mask[span.number] == 0, -math.inf, 0.0)
            scoring = Scoring(self.scale_value, bias=partial(_tile_bias, bias, shape[0], shape[1]))
            yield span, (span.of_queries(self.q), span.of_keys(self.k), span.of_keys(self.v), scoring)


def _tile_bias(by_block: Tensor, height: int, width: int, tile: Tile) -> Tensor:
    rows, keys = tile.positions()
    return by_block[tile.heads].index_select(2, keys // width).index_select(1, rows[:, 0] // height)


def _gradient(arguments: Arguments, grads: tuple[Tensor, ...], outputs: tuple[Tensor, ...]) -> Arguments:
    require(arguments["softmax_lse_flag"], f"the gradient of {_NAME} needs softmax_lse_flag=1")
    shared = {name: arguments[name] for name in _Call.__annotations__}
    found = torch.ops.npu.npu_block_sparse_attention_backward(
        grads[0], attention_out=outputs[0], softmax_lse=outputs[1], **shared
    )
    return dict(zip(("query", "key", "value"), found))


_OPTIONS: dict[str, Any] = {
    "shapes": """query[T,N,D]|[B,N,T,D] key[S,num_key_value_heads,D]|[B,num_key_value_heads,S,D]
        value[S,_,D]|[B,_,S,D] block_sparse_mask[B,N,_,_] actual_seq_lengths[0|B] actual_seq_lengths_kv[0|B]""",
    "dtypes": {"query": HALVES, "block_sparse_mask": (torch.int8,)},
    "chips": FROM_A2,
    "source": page(_NAME),
}


@operator(
    """npu::npu_block_sparse_attention(Tensor query, Tensor key, Tensor value, Tensor block_sparse_mask,
    int[] block_shape, *, str q_input_layout='TND', str kv_input_layout='TND', int num_key_value_heads=1,
    float scale_value=0.0, int inner_precise=1, int[]? actual_seq_lengths=None, int[]? actual_seq_lengths_kv=None,
    int? softmax_lse_flag=0) -> (Tensor, Tensor)""",
    gradient=_gradient,
    non_differentiable=(1,),
    limits="The softmax is in float32 whatever `inner_precise` says. Without its flag, the log-sum-exp is NaN.",
    **_OPTIONS,
)
@takes(_Call)
def npu_block_sparse_attention(call: _Call, inner_precise: int, softmax_lse_flag: int | None) -> tuple[Tensor, Tensor]:
    """Attention over the blocks whose mask is not 0, and the log-sum-exp of each row."""
    _HEAD_SIZE.check(call.q.shape[3] in (64, 128), f"{call.q.shape[3]} in query")
    _PRECISION.check(inner_precise == 0 or call.query.dtype != torch.bfloat16, inner_precise)
    out, unset = call.query.new_zeros(call.query.shape), -math.inf if softmax_lse_flag else math.nan
    lse = out.new_full((*out.shape[:-1], 1), unset, dtype=torch.float32)
    for span, problem in call.problems():
        found = attend(*problem)
        span.of_queries(call.view("out", out)).copy_(found.out)
        if softmax_lse_flag:
            span.of_queries(call.view("lse", lse)).copy_(found.log_sum_exp(-math.inf))
    return out, lse


@operator(
    """npu::npu_block_sparse_attention_backward(Tensor d_out, Tensor query, Tensor key, Tensor value,
    Tensor attention_out, Tensor softmax_lse, Tensor block_sparse_mask, int[]? block_shape, int[]? actual_seq_lengths,
    int[]? actual_seq_lengths_kv, str q_input_layout, str kv_input_layout, int num_key_value_heads, float scale_value)
    -> (Tensor, Tensor, Tensor)""",
    **_OPTIONS,
)
@takes(_Call)
def npu_block_sparse_attention_backward(
    call: _Call, d_out: Tensor, attention_out: Tensor, softmax_lse: Tensor
) -> tuple[Tensor, ...]:
    """The gradients of the query, the key and the value."""
    _GRADIENT_SIZE.check(call.q.shape[3] == 128, call.q.shape[3])
    require_shape("d_out", d_out, *call.query.shape)
    require_shape("attention_out", attention_out, *call.query.shape)
    require_shape("softmax_lse", softmax_lse, *call.query.shape[:-1], 1)
    grad, out, lse = (call.view("each saved tensor", part) for part in (d_out, attention_out, softmax_lse))
    saved = out, lse.masked_fill(lse.isinf(), 0), torch.ones_like(lse)
    query_grad, key_grad, value_grad = map(torch.zeros_like, (call.q, call.k, call.v))
    for span, problem in call.problems():
        found = differentiate(*problem, Attended(*map(span.of_queries, saved)), span.of_queries(grad))
        span.of_queries(query_grad).copy_(found.query)
        span.of_keys(key_grad).copy_(found.key)
        span.of_keys(value_grad).copy_(found.value)
    return tuple(from_bnsd(part, call.q_input_layout) for part in (query_grad, key_grad, value_grad))
