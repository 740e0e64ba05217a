"""Everything that multi-head latent attention does before attending: projections, norms, rotation, cache writes."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from npusim.numerics.preconditions import (
    given,
    has_values,
    require_absent,
    require_choice,
    require_rank,
    require_shape,
    require_values,
)
from npusim.numerics.quant.microscaling import MX_BLOCK, mx_quantize
from npusim.numerics.quant.number_formats import E4M3, E8M0, HIFLOAT8, INT8, NumberFormat, encode
from npusim.numerics.quant.products import int_matmul, spread
from npusim.numerics.quant.quantiser import divide_by_scale, quantize_dynamic
from npusim.numerics.rotary import rotate
from npusim.ops.bodies import on_copies, takes
from npusim.ops.caches.pages import as_strips, block_slots, for_cache, spans, write_slots
from npusim.ops.limits import limit, page, warn_unread
from npusim.ops.norms.rms import rms_normalise
from npusim.ops.quant.chip_formats import decode, find_format
from npusim.ops.registry import operator
from npusim.target.chips import A2_A3, FROM_A2
from npusim.target.errors import require

# weight_quant_mode: what the quantised weights hold. Mode 1 quantises only the query's second projection.
_KINDS = {1: INT8, 2: INT8, 3: E4M3, 4: E4M3, 5: HIFLOAT8}
_MX_MODE = 3
_PER_TENSOR, _PER_CHANNEL, _PER_TILE = 1, 2, 3  # kv_cache_quant_mode

_SIZES = limit(
    "npu_mla_prolog_v3.sizes",
    "and its earlier versions need a key-value latent of 512 and 64 rotated features",
    "Use separate matmul, npu_rms_norm and rotary operators for other sizes.",
    proof="""
        size = <<256|512>>
        sample(npu_mla_prolog_v3, weight_uk=bf16(2, 16, size), weight_dkv_kr=bf16(32, size + 64),
            rmsnorm_gamma_ckv=bf16(size), kv_cache=bf16(3, 1, size))
    """,
)
_MODES = limit(
    "npu_mla_prolog_v3.modes",
    "takes only the quantisation modes that its page pairs",
    "Use such a set.",
    proof="""
        cache, scale = <<i8|bf16>>(3, 1, 512), <<f32(1)|None>>
        sample(npu_mla_prolog_v3, kv_cache=cache, quant_scale_ckv=scale, kv_cache_quant_mode=<<1|0>>)
    """,
)
_INT8_TOKENS = limit(
    "npu_mla_prolog.int8_tokens",
    "takes no int8 `token_x`",
    "Use npu_mla_prolog_v3.",
    proof="""
        torch.ops.npu.npu_mla_prolog<<|_v2>>(i8(3, 32), i8(32, 16), i8(16, 160), bf16(2, 16, 512), i8(32, 576),
            bf16(16), bf16(512), bf16(3, 64), bf16(3, 64), i64([5, 0, 18]), bf16(2, 16, 1, 512), bf16(2, 16, 1,
            64), dequant_scale_x=f32(3, 1), dequant_scale_w_dq=f32(1, 16), dequant_scale_w_uq_qr=f32(1, 160),
            dequant_scale_w_dkv_kr=f32(1, 576))
    """,
)


@dataclass
class _Prolog:
    token_x: Tensor
    weight_dq: Tensor
    weight_uq_qr: Tensor
    weight_uk: Tensor
    weight_dkv_kr: Tensor
    rmsnorm_gamma_cq: Tensor
    rmsnorm_gamma_ckv: Tensor
    rope_sin: Tensor
    rope_cos: Tensor
    kv_cache: Tensor
    kr_cache: Tensor
    cache_index: Tensor | None
    dequant_scale_x: Tensor | None
    dequant_scale_w_dq: Tensor | None
    dequant_scale_w_uq_qr: Tensor | None
    dequant_scale_w_dkv_kr: Tensor | None
    quant_scale_ckv: Tensor | None
    quant_scale_ckr: Tensor | None
    smooth_scales_cq: Tensor | None
    rmsnorm_epsilon_cq: float
    rmsnorm_epsilon_ckv: float
    cache_mode: str
    actual_seq_len: Tensor | None = None
    k_nope_clip_alpha: Tensor | None = None
    query_norm_flag: bool = False
    weight_quant_mode: int = 0
    kv_cache_quant_mode: int = 0
    query_quant_mode: int = 0
    ckvkr_repo_mode: int = 0
    quant_scale_repo_mode: int = 0
    tile_size: int = 128
    qc_qr_scale: float = 1.0
    kc_scale: float = 1.0
    token_x_dtype: int | None = None
    weight_dq_dtype: int | None = None
    weight_uq_qr_dtype: int | None = None
    weight_dkv_kr_dtype: int | None = None
    kv_cache_dtype: int | None = None

    @property
    def kind(self) -> NumberFormat:
        return _KINDS.get(self.weight_quant_mode, INT8)

    def needed(self, name: str) -> Tensor:
        modes = f"weight_quant_mode {self.weight_quant_mode}, kv_cache_quant_mode {self.kv_cache_quant_mode}"
        return given(name, getattr(self, name), f"for {modes} and cache_mode {self.cache_mode}")


def _check(call: _Prolog) -> None:
    require_choice("cache_mode", call.cache_mode, "PA_BSND", "PA_NZ", "PA_BLK_BSND", "PA_BLK_NZ", "BSND", "TND")
    weights, cache = call.weight_quant_mode, call.kv_cache_quant_mode
    require_choice("weight_quant_mode", weights, 0, *_KINDS)
    require_choice("kv_cache_quant_mode", cache, 0, _PER_TENSOR, _PER_CHANNEL, _PER_TILE)
    require_choice("query_quant_mode", call.query_quant_mode, 0, int(cache == _PER_TENSOR))
    paired = {0: (0,), 1: (0, _PER_CHANNEL, _PER_TILE)}.get(weights, (0, _PER_TENSOR, _PER_TILE))
    found = f"weight_quant_mode {weights}, kv_cache_quant_mode {cache} and query_quant_mode {call.query_quant_mode}"
    _MODES.check(cache in paired and call.query_quant_mode == (cache == _PER_TENSOR), found)
    is_read = {
        **dict.fromkeys(("dequant_scale_x", "dequant_scale_w_dq", "dequant_scale_w_dkv_kr"), weights > 1),
        "dequant_scale_w_uq_qr": weights > 0,
        "smooth_scales_cq": weights not in (0, _MX_MODE),
        "k_nope_clip_alpha": cache == _PER_TILE,
        "quant_scale_ckv": cache in (_PER_TENSOR, _PER_CHANNEL),
        "quant_scale_ckr": cache == _PER_CHANNEL,
        "cache_index": "PA" in call.cache_mode,
        "actual_seq_len": "BLK" in call.cache_mode and call.token_x.dim() == 2,
    }
    unread = {name: getattr(call, name) for name in is_read if not is_read[name]}
    require_absent(f"for {found} and cache_mode {call.cache_mode}", **unread)
    warn_unread("without per-tile quantisation", tile_size=call.tile_size != 128 and cache != _PER_TILE)
    for name in ("ckvkr_repo_mode", "quant_scale_repo_mode"):
        require_choice(f"{name}, for these modes,", getattr(call, name), int(cache == _PER_TILE))
    for name in ("token_x", "weight_dq", "weight_uq_qr", "weight_dkv_kr"):
        wanted = _KINDS.get(weights) if weights > 1 or name == "weight_uq_qr" else None
        dtype, code = getattr(call, name).dtype, getattr(call, f"{name}_dtype")
        fits = find_format(dtype if code is None else code) is wanted
        require(fits, f"{name} must hold {wanted or 'bfloat16'} for weight_quant_mode {weights}, but is {dtype}")
    require_rank("token_x", call.token_x, 2, 3)
    latent, rotated = call.weight_uk.shape[2], call.rope_sin.shape[-1]
    _SIZES.check((latent, rotated) == (512, 64), f"{latent} in weight_uk and {rotated} in rope_sin")


def _project(call: _Prolog, x: Tensor, x_scale: Tensor | None, name: str) -> Tensor:
    """[tokens, features] times `weight_NAME`, in float32."""
    weight = getattr(call, f"weight_{name}")
    if x_scale is None:
        return x.float() @ weight.float()
    scale, (inner, columns) = call.needed(f"dequant_scale_w_{name}"), weight.shape
    groups = inner // MX_BLOCK if call.weight_quant_mode == _MX_MODE else 1
    require_shape("dequant_scale_x, flattened,", x_scale.flatten(), x.shape[0] * groups)
    require_shape(f"dequant_scale_w_{name}, flattened,", scale.flatten(), columns * groups)
    if call.weight_quant_mode == _MX_MODE:
        left, right = (spread(decode(part, E8M0).reshape(-1, groups), MX_BLOCK, inner) for part in (x_scale, scale))
        return (decode(x, E4M3) * left) @ (decode(weight, E4M3) * right.T)
    product = int_matmul(x, weight) if call.kind is INT8 else decode(x, call.kind) @ decode(weight, call.kind)
    return product * x_scale.reshape(x.shape[0], 1) * scale.flatten()


def _compress_query(call: _Prolog, x: Tensor, x_scale: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """The normalised low-rank query as the second projection takes it, and its scales if it is quantised."""
    low_rank = _project(call, x, x_scale, "dq")
    low_rank = low_rank.bfloat16() if x_scale is None else low_rank
    normalised = rms_normalise(low_rank, call.rmsnorm_gamma_cq, call.rmsnorm_epsilon_cq)[0] * call.qc_qr_scale
    if not call.weight_quant_mode:
        return normalised.bfloat16(), None
    if call.weight_quant_mode == _MX_MODE:
        codes, scales = mx_quantize(normalised.bfloat16(), E4M3)
        return codes, scales.flatten(1)[:, : codes.shape[1] // MX_BLOCK].view(torch.float8_e8m0fnu)
    if call.smooth_scales_cq is not None:
        normalised = normalised * call.smooth_scales_cq.flatten()
    codes, scales = quantize_dynamic(normalised, call.kind)
    return codes, scales[:, None]


def _slots(call: _Prolog) -> Tensor:
    tokens, size = call.token_x.shape[:-1], call.kv_cache.shape[1]
    index = call.needed("cache_index")
    if "BLK" not in call.cache_mode:
        return index
    if len(tokens) == 2:
        return block_slots("cache_index", index, tokens[0], tokens[1], size)
    ends = call.needed("actual_seq_len").long()
    if not has_values(index):
        return index.new_empty(tokens)
    lengths = ends.diff(prepend=ends.new_zeros(1))
    blocks = (lengths + size - 1) // size
    fits = (lengths >= 0).all() and lengths.sum() == tokens[0] and index.shape == (blocks.sum(),)
    require_values(fits, f"actual_seq_len, {ends}, must rise to {tokens[0]} over cache_index, {list(index.shape)}")
    sequence, position = spans(lengths)
    return index[(blocks.cumsum(0) - blocks)[sequence] + position // size] * size + position % size


def _write(call: _Prolog, name: str, cache: Tensor, tokens: Tensor) -> None:
    if call.cache_mode in ("BSND", "TND"):
        require_shape(name, cache, *call.token_x.shape[:-1], 1, tokens.shape[-1])
        cache.copy_(tokens.reshape(cache.shape))
    elif cache.numel():
        require_shape(name, cache, None, None, 1, tokens.shape[-1])
        write_slots(
            name, as_strips(name, cache) if "NZ" in call.cache_mode else cache, _slots(call), tokens, "cache_index"
        )


def _pack_tiles(call: _Prolog, latent: Tensor, rotated: Tensor) -> Tensor:
    """One row of bytes a token: the quantised latent, the bfloat16 rotated key, then a float32 scale a tile."""
    fits = call.tile_size > 0 and latent.shape[-1] % call.tile_size == 0
    require(fits, f"tile_size must divide the latent's {latent.shape[-1]} features, but is {call.tile_size}")
    tiles = latent.unflatten(-1, (-1, call.tile_size))
    bound = tiles.abs().amax(-1, keepdim=True).clamp(min=1e-8)
    if call.k_nope_clip_alpha is not None:
        bound = bound * call.k_nope_clip_alpha
    scale = bound / call.kind.highest
    codes = encode(tiles.clamp(-bound, bound) / scale, call.kind)
    parts = (codes.flatten(-2), rotated.bfloat16(), scale.flatten(-2))
    return torch.cat([part.contiguous().view(torch.uint8) for part in parts], -1).view(call.kind.storage)


def _update_caches(call: _Prolog, projected: Tensor, cos: Tensor, sin: Tensor) -> None:
    split = call.weight_uk.shape[2]
    latent, _ = rms_normalise(projected[:, None, :split], call.rmsnorm_gamma_ckv, call.rmsnorm_epsilon_ckv)
    latent = latent * call.kc_scale
    rotated = rotate(projected[:, None, split:], cos, sin, "interleave-half")
    if call.kv_cache_quant_mode == _PER_TILE:
        _write(call, "kv_cache", call.kv_cache, _pack_tiles(call, latent, rotated))
        return
    latent_scale = call.needed("quant_scale_ckv") if call.kv_cache_quant_mode else None
    rotated_scale = call.needed("quant_scale_ckr") if call.kv_cache_quant_mode == _PER_CHANNEL else None
    code = call.kv_cache_dtype
    latent = for_cache("kv_cache", call.kv_cache, latent, latent_scale, type_code=code, spelling="quant_{}_ckv")
    rotated = for_cache("kr_cache", call.kr_cache, rotated, rotated_scale, spelling="quant_{}_ckr")
    _write(call, "kv_cache", call.kv_cache, latent)
    _write(call, "kr_cache", call.kr_cache, rotated)


def _prolog(call: _Prolog) -> tuple[Tensor, ...]:
    """Latent attention's prologue: the query's two parts and its scale, with both caches written.

    The matrix unit hands its results on in bfloat16, so the roundings between the steps are the chip's own.
    """
    _check(call)
    tokens, (heads, size, _) = call.token_x.shape[:-1], call.weight_uk.shape
    x = call.token_x.flatten(0, -2)
    x_scale = call.needed("dequant_scale_x") if call.weight_quant_mode > 1 else None
    cos, sin = (table.flatten(0, -2)[:, None] for table in (call.rope_cos, call.rope_sin))
    nothing = x.new_empty(0, dtype=torch.float32)

    compressed, compressed_scale = _compress_query(call, x, x_scale)
    expanded = _project(call, compressed, compressed_scale, "uq_qr").unflatten(1, (heads, size + cos.shape[-1]))
    expanded = expanded.bfloat16() if compressed_scale is None else expanded
    query = torch.einsum("tnd,ndc->tnc", expanded[..., :size].bfloat16().float(), call.weight_uk.float()).bfloat16()
    query_rope, query_scale = rotate(expanded[..., size:], cos, sin, "interleave-half").bfloat16(), nothing
    _update_caches(call, _project(call, x, x_scale, "dkv_kr"), cos, sin)
    if call.query_quant_mode:
        query, query_scale = quantize_dynamic(query, call.kind)
        query_scale = query_scale[..., None]
        # Attention will scale the whole score by the query's and the cache's scales, so this part undoes them.
        cache_scale = call.needed("quant_scale_ckv").flatten()[:1]
        query_rope = divide_by_scale(query_rope * cache_scale, query_scale).bfloat16()

    compressed_scale = nothing.clone() if compressed_scale is None else compressed_scale
    kept = (compressed.unflatten(0, tokens), compressed_scale)
    extras = kept if call.query_norm_flag else (part.new_empty(0) for part in kept)
    return query.unflatten(0, tokens), query_rope.unflatten(0, tokens), query_scale, *extras


_OPTIONS: dict[str, Any] = {
    "shapes": """token_x[*T,H+] weight_dq[H,Q+] weight_uk[N+,D+,C+] rope_sin[*T,R+] rope_cos[*T,R] rmsnorm_gamma_cq[Q]
        weight_uq_qr[Q,N*(D+R)] weight_dkv_kr[H,C+R] rmsnorm_gamma_ckv[C] smooth_scales_cq[1|Q]|[1,1|Q]""",
    "dtypes": {"weight_uk": (torch.bfloat16,), "rope_sin": (torch.bfloat16,), "cache_index": (torch.int64,)},
    "limits": "The chip wants the three projection weights in FRACTAL_NZ; any format is taken here.",
}
_V1_OPTIONS = _OPTIONS | {"writes": ("kv_cache", "kr_cache"), "chips": A2_A3, "deprecated": True}
_V3_OPTIONS: dict[str, Any] = _OPTIONS | {"chips": FROM_A2, "source": page("npu_mla_prolog_v3")}
_V3_OPTIONS["shapes"] += " actual_seq_len[_] k_nope_clip_alpha[]|[1]"


def _prolog_by_dtypes(call: _Prolog) -> tuple[Tensor, ...]:
    """Latent attention's prologue, in which the dtypes tell what is quantised."""
    weights = 2 if call.token_x.dtype == torch.int8 else int(call.weight_uq_qr.dtype == torch.int8)
    cache = 0 if call.kv_cache.dtype != torch.int8 else _PER_TENSOR if weights == 2 else _PER_CHANNEL
    modes = replace(call, weight_quant_mode=weights, kv_cache_quant_mode=cache, query_quant_mode=cache == _PER_TENSOR)
    query, query_rope, scale, _, _ = _prolog(modes)
    return query, query_rope, call.kv_cache, call.kr_cache, scale if modes.query_quant_mode else scale.new_zeros(1)


@operator(
    """npu::npu_mla_prolog(Tensor token_x, Tensor weight_dq, Tensor weight_uq_qr, Tensor weight_uk,
    Tensor weight_dkv_kr, Tensor rmsnorm_gamma_cq, Tensor rmsnorm_gamma_ckv, Tensor rope_sin, Tensor rope_cos,
    Tensor cache_index, Tensor kv_cache, Tensor kr_cache, *, Tensor? dequant_scale_x=None,
    Tensor? dequant_scale_w_dq=None, Tensor? dequant_scale_w_uq_qr=None, Tensor? dequant_scale_w_dkv_kr=None,
    Tensor? quant_scale_ckv=None, Tensor? quant_scale_ckr=None, Tensor? smooth_scales_cq=None,
    float rmsnorm_epsilon_cq=1e-05, float rmsnorm_epsilon_ckv=1e-05, str cache_mode="PA_BSND")
    -> (Tensor, Tensor, Tensor, Tensor)""",
    **_V1_OPTIONS,
)
@takes(_Prolog)
def npu_mla_prolog(call: _Prolog) -> tuple[Tensor, ...]:
    """Latent attention's prologue: the query's two parts, and both caches written."""
    _INT8_TOKENS.check(call.token_x.dtype != torch.int8, "int8")
    return _prolog_by_dtypes(call)[:4]


operator(
    """npu::npu_mla_prolog_v2(Tensor token_x, Tensor weight_dq, Tensor weight_uq_qr, Tensor weight_uk,
    Tensor weight_dkv_kr, Tensor rmsnorm_gamma_cq, Tensor rmsnorm_gamma_ckv, Tensor rope_sin, Tensor rope_cos,
    Tensor cache_index, Tensor kv_cache, Tensor kr_cache, *, Tensor? dequant_scale_x=None,
    Tensor? dequant_scale_w_dq=None, Tensor? dequant_scale_w_uq_qr=None, Tensor? dequant_scale_w_dkv_kr=None,
    Tensor? quant_scale_ckv=None, Tensor? quant_scale_ckr=None, Tensor? smooth_scales_cq=None,
    float rmsnorm_epsilon_cq=1e-05, float rmsnorm_epsilon_ckv=1e-05, str cache_mode="PA_BSND")
    -> (Tensor, Tensor, Tensor, Tensor, Tensor)""",
    **_V1_OPTIONS,
)(takes(_Prolog)(_prolog_by_dtypes))
npu_mla_prolog_v3 = operator(
    """npu::npu_mla_prolog_v3(Tensor token_x, Tensor weight_dq, Tensor weight_uq_qr, Tensor weight_uk,
    Tensor weight_dkv_kr, Tensor rmsnorm_gamma_cq, Tensor rmsnorm_gamma_ckv, Tensor rope_sin, Tensor rope_cos,
    Tensor(a!) kv_cache, Tensor(b!) kr_cache, *, Tensor? cache_index=None, Tensor? dequant_scale_x=None,
    Tensor? dequant_scale_w_dq=None, Tensor? dequant_scale_w_uq_qr=None, Tensor? dequant_scale_w_dkv_kr=None,
    Tensor? quant_scale_ckv=None, Tensor? quant_scale_ckr=None, Tensor? smooth_scales_cq=None,
    Tensor? actual_seq_len=None, Tensor? k_nope_clip_alpha=None, float rmsnorm_epsilon_cq=1e-05,
    float rmsnorm_epsilon_ckv=1e-05, str cache_mode="PA_BSND", bool query_norm_flag=False, int weight_quant_mode=0,
    int kv_cache_quant_mode=0, int query_quant_mode=0, int ckvkr_repo_mode=0, int quant_scale_repo_mode=0,
    int tile_size=128, float qc_qr_scale=1.0, float kc_scale=1.0, int? token_x_dtype=None, int? weight_dq_dtype=None,
    int? weight_uq_qr_dtype=None, int? weight_dkv_kr_dtype=None, int? kv_cache_dtype=None)
    -> (Tensor, Tensor, Tensor, Tensor, Tensor)""",
    **_V3_OPTIONS,
)(takes(_Prolog)(_prolog))
operator(
    """npu::npu_mla_prolog_v3_functional(Tensor token_x, Tensor weight_dq, Tensor weight_uq_qr, Tensor weight_uk,
    Tensor weight_dkv_kr, Tensor rmsnorm_gamma_cq, Tensor rmsnorm_gamma_ckv, Tensor rope_sin, Tensor rope_cos,
    Tensor kv_cache, Tensor kr_cache, *, Tensor? cache_index=None, Tensor? dequant_scale_x=None,
    Tensor? dequant_scale_w_dq=None, Tensor? dequant_scale_w_uq_qr=None, Tensor? dequant_scale_w_dkv_kr=None,
    Tensor? quant_scale_ckv=None, Tensor? quant_scale_ckr=None, Tensor? smooth_scales_cq=None,
    Tensor? actual_seq_len=None, Tensor? k_nope_clip_alpha=None, float rmsnorm_epsilon_cq=1e-05,
    float rmsnorm_epsilon_ckv=1e-05, str cache_mode="PA_BSND", bool query_norm_flag=False, int weight_quant_mode=0,
    int kv_cache_quant_mode=0, int query_quant_mode=0, int ckvkr_repo_mode=0, int quant_scale_repo_mode=0,
    int tile_size=128, float qc_qr_scale=1.0, float kc_scale=1.0, int? token_x_dtype=None, int? weight_dq_dtype=None,
    int? weight_uq_qr_dtype=None, int? weight_dkv_kr_dtype=None, int? kv_cache_dtype=None)
    -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)""",
    **_V3_OPTIONS,
)(on_copies(npu_mla_prolog_v3, "kv_cache", "kr_cache"))
