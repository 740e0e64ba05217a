import pytest
import torch
from formulas import assert_near, call, exact, half, ints, refused
from sparse_formulas import attend_to, index_scores, listed, padded, paged, pick, totals, visible
from support import run_op, to_npu

import torch_npu

QUERIES, KEYS = [4, 0, 3], [4, 2, 21]
RANGES = visible(QUERIES, KEYS)
PACKED = {
    "actual_seq_lengths_query": totals(QUERIES),
    "actual_seq_lengths_key": totals(KEYS),
    "layout_query": "TND",
    "layout_key": "TND",
    "sparse_count": 6,
}
SEQUENCES = {"actual_seq_qlen": totals(QUERIES).tolist(), "actual_seq_klen": totals(KEYS).tolist(), "layout": "TND"}


def operands(heads=8, size=128):
    return half(7, heads, size) / 4, half(27, 1, size) / 4, half(7, heads)


def best(scores, ranges):
    indices, values = torch.full((7, 1, 6), -1), torch.full((7, 1, 6), -torch.inf, dtype=torch.float64)
    for row, seen in enumerate(ranges):
        top = scores[row, seen].topk(min(6, len(seen)))
        values[row, 0, : len(seen)], indices[row, 0, : len(seen)] = top
    return indices, values


@pytest.mark.parametrize("mode", [0, 3])
def test_the_best_keys_come_in_order(mode):
    tensors = operands()
    found = run_op("npu_lightning_indexer", *tensors, **PACKED, sparse_mode=mode, return_value=True)
    assert_near(found, best(index_scores(*exact(tensors)), visible(QUERIES, KEYS, causal=mode == 3)))


def test_padded_queries_over_paged_keys():
    query, key, weights = operands()
    table, pages = paged(KEYS, key)
    arguments = padded(QUERIES, query), pages, padded(QUERIES, weights).float()
    options = {"actual_seq_lengths_query": ints(*QUERIES), "actual_seq_lengths_key": ints(*KEYS), "block_table": table}
    options |= {"layout_key": "PA_BSND", "sparse_count": 6}
    indices, values = run_op("npu_lightning_indexer", *arguments, **options)
    assert_near(indices, padded(QUERIES, best(index_scores(*exact((query, key, weights))), RANGES)[0] + 1) - 1)
    assert values.shape == (0,)
    with refused("npu_lightning_indexer.paged_values"):
        call("npu_lightning_indexer", *arguments, **options, return_value=True)
    with refused("npu_lightning_indexer.page_size"):
        call("npu_lightning_indexer", arguments[0], pages[:, :12], arguments[2], **options)


def test_gradient_of_the_scores():
    tensors, seed = operands(), half(7, 1, 6)
    ours, theirs = ([part.requires_grad_() for part in parts] for parts in (to_npu(tensors), exact(tensors)))
    indices, values = torch_npu.npu_lightning_indexer(*ours, **to_npu(PACKED), return_value=True)
    expected = torch.autograd.grad(best(index_scores(*theirs), RANGES)[1], theirs, seed.double())
    assert_near(torch.autograd.grad(values, ours, seed.npu()), expected)
    query, key, weights = tensors
    arguments = query, key, seed[:, 0], indices.cpu()[:, 0], weights, totals(QUERIES), totals(KEYS), "TND"
    assert_near(run_op("npu_lightning_indexer_grad", *arguments), expected)


def test_limits(use_chip):
    query, key, weights = operands(heads=4)
    call("npu_lightning_indexer", query, key, weights.float(), **PACKED | {"sparse_count": 3072})
    for tensors, options, rule in [
        (operands(size=64), {}, "size"),
        (operands(), {"sparse_count": 2049}, "count"),
        ((query, key, weights.bfloat16()), {}, "same_dtype"),
    ]:
        with refused(f"npu_lightning_indexer.{rule}"):
            call("npu_lightning_indexer", *tensors, **PACKED | options)
    use_chip("Ascend950")
    with refused("npu_lightning_indexer.heads"):
        call("npu_lightning_indexer", query, key, weights, **PACKED)
    query, key, weights = operands()
    call("npu_lightning_indexer", query, key, weights, **PACKED)
    with refused("npu_lightning_indexer.half_weights"):
        call("npu_lightning_indexer", query, key, weights.float(), **PACKED)


def test_quantised_indexer():
    query, key = (torch.randint(-128, 128, (*shape, 128), dtype=torch.int8) for shape in ((7, 8), (27, 1)))
    weights, query_scale, key_scale = half(7, 8), torch.rand(7, 8).half(), torch.rand(27, 1).half()
    scores = index_scores(
        query * query_scale.double()[..., None], key * key_scale.double()[..., None], weights.double()
    )
    found = run_op("npu_quant_lightning_indexer", query, key, weights, query_scale, key_scale, 0, 0, **PACKED)
    assert_near(found, best(scores, RANGES)[0])
    with refused("npu_quant_lightning_indexer.factor_dtypes"):
        call("npu_quant_lightning_indexer", query, key, weights, query_scale.float(), key_scale, 0, 0, **PACKED)


def divergence(index_operands, query, key, lists, sinks=None):
    """The gradients and loss, and the attention's maximum and sum."""
    leaves = [part.requires_grad_() for part in exact(index_operands)]
    one_hot = torch.eye(27).double()[:, None].expand(-1, key.shape[1], -1)
    weights, *statistics = attend_to(*exact((query, key)), one_hot, [row * key.shape[1] for row in lists], 0.05, sinks)
    loss = 0
    for target, scores, (keys,) in zip(weights.sum(1), index_scores(*leaves), lists):
        loss = loss + torch.kl_div(scores[keys].log_softmax(0), target[keys] / target.sum()).sum()
    return (*torch.autograd.grad(loss, leaves), loss[None]), [part.float() for part in statistics]


@pytest.mark.parametrize("with_sinks", [False, True])
def test_sparse_loss(with_sinks, use_chip):
    index, query, key, indices = operands(), half(7, 32, 576), half(27, 1, 576), pick(RANGES, 5, 1024)
    sinks = torch.randn(32) if with_sinks else None
    expected, (maximum, total) = divergence(index, query, key, listed(indices, RANGES), exact(sinks))
    arguments = [query[..., :512], key[..., :512], *index, indices, maximum[None], total[None], 0.05]
    options = SEQUENCES | {"query_rope": query[..., 512:], "key_rope": key[..., 512:], "sinks": sinks}
    if with_sinks:
        with refused("npu_sparse_lightning_indexer_grad_kl_loss.sinks"):
            call("npu_sparse_lightning_indexer_grad_kl_loss", *arguments, **options)
        use_chip("Ascend950")
    assert_near(run_op("npu_sparse_lightning_indexer_grad_kl_loss", *arguments, **options), expected)
    if not with_sinks:
        arguments[5] = indices[..., :8]
        with refused("npu_sparse_lightning_indexer_grad_kl_loss.size"):
            call("npu_sparse_lightning_indexer_grad_kl_loss", *arguments, **options)


def test_dense_statistics_and_loss():
    index, query, key = operands(), half(7, 32, 128), half(27, 32, 128)
    rows = [scores[seen] for scores, seen in zip(index_scores(*exact(index)), RANGES)]
    saved = run_op("npu_dense_lightning_indexer_softmax_lse", *index, **SEQUENCES)
    assert_near(saved, torch.tensor([(row.max(), (row - row.max()).exp().sum()) for row in rows]).T[:, None].unbind())
    expected, statistics = divergence(index, query, key, [[list(seen)] for seen in RANGES])
    arguments = *index, *(part.T[..., None] for part in statistics), *saved, 0.05
    assert_near(run_op("npu_dense_lightning_indexer_grad_kl_loss", query, key, *arguments, **SEQUENCES), expected)
    with refused("npu_dense_lightning_indexer_grad_kl_loss.size"):
        call("npu_dense_lightning_indexer_grad_kl_loss", query[..., :64], key[..., :64], *arguments, **SEQUENCES)
    with refused("npu_dense_lightning_indexer_softmax_lse.size"):
        call("npu_dense_lightning_indexer_softmax_lse", *operands(heads=4), **SEQUENCES)


def test_the_gradient_takes_no_window():
    query, key, weights = operands()
    arguments = query, key, half(7, 6), pick(RANGES, 2, 6), weights, totals(QUERIES), totals(KEYS), "TND"
    call("npu_lightning_indexer_grad", *arguments, pre_tokens=2**63 - 1)
    with pytest.raises(NotImplementedError, match="pre_tokens"):
        call("npu_lightning_indexer_grad", *arguments, pre_tokens=2)


def test_the_statistics_are_causal_only_by_rule(request):
    index, name = operands(), "npu_dense_lightning_indexer_softmax_lse"
    with refused("npu_dense_lightning_indexer_grad_kl_loss.sparse_mode"):
        call(name, *index, **SEQUENCES, sparse_mode=0)
    request.getfixturevalue("rules_off")
    rows = zip(index_scores(*exact(index)), visible(QUERIES, KEYS, causal=False))
    assert_near(
        call(name, *index, **SEQUENCES, sparse_mode=0)[0][0], torch.stack([row[seen].max() for row, seen in rows])
    )


@pytest.mark.parametrize("options", [{"pre_tokens": 2}, {"actual_seq_klen": [20]}])
def test_the_statistics_warn_of_what_they_do_not_read(options, recwarn):
    index = [part[None] for part in operands()]
    plain = call("npu_dense_lightning_indexer_softmax_lse", *index)
    assert not recwarn
    with pytest.warns(UserWarning, match=f"{next(iter(options))} has no effect"):
        assert_near(call("npu_dense_lightning_indexer_softmax_lse", *index, **options), plain)
