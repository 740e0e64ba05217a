import copy
import math

import pytest
import torch
from formulas import assert_near, refused

from torch_npu import optim
from torch_npu.utils.combine_tensors import get_part_combined_tensor, is_combined_tensor_valid, npu_combine_tensors

ALL = [getattr(optim, name) for name in optim.__all__ if name != "NpuFusedOptimizerBase"]


def parameters(*values, device="npu"):
    return [torch.nn.Parameter(value.to(device, copy=True)) for value in values]


def train(optimiser, params, steps=3):
    for _ in range(steps):
        optimiser.zero_grad()
        sum(param.sin().sum() for param in params).backward()
        optimiser.step()
    return params


def step_with(kind, value, grads, **settings):
    """One parameter after a step with each of the gradients."""
    (param,) = parameters(value)
    optimiser, param.grad = kind([param], **settings), torch.zeros_like(param)
    for grad in grads:
        param.grad.copy_(grad)
        optimiser.step()
    return param


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("SGD", {}),
        ("SGD", {"momentum": 0.9, "nesterov": True}),
        ("SGD", {"momentum": 0.9, "dampening": 0.5}),
        ("Adam", {"amsgrad": True, "betas": (0.5, 0.5)}),
        ("AdamW", {}),
        ("Adadelta", {"rho": 0.5}),
        ("RMSprop", {"momentum": 0.5, "centered": True}),
    ],
)
def test_same_as_torch(name, settings):
    def run(kind, device):
        params = parameters(*values, device=device)
        groups = [{"params": params[:1]}, {"params": params[1:], "lr": 0.02}]
        return train(kind(groups, lr=0.1, weight_decay=0.1, **settings), params)

    values = torch.randn(2, 3), torch.randn(4)
    assert_near(run(getattr(optim, f"NpuFused{name}"), "npu"), run(getattr(torch.optim, name), "cpu"))


def adam_directions(grads, eps):
    m = v = 0
    for grad in grads:
        m, v = 0.9 * m + 0.1 * grad, 0.999 * v + 0.001 * grad**2
        yield m / (v.sqrt() + eps)


@pytest.mark.parametrize("settings", [{}, {"adam": True}, {"use_global_grad_norm": True}])
def test_lamb(settings):
    value, grads = torch.randn(5) * 8, torch.randn(3, 5) * 4
    found = step_with(optim.NpuFusedLamb, value, grads, lr=0.1, weight_decay=0.1, **settings)
    if "use_global_grad_norm" in settings:
        grads /= grads.norm(dim=1, keepdim=True)
    for direction in adam_directions(grads, 1e-6):
        change = direction + 0.1 * value
        value = value - 0.1 * change * (1 if "adam" in settings else min(value.norm(), 10) / change.norm())
    assert_near(found, value)


@pytest.mark.parametrize(
    ("schedule", "last"),
    [("constant", 1), ("linear", 5 / 6), ("cosine", 0.5), ("poly", math.sqrt(0.5))],
)
def test_bert_adam(schedule, last):
    value, grads = torch.randn(5), torch.randn(3, 5) * 4
    found = step_with(
        optim.NpuFusedBertAdam, value, grads, lr=0.1, warmup=0.4, t_total=4, schedule=f"warmup_{schedule}"
    )
    for share, direction in zip((0, 0.625, last), adam_directions(grads / grads.norm(dim=1, keepdim=True), 1e-6)):
        value = value - 0.1 * share * (direction + 0.01 * value)
    assert_near(found, value)


def test_adamp_is_adamw_until_the_gradient_is_tangent():
    value = torch.tensor([[3.0, 4.0]])
    settings = {"lr": 0.1, "weight_decay": 0.5}
    along = step_with(optim.NpuFusedAdamP, value, [value] * 2, **settings)
    assert_near(along, step_with(optim.NpuFusedAdamW, value, [value] * 2, **settings).cpu())
    tangent = torch.tensor([[0.8, -0.6]])  # Adam's first direction is (1, -1), of which 1.4 lies along this
    assert_near(step_with(optim.NpuFusedAdamP, value, [tangent], **settings), value * 0.995 - 0.14 * tangent)


@pytest.mark.parametrize("momentum", [0, 0.5])
def test_tensorflow_rmsprop(momentum):
    value, grads = torch.randn(5), torch.randn(3, 5)
    found = step_with(optim.NpuFusedRMSpropTF, value, grads, lr=0.1, eps=0.01, momentum=momentum, centered=True)
    square, mean, velocity = 1, 0, 0
    for grad in grads:
        square, mean = 0.9 * square + 0.1 * grad**2, 0.9 * mean + 0.1 * grad
        velocity = momentum * velocity + 0.1 * grad / (square - mean**2 + 0.01).sqrt()
        value = value - velocity
    assert_near(found, value)


@pytest.mark.parametrize("kind", ALL)
def test_training_resumes_from_a_state_dict(kind):
    value = torch.randn(2, 3)
    params = parameters(value)
    first = kind(params, lr=0.1)
    resumed = parameters(train(first, params, 2)[0].detach())
    second = kind(resumed, lr=0.5)
    second.load_state_dict(copy.deepcopy(first.state_dict()))
    assert torch.equal(train(second, resumed, 2)[0], train(first, params, 2)[0])
    assert not torch.equal(params[0].cpu(), value)


@pytest.mark.parametrize("kind", ALL)
def test_bad_settings(kind):
    with pytest.raises(ValueError, match="learning rate"):
        kind(parameters(torch.ones(1)), lr=-1.0)


def test_parameters_and_gradients_live_in_one_buffer_a_dtype():
    params = parameters(torch.ones(2), torch.ones(3).half(), torch.ones(1))
    optimiser = optim.NpuFusedSGD(params, lr=0.0)
    train(optimiser, params, 1)
    optimiser.get_combined_params()[0].fill_(5)
    optimiser.get_combined_grads()[1].fill_(2)
    assert [param.tolist() for param in params] == [[5, 5], [1, 1, 1], [5]]
    assert params[1].grad.tolist() == [2, 2, 2]
    with pytest.raises(ValueError, match="set_to_none"):
        optimiser.zero_grad(set_to_none=True)


def test_clipping():
    params = parameters(torch.ones(1), torch.ones(1))
    params[0].grad, params[1].grad = torch.tensor([3.0]).npu(), torch.tensor([4.0]).npu()
    optimiser = optim.NpuFusedAdam(params)
    assert [optimiser.clip_grad_norm_fused_(most).item() for most in (9, 1)] == [5, 5]
    assert_near([param.grad for param in params], torch.tensor([[0.6], [0.8]]).unbind())


@pytest.mark.filterwarnings("error")
def test_replaced_gradients_are_not_seen():
    params = parameters(torch.ones(2))
    optimiser = optim.NpuFusedSGD(params, lr=0.1)
    train(optimiser, params)
    optimiser.zero_grad()
    before, params[0].grad = params[0].tolist(), torch.ones(2).npu()
    with pytest.warns(UserWarning, match=r"optim\.stale_gradients"):
        optimiser.step()
    assert params[0].tolist() == before


def test_bfloat16_is_refused():
    params = parameters(torch.ones(2).bfloat16())
    with pytest.raises(TypeError, match="either float32 or float16"):
        train(optim.NpuFusedAdamW(params), params)


def test_combining_tensors():
    parts = [torch.tensor([1.0, 2]).npu(), torch.tensor([[3.0]]).npu()]
    combined = npu_combine_tensors(parts)
    assert combined.tolist() == [1, 2, 3]
    get_part_combined_tensor(combined, 1, 2).neg_()
    assert [part.tolist() for part in parts] == [[1, -2], [[-3]]]
    assert is_combined_tensor_valid(combined, parts)
    assert not is_combined_tensor_valid(combined, [parts[0].clone()])
    with refused("exceeds the 3 elements"):
        get_part_combined_tensor(combined, 2, 2)
    with refused("must have the same dtype"):
        npu_combine_tensors([parts[0], parts[1].half()])
    with refused("must be on NPU"):
        npu_combine_tensors([torch.ones(1)])
