import math

import pytest
import torch
from formulas import assert_near, bfloat, call, check_formula, check_gradients, half, refused
from support import run_op

import torch_npu

pytestmark = pytest.mark.filterwarnings("ignore:.*deprecated")


def gelu(x, form="none"):
    inner = (
        torch.erf(x / math.sqrt(2)) if form == "none" else torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))
    )
    return x * (1 + inner) / 2


def swish(x, scale=1.0):
    return x / (1 + torch.exp(-scale * x))


def swiglu(x, dim=-1):
    gate, linear = x.chunk(2, dim)
    return swish(gate) * linear


@pytest.mark.parametrize(
    ("name", "formula", "options"),
    [
        ("npu_gelu", gelu, {}),
        ("npu_gelu", lambda x: gelu(x, "tanh"), {"approximate": "tanh"}),
        ("npu_fast_gelu", lambda x: swish(x, 1.702), {}),
        ("fast_gelu", lambda x: swish(x, 1.702), {}),
        ("npu_silu", swish, {}),
        ("npu_mish", lambda x: x * torch.tanh(torch.log1p(x.exp())), {}),
        ("npu_swiglu", swiglu, {}),
    ],
)
def test_activation_and_its_gradient(name, formula, options):
    check_formula(name, formula, half(3, 8), **options)
    check_gradients(lambda x: getattr(torch_npu, name)(x, **options), formula, 3 * torch.randn(3, 8))


def test_silu_in_place():
    x = torch.randn(5)
    on_device = x.npu()
    assert torch_npu.npu_silu_(on_device) is on_device
    assert_near(on_device, swish(x))


@pytest.mark.parametrize("dim", [0, 1, -1])
@pytest.mark.parametrize("shape", [(4, 2, 6), (2, 602, 512)], ids=["small", "in blocks"])
def test_swiglu_along_any_dimension(shape, dim):
    check_gradients(lambda x: torch_npu.npu_swiglu(x, dim), lambda x: swiglu(x, dim), bfloat(*shape))


def test_swiglu_leaves_its_arguments_alone():
    assert run_op("npu_swiglu_backward", torch.randn(2, 3), torch.randn(2, 6)).shape == (2, 6)
    assert run_op("npu_swiglu", torch.randn(0, 6)).shape == (0, 3)


@pytest.mark.parametrize("interleaved", [True, False])
def test_clipped_swiglu(interleaved):
    x = 6 * torch.randn(5, 8)
    gate, linear = (x[:, ::2], x[:, 1::2]) if interleaved else x.chunk(2, 1)
    expected = swish(gate.clamp(max=7), 1.702) * (linear.clamp(-7, 7) + 1)
    assert_near(run_op("npu_clipped_swiglu", x, interleaved=interleaved), expected)
    grouped = run_op("npu_clipped_swiglu", x, interleaved=interleaved, group_index=torch.tensor([1, 2]))
    assert_near(grouped[:3], expected[:3])


def test_gelu_mul():
    check_formula("npu_gelu_mul", lambda x: gelu(x[:, :4], "tanh") * x[:, 4:], half(3, 8), approximate="tanh")


@pytest.mark.parametrize(("approximate", "left"), [(1, False), (0, True)])
def test_geglu(approximate, left):
    def formula(x, *_):
        gate, linear = x.chunk(2, -1)[:: 1 if left else -1]
        activated = gelu(gate, "tanh" if approximate else "none")
        return activated * linear, activated

    x = torch.randn(3, 8)
    check_formula("npu_geglu", formula, x, -1, approximate, left)
    check_gradients(lambda x: torch_npu.npu_geglu(x, -1, approximate, left)[0], lambda x: formula(x)[0], x)


def test_refusals():
    with refused("divisible by 2 along dim -1, but has shape [2, 3]"):
        call("npu_swiglu", half(2, 3))
    with refused("along dim 2, but has shape [2, 4]"):
        call("npu_swiglu", half(2, 4), 2)
    with refused("[npu_swiglu.dtype]"):
        call("npu_swiglu", torch.ones(2, 4).long())
    with refused("either none or tanh, not 'erf'"):
        call("npu_gelu", half(2), approximate="erf")


def test_the_first_argument_is_called_input():
    x = torch.randn(2, 4)
    assert_near(torch_npu.npu_swiglu(input=x.npu()), swiglu(x))


def test_the_result_may_be_changed_before_backward():
    check_gradients(lambda x: torch_npu.npu_swiglu(x).mul_(2), lambda x: 2 * swiglu(x), torch.randn(2, 4))


def test_clipped_swiglu_refuses_a_negative_count():
    assert not call("npu_clipped_swiglu", half(2, 4), group_index=torch.tensor([0, 1]))[1].any()
    with refused("group_index must lie in [0, "):
        call("npu_clipped_swiglu", half(2, 4), group_index=torch.tensor([2, -1]))
