"""ATB's attention for prefill, over packed keys or over a cached prefix."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from npusim.numerics.attention.core import Scoring
from npusim.numerics.attention.tiles import causal
from npusim.numerics.dtypes import HALVES
from npusim.numerics.preconditions import given, require_choice
from npusim.ops.attention.arguments import Lengths, fill, integers
from npusim.ops.attention.atb import common
from npusim.ops.attention.atb.common import Packed, ScoringOf, by_heads, by_tokens, pages_of
from npusim.ops.attention.sequences import dense
from npusim.ops.bodies import takes
from npusim.ops.limits import check_same_dtype, same_dtype
from npusim.ops.registry import operator
from npusim.rules.rule import Rule
from npusim.target.errors import require

_BFLOAT16_MASK = -3e38  # the kernel's factor for a plain bfloat16 mask, which therefore holds ones and zeros
_CAUSAL = 9
_ENCODER_MASKS = {
    "mask_type_norm_compress": common.NORM_COMPRESSED,
    "mask_type_alibi_compress": common.ALIBI_COMPRESSED,
    "mask_type_alibi_compress_sort": common.ALIBI_SQRT,  # upstream's spelling
    "mask_type_causal_mask": _CAUSAL,
}

_SAME_DTYPE = same_dtype("_npu_flash_attention", "query", "key", "value", source=common.DOCS)
_PREFIX = Rule(
    "atb.prefix_length",
    "ATB's prefix attention needs a cached prefix of a multiple of 128 tokens",
    "Recompute the tokens past the last whole block.",
    common.DOCS,
)


@dataclass
class _Prefill:
    query: Tensor
    key: Tensor
    value: Tensor
    seq_len: Lengths
    scale_value: float
    num_heads: int
    num_kv_heads: int
    mask: Tensor | None = None
    slopes: Tensor | None = None
    block_table: Tensor | None = None
    context_lens: Lengths = None

    def _scoring(self, kind: int) -> Scoring | ScoringOf:
        scale, heads = self.scale_value, self.num_heads
        if kind == common.UNMASKED:
            return Scoring(scale)
        if kind == _CAUSAL:
            return lambda span: Scoring(scale, causal(*span.sizes))
        if kind >= common.NORM_COMPRESSED:
            return common.compressed_mask(scale, kind, self.mask, self.slopes, heads)
        mask = given("mask", self.mask, f"with mask_type {kind}")
        require(mask.dtype == self.query.dtype, f"mask must be {self.query.dtype} like query, but is {mask.dtype}")
        factor = _BFLOAT16_MASK if kind == common.NORM and mask.dtype == torch.bfloat16 else 1.0
        return common.added_mask(scale, mask, heads, kind == common.ALIBI, factor)

    def run(self, kind: int) -> Tensor:
        check_same_dtype(_SAME_DTYPE, self.query, self.key, self.value)
        query, lengths = by_heads("query", self.query, self.num_heads), integers(self.seq_len)
        heads = self.num_kv_heads or self.num_heads
        if self.block_table is None:
            key, value = (by_heads(name, getattr(self, name), heads) for name in ("key", "value"))
            packed = Packed.over_tokens(query, lengths, lengths, min(key.shape[2], value.shape[2]))
            found = packed.attend(dense(key), dense(value), value.shape[3], self._scoring(kind))
        else:
            keys, values = (pages_of(name, getattr(self, name), self.block_table, heads) for name in ("key", "value"))
            packed = Packed.over_pages(query, lengths, integers(self.context_lens), keys, values)
            prefixes = [span.sizes[1] - span.sizes[0] for span in packed.spans]
            require(min(prefixes, default=0) >= 0, f"a context must include its queries; it exceeds them by {prefixes}")
            _PREFIX.check(all(prefix % 128 == 0 for prefix in prefixes), prefixes)
            found = packed.attend(keys, values, values.size, self._scoring(kind))
        return by_tokens(found.out, self.query.dtype)


_takes = takes(
    _Prefill,
    key_cache="key",
    value_cache="value",
    block_tables="block_table",
    seqlen="seq_len",
    kv_seqlen="context_lens",
    q_headnum="num_heads",
    kv_headnum="num_kv_heads",
    qk_scale="scale_value",
)
_OPTIONS: dict[str, Any] = {"dtypes": {"query": HALVES}, "source": common.DOCS}
_WRITES: dict[str, Any] = _OPTIONS | {"shape": lambda: None, "on_host": ("seq_len",)}
_FLOAT32 = "Every `kernel_type` computes in float32."
_ALIBI = "Compressed ALiBi takes the 256 x 256 mask of distances, and not the left-aligned one."


@operator(
    """atb::_npu_flash_attention(Tensor query, Tensor key, Tensor value, Tensor mask, Tensor seq_len,
    float scale_value, int num_heads, int num_kv_heads, Tensor(a!) out) -> ()""",
    **_WRITES,
)
@_takes
def flash_attention(call: _Prefill, out: Tensor) -> None:
    """Attention within each sequence. A float16 mask is added; in a bfloat16 mask, a one discards."""
    fill(out, call.run(common.NORM))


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
def flash_attention_unpad(call: _Prefill, out: Tensor, kernel_type: int | None = None) -> None:
    """Attention within each sequence, with no mask."""
    require_choice("kernel_type", kernel_type or 0, 0, 2)
    fill(out, call.run(common.UNMASKED))


@operator(
    """atb::_npu_flash_attention_v3(Tensor query, Tensor key, Tensor value, Tensor mask, Tensor seq_len,
    float scale_value, int num_heads, int num_kv_heads, *, int ? mask_type = 3, Tensor(a!) out) -> ()""",
    **_WRITES,
)
@operator(
    """atb::_npu_flash_attention_qlens(Tensor query, Tensor key_cache, Tensor value_cache, Tensor block_table,
    Tensor mask, Tensor seq_len, Tensor context_lens, int num_kv_heads, int num_heads, float scale_value,
    Tensor(a!) out) -> ()""",
    **_WRITES | {"on_host": ("seq_len", "context_lens")},
)
@_takes
def causal_flash_attention(call: _Prefill, out: Tensor, mask_type: int | None = None) -> None:
    """Causal attention, for which the mask is a triangle of fixed size."""
    require_choice("mask_type", mask_type, common.NORM_COMPRESSED, None)
    fill(out, call.run(common.NORM_COMPRESSED))


@operator(
    """atb::_npu_flash_attention_v2.out(Tensor query, Tensor key, Tensor value, SymInt[] seq_len, *, Tensor? mask=None,
    Tensor? slopes=None, int kernel_type=0, int mask_type=2, float scale_value=1, int num_heads=0, int num_kv_heads=0,
    Tensor(a!) out) -> Tensor(a!)""",
    shape=lambda out: out,
    limits=f"{_FLOAT32} {_ALIBI}",
    **_OPTIONS,
)
@_takes
def flash_attention_v2(call: _Prefill, out: Tensor, kernel_type: int, mask_type: int) -> Tensor:
    """Attention within each sequence, with a plain or an ALiBi mask."""
    require_choice("kernel_type", kernel_type, 0, 1)
    require_choice("mask_type", mask_type, 0, 1, 2, 4, 5, 6)
    return fill(out, call.run(mask_type))


@operator(
    """atb::_npu_flash_attention_prefix_v2.out(Tensor query, Tensor key_cache, Tensor value_cache, Tensor block_table,
    Tensor mask, SymInt[] seq_len, SymInt[] context_lens, *, Tensor? slopes=None, int kernel_type=1, int mask_type=3,
    int num_kv_heads=0, int num_heads=0, float scale_value=1, Tensor(a!) out) -> Tensor(a!)""",
    shape=lambda out: out,
    limits=_ALIBI,
    **_OPTIONS,
)
@_takes
def flash_attention_prefix_v2(call: _Prefill, out: Tensor, kernel_type: int, mask_type: int) -> Tensor:
    """Causal attention over a paged cache that ends with the queries' own tokens, with or without ALiBi."""
    require_choice("kernel_type", kernel_type, 1)
    require_choice("mask_type", mask_type, 3, 4, 5)
    return fill(out, call.run(mask_type))


@operator(
    """atb::npu_self_attention_prefix_encoder.out(Tensor query, Tensor key, Tensor value, Tensor block_tables,
    SymInt[] seqlen, SymInt[] kv_seqlen, int q_headnum, float qk_scale, int kv_headnum,*, Tensor? mask=None,
    Tensor? slopes=None, str? mask_type=None, Tensor(a!) output) -> Tensor(a!)""",
    shape=lambda output: output,
    **_OPTIONS,
)
@operator(
    """atb::npu_self_attention_prefix_encoder(Tensor query, Tensor key, Tensor value, Tensor block_tables,
    SymInt[] seqlen, SymInt[] kv_seqlen, int q_headnum, float qk_scale, int kv_headnum,*, Tensor? mask=None,
    Tensor? slopes=None, str? mask_type=None) -> Tensor""",
    shape=lambda query: query,
    limits=_ALIBI,
    **_OPTIONS,
)
@_takes
def prefix_encoder(call: _Prefill, mask_type: str | None, output: Tensor | None = None) -> Tensor:
    """Causal attention over a paged cache that ends with the queries' own tokens."""
    require_choice("mask_type", mask_type, *_ENCODER_MASKS, None)
    result = call.run(_ENCODER_MASKS[mask_type] if mask_type else _CAUSAL)
    return fill(call.query.new_empty(call.query.shape) if output is None else output, result, "output")
