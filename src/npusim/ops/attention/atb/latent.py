"""ATB's multi-head latent attention, in which queries and keys come in a plain and a rotary part."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from npusim.numerics.attention.core import Attended, Scoring, from_log_sum_exp, merge
from npusim.numerics.attention.tiles import Window
from npusim.numerics.dtypes import HALVES
from npusim.numerics.preconditions import given, require_absent, require_choice, require_shape
from npusim.ops.attention import antiquant
from npusim.ops.attention.arguments import NO_WORKSPACE, fill, workspace_like
from npusim.ops.attention.atb import common
from npusim.ops.attention.atb.common import Call, by_heads, by_tokens
from npusim.ops.attention.sequences import dense, joined
from npusim.ops.limits import limit
from npusim.ops.registry import operator
from npusim.target.chips import FROM_A2
from npusim.target.errors import require

_NAME = "npu_multi_head_latent_attention"
_RING = "calc_type_ring"

_LATENT_SIZES = limit(
    f"{_NAME}.size",
    "takes heads of 512 with a rotary part of 64, in blocks of at most 128 tokens",
    "Use `_npu_paged_attention_mla` for other sizes.",
    source=common.DOCS,
    proof="""
        sample(atb.npu_multi_head_latent_attention, q_rope=f16(2, 4, <<32|64>>), k_rope=f16(3, 16, 1, <<32|64>>))
    """,
)
_RING_SIZES = limit(
    "npu_ring_mla.size",
    "takes heads of 128 with a rotary part of 64, and values of 128",
    "Use `npu_fused_infer_attention_score` and `npu_attention_update` for other sizes.",
    source=common.DOCS,
    proof="sample(atb.npu_ring_mla, q_rope=f16(5, 4, <<32|64>>), k_rope=f16(5, 2, <<32|64>>))",
)


@dataclass(kw_only=True)
class _Split(Call):
    q_rope: Tensor
    k_rope: Tensor
    mask_type: str | None
    calc_type: str | None

    def joined(self, field: str) -> Tensor:
        """`query` or `key` with its rotary part, in float32."""
        return torch.cat((self.tokens(field).float(), self.tokens(f"{field[0]}_rope").float()), 3)


@dataclass(kw_only=True)
class _Latent(_Split):
    qk_descale: Tensor | None
    pv_descale: Tensor | None
    cache_mode: str | None
    return_lse: bool = False

    def _descale(self, name: str) -> Tensor:
        scale = given(name, getattr(self, name), "with cache_mode 'int8_nzcache'")
        return antiquant.per_channel(name, scale, self.num_heads, 1)

    def results(self) -> tuple[Tensor, Tensor | None]:
        require_choice("cache_mode", self.cache_mode, "krope_ctkv", "int8_nzcache", "nzcache", None)
        if self.mask_type in ("mask_type_spec", "mask_type_free") or self.calc_type == "calc_type_spec":
            raise NotImplementedError(f"npusim does not simulate speculative decoding in {_NAME}.")
        require_choice("mask_type", self.mask_type, "undefined", None)
        require_choice("calc_type", self.calc_type, "calc_type_undefined", _RING, None)
        quantised, strips = self.cache_mode == "int8_nzcache", self.cache_mode not in ("krope_ctkv", None)
        dtype = self.q_rope.dtype
        for name, found in (("q_nope", self.query.dtype), ("ctkv", self.key.dtype)):
            wanted = torch.int8 if quantised else dtype
            require(found == wanted, f"with cache_mode {self.cache_mode!r}, {name} must be {wanted}, but is {found}")
        latent, rope = self.pages("key", strips), self.pages("k_rope", strips)
        sizes = f"{latent.size} in ctkv, {rope.size} in k_rope and blocks of {latent.block_size}"
        _LATENT_SIZES.check((latent.size, rope.size) == (512, 64) and latent.block_size <= 128, sizes)
        require_shape("q_rope", self.q_rope, None, None, rope.size)
        packed, scoring = self.packed(latent, rope), Scoring(self.scale_value)
        packed.query = self.joined("query")
        if quantised:
            packed.query[..., : latent.size] *= self._descale("qk_descale")
            scoring.round_weights = antiquant.to_int8_steps(127)
        else:
            require_absent("without an int8 cache", qk_descale=self.qk_descale, pv_descale=self.pv_descale)
        result = packed.attend(joined(latent, rope), latent, latent.size, scoring)
        out = result.out * self._descale("pv_descale") if quantised else result.out
        has_lse = self.return_lse and self.calc_type == _RING
        return by_tokens(out, dtype), by_tokens(result.log_sum_exp(-math.inf), torch.float32) if has_lse else None


_takes = _Latent.taken(("mask",), q_nope="query", ctkv="key", qk_scale="scale_value", **common.SPELLINGS)
_OPTIONS: dict[str, Any] = {
    "shapes": "q_nope[T,N,_] q_rope[T,N,_] block_tables[_,_]",
    "dtypes": {"q_rope": HALVES},
    "source": common.DOCS,
    "hints": ("workspace",),
}


@operator(
    """atb::npu_multi_head_latent_attention(Tensor q_nope, Tensor q_rope, Tensor ctkv, Tensor k_rope,
    Tensor block_tables, SymInt[] context_lens, int q_headnum, float qk_scale, int kv_headnum, *, Tensor? mask=None,
    SymInt[]? qseqlen=None, Tensor? qk_descale=None, Tensor? pv_descale=None, str? mask_type=None, str? calc_type=None,
    str? cache_mode=None) -> Tensor""",
    limits="Speculative decoding, which upstream does not document, raises.",
    **_OPTIONS,
)
@operator(
    """atb::npu_multi_head_latent_attention.out(Tensor q_nope, Tensor q_rope, Tensor ctkv, Tensor k_rope,
    Tensor block_tables, SymInt[] context_lens, int q_headnum, float qk_scale, int kv_headnum, *, Tensor? mask=None,
    SymInt[]? qseqlen=None, Tensor? qk_descale=None, Tensor? pv_descale=None, str? mask_type=None, str? calc_type=None,
    str? cache_mode=None, Tensor(a!) output) -> Tensor(a!)""",
    **_OPTIONS,
)
@_takes
def latent_attention(call: _Latent, output: Tensor | None = None) -> Tensor:
    """Attention for one query of each sequence, over a paged latent cache that also serves as the values."""
    result = call.results()[0]
    return result if output is None else fill(output, result, "output")


@operator(
    """atb::npu_multi_head_latent_attention.lse(Tensor q_nope, Tensor q_rope, Tensor ctkv, Tensor k_rope,
    Tensor block_tables, SymInt[] context_lens, int q_headnum, float qk_scale, int kv_headnum, bool return_lse, *,
    Tensor? mask=None, SymInt[]? qseqlen=None, Tensor? qk_descale=None, Tensor? pv_descale=None, str? mask_type=None,
    str? calc_type=None, str? cache_mode=None, Tensor? workspace=None) -> (Tensor, Tensor)""",
    **_OPTIONS,
)
@_takes
def latent_attention_lse(call: _Latent) -> tuple[Tensor, Tensor | None]:
    """The same, and with `calc_type_ring` each row's log-sum-exp."""
    out, lse = call.results()
    return out, None if lse is None else lse.to(out.dtype)


@operator(
    """atb::npu_multi_head_latent_attention.lse_out(Tensor q_nope, Tensor q_rope, Tensor ctkv, Tensor k_rope,
    Tensor block_tables, SymInt[] context_lens, int q_headnum, float qk_scale, int kv_headnum, bool return_lse, *,
    Tensor? mask=None, SymInt[]? qseqlen=None, Tensor? qk_descale=None, Tensor? pv_descale=None, str? mask_type=None,
    str? calc_type=None, str? cache_mode=None, Tensor? workspace=None, Tensor(a!) output, Tensor(b!) lse)
    -> (Tensor(a!), Tensor(b!))""",
    **_OPTIONS,
)
@_takes
def latent_attention_lse_into(call: _Latent, output: Tensor, lse: Tensor) -> tuple[Tensor, Tensor]:
    """The same, into given tensors."""
    out, found = call.results()
    return fill(output, out, "output"), lse if found is None else fill(lse, found.to(lse.dtype), "lse")


@operator(
    """atb::_npu_multi_head_latent_attention_get_workspace.lse(Tensor q_nope, Tensor q_rope, Tensor ctkv,
    Tensor k_rope, Tensor block_tables, SymInt[] context_lens, int q_headnum, float qk_scale, int kv_headnum,
    bool return_lse, *, Tensor? mask=None, SymInt[]? qseqlen=None, Tensor? qk_descale=None, Tensor? pv_descale=None,
    str? mask_type=None, str? calc_type=None, str? cache_mode=None) -> Tensor""",
    limits=NO_WORKSPACE,
)
@_takes
def latent_attention_workspace(call: _Latent) -> Tensor:
    """Scratch memory for a call in a graph."""
    return workspace_like(call.query)


_RING_OPTIONS: dict[str, Any] = {
    "shapes": "q_nope[T,N,D] q_rope[T,N,R] k_nope[S,K,D] k_rope[S,K,R] seqlen[_]|[2,_]",
    "limits": "Only `mask_type_triu` reads `mask`. Every `kernel_type` computes in float32.",
    "dtypes": {"q_nope": HALVES, "prev_lse": (torch.float32,)},
    "chips": FROM_A2,
    "source": common.DOCS,
    "on_host": ("seqlen",),
}


def _earlier(out: Tensor | None, lse: Tensor | None, like: Attended) -> Attended:
    out, lse = given("pre_out", out, "with calc_type_default"), given("prev_lse", lse, "with calc_type_default")
    _, heads, tokens, size = like.out.shape
    require_shape("pre_out", out, tokens, heads, size)
    require_shape("prev_lse", lse, heads, tokens)
    return from_log_sum_exp(by_heads("pre_out", out, heads), lse[None, :, :, None])


@operator(
    """atb::npu_ring_mla.out(Tensor q_nope, Tensor q_rope, Tensor k_nope, Tensor k_rope, Tensor value, Tensor mask,
    Tensor seqlen, int head_num, int kv_head_num, *, Tensor? pre_out=None, Tensor? prev_lse=None, float qk_scale=1,
    str? kernel_type=None, str? mask_type=None, str? input_layout=None, str? calc_type=None, Tensor(a!) output,
    Tensor(b!) softmax_lse) -> (Tensor(a!), Tensor(b!))""",
    **_RING_OPTIONS,
)
@operator(
    """atb::npu_ring_mla(Tensor q_nope, Tensor q_rope, Tensor k_nope, Tensor k_rope, Tensor value, Tensor mask,
    Tensor seqlen, int head_num, int kv_head_num, *, Tensor? pre_out=None, Tensor? prev_lse=None, float qk_scale=1,
    str? kernel_type=None, str? mask_type=None, str? input_layout=None, str? calc_type=None) -> (Tensor, Tensor)""",
    **_RING_OPTIONS,
)
@_Split.taken(
    q_nope="query",
    k_nope="key",
    seqlen="seq_len",
    head_num="num_heads",
    kv_head_num="num_kv_heads",
    qk_scale="scale_value",
)
def npu_ring_mla(
    call: _Split, pre_out: Tensor | None, prev_lse: Tensor | None, kernel_type: str | None, input_layout: str | None
) -> tuple[Tensor, Tensor]:
    """Attention over one chunk of the keys and its log-sum-exp, merged with those of the chunks before."""
    require_choice("kernel_type", kernel_type, "kernel_type_default", "kernel_type_high_precision", None)
    require_choice("mask_type", call.mask_type, "no_mask", "mask_type_triu", None)
    require_choice("input_layout", input_layout, "type_bsnd", None)
    require_choice("calc_type", call.calc_type, "calc_type_default", "calc_type_first_ring", None)
    if isinstance(call.seq_len, Tensor):
        call.seq_len, call.context_lens = call.seq_len.expand(2, -1)
    key, value, scoring = call.tokens("key"), call.tokens("value"), Scoring(call.scale_value)
    sizes = key.shape[3], call.q_rope.shape[2], value.shape[3]
    _RING_SIZES.check(sizes == (128, 64, 128), "{} in q_nope, {} in q_rope and {} in value".format(*sizes))
    if call.mask_type == "mask_type_triu":
        common.check_triangle(given("mask", call.mask))
        scoring.window = Window(high=0)
    packed = call.packed(key, value)
    packed.query = call.joined("query")
    found = packed.attend(dense(call.joined("key")), dense(value), value.shape[3], scoring)
    if call.calc_type == "calc_type_default":
        found = merge([_earlier(pre_out, prev_lse, found), found])
    else:
        require_absent("on the first chunk", pre_out=pre_out, prev_lse=prev_lse)
    return by_tokens(found.out, call.query.dtype), found.log_sum_exp(-math.inf)[0, :, :, 0]
