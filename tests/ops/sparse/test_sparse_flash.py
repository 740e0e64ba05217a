import pytest
import torch
from formulas import assert_near, call, check_gradients, exact, half, ints, refused
from sparse_formulas import attend_to, listed, padded, paged, pick, totals, visible
from support import run_op

import torch_npu

QUERIES, KEYS, SCALE = [3, 0, 5], [20, 4, 37], 0.05
PACKED = {
    "actual_seq_lengths_query": totals(QUERIES),
    "actual_seq_lengths_kv": totals(KEYS),
    "layout_query": "TND",
    "layout_kv": "TND",
    "attention_mode": 2,
}


def operands(heads=2, size=512, queries=8, keys=61):
    return (
        half(queries, heads, size),
        half(keys, 1, size),
        half(keys, 1, size),
        half(queries, heads, 64),
        half(keys, 1, 64),
    )


def formula(lists, query, key, value, query_rope, key_rope, sinks=None):
    return attend_to(torch.cat((query, query_rope), 2), torch.cat((key, key_rope), 2), value, lists, SCALE, sinks)


def run(indices, query, key, value, query_rope, key_rope, runner=run_op, **options):
    options = PACKED | {"query_rope": query_rope, "key_rope": key_rope} | options
    return runner("npu_sparse_flash_attention", query, key, value, indices, SCALE, **options)


@pytest.mark.parametrize("block, mode", [(1, 3), (1, 0), (4, 3), (16, 0)])
def test_packed_queries_attend_to_their_keys(block, mode):
    tensors, indices = operands(), pick(visible(QUERIES, KEYS, causal=False), 6, 9, block=block)
    lists = listed(indices, visible(QUERIES, KEYS, causal=mode == 3), block)
    out, maximum, total = run(indices, *tensors, sparse_block_size=block, sparse_mode=mode, return_softmax_lse=True)
    assert_near((out, maximum[0], total[0]), formula(lists, *exact(tensors)))


def test_padded_and_paged_layouts_agree_with_packed():
    tensors, indices = operands(), pick(visible(QUERIES, KEYS), 6, 9)
    out, maximum, _ = run(indices, *tensors, runner=call, return_softmax_lse=True)
    found = run(
        *map(padded, (QUERIES, QUERIES, KEYS, KEYS, QUERIES, KEYS), (indices, *tensors)),
        actual_seq_lengths_query=ints(*QUERIES),
        actual_seq_lengths_kv=ints(*KEYS),
        layout_query="BSND",
        layout_kv="BSND",
        return_softmax_lse=True,
    )
    assert torch.equal(found[0], padded(QUERIES, out))
    assert torch.equal(found[1][2], maximum[:, 3:])

    query, key, value, query_rope, key_rope = tensors
    table, key, value, key_rope = paged(KEYS, key, value, key_rope)
    pages = {"block_table": table, "actual_seq_lengths_kv": ints(*KEYS), "layout_kv": "PA_BSND"}
    found = run(indices, query, key, value, query_rope, key_rope, **pages)
    assert torch.equal(found[0], out) and found[1].shape == (0,)
    with refused("npu_sparse_flash_attention.paged_statistics"):
        run(indices, query, key, value, query_rope, key_rope, runner=call, return_softmax_lse=True, **pages)
    with refused("entries of block_table"):
        run(indices, query, key, value, query_rope, key_rope, runner=call, **pages | {"block_table": table + 9})


def test_a_list_ends_at_its_first_gap_and_a_repeated_key_counts_twice():
    tensors, indices = operands(), ints(1, 2, 2, -1, 3).repeat(8, 1, 1)
    indices[0] = -1
    out = run(indices, *tensors, runner=call)[0]
    assert_near(
        out[1:], formula(listed(indices[1:, :, :3].repeat(2, 1, 1), visible(QUERIES, KEYS)), *exact(tensors))[0][1:]
    )
    assert not out[0].any()
    assert not run(torch.full_like(indices, -1), *tensors, runner=call)[0].any()


@pytest.mark.parametrize("queries, keys", [(QUERIES, KEYS), ([140], [150])])
def test_gradients(queries, keys):
    ranges = visible(queries, keys)
    indices = pick(ranges, 6, 9)
    lengths = {"actual_seq_lengths_query": totals(queries).npu(), "actual_seq_lengths_kv": totals(keys).npu()}

    def operator(query, key, value, query_rope, key_rope, lse=True):
        options = PACKED | lengths | {"query_rope": query_rope, "key_rope": key_rope, "return_softmax_lse": lse}
        return torch_npu.npu_sparse_flash_attention(query, key, value, indices.npu(), SCALE, **options)[0]

    tensors = operands(queries=sum(queries), keys=sum(keys))
    check_gradients(operator, lambda *parts: formula(listed(indices, ranges), *parts)[0], *tensors)
    with refused("needs return_softmax_lse=True"):
        operator(*(part.npu().requires_grad_() for part in tensors), lse=False).sum().backward()


def test_the_gradient_operator_is_well_registered():
    (query, key, value, *ropes), indices = operands(), pick(visible(QUERIES, KEYS), 6, 9)
    saved = run(indices, query, key, value, *ropes, runner=call, return_softmax_lse=True)
    arguments = query, key, value, indices, half(8, 2, 512), *saved, SCALE, 1, *ropes, totals(QUERIES), totals(KEYS)
    found = run_op("npu_sparse_flash_attention_grad", *arguments, "TND")
    assert [part.shape for part in found] == [part.shape for part in (query, key, value, *ropes)]


def test_the_950_has_sinks_and_any_head_count_but_no_blocks(use_chip):
    tensors, indices, sinks = operands(heads=3), pick(visible(QUERIES, KEYS), 6, 9), torch.randn(3)
    with refused("npu_sparse_flash_attention.heads"):
        run(indices, *tensors, runner=call)
    with refused("npu_sparse_flash_attention.sinks"):
        run(indices, *operands(), runner=call, sinks=sinks[:2])
    use_chip("Ascend950")
    expected = formula(listed(indices, visible(QUERIES, KEYS)), *exact(tensors), sinks.double())
    assert_near(run(indices, *tensors, sinks=sinks)[0], expected[0])
    with refused("npu_sparse_flash_attention.single_keys"):
        run(indices, *tensors, runner=call, sparse_block_size=2)


@pytest.mark.parametrize(
    "options, complaint",
    [
        ({"attention_mode": 0}, "npu_sparse_flash_attention.attention_mode"),
        ({"sparse_block_size": 3}, "npu_sparse_flash_attention.block_size"),
        ({"sparse_block_size": 0}, "sparse_block_size must be at least 1"),
        ({"pre_tokens": 4}, "npu_sparse_flash_attention.window"),
        ({"sparse_mode": 1}, "sparse_mode must be one of"),
        ({"layout_kv": "BSND"}, "layout_kv must be one of"),
        ({"actual_seq_lengths_kv": None}, "must be given in layout TND"),
        ({"actual_seq_lengths_kv": ints(*KEYS)}, "running totals"),
        ({"actual_seq_lengths_kv": ints(61)}, "B is 3 as in actual_seq_lengths_query"),
        ({"actual_seq_lengths_kv": totals(KEYS).long()}, "DT_INT64"),
    ],
)
def test_refusals(options, complaint):
    with refused(complaint):
        run(pick(visible(QUERIES, KEYS), 6, 9), *operands(), runner=call, **options)


@pytest.mark.parametrize("stored", [torch.int8, torch.float8_e4m3fn])
def test_quantised_cache(stored, use_chip):
    (query, _, _, query_rope, key_rope), indices = operands(), pick(visible(QUERIES, KEYS), 6, 9)
    codes, scales = (torch.randn(61, 1, 512) * 30).to(stored), torch.rand(61, 1, 4) / 30
    latent = (codes.float() * scales.repeat_interleave(128, 2)).half()
    table, cache = paged(KEYS, torch.cat([part.view(torch.int8) for part in (codes, key_rope, scales)], 2))
    options = PACKED | {"block_table": table, "actual_seq_lengths_kv": ints(*KEYS), "layout_kv": "PA_BSND"}
    arguments = torch.cat((query, query_rope), 2), cache.view(stored), cache.view(stored), indices, SCALE, 2, 2
    if stored != torch.int8:
        with refused("dtype.narrow_float"):
            call("npu_kv_quant_sparse_flash_attention", *arguments, **options)
        use_chip("Ascend950")
    expected = formula(listed(indices, visible(QUERIES, KEYS)), *exact((query, latent, latent, query_rope, key_rope)))
    assert_near(run_op("npu_kv_quant_sparse_flash_attention", *arguments, **options), expected[0])
    with refused("npu_kv_quant_sparse_flash_attention.head_size"):
        call("npu_kv_quant_sparse_flash_attention", *arguments, **options, tile_size=64)


def test_an_index_past_the_end_of_its_sequence_warns(recwarn):
    tensors, indices = operands(), ints(19, -1, 1000).repeat(8, 1, 1)
    run(indices, *tensors, runner=call)
    assert not recwarn
    with pytest.warns(UserWarning, match="npu_nsa_select_attention.index_range"):
        assert not run(ints(20).repeat(8, 1, 1), *tensors, runner=call)[0][:3].any()


@pytest.mark.parametrize("name, usual", [("pre_tokens", 2**63 - 1), ("next_tokens", None), ("attention_mode", 2)])
def test_the_gradient_warns_of_what_it_does_not_read(name, usual, recwarn):
    (query, key, value, *ropes), indices = operands(), pick(visible(QUERIES, KEYS), 6, 9)
    saved = run(indices, query, key, value, *ropes, runner=call, return_softmax_lse=True)
    arguments = query, key, value, indices, query, *saved, SCALE, 1, *ropes, totals(QUERIES), totals(KEYS), "TND"
    call("npu_sparse_flash_attention_grad", *arguments, **{name: usual})
    assert not recwarn
    with pytest.warns(UserWarning, match=f"{name} has no effect"):
        call("npu_sparse_flash_attention_grad", *arguments, **{name: 1})
