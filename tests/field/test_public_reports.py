"""Small inputs from public reports of failures on the chip, each with a twin that works there."""

import pytest
import torch

import torch_npu
from npusim.device.plans import replan
from npusim.rules import rule as rules


def halves(*shape):
    return torch.ones(shape, dtype=torch.float16).npu()


def test_expm1_takes_no_float64():
    with pytest.raises(RuntimeError, match=r"aclnnExpm1 failed, error code is 161002\n.*not implemented for DT_DOUBLE"):
        torch.ones(4, dtype=torch.float64).npu().expm1()
    torch.ones(4).npu().expm1()


def test_the_310p_has_no_top_k_top_p(use_chip):
    logits, p = halves(2, 8), halves(2)
    torch_npu.npu_top_k_top_p(logits, p)
    use_chip("310P")
    with pytest.raises(RuntimeError, match="call aclnnApplyTopKTopP failed"):
        torch_npu.npu_top_k_top_p(logits, p)


def test_an_int4_weight_in_tiles_takes_no_groups_of_256(internal_formats):
    def product(format, group):
        weight = torch_npu.npu_format_cast(torch.ones(512, 64, dtype=torch.int32).npu(), format)
        packed, scale = torch_npu.npu_convert_weight_to_int4pack(weight), halves(512 // group, 64)
        return torch_npu.npu_weight_quant_batchmatmul(halves(2, 512), packed, scale, antiquant_group_size=group)

    with pytest.raises(RuntimeError, match=r"BatchMatmulV2 failed, error code is 161002\n.*antiquantGroupSize"):
        product(29, 256)
    assert product(2, 256).eq(512).all() and product(29, 128).eq(512).all()


def test_packed_keys_must_all_be_in_a_sequence(use_cann):
    def attend(last):
        keys, lengths = halves(8, 1, 128), {"actual_seq_lengths": [5], "actual_seq_lengths_kv": [last]}
        return torch_npu.npu_fused_infer_attention_score(keys[:5], keys, keys, input_layout="TND", **lengths)[0]

    with pytest.raises(RuntimeError, match=r"ScoreV3 failed, error code is 561002\n.*keyT.*last element"):
        attend(5)
    assert attend(8).eq(1).all()
    use_cann("8.3.RC1")
    assert attend(5).eq(1).all()


def test_a_shift_by_a_wider_tensor_warns_and_is_computed():
    x, by = torch.tensor([16, 32], dtype=torch.int32).npu(), torch.tensor([0, 4]).npu()
    with pytest.warns(UserWarning, match=r"507018.*triton-lang/triton-ascend/issues/472"):
        assert (x >> by[1]).tolist() == [1, 2]


@pytest.mark.filterwarnings("error")
def test_rows_put_by_a_mask_warn_only_on_the_310p(use_chip):
    x, mask, rows = halves(171, 2048), torch.arange(171).npu() < 20, halves(20, 2048) * 2
    x[mask] = rows
    use_chip("310P")
    x.index_copy_(0, torch.arange(20).npu(), rows)
    with pytest.warns(UserWarning, match=r"507018.*Ascend/pytorch/issues/153"):
        x[mask] = rows * 2
    assert x[:, 0].tolist() == [4] * 20 + [1] * 151


@pytest.mark.filterwarnings("error")
def test_only_a_report_says_that_an_operator_is_not_listed(use_chip, monkeypatch):
    use_chip("310P")
    torch_npu.npu_moe_gating_top_k(halves(2, 8), 2)
    found = []
    monkeypatch.setattr(rules, "sink", lambda rule, message, subject: found.append(message))
    replan()
    torch_npu.npu_moe_gating_top_k(halves(2, 8), 2)
    torch_npu.npu_rms_norm(halves(2, 32), halves(32))
    assert [message.partition(":")[0] for message in found] == [
        "npu_moe_gating_top_k is not listed as supported on the 310P"
    ]


def test_the_950_pads_no_allocation_from_9_1(run_python):
    code = "import torch, torch_npu; x = torch.empty(128, device='npu'); print(torch.npu.memory_allocated())"
    assert run_python(code, NPUSIM_CHIP="950", NPUSIM_CANN="9.1.0").stdout.split() == ["512"]
