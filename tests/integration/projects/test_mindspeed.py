"""MindSpeed's extensions, called as its Python wrappers call them."""

import math

import pytest
import torch
from ranks import on_ranks, refused
from support import assert_same_gradients, to_cpu, to_npu
from torch.testing import assert_close
from torch.utils import cpp_extension

import npusim.integration.projects.mindspeed  # noqa: F401
from npusim.integration import adapters
from npusim.integration.adapters import Extension
from npusim.ops.costs.calls import FORMULAS

SIZES = [3, 0, 5]
TOTALS = [3, 3, 8]


def function(name):
    """Most extensions hold one function, of their own name."""
    return getattr(Extension(name), name)


def whole(*shape, dtype=torch.bfloat16):
    """Small integers, whose products and sums are exact."""
    return torch.randint(-2, 3, shape).to(dtype)


def test_an_adapted_extension_is_not_built_and_its_calls_are_announced(tmp_path, monkeypatch):
    (source := tmp_path / "add.cpp").write_text("#error\n")
    module = cpp_extension.load("npu_groupmatmul_add_fp32", [str(source)], build_directory=str(tmp_path))
    monkeypatch.setattr(adapters, "sink", (heard := []).append)
    x, dy, total = whole(8, 4), whole(8, 6), whole(4, 3 * 6, dtype=torch.float32)
    module.npu_groupmatmul_add_fp32(x.npu(), dy.npu(), torch.tensor(TOTALS).npu(), found := total.npu())
    products = torch.stack([a.T.float() @ b.float() for a, b in zip(x.split(SIZES), dy.split(SIZES))])
    assert_close(found.cpu(), total + products.view_as(total))
    assert heard == ["npu_groupmatmul_add_fp32::npu_groupmatmul_add_fp32"]


@pytest.mark.parametrize("mode", [0, 1])
def test_rotary(mode):
    def formula(x, cos, sin):
        halves = torch.cat([-x[..., 4:], x[..., :4]], -1)
        pairs = torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2)
        return x * cos + (pairs if mode else halves) * sin

    rope = function("npu_rotary_position_embedding")
    x, cos, sin = torch.randn(5, 2, 3, 8), torch.randn(5, 1, 1, 8), torch.randn(5, 1, 1, 8)
    assert_same_gradients(lambda *tensors: rope(*tensors, mode), formula, x, cos, sin)
    assert_same_gradients(lambda x: rope(x, cos.npu(), sin.npu(), mode), lambda x: formula(x, cos, sin), x)


def test_rotary_keeps_no_input_for_constant_tables():
    saved, table = [], torch.ones(5, 1, 1, 8).npu()
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor.shape), lambda _: None):
        function("npu_rotary_position_embedding")(torch.ones(5, 2, 3, 8).npu().requires_grad_(), table, table)
    assert saved == [table.shape] * 2


def test_matmul_add_does_not_round_the_product():
    x, weight, total = torch.randn(16, 4).bfloat16(), torch.randn(16, 6).bfloat16(), torch.randn(4, 6)
    add = function("npu_matmul_add_fp32")
    add(x.npu(), weight.npu(), found := total.npu())
    assert_close(found.cpu(), (total + x.double().T @ weight.double()).float())
    refused("C must be float32", add, x.npu(), weight.npu(), found.bfloat16())


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(
    ("module", "groups", "kind"),
    [
        ("grouped_matmul", TOTALS, 0),
        ("grouped_matmul", torch.tensor(TOTALS), 0),
        ("grouped_matmul_v2", torch.tensor(SIZES), 1),
    ],
)
def test_grouped_matmul(module, groups, kind, transposed):
    x, weight, dy = whole(8, 4), whole(3, 6, 4).mT if transposed else whole(3, 4, 6), whole(8, 6)
    leaves = x.clone().requires_grad_(), weight.clone().requires_grad_()
    y = torch.cat([rows @ expert for rows, expert in zip(leaves[0].split(SIZES), leaves[1])])
    dx, dw = torch.autograd.grad(y, leaves, dy)
    extension, (xs, weights, dys, groups) = Extension(module), to_npu(([x], [weight], [dy], groups))
    assert_close(to_cpu(extension.npu_gmm(xs, weights, [], groups, 0, kind)), [y])
    assert_close(to_cpu(extension.npu_gmm_backward(dys, xs, weights, groups, kind)), ([dx], [dw], []))
    assert_close(to_cpu(extension.npu_gmm_backward_fusion(dys, weights, groups, kind)), ([dx], [], []))


def attend(query, key, value):
    """Two heads, in the layout SBH."""
    heads = (each.unflatten(2, (2, -1)).permute(1, 2, 0, 3) for each in (query, key, value))
    return torch.nn.functional.scaled_dot_product_attention(*heads, scale=0.25).permute(2, 0, 1, 3).flatten(2)


WINDOW = (2**31 - 1, 2**31 - 1, 0)
REST = (None, None, None, 0, True, False, 1, None, None)


def fused_attention(query, key, value, keep_prob=1.0):
    forward = Extension("fusion_attention_v2").npu_fusion_attention_v2
    return forward(*to_npu((query, key, value)), 2, "SBH", None, None, None, 0.25, keep_prob, *WINDOW, *REST)


def test_fusion_attention():
    *inputs, dy = torch.randn(4, 6, 2, 32).unbind()
    out, *statistics, seed, offset, count = fused_attention(*inputs)
    *found, dpse = Extension("fusion_attention_v2").npu_fusion_attention_grad_v2(
        *to_npu((*inputs, dy)), 2, "SBH", *[None] * 3, *statistics, out, 0.25, 1.0, *WINDOW, seed, offset, count, *REST
    )
    assert_close(to_cpu((out, found)), torch.autograd.functional.vjp(attend, tuple(inputs), dy))
    assert dpse is None
    refused("attention-dropout 0", fused_attention, *inputs, 0.9, error=NotImplementedError)


def test_ring_attention_update_joins_two_parts_of_the_keys():
    query, key, value = torch.randn(3, 6, 2, 32)
    first, second = (fused_attention(query, key[part], value[part])[:3] for part in (slice(2), slice(2, None)))
    out, *_ = function("npu_ring_attention_update")(*first, *second, None, "SBH")
    assert_close(out.cpu(), attend(query, key, value))


def test_permute_and_unpermute():
    permute, unpermute = function("npu_moe_token_permute"), function("npu_moe_token_unpermute")
    tokens, probs, experts = whole(3, 4), whole(3, 2), torch.tensor([[2, 0], [1, 2], [0, 1]])
    rows, places = permute(leaf := tokens.npu().requires_grad_(), experts.npu(), None, False)
    assert_close(rows.cpu(), tokens[[0, 2, 1, 2, 0, 1]])
    joined = unpermute(rows, places, probs.npu(), False, None)
    assert_close(joined.cpu(), tokens * probs.sum(1, keepdim=True))
    assert_close(torch.autograd.grad(joined.sum(), leaf)[0].cpu(), probs.sum(1, keepdim=True).expand(3, 4))
    refused("bfloat16", permute, tokens.float().npu(), experts.npu())


@pytest.mark.parametrize("special", [False, True])
def test_adamw_follows_torch(special):
    reference = torch.randn(7, requires_grad=True)
    optimiser = torch.optim.AdamW([reference], 0.1, (0.8, 0.5), 1e-6, 0.2, amsgrad=special, maximize=special)
    var, m, v = reference.detach().npu(), torch.zeros(7).npu(), torch.zeros(7).npu()
    largest = torch.zeros(7).npu() if special else torch.ones(1)
    for step in (1, 2, 3):
        reference.grad = torch.randn(7) / step**2
        optimiser.step()
        state = (var, reference.grad.npu(), m, v, largest, torch.tensor([step]).npu())
        function("npu_apply_fused_adamw_v2")(*state, 0.1, 0.8, 0.5, 0.2, 1e-6, special, special)
    assert_close(var.cpu(), reference.detach())


@pytest.mark.parametrize(("mode", "kind"), [(0, torch.optim.Adam), (1, torch.optim.AdamW)])
def test_ema_adamw_follows_torch(mode, kind):
    reference, average = torch.randn(7, requires_grad=True), torch.randn(7)
    optimiser = kind([reference], 0.1, (0.8, 0.5), 1e-6, 0.2)
    state = to_npu((reference.detach(), torch.zeros(7), torch.zeros(7), average))
    for step in (1, 2):
        reference.grad = torch.randn(7)
        optimiser.step()
        average = 0.75 * average + 0.25 * reference.detach()
        settings = (torch.tensor([step]).npu(), 0.1, 0.75, 0.8, 0.5, 1e-6, mode, True, 0.2)
        returned = function("npu_apply_fused_ema_adamw")(reference.grad.npu(), *state, *settings)
    assert_close(to_cpu((state[0], state[3])), (reference.detach(), average))
    assert [each.data_ptr() for each in returned] == [each.data_ptr() for each in state]


def test_ema_adamw_without_bias_correction():
    grad, *state = to_npu([torch.tensor([2.0]), *torch.zeros(4, 1)])
    function("npu_apply_fused_ema_adamw")(grad, *state, torch.tensor([1]).npu(), lr=1.0, bias_correction=False)
    assert state[0].item() == pytest.approx(-0.1 / math.sqrt(0.001), rel=1e-5)


def test_the_cost_of_a_gathered_product_counts_every_rank_s_rows():
    tensors = {"input1": whole(4, 8), "input2": whole(6, 8), "biasOpt": None, "output": whole(8, 6)}
    factor, formula = FORMULAS["lcal::all_gather_matmul"]
    assert factor in tensors and formula(tensors, []) == 2 * 8 * 8 * 6


@on_ranks(4)
def test_lcal_communicates_within_each_domain(rank, size):
    lcal, place, domain = Extension("lcal"), rank % 2, rank // 2
    xs, weights, bias = whole(2, 2, 4, 8)[domain], whole(2, 2, 8, 6)[domain], whole(6)

    def call(name, weight, rows, *more):
        output = torch.empty(rows, 6, dtype=torch.bfloat16).npu()
        getattr(lcal, name)(xs[place].npu(), weight.npu(), bias.npu(), output, *more, place, 2, str(domain))
        return output.cpu()

    own, total = weights[place], (xs @ weights).sum(0) + bias
    assert_close(call("pure_matmul", own.T, 4), xs[place] @ own + bias)
    assert_close(call("matmul_all_reduce", own, 4), total)
    assert_close(call("matmul_reduce_scatter", own, 2), total.chunk(2)[place])
    assert_close(call("all_gather_matmul", own, 8), xs.flatten(0, 1) @ own + bias)
    gathered = torch.empty(8, 8, dtype=torch.bfloat16).npu()
    assert_close(call("all_gather_matmul_v2", own.T, 8, gathered), xs.flatten(0, 1) @ own + bias)
    assert_close(gathered.cpu(), xs.flatten(0, 1))
