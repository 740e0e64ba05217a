"""ATB's form of the latent attention prologue: int8 projections, with the key and query ones merged."""

from dataclasses import dataclass

import torch
from torch import Tensor

from npusim.numerics.preconditions import given, require_choice, require_shape
from npusim.numerics.quant.products import int_matmul
from npusim.numerics.quant.quantiser import quantize, quantize_dynamic
from npusim.numerics.rotary import rotate
from npusim.ops.bodies import takes
from npusim.ops.caches.pages import for_cache, from_strips, write_slots
from npusim.ops.limits import warn_unread
from npusim.ops.norms.rms import rms_normalise
from npusim.ops.registry import operator, write_into
from npusim.target.errors import require

_EPSILON = 1e-5
_LATENT, _ROTATED = 512, 64
_SHAPES = """input[T,H+] gamma0[H] beta0[H] gamma1[Q+] beta1[Q] gamma2[512] cos[T,64] sin[T,64] wuk[N+,D+,512]
    wdqkv[576+Q,H]|[1,_,576+Q,_] descale0[576+Q] bias0[576+Q]|[1,576+Q] quant_scale0[]|[1|H] quant_offset0[]|[1|H]
    wuq[N*(D+64),Q]|[1,_,N*(D+64),_] descale1[N*(D+64)] bias1[N*(D+64)]|[1,N*(D+64)]
    quant_scale1[]|[1|Q] quant_offset1[]|[1|Q] kv_cache[_,_,_,_+] kv_cache_rope[_,_,_,_+]"""


@dataclass
class _Preprocess:
    input: Tensor
    gamma0: Tensor
    beta0: Tensor
    wdqkv: Tensor
    descale0: Tensor
    gamma1: Tensor
    beta1: Tensor
    wuq: Tensor
    descale1: Tensor
    gamma2: Tensor
    cos: Tensor
    sin: Tensor
    wuk: Tensor
    kv_cache: Tensor
    kv_cache_rope: Tensor
    slotmapping: Tensor
    quant_scale0: Tensor | None
    quant_offset0: Tensor | None
    bias0: Tensor | None
    quant_scale1: Tensor | None
    quant_offset1: Tensor | None
    bias1: Tensor | None
    ctkv_scale: Tensor | None
    q_nope_scale: Tensor | None
    cache_mode: str | None
    quant_mode: str | None
    q_out0: Tensor | None = None
    kv_cache_out0: Tensor | None = None
    q_out1: Tensor | None = None
    kv_cache_out1: Tensor | None = None


def _normalise_and_project(call: _Preprocess, stage: int, x: Tensor, name: str) -> Tensor:
    """The weight is [outputs, inputs], or that cut into strips: [1, inputs / 32, outputs, 32]."""
    gamma, beta, descale, scale, offset, bias = (
        getattr(call, f"{part}{stage}") for part in ("gamma", "beta", "descale", "quant_scale", "quant_offset", "bias")
    )
    matrix = getattr(call, name).movedim(-2, 0).flatten(1).T
    require_shape(f"{name}, as [inputs, outputs],", matrix, x.shape[1], None)
    if descale.dtype == torch.int64:  # the low half holds the bits of a float32
        descale = descale.int().view(torch.float32)
    normalised = rms_normalise(x, gamma, _EPSILON)[0] + beta
    if call.quant_mode == "per_tensor_quant_asymm":
        codes = quantize(normalised, given(f"quant_scale{stage}", scale, f"for {call.quant_mode}"), offset, divide=True)
        product = int_matmul(codes, matrix)
        return ((product if bias is None else product + bias) * descale).to(x.dtype)
    warn_unread("per token", **{f"quant_scale{stage}": scale, f"quant_offset{stage}": offset, f"bias{stage}": bias})
    codes, token_scale = quantize_dynamic(normalised)
    return (int_matmul(codes, matrix) * descale * token_scale[:, None]).to(x.dtype)


def _write(call: _Preprocess, name: str, cache: Tensor, tokens: Tensor, scale: Tensor | None) -> Tensor:
    stored, pages = for_cache(name, cache, tokens, scale, divide=True, spelling="ctkv_{}"), cache
    if call.cache_mode in ("nzcache", "int8_nzcache"):
        # The chip packs one key head a block, however many strips the shape claims.
        blocks, _, size, width = cache.shape
        strips = tokens.shape[-1] // width
        require(cache.is_contiguous() and cache.shape[1] >= strips, f"{name} must be contiguous, with {strips} strips")
        pages = from_strips(name, cache.view(-1)[: blocks * strips * size * width].view(blocks, strips, size, width))
    write_slots(name, pages, call.slotmapping, stored, "slotmapping")
    return cache


@operator(
    """atb::npu_mla_preprocess.out(Tensor input, Tensor gamma0, Tensor beta0, Tensor wdqkv, Tensor descale0,
    Tensor gamma1, Tensor beta1, Tensor wuq, Tensor descale1, Tensor gamma2, Tensor cos, Tensor sin, Tensor wuk,
    Tensor kv_cache, Tensor kv_cache_rope, Tensor slotmapping, *, Tensor? quant_scale0=None,
    Tensor? quant_offset0=None, Tensor? bias0=None, Tensor? quant_scale1=None, Tensor? quant_offset1=None,
    Tensor? bias1=None, Tensor? ctkv_scale=None, Tensor? q_nope_scale=None, str? cache_mode=None, str? quant_mode=None,
    Tensor(a!) q_out0, Tensor(b!) kv_cache_out0, Tensor(c!) q_out1, Tensor(d!) kv_cache_out1)
    -> (Tensor(a!), Tensor(b!), Tensor(c!), Tensor(d!))""",
    shapes=f"{_SHAPES} kv_cache_out0[_,_,_,_+] kv_cache_out1[_,_,_,_+]",
)
@operator(
    """atb::npu_mla_preprocess(Tensor input, Tensor gamma0, Tensor beta0, Tensor wdqkv, Tensor descale0, Tensor gamma1,
    Tensor beta1, Tensor wuq, Tensor descale1, Tensor gamma2, Tensor cos, Tensor sin, Tensor wuk, Tensor kv_cache,
    Tensor kv_cache_rope, Tensor slotmapping, *, Tensor? quant_scale0=None, Tensor? quant_offset0=None,
    Tensor? bias0=None, Tensor? quant_scale1=None, Tensor? quant_offset1=None, Tensor? bias1=None,
    Tensor? ctkv_scale=None, Tensor? q_nope_scale=None, str? cache_mode=None, str? quant_mode=None)
    -> (Tensor, Tensor, Tensor, Tensor)""",
    shapes=_SHAPES,
    limits="The returned caches are updated copies; the chip leaves their other slots unwritten.",
)
@takes(_Preprocess)
def npu_mla_preprocess(call: _Preprocess) -> tuple[Tensor, ...]:
    """Latent attention's prologue with int8 projections: the query's two parts, and both caches written."""
    require_choice("cache_mode", call.cache_mode, None, "krope_ctkv", "int8_nzcache", "nzcache")
    require_choice("quant_mode", call.quant_mode, None, "per_tensor_quant_asymm", "per_token_quant_symm")
    (heads, size, _), dtype = call.wuk.shape, call.input.dtype
    cos, sin = call.cos[:, None], call.sin[:, None]

    merged = _normalise_and_project(call, 0, call.input, "wdqkv")
    expanded = _normalise_and_project(call, 1, merged[:, _LATENT + _ROTATED :], "wuq")
    expanded = expanded.unflatten(1, (heads, size + _ROTATED))
    query = torch.einsum("tnd,ndc->tnc", expanded[..., :size].float(), call.wuk.float()).to(dtype)
    query_rope = rotate(expanded[..., size:], cos, sin).to(dtype)
    latent, _ = rms_normalise(merged[:, None, :_LATENT], call.gamma2, _EPSILON)
    rotated = rotate(merged[:, None, _LATENT : _LATENT + _ROTATED], cos, sin)

    is_int8 = call.cache_mode == "int8_nzcache"
    if is_int8:
        query_scale = given("q_nope_scale", call.q_nope_scale, "for int8_nzcache").flatten()
        require_shape("q_nope_scale", query_scale, heads)
        query = quantize(query, query_scale[:, None])
    else:
        warn_unread("outside int8_nzcache", ctkv_scale=call.ctkv_scale, q_nope_scale=call.q_nope_scale)
    kv_cache = call.kv_cache.clone() if call.kv_cache_out0 is None else call.kv_cache_out0
    rope_cache = call.kv_cache_rope.clone() if call.kv_cache_out1 is None else call.kv_cache_out1
    return (
        query if call.q_out0 is None else write_into(call.q_out0, query, "q_out0"),
        _write(call, "kv_cache", kv_cache, latent, call.ctkv_scale if is_int8 else None),
        query_rope if call.q_out1 is None else write_into(call.q_out1, query_rope, "q_out1"),
        _write(call, "kv_cache_rope", rope_cache, rotated, None),
    )
