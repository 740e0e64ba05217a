import warnings

import pytest
import torch
from formulas import assert_near, refused
from support import run_op, to_npu

import torch_npu

pytestmark = pytest.mark.filterwarnings("ignore:.*is deprecated")
LR, B1, B2, EPS, DECAY = 0.125, 0.75, 0.875, 2**-10, 0.25


def start():
    """A gradient, the state, and the moments after the gradient."""
    grad, var, m, v = torch.randn(6), torch.randn(6), torch.randn(6), torch.rand(6)
    return grad, {"var": var, "m": m, "v": v}, B1 * m + (1 - B1) * grad, B2 * v + (1 - B2) * grad**2


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("maximize", [False, True])
def test_adam_w_follows_torch(dtype, maximize):
    state = [torch.randn(6).to(dtype).npu(), *torch.zeros(2, 6, dtype=dtype).npu()]
    param = state[0].cpu().double()
    reference = torch.optim.AdamW([param], LR, (B1, B2), EPS, DECAY, maximize=maximize)
    for step, grad in enumerate(torch.randn(3, 6).to(dtype)):
        param.grad = grad.double()
        reference.step()
        torch_npu.npu_apply_adam_w(
            B1**step, B2**step, LR, DECAY, B1, B2, EPS, grad.npu(), None, False, maximize, out=state
        )
    assert_near(state, (param, reference.state[param]["exp_avg"], reference.state[param]["exp_avg_sq"]))


def test_amsgrad():
    (grad, state, m, v), most = start(), torch.rand(6)
    found = run_op("npu_apply_adam_w.out", 1.0, 1.0, LR, 0.0, B1, B2, EPS, grad, most, True, False, **state)
    assert_near(found, (state["var"] - LR * m / (1 - B1) / ((v.maximum(most) / (1 - B2)).sqrt() + EPS), m, v))


@pytest.mark.parametrize("nesterov", [False, True])
def test_tensorflow_adam(nesterov):
    grad, state, m, v = start()
    found = run_op("npu_apply_adam.out", 0.5, 0.75, LR, B1, B2, EPS, grad, False, nesterov, **state)
    direction = B1 * m + (1 - B1) * grad if nesterov else m
    assert_near(found, (state["var"] - LR * direction / (v.sqrt() + EPS), m, v))


def test_bert_adam():
    grad, state, m, v = start()
    found = run_op("npu_bert_apply_adam.out", LR, B1, B2, EPS, grad * 4, 1.0, 4.0, DECAY, **state)
    assert_near(found, (state["var"] - LR * (m / (v.sqrt() + EPS) + DECAY * state["var"]), m, v))
    found = run_op("npu_bert_apply_adam.out", LR, B1, B2, EPS, grad, 0.0, 0.0, 0.0, 0.5, 1, **state)
    assert_near(found[0], state["var"] - 0.5 * m / (v.sqrt() + EPS))


def test_bad_steps():
    grad, state, *_ = to_npu(start())
    var, m, v = state.values()
    settings = (1.0, 1.0, LR, DECAY, B1, B2, EPS, grad, None)
    with refused("pass out=(var, m, v)"):
        torch_npu.npu_apply_adam_w(*settings, False, False)
    with refused("pass out=(var, m, v)"):
        torch_npu.npu_apply_adam(0.5, 0.75, LR, B1, B2, EPS, grad, False, False)
    with refused("pass out=(var, m, v)"):
        torch_npu.npu_bert_apply_adam(LR, B1, B2, EPS, grad, 1.0, 4.0, DECAY)
    with refused("max_grad_norm input must be entered"):
        torch_npu.npu_apply_adam_w(*settings, True, False, out=(var, m, v))
    with refused("m must have shape [*S], where S is [6] as in var, but has [5]"):
        torch_npu.npu_apply_adam_w(*settings, False, False, out=(var, m[1:], v))
    with refused("[npu_apply_adam_w.same_dtype]"):
        torch_npu.npu_apply_adam_w(*settings, False, False, out=(var.half(), m, v))


def test_arguments_of_another_mode_warn_and_change_nothing():
    grad, state, *_ = start()
    adam_w, bert = (1.0, 1.0, LR, DECAY, B1, B2, EPS, grad), (LR, B1, B2, EPS, grad, 1.0, 4.0, DECAY)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*has no effect")
        expected = (
            run_op("npu_apply_adam_w.out", *adam_w, None, False, False, **state),
            run_op("npu_bert_apply_adam.out", *bert, **state),
        )
    with pytest.warns(UserWarning, match="max_grad_norm has no effect without amsgrad"):
        assert_near(run_op("npu_apply_adam_w.out", *adam_w, torch.full([6], 9.0), False, False, **state), expected[0])
    with pytest.warns(UserWarning, match="step_size has no effect with adam_mode 0"):
        assert_near(run_op("npu_bert_apply_adam.out", *bert, 0.5, **state), expected[1])


@pytest.mark.parametrize(("chip", "slices", "copies"), [("910B", 0, 0), ("910B", 2, 2), ("950", 2, 0)])
def test_a_slice_of_a_buffer_takes_memory_for_a_copy(use_chip, chip, slices, copies):
    use_chip(chip)
    grad, *state = (torch.ones(2048 if place < slices else 1024).npu()[:1024] for place in range(4))
    torch.npu.reset_peak_memory_stats()
    before = torch.npu.max_memory_allocated()
    torch_npu.npu_apply_adam_w(1, 1, LR, DECAY, B1, B2, EPS, grad, None, False, False, out=state)
    assert (torch.npu.max_memory_allocated() - before) // grad.nbytes == copies
    assert torch.npu.memory_allocated() == before
