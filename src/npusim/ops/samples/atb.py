"""Samples of ATB's attention."""

from typing import Any

import torch
from torch import Tensor

from npusim.ops.samples import Calls, call, floats, int8s, listed, samples, scales

_SIZES = {"num_heads": 4, "num_kv_heads": 2, "scale_value": 0.25}
_LATENT = "npu_multi_head_latent_attention"


def _tokens() -> tuple[Tensor, ...]:
    return floats(5, 4, 16), floats(5, 2, 16), floats(5, 2, 16)


def _triangle(size: int = 128) -> Tensor:
    return torch.ones(size, size, dtype=torch.float16).triu(1)


def _into(tokens: int = 5, size: int = 16) -> dict[str, Any]:
    return _SIZES | {"out": floats(tokens, 4, size)}


def _caches(dtype: torch.dtype = torch.float16) -> dict[str, Tensor]:
    caches = {name: int8s(3, 16, 2, 16).to(dtype) for name in ("key_cache", "value_cache")}
    return caches | {"block_table": listed([[2, 0], [1, -1]])}


@samples("atb::_npu_flash_attention", "atb::_npu_flash_attention_v3")
def _flash() -> Calls:
    yield call(*_tokens(), _triangle(), listed([2, 3]), **_into())


@samples("atb::_npu_flash_attention_unpad", "atb::_npu_flash_attention_unpad_v2")
def _unmasked() -> Calls:
    yield call(*(tensor.flatten(1) for tensor in _tokens()), listed([2, 3]), **_into())


@samples("atb::_npu_flash_attention_v2.out")
def _alibi() -> Calls:
    yield call(*_tokens(), [2, 3], mask=floats(2, 4, 3, 3), **_into())
    yield call(*_tokens(), [2, 3], mask=_triangle(256), slopes=scales(4), mask_type=4, **_into())


@samples(*(f"atb::_npu_{name}" for name in ("flash_attention_qlens", "paged_attention_splitfuse")))
@samples("atb::_npu_paged_attention_splitfuse_v2")
def _chunks() -> Calls:
    lengths = {"seq_len": listed([2, 3]), "context_lens": listed([2, 3])}
    yield call(floats(5, 4, 16), mask=_triangle(), **lengths, **_caches(), **_into())


@samples("atb::_npu_flash_attention_prefix_v2.out")
def _prefix() -> Calls:
    yield call(floats(5, 4, 16), mask=_triangle(), seq_len=[2, 3], context_lens=[2, 3], **_caches(), **_into())


@samples("atb::npu_self_attention_prefix_encoder")
def _encoder() -> Calls:
    alibi = {"mask": _triangle(256), "slopes": scales(4), "mask_type": "mask_type_alibi_compress"}
    yield call(floats(5, 4, 16), *_caches().values(), [2, 3], [2, 3], 4, 0.25, 2, **alibi)


@samples("atb::npu_self_attention_prefix_encoder.out")
def _encoder_into() -> Calls:
    yield call(floats(5, 4, 16), *_caches().values(), [2, 3], [2, 3], 4, 0.25, 2, output=floats(5, 4, 16))


@samples("atb::_npu_paged_attention", "atb::_npu_paged_attention_get_workspace")
def _paged() -> Calls:
    yield call(floats(2, 4, 16), context_lens=listed([20, 3]), **_caches(), **_into(2))


@samples("atb::_npu_paged_attention_v2.out", "atb::_npu_paged_attention_v2_get_workspace")
def _paged_alibi() -> Calls:
    yield call(floats(2, 4, 16), context_lens=[20, 3], mask=floats(2, 4, 1, 20), mask_type=2, **_caches(), **_into(2))


@samples("atb::_npu_paged_attention_mla")
def _paged_latent() -> Calls:
    key, _, table = _caches().values()
    yield call(floats(2, 4, 16), key, block_table=table, context_lens=listed([20, 3]), mla_vheadsize=8, **_into(2, 8))


@samples("atb::_npu_paged_attention_quant")
def _paged_quantised() -> Calls:
    for query, kind, count in ((floats(2, 4, 16), 1, 32), (int8s(2, 4, 16), 3, 4)):
        options = {"quant_type": kind, "outdata_type": 1, "k_descale": scales(count), "v_descale": scales(count)}
        yield call(query, context_lens=listed([20, 3]), **options, **_caches(torch.int8), **_into(2))


def _latent_arguments() -> tuple[Any, ...]:
    tensors = floats(2, 4, 512), floats(2, 4, 64), floats(3, 16, 1, 512), floats(3, 16, 1, 64)
    return *tensors, listed([[2, 0], [1, -1]]), [20, 3], 4, 0.04, 1


@samples(f"atb::{_LATENT}")
def _latent() -> Calls:
    yield call(*_latent_arguments())
    tensors = int8s(2, 4, 512), floats(2, 4, 64), int8s(3, 16, 16, 32), floats(3, 4, 16, 16)
    yield call(
        *tensors, *_latent_arguments()[4:], qk_descale=scales(4), pv_descale=scales(4), cache_mode="int8_nzcache"
    )


@samples(f"atb::{_LATENT}.out")
def _latent_into() -> Calls:
    yield call(*_latent_arguments(), output=floats(2, 4, 512))


@samples(f"atb::{_LATENT}.lse", f"atb::_{_LATENT}_get_workspace.lse")
def _latent_lse() -> Calls:
    yield call(*_latent_arguments(), True, calc_type="calc_type_ring")


@samples(f"atb::{_LATENT}.lse_out")
def _latent_lse_into() -> Calls:
    yield call(*_latent_arguments(), True, calc_type="calc_type_ring", output=floats(2, 4, 512), lse=scales(2, 4, 1))


def _ring_arguments() -> tuple[Tensor, ...]:
    return floats(5, 4, 128), floats(5, 4, 64), floats(5, 2, 128), floats(5, 2, 64), floats(5, 2, 128), _triangle()


@samples("atb::npu_ring_mla")
def _ring() -> Calls:
    yield call(*_ring_arguments(), listed([2, 3]), 4, 2, mask_type="mask_type_triu")


@samples("atb::npu_ring_mla.out")
def _ring_into() -> Calls:
    earlier = {"pre_out": floats(5, 4, 128), "prev_lse": scales(4, 5), "calc_type": "calc_type_default"}
    out = {"output": floats(5, 4, 128), "softmax_lse": scales(4, 5)}
    yield call(*_ring_arguments(), listed([[2, 3], [4, 1]]), 4, 2, **earlier, **out)
