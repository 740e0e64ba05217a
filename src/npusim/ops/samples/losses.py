"""Samples of the losses."""

import torch
from torch import Tensor

from npusim.ops.samples import Calls, call, floats, integers, listed, samples, scales


def _labels() -> Tensor:
    return listed([1, 4, 2, 0], torch.int64)


@samples("npu_cross_entropy_loss")
def _cross_entropy() -> Calls:
    yield call(floats(4, 5), _labels())
    yield call(floats(4, 5), _labels(), scales(5), "none", 2, 0.2)


@samples("npu_cross_entropy_loss_backward")
def _cross_entropy_backward() -> Calls:
    yield call(floats(1), floats(4, 5).log_softmax(1), _labels())
    yield call(floats(4), floats(4, 5).log_softmax(1), _labels(), scales(5), None, None, "none", 2, 0.2)


@samples("npu_softmax_cross_entropy_with_logits")
def _soft_labels() -> Calls:
    yield call(floats(4, 5), floats(4, 5).softmax(1))


@samples("npu_softmax_cross_entropy_with_logits_backward")
def _soft_labels_backward() -> Calls:
    yield call(floats(4), floats(4, 5), floats(4, 5).softmax(1))


@samples("npu_fused_linear_online_max_sum")
def _online_max_sum() -> Calls:
    for return_logits in (False, True):
        yield call(floats(5, 8), floats(6, 8), integers(5, high=12), 6, 12, return_logits)


@samples("npu_fused_cross_entropy_loss_with_max_sum")
def _loss_with_max_sum() -> Calls:
    yield call(scales(5), scales(5), scales(5))
    yield call(scales(5), scales(5), scales(5), vocab_parallel_logits=floats(5, 6))


@samples("npu_fused_linear_cross_entropy_loss_with_max_sum_backward")
def _loss_with_max_sum_backward() -> Calls:
    for kept in ({"softmax": scales(5, 128)}, {"logits_max": scales(5) + 9, "sum_exp_logits": scales(5)}):
        mask = listed([0b11100100], torch.uint8)
        yield call(scales(5), floats(5, 8), floats(128, 8), mask, integers(5, high=128), **kept)


@samples("kl_div_backward", "kl_div_target_backward")
def _kl_div() -> Calls:
    yield call(floats(), floats(2, 3), scales(2, 3))
    yield call(floats(2, 3), floats(2, 3), floats(3), 0, log_target=True)


@samples("l1_loss_backward")
def _l1_loss() -> Calls:
    yield call(floats(), floats(2, 3), floats(2, 3), 2)


@samples("npu_binary_cross_entropy_with_logits_backward")
def _binary_cross_entropy() -> Calls:
    yield call(floats(), floats(2, 3), floats(2, 3).sigmoid(), None, None, 1)
    yield call(floats(2, 3), floats(2, 3), floats(2, 3).sigmoid(), scales(3), scales(3), 0)
