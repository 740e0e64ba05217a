import pytest
import torch
from formulas import assert_near, call, exact, half, ints, refused, rms, rotated
from support import run_op, to_npu

import torch_npu

NAME = "npu_kv_rmsnorm_rope_cache"


@pytest.fixture
def latent():
    """The inputs for two sequences of three tokens, and their keys and values as [batch, 1, tokens, size]."""
    inputs = half(2, 1, 3, 576), half(512), half(2, 1, 3, 64), half(2, 1, 3, 64)
    kv, gamma, cos, sin = exact(inputs)
    return inputs, (rotated(kv[..., 512:], cos, sin, "interleave-half"), rms(kv[..., :512], gamma, 1e-5))


def zeros(*shape, dtype=torch.float16):
    return [torch.zeros(*shape, size, dtype=dtype) for size in (64, 512)]


@pytest.mark.parametrize(
    ("mode", "index", "slots"),
    [
        ("PA", [5, 0, 7, 1, 2, 3], [5, 0, 7, 1, 2, 3]),
        ("PA_NZ", [5, 0, 7, 1, 2, 3], [5, 0, 7, 1, 2, 3]),
        ("PA_BLK_BNSD", [4, 0], [4, 5, 6, 0, 1, 2]),
        ("PA_BLK_NZ", [4, 0], [4, 5, 6, 0, 1, 2]),
    ],
)
def test_paged_modes(latent, mode, index, slots):
    inputs, expected = latent
    caches = to_npu(zeros(2, 4, 1))
    found = torch_npu.npu_kv_rmsnorm_rope_cache(
        *to_npu(inputs), torch.tensor(index).npu(), *caches, cache_mode=mode, is_output_kv=True
    )
    assert_near(found[2:], expected)
    for cache, returned, tokens in zip(caches, found, expected):
        assert torch.equal(cache, returned)
        cache = cache.reshape(2, -1, 4, 16).transpose(1, 2) if "NZ" in mode else cache
        assert_near(cache.reshape(8, -1)[slots], tokens.reshape(6, -1))


def test_contiguous_mode_and_the_second_version(latent):
    inputs, expected = latent
    arguments = *inputs, torch.tensor([[1, 2, 3], [0, 1, 2]]), *zeros(2, 1, 4)
    assert_near(run_op(f"{NAME}_v2", *arguments, is_output_kv=True), expected)
    for cache, tokens in zip(run_op(f"{NAME}_v2_functional", *arguments)[2:], expected):
        assert_near((cache[0, :, 1:], cache[1, :, :3]), tuple(tokens))


def test_quantised_caches(latent):
    inputs, expected = latent
    arguments = *inputs, torch.arange(6), *zeros(1, 6, 1, dtype=torch.int8)
    scales = {"k_rope_scale": torch.full((64,), 8.0), "c_kv_scale": torch.full((512,), 8.0), "cache_mode": "PA"}
    found = call(NAME, *arguments, **scales)
    for cache, tokens in zip(found, expected):
        assert (cache.flatten() - (8 * tokens).clamp(-128, 127).flatten()).abs().max() < 0.501
    with pytest.warns(UserWarning, match=f"{NAME}.offset"):
        assert torch.equal(call(NAME, *arguments, c_kv_offset=torch.ones(512), **scales)[1], found[1])
    with refused("k_rope_scale must be given as k_cache has dtype torch.int8"):
        call(NAME, *arguments, cache_mode="PA")


def test_other_sizes_are_refused(latent):
    (kv, gamma, cos, sin), _ = latent
    with refused(f"[{NAME}.sizes]"):
        call(NAME, kv[..., 256:], gamma[256:], cos, sin, torch.arange(6), *zeros(1, 6, 1), cache_mode="PA")


def test_qkv_rms_norm_rope_cache():
    inputs = half(3, 4 * 32), half(32), half(32), half(3, 32), half(3, 32)
    qkv, q_gamma, k_gamma, cos, sin = exact(inputs)
    query, key, value = qkv.reshape(3, 4, 32).split([2, 1, 1], 1)
    query, key = (rotated(rms(x, gamma), cos[:, None], sin[:, None]) for x, gamma in ((query, q_gamma), (key, k_gamma)))
    expected, slots = [part.flatten(1) for part in (query, key, value)], torch.tensor([5, 0, 2])
    arguments = *inputs, slots, half(3, 64), half(2, 2, 4, 16), half(2, 2, 4, 16), [1, 3, 4, 32], [2, 1, 1]
    assert_near(run_op("npu_qkv_rms_norm_rope_cache", *arguments, is_output_qkv=True), expected)
    q_out, *caches = run_op("npu_qkv_rms_norm_rope_cache_functional", *arguments, is_output_qkv=True)[3:]
    assert_near([q_out, *(cache.transpose(1, 2).reshape(8, 32)[slots] for cache in caches)], expected)


@pytest.mark.parametrize("name", ["npu_rope_quant_kvcache", "npu_dequant_rope_quant_kvcache"])
def test_rope_then_quantise(name):
    codes, cos, sin = torch.randint(-64, 64, (2, 1, 48)).int(), half(2, 1, 1, 16), half(2, 1, 1, 16)
    values = codes / 32
    x, options = (codes, {"weight_scale": torch.full((48,), 1 / 32)}) if "dequant" in name else (values.half(), {})
    caches, scale = [torch.zeros(2, 4, 1, 16, dtype=torch.int8)] * 2, torch.full((16,), 0.125)
    found = call(name, x, cos, sin, *caches, ints(3, 1), scale, scale, [16, 16, 16], kv_output=True, **options)
    query, key, value = values.reshape(2, 1, 3, 16).chunk(3, 2)
    expected = rotated(query, cos, sin), rotated(key, cos, sin), value
    assert_near(found[:3], expected)
    for cache, tokens in zip(found[3:], expected[1:]):
        assert (cache[[0, 1], [3, 1]] - 8 * tokens[:, 0]).abs().max() < 0.501


def test_new_keys_are_returned_only_when_asked_for(latent):
    found = call(NAME, *latent[0], torch.arange(6), *zeros(1, 6, 1), cache_mode="PA")
    assert_near([cache.flatten() for cache in found[:2]], [tokens.flatten() for tokens in latent[1]])
    assert all(part.isnan().all() for part in found[2:])


def test_a_padded_sequence_of_several_tokens_writes_nothing():
    x, table, scale = half(2, 2, 48), half(2, 2, 1, 16), torch.full((16,), 0.125)
    caches = [torch.zeros(2, 4, 1, 16, dtype=torch.int8)] * 2
    cache = call("npu_rope_quant_kvcache", x, table, table, *caches, ints(-1, 0), scale, scale, [16, 16, 16])[4]
    assert cache.flatten(2).any(2).tolist() == [[False] * 4, [True, True, False, False]]
