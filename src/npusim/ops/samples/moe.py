"""Samples of gating, routing and token permutation. Four tokens each choose two of four experts."""

import torch
from torch import Tensor

from npusim.ops.samples import Calls, call, floats, integers, listed, samples, scales


def _experts() -> Tensor:
    return listed([[2, 0], [0, 3], [2, 3], [0, 2]])


def _slots() -> Tensor:
    return listed([3, 0, 1, 6, 4, 7, 2, 5])


def _map() -> Tensor:
    return torch.zeros(4, 4, dtype=torch.bool).scatter(1, _experts().long(), True)


def _padded() -> Tensor:
    return listed([0, 1, 0, 1, 0, 2, 1, 2])


@samples("npu_moe_update_expert")
def _update_expert() -> Calls:
    table = listed([[2, 0, 4], [1, 1, 0], [1, 2, 0], [2, 3, 5]])
    yield call(_experts(), table, local_rank_id=1, world_size=2)
    pruning = {"expert_scales": scales(4, 2), "pruning_threshold": scales(2) / 2, "active_mask": torch.arange(4) < 3}
    yield call(_experts(), table, balance_mode=1, **pruning)


@samples("npu_moe_gating_top_k")
def _gating() -> Calls:
    yield call(floats(3, 16), 2, bias=floats(16), k_group=2, group_count=4, group_select_mode=1, norm_type=1)
    yield call(floats(3, 16), 2, input_ids=listed([0, 4, 1]), tid2eid=integers(5, 2, high=16), out_flag=True)


@samples("npu_moe_gating_top_k_backward")
def _gating_backward() -> Calls:
    yield call(scales(4, 4), floats(4, 2), _experts(), norm_type=1)


@samples("npu_moe_gating_top_k_softmax", "npu_moe_gating_top_k_softmax_v2")
def _gating_softmax() -> Calls:
    yield call(floats(4, 8), k=2, finished=torch.arange(4) == 1)
    yield call(floats(2, 3, 8), k=3)


@samples("npu_moe_gating_top_k_softmax_v2")
def _gating_softmax_v2() -> Calls:
    yield call(floats(4, 8), k=2, output_softmax=True)


@samples("atb::_npu_group_topk")
def _group_topk() -> Calls:
    yield call(floats(3, 16), 2, 4, 2)


@samples("atb::npu_fused_add_topk_div")
def _add_topk_div() -> Calls:
    mapping = {"mapping_num": listed([1, 2] * 4), "mapping_table": integers(8, 2, high=12)}
    yield call(floats(3, 8), floats(8), group_num=2, n=2, k=2, enable_expert_mapping=True, **mapping)


@samples("atb::npu_fused_add_topk_div.out")
def _add_topk_div_out() -> Calls:
    yield call(floats(3, 8), floats(8), group_num=2, k=2, y=torch.zeros(3, 2), indices=integers(3, 2, high=1))


@samples("npu_moe_init_routing")
def _init_routing() -> Calls:
    yield call(floats(4, 8), torch.arange(8).view(2, 4).T.int(), _experts(), 3)


@samples("npu_moe_init_routing_v2")
def _init_routing_v2() -> Calls:
    shared = {"x": floats(4, 8), "expert_idx": _experts(), "expert_num": 4, "expert_tokens_num_flag": True}
    yield call(**shared, scale=scales(4), active_num=6, expert_tokens_num_type=2)
    yield call(**shared, scale=scales(2, 8), quant_mode=1, active_expert_range=[1, 3], row_idx_type=1)
    yield call(**shared, scale=scales(1), offset=scales(1), quant_mode=0, drop_pad_mode=1, expert_capacity=2)


@samples("npu_moe_init_routing_v2", chip="950")
def _init_routing_narrow() -> Calls:
    for mode in (3, 9, 13):
        yield call(floats(4, 64), _experts(), expert_num=4, quant_mode=mode)


@samples("npu_moe_init_routing_quant")
def _init_routing_quant() -> Calls:
    yield call(floats(4, 8), _experts(), scale=scales(4, 8), expert_num=4)
    padded = {"drop_pad_mode": 1, "expert_capacity": 2, "expert_tokens_before_capacity_flag": True}
    yield call(floats(4, 8), _experts(), scale=scales(1), offset=scales(1), expert_num=4, quant_mode=0, **padded)


@samples("npu_moe_compute_expert_tokens")
def _expert_tokens() -> Calls:
    yield call(listed([0, 0, 2, 3]), 4)


@samples("npu_moe_finalize_routing")
def _finalize_routing() -> Calls:
    yield call(floats(8, 6), floats(4, 6), floats(4, 6), floats(4, 6), floats(4, 2), _slots(), _experts())
    yield call(floats(4, 2, 6), None, None, None, None, _slots() - 1, None, 3, 2)


@samples("npu_moe_re_routing")
def _re_routing() -> Calls:
    yield call(floats(6, 4), listed([[1, 2], [2, 1]]), per_token_scales=scales(6))


@samples("npu_moe_token_permute")
def _permute() -> Calls:
    yield call(floats(4, 6), _experts())
    yield call(floats(4, 6), listed([1, 0, 1, 2]), 3)


@samples("npu_moe_token_permute_grad")
def _permute_grad() -> Calls:
    yield call(floats(4, 6), floats(8, 6), _experts(), _slots())


@samples("npu_moe_token_permute_grad_v2")
def _permute_grad_v2() -> Calls:
    yield call(floats(8, 6), _slots(), 4, torch.float16, 2)


@samples("npu_moe_token_unpermute", "_npu_moe_token_unpermute")
def _unpermute() -> Calls:
    yield call(floats(8, 6), _slots(), floats(4, 2))
    yield call(floats(5, 6), _slots())


@samples("npu_moe_token_unpermute_grad")
def _unpermute_grad() -> Calls:
    yield call(floats(8, 6), floats(4, 6), _slots(), floats(4, 2))


@samples("npu_moe_token_unpermute_grad_v2")
def _unpermute_grad_v2() -> Calls:
    yield call(floats(4, 6), _slots(), 8, torch.float16, floats(4, 2), permuted_tokens=floats(8, 6))
    yield call(floats(8, 6), _slots(), 8, torch.float16)


@samples("npu_moe_token_permute_with_routing_map")
def _permute_by_map() -> Calls:
    for padded in (False, True):
        yield call(floats(4, 6), _map(), probs=floats(4, 4), num_out_tokens=8, drop_and_pad=padded)


@samples("npu_moe_token_permute_with_routing_map_grad")
def _permute_by_map_grad() -> Calls:
    yield call(floats(8, 6), floats(8), _slots(), _map(), 4, 4, False)
    yield call(floats(8, 6), floats(8), _padded(), _map(), 4, 4, True)


@samples("npu_moe_token_unpermute_with_routing_map", "_npu_moe_token_unpermute_with_routing_map")
def _unpermute_by_map() -> Calls:
    yield call(floats(8, 6), _slots(), [4, 6], probs=floats(4, 4), routing_map=_map())
    yield call(floats(8, 6), _padded(), [4, 6], probs=floats(4, 4), drop_and_pad=True)


@samples("npu_moe_token_unpermute_with_routing_map_grad")
def _unpermute_by_map_grad() -> Calls:
    yield call(floats(4, 6), _slots(), torch.arange(8).int() // 2, _map(), floats(8, 6), floats(4, 4), False, [4, 6])
    yield call(floats(4, 6), _slots(), _padded(), None, floats(8, 6), floats(4, 4), True, [4, 6])
