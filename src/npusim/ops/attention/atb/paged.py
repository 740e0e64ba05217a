"""ATB's attention over a paged cache, for decoding and for chunks of a prompt."""

from typing import Any

import torch
from torch import Tensor

from npusim.numerics.attention.core import Scoring
from npusim.numerics.attention.layouts import Span
from npusim.numerics.dtypes import HALVES
from npusim.numerics.preconditions import given, require_choice
from npusim.ops.attention import antiquant
from npusim.ops.attention.arguments import NO_WORKSPACE, fill, workspace_like
from npusim.ops.attention.atb import common
from npusim.ops.attention.atb.common import Call, ScoringOf, by_tokens
from npusim.ops.limits import check_same_dtype, same_dtype
from npusim.ops.registry import operator
from npusim.target.errors import require

_DEQUANTISE, _ONLINE = 1, 3
_RESULT_TYPES = {1: torch.float16, 27: torch.bfloat16}  # CANN's codes
_TRIANGLE = 5

_SAME_DTYPE = same_dtype("_npu_paged_attention", "query", "key_cache", "value_cache", source=common.DOCS)


def _paged(call: Call, scoring: Scoring | ScoringOf, out: Tensor) -> Tensor:
    check_same_dtype(_SAME_DTYPE, call.query, call.key, call.value)
    return fill(out, call.run(scoring))


_takes = Call.taken(key_cache="key", value_cache="value")
_OPTIONS: dict[str, Any] = {"dtypes": {"query": HALVES, "block_table": (torch.int32,)}, "source": common.DOCS}
_WRITES: dict[str, Any] = _OPTIONS | {"on_host": ("context_lens",)}
_CHUNK_OPTIONS: dict[str, Any] = _WRITES | {"on_host": ("context_lens", "seq_len")}


@operator(
    """atb::_npu_paged_attention(Tensor query, Tensor key_cache, Tensor value_cache, int num_kv_heads, int num_heads,
    float scale_value, Tensor block_table, Tensor context_lens, Tensor(a!) out, *,Tensor? workspace=None) -> ()""",
    hints=("workspace",),
    **_WRITES,
)
@_takes
def paged_attention(call: Call, out: Tensor) -> None:
    """Attention for one query of each sequence."""
    _paged(call, Scoring(call.scale_value), out)


@operator(
    """atb::_npu_paged_attention_v2.out(Tensor query, Tensor key_cache, Tensor block_table, SymInt[] context_lens, *,
    Tensor? value_cache=None, Tensor? mask=None, int num_kv_heads=0, int num_heads=0, float scale_value=1.0,
    int mask_type=0, Tensor? workspace=None, Tensor(a!) out) -> Tensor(a!)""",
    hints=("workspace",),
    **_OPTIONS,
)
@_takes
def paged_attention_v2(call: Call, mask_type: int, out: Tensor) -> Tensor:
    """Attention for one query of each sequence, with or without an ALiBi mask."""
    require_choice("mask_type", mask_type, common.UNMASKED, common.ALIBI)
    return _paged(call, call.scoring(mask_type), out)


@operator(
    """atb::_npu_paged_attention_v2_get_workspace(Tensor query, Tensor key_cache, Tensor block_table,
    SymInt[] context_lens, *, Tensor? value_cache=None, Tensor? mask=None, int num_kv_heads=0, int num_heads=0,
    float scale_value=1.0, int mask_type=0, Tensor(a!) out) -> Tensor""",
    hints=("mask_type",),
    limits=NO_WORKSPACE,
)
@operator(
    """atb::_npu_paged_attention_get_workspace(Tensor query, Tensor key_cache, Tensor value_cache, int num_kv_heads,
    int num_heads, float scale_value, Tensor block_table, Tensor context_lens, Tensor(a!) out) -> Tensor""",
    on_host=("context_lens",),
    limits=NO_WORKSPACE,
)
@_takes
def paged_attention_workspace(call: Call, out: Tensor) -> Tensor:
    """Scratch memory for a call in a graph."""
    return workspace_like(call.query)


@operator(
    """atb::_npu_paged_attention_mla(Tensor query, Tensor key_cache, int num_kv_heads, int num_heads,
    float scale_value, Tensor block_table, Tensor context_lens, int mla_vheadsize, Tensor(a!) out) -> ()""",
    **_WRITES,
)
@_takes
def paged_attention_mla(call: Call, mla_vheadsize: int, out: Tensor) -> None:
    """Attention for one query of each sequence, whose values are the start of its keys."""
    keys = call.pages("key")
    require(0 < mla_vheadsize <= keys.size, f"mla_vheadsize must lie between 1 and {keys.size}, not {mla_vheadsize}")
    found = call.packed(keys).attend(
        keys, lambda *part: keys(*part)[..., :mla_vheadsize], mla_vheadsize, Scoring(call.scale_value)
    )
    fill(out, by_tokens(found.out, call.query.dtype))


@operator(
    """atb::_npu_paged_attention_quant(Tensor query, Tensor key_cache, Tensor value_cache, int num_kv_heads,
    int num_heads, float scale_value, Tensor block_table, Tensor context_lens, int quant_type, int outdata_type,
    Tensor k_descale, Tensor v_descale, Tensor(a!) out) -> ()""",
    limits="The weights are rounded to int8 against each row's maximum; the chip takes the maximum of each block. "
    "Only `quant_type` 3 reads `outdata_type`.",
    **_WRITES | {"dtypes": {"key_cache": (torch.int8,), "value_cache": (torch.int8,)}},
)
@_takes
def paged_attention_quant(
    call: Call, quant_type: int, outdata_type: int, k_descale: Tensor, v_descale: Tensor, out: Tensor
) -> None:
    """Decoding from an int8 cache, with scales by channel (`quant_type` 1) or, for an int8 query, by head (3)."""
    require_choice("quant_type", quant_type, _DEQUANTISE, _ONLINE)
    require(
        (call.query.dtype == torch.int8) == (quant_type == _ONLINE),
        f"query must be int8 for quant_type 3 and only then, but is {call.query.dtype} for {quant_type}",
    )
    keys, values = call.pages("key"), call.pages("value")
    packed, scoring, dtype = call.packed(keys, values), Scoring(call.scale_value), call.query.dtype
    if quant_type == _ONLINE:
        require_choice("outdata_type", outdata_type, *_RESULT_TYPES)
        scoring.round_weights, dtype = antiquant.to_int8_steps(127), _RESULT_TYPES[outdata_type]
    # A scale for each channel of the keys is one for that channel of the queries.
    heads, sizes = (call.num_heads, (1, 1)) if quant_type == _ONLINE else (call.key_heads, (keys.size, values.size))
    share = call.num_heads // heads
    scales = [
        antiquant.per_channel(name, scale, heads, size).expand(-1, heads, -1, -1).repeat_interleave(share, 1)
        for name, scale, size in zip(("k_descale", "v_descale"), (k_descale, v_descale), sizes)
    ]
    packed.query = packed.query * scales[0]
    fill(out, by_tokens(packed.attend(keys, values, values.size, scoring).out * scales[1], dtype))


@operator(
    """atb::_npu_paged_attention_splitfuse(Tensor query, Tensor key_cache, Tensor value_cache, Tensor block_table,
    Tensor context_lens, Tensor mask, Tensor seq_len, int num_kv_heads, int num_heads, float scale_value,
    Tensor(a!) out) -> ()""",
    **_CHUNK_OPTIONS,
)
@_takes
def paged_attention_splitfuse(call: Call, out: Tensor) -> None:
    """Attention for `seq_len` queries of each sequence. The mask has a row for each query, and is added."""
    mask = common.plain_mask(given("mask", call.mask))

    def scoring_of(span: Span) -> Scoring:
        return Scoring(call.scale_value, bias=common.mask_part(mask, span.queries, span.sizes[1])[:1, :1])

    _paged(call, scoring_of, out)


@operator(
    """atb::_npu_paged_attention_splitfuse_v2(Tensor query, Tensor key_cache, Tensor value_cache, Tensor block_table,
    Tensor context_lens, Tensor mask, Tensor seq_len, int num_kv_heads, int num_heads, float scale_value, *,
    int ? mask_type = 5, Tensor(a!) out) -> ()""",
    **_CHUNK_OPTIONS,
)
@_takes
def paged_attention_splitfuse_v2(call: Call, mask_type: int | None, out: Tensor) -> None:
    """Causal attention for the last `seq_len` tokens of each sequence."""
    require_choice("mask_type", mask_type, _TRIANGLE, None)
    _paged(call, call.scoring(common.NORM_COMPRESSED), out)
