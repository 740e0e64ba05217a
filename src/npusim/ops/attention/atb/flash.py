"""ATB's attention for prefill, over packed keys or over a cached prefix."""

from typing import Any

from torch import Tensor

from npusim.numerics.dtypes import HALVES
from npusim.numerics.preconditions import require_choice
from npusim.ops.attention.arguments import fill
from npusim.ops.attention.atb import common
from npusim.ops.attention.atb.common import Call
from npusim.ops.limits import check_same_dtype, same_dtype
from npusim.ops.registry import operator
from npusim.rules.rule import Rule
from npusim.target.errors import require

_ENCODER_MASKS = {
    "mask_type_norm_compress": common.NORM_COMPRESSED,
    "mask_type_alibi_compress": common.ALIBI_COMPRESSED,
    "mask_type_alibi_compress_sort": common.ALIBI_SQRT,  # upstream's spelling
    "mask_type_causal_mask": common.CAUSAL,
}

_SAME_DTYPE = same_dtype("_npu_flash_attention", "query", "key", "value", source=common.DOCS)
_PREFIX = Rule(
    "atb.prefix_length",
    "ATB's prefix attention needs a cached prefix of a multiple of 128 tokens",
    "Recompute the tokens past the last whole block.",
    common.DOCS,
    proof="""
        cache, lengths = f16(3, 128, 2, 16), torch.tensor([<<18|130>>, 3], dtype=torch.int32)
        sample(atb._npu_flash_attention_qlens, key_cache=cache, value_cache=cache, context_lens=lengths)
    """,
)


def _prefill(call: Call, kind: int) -> Tensor:
    check_same_dtype(_SAME_DTYPE, call.query, call.key, call.value)
    if kind in (common.NORM, common.ALIBI) and (mask := call.mask) is not None:  # its dtype says what it means
        require(mask.dtype == call.query.dtype, f"mask must be {call.query.dtype} like query, but is {mask.dtype}")
    if call.context_lens is not None:
        prefixes, name = [keys - queries for queries, keys in zip(*call.lengths())], call.name("context_lens")
        require(min(prefixes, default=0) >= 0, f"{name} must include the queries, but exceeds them by {prefixes}")
        _PREFIX.check(all(prefix % 128 == 0 for prefix in prefixes), f"{prefixes} tokens more in {name} than queries")
    return call.run(call.scoring(kind))


_takes, _takes_caches = Call.taken(), Call.taken(key_cache="key", value_cache="value")
_OPTIONS: dict[str, Any] = {"dtypes": {"query": HALVES}, "source": common.DOCS}
_WRITES: dict[str, Any] = _OPTIONS | {"on_host": ("seq_len",)}
_FLOAT32 = "Every `kernel_type` computes in float32."
_ALIBI = "Compressed ALiBi takes the 256 x 256 mask of distances, and not the left-aligned one."


@operator(
    """atb::_npu_flash_attention(Tensor query, Tensor key, Tensor value, Tensor mask, Tensor seq_len,
    float scale_value, int num_heads, int num_kv_heads, Tensor(a!) out) -> ()""",
    **_WRITES,
)
@_takes
def flash_attention(call: Call, out: Tensor) -> None:
    """Attention within each sequence. A float16 mask is added; in a bfloat16 mask, a one discards."""
    fill(out, _prefill(call, common.NORM))


@operator(
    """atb::_npu_flash_attention_unpad_v2(Tensor query, Tensor key, Tensor value, Tensor seq_len, float scale_value,
    int num_heads, int num_kv_heads, *, int ? kernel_type = 0, Tensor(a!) out) -> ()""",
    limits=_FLOAT32,
    **_WRITES,
)
@operator(
    """atb::_npu_flash_attention_unpad(Tensor query, Tensor key, Tensor value, Tensor seq_len, float scale_value,
    int num_heads, int num_kv_heads, Tensor(a!) out) -> ()""",
    **_WRITES,
)
@_takes
def flash_attention_unpad(call: Call, out: Tensor, kernel_type: int | None = None) -> None:
    """Attention within each sequence, with no mask."""
    require_choice("kernel_type", kernel_type or 0, 0, 2)
    fill(out, _prefill(call, common.UNMASKED))


def _causal(call: Call, out: Tensor, mask_type: int | None = None) -> None:
    """Causal attention, for which the mask is a triangle of fixed size."""
    require_choice("mask_type", mask_type, common.NORM_COMPRESSED, None)
    fill(out, _prefill(call, common.NORM_COMPRESSED))


causal_flash_attention = operator(
    """atb::_npu_flash_attention_v3(Tensor query, Tensor key, Tensor value, Tensor mask, Tensor seq_len,
    float scale_value, int num_heads, int num_kv_heads, *, int ? mask_type = 3, Tensor(a!) out) -> ()""",
    **_WRITES,
)(_takes(_causal))
operator(
    """atb::_npu_flash_attention_qlens(Tensor query, Tensor key_cache, Tensor value_cache, Tensor block_table,
    Tensor mask, Tensor seq_len, Tensor context_lens, int num_kv_heads, int num_heads, float scale_value,
    Tensor(a!) out) -> ()""",
    **_WRITES | {"on_host": ("seq_len", "context_lens")},
)(_takes_caches(_causal))


@operator(
    """atb::_npu_flash_attention_v2.out(Tensor query, Tensor key, Tensor value, SymInt[] seq_len, *, Tensor? mask=None,
    Tensor? slopes=None, int kernel_type=0, int mask_type=2, float scale_value=1, int num_heads=0, int num_kv_heads=0,
    Tensor(a!) out) -> Tensor(a!)""",
    limits=f"{_FLOAT32} {_ALIBI}",
    **_OPTIONS,
)
@_takes
def flash_attention_v2(call: Call, out: Tensor, kernel_type: int, mask_type: int) -> Tensor:
    """Attention within each sequence, with a plain or an ALiBi mask."""
    require_choice("kernel_type", kernel_type, 0, 1)
    require_choice("mask_type", mask_type, 0, 1, 2, 4, 5, 6)
    return fill(out, _prefill(call, mask_type))


@operator(
    """atb::_npu_flash_attention_prefix_v2.out(Tensor query, Tensor key_cache, Tensor value_cache, Tensor block_table,
    Tensor mask, SymInt[] seq_len, SymInt[] context_lens, *, Tensor? slopes=None, int kernel_type=1, int mask_type=3,
    int num_kv_heads=0, int num_heads=0, float scale_value=1, Tensor(a!) out) -> Tensor(a!)""",
    limits=_ALIBI,
    **_OPTIONS,
)
@_takes_caches
def flash_attention_prefix_v2(call: Call, out: Tensor, kernel_type: int, mask_type: int) -> Tensor:
    """Causal attention over a paged cache that ends with the queries' own tokens, with or without ALiBi."""
    require_choice("kernel_type", kernel_type, 1)
    require_choice("mask_type", mask_type, 3, 4, 5)
    return fill(out, _prefill(call, mask_type))


@operator(
    """atb::npu_self_attention_prefix_encoder.out(Tensor query, Tensor key, Tensor value, Tensor block_tables,
    SymInt[] seqlen, SymInt[] kv_seqlen, int q_headnum, float qk_scale, int kv_headnum,*, Tensor? mask=None,
    Tensor? slopes=None, str? mask_type=None, Tensor(a!) output) -> Tensor(a!)""",
    **_OPTIONS,
)
@operator(
    """atb::npu_self_attention_prefix_encoder(Tensor query, Tensor key, Tensor value, Tensor block_tables,
    SymInt[] seqlen, SymInt[] kv_seqlen, int q_headnum, float qk_scale, int kv_headnum,*, Tensor? mask=None,
    Tensor? slopes=None, str? mask_type=None) -> Tensor""",
    limits=_ALIBI,
    **_OPTIONS,
)
@Call.taken(seqlen="seq_len", kv_seqlen="context_lens", qk_scale="scale_value", **common.SPELLINGS)
def prefix_encoder(call: Call, mask_type: str | None, output: Tensor | None = None) -> Tensor:
    """Causal attention over a paged cache that ends with the queries' own tokens."""
    require_choice("mask_type", mask_type, *_ENCODER_MASKS, None)
    result = _prefill(call, _ENCODER_MASKS[mask_type] if mask_type else common.CAUSAL)
    if output is None:
        return fill(call.query.new_empty(call.query.shape), result, "with this value, a tensor like query")
    return fill(output, result, "output")
