import itertools

import pytest
import torch
from attention_formulas import (
    TRIANGLE,
    arrange,
    assert_rounds_to,
    attention,
    band,
    causal,
    in_strips,
    packed_attention,
    paginate,
    scores_of,
)
from attention_formulas import operands as any_operands
from support import run_op, to_cpu, to_npu

import torch_npu
from npusim.ops.attention import sequences

NAME = "npu_fused_infer_attention_score"
HEADS = {"num_heads": 4, "num_key_value_heads": 2}
HEADS_V2 = {"num_query_heads": 4, "num_key_value_heads": 2}


def operands(**sizes):
    return any_operands(**{"dtype": torch.float16} | sizes)


def call(name, *args, **kwargs):
    return to_cpu(getattr(torch_npu, name)(*to_npu(args), **to_npu(kwargs)))


def score(*tensors, **options):
    return call(NAME, *tensors, **HEADS | {"input_layout": "BNSD"} | options)


def score_v2(*tensors, **options):
    return call(f"{NAME}_v2", *tensors, **HEADS_V2 | {"input_layout": "BNSD"} | options)


def tokens(query_lengths, key_lengths, size=64, heads=4, key_heads=2):
    return torch.randn(sum(query_lengths), heads, size).half(), *torch.randn(
        2, sum(key_lengths), key_heads, size
    ).half()


def ends(lengths):
    return list(itertools.accumulate(lengths))


def bytes_like(tensor, bound=128):
    return torch.randint(-bound, bound, tensor.shape, dtype=torch.int8)


@pytest.mark.parametrize(
    "layout", ["BSH", "BSND", "BNSD", "NSD", "BNSD_BSND", "BSH_BNSD", "BSND_NBSD", "TND", "NTD", "NTD_TND", "TND_NTD"]
)
def test_layouts_and_log_sum_exp(layout):
    given, _, returned = layout.partition("_")
    tensors = operands(batch=2 if "B" in given else 1, size=192, value_size=128)
    options = {"actual_seq_lengths": [5], "actual_seq_lengths_kv": [7], "softmax_lse_flag": True, "scale": 0.1}
    out, lse = run_op(NAME, *(arrange(tensor, given) for tensor in tensors), input_layout=layout, **HEADS, **options)
    assert_rounds_to(out, arrange(attention(*tensors, 0.1), returned or given))
    exact = scores_of(*tensors[:2], 0.1).logsumexp(3, keepdim=True)
    assert_rounds_to(lse, arrange(exact, "TND" if "T" in given else "BNSD"))


@pytest.mark.parametrize("mode", [0, 1, 2, 3, 4])
def test_sparse_modes_with_lengths(mode):
    query, key, value = operands(queries=6, keys=9)
    full = (torch.rand(2, 1, 16, 16) < 0.5) & (torch.arange(16) != 0)  # padded, as upstream advises
    options = {"actual_seq_lengths": [6, 3], "actual_seq_lengths_kv": [9, 5], "softmax_lse_flag": True}
    options |= {"pre_tokens": 2, "next_tokens": 1} if mode else {}
    out, lse = score(query, key, value, atten_mask=full if mode < 2 else TRIANGLE, sparse_mode=mode, **options)
    for entry, (rows, keys) in enumerate([(6, 9), (3, 5)]):
        shift = keys - rows
        discard = {2: band(rows, keys), 3: causal(rows, keys), 4: band(rows, keys, shift - 2, shift + 1)}
        parts = query[entry, :, :rows], key[entry, :, :keys], value[entry, :, :keys]
        assert_rounds_to(out[entry, :, :rows], attention(*parts, 1, discard.get(mode, full[entry, :, :rows, :keys])))
    assert not out[1, :, 3:].any() and lse[1, :, 3:].isposinf().all()


@pytest.mark.parametrize("shape", [(2, 7), (2, 1, 7), (2, 1, 1, 7)])
def test_decoding_heeds_the_mask_but_not_the_mode(shape):
    tensors, discard = operands(queries=1), torch.arange(7) >= torch.tensor([[7], [3]])
    out = score(*tensors, atten_mask=discard.view(shape), sparse_mode=2, next_tokens=0)[0]
    assert_rounds_to(out, attention(*tensors, 1, discard[:, None, None]))


def test_pse_is_added_after_scaling():
    tensors, pse = operands(), torch.randn(1, 4, 5, 16).half()
    assert_rounds_to(score(*tensors, pse_shift=pse, scale=0.5)[0], attention(*tensors, 0.5, bias=pse[..., :7]))


def test_left_padding():
    query, key, value = operands()
    paddings = {"query_padding_size": torch.tensor([1]), "kv_padding_size": torch.tensor([2])}
    out = score(query, key, value, actual_seq_lengths=[3], actual_seq_lengths_kv=[4], **paddings)[0]
    assert_rounds_to(out[:, :, 1:4], attention(query[:, :, 1:4], key[:, :, 1:5], value[:, :, 1:5]))


def test_shared_prefix():
    (query, key, value), (_, *prefixes) = operands(), operands(batch=1, keys=4)
    shared = {"key_shared_prefix": prefixes[0], "value_shared_prefix": prefixes[1], "actual_shared_prefix_len": [3]}
    whole = [torch.cat((start[:, :, :3].expand(2, -1, -1, -1), own), 2) for start, own in zip(prefixes, (key, value))]
    out = score(query, key, value, atten_mask=TRIANGLE, sparse_mode=3, **shared)[0]
    assert_rounds_to(out, attention(query, *whole, 1, causal(5, 10)))


def test_no_keys_give_zeros():
    out, lse = score(*operands(keys=0))
    assert out.shape == (2, 4, 5, 16) and not out.any() and lse.numel() == 0


CACHES = {"hidden": lambda cache: cache.flatten(2), "heads": lambda cache: cache.transpose(1, 2), "strips": in_strips}


@pytest.mark.parametrize("form", CACHES)
def test_paged_prefill_and_decoding_in_one_call(form):
    lengths = [1, 20, 1, 1, 1, 3], [33, 50, 2, 0, 70, 3]
    query, key, value = tokens(*lengths)
    (keys, table), (values, _) = paginate(key, lengths[1]), paginate(value, lengths[1])
    options = {"actual_seq_lengths": ends(lengths[0]), "actual_seq_lengths_kv": lengths[1], "block_size": 16}
    options |= {"block_table": table, "input_layout": "TND", "atten_mask": TRIANGLE.to(torch.int8), "sparse_mode": 3}
    out = score(query, CACHES[form](keys), CACHES[form](values), scale=0.1, **options)[0]
    assert_rounds_to(out, packed_attention(query, key, value, *lengths, 0.1, lambda _, *sizes: causal(*sizes)))


def test_a_sliding_window_with_a_sink_while_decoding():
    query, key, value = tokens([1, 1], [30, 3])
    (keys, table), (values, _), sink = paginate(key, [30, 3]), paginate(value, [30, 3]), torch.randn(4).bfloat16()
    options = {"actual_seq_qlen": [1, 2], "actual_seq_kvlen": [30, 3], "block_size": 16, "block_table": table}
    options |= {"atten_mask": TRIANGLE, "sparse_mode": 4, "pre_tokens": 5, "next_tokens": 0, "learnable_sink": sink}
    out = score_v2(query, keys.flatten(2), values.flatten(2), input_layout="TND", softmax_scale=0.1, **options)[0]
    for row, seen in enumerate([slice(24, 30), slice(30, 33)]):
        parts = (tensor.transpose(0, 1) for tensor in (query[row, None], key[seen], value[seen]))
        assert_rounds_to(out[row], attention(*parts, 0.1, sink=sink.double())[:, 0])


def latent_call(quantise=False):
    lengths = [20, 5]
    query, latent, _ = tokens([1, 1], lengths, 512, key_heads=1)
    query_rope, key_rope, _ = tokens([1, 1], lengths, 64, key_heads=1)
    if quantise:
        query, latent = bytes_like(query), bytes_like(latent)
    (cache, table), (ropes, _) = paginate(latent, lengths, 32), paginate(key_rope, lengths, 32)
    options = {"query_rope": query_rope[:, :, None], "key_rope": ropes.transpose(1, 2), "block_table": table}
    options |= {"block_size": 32, "actual_seq_kvlen": lengths, "num_key_value_heads": 1, "softmax_scale": 0.04}
    whole = torch.cat((query, query_rope), 2), torch.cat((latent, key_rope), 2), latent
    return (query[:, :, None], cache.transpose(1, 2), cache.transpose(1, 2)), options, whole


def test_latent_attention():
    tensors, options, whole = latent_call()
    out = score_v2(*tensors, input_layout="BNSD_NBSD", **options)[0]
    assert_rounds_to(out[:, :, 0].transpose(0, 1), packed_attention(*whole, [1, 1], [20, 5], 0.04))


def test_quantised_latent_attention_scales_the_whole_score():
    tensors, options, (query, key, value) = latent_call(quantise=True)
    by_query, by_cache = torch.rand(2, 4, 1) / 64, torch.tensor([1 / 64])
    scales = {"dequant_scale_query": by_query, "dequant_scale_key": by_cache, "dequant_scale_value": by_cache}
    out = score_v2(*tensors, query_quant_mode=3, **scales, **options)[0]
    assert_rounds_to(out[:, :, 0], packed_attention(query * by_query, key / 64, value / 64, [1, 1], [20, 5], 0.04))


@pytest.mark.parametrize("layout", ["BNSD", "TND"])
def test_tree_mask(layout):
    tensors = operands(batch=1, queries=3, size=64)
    tree = torch.tensor([[0, 1, 1], [0, 0, 1], [0, 1, 0]], dtype=torch.bool)
    options = {"atten_mask": tree.flatten() if layout == "TND" else tree[None], "actual_seq_qlen": [3]}
    given = (arrange(tensor, layout) for tensor in tensors)
    out = score_v2(*given, input_layout=layout, sparse_mode=9, actual_seq_kvlen=[7], **options)[0]
    assert_rounds_to(out, arrange(attention(*tensors, 1, torch.nn.functional.pad(tree, (4, 0))), layout))


@pytest.mark.parametrize(
    ("mode", "shape", "as_bnsd"),
    [
        (0, (1,), (1,)),
        (0, (1, 32), (2, 1, 16)),
        (1, (1, 2, 7), (2, 1, 7, 1)),
        (2, (2,), (2, 1, 1)),
        (3, (2, 2, 7), (2, 2, 7, 1)),
    ],
)
def test_int8_keys_and_values(mode, shape, as_bnsd):
    query, key, value = operands(queries=1)
    key, value, scales, offsets = bytes_like(key), bytes_like(value), torch.rand(2, *shape) / 64, torch.randn(2, *shape)
    scales, offsets = (factors if mode % 2 else factors.half() for factors in (scales, offsets))
    real = [
        (codes.float() + offsets[at].view(as_bnsd)) * scales[at].view(as_bnsd) for at, codes in enumerate((key, value))
    ]
    options = {"key_quant_mode": mode, "dequant_scale_key": scales[0], "dequant_offset_key": offsets[0]}
    options |= {"value_quant_mode": mode, "dequant_scale_value": scales[1], "dequant_offset_value": offsets[1]}
    assert_rounds_to(score_v2(query, key, value, **options)[0], attention(query, *real))
    if mode < 2:
        combined = {"antiquant_scale": scales, "antiquant_offset": offsets, "antiquant_mode": mode}
        assert_rounds_to(score(query, key, value, **combined)[0], attention(query, *real))


@pytest.mark.parametrize("mode", [4, 5])
def test_scales_in_pages(mode):
    lengths = [40, 3]
    query, key, _ = tokens([1, 1], lengths)
    codes, scales = bytes_like(key), torch.rand(43, 2 if mode == 5 else 1) / 512
    (cache, table), (pages, _) = paginate(codes, lengths, 32), paginate(scales, lengths, 32)
    pages = pages.mT if mode == 5 else pages[..., 0]
    options = {"key_antiquant_scale": pages, "value_antiquant_scale": pages, "key_antiquant_mode": mode}
    options |= {"value_antiquant_mode": mode, "block_table": table, "block_size": 32, "actual_seq_lengths_kv": lengths}
    out = score(query[:, :, None], cache.flatten(2), cache.flatten(2), **options)[0]
    real = codes * scales[..., None]
    assert_rounds_to(out[:, :, 0], packed_attention(query, real, real, [1, 1], lengths))


def test_int4_keys_and_values():
    query, key, _ = operands(queries=1, size=64)
    codes, scale = bytes_like(key, 8), torch.tensor([0.125]).half()
    words = ((codes.long() & 15).unflatten(3, (-1, 8)) << torch.arange(0, 32, 4)).sum(4).to(torch.int32)
    out = score(query, words, words, key_antiquant_scale=scale, value_antiquant_scale=scale)[0]
    assert_rounds_to(out, attention(query, codes / 8, codes / 8))


def test_float4_keys_and_values_in_groups(use_chip):
    use_chip("950")
    query = operands(queries=1, size=64)[0]
    codes, exponents = torch.randint(8, (2, 2, 7, 64)), torch.randint(122, 127, (1, 2, 2, 7, 2))
    real = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])[codes] * (2.0 ** (exponents[0] - 127)).repeat_interleave(32, 3)
    stored, options = (codes[..., ::2] | codes[..., 1::2] << 4).byte(), {}
    for name in ("key", "value"):
        options |= {f"{name}_dtype": torch_npu.float4_e2m1fn_x2, f"{name}_quant_mode": 6}
        options |= {f"dequant_scale_{name}": exponents.byte(), f"dequant_scale_{name}_dtype": torch_npu.float8_e8m0fnu}
    assert_rounds_to(score_v2(query, stored, stored, **options)[0], attention(query, real, real))


def test_int8_throughout():
    query, key, value = (bytes_like(tensor, 4) for tensor in operands())
    stages = {"dequant_scale1": 0.125, "quant_scale1": 100.0, "dequant_scale2": 0.02}
    out = score(query, key, value, **{name: torch.tensor([factor]) for name, factor in stages.items()})[0]
    scores = scores_of(query, key, 0.125)
    weights = (scores - scores.amax(3, keepdim=True)).exp()
    exact = (weights * 100).round() @ value.double().repeat_interleave(2, 1) * 0.02 / weights.sum(3, keepdim=True)
    assert out.dtype == torch.float16
    assert_rounds_to(out, exact)


def test_quantised_results(use_chip):
    tensors, scale, offset = operands(), torch.rand(4, 16) * 100, torch.randn(4, 16)
    exact = attention(*tensors) * scale[:, None] + offset[:, None]
    assert torch.equal(
        score(*tensors, quant_scale2=scale, quant_offset2=offset)[0], exact.round().clamp(-128, 127).char()
    )
    options = {"quant_scale_out": scale, "quant_offset_out": offset, "out_dtype": torch.float8_e5m2}
    with pytest.raises(RuntimeError, match="950"):
        score_v2(*tensors, **options)
    use_chip("950")
    assert torch.equal(score_v2(*tensors, **options)[0].float(), exact.to(torch.float8_e5m2).float())


@pytest.mark.parametrize(
    ("name", "heads", "flag"), [(NAME, HEADS, "softmax_lse_flag"), (f"{NAME}_v2", HEADS_V2, "return_softmax_lse")]
)
def test_into_given_tensors(name, heads, flag):
    tensors, options = operands(), {"input_layout": "BNSD", **heads}
    query, key, value = to_npu(tensors)
    workspace = getattr(torch_npu, f"_{name}_get_max_workspace")(query, key, value, **options)
    out, lse = getattr(torch_npu, f"_{name}_infer_output")(query, value, **options, **{flag: True})
    getattr(torch_npu, name).out(query, key, value, workspace=workspace, out=[out, lse], **options, **{flag: True})
    assert_rounds_to(out, attention(*tensors))
    assert_rounds_to(lse, scores_of(*tensors[:2]).logsumexp(3, keepdim=True))

    placeholder = torch.ones(1, dtype=torch.float16).npu()
    returned = getattr(torch_npu, name).out(query, key, value, out=[out, placeholder], **options)
    assert returned[0].data_ptr() == out.data_ptr() and placeholder.tolist() == [1]
    with pytest.raises(RuntimeError, match=r"out\[0\] must hold"):
        getattr(torch_npu, name).out(query, key, value, out=[out[:1], lse], **options)


def test_prompt_flash_attention():
    tensors, options = operands(), {"input_layout": "BNSD_BSND", "scale_value": 0.3, **HEADS}
    assert_rounds_to(
        run_op("npu_prompt_flash_attention", *tensors, **options), attention(*tensors, 0.3).transpose(1, 2)
    )
    precise = call("npu_prompt_flash_attention", *tensors, atten_mask=TRIANGLE, sparse_mode=13, **options)
    assert_rounds_to(precise, attention(*tensors, 0.3, causal(5, 7)).transpose(1, 2))


def test_incremental_flash_attention():
    query, key, value = tokens([1, 1], [20, 3])
    (keys, table), (values, _) = paginate(key, [20, 3]), paginate(value, [20, 3])
    options = {"block_table": table, "block_size": 16, "actual_seq_lengths": [20, 3], "scale_value": 0.1, **HEADS}
    caches = (cache.flatten(2).nan_to_num() for cache in (keys, values))
    out = run_op("npu_incre_flash_attention", query.view(2, 1, -1), *caches, **options)
    assert_rounds_to(out.view(query.shape), packed_attention(query, key, value, [1, 1], [20, 3], 0.1))


@pytest.mark.parametrize("name", ["npu_prompt_flash_attention", "npu_incre_flash_attention"])
def test_the_950_dropped_the_older_operators(name, use_chip):
    use_chip("950")
    with pytest.raises(RuntimeError, match=rf"\[{name}\.chip\]"):
        call(name, *operands(queries=1), input_layout="BNSD", **HEADS)


def paged(block_size):
    cache, table = torch.ones(2, block_size, 32).half(), torch.tensor([[0], [1]], dtype=torch.int32)
    options = {"block_table": table, "block_size": block_size, "actual_seq_lengths_kv": [3]}
    return (operands(queries=1)[0], cache, cache), options


def grouped(heads):
    return operands(heads=heads, key_heads=1), {"num_heads": heads, "num_key_value_heads": 1}


def latent(heads):
    query_rope, key_rope, _ = operands(heads=heads, key_heads=1, size=64)
    options = {"query_rope": query_rope, "key_rope": key_rope, "num_heads": heads, "num_key_value_heads": 1}
    return operands(heads=heads, key_heads=1, size=512), options


def packed(total, size=64):
    return tokens([5], [5], size), {"input_layout": "TND", "actual_seq_lengths": [total], "actual_seq_lengths_kv": [5]}


RULES = [
    ("dtype", lambda dtype: (operands(dtype=dtype), {}), torch.float32, torch.bfloat16),
    ("same_dtype", lambda dtype: ((operands(dtype=dtype)[0], *operands()[1:]), {}), torch.bfloat16, torch.float16),
    ("head_size", lambda size: (operands(size=size), {}), 528, 512),
    ("group", grouped, 65, 64),
    ("block_size", paged, 24, 32),
    ("mla", latent, 3, 4),
    ("mask_shape", lambda rows: (operands(), {"atten_mask": torch.zeros(2, 1, rows, 7).bool()}), 1, 5),
    ("compressed_mask", lambda mask: (operands(), {"atten_mask": mask, "sparse_mode": 3}), None, TRIANGLE),
    ("compressed_mask", lambda mask: (operands(), {"atten_mask": mask, "sparse_mode": 2}), band(5, 7), TRIANGLE[None]),
    ("token_total", packed, 4, 5),
]


@pytest.mark.parametrize(("rule", "build", "refused", "twin"), RULES)
def test_rules(rule, build, refused, twin, monkeypatch):
    tensors, options = build(twin)
    assert score(*tensors, **options)[0].isfinite().all()
    tensors, options = build(refused)
    with pytest.raises(RuntimeError, match=rf"\[{NAME}\.{rule}\]"):
        score(*tensors, **options)
    monkeypatch.setenv("NPUSIM_RULES", "off")
    assert score(*tensors, **options)[0].isfinite().all()


@pytest.mark.filterwarnings("error")
def test_packed_heads_of_an_unusual_size_warn():
    tensors, options = packed(5, 128)
    score(*tensors, **options)
    with pytest.warns(UserWarning, match="packed_head_size"):
        score(*packed(5, 256)[0], **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"input_layout": "SBH"}, "input_layout"),
        ({"num_heads": 8}, "num_heads is 8"),
        ({"num_key_value_heads": 0}, "num_key_value_heads"),
        ({"actual_seq_lengths_kv": [8]}, "between 0 and 7"),
        ({"sparse_mode": 5}, "sparse_mode"),
        ({"atten_mask": torch.zeros(5, 6).bool()}, "atten_mask must be"),
        ({"pse_shift": torch.zeros(3, 4, 5, 7).half()}, "pse_shift must be"),
        ({"quant_offset2": torch.ones(1)}, "quant_offset2 must be given together with quant_scale2"),
        ({"quant_scale2": torch.ones(3)}, "4 x 16 elements"),
        ({"quant_scale1": torch.ones(1)}, "int8 query"),
        ({"key_antiquant_scale": torch.ones(1)}, "together"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(RuntimeError, match=message):
        score(*operands(), **options)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"block_table": torch.tensor([[0], [2]], dtype=torch.int32)}, "entries of block_table"),
        ({"block_table": torch.tensor([[0]], dtype=torch.int32)}, "1 rows"),
        ({"actual_seq_lengths_kv": [17]}, "the 16 tokens"),
        ({"actual_seq_lengths_kv": None}, "required"),
        ({"block_size": 32}, "block_size is 32"),
    ],
)
def test_bad_pages(change, message):
    tensors, options = paged(16)
    with pytest.raises(RuntimeError, match=message):
        score(*tensors, **options | change)


@pytest.mark.parametrize("short", [0, 1 << 18])
@pytest.mark.parametrize("layout", ["BNSD", "BSH"])
def test_short_and_long_decoding_steps_agree(short, layout, monkeypatch):
    monkeypatch.setattr(sequences, "_SHORT", short)
    query, key, value = operands(queries=1, keys=40)
    transposed = (arrange(tensor, layout).mT.contiguous().mT for tensor in (query, key, value))
    out, lse = score(*transposed, input_layout=layout, scale=0.3, softmax_lse_flag=True)
    assert_rounds_to(out, arrange(attention(query, key, value, 0.3), layout))
    assert_rounds_to(lse, scores_of(query, key, 0.3).logsumexp(3, keepdim=True))
