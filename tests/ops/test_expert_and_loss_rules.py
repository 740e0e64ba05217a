"""Each rule of the expert, product, loss and sampling operators refuses one call, and accepts its near twin."""

import pytest
import torch
from formulas import call, ones, refused

i8, i32, i64, u8 = ones(torch.int8), ones(torch.int32), ones(torch.int64), ones(torch.uint8)
f16, bf16, f32 = ones(torch.float16), ones(torch.bfloat16), ones(torch.float32)


def groups(count):
    return {"weight": [f16(count, 4, 2)], "group_list": i64(count)}


def lists(count):
    return {"x": [f16(1, 2)] * count, "weight": [f16(2, 2)] * count, "group_type": -1}


GMM = {"x": [f16(2, 4)], **groups(1), "split_item": 2, "group_type": 0}
GMM16 = GMM | {"weight": [f16(1, 4, 16)]}
GMM32 = GMM | {"x": [f32(2, 4)], "weight": [f32(1, 4, 2)]}
GMM8 = GMM | {"x": [i8(2, 4)], "weight": [i8(1, 4, 2)], "scale": [f32(1, 2)], "output_dtype": torch.float16}
ADD = {"input": f32(4, 2), "x": f16(2, 4), "weight": f16(2, 2), "group_list": i64(1)}
SWIGLU = {"x": i8(1, 2), "weight": [i8(1, 2, 10240)], "weight_scale": [f32(1, 1)], "x_scale": f32(1)}
DEQUANT = {"x": f16(1, 16), "quantized_weight": i8(1, 16, 16), "weight_scale": f32(1, 16), "group_list": i64(1)}
FFN = {"x": f16(1, 2), "weight1": f16(2, 4), "weight2": f16(4, 2), "activation": "relu"}
BFLOAT_FFN = FFN | {"x": bf16(1, 2), "weight1": bf16(2, 4), "weight2": bf16(4, 2)}
FUSED = {"x1": f32(2, 2), "x2": f32(2, 2)}
GATE = {"x": f16(1, 2048), "k": 1}
GATE_BACKWARD = {"x_norm": f32(1, 2), "grad_y": f32(1, 1), "expertIdx": i32(1, 1), "norm_type": 1}
ROUTE = {"x": f16(1, 2), "expert_idx": i32(1, 1), "expert_num": 10240}
PADDED = ROUTE | {"expert_num": 2, "drop_pad_mode": 1, "expert_capacity": 1}
FINALIZE = dict.fromkeys(("skip2", "bias", "scales", "export_for_source_row"))
FINALIZE |= {"expanded_permuted_rows": f16(2, 2), "skip1": f16(2, 2), "expanded_src_to_dst_row": i32(2)}
PERMUTE = {"tokens": f16(1, 2), "indices": i32(1, 512)}
LINEAR = {"input": f16(1, 65534), "weight": f16(2, 65534), "target": i64(1), "vocab_start_index": 0}
LINEAR |= {"vocab_end_index": 2}
LINEAR_BACKWARD = {"grad": f32(1), "input": f16(1, 2), "weight": f16(128, 2), "target_mask": u8(1)}
LINEAR_BACKWARD |= {"masked_target": i64(1), "logits_max": f32(1), "sum_exp_logits": f32(1)}
ADVANCE = dict.fromkeys(("input_tokens", "input_positions", "seq_lens", "slot_mapping"), i64(2))
ADVANCE |= {"sampled_token_ids": i64(1, 1), "block_tables": i64(2, 1), "num_seqs": 2, "num_queries": 1, "block_size": 4}
DRAFTS = ADVANCE | {"sampled_token_ids": i64(2, 1), "spec_token": i64(2, 0), "accepted_num": i64(2), "num_queries": 2}

# rule, chip, accepted arguments, the change that is refused
CASES = [
    ("npu_grouped_matmul.group_list_dtype", "910B", GMM, {"group_list": i32(1)}),
    ("npu_grouped_matmul.group_count", "910B", GMM | groups(1024), groups(1025)),
    ("npu_grouped_matmul.inner_axis", "910B", GMM | {"weight": [f16(1, 65536, 4).mT]}, {"weight": [f16(1, 4, 65536)]}),
    ("npu_grouped_matmul.tensor_count", "910B", lists(128), lists(129)),
    ("npu_grouped_matmul.same_dtype", "910B", GMM, {"weight": [f32(1, 4, 2)]}),
    ("npu_grouped_matmul.bias_dtype", "910B", GMM | {"bias": [f16(1, 2)]}, {"bias": [f32(1, 2)]}),
    ("npu_grouped_matmul.scale_dtype", "910B", GMM8, {"scale": [bf16(1, 2)]}),
    ("npu_grouped_matmul.float16", "310P", GMM16, GMM32),
    ("npu_grouped_matmul.activation", "910B", GMM8 | {"act_type": 2}, {"act_type": 3}),
    ("npu_grouped_matmul.activation", "910B", GMM, {"act_type": 1}),
    ("npu_grouped_matmul.transposed", "910B", GMM, {"x": [f16(4, 2).T]}),
    (
        "npu_grouped_matmul.transposed",
        "910B",
        GMM | {"x": [f16(4, 2).T], "weight": [f16(4, 2)], "group_type": 2},
        {"x": [f16(2, 4)]},
    ),
    ("npu_grouped_matmul.ungrouped", "910B", lists(2), {"split_item": 2}),
    ("npu_grouped_matmul_add.same_dtype", "910B", ADD, {"weight": bf16(2, 2)}),
    ("npu_grouped_matmul_add.group_list_type", "910B", ADD, {"group_list_type": 1}),
    (
        "npu_grouped_matmul_swiglu_quant_v2.width",
        "910B",
        SWIGLU | {"group_list": i64(1)},
        {"weight": [i8(1, 2, 10242)]},
    ),
    (
        "npu_quant_grouped_matmul_dequant.alignment",
        "310P",
        DEQUANT,
        {"x": f16(1, 8), "quantized_weight": i8(1, 16, 8)},
    ),
    (
        "npu_ffn.gated",
        "910B",
        FFN | {"activation": "reglu", "weight2": f16(2, 2), "inner_precise": 1},
        {"inner_precise": 0},
    ),
    ("npu_ffn.sizes", "910B", FFN, {"weight2": f16(4, 3)}),
    ("npu_ffn.inner_precise", "910B", BFLOAT_FFN, {"inner_precise": 1}),
    ("npu_ffn.bias_dtype", "910B", BFLOAT_FFN | {"bias1": f32(4)}, {"bias1": bf16(4)}),
    ("npu_fused_matmul.same_dtype", "950", FUSED, {"x2": f16(2, 2)}),
    ("npu_fused_matmul.halves", "950", FUSED, {"fused_op_type": "gelu_erf"}),
    (
        "npu_transpose_batchmatmul.extent",
        "910B",
        {"input": f16(1, 1, 1), "weight": f16(1, 1, 65535)},
        {"weight": f16(1, 1, 65536)},
    ),
    ("npu_moe_gating_top_k.same_dtype", "910B", GATE | {"bias": f16(2048)}, {"bias": f32(2048)}),
    ("npu_moe_gating_top_k.expert_count", "910B", GATE, {"x": f16(1, 2049)}),
    ("npu_moe_gating_top_k_softmax.k", "910B", GATE | {"k": 1024}, {"k": 1025}),
    ("npu_moe_gating_top_k_backward.norm_type", "910B", GATE_BACKWARD, {"norm_type": 0}),
    ("npu_moe_init_routing_v2.dtype", "910B", ROUTE, {"expert_idx": i64(1, 1)}),
    ("npu_moe_init_routing_v2.expert_num", "910B", ROUTE, {"expert_num": 10241}),
    ("npu_moe_init_routing_v2.padding", "910B", PADDED, {"expert_capacity": 2}),
    ("npu_moe_init_routing_v2.padding", "910B", PADDED, {"active_expert_range": [1, 2]}),
    ("npu_moe_init_routing_v2.plain", "310P", ROUTE, {"quant_mode": 1}),
    (
        "npu_moe_compute_expert_tokens.num_expert",
        "910B",
        {"sorted_expert_for_source_row": i32(1), "num_expert": 2048},
        {"num_expert": 2049},
    ),
    ("npu_moe_finalize_routing.same_dtype", "910B", FINALIZE, {"skip1": f32(2, 2)}),
    ("npu_moe_token_permute.dtype", "910B", PERMUTE, {"tokens": i32(1, 2)}),
    ("npu_moe_token_permute.top_k", "910B", PERMUTE, {"indices": i32(1, 513)}),
    (
        "npu_cross_entropy_loss.batch",
        "910B",
        {"input": f16(200_000, 2), "target": i64(200_000)},
        {"input": f16(200_001, 2), "target": i64(200_001)},
    ),
    (
        "npu_softmax_cross_entropy_with_logits.same_dtype",
        "910B",
        {"input": f16(1, 2), "labels": f16(1, 2)},
        {"labels": f32(1, 2)},
    ),
    ("npu_fused_linear_online_max_sum.same_dtype", "910B", LINEAR, {"weight": bf16(2, 65534)}),
    ("npu_fused_linear_online_max_sum.hidden_size", "910B", LINEAR, {"input": f16(1, 65535), "weight": f16(2, 65535)}),
    (
        "npu_fused_linear_cross_entropy_loss_with_max_sum_backward.vocabulary",
        "910B",
        LINEAR_BACKWARD,
        {"weight": f16(127, 2)},
    ),
    ("npu_top_k_top_p.same_dtype", "910B", {"logits": f16(1, 2), "p": f16(1)}, {"p": f32(1)}),
    (
        "npu_top_k_top_p_sample.same_dtype",
        "910B",
        {"logits": f16(1, 2), "top_k": i32(1), "top_p": f16(1)},
        {"top_p": f32(1)},
    ),
    ("npu_advance_step_flashattn.num_seqs", "910B", ADVANCE, {"num_queries": 2, "sampled_token_ids": i64(2, 1)}),
    ("npu_advance_step_flashattn.num_queries", "910B", DRAFTS, {"num_queries": 1}),
]


@pytest.mark.filterwarnings("ignore:.*is deprecated")
@pytest.mark.parametrize(("rule", "chip", "accepted", "change"), CASES, ids=[case[0] for case in CASES])
def test_rule(use_chip, monkeypatch, rule, chip, accepted, change):
    use_chip(chip)
    name = rule.partition(".")[0]
    call(name, **accepted)
    with refused(f"[{rule}]"):
        call(name, **accepted | change)
    monkeypatch.setenv("NPUSIM_RULES", "off")
    call(name, **accepted | change)


@pytest.mark.parametrize(
    ("name", "arguments", "home", "other"),
    [
        ("npu_fused_matmul", FUSED, "950", "910B"),
        ("npu_quant_grouped_matmul_dequant", DEQUANT, "310P", "910B"),
        ("npu_moe_token_permute", PERMUTE, "910B", "310P"),
        ("npu_grouped_matmul", GMM16, "310P", "910A"),
    ],
)
def test_operators_that_only_some_chips_have(use_chip, name, arguments, home, other):
    use_chip(home)
    call(name, **arguments)
    use_chip(other)
    with refused(f"[{name}.chip]"):
        call(name, **arguments)
