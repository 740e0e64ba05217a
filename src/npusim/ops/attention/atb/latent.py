"""ATB's multi-head latent attention, in which queries and keys come in a plain and a rotary part."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from npusim.numerics.attention.core import Attended, Scoring, from_log_sum_exp, merge
from npusim.numerics.attention.tiles import Window
from npusim.numerics.dtypes import HALVES
from npusim.numerics.preconditions import given, require_choice, require_rank, require_shape
from npusim.ops.attention import antiquant
from npusim.ops.attention.arguments import NO_WORKSPACE, fill, workspace_like
from npusim.ops.attention.atb import common
from npusim.ops.attention.atb.common import Packed, by_heads, by_tokens, pages_of
from npusim.ops.attention.sequences import dense, joined
from npusim.ops.bodies import takes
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
)
_RING_SIZES = limit(
    "npu_ring_mla.size",
    "takes heads of 128 with a rotary part of 64, and values of 128",
    "Use `npu_fused_infer_attention_score` and `npu_attention_update` for other sizes.",
    source=common.DOCS,
)


def _with_rope(name: str, plain: Tensor, rope: Tensor, heads: int) -> Tensor:
    require_rank(f"{name}_nope", plain, 3)
    require_shape(f"{name}_rope", rope, *plain.shape[:2], None)
    return by_heads(f"{name}_nope", torch.cat((plain, rope), 2), heads)


@dataclass
class _Latent:
    q_nope: Tensor
    q_rope: Tensor
    ctkv: Tensor
    k_rope: Tensor
    block_tables: Tensor
    context_lens: list[int]
    q_headnum: int
    qk_scale: float
    kv_headnum: int
    qk_descale: Tensor | None
    pv_descale: Tensor | None
    mask_type: str | None
    calc_type: str | None
    cache_mode: str | None
    return_lse: bool = False

    @property
    def has_lse(self) -> bool:
        return self.return_lse and self.calc_type == _RING

    def _descale(self, name: str) -> Tensor:
        scale = given(name, getattr(self, name), "with cache_mode 'int8_nzcache'")
        return antiquant.per_channel(name, scale, self.q_headnum, 1)

    def run(self) -> tuple[Tensor, Tensor | None]:
        require_choice("cache_mode", self.cache_mode, "krope_ctkv", "int8_nzcache", "nzcache", None)
        if self.mask_type in ("mask_type_spec", "mask_type_free") or self.calc_type == "calc_type_spec":
            raise NotImplementedError(f"npusim does not simulate speculative decoding in {_NAME}.")
        require_choice("mask_type", self.mask_type, "undefined", None)
        require_choice("calc_type", self.calc_type, "calc_type_undefined", _RING, None)
        quantised, strips = self.cache_mode == "int8_nzcache", self.cache_mode not in ("krope_ctkv", None)
        dtype = self.q_rope.dtype
        for name in ("q_nope", "ctkv"):
            wanted, found = torch.int8 if quantised else dtype, getattr(self, name).dtype
            require(found == wanted, f"with cache_mode {self.cache_mode!r}, {name} must be {wanted}, but is {found}")
        latent, rope = (
            pages_of(name, getattr(self, name), self.block_tables, self.kv_headnum, strips)
            for name in ("ctkv", "k_rope")
        )
        sizes = latent.size, rope.size, latent.block_size
        _LATENT_SIZES.check(sizes[:2] == (512, 64) and latent.block_size <= 128, "{}, {} and {}".format(*sizes))
        query, scoring = _with_rope("q", self.q_nope, self.q_rope, self.q_headnum).float(), Scoring(self.qk_scale)
        if quantised:
            query[..., : latent.size] *= self._descale("qk_descale")
            scoring.round_weights = antiquant.to_int8_steps(127)
        packed = Packed.over_pages(query, [1] * len(self.context_lens), self.context_lens, latent, rope)
        result = packed.attend(joined(latent, rope), latent, latent.size, scoring)
        out = result.out * self._descale("pv_descale") if quantised else result.out
        return by_tokens(out, dtype), by_tokens(result.log_sum_exp(-math.inf), torch.float32) if self.has_lse else None


_OPTIONS: dict[str, Any] = {"dtypes": {"q_rope": HALVES}, "source": common.DOCS, "hints": ("workspace",)}


@takes(_Latent)
def _latent_shape(call: _Latent) -> tuple[Tensor, Tensor | None]:
    lse = call.q_rope.new_empty(*call.q_nope.shape[:2], 1) if call.has_lse else None
    return call.q_rope.new_empty(call.q_nope.shape), lse


@operator(
    """atb::npu_multi_head_latent_attention(Tensor q_nope, Tensor q_rope, Tensor ctkv, Tensor k_rope,
    Tensor block_tables, SymInt[] context_lens, int q_headnum, float qk_scale, int kv_headnum, *, Tensor? mask=None,
    SymInt[]? qseqlen=None, Tensor? qk_descale=None, Tensor? pv_descale=None, str? mask_type=None, str? calc_type=None,
    str? cache_mode=None) -> Tensor""",
    shape=lambda q_nope, q_rope: q_rope.new_empty(q_nope.shape),
    limits="Speculative decoding, which upstream does not document, raises.",
    **_OPTIONS,
)
@operator(
    """atb::npu_multi_head_latent_attention.out(Tensor q_nope, Tensor q_rope, Tensor ctkv, Tensor k_rope,
    Tensor block_tables, SymInt[] context_lens, int q_headnum, float qk_scale, int kv_headnum, *, Tensor? mask=None,
    SymInt[]? qseqlen=None, Tensor? qk_descale=None, Tensor? pv_descale=None, str? mask_type=None, str? calc_type=None,
    str? cache_mode=None, Tensor(a!) output) -> Tensor(a!)""",
    shape=lambda output: output,
    **_OPTIONS,
)
@takes(_Latent)
def latent_attention(call: _Latent, output: Tensor | None = None) -> Tensor:
    """Attention for one query of each sequence, over a paged latent cache that also serves as the values."""
    result = call.run()[0]
    return result if output is None else fill(output, result, "output")


@operator(
    """atb::npu_multi_head_latent_attention.lse(Tensor q_nope, Tensor q_rope, Tensor ctkv, Tensor k_rope,
    Tensor block_tables, SymInt[] context_lens, int q_headnum, float qk_scale, int kv_headnum, bool return_lse, *,
    Tensor? mask=None, SymInt[]? qseqlen=None, Tensor? qk_descale=None, Tensor? pv_descale=None, str? mask_type=None,
    str? calc_type=None, str? cache_mode=None, Tensor? workspace=None) -> (Tensor, Tensor)""",
    shape=_latent_shape,
    **_OPTIONS,
)
@takes(_Latent)
def latent_attention_lse(call: _Latent) -> tuple[Tensor, Tensor | None]:
    """The same, and with `calc_type_ring` each row's log-sum-exp."""
    out, lse = call.run()
    return out, None if lse is None else lse.to(out.dtype)


@operator(
    """atb::npu_multi_head_latent_attention.lse_out(Tensor q_nope, Tensor q_rope, Tensor ctkv, Tensor k_rope,
    Tensor block_tables, SymInt[] context_lens, int q_headnum, float qk_scale, int kv_headnum, bool return_lse, *,
    Tensor? mask=None, SymInt[]? qseqlen=None, Tensor? qk_descale=None, Tensor? pv_descale=None, str? mask_type=None,
    str? calc_type=None, str? cache_mode=None, Tensor? workspace=None, Tensor(a!) output, Tensor(b!) lse)
    -> (Tensor(a!), Tensor(b!))""",
    shape=lambda output, lse: (output, lse),
    **_OPTIONS,
)
@takes(_Latent)
def latent_attention_lse_into(call: _Latent, output: Tensor, lse: Tensor) -> tuple[Tensor, Tensor]:
    """The same, into given tensors."""
    out, found = call.run()
    return fill(output, out, "output"), lse if found is None else fill(lse, found.to(lse.dtype), "lse")


@operator(
    """atb::_npu_multi_head_latent_attention_get_workspace.lse(Tensor q_nope, Tensor q_rope, Tensor ctkv,
    Tensor k_rope, Tensor block_tables, SymInt[] context_lens, int q_headnum, float qk_scale, int kv_headnum,
    bool return_lse, *, Tensor? mask=None, SymInt[]? qseqlen=None, Tensor? qk_descale=None, Tensor? pv_descale=None,
    str? mask_type=None, str? calc_type=None, str? cache_mode=None) -> Tensor""",
    limits=NO_WORKSPACE,
)
@takes(_Latent)
def latent_attention_workspace(call: _Latent) -> Tensor:
    """Scratch memory for a call in a graph."""
    return workspace_like(call.q_nope)


_RING_OPTIONS: dict[str, Any] = {
    "dtypes": {"q_nope": HALVES, "prev_lse": (torch.float32,)},
    "chips": FROM_A2,
    "source": common.DOCS,
    "on_host": ("seqlen",),
}


def _ring_shape(q_nope: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
    tokens, heads = q_nope.shape[:2]
    return q_nope.new_empty(tokens, heads, value.shape[-1]), q_nope.new_empty(heads, tokens, dtype=torch.float32)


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
    shape=_ring_shape,
    **_RING_OPTIONS,
)
@operator(
    """atb::npu_ring_mla(Tensor q_nope, Tensor q_rope, Tensor k_nope, Tensor k_rope, Tensor value, Tensor mask,
    Tensor seqlen, int head_num, int kv_head_num, *, Tensor? pre_out=None, Tensor? prev_lse=None, float qk_scale=1,
    str? kernel_type=None, str? mask_type=None, str? input_layout=None, str? calc_type=None) -> (Tensor, Tensor)""",
    shape=_ring_shape,
    **_RING_OPTIONS,
)
def npu_ring_mla(
    q_nope: Tensor,
    q_rope: Tensor,
    k_nope: Tensor,
    k_rope: Tensor,
    value: Tensor,
    mask: Tensor,
    seqlen: Tensor,
    head_num: int,
    kv_head_num: int,
    pre_out: Tensor | None,
    prev_lse: Tensor | None,
    qk_scale: float,
    kernel_type: str | None,
    mask_type: str | None,
    input_layout: str | None,
    calc_type: str | None,
) -> tuple[Tensor, Tensor]:
    """Attention over one chunk of the keys and its log-sum-exp, merged with those of the chunks before."""
    require_choice("kernel_type", kernel_type, "kernel_type_default", "kernel_type_high_precision", None)
    require_choice("mask_type", mask_type, "no_mask", "mask_type_triu", None)
    require_choice("input_layout", input_layout, "type_bsnd", None)
    require_choice("calc_type", calc_type, "calc_type_default", "calc_type_first_ring", None)
    require_shape("seqlen", seqlen, *([None] if seqlen.dim() == 1 else [2, None]))
    query, key = _with_rope("q", q_nope, q_rope, head_num), _with_rope("k", k_nope, k_rope, kv_head_num)
    values = by_heads("value", value, kv_head_num)
    sizes = q_nope.shape[2], q_rope.shape[2], values.shape[3]
    _RING_SIZES.check(sizes == (128, 64, 128), "{}, {} and {}".format(*sizes))
    scoring = Scoring(qk_scale)
    if mask_type == "mask_type_triu":
        common.check_triangle(mask)
        scoring.window = Window(high=0)
    queries, keys = seqlen.expand(2, -1).tolist()
    packed = Packed.over_tokens(query, queries, keys, min(key.shape[2], values.shape[2]))
    found = packed.attend(dense(key), dense(values), values.shape[3], scoring)
    if calc_type == "calc_type_default":
        found = merge([_earlier(pre_out, prev_lse, found), found])
    return by_tokens(found.out, q_nope.dtype), found.log_sum_exp(-math.inf)[0, :, :, 0]
