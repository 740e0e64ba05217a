"""Samples of the operators that write and read caches of keys and values."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from npusim.ops.samples import Calls, call, floats, int8s, integers, listed, samples, scales, tiled


def _bfloats(*shape: int) -> Tensor:
    return floats(*shape, dtype=torch.bfloat16)


def _longs(values: list[Any]) -> Tensor:
    return listed(values, torch.int64)


def _compression() -> dict[str, Tensor]:
    return {"compress_lens": listed([[2], [3]]), "compress_seq_offsets": listed([1, 0]), "seq_lens": listed([4, 3])}


@samples("npu_scatter_pa_kv_cache", "npu_scatter_pa_kv_cache_functional")
def _scatter() -> Calls:
    new, slots = (floats(3, 2, 16), floats(3, 2, 8)), listed([5, -1, 2])
    yield call(*new, floats(2, 2, 4, 16), floats(2, 1, 4, 16), slots)
    yield call(*new, floats(2, 4, 2, 16), floats(2, 4, 2, 8), slots, cache_mode="Norm")
    yield call(*(floats(2, 4, 1, 8) for _ in range(4)), listed([[0], [4]]), **_compression(), cache_mode="Norm")


@samples("npu_scatter_pa_cache.value")
def _scatter_keys() -> Calls:
    yield call(floats(3, 2, 8), listed([5, -1, 2]), key_cache=floats(2, 4, 2, 8))
    yield call(floats(2, 4, 1, 8), listed([[0], [4]]), **_compression(), key_cache=floats(2, 4, 1, 8))


@samples("atb::_npu_reshape_and_cache")
def _reshape_and_cache() -> Calls:
    new, slots = (floats(3, 2, 16), floats(3, 2, 8)), listed([5, -1, 2])
    yield call(*new, floats(2, 4, 2, 16), floats(2, 4, 2, 8), slots)
    yield call(*new, tiled(floats(2, 2, 16, 16)), tiled(floats(2, 1, 16, 16)), slots)


@samples("atb::_npu_reshape_and_cache_siso")
def _reshape_and_cache_keys() -> Calls:
    yield call(floats(3, 2, 8), floats(2, 4, 2, 8), listed([5, -1, 2]))


def _pages() -> tuple[Tensor, ...]:
    return floats(3, 4, 2, 8), floats(3, 4, 2, 16), listed([[2, 0], [1, 2]])


@samples("npu_gather_pa_kv_cache", "npu_gather_pa_kv_cache_functional")
def _gather() -> Calls:
    yield call(*_pages(), listed([5, 2]), floats(7, 2, 8), floats(7, 2, 16), seq_offset=listed([0, 4]))
    yield call(*_pages(), listed([0, 5, 7]), floats(8, 2, 8), floats(8, 2, 16), is_seq_lens_cumsum=True)


@samples("atb::npu_paged_cache_load")
def _load() -> Calls:
    yield call(*_pages(), listed([5, 2]), seq_starts=listed([0, 4]))


@samples("atb::npu_paged_cache_load.out")
def _load_into() -> Calls:
    yield call(*_pages(), listed([0, 5, 7]), cumsum=True, key=floats(7, 2, 8), value=floats(7, 2, 16))


@samples("npu_kv_rmsnorm_rope_cache", "npu_kv_rmsnorm_rope_cache_v2", "npu_kv_rmsnorm_rope_cache_v2_functional")
def _latent() -> Calls:
    tables, index = (floats(2, 1, 3, 64), floats(2, 1, 3, 64)), _longs([[1, 2, 3], [0, 1, 2]])
    inputs = floats(2, 1, 3, 576), floats(512), *tables
    yield call(*inputs, index, floats(2, 1, 4, 64), floats(2, 1, 4, 512))
    options = {"k_rope_scale": scales(64), "c_kv_scale": scales(512), "cache_mode": "PA_BLK_NZ", "is_output_kv": True}
    yield call(*inputs, _longs([4, 0]), int8s(2, 4, 1, 64), int8s(2, 4, 1, 512), **options)
    inputs = floats(2, 1, 3, 192), floats(192), *tables
    options = {"v": floats(2, 1, 3, 128), "k_rope_scale": scales(192), "k_rope_offset": scales(192), "cache_mode": "PA"}
    yield call(*inputs, torch.arange(6), int8s(2, 4, 1, 192), floats(2, 4, 1, 128), **options)


@samples("npu_qkv_rms_norm_rope_cache", "npu_qkv_rms_norm_rope_cache_functional")
def _qkv() -> Calls:
    inputs = floats(3, 128), floats(32), floats(32), floats(3, 32), floats(3, 32), _longs([5, 0, 2]), floats(3, 64)
    options = {"k_scale": scales(1, 32), "k_offset": scales(1, 32), "is_output_qkv": True}
    yield call(*inputs, int8s(2, 1, 4, 32), floats(2, 2, 4, 16), [1, 3, 4, 32], [2, 1, 1], **options)


def _rope_quant(*tokens: int) -> tuple[Any, ...]:
    tables, caches = (floats(*tokens, 1, 16) for _ in range(2)), (int8s(2, 4, 1, 16) for _ in range(2))
    return *tables, *caches, listed([2, 1]), scales(16), scales(16), [32, 16, 16]


@samples("npu_rope_quant_kvcache")
def _rope_then_quantise() -> Calls:
    yield call(floats(2, 2, 64), *_rope_quant(2, 2), offset_k=scales(16), offset_v=scales(16), kv_output=True)
    yield call(floats(2, 64), *_rope_quant(2), cache_mode="page")


@samples("npu_dequant_rope_quant_kvcache")
def _dequantise_first() -> Calls:
    factors = {"weight_scale": scales(64), "activation_scale": scales(2), "bias": scales(64)}
    yield call(integers(2, 1, 64, high=9), *_rope_quant(2, 1), **factors)


def _prolog(*tokens: int, weights: Callable[..., Tensor] = _bfloats) -> tuple[Tensor, ...]:
    projections = weights(32, 16), weights(16, 160), _bfloats(2, 16, 512), weights(32, 576)
    return weights(*tokens, 32), *projections, _bfloats(16), _bfloats(512), _bfloats(*tokens, 64), _bfloats(*tokens, 64)


def _prolog_scales() -> dict[str, Tensor]:
    shapes = {"x": (3, 1), "w_dq": (1, 16), "w_uq_qr": (1, 160), "w_dkv_kr": (1, 576)}
    return {f"dequant_scale_{name}": scales(*shape) for name, shape in shapes.items()}


@samples("npu_mla_prolog", "npu_mla_prolog_v2")
def _first_prolog() -> Calls:
    yield call(*_prolog(1, 3), _longs([[5, 0, 18]]), _bfloats(2, 16, 1, 512), _bfloats(2, 16, 1, 64))


@samples("npu_mla_prolog_v2")
def _int8_prolog() -> Calls:
    options = {"quant_scale_ckv": scales(1, 512), "smooth_scales_cq": scales(1, 16), "cache_mode": "PA_NZ"}
    caches = int8s(2, 16, 1, 512), _bfloats(2, 16, 1, 64)
    yield call(*_prolog(3, weights=int8s), _longs([5, 0, 18]), *caches, **_prolog_scales(), **options)


@samples("npu_mla_prolog_v3", "npu_mla_prolog_v3_functional")
def _third_prolog() -> Calls:
    yield call(*_prolog(3), _bfloats(3, 1, 512), _bfloats(3, 1, 64), cache_mode="TND", query_norm_flag=True)
    modes = {"weight_quant_mode": 2, "kv_cache_quant_mode": 3, "ckvkr_repo_mode": 1, "quant_scale_repo_mode": 1}
    blocks = {"cache_mode": "PA_BLK_BSND", "cache_index": _longs([1, 0]), "actual_seq_len": listed([2, 3])}
    inputs = *_prolog(3, weights=int8s), int8s(2, 16, 1, 656), _bfloats(0)
    yield call(*inputs, **_prolog_scales(), **modes, **blocks, k_nope_clip_alpha=scales(1))


def _preprocess() -> tuple[Tensor, ...]:
    first = floats(64), floats(64), int8s(1, 2, 608, 32), scales(608) / 64
    second = floats(32), floats(32), int8s(160, 32), scales(160) / 64
    return floats(3, 64), *first, *second, floats(512), floats(3, 64), floats(3, 64), floats(2, 16, 512)


@samples("atb::npu_mla_preprocess")
def _preprocess_per_tensor() -> Calls:
    factors = {name: scales(1) for name in ("quant_scale0", "quant_offset0", "quant_scale1", "ctkv_scale")}
    factors |= {"bias0": integers(608, high=9), "q_nope_scale": scales(2)}
    inputs = *_preprocess(), int8s(2, 16, 4, 32), floats(2, 4, 4, 16), listed([5, 0, 2])
    yield call(*inputs, **factors, cache_mode="int8_nzcache", quant_mode="per_tensor_quant_asymm")


@samples("atb::npu_mla_preprocess.out")
def _preprocess_into() -> Calls:
    caches = {"kv_cache_out0": floats(2, 4, 1, 512), "kv_cache_out1": floats(2, 4, 1, 64)}
    queries = {"q_out0": floats(3, 2, 512), "q_out1": floats(3, 2, 64)}
    yield call(*_preprocess(), *caches.values(), listed([5, 0, 2]), **caches, **queries)
