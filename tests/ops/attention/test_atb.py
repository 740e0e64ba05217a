import importlib

import pytest
import torch
from attention_formulas import assert_rounds_to, causal, in_strips, packed_attention, paginate, scores_of
from support import run_op, to_npu

import torch_npu

SIZES = {"num_heads": 4, "num_kv_heads": 2, "scale_value": 0.2}
TRIANGLE = torch.ones(128, 128).triu(1)


def tokens(queries, keys, size=16, value_size=None, key_heads=2, dtype=torch.float16):
    shapes = (sum(queries), 4, size), (sum(keys), key_heads, size), (sum(keys), key_heads, value_size or size)
    return [torch.randn(shape).to(dtype) for shape in shapes]


def is_causal(_, queries, keys):
    return causal(queries, keys)


def written(operator, like, *args, dtype=torch.float16, **kwargs):
    """What an operator leaves in `out`. Lengths stay on the host."""
    lengths = {name: kwargs.pop(name) for name in ("seq_len", "context_lens") if name in kwargs}
    lengths = {name: torch.tensor(values, dtype=torch.int32) for name, values in lengths.items()}
    out = torch.empty(like.shape, dtype=dtype).npu()
    operator(*to_npu(args), **to_npu(SIZES | kwargs), **lengths, out=out)
    return out


def cached(key, value, lengths, block_size=16):
    (keys, table), (values, _) = paginate(key, lengths, block_size), paginate(value, lengths, block_size)
    return {"key_cache": keys, "value_cache": values, "block_table": table, "context_lens": lengths}


def test_names():
    assert torch_npu._npu_paged_attention is torch.ops.atb._npu_paged_attention
    assert torch_npu.atb.npu_ring_mla is importlib.import_module("torch_npu.atb").npu_ring_mla
    assert torch_npu.atb._npu_paged_attention_v2 is torch.ops.atb._npu_paged_attention_v2
    assert not hasattr(torch_npu, "npu_ring_mla") and not hasattr(torch_npu.atb, "_npu_paged_attention")
    assert torch_npu.op_plugin.atb._atb_ops._register_atb_extensions() is None


@pytest.mark.parametrize(("dtype", "discarded"), [(torch.float16, -torch.inf), (torch.bfloat16, 1)])
def test_flash_attention(dtype, discarded):
    tensors, mask = (
        tokens([5, 9], [5, 9], value_size=8, dtype=dtype),
        torch.zeros(9, 9).masked_fill(causal(9, 9), discarded),
    )
    exact = packed_attention(*tensors, [5, 9], [5, 9], 0.2, is_causal)
    out = written(torch_npu._npu_flash_attention, exact, *tensors, mask.to(dtype), seq_len=[5, 9], dtype=dtype)
    assert_rounds_to(out, exact)


@pytest.mark.parametrize("name", ["_npu_flash_attention_unpad", "_npu_flash_attention_unpad_v2"])
def test_unmasked_flash_attention_takes_a_hidden_size_too(name):
    tensors = tokens([5, 9], [5, 9])
    exact = packed_attention(*tensors, [5, 9], [5, 9], 0.2).flatten(1)
    flat = (tensor.flatten(1) for tensor in tensors)
    assert_rounds_to(written(getattr(torch_npu, name), exact, *flat, seq_len=[5, 9]), exact)


def test_the_310p_takes_masks_and_caches_in_strips(use_chip):
    use_chip("310P")
    mask = (TRIANGLE * -10000).half().view(1, 128, 8, 16).transpose(1, 2)
    tensors = tokens([5, 9], [5, 9])
    exact = packed_attention(*tensors, [5, 9], [5, 9], 0.2, is_causal)
    assert_rounds_to(written(torch_npu._npu_flash_attention_v3, exact, *tensors, mask, seq_len=[5, 9]), exact)

    query, key, value = tokens([4, 1], [20, 9], 32)
    caches = cached(key, value, [20, 9])
    caches |= {name: in_strips(caches[name]).flatten(1, 2) for name in ("key_cache", "value_cache")}
    exact = packed_attention(query, key, value, [4, 1], [20, 9], 0.2, is_causal)
    out = written(torch_npu._npu_paged_attention_splitfuse_v2, exact, query, mask=mask, seq_len=[4, 1], **caches)
    assert_rounds_to(out, exact)


def alibi_of(slopes, root=False):
    def bias_of(_, queries, keys):
        distance = (torch.arange(keys - queries, keys)[:, None] - torch.arange(keys)).abs()
        return -slopes[:, None, None] * (distance.sqrt() if root else distance)

    return bias_of


def distances(root=False):
    return -alibi_of(torch.ones(1), root)(0, 256, 256)[0].masked_fill(causal(256, 256), -torch.inf).half()


@pytest.mark.parametrize("kind", [2, 4, 5])
def test_flash_attention_with_alibi(kind):
    tensors, slopes = tokens([5, 9], [5, 9]), 2.0 ** -torch.arange(4)
    bias_of = alibi_of(slopes, kind == 5)
    mask = bias_of(0, 9, 9).masked_fill(causal(9, 9), -10000).half() if kind == 2 else distances(kind == 5)
    exact = packed_attention(*tensors, [5, 9], [5, 9], 0.2, is_causal, bias_of)
    options = {"mask": mask, "slopes": -slopes, "mask_type": kind, "seq_len": [5, 9]}
    assert_rounds_to(written(torch_npu.atb._npu_flash_attention_v2, exact, *tensors, **options), exact)


def test_attention_over_a_cached_prefix():
    lengths, slopes = ([3, 7], [131, 7]), torch.rand(4)
    query, key, value = tokens(*lengths)
    caches = cached(key, value, lengths[1], 128) | {"seq_len": lengths[0]}
    exact = packed_attention(query, key, value, *lengths, 0.2, is_causal)
    assert_rounds_to(written(torch_npu._npu_flash_attention_qlens, exact, query, mask=TRIANGLE.half(), **caches), exact)
    tensors = caches["key_cache"].nan_to_num(), caches["value_cache"].nan_to_num(), caches["block_table"]
    assert_rounds_to(run_op("atb::npu_self_attention_prefix_encoder", query, *tensors, *lengths, 4, 0.2, 2), exact)
    output = torch.zeros_like(query).npu()
    torch.ops.atb.npu_self_attention_prefix_encoder.out(*to_npu((query, *tensors)), *lengths, 4, 0.2, 2, output=output)
    assert_rounds_to(output, exact)

    exact = packed_attention(query, key, value, *lengths, 0.2, is_causal, alibi_of(slopes))
    options = {"mask": distances(), "slopes": -slopes, "mask_type": 4}
    assert_rounds_to(written(torch_npu.atb._npu_flash_attention_prefix_v2, exact, query, **caches, **options), exact)


def test_paged_attention():
    lengths = [1, 16, 17, 0, 64, 65, 700, 1500, 1510]
    query, key, value = tokens([1] * 9, lengths, value_size=8)
    exact, caches = packed_attention(query, key, value, [1] * 9, lengths, 0.2), cached(key, value, lengths)
    assert_rounds_to(written(torch_npu._npu_paged_attention, exact, query, **caches), exact)
    assert_rounds_to(written(torch_npu.atb._npu_paged_attention_v2, exact, query, **caches), exact)


def test_workspaces_leave_out_alone():
    query, key, value = tokens([1], [3])
    for operator in (torch_npu._npu_paged_attention_get_workspace, torch_npu.atb._npu_paged_attention_v2_get_workspace):
        out, caches = query.npu(), to_npu(cached(key, value, [3])) | {"context_lens": torch.tensor([3])}
        assert operator(query.npu(), **caches, **SIZES, out=out).dtype == torch.uint8
        assert torch.equal(out.cpu(), query)


def test_paged_attention_with_alibi():
    query, key, value = tokens([1, 1], [20, 3])
    mask = torch.randn(2, 4, 1, 20).half()
    exact = packed_attention(query, key, value, [1, 1], [20, 3], 0.2, None, lambda at, _, keys: mask[at, ..., :keys])
    options = cached(key, value, [20, 3]) | {"mask": mask, "mask_type": 2}
    assert_rounds_to(written(torch_npu.atb._npu_paged_attention_v2, exact, query, **options), exact)


def test_splitfuse_has_a_mask_row_for_each_query():
    lengths = [3, 1], [20, 5]
    query, key, value = tokens(*lengths)
    mask = torch.cat([causal(20, 20)[17:], causal(20, 20)[4:5]]).half() * -10000
    exact = packed_attention(query, key, value, *lengths, 0.2, is_causal)
    options = cached(key, value, lengths[1]) | {"mask": mask, "seq_len": lengths[0]}
    assert_rounds_to(written(torch_npu._npu_paged_attention_splitfuse, exact, query, **options), exact)


def test_paged_latent_attention_takes_values_from_the_keys():
    query, key, _ = tokens([1, 1], [20, 3], 24)
    exact, caches = packed_attention(query, key, key[..., :16], [1, 1], [20, 3], 0.2), cached(key, key, [20, 3])
    del caches["value_cache"]
    assert_rounds_to(written(torch_npu._npu_paged_attention_mla, exact, query, mla_vheadsize=16, **caches), exact)


def with_int8_weights(query, key, value, scale):
    scores = scores_of(query.transpose(0, 1), key.transpose(0, 1), scale)
    weights = (scores - scores.amax(2, keepdim=True)).exp()
    values = value.double().transpose(0, 1).repeat_interleave(4 // value.shape[1], 0)
    return ((weights * 127).round() / 127 @ values / weights.sum(2, keepdim=True)).transpose(0, 1)


def test_quantised_paged_attention():
    query, *real = tokens([1], [20])
    key, value = ((tensor * 2).char() for tensor in real)
    caches, (by_key, by_value) = cached(key, value, [20]), torch.rand(2, 2, 16)
    exact = packed_attention(query, key * by_key, value * by_value, [1], [20], 0.2)
    options = {"quant_type": 1, "outdata_type": -1, "k_descale": by_key.flatten(), "v_descale": by_value.flatten()}
    assert_rounds_to(written(torch_npu._npu_paged_attention_quant, exact, query, **caches, **options), exact)

    query, (by_key, by_value) = (query * 2).char(), torch.rand(2, 4, 1)
    exact = with_int8_weights(query * by_key, key, value, 0.2) * by_value
    options = {"quant_type": 3, "outdata_type": 1, "k_descale": by_key[:, 0], "v_descale": by_value[:, 0]}
    assert_rounds_to(written(torch_npu._npu_paged_attention_quant, exact, query, **caches, **options), exact)


def latent_arguments(query, key, size=512, block_size=16):
    (cache, table), parts = paginate(key, [len(key)], block_size), (size, 64)
    return [*query.split(parts, 2), *cache.nan_to_num().split(parts, 3), table, [len(key)], 4, 0.04, 1]


def test_latent_attention():
    query, key, _ = tokens([1], [20], 576, key_heads=1)
    arguments, exact = latent_arguments(query, key), packed_attention(query, key, key[..., :512], [1], [20], 0.04)
    assert_rounds_to(run_op("atb::npu_multi_head_latent_attention", *arguments), exact)
    out, lse = run_op("atb::npu_multi_head_latent_attention.lse", *arguments, True, calc_type="calc_type_ring")
    assert_rounds_to(lse, scores_of(query.transpose(0, 1), key.transpose(0, 1), 0.04).logsumexp(2)[None])

    given, options = to_npu(arguments), {"calc_type": "calc_type_ring"}
    workspace = torch_npu.atb._npu_multi_head_latent_attention_get_workspace(*given, True, **options)
    outs = {"output": torch.empty_like(out).npu(), "lse": torch.empty(lse.shape).npu()}
    torch_npu.atb.npu_multi_head_latent_attention(*given, True, workspace=workspace, **options, **outs)
    assert torch.equal(outs["output"].cpu(), out) and torch.equal(outs["lse"].half().cpu(), lse)
    torch_npu.atb.npu_multi_head_latent_attention(*given, output=outs["output"].zero_())
    assert torch.equal(outs["output"].cpu(), out)


def test_int8_latent_attention_in_strips():
    query, key, _ = (tensor.mul(3).round() for tensor in tokens([1], [20], 576, key_heads=1))
    arguments, (by_key, by_value) = latent_arguments(query, key), torch.rand(2, 4, 1) / 4
    arguments[0] = arguments[0].char()
    arguments[2:4] = in_strips(arguments[2].char(), 32).flatten(1, 2), in_strips(arguments[3]).flatten(1, 2)
    scales = {"qk_descale": by_key[:, 0], "pv_descale": by_value[:, 0], "cache_mode": "int8_nzcache"}
    scaled = torch.cat((query[..., :512] * by_key, query[..., 512:]), 2)
    out = run_op("atb::npu_multi_head_latent_attention", *arguments, **scales)
    assert_rounds_to(out, with_int8_weights(scaled, key, key[..., :512], 0.04) * by_value)


def ring(query, key, value, lengths, size=128, **options):
    parts = to_npu((*query.split(size, 2), *key.split(size, 2), value, TRIANGLE.half()))
    return torch_npu.atb.npu_ring_mla(*parts, torch.tensor(lengths, dtype=torch.int32), 4, 2, qk_scale=0.1, **options)


def test_ring_attention_over_two_chunks():
    (query, key, value), (_, old_key, old_value) = tokens([3, 2], [3, 2], 192, 128), tokens([0], [6], 192, 128)
    out, lse = ring(query, key, value, [3, 2], mask_type="mask_type_triu")
    assert_rounds_to(out, packed_attention(query, key, value, [3, 2], [3, 2], 0.1, is_causal))
    earlier = {"pre_out": out, "prev_lse": lse, "calc_type": "calc_type_default"}
    ring(query, old_key, old_value, [[3, 2], [6, 0]], **earlier, output=out, softmax_lse=lse)
    key, value = torch.cat((old_key, key)), torch.cat((old_value, value))
    exact = packed_attention(query, key, value, [3, 2], [9, 2], 0.1, is_causal)
    torch.testing.assert_close(out.cpu().double(), exact, rtol=2e-3, atol=1e-3)  # rounded after each chunk
    first = scores_of(query[:3].transpose(0, 1), key[:9].transpose(0, 1), 0.1, causal(3, 9))
    assert_rounds_to(lse[:, :3], first.logsumexp(2))


@pytest.mark.filterwarnings("error")
def test_a_context_longer_than_its_table_row_reads_the_next_row_and_warns():
    query, key, value = tokens([1, 1], [16, 16])
    caches = cached(key, value, [16, 16])
    caches["block_table"] = caches["block_table"][:, :1]
    exact = packed_attention(query, key, value, [1, 1], [16, 16], 0.2)
    assert_rounds_to(written(torch_npu._npu_paged_attention, query, query, **caches), exact)
    with pytest.warns(UserWarning, match=r"\[atb\.context_past_table\]"):
        out = written(torch_npu._npu_paged_attention, query, query, **caches | {"context_lens": [20, 16]})
    assert_rounds_to(out[:1], packed_attention(query[:1], key[:20], value[:20], [1], [20], 0.2))
    assert_rounds_to(out[1], exact[1])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"seq_len": [5, 10]}, "at most 14 tokens"),
        ({"mask": torch.zeros(8, 8).half()}, "mask must cover 9 queries"),
        ({"mask": torch.zeros(9, 9)}, "mask must be torch.float16"),
        ({"num_heads": 2}, "query must have 2 heads"),
        ({"dtype": torch.float32}, "out must hold"),
    ],
)
def test_bad_arguments(change, message):
    tensors, options = tokens([5, 9], [5, 9]), {"mask": torch.zeros(9, 9).half(), "seq_len": [5, 9]}
    with pytest.raises(RuntimeError, match=message):
        written(torch_npu._npu_flash_attention, tensors[0], *tensors, **options | change)
