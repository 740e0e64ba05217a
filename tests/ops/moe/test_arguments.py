"""No index out of range, and no argument that a mode leaves unread, passes in silence."""

import warnings

import pytest
import torch
from formulas import call, half, ints, refused

from npusim.rules import notices

ROWS, TOKENS, PROBS = half(4, 8), half(2, 8), half(2, 2).abs() + 1
MAP = torch.ones(2, 2, dtype=torch.bool)
EXPERTS = ints([0, 1], [1, 0])


def slots(last):
    return ints(0, 1, 2, last)


def finalize(rows, places, mode=0, bias=None, experts=None, k=1):
    return call("npu_moe_finalize_routing", rows, None, None, bias, PROBS, places, experts, mode, k)


def route(experts=EXPERTS, name="npu_moe_init_routing_v2", **options):
    return call(name, TOKENS, experts, expert_num=2, **options)


def unpermute_by_map_grad(places, padded, shape=(2, 8)):
    name = "npu_moe_token_unpermute_with_routing_map_grad"
    return call(name, TOKENS, places, ints(0, 0, 1, 1), MAP, ROWS, PROBS, padded, list(shape))


# the argument, a call with one index chosen, and the least and greatest that it takes
INDICES = [
    ("sorted_indices", lambda i: call("npu_moe_token_unpermute", ROWS, slots(i), PROBS), -1, 3),
    ("sorted_indices", lambda i: call("npu_moe_token_unpermute", ROWS[:2], slots(i)), -1, 3),
    ("sorted_indices", lambda i: call("npu_moe_token_unpermute", half(6, 8), slots(i)), -1, 5),
    ("sorted_indices", lambda i: call("npu_moe_token_unpermute_grad", ROWS, TOKENS, slots(i), PROBS), -1, 3),
    ("sorted_indices", lambda i: call("npu_moe_token_permute_grad", TOKENS, ROWS, EXPERTS, slots(i)), -1, 3),
    ("sorted_indices", lambda i: call("npu_moe_token_unpermute_with_routing_map", ROWS, slots(i), [2, 8]), 0, 3),
    (
        "sorted_indices",
        lambda i: call("npu_moe_token_permute_with_routing_map_grad", ROWS, None, slots(i), MAP, 2, 2, False),
        0,
        3,
    ),
    ("out_index", lambda i: unpermute_by_map_grad(slots(i), False), 0, 3),
    ("out_index", lambda i: unpermute_by_map_grad(slots(i), True), 0, 3),
    ("expanded_src_to_dst_row", lambda i: finalize(ROWS, slots(i)), -1, 3),
    ("expanded_src_to_dst_row", lambda i: finalize(half(3, 1, 8), slots(i), 1), -1, 2),
    ("export_for_source_row", lambda i: finalize(ROWS, slots(3), 0, half(2, 8), ints([0, 1], [1, i])), 0, 2),
]


@pytest.mark.parametrize(("name", "run", "least", "most"), INDICES)
def test_an_index_out_of_range_is_refused(name, run, least, most):
    run(least)
    run(most)
    for index in (least - 1, most + 1, 1000):
        with refused(f"{name} must lie in [{least}, {most + 1})"):
            run(index)


def test_a_choice_with_no_weight_may_have_any_index():
    assert call("npu_moe_token_unpermute", torch.ones(1, 1), ints(0, 1000), torch.tensor([[2.0, 0]])).item() == 2


def test_other_bad_values():
    unknown = ints([0, 1], [1, 1 << 30])
    assert route(unknown, "npu_moe_init_routing_quant")[1].tolist() == [0, 1, 2, 3]
    with refused("expert_idx must lie in [-1, 2)"):
        route(unknown, "npu_moe_init_routing_quant", scale=torch.ones(2, 8))
    with refused("is not sorted"):
        call("npu_moe_compute_expert_tokens", ints(1, 0), 2)
    with refused("holds a negative count"):
        call("npu_moe_re_routing", TOKENS, ints([3, -1]))
    with refused("by restore_shape, must have shape [3, 8]"):
        unpermute_by_map_grad(slots(3), False, (3, 8))
    with refused("mapping_num has no use without enable_expert_mapping"):
        call("atb::npu_fused_add_topk_div", TOKENS, half(8), mapping_num=ints(*[1] * 8))


def gate_by_table(**options):
    return call("npu_moe_gating_top_k", TOKENS, 2, input_ids=ints(0, 1), tid2eid=EXPERTS, **options)


def sample(**options):
    return call("npu_top_k_top_p_sample", TOKENS, ints(2, 2), PROBS[0], half(2, 8).float(), **options)


def update(**options):
    return call("npu_moe_update_expert", EXPERTS, ints([1, 0], [1, 1]), balance_mode=1, **options)


# what the warning says, a call with one value chosen, a value that is silent and one that is not
WARNINGS = [
    ("moe.expert_range", lambda i: route(ints([0, 1], [1, i])), 2, 3),
    ("moe.expert_range", lambda i: route(ints([0, 1], [1, i])), -1, -2),
    ("moe.expert_range", lambda i: call("npu_moe_compute_expert_tokens", ints(0, i), 2), 2, 3),
    ("expert_capacity has no", lambda value: route(expert_capacity=value), 0, 1),
    ("expert_capacity has no", lambda value: route(name="npu_moe_init_routing_quant", expert_capacity=value), 0, 1),
    ("active_num has no", lambda value: route(drop_pad_mode=1, expert_capacity=1, active_num=value), 0, 1),
    ("offset has no", lambda value: route(offset=value), None, torch.ones(1)),
    ("offset has no", lambda value: route(offset=value, quant_mode=1), None, torch.ones(1)),
    ("k has no", lambda value: finalize(ROWS, slots(3), k=value), 2, 3),
    (
        "restore_shape has no",
        lambda value: call("npu_moe_token_unpermute", ROWS, slots(3), None, False, value),
        None,
        [4],
    ),
    ("bias has no", lambda value: gate_by_table(bias=value), None, half(8)),
    ("k_group has no", lambda value: gate_by_table(group_count=value), 1, 2),
    (
        "scale has no",
        lambda value: call("atb::npu_fused_add_topk_div", TOKENS, half(8), is_norm=value, scale=2),
        True,
        False,
    ),
    (
        "output_softmax has no",
        lambda value: call("npu_moe_gating_top_k_softmax_v2", TOKENS, renorm=value, output_softmax=True),
        0,
        1,
    ),
    ("world_size has no", lambda value: update(world_size=value), -1, 2),
    ("q has no", lambda value: sample(post_sample=value), "qSample", "None"),
]


@pytest.mark.parametrize(("phrase", "run", "silent", "noticed"), WARNINGS)
def test_what_the_chip_lets_pass_gets_a_warning(phrase, run, silent, noticed):
    notices._warned.clear()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        run(silent)
    with pytest.warns(UserWarning, match=phrase):
        run(noticed)
