import pytest
import torch
from formulas import assert_near, call, half, ints, refused
from support import run_op, to_cpu, to_npu

import torch_npu

SLOTS = ints(17, -1, 2, 47)


def filled(cache, tokens):
    result = cache.clone()
    for slot, token in zip(SLOTS.tolist(), tokens):
        if slot >= 0:
            result[slot // 16, slot % 16] = token
    return result


def in_strips(cache):
    return cache.reshape(3, 16, -1, 16).transpose(1, 2).contiguous()


def after(operator, *args, **kwargs):
    """The positional arguments once the operator has run on them."""
    operator(*(args := to_npu(args)), **to_npu(kwargs))
    return to_cpu(args)


@pytest.fixture
def new():
    """Keys, values and their caches."""
    return half(4, 2, 32), half(4, 2, 16), half(3, 16, 2, 32), half(3, 16, 2, 16)


@pytest.mark.parametrize(("mode", "arrange"), [("Norm", torch.clone), ("PA_NZ", in_strips)])
def test_scatter(new, mode, arrange):
    expected = [arrange(filled(cache, tokens)) for tokens, cache in zip(new[:2], new[2:])]
    arguments = *new[:2], *map(arrange, new[2:]), SLOTS
    run_op("npu_scatter_pa_kv_cache", *arguments, cache_mode=mode)
    assert_near(after(torch_npu.npu_scatter_pa_kv_cache, *arguments, cache_mode=mode)[2:4], expected)
    assert_near(run_op("npu_scatter_pa_kv_cache_functional", *arguments, cache_mode=mode), expected)


def test_scatters_of_one_cache_and_those_of_atb(new):
    key, value, key_cache, value_cache = new
    expected = filled(key_cache, key), filled(value_cache, value)
    assert_near(run_op("npu_scatter_pa_cache.value", key, SLOTS, key_cache=key_cache), expected[0])
    assert_near(after(torch.ops.atb._npu_reshape_and_cache, *new, SLOTS)[2:4], expected)
    assert_near(after(torch.ops.atb._npu_reshape_and_cache_siso, key, key_cache, SLOTS)[1], expected[0])


def test_scatter_writes_through_a_strided_view(new):
    both = torch.zeros(3, 2, 16, 2, 32).half().npu()
    torch.ops.atb._npu_reshape_and_cache(*to_npu((new[0], new[0])), both[:, 0], both[:, 1], SLOTS.npu())
    assert_near(both[:, 1], filled(torch.zeros(3, 16, 2, 32), new[0]))


def test_scatter_with_compression():
    key, cache = half(1, 6, 1, 4), torch.zeros(1, 8, 1, 4).half()
    options = {"key_cache": cache, "compress_lens": ints([3]), "seq_lens": ints(5)}
    assert_near(
        call("npu_scatter_pa_cache.value", key, ints([1]), **options)[0, 1:5], torch.cat((key[0, 2:5], cache[0, :1]))
    )
    merged = call("npu_scatter_pa_cache.value", key, ints([0]), compress_seq_offsets=ints(1), **options)
    assert_near(merged[0, :3], torch.stack((key[0, 0], key[0, 1:4].mean(0), key[0, 4])))


def test_scatter_refusals(new):
    name = "npu_scatter_pa_kv_cache"
    with refused("the slots of key_cache must lie in [0, 48)"):
        call(name, *new, SLOTS + 1, cache_mode="Norm")
    with refused("needs cache_mode='Norm'"):
        call(name, *new, SLOTS)
    with refused("key_cache has dtype torch.float16, but its new entries have torch.float32"):
        call(name, new[0].float(), *new[1:], SLOTS, cache_mode="Norm")


def test_gather(new):
    caches, table = new[2:], ints([2, 0], [1, 2])
    expected = [torch.cat((cache[2], cache[0, :2], cache[1, :3])) for cache in caches]
    outputs = [torch.zeros_like(part) for part in expected]
    assert_near(after(torch_npu.npu_gather_pa_kv_cache, *caches, table, ints(18, 3), *outputs)[4:], expected)
    cumulative = run_op(
        "npu_gather_pa_kv_cache_functional", *caches, table, ints(0, 18, 21), *outputs, is_seq_lens_cumsum=True
    )
    assert_near(cumulative, expected)
    assert_near(run_op("atb::npu_paged_cache_load", *caches, table, ints(18, 3)), expected)
    assert_near(
        run_op("atb::npu_paged_cache_load.out", *caches, table, ints(18, 3), key=outputs[0], value=outputs[1]), expected
    )
    later = call("atb::npu_paged_cache_load", *caches, table, ints(2, 1), seq_starts=ints(16, 0))
    assert_near(later[0], expected[0][16:19])
    with refused("the entries of block_table must lie in [0, 3)"):
        call("atb::npu_paged_cache_load", *caches, table + 1, ints(18, 3))
    with refused("key must have room for"):
        call("npu_gather_pa_kv_cache", *caches, table, ints(18, 4), *outputs)


def test_caches_tagged_nz_are_in_strips(new, internal_formats):
    caches = [torch_npu.npu_format_cast(in_strips(cache).npu(), 29) for cache in new[2:]]
    torch.ops.atb._npu_reshape_and_cache(*to_npu(new[:2]), *caches, SLOTS.npu())
    expected = [filled(cache, tokens) for tokens, cache in zip(new[:2], new[2:])]
    assert_near(caches, [in_strips(cache) for cache in expected])
    outputs = to_npu([half(3, 64), half(3, 32)])
    torch_npu.npu_gather_pa_kv_cache(*caches, ints([1]).npu(), ints(3).npu(), *outputs)
    assert_near(outputs, [cache[1, :3].flatten(1) for cache in expected])


@pytest.mark.parametrize("name, wrong", [("compress_lens", ints([-1])), ("compress_seq_offsets", ints(7))])
def test_compression_stays_within_the_sequence(name, wrong):
    options = {"key_cache": half(1, 8, 1, 4), "compress_lens": ints([3]), "seq_lens": ints(5), name: wrong}
    with refused(f"{name} must lie in"):
        call("npu_scatter_pa_cache.value", half(1, 6, 1, 4), ints([1]), **options)


def test_lengths_without_compression_warn(new):
    with pytest.warns(UserWarning, match="seq_lens has no effect"):
        call("npu_scatter_pa_kv_cache", *new, SLOTS, seq_lens=ints(4), cache_mode="Norm")
