import pytest
import torch
from formulas import call, ints, refused
from quant_formulas import same
from support import run_op, to_npu

import torch_npu

PROBS = torch.tensor([0.1, 0.4, 0.05, 0.3, 0.15])
LOGITS = PROBS.log()[None]


def only(*tokens):
    return LOGITS.where(torch.isin(torch.arange(5), torch.tensor(tokens)), -torch.inf)


@pytest.mark.parametrize(
    ("p", "k", "kept"),
    [(None, 2, (1, 3)), (0.8, None, (1, 3, 4)), (0.8, 3, (1, 3)), (0.0, None, (1,)), (1.0, 5, range(5))],
)
def test_filter(p, k, kept):
    settings = (None if p is None else torch.tensor([p]), None if k is None else ints(k))
    same(run_op("npu_top_k_top_p", LOGITS, *settings), only(*kept))


def test_each_row_has_its_own_filter():
    found = call("npu_top_k_top_p", LOGITS.repeat(2, 1), torch.tensor([1.0, 0.8]), ints(4, 3))
    same(found, torch.cat((only(0, 1, 3, 4), only(1, 3))))
    with refused("k must lie in [1, 6)"):
        call("npu_top_k_top_p", LOGITS, None, ints(0))


def sample(k, p, logits=LOGITS, run=run_op, **options):
    rows = len(logits)
    return run("npu_top_k_top_p_sample", logits, ints(k).repeat(rows), torch.full((rows,), p), **options)


@pytest.mark.parametrize(
    ("k", "p", "least", "kept"),
    [(0, 1.0, 0.0, range(5)), (3, 1.0, 0.0, (1, 3, 4)), (0, 0.6, 0.0, (1, 3)), (0, 1.0, 0.3, (1, 3, 4))],
)
def test_sampling_filters(k, p, least, kept):
    same(sample(k, p, is_need_logits=True, min_ps=torch.tensor([least])), (torch.tensor([1]), only(*kept)))


def test_noise_meets_the_candidates_in_descending_order():
    noise = torch.tensor([[1, 1, 0.1, 1e-6, 1]])
    assert sample(3, 1.0, q=noise)[0].item() == 4
    assert sample(3, 1.0, q=noise, post_sample="None")[0].item() == 1


def test_multinomial_sampling_follows_the_probabilities():
    picks = sample(2, 1.0, LOGITS.repeat(4000, 1), call, post_sample="multiNomial")[0]
    torch.testing.assert_close(picks.bincount(minlength=5) / 4000, only(1, 3)[0].softmax(0), rtol=0.06, atol=0)


def test_exponential_numbers():
    def draw(seed):
        generator = torch.Generator("npu").manual_seed(seed)
        return torch_npu.npu_sim_exponential_(torch.empty(20_000).npu(), 4.0, generator=generator).cpu()

    values = draw(1)
    assert values.min() > 0
    assert (values.mean().item(), values.std().item()) == pytest.approx((0.25, 0.25), rel=0.05)
    assert torch.equal(values, draw(1)) and not torch.equal(values, draw(2))
    with refused("expects lambd > 0.0"):
        call("npu_sim_exponential_", values, 0.0)


def advance(state, sampled, table, *sizes, **options):
    tokens, *rest = to_npu([torch.tensor(values) for values in state])
    arguments = (tokens, torch.tensor(sampled).npu(), *rest, torch.tensor(table).npu(), *sizes)
    run_op("npu_advance_step_flashattn", *(a.clone() if torch.is_tensor(a) else a for a in arguments), **options)
    torch_npu.npu_advance_step_flashattn(*arguments, **to_npu(options))
    return [tensor.tolist() for tensor in (tokens, *rest)]


def test_advance_step():
    state = [[9, 9, 9], [2, 4, 9], [3, 5, 9], [9, 9, 9]]
    found = advance(state, [[70], [80]], [[0, 1], [2, 3], [4, 5]], 3, 2, 4)
    assert found == [[70, 80, 0], [3, 5, 0], [4, 6, 9], [3, 13, -1]]


def test_advance_step_with_drafts():
    state = [[9] * 4, [0, 1, 2, 3], [9] * 4, [9] * 4]
    drafts = {"spec_token": torch.tensor([[11], [22]]), "accepted_num": torch.tensor([0, 1])}
    found = advance(state, [[70, -1], [80, 81]], [[5, 1], [2, 7]], 2, 2, 4, **drafts)
    assert found == [[70, 11, 81, 22], [1, 2, 4, 5], [2, 3, 5, 6], [21, 22, 28, 29]]
