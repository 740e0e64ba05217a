"""ATB's attention over a paged cache, for decoding and for chunks of a prompt."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from npusim.numerics.attention.core import Scoring
from npusim.numerics.attention.layouts import Span
from npusim.numerics.dtypes import HALVES
from npusim.numerics.preconditions import given, require_choice
from npusim.ops.attention import antiquant
from npusim.ops.attention.arguments import NO_WORKSPACE, Lengths, fill, integers, workspace_like
from npusim.ops.attention.atb import common
from npusim.ops.attention.atb.common import Packed, ScoringOf, by_heads, by_tokens, pages_of
from npusim.ops.attention.sequences import Pages
from npusim.ops.bodies import takes
from npusim.ops.limits import check_same_dtype, same_dtype
from npusim.ops.registry import operator
from npusim.target.errors import require

_DEQUANTISE, _ONLINE = 1, 3
_RESULT_TYPES = {1: torch.float16, 27: torch.bfloat16}  # CANN's codes
_TRIANGLE = 5

_SAME_DTYPE = same_dtype("_npu_paged_attention", "query", "key_cache", "value_cache", source=common.DOCS)


@dataclass
class _Paged:
    query: Tensor
    key_cache: Tensor
    block_table: Tensor
    context_lens: Lengths
    num_heads: int
    num_kv_heads: int
    scale_value: float
    out: Tensor
    value_cache: Tensor | None = None
    seq_len: Lengths = None

    def pages(self, name: str) -> Pages:
        return pages_of(name, given(name, getattr(self, name)), self.block_table, self.num_kv_heads or self.num_heads)

    def packed(self, *caches: Pages) -> Packed:
        keys = integers(self.context_lens)
        queries = [1] * len(keys) if self.seq_len is None else integers(self.seq_len)
        return Packed.over_pages(by_heads("query", self.query, self.num_heads), queries, keys, *caches)

    def run(self, scoring: Scoring | ScoringOf) -> Tensor:
        check_same_dtype(_SAME_DTYPE, self.query, self.key_cache, self.value_cache)
        keys, values = self.pages("key_cache"), self.pages("value_cache")
        found = self.packed(keys, values).attend(keys, values, values.size, scoring)
        return fill(self.out, by_tokens(found.out, self.query.dtype))


_takes = takes(_Paged)
_OPTIONS: dict[str, Any] = {"dtypes": {"query": HALVES, "block_table": (torch.int32,)}, "source": common.DOCS}
_WRITES: dict[str, Any] = _OPTIONS | {"shape": lambda: None, "on_host": ("context_lens",)}
_CHUNK_OPTIONS: dict[str, Any] = _WRITES | {"on_host": ("context_lens", "seq_len")}


@operator(
    """atb::_npu_paged_attention(Tensor query, Tensor key_cache, Tensor value_cache, int num_kv_heads, int num_heads,
    float scale_value, Tensor block_table, Tensor context_lens, Tensor(a!) out, *,Tensor? workspace=None) -> ()""",
    hints=("workspace",),
    **_WRITES,
)
@_takes
def paged_attention(call: _Paged) -> None:
    """Attention for one query of each sequence."""
    call.run(Scoring(call.scale_value))


@operator(
    """atb::_npu_paged_attention_v2.out(Tensor query, Tensor key_cache, Tensor block_table, SymInt[] context_lens, *,
    Tensor? value_cache=None, Tensor? mask=None, int num_kv_heads=0, int num_heads=0, float scale_value=1.0,
    int mask_type=0, Tensor? workspace=None, Tensor(a!) out) -> Tensor(a!)""",
    shape=lambda out: out,
    hints=("workspace",),
    **_OPTIONS,
)
@_takes
def paged_attention_v2(call: _Paged, mask: Tensor | None, mask_type: int) -> Tensor:
    """Attention for one query of each sequence, with or without an ALiBi mask."""
    require_choice("mask_type", mask_type, common.UNMASKED, common.ALIBI)
    if mask_type == common.UNMASKED:
        return call.run(Scoring(call.scale_value))
    return call.run(common.added_mask(call.scale_value, given("mask", mask, "for ALiBi"), call.num_heads, True))


@operator(
    """atb::_npu_paged_attention_v2_get_workspace(Tensor query, Tensor key_cache, Tensor block_table,
    SymInt[] context_lens, *, Tensor? value_cache=None, Tensor? mask=None, int num_kv_heads=0, int num_heads=0,
    float scale_value=1.0, int mask_type=0, Tensor(a!) out) -> Tensor""",
    hints=("mask", "mask_type"),
    limits=NO_WORKSPACE,
)
@operator(
    """atb::_npu_paged_attention_get_workspace(Tensor query, Tensor key_cache, Tensor value_cache, int num_kv_heads,
    int num_heads, float scale_value, Tensor block_table, Tensor context_lens, Tensor(a!) out) -> Tensor""",
    on_host=("context_lens",),
    limits=NO_WORKSPACE,
)
@_takes
def paged_attention_workspace(call: _Paged) -> Tensor:
    """Scratch memory for a call in a graph."""
    return workspace_like(call.query)


@operator(
    """atb::_npu_paged_attention_mla(Tensor query, Tensor key_cache, int num_kv_heads, int num_heads,
    float scale_value, Tensor block_table, Tensor context_lens, int mla_vheadsize, Tensor(a!) out) -> ()""",
    **_WRITES,
)
@_takes
def paged_attention_mla(call: _Paged, mla_vheadsize: int) -> None:
    """Attention for one query of each sequence, whose values are the start of its keys."""
    keys = call.pages("key_cache")
    require(0 < mla_vheadsize <= keys.size, f"mla_vheadsize must lie between 1 and {keys.size}, not {mla_vheadsize}")
    found = call.packed(keys).attend(
        keys, lambda *part: keys(*part)[..., :mla_vheadsize], mla_vheadsize, Scoring(call.scale_value)
    )
    fill(call.out, by_tokens(found.out, call.query.dtype))


@operator(
    """atb::_npu_paged_attention_quant(Tensor query, Tensor key_cache, Tensor value_cache, int num_kv_heads,
    int num_heads, float scale_value, Tensor block_table, Tensor context_lens, int quant_type, int outdata_type,
    Tensor k_descale, Tensor v_descale, Tensor(a!) out) -> ()""",
    limits="The weights are rounded to int8 against each row's maximum; the chip takes the maximum of each block.",
    **_WRITES | {"dtypes": {"key_cache": (torch.int8,), "value_cache": (torch.int8,)}},
)
@_takes
def paged_attention_quant(
    call: _Paged, quant_type: int, outdata_type: int, k_descale: Tensor, v_descale: Tensor
) -> None:
    """Decoding from an int8 cache, with scales by channel (`quant_type` 1) or, for an int8 query, by head (3)."""
    require_choice("quant_type", quant_type, _DEQUANTISE, _ONLINE)
    require(
        (call.query.dtype == torch.int8) == (quant_type == _ONLINE),
        f"query must be int8 for quant_type 3 and only then, but is {call.query.dtype} for {quant_type}",
    )
    keys, values = call.pages("key_cache"), call.pages("value_cache")
    packed, scoring, dtype = call.packed(keys, values), Scoring(call.scale_value), call.query.dtype
    if quant_type == _ONLINE:
        require_choice("outdata_type", outdata_type, *_RESULT_TYPES)
        scoring.round_weights, dtype = antiquant.to_int8_steps(127), _RESULT_TYPES[outdata_type]
        scales = [antiquant.per_channel("each descale", scale, call.num_heads, 1) for scale in (k_descale, v_descale)]
    else:  # a scale for each channel of the keys is one for that channel of the queries
        heads = keys.blocks.shape[2]
        scales = [
            antiquant.per_channel("each descale", scale, heads, pages.size).expand(-1, heads, -1, -1)
            for scale, pages in ((k_descale, keys), (v_descale, values))
        ]
        require(call.num_heads % heads == 0, f"the {heads} key heads must divide the {call.num_heads} query heads")
        scales = [scale.repeat_interleave(call.num_heads // heads, 1) for scale in scales]
    require(packed.query.shape[3] == keys.size, f"query, {list(call.query.shape)}, must have heads of {keys.size}")
    packed.query = packed.query * scales[0]
    fill(call.out, by_tokens(packed.attend(keys, values, values.size, scoring).out * scales[1], dtype))


@operator(
    """atb::_npu_paged_attention_splitfuse(Tensor query, Tensor key_cache, Tensor value_cache, Tensor block_table,
    Tensor context_lens, Tensor mask, Tensor seq_len, int num_kv_heads, int num_heads, float scale_value,
    Tensor(a!) out) -> ()""",
    **_CHUNK_OPTIONS,
)
@_takes
def paged_attention_splitfuse(call: _Paged, mask: Tensor) -> None:
    """Attention for `seq_len` queries of each sequence. The mask has a row for each query, and is added."""
    mask = common.plain_mask(mask)

    def scoring_of(span: Span) -> Scoring:
        return Scoring(call.scale_value, bias=common.mask_part(mask, span.queries, span.sizes[1])[:1, :1])

    call.run(scoring_of)


@operator(
    """atb::_npu_paged_attention_splitfuse_v2(Tensor query, Tensor key_cache, Tensor value_cache, Tensor block_table,
    Tensor context_lens, Tensor mask, Tensor seq_len, int num_kv_heads, int num_heads, float scale_value, *,
    int ? mask_type = 5, Tensor(a!) out) -> ()""",
    **_CHUNK_OPTIONS,
)
@_takes
def paged_attention_splitfuse_v2(call: _Paged, mask: Tensor, mask_type: int | None) -> None:
    """Causal attention for the last `seq_len` tokens of each sequence."""
    require_choice("mask_type", mask_type, _TRIANGLE, None)
    call.run(common.compressed_mask(call.scale_value, common.NORM_COMPRESSED, mask, None, call.num_heads))
