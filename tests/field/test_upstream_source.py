"""Programs that upstream's source, or a public report of it, shows to behave otherwise on the chip than on the CPU."""

import pytest
import torch
import torch.nn.functional as F
from support import assert_same_gradients
from torch import nn
from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler
from torch.nn.attention.flex_attention import flex_attention
from torch.testing import assert_close

attend = F.scaled_dot_product_attention


def half(*shape):
    return torch.randn(shape).half().npu()


def test_attention_refuses_values_wider_than_keys():
    """opendatalab/MinerU#2791"""
    with pytest.raises(RuntimeError, match="aclnnFlashAttentionScore failed"):
        attend(half(1, 2, 4, 24), half(1, 2, 4, 24), half(1, 2, 4, 48))
    assert attend(half(1, 2, 4, 48), half(1, 2, 4, 48), half(1, 2, 4, 24)).shape == (1, 2, 4, 24)


def test_attention_refuses_a_float32_mask_with_a_float16_query():
    x, mask = half(1, 2, 4, 8), torch.zeros(4, 4).npu()
    with pytest.raises(RuntimeError, match="attn_mask dtype"):
        attend(x, x, x, mask)
    with torch.autocast("npu"):
        assert_close(attend(x, x, x, mask), attend(x, x, x))


def test_attention_gives_a_contiguous_result():
    query = half(2, 4, 3, 8).transpose(1, 2)
    attend(*[query.cpu()] * 3).transpose(1, 2).view(2, 4, 24)
    with pytest.raises(RuntimeError, match="view size is not compatible"):
        attend(query, query, query).transpose(1, 2).view(2, 4, 24)


def test_attention_takes_grouped_heads_unasked():
    query, key = half(1, 4, 3, 8), half(1, 2, 3, 8)
    assert_close(attend(query, key, key), attend(query, *[key.repeat_interleave(2, 1)] * 2))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_bmm_broadcasts_a_batch_of_one(dtype):
    left, right = torch.randn(1, 4, 5).to(dtype), torch.randn(3, 5, 4).to(dtype)
    assert_same_gradients(torch.bmm, torch.matmul, left, right, atol=1e-2, rtol=1e-2)


def test_svd_takes_only_float32():
    with pytest.raises(RuntimeError, match="only supported Float"):
        torch.linalg.svd(torch.eye(3, dtype=torch.float64).npu())


def test_the_mask_of_dropout_has_a_bit_an_element():
    mask = torch.native_dropout(half(10, 20), 0.5, True)[1]
    assert (mask.dtype, mask.shape) == (torch.uint8, (32,))


def stepped(scaler, factor):
    weight = nn.Parameter(torch.ones(2, device="npu"))
    optimizer = torch.optim.AdamW([weight], fused=True)
    scaler.scale(weight.sum() * factor).backward()
    scaler.step(optimizer)
    return weight


@pytest.mark.parametrize("scaler", [torch.npu.amp.GradScaler, ShardedGradScaler])
def test_upstreams_scalers_cannot_step_a_fused_optimiser(scaler):
    with pytest.raises(TypeError, match="unexpected keyword argument 'grad_scaler'"):
        stepped(scaler(), 1)
    assert (stepped(scaler(enabled=False), 1) < 1).all()


def test_the_fused_adamw_steps_after_an_overflow():
    with pytest.warns(UserWarning, match="never reads found_inf"):
        assert stepped(torch.amp.GradScaler("npu"), torch.inf).isnan().all()


def test_without_rules_the_fused_adamw_skips_an_overflow(rules_off):
    assert stepped(torch.npu.amp.GradScaler(), torch.inf).tolist() == [1, 1]


def test_an_encoder_layer_in_eval_falls_back_to_the_cpu():
    """Ascend/pytorch#51"""
    layer, x = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval(), torch.randn(2, 3, 8)
    expected = layer(x)
    with torch.no_grad(), pytest.warns(UserWarning, match="aten::_transformer_encoder_layer_fwd"):
        assert_close(layer.npu()(x.npu()).cpu(), expected)


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_flex_attention_runs():
    """Ascend/pytorch#147"""

    def causal(score, batch, head, row, column):
        return torch.where(row >= column, score, -torch.inf)

    x = torch.randn(1, 2, 4, 16)
    assert_same_gradients(lambda x: flex_attention(x, x, x, causal), lambda x: attend(x, x, x, is_causal=True), x)
    with torch.autocast("npu"):
        assert flex_attention(*[x.npu()] * 3).dtype == torch.float16


def test_modules_move_as_upstream_moves_them():
    assert nn.LazyLinear(3).npu()(torch.ones(2, 4).npu()).shape == (2, 3)
    assert nn.Conv3d(2, 2, 2).to("npu", memory_format=torch.channels_last_3d).weight.is_contiguous()
    assert not nn.Conv3d(2, 2, 2).to(memory_format=torch.channels_last_3d).weight.is_contiguous()
