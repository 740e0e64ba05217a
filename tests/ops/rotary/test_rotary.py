import pytest
import torch
from formulas import assert_near, bfloat, call, check_formula, check_gradients, exact, half, refused, rotated
from support import run_op, to_npu
from torch._subclasses import FakeTensorMode

import torch_npu


@pytest.mark.parametrize("mode", ["half", "interleave", "quarter", "interleave-half"])
def test_rotary_mul(mode, use_chip):
    use_chip("950")
    inputs = x, cos, sin = torch.randn(2, 3, 5, 8).transpose(1, 2), torch.randn(1, 5, 1, 8), torch.randn(1, 5, 1, 8)
    check_formula("npu_rotary_mul", rotated, *inputs, mode)
    check_gradients(lambda *t: torch_npu.npu_rotary_mul(*t, mode), lambda *t: rotated(*t, mode), *inputs)
    check_gradients(
        lambda x: torch_npu.npu_rotary_mul(x, cos.npu(), sin.npu(), mode), lambda x: rotated(x, cos, sin, mode), x
    )


@pytest.mark.parametrize("table", [(1, 1, 601, 64), (2, 1, 1, 64)])
def test_large_inputs_agree_across_blocks(table):
    cos, sin = bfloat(*table), bfloat(*table)
    check_gradients(
        lambda x: torch_npu.npu_rotary_mul(x, cos.npu(), sin.npu()),
        lambda x: rotated(x, cos, sin),
        bfloat(2, 8, 601, 64),
    )


def test_a_rotate_matrix_replaces_the_mode():
    inputs = half(1, 2, 3, 8), half(1, 1, 3, 8), half(1, 1, 3, 8), "half", half(8, 8)
    check_formula("npu_rotary_mul", lambda x, cos, sin, _, matrix: x * cos + x @ matrix * sin, *inputs)


def test_rotary_mul_refusals():
    x = half(1, 2, 3, 8)
    with refused("[npu_rotary_mul.mode]"):
        call("npu_rotary_mul", x, x, x, "quarter")
    with refused("[npu_rotary_mul.rank]"):
        call("npu_rotary_mul", x, x[0, 0], x[0, 0])
    with refused("but the input has [1, 2, 3, 8], cos [1, 2, 3, 4]"):
        call("npu_rotary_mul", x, x[..., :4], x[..., :4])
    call("npu_rotary_mul", *[half(1, 1, 1, 896)] * 3)
    with refused("[npu_rotary_mul.head_size]"):
        call("npu_rotary_mul", *[half(1, 1, 1, 898)] * 3)


def test_apply_rotary_pos_emb_writes_its_inputs():
    inputs = query, key, cos, sin = half(2, 3, 4, 128), half(2, 3, 1, 128), half(2, 3, 1, 128), half(2, 3, 1, 128)
    expected = [rotated(*exact((x, cos, sin))) for x in (query, key)]
    on_device = to_npu(inputs)
    assert_near(torch_npu.npu_apply_rotary_pos_emb(*on_device), expected)
    assert_near(on_device[:2], expected)
    with refused("[npu_apply_rotary_pos_emb.shape]"):
        call("npu_apply_rotary_pos_emb", query, key, cos[:1], sin[:1])
    with refused("[npu_apply_rotary_pos_emb.form]"):
        call("npu_apply_rotary_pos_emb", *inputs, "BSND", "interleave")
    with refused("[npu_apply_rotary_pos_emb.same_dtype]"):
        call("npu_apply_rotary_pos_emb", query, key, cos.float(), sin.float())


def test_traced_results_of_apply_rotary_pos_emb_alias_nothing():
    with FakeTensorMode():
        query, key, table = (torch.empty(2, 3, heads, 64, device="npu") for heads in (4, 2, 1))
        found = torch_npu.npu_apply_rotary_pos_emb(query, key, table, table)
    assert [(a.shape, torch._C._is_alias_of(a, b)) for a, b in zip(found, (query, key))] == [
        (query.shape, False),
        (key.shape, False),
    ]


def test_apply_rotary_pos_emb_turns_views_of_one_projection_once():
    fused, cos, sin = half(1, 301, 10, 128), half(1, 301, 1, 128), half(1, 301, 1, 128)
    written = fused.npu()
    torch_npu.npu_apply_rotary_pos_emb(written[:, :, :8], written[:, :, 7:9], cos.npu(), sin.npu())
    assert_near(written, torch.cat((rotated(*exact((fused[:, :, :9], cos, sin))), fused[:, :, 9:]), 2))


def test_the_950_applies_other_layouts_and_modes(use_chip):
    use_chip("950")
    query, key, cos, sin = half(2, 4, 3, 8), half(2, 1, 3, 8), half(1, 1, 3, 8), half(1, 1, 3, 8)
    found = call("npu_apply_rotary_pos_emb", query, key, cos, sin, "BNSD", "quarter")
    assert_near(found, [rotated(*exact((x, cos, sin)), "quarter") for x in (query, key)])


def test_interleave_rope():
    inputs = half(2, 3, 4, 64), half(2, 1, 4, 64), half(2, 1, 4, 64)
    check_formula("npu_interleave_rope", lambda *t: rotated(*t, "interleave-half"), *inputs)
    with refused("[npu_interleave_rope.shape]"):
        call("npu_interleave_rope", *(part[..., :32] for part in inputs))


def by_angles(x, angles, mode):
    """Heads of 64 whose first 32 features, as 16 complex numbers, turn by [tokens, 16] angles."""
    heads = x.unflatten(1, (-1, 64)).clone()
    first, second = (heads[..., :16], heads[..., 16:32]) if mode == "half" else (heads[..., :32:2], heads[..., 1:32:2])
    turned = torch.complex(first, second) * torch.exp(1j * angles[:, None])
    first[:], second[:] = turned.real, turned.imag
    return heads.flatten(1)


ANGLES = torch.arange(10)[:, None] * torch.linspace(1, 0.1, 16)
TABLE = torch.cat((ANGLES.cos(), ANGLES.sin()), 1)


@pytest.mark.parametrize("mode", ["half", "interleave"])
def test_rotation_by_position(mode):
    positions, query, key = torch.tensor([3, 0, 9]), torch.randn(3, 128), torch.randn(3, 64)
    expected = [by_angles(x, ANGLES[positions], mode) for x in (query, key)]
    assert_near(run_op("npu_mrope", positions, query, key, TABLE, 64, rotary_mode=mode), expected)
    arguments = positions, query, key, 64, TABLE, mode == "half"
    run_op("atb::_npu_rotary_embedding", *arguments)
    torch.ops.atb._npu_rotary_embedding(*(arguments := to_npu(arguments)))
    assert_near(arguments[1:3], expected)


@pytest.mark.parametrize(
    ("order", "axes"), [("default", [0] * 8 + [1] * 4 + [2] * 4), ("interleave", [0, 1, 2] * 4 + [0] * 4)]
)
def test_mrope_takes_each_pair_from_its_own_axis(rules_off, order, axes):
    positions, query, key = torch.randint(10, (3, 5)), torch.randn(5, 128), torch.randn(5, 64)
    angles = ANGLES[positions[axes].T, torch.arange(16)]
    found = call("npu_mrope", positions, query, key, TABLE, 64, mrope_section=[8, 4, 4], cache_mode=order)
    assert_near(found, [by_angles(x, angles, "half") for x in (query, key)])


def test_mrope_refusals():
    x = torch.randn(1, 64)
    with refused("positions must lie in [0, 10)"):
        call("npu_mrope", torch.tensor([10]), x, x, TABLE, 64)
    with refused("mrope_section must sum to"):
        call("npu_mrope", torch.zeros(3, 1).long(), x, x, TABLE, 64, mrope_section=[1, 1, 1])
    with pytest.warns(UserWarning, match="cache_mode has no effect without mrope_section"):
        call("npu_mrope", torch.tensor([1]), x, x, TABLE, 64, cache_mode="interleave")
    with refused("[npu_mrope.alignment]"):
        call("npu_mrope", torch.tensor([1]), x, x, TABLE[:, :8], 64)
