import pytest
import torch
from formulas import call, refused
from support import assert_same_gradients, run_op
from torch.nn import functional
from torch.testing import assert_close

import torch_npu


def case(dims, transposed):
    """Operands, the operators' settings, and the same convolution from torch.nn.functional."""
    operands = torch.randn(2, 4, *[5] * dims), torch.randn(4, 2, *[2] * dims), torch.randn(4)
    stride, padding, dilation, extra = [2, 1, 1][:dims], [1, 0, 1][:dims], [1, 2, 1][:dims], [1, 0, 0][:dims]
    if transposed:
        plain = getattr(functional, f"conv_transpose{dims}d")
        return (
            operands,
            (padding, extra, stride, dilation, 2),
            lambda *x: plain(*x, stride, padding, extra, 2, dilation),
        )
    settings = stride, padding, dilation, 2
    return operands, settings, lambda *x: getattr(functional, f"conv{dims}d")(*x, *settings)


@pytest.mark.parametrize(("name", "dims"), [("npu_conv2d", 2), ("npu_conv3d", 3), ("npu_conv_transpose2d", 2)])
def test_forward_accumulates_in_float32(name, dims):
    operands, settings, plain = case(dims, "transpose" in name)
    halves = [each.half() for each in operands]
    expected = plain(*(each.float() for each in halves)).half()
    assert_close(run_op(name, *halves, *settings), expected, rtol=0, atol=0)
    if "transpose" not in name:
        assert_close(run_op(f"{name}.out", *halves, *settings, out=torch.empty_like(expected)), expected)


@pytest.mark.parametrize("name", ["npu_convolution", "npu_convolution_transpose"])
@pytest.mark.parametrize("dims", [2, 3])
def test_gradients(name, dims):
    operands, settings, plain = case(dims, "transpose" in name)
    assert_same_gradients(lambda *x: getattr(torch_npu, name)(*x, *settings), plain, *operands)


@pytest.mark.parametrize("name", ["conv2d", "conv3d", "conv_transpose2d", "conv_transpose3d"])
def test_backward_operators(name):
    operands, settings, plain = case(int(name[-2]), "transpose" in name)
    result, pull = torch.func.vjp(plain, *operands)
    grad = torch.randn_like(result)
    assert_close(run_op(f"npu_{name}_backward", operands[0], grad, operands[1], *settings, [True] * 3), pull(grad))


@pytest.mark.parametrize(
    ("name", "plain", "shape", "extra", "count"),
    [
        ("slow_conv_dilated2d_backward", lambda *x: functional.conv2d(*x, 2, 1, 2), (3, 3, 2, 2), [], 3),
        ("_conv_depthwise2d_backward", lambda *x: functional.conv2d(*x, 2, 1, 2, 3), (3, 1, 2, 2), [], 2),
        (
            "slow_conv_transpose2d_backward",
            lambda *x: functional.conv_transpose2d(*x, 2, 1, 1, 1, 2),
            (3, 3, 2, 2),
            [[1, 1]],
            3,
        ),
    ],
)
def test_aten_style_backward_operators(name, plain, shape, extra, count):
    x, weight = torch.randn(2, 3, 5, 5), torch.randn(shape)
    result, pull = torch.func.vjp(plain, x, weight, torch.zeros(3))
    grad = torch.randn_like(result)
    found = run_op(name, grad, x, weight, [2, 2], [2, 2], [1, 1], *extra, [2, 2], [True] * count)
    assert_close(found, pull(grad)[:count])


def test_too_few_strides_are_refused():
    with pytest.raises(RuntimeError, match="stride must have 2 entries"):
        run_op("npu_conv2d", *case(2, False)[0], [1], [0, 0], [1, 1], 2, opcheck=())


@pytest.mark.parametrize("name", ["conv2d", "conv3d", "conv_transpose2d", "conv_transpose3d"])
def test_backward_refuses_an_empty_gradient_unless_the_batch_is_empty(name):
    (x, weight, bias), settings, plain = case(int(name[-2]), "transpose" in name)
    rest = plain(x, weight, bias)[:0], weight, *settings, [True] * 3
    assert_close(call(f"npu_{name}_backward", x[:0], *rest)[1], torch.zeros_like(weight))
    with refused("grad_output (or grad) must have shape [2, "):
        call(f"npu_{name}_backward", x, *rest)


def test_a_mask_with_more_entries_than_results_is_refused():
    x, window = torch.ones(1, 2, 3, 3), ([1, 1], [1, 1], [0, 0], [1, 1])
    with refused("output_mask must have shape [2], but has [3]"):
        call("_conv_depthwise2d_backward", x, x, torch.ones(2, 1, 1, 1), *window, [True] * 3)


def test_conv2d_takes_no_volumes():
    operands, settings, _ = case(3, False)
    with refused("input must have shape [_, _, _, _],"):
        call("npu_conv2d", *operands, *settings)
