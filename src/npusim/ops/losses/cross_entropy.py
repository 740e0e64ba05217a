"""Cross entropy over a whole vocabulary."""

import torch
import torch.nn.functional as F
from torch import Tensor

from npusim.device.calls import Arguments
from npusim.numerics.dtypes import FLOATS, widen
from npusim.numerics.preconditions import has_values, require_choice, require_range, require_within
from npusim.ops.limits import check_same_dtype, limit, page, same_dtype
from npusim.ops.registry import Tensors, operator
from npusim.target.chips import FROM_A2
from npusim.target.errors import require

_SOFT_PAGE = page("npu_softmax_cross_entropy_with_logits", beta=True)
_BATCH = limit(
    "npu_cross_entropy_loss.batch",
    "takes from 1 to 200000 rows",
    "Split the batch.",
    proof="torch_npu.npu_cross_entropy_loss(f16(<<200001|200000>>, 2), i64(<<200001|200000>>))",
)
_SOFT_DTYPES = same_dtype("npu_softmax_cross_entropy_with_logits", "self", "labels", source=_SOFT_PAGE)


def _check(target: Tensor, classes: int, reduction: str, ignored: int, label_smoothing: float) -> None:
    require_choice("reduction", reduction, "mean", "sum", "none")
    require_range("label_smoothing", label_smoothing, 0, 1)
    if has_values(target):
        require_within("target, apart from ignore_index,", target[target != ignored], 0, classes)


def _gradient(grads: Tensors, outputs: Tensors, target: Tensor, arguments: Arguments) -> Arguments:
    settings = {name: arguments[name] for name in ("weight", "reduction", "ignore_index", "label_smoothing")}
    return {"input": torch.ops.npu.npu_cross_entropy_loss_backward(grads[0], outputs[1], target, **settings)}


@operator(
    """npu::npu_cross_entropy_loss(Tensor input, Tensor target, Tensor? weight=None, str reduction='mean',
    int ignore_index=-100, float label_smoothing=0.0, float lse_square_scale_for_zloss=0.0, bool return_zloss=False)
    -> (Tensor, Tensor, Tensor, Tensor)""",
    shapes="input[N,C+] target[N] weight[C]",
    gradient=_gradient,
    non_differentiable=(1, 2, 3),
    unsaved=lambda: ("input", 0),
    chips=FROM_A2,
)
def npu_cross_entropy_loss(
    input: Tensor, target: Tensor, weight: Tensor | None, reduction: str, ignore_index: int, label_smoothing: float
) -> Tensors:
    """The loss, of shape [1] when reduced, and the log-probabilities. The chip has no z-loss either."""
    _check(target, input.shape[1], reduction, ignore_index, label_smoothing)
    _BATCH.check(0 < input.shape[0] <= 200_000, f"{input.shape[0]} in input")
    log_prob, target = input.log_softmax(1, torch.float32), target.long()
    weight = None if weight is None else weight.float()
    if label_smoothing:
        loss = F.cross_entropy(log_prob, target, weight, None, ignore_index, None, reduction, label_smoothing)
    else:
        loss = F.nll_loss(log_prob, target, weight, ignore_index=ignore_index, reduction=reduction)
    return loss.reshape(-1).to(input.dtype), log_prob.to(input.dtype), input.new_empty(0), input.new_empty(0)


@operator(
    """npu::npu_cross_entropy_loss_backward(Tensor grad_loss, Tensor log_prob, Tensor target, Tensor? weight=None,
    Tensor? grad_zloss=None, Tensor? lse_for_zloss=None, str reduction='mean', int ignore_index=-100,
    float label_smoothing=0.0, float lse_square_scale_for_zloss=0.0) -> Tensor""",
    shapes="log_prob[N,C+] target[N] weight[C]",
)
def npu_cross_entropy_loss_backward(
    grad_loss: Tensor,
    log_prob: Tensor,
    target: Tensor,
    weight: Tensor | None,
    reduction: str,
    ignore_index: int,
    label_smoothing: float,
) -> Tensor:
    """The gradient of the logits, from their log-probabilities."""
    rows, classes = log_prob.shape
    _check(target, classes, reduction, ignore_index, label_smoothing)
    count = rows if reduction == "none" else 1
    require(grad_loss.numel() == count, f"grad_loss must have {count} elements, but has shape {list(grad_loss.shape)}")
    if not has_values(log_prob):
        return grad_loss.new_empty(log_prob.shape)
    weight = log_prob.new_ones(classes, dtype=torch.float32) if weight is None else weight.float()
    counted = (target != ignore_index)[:, None]
    labels = target.long()[:, None] * counted
    seeds = grad_loss.float().reshape(count, 1)
    if reduction == "mean":
        seeds = seeds / (weight[labels] * counted).sum()
    seeds = seeds.where(counted, 0)
    sharp, smooth = seeds * weight[labels] * (1 - label_smoothing), seeds * (label_smoothing / classes)
    grad = log_prob.float().exp().mul_(sharp + smooth * weight.sum()).scatter_add_(1, labels, -sharp)
    return (grad.addcmul_(smooth, weight, value=-1) if label_smoothing else grad).to(grad_loss.dtype)


def _soft_gradient(grads: Tensors, self: Tensor, labels: Tensor) -> Arguments:
    return {"self": torch.ops.npu.npu_softmax_cross_entropy_with_logits_backward(grads[0], self, labels)}


@operator(
    "npu::npu_softmax_cross_entropy_with_logits(Tensor self, Tensor labels) -> Tensor",
    shapes="self[N,C] labels[N,C]",
    gradient=_soft_gradient,
    unsaved=lambda: (0,),
    dtypes={"self": FLOATS},
    source=_SOFT_PAGE,
    deprecated=True,
)
def npu_softmax_cross_entropy_with_logits(self: Tensor, labels: Tensor) -> Tensor:
    """Each row's cross entropy with a distribution of labels."""
    check_same_dtype(_SOFT_DTYPES, self, labels)
    return -(widen(self).log_softmax(1) * labels).sum(1).to(self.dtype)


@operator(
    "npu::npu_softmax_cross_entropy_with_logits_backward(Tensor grad, Tensor self, Tensor labels) -> Tensor",
    shapes="self[N,C] labels[N,C] grad[N]",
)
def npu_softmax_cross_entropy_with_logits_backward(grad: Tensor, self: Tensor, labels: Tensor) -> Tensor:
    """`(softmax(self) - labels) * grad`, as on the chip: the gradient if each row of `labels` adds up to 1."""
    return ((widen(self).softmax(1) - labels) * grad[:, None]).to(self.dtype)
