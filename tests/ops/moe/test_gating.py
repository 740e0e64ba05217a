import pytest
import torch
import torch.nn.functional as F
from formulas import assert_near, call, check_gradients, half, ints, refused
from quant_formulas import same
from support import run_op, to_npu

import torch_npu


def ranking(scores, k):
    return sorted(range(len(scores)), key=lambda place: -scores[place])[:k]


def choose(scores, k, groups=1, kept=1, members=1):
    """The best experts of the best groups, a token at a time."""
    chosen = []
    for row in scores.tolist():
        size = len(row) // groups
        worth = [sum(sorted(row[g * size : (g + 1) * size])[-members:]) for g in range(groups)]
        allowed = ranking(worth, kept)
        chosen.append(ranking([s if e // size in allowed else -torch.inf for e, s in enumerate(row)], k))
    return torch.tensor(chosen)


def shares(weights):
    return weights / weights.sum(-1, keepdim=True)


SCORES = [lambda x: x.softmax(-1), torch.sigmoid, lambda x: F.softplus(x).sqrt()]


@pytest.mark.parametrize("tokens", [3, 70])
@pytest.mark.parametrize(("norm_type", "renorm", "mode"), [(0, 0, 0), (0, 1, 1), (1, 0, 1), (2, 0, 0)])
def test_grouped_gating(tokens, norm_type, renorm, mode):
    x, bias = torch.randn(tokens, 32), torch.randn(32) / 4
    options = {"k_group": 2, "group_count": 4, "group_select_mode": mode, "renorm": renorm, "norm_type": norm_type}
    found = run_op("npu_moe_gating_top_k", x, 5, bias=bias, out_flag=True, routed_scaling_factor=2.5, **options)
    scores = SCORES[norm_type](x.double())
    experts = choose(scores + bias, 5, 4, 2, mode + 1)
    weights = scores.gather(1, experts)
    assert_near(found, (2.5 * (shares(weights) if norm_type or renorm else weights), experts, scores))


def test_gating_by_table():
    x, table, ids = half(3, 8), torch.tensor([[7, 0], [2, 3]]), torch.tensor([1, 0, 1])
    weights, experts, scores = run_op("npu_moe_gating_top_k", x, 2, input_ids=ids, tid2eid=table, norm_type=1)
    assert_near((weights, experts), (shares(x.double().sigmoid().gather(1, table[ids])), table[ids]))
    assert not scores.any()
    with refused("input_ids must lie in [0, 2)"):
        call("npu_moe_gating_top_k", x, 2, input_ids=ids + 1, tid2eid=table)


@pytest.mark.parametrize(("chip", "norm_type", "renorm"), [("910B", 1, 0), ("950", 0, 0), ("950", 0, 1)])
def test_gating_gradient(use_chip, chip, norm_type, renorm):
    def formula(x):
        weights = SCORES[norm_type](x).topk(3).values
        return 2 * (shares(weights) if norm_type or renorm else weights)

    use_chip(chip)
    options = {"norm_type": norm_type, "renorm": renorm, "out_flag": True, "routed_scaling_factor": 2.0}
    check_gradients(lambda x: torch_npu.npu_moe_gating_top_k(x, 3, **options)[0], formula, torch.randn(4, 8))


def test_gating_backward_operator():
    x, grad = torch.randn(2, 4, requires_grad=True), torch.randn(2, 2)
    experts = ints([3, 1], [0, 2])
    found = run_op("npu_moe_gating_top_k_backward", x.detach().sigmoid(), grad, experts, norm_type=1)
    assert_near(found, torch.autograd.grad(shares(x.sigmoid().gather(1, experts.long())), x, grad))


@pytest.mark.parametrize("tokens", [2, 200])
def test_ties_go_to_the_lower_expert(tokens):
    x = torch.randint(3, (tokens, 16)).half()
    x[0, 2:] = -torch.inf
    for renorm in (0, 1):
        same(call("npu_moe_gating_top_k_softmax_v2", x, k=4, renorm=renorm)[1], choose(x, 4).int())


def test_softmax_gating():
    x, finished = half(2, 3, 8), torch.tensor([[0, 1, 0], [0, 0, 1]]).bool()
    weights, experts = x.double().softmax(-1).topk(2)
    numbers = torch.stack((torch.arange(6), torch.arange(6, 12)), 1).view(2, 3, 2)
    found = run_op("npu_moe_gating_top_k_softmax", x, finished, 2)
    assert_near(found, (weights, experts.masked_fill(finished[..., None], 8), numbers))


def test_softmax_gating_v2():
    x = torch.randn(4, 8)
    found = run_op("npu_moe_gating_top_k_softmax_v2", x, k=3, output_softmax=True)
    assert_near(found, (*x.softmax(-1).topk(3), x.softmax(-1)))
    assert_near(run_op("npu_moe_gating_top_k_softmax_v2", x, k=3, renorm=1)[0], shares(x.softmax(-1).topk(3).values))
    with refused("k should be in [0, 8]"):
        call("npu_moe_gating_top_k_softmax_v2", x, k=9)


def test_group_topk_zeroes_the_other_groups():
    scores = torch.tensor([[5.0, 0, 3, 3, 1, 1]]).half()
    for members, expected in ((1, [5, 0, 0, 0, 0, 0]), (2, [0, 0, 3, 3, 0, 0])):
        changed = scores.npu()
        torch_npu._npu_group_topk(changed, k=1, group_num=3, n=members)
        assert changed.tolist() == [expected]


def test_fused_add_topk_div():
    x, bias = torch.randn(4, 16), torch.rand(16)
    options = {"group_num": 4, "group_topk": 2, "n": 2, "k": 3, "scale": 2.0}
    experts = choose(x.sigmoid() + bias, 3, 4, 2, 2)
    weights = 2 * shares(x.sigmoid().gather(1, experts))
    assert_near(run_op("atb::npu_fused_add_topk_div", x, bias, **options), (weights, experts))

    outs = to_npu({"y": torch.empty(4, 3), "indices": torch.empty(4, 3, dtype=torch.int32)})
    mapping = to_npu({"mapping_num": torch.full((16,), 2).int(), "mapping_table": torch.arange(32).view(16, 2).int()})
    torch.ops.atb.npu_fused_add_topk_div(x.npu(), bias.npu(), enable_expert_mapping=True, **options, **mapping, **outs)
    assert_near(outs, (weights, 2 * experts + torch.tensor([[0], [1], [0], [1]])))


def test_update_expert():
    table, chosen = ints([2, 10, 11], [1, 20, 0]), ints([0, 1], [0, 1], [1, 0])
    by_rank = run_op("npu_moe_update_expert", chosen, table, local_rank_id=2, world_size=4)
    assert by_rank[0].tolist() == [[11, 20], [11, 20], [20, 11]]
    pruning = {
        "expert_scales": torch.tensor([[0.9, 0.1], [0.6, 0.4], [0.5, 0.5]]),
        "pruning_threshold": torch.tensor([0.0, 0.3]),
        "active_mask": torch.tensor([True, True, False]),
    }
    experts, kept = run_op("npu_moe_update_expert", chosen, table, balance_mode=1, **pruning)
    assert experts.tolist() == [[10, 20], [11, 20], [20, 10]]
    assert kept.tolist() == [[True, False], [True, True], [False, False]]
