"""Latent attention's prologue in one kernel, for W8A8 models. It is ATB's, less the first norm."""

from dataclasses import dataclass

import torch
from torch import Tensor

from npusim.integration.adapters import adapter
from npusim.numerics.preconditions import given, require_shape
from npusim.numerics.quant.products import dequantize, int_matmul
from npusim.numerics.quant.quantiser import quantize
from npusim.numerics.rotary import rotate
from npusim.ops.bodies import takes
from npusim.ops.caches.pages import as_strips, write_slots
from npusim.ops.norms.rms import rms_normalise
from npusim.ops.quant.arguments import plus
from npusim.ops.registry import Tensors, write_into

_EPSILON = 1e-6  # the kernel takes none, and this is the models' own


@dataclass
class _Call:
    hiddenState: Tensor
    wdqkv: Tensor
    descale0: Tensor | None
    gamma1: Tensor
    beta1: Tensor | None
    wuq: Tensor
    descale1: Tensor | None
    gamma2: Tensor
    cos: Tensor | None
    sin: Tensor | None
    wuk: Tensor
    slotmapping: Tensor
    quant_scale0: Tensor | None
    quant_offset0: Tensor | None
    bias0: Tensor | None
    quant_scale1: Tensor | None
    quant_offset1: Tensor | None
    bias1: Tensor | None
    cache_mode: str | None
    quant_mode: str | None
    enable_inner_out: bool | None
    q_out0: Tensor
    kv_cache_out0: Tensor
    q_out1: Tensor
    kv_cache_out1: Tensor
    inner_out: Tensor

    def project(self, stage: int, x: Tensor, strips: Tensor) -> Tensor:
        """The weight is [outputs, inputs] cut into strips: [1, inputs / 32, outputs, 32]."""
        matrix = strips.movedim(-2, 0).flatten(1).T
        require_shape("the weight, as [inputs, outputs],", matrix, x.shape[1], None)
        scale, descale = (
            given(f"{name}{stage}", getattr(self, f"{name}{stage}")) for name in ("quant_scale", "descale")
        )
        if descale.dtype == torch.int64:  # the low half holds the bits of a float32
            descale = descale.int().view(torch.float32)
        codes = quantize(x, scale, getattr(self, f"quant_offset{stage}"), divide=True)
        return dequantize(int_matmul(codes, matrix), descale, bias=getattr(self, f"bias{stage}")).to(self.wuk.dtype)

    def turn(self, x: Tensor) -> Tensor:
        return x if self.cos is None else rotate(x, self.cos[:, None], given("sin", self.sin, "with cos")[:, None])

    def store(self, name: str, tokens: Tensor) -> None:
        cache = getattr(self, name)
        pages = as_strips(name, cache) if self.cache_mode == "nzcache" else cache
        write_slots(name, pages, self.slotmapping, tokens.to(self.wuk.dtype), "slotmapping")


@adapter(
    """_C_ascend::mla_preprocess(Tensor hiddenState, Tensor wdqkv, Tensor? descale0, Tensor gamma1, Tensor? beta1,
    Tensor wuq, Tensor? descale1, Tensor gamma2, Tensor? cos, Tensor? sin, Tensor wuk, Tensor kv_cache,
    Tensor kv_cache_rope, Tensor slotmapping, Tensor? quant_scale0, Tensor? quant_offset0, Tensor? bias0,
    Tensor? quant_scale1, Tensor? quant_offset1, Tensor? bias1, Tensor? ctkv_scale, Tensor? q_nope_scale,
    str? cache_mode, str? quant_mode, bool? enable_inner_out, Tensor! q_out0, Tensor! kv_cache_out0, Tensor! q_out1,
    Tensor! kv_cache_out1, Tensor! inner_out)
    -> (Tensor q_out0, Tensor kv_cache_out0, Tensor q_out1, Tensor kv_cache_out1, Tensor inner_out)""",
    shapes="""hiddenState[T,_] gamma1[Q] beta1[Q] gamma2[L] wuk[N,D,L] q_out1[T,N,R] cos[T,R] sin[T,R]
    wdqkv[1,_,L+R+Q,32] wuq[1,_,N*(D+R),32] kv_cache_out0[_,_,1,L] kv_cache_out1[_,_,1,R]""",
    hints=("kv_cache", "kv_cache_rope", "ctkv_scale", "q_nope_scale"),  # the same caches, and scales for int8 ones
)
@takes(_Call)
def mla_preprocess(call: _Call) -> Tensors:
    """Writes the query's two parts, both caches and, on request, the query's normalised latent."""
    if call.quant_mode != "per_tensor_quant_asymm" or call.cache_mode not in ("krope_ctkv", "nzcache"):
        raise NotImplementedError(
            "npusim simulates _C_ascend::mla_preprocess only for quant_mode 'per_tensor_quant_asymm', with "
            f"cache_mode 'krope_ctkv' or 'nzcache', not for {call.quant_mode!r} with {call.cache_mode!r}."
        )
    (heads, size, rank), rotated = call.wuk.shape, call.q_out1.shape[2]
    merged = call.project(0, call.hiddenState, call.wdqkv)
    latent, key_rope, narrow = merged.split([rank, rotated, call.gamma1.shape[0]], 1)
    narrow = plus(rms_normalise(narrow, call.gamma1, _EPSILON)[0], call.beta1)
    query, query_rope = call.project(1, narrow, call.wuq).unflatten(1, (heads, -1)).split([size, rotated], 2)

    absorbed = torch.einsum("tnd,ndl->tnl", query.float(), call.wuk.float())
    write_into(call.q_out0, absorbed.to(query.dtype), "q_out0")
    write_into(call.q_out1, call.turn(query_rope).to(query.dtype), "q_out1")
    call.store("kv_cache_out0", rms_normalise(latent, call.gamma2, _EPSILON)[0])
    call.store("kv_cache_out1", call.turn(key_rope[:, None]))
    if call.enable_inner_out:
        write_into(call.inner_out, narrow.to(query.dtype), "inner_out")
    return call.q_out0, call.kv_cache_out0, call.q_out1, call.kv_cache_out1, call.inner_out
