import pytest
import torch
from formulas import assert_near, call, check_formula, check_gradients, exact, half, refused
from support import run_op, to_npu
from torch.nn import functional

import torch_npu


def statistics(x, epsilon):
    return x.mean(-1, keepdim=True), (x.var(-1, False, keepdim=True) + epsilon).rsqrt()


def normalised(x, gamma, beta, epsilon=1e-5):
    mean, rstd = statistics(x, epsilon)
    return (x - mean) * rstd * gamma + beta


@pytest.mark.filterwarnings("ignore:.*deprecated")
def test_layer_norm_eval():
    x = half(3, 16)
    check_formula("npu_layer_norm_eval", lambda x, _, g, b: normalised(x, g, b), x, [16], half(16), half(16))
    check_formula("npu_layer_norm_eval", lambda x, _: normalised(x, 1, 0), x, [16])
    with refused("normalized_shape is [8]"):
        call("npu_layer_norm_eval", x, [8])


def test_layernorm_grad():
    inputs = x, gamma, beta = [torch.randn(shape, requires_grad=True) for shape in ((3, 16), 16, 16)]
    grad = torch.randn(3, 16)
    expected = torch.autograd.grad(normalised(*inputs), inputs, grad)
    x, gamma, beta = (part.detach() for part in inputs)
    assert_near(run_op("npu_layernorm_grad", grad, x, [16], x.mean(1), x.var(1, False), gamma, beta), expected)


def test_add_layer_norm():
    def formula(a, b, gamma, beta, *_):
        return normalised(a + b, gamma, beta), *statistics(a + b, 1e-5), a + b

    def both(results):
        return results[0] + results[3]

    inputs = torch.randn(2, 3, 16), torch.randn(2, 3, 16), torch.randn(16), torch.randn(16)
    check_formula("npu_add_layer_norm", formula, *inputs, 1e-5, True)
    check_gradients(
        lambda *t: both(torch_npu.npu_add_layer_norm(*t, 1e-5, True)), lambda *t: both(formula(*t)), *inputs
    )
    mean, rstd = statistics(inputs[0] + inputs[1], 1e-5)
    found = run_op("npu_add_layer_norm_backward", None, *inputs[:2], rstd, mean, inputs[2], inputs[0])
    assert_near(found, (inputs[0], inputs[0], torch.zeros(16), torch.zeros(16)))


def test_deep_norm():
    def formula(x, gx, beta, gamma):
        return *statistics(0.3 * x + gx, 1e-6), normalised(0.3 * x + gx, gamma, beta, 1e-6)

    inputs = half(3, 16), half(3, 16), half(16), half(16)
    mean, rstd, _ = check_formula("npu_deep_norm", formula, *inputs)
    check_gradients(lambda *t: torch_npu.npu_deep_norm(*t)[2], lambda *t: formula(*t)[2], *inputs)
    assert run_op("npu_deep_norm_backward", inputs[0], *inputs[:2], inputs[3], mean, rstd)[3].dtype == torch.float32


def test_group_norm_with_a_swish():
    def formula(x, gamma, beta, scale=1.0):
        y = functional.group_norm(x, 2, gamma, beta)
        return y * torch.sigmoid(scale * y), *(part[..., 0] for part in statistics(x.reshape(3, 2, -1), 1e-5))

    inputs = x, gamma, beta = torch.randn(3, 4, 5), torch.randn(4), torch.randn(4)
    assert_near(run_op("npu_group_norm_silu", *inputs, 2), formula(*exact(inputs)))
    assert_near(call("npu_group_norm_silu", x, None, None, 2), formula(exact(x), None, None))
    assert_near(run_op("npu_group_norm_swish", x, 2, gamma, beta, 1e-5, 2.0), formula(*exact(inputs), 2))
    check_gradients(
        lambda x, g, b: torch_npu.npu_group_norm_swish(x, 2, g, b, swish_scale=2.0)[0],
        lambda *t: formula(*t, 2)[0],
        *inputs,
    )
    with refused("group must divide the 4 channels, but is 3"):
        call("npu_group_norm_silu", *inputs, 3)
    with refused("[npu_group_norm_silu.same_dtype]"):
        call("npu_group_norm_silu", x, gamma, beta.half(), 2)


def test_batch_statistics_from_two_ranks():
    x = torch.randn(5, 3, 4)
    sums = [
        check_formula("batch_norm_reduce", lambda t, _: (t.sum((0, 2)), (t * t).sum((0, 2))), t, 1e-5)
        for t in x.split(3)
    ]
    running = to_npu([torch.zeros(3), torch.ones(3)])
    gathered = to_npu([torch.stack(parts) for parts in zip(*sums)])
    found = torch_npu.batch_norm_gather_stats_update(
        x.npu(), *gathered, *running, 0.1, 1e-5, torch.tensor([12, 8]).npu()
    )
    assert_near(found, (x.mean((0, 2)), (x.var((0, 2), False) + 1e-5).rsqrt()))
    assert_near(running, (0.1 * x.mean((0, 2)), 0.9 + 0.1 * x.var((0, 2))))


def test_a_refused_gather_leaves_the_running_mean_alone():
    x, sums, mean, variance = to_npu([torch.ones(2, 3), torch.ones(1, 3), torch.zeros(3), torch.ones(4)])
    with refused("running_var must have shape [C]"):
        torch_npu.batch_norm_gather_stats_update(x, sums, sums, mean, variance, 0.1, 1e-5, torch.tensor([2]).npu())
    with refused("counts must lie in [0, "):
        torch_npu.batch_norm_gather_stats_update(x, sums, sums, mean, None, 0.1, 1e-5, torch.tensor([-2]).npu())
    assert not mean.any()


def test_normalize_batch_refuses_lengths_beyond_the_frames():
    x = torch.randn(1, 2, 6)
    assert call("npu_normalize_batch", x, torch.tensor([6]).int()).isfinite().all()
    with refused("seq_len must lie in [0, 7)"):
        call("npu_normalize_batch", x, torch.tensor([7]).int())
