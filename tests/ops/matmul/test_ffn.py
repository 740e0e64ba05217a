import pytest
import torch
import torch.nn.functional as F
from formulas import assert_near, call, exact, half, refused
from quant_formulas import int8, integers, positive
from support import run_op


@pytest.mark.parametrize(
    ("name", "formula"),
    [("relu", F.relu), ("gelu", F.gelu), ("silu", F.silu), ("fastgelu", lambda x: x * (1.702 * x).sigmoid())],
)
def test_one_expert(name, formula):
    x, up, down, first, second = half(2, 3, 8), half(8, 16) / 4, half(16, 8) / 4, half(16), half(8)
    found = run_op("npu_ffn", x, up, down, name, bias1=first, bias2=second)
    assert_near(found, formula(x.double() @ up.double() + first) @ down.double() + second)


@pytest.mark.parametrize(("name", "formula"), [("reglu", F.relu), ("geglu", F.gelu), ("swiglu", F.silu)])
def test_gated(name, formula):
    x, up, down = half(3, 8), half(8, 16) / 4, half(8, 8) / 4
    linear, gate = (x.double() @ up.double()).chunk(2, 1)
    assert_near(run_op("npu_ffn", x, up, down, name, inner_precise=1), formula(gate) * linear @ down.double())


@pytest.mark.parametrize("tokens", [{"expert_tokens": [1, 0, 2]}, {"expert_tokens_index": [1, 1, 3]}])
def test_many_experts(tokens):
    x, up, down = tensors = half(3, 8), half(3, 8, 16) / 4, half(3, 16, 8) / 4
    rows = [(row @ a).relu() @ b for row, a, b in zip(*exact((x, up[[0, 2, 2]], down[[0, 2, 2]])))]
    assert_near(run_op("npu_ffn", *tensors, "relu", **tokens), torch.stack(rows))
    with refused("must add up to the 4 rows"):
        call("npu_ffn", half(4, 8), up, down, "relu", **tokens)


def test_int8():
    x, up, down = integers(3, 8, low=-8, high=8), integers(8, 16, low=-8, high=8), integers(16, 8)
    scales = {"deq_scale1": torch.full((16,), 0.5), "deq_scale2": positive(8) / 16}
    found = run_op("npu_ffn", x, up, down, "relu", scale=torch.tensor([2.0]), offset=torch.tensor([-3.0]), **scales)
    assert_near(found, int8((x.double() @ up.double()).relu() - 3).double() @ down.double() * scales["deq_scale2"])
    with refused("all or none"):
        call("npu_ffn", x, up, down, "relu", **scales)


def test_int8_weights():
    x, up, down = half(3, 8), integers(8, 16), integers(16, 8)
    first, second, offset = (positive(16) / 256).half(), (positive(8) / 256).half(), torch.ones(16).half()
    options = {"antiquant_scale1": first, "antiquant_scale2": second}
    found = run_op("npu_ffn", x, up, down, "relu", antiquant_offset1=offset, antiquant_offset2=-offset[:8], **options)
    assert_near(found, (x.double() @ ((up.double() + 1) * first)).relu() @ ((down.double() - 1) * second))
