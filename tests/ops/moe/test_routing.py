import pytest
import torch
from formulas import assert_near, call, half, ints, refused
from quant_formulas import E4M3, E5M2, float4_values, int4_values, int8, mx_factors, per_token, same
from support import run_op, to_npu

import torch_npu

EXPERTS = ints([2, 0], [0, 3], [2, 3], [0, 2])  # nobody chooses expert 1
TOKENS = [0, 1, 3, 0, 2, 3, 1, 2]
SLOTS = [3, 0, 1, 6, 4, 7, 2, 5]
COUNTED = {"expert_num": 4, "expert_tokens_num_flag": True}


def route(x, experts=EXPERTS, **options):
    return run_op("npu_moe_init_routing_v2", x, experts, **COUNTED | options)


@pytest.mark.parametrize(
    ("kind", "counts"), [(0, [3, 3, 6, 8]), (1, [3, 0, 3, 2]), (2, [[0, 3], [2, 3], [3, 2], [0, 0]])]
)
def test_rows_are_sorted_by_expert(kind, counts):
    x, scale = half(4, 8), torch.rand(4)
    found = route(x, scale=scale, expert_tokens_num_type=kind)
    same(found, (x[TOKENS], ints(*SLOTS), torch.tensor(counts), scale[TOKENS]))


def test_row_idx_type_1_gives_the_choice_in_each_row():
    assert route(half(4, 8), row_idx_type=1)[1].tolist() == [1, 2, 6, 0, 4, 7, 3, 5]


def test_many_tokens():
    x, experts = half(700, 2), torch.randint(300, (700, 2)).int()
    order = sorted(range(1400), key=experts.flatten().tolist().__getitem__)
    rows, found, *_ = call("npu_moe_init_routing_v2", x, experts, expert_num=300, row_idx_type=1)
    assert found.tolist() == order
    same(rows, x[torch.tensor(order) // 2])


def test_only_active_experts_get_rows():
    x = half(4, 8)
    rows, slots, counts, _ = route(x, active_expert_range=[1, 3], expert_tokens_num_type=1)
    same(rows[:3], x[[0, 2, 3]])
    assert not rows[3:].any()
    assert (slots.tolist(), counts.tolist()) == ([0, -1, -1, -1, 1, -1, -1, 2], [0, 3])


def test_active_num_cuts_the_rows():
    x = half(4, 8)
    same(route(x, active_num=5)[0], x[TOKENS[:5]])


def test_capacity_drops_and_pads():
    x = half(4, 8)
    rows, slots, counts, _ = route(x, drop_pad_mode=1, expert_capacity=2, expert_tokens_num_type=1)
    same(rows, torch.stack((x[[0, 1]], torch.zeros_like(x[:2]), x[[0, 2]], x[[1, 2]])))
    assert (slots.tolist(), counts.tolist()) == ([4, 0, 1, 6, 5, 7, -1, -1], [3, 0, 3, 2])


def test_no_tokens():
    rows, slots, counts, _ = route(half(0, 8), EXPERTS[:0])
    assert (rows.shape, slots.shape, counts.tolist()) == ((0, 8), (0,), [0] * 4)


def test_the_310p_counts_in_int32(use_chip):
    use_chip("310P")
    same(route(half(4, 8))[2], ints(3, 3, 6, 8))


def test_int8_rows():
    x, smooth = half(4, 8), torch.rand(4, 8)
    rows, _, _, scales = route(x, scale=smooth, quant_mode=1)
    per_token(rows, scales, x[TOKENS] * smooth[[0, 0, 0, 2, 2, 2, 3, 3]])
    x = (x * 8).round()
    static = route(x, scale=torch.tensor([8.0]), offset=torch.tensor([3.0]), quant_mode=0)
    same(static[0], int8(x[TOKENS] * 8 + 3))


def test_int4_rows(use_chip):
    use_chip("950")
    x = half(4, 8)
    rows, _, _, scales = route(x, quant_mode=13)
    per_token(int4_values(rows), scales, x[TOKENS], highest=7)


@pytest.mark.parametrize(
    ("mode", "dtype"), [(2, E5M2), (3, E4M3), (4, E5M2), (5, E4M3), (11, E5M2), (12, E4M3), (15, E4M3), (17, E4M3)]
)
def test_float8_rows_stand_for_the_tokens(use_chip, mode, dtype):
    use_chip("950")
    x = torch.randn(4, 256).bfloat16()
    rows, _, _, scales = route(x, quant_mode=mode)
    if scales.dtype == torch.float32:
        factors = scales.flatten(1).repeat_interleave(128, 1)
        assert mode in (11, 12) or (factors.log2() % 1 == 0).all()
    else:
        factors = mx_factors(scales.view(8, 4, 2), 256)
    assert rows.dtype == dtype
    assert rows.float().abs().amax(1).min() >= torch.finfo(dtype).max / 2
    torch.testing.assert_close(rows.double() * factors, x[TOKENS].double(), rtol=torch.finfo(dtype).eps / 2, atol=1e-4)


def test_float4_and_hifloat8_rows(use_chip):
    use_chip("950")
    x = torch.tensor([6.0, -1.5, 0.5, 0]).repeat(4, 16).half() * torch.tensor([[1], [2], [4], [0.25]]).half()
    rows, _, _, scales = route(x, quant_mode=9)
    same(float4_values(rows) * mx_factors(scales, 64), x[TOKENS].double())
    for mode, scale in ((6, None), (7, torch.ones(1))):
        codes = route(x, quant_mode=mode, scale=scale)[0].npu()
        same(torch_npu.npu_dtype_cast(codes, torch.float16, input_dtype=torch_npu.hifloat8).cpu(), x[TOKENS])


@pytest.mark.parametrize(
    ("options", "phrase"),
    [
        ({"active_expert_range": [2, 5]}, "active_expert_range must be"),
        ({"drop_pad_mode": 1, "expert_capacity": 5}, "expert_capacity must be from 1 to 4"),
        ({"quant_mode": 0}, "scale must be given with quant_mode=0"),
        ({"quant_mode": 10}, "quant_mode must be one of"),
        ({"quant_mode": 3}, "not supported on this chip"),
    ],
)
def test_bad_routing(options, phrase):
    with refused(phrase):
        call("npu_moe_init_routing_v2", half(4, 8), EXPERTS, **COUNTED | options)


def test_init_routing_quant():
    x = half(4, 8)
    found = run_op("npu_moe_init_routing_quant", x, EXPERTS, expert_num=4, expert_tokens_num_mode=1)
    per_token(found[0], found[4], x[TOKENS])
    assert (found[1].tolist(), found[2].tolist()) == (SLOTS, [3, 3, 6, 8])
    padded = {"drop_pad_mode": 1, "expert_capacity": 2, "expert_tokens_before_capacity_flag": True}
    found = run_op("npu_moe_init_routing_quant", x, EXPERTS, expert_num=4, **padded)
    per_token(found[0][3], found[4][6:], x[[1, 2]])
    assert found[3].tolist() == [3, 0, 3, 2]


def test_an_inference_layer_from_gate_to_sum():
    x, logits, weight = half(5, 8), half(5, 4), half(4, 8, 8)
    tokens, gate, matrices = to_npu((x, logits, weight))
    scales, experts, numbers = torch_npu.npu_moe_gating_top_k_softmax(gate, None, 2)
    rows, slots, ordered = torch_npu.npu_moe_init_routing(tokens, numbers, experts, 5)
    ends = torch_npu.npu_moe_compute_expert_tokens(ordered, 4).long()
    (rows,) = torch_npu.npu_grouped_matmul([rows], [matrices], group_list=ends, split_item=2, group_type=0)
    found = torch_npu.npu_moe_finalize_routing(rows, tokens, None, None, scales, slots, experts)
    shares, chosen = logits.double().softmax(1).topk(2)
    assert_near(found, x + torch.einsum("tk,th,tkhn->tn", shares, x.double(), weight.double()[chosen]))


def test_first_routing_numbers_choices_by_rank():
    x, numbers = half(4, 8), torch.arange(8).view(2, 4).T.int()
    rows, slots, experts = run_op("npu_moe_init_routing", x, numbers, EXPERTS, 3)
    same(rows, x[TOKENS[:6]])
    assert slots.tolist() == SLOTS[::2] + SLOTS[1::2]
    same(run_op("npu_moe_compute_expert_tokens", experts, 5), ints(3, 3, 6, 8, 8))


@pytest.mark.parametrize("mode", range(4))
def test_finalize_routing(mode):
    rows, first, second, bias, scales = half(8, 8), half(4, 8), half(4, 8), half(4, 8), half(4, 2)
    slots = ints(*SLOTS).view(4, 2)
    if mode % 2:
        slots[3, 1] = -1
    expected = first.double() + second
    for token, choice in torch.cartesian_prod(torch.arange(4), torch.arange(2)).tolist():
        slot = slots[token, choice]
        expected[token] += scales[token, choice] * (rows[slot].double() * (slot >= 0) + bias[EXPERTS[token, choice]])
    stored, listed = rows.view(4, 2, 8) if mode % 2 else rows, slots if mode >= 2 else slots.T
    found = run_op("npu_moe_finalize_routing", stored, first, second, bias, scales, listed.flatten(), EXPERTS, mode)
    assert_near(found, expected)


def test_re_routing():
    tokens, scales, counts = half(6, 4), torch.rand(6), ints([1, 2], [2, 1])
    order = [0, 3, 4, 1, 2, 5]
    found = run_op("npu_moe_re_routing", tokens, counts, per_token_scales=scales)
    same(found, (tokens[order], scales[order], ints(*order), ints(3, 3)))
    same(call("npu_moe_re_routing", tokens, counts, expert_token_num_type=0)[3], ints(3, 6))
    with pytest.warns(UserWarning, match=r"npu_moe_re_routing\.total"):
        call("npu_moe_re_routing", tokens[:5], counts)
