import pytest
import torch
import torch.nn.functional as F
from formulas import assert_near, call, check_formula, check_gradients, half, ints, refused
from quant_formulas import int8, integers, positive, same
from support import run_op, to_npu

import torch_npu

pytestmark = pytest.mark.filterwarnings("ignore:.*is deprecated")


def test_linear():
    x, weight, bias, grad = half(3, 4), half(5, 4), half(5), half(3, 5)
    check_formula("npu_linear", F.linear, x, weight, bias)
    check_formula("npu_linear_backward", lambda g, x, w: (g @ w, g.T @ x), grad, x, weight)
    check_gradients(torch_npu.npu_linear, F.linear, x, weight, bias)
    with refused("weight must have shape [N, K], where K is 4"):
        call("npu_linear", x, weight.T)


@pytest.mark.parametrize(
    ("left", "right"),
    [
        ((2, 3, 4), (2, 4, 5)),
        ((2, 1, 3, 4), (5, 4, 2)),
        ((2, 3, 4), (4, 5)),
        ((4,), (4, 5)),
        ((3, 4), (4,)),
        ((4,), (2, 4, 5)),
        ((2, 3, 4), (4,)),
    ],
)
def test_bmm_v2(left, right):
    a, b = torch.randn(left), torch.randn(right)
    check_formula("npu_bmmV2", lambda a, b, _: a @ b, a, b, [])
    check_gradients(lambda a, b: torch_npu.npu_bmmV2(a, b, []), torch.matmul, a, b)


def test_bmm_v2_backward_operators():
    a, b, grad = torch.randn(2, 3, 4), torch.randn(4, 5), torch.randn(2, 3, 5)
    assert_near(run_op("npu_bmm_v2_mat1_backward", grad, a, b, a.shape), grad @ b.T)
    assert_near(run_op("npu_bmm_v2_mat2_backward", grad, a, b, b.shape), (a.mT @ grad).sum(0))


def test_matmul_double_backward():
    a, b, grad, for_a, for_b = (torch.randn(shape) for shape in ((3, 4), (4, 5), (3, 5), (3, 4), (4, 5)))
    found = run_op("matmul_double_backward", for_a, for_b, grad, a, b, [True] * 3)
    assert_near(found, (for_a @ b + a @ for_b, grad @ for_b.T, for_a.T @ grad))
    assert call("matmul_double_backward", for_a, None, grad, a, b, [False, True, True])[:2] == (None, None)


def test_fused_matmul(use_chip):
    use_chip("950")
    a, b, bias, other = half(3, 4), half(4, 5), half(5), half(3, 5)
    product = a.double() @ b.double()
    for fusion, options, expected in (
        ("relu", {"bias": bias}, (product + bias).relu()),
        ("gelu_erf", {}, F.gelu(product)),
        ("gelu_tanh", {}, F.gelu(product, approximate="tanh")),
        ("add", {"x3": other}, product + other),
        ("mul", {"x3": other}, product * other),
    ):
        assert_near(run_op("npu_fused_matmul", a, b, fused_op_type=fusion, **options), expected)
    torch.testing.assert_close(call("npu_fused_matmul", a, b, fused_op_type="16cast32"), product.float())


def test_fused_matmul_rounds_before_the_activation(use_chip):
    use_chip("950")
    a, b = (integers(16, 8) / 64).half(), (integers(8, 16, seed=1) / 64).half()  # float32 adds these exactly
    rounded = (a.double() @ b.double()).half()
    same(call("npu_fused_matmul", a, b, fused_op_type="gelu_erf"), F.gelu(rounded.float()).half())


def test_transpose_batchmatmul():
    x, weight = integers(3, 4, 8, low=-4, high=4).half(), integers(4, 8, 6, low=-4, high=4).half()
    product, options = torch.einsum("mbk,bkn->mbn", x, weight), {"perm_x1": [1, 0, 2], "perm_y": [1, 0, 2]}
    same(run_op("npu_transpose_batchmatmul", x, weight, **options), product)
    found = run_op("npu_transpose_batchmatmul", x, weight.mT, perm_x2=[0, 2, 1], batch_split_factor=2, **options)
    same(found, torch.stack(product.flatten(1).chunk(2, 1)))
    scale = positive(24) * 8
    packed = torch_npu.npu_trans_quant_param(scale.npu()).cpu()
    same(
        run_op("npu_transpose_batchmatmul", x, weight, scale=packed, **options), int8(product.reshape(3, 1, 24) * scale)
    )


def test_matmul_add_fp32():
    x, grad, total = half(6, 4), half(6, 5), torch.randn(4, 5)
    changed = total.npu()
    torch_npu._npu_matmul_add_fp32(x.npu(), grad.npu(), changed)
    assert_near(changed, total + x.double().T @ grad.double())
    run_op("atb::_npu_matmul_add_fp32", x, grad, total)


@pytest.mark.parametrize("name", ["npu_batch_gather_matmul_", "npu_batch_gather_matmul"])
def test_each_row_has_its_own_adapter(name):
    y, x, down, up, adapters = half(3, 12), half(3, 8), half(2, 2, 4, 8), half(2, 2, 6, 4), ints(1, 0, 1)
    change = torch.stack([up[a, 1].double() @ down[a, 1].double() @ row.double() for a, row in zip(adapters, x)])
    arguments = (x, up, adapters, down, 1, 0.25, 2, 6)
    changed = y.npu()
    assert_near(getattr(torch_npu, name)(changed, *to_npu(arguments)), y + F.pad(change / 4, (2, 4)))
    same(changed.cpu(), run_op(name, y, *arguments, opcheck=("test_faketensor",)))
    with refused("indices must lie in [-1, 2)"):
        call(name, y, x, up, adapters + 1, *arguments[3:])


def test_a_row_with_no_adapter_is_left_alone():
    y, x, up = half(2, 6), half(2, 4), half(2, 1, 6, 4)
    found = call("npu_batch_gather_matmul", y, x, up, ints(-1, 1), None, 0, 1.0)
    assert_near(found, torch.stack([y[0].double(), y[1] + up[1, 0].double() @ x[1].double()]))
    with refused("spans -2 to 1"):
        call("npu_batch_gather_matmul", y, x, up, ints(-2, 1))


@pytest.mark.parametrize("shapes", [((4,), (4,)), ((4,), (2, 4, 5)), ((2, 3, 4), (4,)), ((2, 1, 3, 4), (5, 4, 2))])
def test_double_backward_of_vectors_and_batches(shapes):
    a, b, for_a, for_b = map(torch.randn, shapes * 2)
    grad = torch.randn_like(a @ b)
    leaves = [tensor.clone().requires_grad_() for tensor in (grad, a, b)]
    first = torch.autograd.grad(leaves[1] @ leaves[2], leaves[1:], leaves[0], create_graph=True)
    expected = torch.autograd.grad(first, leaves, (for_a, for_b))
    assert_near(run_op("matmul_double_backward", for_a, for_b, grad, a, b, [True] * 3), expected)
