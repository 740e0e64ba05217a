"""Samples of dropout."""

import torch

from npusim.ops.samples import Calls, call, floats, integers, samples


@samples("_npu_dropout_gen_mask.Tensor")
def _seeded_mask() -> Calls:
    yield call(floats(1), [3, 50], 0.25, 7, 4)


@samples("npu_dropout_gen_mask")
def _drawn_mask() -> Calls:
    yield call([3, 50], 0.25, device=torch.device("npu"))


@samples("npu_dropout_do_mask", "npu_dropout_backward")
def _by_bit_mask() -> Calls:
    yield call(floats(3, 5), integers(16, high=256, dtype=torch.uint8), 0.25)


@samples("_dropout_with_byte_mask_backward")
def _by_byte_mask() -> Calls:
    yield call(floats(3, 5), integers(3, 5, high=2, dtype=torch.uint8), 0.25)


@samples("_npu_dropout", "_dropout_with_byte_mask")
def _dropout() -> Calls:
    yield call(floats(3, 5), 0.25)
    yield call(floats(5, 3).t(), 0.0)


@samples("dropout_with_byte_mask")
def _in_training_or_not() -> Calls:
    for train in (True, False):
        yield call(floats(3, 5), 0.25, train)


@samples("npu_dropout_with_add_softmax")
def _add_softmax() -> Calls:
    yield call(floats(1, 2, 3, 4), floats(1, 2, 3, 4), 0.5, 0.25, -1)


@samples("npu_dropout_with_add_softmax_backward")
def _add_softmax_backward() -> Calls:
    mask = integers(128, high=2, dtype=torch.uint8)
    yield call(floats(1, 2, 3, 4), mask, floats(1, 2, 3, 4).softmax(-1), 0.5, 0.25, -1)
