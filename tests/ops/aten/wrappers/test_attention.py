"""Which way `scaled_dot_product_attention` goes, and that each way gives the formula's values and gradients."""

import pytest
import torch
import torch.nn.functional as F
from support import assert_same_gradients
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.nn.attention import SDPBackend, sdpa_kernel


def formula(query, key, value, mask=None, is_causal=False):
    key, value = (each.repeat_interleave(query.shape[1] // key.shape[1], 1) for each in (key, value))
    scores = query @ key.mT / query.shape[-1] ** 0.5
    if is_causal:
        mask = torch.ones(scores.shape[-2:], dtype=torch.bool).tril()
    if mask is not None:
        scores = scores.masked_fill(~mask, -torch.inf) if mask.dtype == torch.bool else scores + mask
    return scores.softmax(-1) @ value


def route(*shapes, dtype=torch.float16, **options):
    tensors = [torch.ones(shape, dtype=dtype, device="npu", requires_grad=True) for shape in (shapes * 3)[:3]]
    name = F.scaled_dot_product_attention(*tensors, **options).grad_fn.name()
    return "fused" if "Attention" in name else "formula"


@pytest.mark.parametrize("value_size", [8, 4])
@pytest.mark.parametrize("mask_shape", [None, "causal", (3, 5), (1, 5), (4, 3, 5), (2, 1, 1, 5), "float"])
def test_values_and_gradients(mask_shape, value_size):
    is_causal, mask = mask_shape == "causal", torch.randn(3, 5) if mask_shape == "float" else None
    if isinstance(mask_shape, tuple):
        mask = (torch.rand(mask_shape) > 0.4).index_fill_(-1, torch.tensor(0), True)
    options = {"attn_mask": mask if mask is None else mask.npu(), "is_causal": is_causal}
    assert_same_gradients(
        lambda q, k, v: F.scaled_dot_product_attention(
            q.transpose(1, 2), k.mT, v, enable_gqa=mask_shape == "float", **options
        ),
        lambda q, k, v: formula(q.transpose(1, 2), k.mT, v, mask, is_causal),
        *(torch.randn(2, 3, 4, 8), torch.randn(2, 2, 8, 5), torch.randn(2, 2, 5, value_size)),
    )


def test_the_route(use_chip):
    usual = (1, 2, 3, 8)
    assert route(usual) == route(usual, dropout_p=0.5) == route(usual, dtype=torch.float32) == "fused"
    assert route((1, 2, 3, 6)) == route((1, 1, 1, 512)) == "fused"
    assert route(usual, attn_mask=torch.zeros(3, 3, device="npu").half()) == "formula"
    assert route((2, 3, 8)) == route((1, 2, 3, 6), dtype=torch.float32) == route((1, 1, 1, 520)) == "formula"
    with sdpa_kernel(SDPBackend.MATH):
        assert route(usual) == "fused"
        torch.npu.use_compatible_impl(True)
        assert route(usual) == "formula"
    assert (route(usual), route((1, 1, 1, 264))) == ("fused", "formula")
    use_chip("310P")
    assert route(usual) == "formula"


def test_the_parts_of_the_formula_are_checked():
    with pytest.raises(RuntimeError, match="DT_DOUBLE"):
        route((1, 2, 3, 8), dtype=torch.float64)


def test_dropout_keeps_the_mean():
    ones = torch.ones(1, 4, 64, 8, device="npu")
    result = F.scaled_dot_product_attention(ones, ones, ones, dropout_p=0.5)
    assert result.std() > 0.05 and result.mean().item() == pytest.approx(1, abs=0.05)


def test_fake_tensors_get_the_same_strides_and_no_refusal():
    with FakeTensorMode():
        query = torch.empty(2, 3, 4, 8, device="npu").transpose(1, 2)
        wide = torch.empty(2, 4, 3, 16, device="npu")
        assert F.scaled_dot_product_attention(query, query, wide).shape == wide.shape


def test_past_a_refusal_the_result_is_the_formulas(monkeypatch):
    monkeypatch.setenv("NPUSIM_DISABLE", "sdpa.causal_mask")
    x, mask = torch.randn(1, 2, 4, 8), torch.tensor([[True, False, True, True]])
    found = F.scaled_dot_product_attention(*[x.npu()] * 3, mask.npu(), is_causal=True)
    torch.testing.assert_close(found.cpu(), formula(x, x, x, mask.expand(4, 4).tril()))


def test_without_rules_it_is_the_cpus(rules_off):
    query = torch.randn(2, 3, 4, 8).transpose(1, 2)
    assert F.scaled_dot_product_attention(*[query.npu()] * 3).stride() == query.stride()


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_a_compiler_expects_the_right_strides(mode):
    def heads(x):
        query = (x / 2).view(2, 3, 2, 4).transpose(1, 2)
        return F.scaled_dot_product_attention(query, query, query).transpose(1, 2).reshape(2, 3, 8)

    x = torch.randn(2, 3, 8, device="npu", requires_grad=True)
    with mode():
        found, expected = torch.compile(heads, backend="aot_eager", fullgraph=True)(x), heads(x)
    torch.testing.assert_close(found, expected)
    if found.requires_grad:
        torch.testing.assert_close(*(torch.autograd.grad(each.square().sum(), x) for each in (found, expected)))
