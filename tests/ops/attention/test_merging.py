import pytest
import torch
from attention_formulas import TRIANGLE, arrange, assert_rounds_to, attention, operands, packed_attention, scores_of
from support import run_op, to_npu

import torch_npu


@pytest.mark.parametrize("update_type", [0, 1])
def test_attention_update(update_type):
    query, key, value = operands()
    parts = list(zip(key.split(3, 2), value.split(3, 2)))
    lse = [scores_of(query, keys).logsumexp(3).flatten().float() for keys, _ in parts]
    outs = [attention(query, *part).view(-1, 16).float() for part in parts]
    lse.append(torch.full_like(lse[0], torch.inf))  # what a device with no keys reports
    out, merged = run_op("npu_attention_update", lse, [*outs, torch.zeros_like(outs[0])], update_type)
    assert_rounds_to(out, attention(query, key, value).view(-1, 16))
    if update_type:
        assert_rounds_to(merged, scores_of(query, key).logsumexp(3).flatten())
    else:
        assert merged is None


@pytest.mark.parametrize(("refused", "twin"), [((17, 8), (16, 8)), ((2, 12), (2, 16))])
def test_attention_update_sizes(refused, twin):
    def merge(parts, size):
        return torch_npu.npu_attention_update([torch.zeros(3).npu()] * parts, [torch.ones(3, size).npu()] * parts, 0)[0]

    assert_rounds_to(merge(*twin), torch.ones(3, twin[1]))
    with pytest.raises(RuntimeError, match=r"\[npu_attention_update\.size\]"):
        merge(*refused)


def fused(*tensors, layout="SBH", **options):
    return torch_npu.npu_fusion_attention(*to_npu(tensors), 4, layout, **to_npu(options))[:3]


def test_a_ring_of_two_gives_the_whole_and_its_gradient():
    query, key, value = operands()
    exact = attention(query.requires_grad_(), key, value)
    queries, keys, values = (arrange(tensor.detach(), "SBH") for tensor in (query, key, value))
    parts = list(zip(keys.split(4), values.split(4)))
    out, maximum, total = run_op("npu_ring_attention_update", *fused(queries, *parts[0]), *fused(queries, *parts[1]))
    assert_rounds_to(out, arrange(exact, "SBH"))
    torch.testing.assert_close((maximum, total), [part.cpu() for part in fused(queries, keys, values)[1:]])

    dy, saved = torch.randn(exact.shape), to_npu({"attention_in": out, "softmax_max": maximum, "softmax_sum": total})
    calls = (to_npu((queries, *part, arrange(dy, "SBH"), 4, "SBH")) for part in parts)
    grad = sum(torch_npu.npu_fusion_attention_grad(*call, **saved)[0] for call in calls)
    assert_rounds_to(grad, arrange(torch.autograd.grad(exact, query, dy)[0], "SBH"))


def test_rows_that_saw_nothing_do_not_count():
    query, key, value = (arrange(tensor, "SBH") for tensor in operands(queries=7))
    blind = fused(query, key[:2], value[:2], atten_mask=TRIANGLE, sparse_mode=3)
    whole = fused(query, key, value)
    assert_rounds_to(torch_npu.npu_ring_attention_update(*blind, *whole)[0][:5], whole[0][:5].cpu())
    assert not torch_npu.npu_ring_attention_update(*blind, *blind)[0][:5].any()


@pytest.mark.parametrize("softmax_layout", ["", "TND"])
def test_a_packed_ring(softmax_layout):
    query, (key, value) = torch.randn(5, 4, 16), torch.randn(2, 8, 2, 16)
    options = {"layout": "TND", "actual_seq_qlen": [2, 5], "softmax_layout": softmax_layout}
    halves = [fused(query, key[start::2], value[start::2], actual_seq_kvlen=[2, 4], **options) for start in (0, 1)]
    layouts = {"input_layout": "TND", "input_softmax_layout": softmax_layout}
    ends = torch.tensor([0, 2, 5]).npu()
    out, *statistics = torch_npu.npu_ring_attention_update(*halves[0], *halves[1], actual_seq_qlen=ends, **layouts)
    assert_rounds_to(out, packed_attention(query, key, value, [2, 3], [4, 4]))
    torch.testing.assert_close(statistics, fused(query, key, value, actual_seq_kvlen=[4, 8], **options)[1:])
    with pytest.raises(RuntimeError, match="actual_seq_qlen must be given"):
        torch_npu.npu_ring_attention_update(*halves[0], *halves[1], **layouts)
