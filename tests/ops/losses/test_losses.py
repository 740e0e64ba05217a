import pytest
import torch
import torch.nn.functional as F
from formulas import assert_near, call, check_formula, check_gradients, half, refused
from support import run_op, to_npu

import torch_npu

TARGET = torch.tensor([1, 4, 2, 0])
REDUCTIONS = ["none", "mean", "sum"]


@pytest.mark.parametrize("reduction", REDUCTIONS)
@pytest.mark.parametrize("fancy", [False, True])
def test_cross_entropy(reduction, fancy):
    def formula(x):
        return F.cross_entropy(x, TARGET, weight.double() if fancy else None, **options).reshape(-1)

    def operator(x):
        return torch_npu.npu_cross_entropy_loss(x, *to_npu((TARGET, weight)), **options)[0]

    x, weight = half(4, 5) if fancy else torch.randn(4, 5), torch.rand(5) if fancy else None
    options = {"reduction": reduction} | ({"ignore_index": 2, "label_smoothing": 0.2} if fancy else {})
    loss, log_prob, *_ = run_op("npu_cross_entropy_loss", x, TARGET, weight, **options)
    assert_near((loss, log_prob), (formula(x.double()), x.double().log_softmax(1)))
    check_gradients(operator, formula, x)
    found = run_op("npu_cross_entropy_loss_backward", loss, log_prob, TARGET, weight, **options)
    assert_near(found, torch.func.vjp(formula, x.double())[1](loss.double()))


def test_targets_must_be_classes_or_ignored():
    x = torch.randn(2, 3)
    assert_near(call("npu_cross_entropy_loss", x, torch.tensor([-100, 1]))[0], -x.log_softmax(1)[1:, 1])
    with refused("must lie in [0, 3)"):
        call("npu_cross_entropy_loss", x, torch.tensor([3, 1]))


@pytest.mark.filterwarnings("ignore:.*is deprecated")
def test_cross_entropy_with_soft_labels():
    def formula(x, labels):
        return F.cross_entropy(x, labels.to(x), reduction="none")

    name, x, labels = "npu_softmax_cross_entropy_with_logits", torch.randn(4, 5), torch.randn(4, 5).softmax(1)
    check_formula(name, formula, x, labels)
    check_gradients(lambda x: getattr(torch_npu, name)(x, labels.npu()), lambda x: formula(x, labels), x)
    assert_near(run_op(f"{name}_backward", torch.ones(4), x, labels), x.softmax(1) - labels)


@pytest.mark.parametrize("keep_logits", [True, False])
def test_a_vocabulary_in_two_parts(keep_logits):
    x, weight, target, grad = half(5, 8), half(256, 8) / 4, torch.tensor([0, 127, 128, 255, 7]), torch.rand(5)
    shards = weight.chunk(2)
    parts = [
        run_op("npu_fused_linear_online_max_sum", x, shard, target, 128 * card, 128 * card + 128, keep_logits)
        for card, shard in enumerate(shards)
    ]
    largest = torch.maximum(parts[0][0], parts[1][0])
    total = sum(part[1] * (part[0] - largest).exp() for part in parts)
    predicted = sum((part[2] + part[0] - largest) * (target // 128 == card) for card, part in enumerate(parts))
    grads = []
    for shard, (*_, mask, local, logits) in zip(shards, parts):
        name = "npu_fused_cross_entropy_loss_with_max_sum"
        loss, softmax = run_op(name, largest, total, predicted, vocab_parallel_logits=logits)
        kept = {"softmax": softmax} if keep_logits else {"logits_max": largest, "sum_exp_logits": total}
        name = "npu_fused_linear_cross_entropy_loss_with_max_sum_backward"
        grads.append(run_op(name, grad, x, shard, mask, local, **kept))
    expected, pull = torch.func.vjp(
        lambda x, weight: F.cross_entropy(x @ weight.T, target, reduction="none"), x.double(), weight.double()
    )
    assert_near(loss, expected, torch.float16)
    assert_near((grads[0][0] + grads[1][0], torch.cat((grads[0][1], grads[1][1]))), pull(grad.double()))


@pytest.mark.parametrize("reduction", range(3), ids=REDUCTIONS)
def test_slopes_of_aten_losses(reduction):
    x, target, weight, positives = torch.randn(2, 3), torch.rand(2, 3), torch.rand(3), torch.rand(3)
    grad = torch.randn(2, 3) if reduction == 0 else torch.tensor(1.5)
    for name, extras, slope in (
        ("kl_div_backward", (), -target),
        ("kl_div_target_backward", (), target.log() + 1 - x),
        ("l1_loss_backward", (), (x - target).sign()),
        (
            "npu_binary_cross_entropy_with_logits_backward",
            (weight, positives),
            weight * ((1 - target) * x.sigmoid() - positives * target * (-x).sigmoid()),
        ),
    ):
        assert_near(run_op(name, grad, x, target, *extras, reduction), slope * grad / (6 if reduction == 1 else 1))


@pytest.mark.parametrize("log_target", [False, True])
def test_kl_div_slopes_follow_autograd_through_a_broadcast(log_target):
    x, target, grad = torch.randn(2, 3), torch.rand(3), torch.tensor(1.5)
    expected = torch.func.vjp(lambda x, y: torch.kl_div(x, y, 1, log_target=log_target), x, target)[1](grad)
    for name, slope in zip(("kl_div_backward", "kl_div_target_backward"), expected):
        assert_near(run_op(name, grad, x, target, 1, log_target=log_target), slope)


def test_statistics_beside_a_softmax_warn_and_change_nothing():
    name, softmax = "npu_fused_linear_cross_entropy_loss_with_max_sum_backward", torch.rand(2, 128)
    arguments = torch.rand(2), half(2, 8), half(128, 8), torch.zeros(1, dtype=torch.uint8), torch.tensor([3, 4])
    expected = run_op(name, *arguments, softmax=softmax)
    with pytest.warns(UserWarning, match="logits_max has no effect when softmax is given"):
        assert_near(run_op(name, *arguments, logits_max=torch.rand(2), softmax=softmax), expected)
    with refused("sum_exp_logits must be given without softmax"):
        call(name, *arguments, logits_max=torch.rand(2))
