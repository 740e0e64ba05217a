import itertools

import pytest
import torch
from formulas import assert_near, call, check_formula, check_gradients, exact, half, ints, refused
from sparse_formulas import attend_to, listed, paged, pick, totals, visible
from support import run_op

import torch_npu


def compressed(x, weight, *_):
    windows = [tokens[at : at + 32] for tokens in x.split([70, 5, 32]) for at in range(0, len(tokens) - 31, 16)]
    return torch.einsum("cwhd,wh->chd", torch.stack(windows), weight)


def test_compression_and_its_gradient():
    x, weight, ends = half(107, 2, 16), half(32, 2), {"actual_seq_len": [70, 75, 107]}
    check_formula("npu_nsa_compress", compressed, x, weight, 32, 16, **ends)
    check_gradients(lambda *parts: torch_npu.npu_nsa_compress(*parts, 32, 16, **ends), compressed, x, weight)
    assert not run_op("npu_nsa_compress_grad", half(4, 2, 16), x, weight, 32, 16, **ends)[0][64:75].any()
    with refused("npu_nsa_compress.size"):
        call("npu_nsa_compress", x, weight, 32, 8, **ends)


def test_compression_into_a_cache_takes_only_finished_windows():
    lengths, x, weight, cache = [80, 43, 16], half(139, 2, 16), half(32, 2), half(4, 2, 16)
    table, pages = paged(lengths, x, size=64)
    options = {"block_table": table, "actual_seq_len": lengths, "cache": cache}
    found = run_op("npu_nsa_compress_infer.cache", pages, weight, ints(2, 0, 1), 32, 16, 64, **options)
    cache[2] = (x[48:80].double() * weight[..., None]).sum(0)
    assert_near(found, cache)


def favoured(weights, forced, count):
    """The blocks of 64 in order of importance, for [heads of one group, keys] weights of windows of 32, 16 apart."""
    importance = torch.zeros(len(forced), dtype=torch.float64)
    for block, within, overlap in itertools.product(range(len(forced)), range(4), range(2)):
        if 0 <= (key := 4 * (block + 1) - within - overlap) < weights.shape[1]:
            importance[block] += weights[:, key].sum()
    return importance.masked_fill(forced, torch.inf).argsort(descending=True, stable=True)[:count]


def weights_of(query, key, ranges):
    one_hot = torch.eye(len(key)).double()[:, None].expand(-1, 2, -1)
    return attend_to(*exact((query, key)), one_hot, [[list(seen)] * 2 for seen in ranges], 0.3)[0]


def test_compressed_attention_ranks_blocks_and_has_a_gradient():
    queries, keys, blocks = [3, 4], [22, 30], [6, 6, 6, 8, 8, 8, 8]
    ranges = [range(start, start + 18 + row) for start, count in zip((0, 22), queries) for row in range(count)]
    tensors, lists = (half(7, 4, 16), half(52, 2, 16), half(52, 2, 8)), [[list(seen)] * 2 for seen in ranges]
    forced, discard = torch.eye(4, 8).bool(), torch.ones(4, 30).triu(18).bool()
    settings = 0.3, 4, 32, 16, 64, 4
    ends = {"actual_seq_qlen": [3, 7], "actual_cmp_seq_kvlen": totals(keys).tolist(), "actual_sel_seq_kvlen": [6, 14]}
    out, indices, maximum, _ = run_op(
        "npu_nsa_compress_attention", *tensors, *settings, topk_mask=forced, atten_mask=discard, **ends
    )
    expected = attend_to(*exact(tensors), lists, 0.3)
    assert_near((out, maximum[:3, :, 0].flatten()), (expected[0], expected[1][:3].T.flatten()))
    for token, weights in enumerate(weights_of(*tensors[:2], ranges)):
        first = forced[token - 3 * (token >= 3), : blocks[token]]
        assert indices[token].tolist() == [
            favoured(group[:, ranges[token]], first, 4).tolist() for group in weights.split(2)
        ]

    check_gradients(
        lambda *parts: torch_npu.npu_nsa_compress_attention(*parts, *settings, atten_mask=discard.npu(), **ends)[0],
        lambda *parts: attend_to(*parts, lists, 0.3)[0],
        *tensors,
    )
    with refused("only 6 blocks"):
        call("npu_nsa_compress_attention", *tensors, *settings[:5], 7, **ends)
    with refused("npu_nsa_compress_attention.window"):
        call("npu_nsa_compress_attention", *tensors, 0.3, 4, 32, 8, 64, 4, **ends)
    with refused("npu_nsa_compress_attention.group"):
        call("npu_nsa_compress_attention", half(7, 6, 16), *tensors[1:], 0.3, 6, *settings[2:], **ends)


@pytest.mark.parametrize("layout", ["TND", "BSND"])
def test_paged_compressed_attention_keeps_the_first_and_last_blocks(layout):
    lengths, query, key, value = [31, 40], half(2, 4, 16), half(71, 2, 16), half(71, 2, 8)
    ranges, (table, *pages) = visible([1, 1], lengths), paged(lengths, key.flatten(1), value.flatten(1))
    out, indices = run_op(
        "npu_nsa_compress_attention_infer",
        *(query if layout == "TND" else query[:, None], *pages, 0.3, 4, 2, 64, 5, 16, 32, 16),
        layout=layout,
        block_table=table,
        actual_cmp_seq_kvlen=lengths,
    )
    assert_near(out.squeeze(1), attend_to(*exact((query, key, value)), [[list(seen)] * 2 for seen in ranges], 0.3)[0])
    for found, weights, seen, blocks in zip(indices.squeeze(1), weights_of(query, key, ranges), ranges, (8, 11)):
        forced = torch.tensor([block in (0, blocks - 2, blocks - 1) for block in range(blocks)])
        assert found.tolist() == [favoured(group[:, seen], forced, 5).tolist() for group in weights.split(2)]


def test_selected_attention_is_not_causal_but_its_gradient_is():
    lengths, ends = [48, 32], {"actual_seq_qlen": [48, 80], "actual_seq_kvlen": [48, 80]}
    tensors, ranges = (half(80, 4, 192), half(80, 2, 192), half(80, 2, 128)), visible(lengths, lengths, causal=False)
    indices = pick(ranges, 2, 2, heads=2, block=16)
    settings = indices, 0.05, 4, 16, 2
    out, maximum, total = run_op("npu_nsa_select_attention", *tensors, *settings, **ends)
    assert_near((out, maximum[..., 7], total[..., 7]), attend_to(*exact(tensors), listed(indices, ranges, 16), 0.05))

    indices[..., 0], indices[..., 1] = 0, indices[..., 1].clamp(min=1)
    leaves, seed = [part.requires_grad_() for part in exact(tensors)], half(80, 4, 128)
    out, *statistics = attend_to(*leaves, listed(indices, visible(lengths, lengths), 16), 0.05)
    saved = out.detach().half(), *(part.detach().float()[..., None].repeat(1, 1, 8) for part in statistics)
    found = run_op("npu_nsa_select_attention_grad", seed, *tensors, *saved, *settings, **ends)
    assert_near(found, torch.autograd.grad(out, leaves, seed.double()))
    with refused("npu_nsa_select_attention.size"):
        call("npu_nsa_select_attention", *tensors[:2], tensors[1], *settings, **ends)


def test_selected_attention_trains_where_its_blocks_are_all_past():
    indices = torch.full((32, 1, 1), -1, dtype=torch.int32)
    indices[15:] = 0
    ends = {"actual_seq_qlen": [32], "actual_seq_kvlen": [32]}
    check_gradients(
        lambda *parts: torch_npu.npu_nsa_select_attention(*parts, indices.npu(), 0.05, 2, 16, 1, **ends)[0][15:],
        lambda query, *others: attend_to(query[15:], *others, [[list(range(16))]] * 17, 0.05)[0],
        *(half(32, 2, 192), half(32, 1, 192), half(32, 1, 128)),
    )


@pytest.mark.parametrize("layout, shape", [("TND", (2, 4, -1)), ("BSND", (2, 1, 4, -1)), ("BSH", (2, 1, -1))])
def test_paged_selected_attention(layout, shape):
    lengths, query, key, value = [82, 20], half(2, 4, 192), half(102, 2, 192), half(102, 2, 128)
    ranges, (table, *pages) = visible([1, 1], lengths), paged(lengths, key, value, size=64)
    indices = pick(ranges, 3, 3, heads=2, block=16)
    found = run_op(
        "npu_nsa_select_attention_infer",
        *(query.view(shape), *(part if layout == "BSND" else part.flatten(2) for part in pages)),
        *(indices, 0.05, 4, 2, 16, 3, 64),
        layout=layout,
        block_table=table,
        actual_seq_kvlen=lengths,
    )
    assert_near(found, attend_to(*exact((query, key, value)), listed(indices, ranges, 16), 0.05)[0].view(shape))


def test_selected_attention_rounds_its_normalised_weights():
    query, key, value = (
        torch.zeros(1, 1, 192).bfloat16(),
        half(48, 1, 192).bfloat16(),
        torch.zeros(48, 1, 128).bfloat16(),
    )
    value[0] = 1.25
    ends = {"actual_seq_qlen": [1], "actual_seq_kvlen": [48]}
    out = call("npu_nsa_select_attention", query, key, value, ints(0, 1, 2)[None, None], 1.0, 1, 16, 3, **ends)[0]
    twice, once = torch.tensor(1 / 48).bfloat16() * 1.25, torch.tensor(1.25 / 48).bfloat16()
    assert twice != once and (out == twice).all()


def test_paged_compressed_attention_takes_no_hidden_size_by_rule(request):
    query, (table, *pages) = half(2, 1, 4, 16), paged([31, 40], half(71, 32), half(71, 16))
    options = {"block_table": table, "actual_cmp_seq_kvlen": [31, 40]}

    def run(query, layout):
        arguments = query, *pages, 0.3, 4, 2, 64, 5, 16, 32, 16
        return call("npu_nsa_compress_attention_infer", *arguments, layout=layout, **options)

    expected = [part.flatten(2) for part in run(query, "BSND")]
    with refused("npu_nsa_compress_attention_infer.layout"):
        run(query.flatten(2), "BSH")
    request.getfixturevalue("rules_off")
    assert_near(run(query.flatten(2), "BSH"), expected)
