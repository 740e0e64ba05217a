"""Normalising and rotating new keys on their way into a cache."""

import math
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from npusim.numerics.dtypes import HALVES
from npusim.numerics.preconditions import require_choice, require_shape
from npusim.numerics.quant.products import dequantize
from npusim.numerics.rotary import rotate, rotate_leading
from npusim.ops.bodies import on_copies, takes
from npusim.ops.caches.pages import as_strips, block_slots, for_cache, from_strips, row_slots, write_slots
from npusim.ops.limits import limit, page
from npusim.ops.norms.rms import rms_normalise
from npusim.ops.registry import operator
from npusim.rules.rule import Rule
from npusim.target import machine
from npusim.target.chips import A2_A3, FROM_A2
from npusim.target.errors import require

_QKV_SHAPES = "cos[T,D+] sin[T,D] q_gamma[D] k_gamma[D]"
_SIZES = limit(
    "npu_kv_rmsnorm_rope_cache.sizes",
    "needs `kv` with one head of 512 normalised and 64 rotated features",
    "Use npu_rms_norm, npu_interleave_rope and a scatter for other sizes.",
    A2_A3,
    proof="""
        size = <<256|512>>
        sample(npu_kv_rmsnorm_rope_cache, kv=f16(2, 1, 3, size + 64), gamma=f16(size),
            ckv_cache=f16(2, 1, 4, size))
    """,
)
_OFFSETS = Rule(
    "npu_kv_rmsnorm_rope_cache.offset",
    "`npu_kv_rmsnorm_rope_cache` without `v` does not support, and ignores, its quantisation offsets",
    "Quantise symmetrically on this chip.",
    page("npu_kv_rmsnorm_rope_cache"),
    A2_A3,
    "warning",
    proof="sample(npu_kv_rmsnorm_rope_cache[1], c_kv_offset=<<f32(512)|None>>)",
)


@dataclass
class _Latent:
    kv: Tensor
    gamma: Tensor
    cos: Tensor
    sin: Tensor
    index: Tensor
    k_cache: Tensor
    ckv_cache: Tensor
    k_rope_scale: Tensor | None
    c_kv_scale: Tensor | None
    k_rope_offset: Tensor | None
    c_kv_offset: Tensor | None
    v: Tensor | None
    epsilon: float
    cache_mode: str
    is_output_kv: bool = False
    k_cache_dtype: int | None = None
    ckv_cache_dtype: int | None = None

    def keys_and_values(self) -> tuple[Tensor, Tensor]:
        """Both as [batch, heads, tokens, size], unrounded."""
        if self.v is not None:  # separate values: the whole key is normalised, then its start rotated
            require_shape("with v, gamma", self.gamma, self.kv.shape[3])
            normalised, _ = rms_normalise(self.kv, self.gamma, self.epsilon)
            return rotate_leading(normalised, self.cos, self.sin, "interleave-half"), self.v.clone()
        split = self.gamma.shape[0]
        require_shape("for this gamma and cos, kv", self.kv, None, None, None, split + self.cos.shape[3])
        _SIZES.check(self.kv.shape[1] == 1 and split == 512 and self.cos.shape[3] == 64, (self.kv.shape, split))
        latent, _ = rms_normalise(self.kv[..., :split], self.gamma, self.epsilon)
        return rotate(self.kv[..., split:], self.cos, self.sin, "interleave-half"), latent

    def locate(self, name: str, cache: Tensor) -> tuple[Tensor, Tensor]:
        """The cache as pages, and each token's slot."""
        batch, _, length, _ = self.kv.shape
        if self.cache_mode == "Norm":
            require_shape("index", self.index, batch, length)
            return cache.transpose(1, 2), row_slots("index", self.index, cache.transpose(1, 2))
        slots, size = self.index, cache.shape[1]
        if "BLK" in self.cache_mode:
            slots = block_slots("index", slots // size, batch, length, size)
        return as_strips(name, cache) if "NZ" in self.cache_mode else cache, slots


def _write_latent(call: _Latent) -> tuple[Tensor, Tensor]:
    """Normalise the latent and rotate the key, write both into their caches, and return them."""
    require_choice("cache_mode", call.cache_mode, "Norm", "PA", "PA_BNSD", "PA_NZ", "PA_BLK_BNSD", "PA_BLK_NZ")
    keys, values = call.keys_and_values()
    for name, tokens, prefix in (("k_cache", keys, "k_rope"), ("ckv_cache", values, "c_kv")):
        cache, code, scale, offset = attrgetter(name, f"{name}_dtype", f"{prefix}_scale", f"{prefix}_offset")(call)
        if offset is not None and call.v is None and _OFFSETS.active:
            _OFFSETS.broken(f"{machine.chip().name} ignores the quantisation offset of {name}")
            offset = None
        stored = for_cache(name, cache, tokens.transpose(1, 2), scale, offset, type_code=code, spelling=prefix + "_{}")
        write_slots(name, *call.locate(name, cache), stored, "index")
    if not call.is_output_kv:  # the chip leaves them unwritten
        keys, values = keys.fill_(math.nan), values.fill_(math.nan)
    return keys.to(call.kv.dtype), values.to(call.kv.dtype)


_LATENT_OPTIONS: dict[str, Any] = {
    "shapes": "kv[B,N,S,_+] gamma[_+] cos[1|B,1|N,1|S,_+] v[B,N,S,_+] k_cache[_,_+,_,_] ckv_cache[_,_+,_,_]",
    "dtypes": {"kv": HALVES, "index": (torch.int64,)},
    "chips": FROM_A2,
    "source": page("npu_kv_rmsnorm_rope_cache"),
    "limits": "Without `is_output_kv`, the returned keys and values are NaN; the chip leaves them unwritten.",
}


@operator(
    """npu::npu_kv_rmsnorm_rope_cache(Tensor kv, Tensor gamma, Tensor cos, Tensor sin, Tensor index, Tensor k_cache,
    Tensor ckv_cache, *, Tensor? k_rope_scale=None, Tensor? c_kv_scale=None, Tensor? k_rope_offset=None,
    Tensor? c_kv_offset=None, Tensor? v=None, float epsilon=1e-5, str cache_mode='Norm', bool is_output_kv=False)
    -> (Tensor, Tensor, Tensor, Tensor)""",
    writes=("k_cache", "ckv_cache"),
    **_LATENT_OPTIONS,
)
@takes(_Latent)
def npu_kv_rmsnorm_rope_cache(call: _Latent) -> tuple[Tensor, ...]:
    """Normalise the latent and rotate the key, write both into their caches, and return caches and both."""
    return call.k_cache, call.ckv_cache, *_write_latent(call)


npu_kv_rmsnorm_rope_cache_v2 = operator(
    """npu::npu_kv_rmsnorm_rope_cache_v2(Tensor kv, Tensor gamma, Tensor cos, Tensor sin, Tensor index,
    Tensor(a!) k_cache, Tensor(b!) ckv_cache, *, Tensor? k_rope_scale=None, Tensor? c_kv_scale=None,
    Tensor? k_rope_offset=None, Tensor? c_kv_offset=None, Tensor? v=None, float epsilon=1e-5, str cache_mode='Norm',
    bool is_output_kv=False, int? k_cache_dtype=None, int? ckv_cache_dtype=None) -> (Tensor, Tensor)""",
    **_LATENT_OPTIONS,
)(takes(_Latent)(_write_latent))
operator(
    """npu::npu_kv_rmsnorm_rope_cache_v2_functional(Tensor kv, Tensor gamma, Tensor cos, Tensor sin, Tensor index,
    Tensor k_cache, Tensor ckv_cache, *, Tensor? k_rope_scale=None, Tensor? c_kv_scale=None,
    Tensor? k_rope_offset=None, Tensor? c_kv_offset=None, Tensor? v=None, float epsilon=1e-5, str cache_mode='Norm',
    bool is_output_kv=False, int? k_cache_dtype=None, int? ckv_cache_dtype=None) -> (Tensor, Tensor, Tensor, Tensor)""",
    **_LATENT_OPTIONS,
)(on_copies(npu_kv_rmsnorm_rope_cache_v2, "k_cache", "ckv_cache"))


@operator(
    """npu::npu_qkv_rms_norm_rope_cache(Tensor qkv, Tensor q_gamma, Tensor k_gamma, Tensor cos, Tensor sin,
    Tensor index, Tensor(a!) q_out, Tensor(b!) k_cache, Tensor(c!) v_cache, int[4] qkv_size, int[3] head_nums, *,
    Tensor? k_scale=None, Tensor? v_scale=None, Tensor? k_offset=None, Tensor? v_offset=None, float epsilon=1e-6,
    str cache_mode='PA_NZ', bool is_output_qkv=False) -> (Tensor, Tensor, Tensor)""",
    shapes=_QKV_SHAPES,
)
def npu_qkv_rms_norm_rope_cache(
    qkv: Tensor,
    q_gamma: Tensor,
    k_gamma: Tensor,
    cos: Tensor,
    sin: Tensor,
    index: Tensor,
    q_out: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    qkv_size: list[int],
    head_nums: list[int],
    k_scale: Tensor | None,
    v_scale: Tensor | None,
    k_offset: Tensor | None,
    v_offset: Tensor | None,
    epsilon: float,
    cache_mode: str,
    is_output_qkv: bool,
) -> tuple[Tensor | None, ...]:
    """Split `qkv`, normalise and rotate query and key, and write key and value into NZ caches."""
    fits = (
        len(qkv_size) == 4 and len(head_nums) == 3 and sum(head_nums) == qkv_size[2] and min(*qkv_size, *head_nums) >= 0
    )
    require(fits, f"qkv_size, {qkv_size}, must be [B, S, N, D], and head_nums, {head_nums}, three parts of N")
    require_choice("cache_mode", cache_mode, "PA_NZ")
    batch, length, heads, size = qkv_size
    require_shape("for this qkv_size, qkv", qkv, batch * length, heads * size)
    require_shape("q_out", q_out, batch * length, head_nums[0] * size)
    rows = 1 if cos.shape[0] == batch else length
    require_shape("cos", cos, batch * rows, size)
    cos, sin = (table.reshape(batch, rows, 1, size) for table in (cos, sin))
    query, key, value = qkv.reshape(qkv_size).split(head_nums, 2)
    query = rotate(rms_normalise(query, q_gamma, epsilon)[0], cos, sin)
    key = rotate(rms_normalise(key, k_gamma, epsilon)[0], cos, sin)
    key_codes = for_cache("k_cache", k_cache, key, k_scale, k_offset, divide=True, spelling="k_{}")
    value_codes = for_cache("v_cache", v_cache, value, v_scale, v_offset, divide=True, spelling="v_{}")
    write_slots("k_cache", from_strips("k_cache", k_cache), index, key_codes, "index")
    write_slots("v_cache", from_strips("v_cache", v_cache), index, value_codes, "index")
    q_out.copy_(query.reshape(q_out.shape))
    if not is_output_qkv:
        return None, None, None
    return tuple(part.flatten(2).flatten(0, 1).to(qkv.dtype, copy=True) for part in (query, key, value))


operator(
    """npu::npu_qkv_rms_norm_rope_cache_functional(Tensor qkv, Tensor q_gamma, Tensor k_gamma, Tensor cos, Tensor sin,
    Tensor index, Tensor q_out, Tensor k_cache, Tensor v_cache, int[4] qkv_size, int[3] head_nums, *,
    Tensor? k_scale=None, Tensor? v_scale=None, Tensor? k_offset=None, Tensor? v_offset=None, float epsilon=1e-6,
    str cache_mode='PA_NZ', bool is_output_qkv=False) -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)""",
    shapes=_QKV_SHAPES,
)(on_copies(npu_qkv_rms_norm_rope_cache, "q_out", "k_cache", "v_cache"))


def _shaped(name: str, tensor: Tensor | None, *shape: int) -> Any:
    if tensor is not None:
        require_shape(f"{name}, flattened,", tensor.flatten(), math.prod(shape))
        return tensor.reshape(shape)


_ROPE_QUANT_OPTIONS: dict[str, Any] = {
    "shapes": "x[B,_]|[B,_,_] v_cache[P,S,N,D+] k_cache[P,S,N,D] cos[*C] sin[*C] size_splits[3]",
    "writes": ("k_cache", "v_cache"),
}


@operator(
    """npu::npu_dequant_rope_quant_kvcache(Tensor x, Tensor cos, Tensor sin, Tensor k_cache, Tensor v_cache,
    Tensor indices, Tensor scale_k, Tensor scale_v, int[3] size_splits, *, Tensor? offset_k=None,
    Tensor? offset_v=None, Tensor? weight_scale=None, Tensor? activation_scale=None, Tensor? bias=None,
    int quant_mode=0, str input_layout="BSND", bool kv_output=False, str cache_mode="contiguous")
    -> (Tensor, Tensor, Tensor, Tensor, Tensor)""",
    **_ROPE_QUANT_OPTIONS,
)
@operator(
    """npu::npu_rope_quant_kvcache(Tensor x, Tensor cos, Tensor sin, Tensor k_cache, Tensor v_cache, Tensor indices,
    Tensor scale_k, Tensor scale_v, int[3] size_splits, *, Tensor? offset_k=None, Tensor? offset_v=None,
    int quant_mode=0, str input_layout="BSND", bool kv_output=False, str cache_mode="contiguous")
    -> (Tensor, Tensor, Tensor, Tensor, Tensor)""",
    summary="Split `x`, rotate query and key, and cache key and value as int8.",
    **_ROPE_QUANT_OPTIONS,
)
def npu_rope_quant_kvcache(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    indices: Tensor,
    scale_k: Tensor,
    scale_v: Tensor,
    size_splits: list[int],
    offset_k: Tensor | None,
    offset_v: Tensor | None,
    kv_output: bool,
    cache_mode: str,
    weight_scale: Tensor | None = None,
    activation_scale: Tensor | None = None,
    bias: Tensor | None = None,
) -> tuple[Tensor, ...]:
    """Dequantise and split `x`, rotate query and key, and cache key and value as int8."""
    require_choice("cache_mode", cache_mode, "contiguous", "page")
    size, tokens, columns = v_cache.shape[3], x.shape[:-1], x.shape[-1]
    fits = sum(size_splits) == columns and all(part >= 0 and part % size == 0 for part in size_splits)
    require(fits, f"size_splits must cut x's {columns} features into heads of {size}, but is {size_splits}")
    cos, sin = (_shaped("cos", table, *tokens, 1, size) for table in (cos, sin))
    by_row = _shaped("activation_scale", activation_scale, *tokens, 1)
    by_column, bias = _shaped("weight_scale", weight_scale, columns), _shaped("bias", bias, columns)
    values = dequantize(x, by_column, by_row, bias).to(cos.dtype)
    query, key, value = (part.unflatten(-1, (-1, size)) for part in values.split(size_splits, -1))
    query, key = rotate(query, cos, sin), rotate(key, cos, sin)
    slots = indices
    if cache_mode == "contiguous":
        require_shape("indices", indices, x.shape[0])
        positions = indices[:, None] + torch.arange(math.prod(tokens[1:]), device=x.device)
        slots = row_slots("indices", positions.masked_fill(indices[:, None] < 0, -1), k_cache)
    key_codes = for_cache("k_cache", k_cache, key, scale_k, offset_k, divide=True, spelling="{}_k")
    value_codes = for_cache("v_cache", v_cache, value, scale_v, offset_v, divide=True, spelling="{}_v")
    write_slots("k_cache", k_cache, slots, key_codes, "indices")
    write_slots("v_cache", v_cache, slots, value_codes, "indices")
    key, value = (part.to(cos.dtype, copy=True) if kv_output else cos.new_empty(0) for part in (key, value))
    return query.to(cos.dtype), key, value, k_cache, v_cache
