"""Samples of LSTM and GRU, with 4 steps, 3 sequences, 5 features and a hidden size of 2."""

import torch
from torch import Tensor

from npusim.ops.samples import Calls, call, floats, listed, samples

_FLAGS = True, 1, 0.0, True, False, False
_STACK = True, 2, 0.0, True, True  # two bidirectional layers with biases


def _several(count: int, *shape: int) -> list[Tensor]:
    return [floats(*shape) for _ in range(count)]


def _batch_sizes() -> Tensor:
    return listed([3, 2, 2, 1], torch.int64)


def _params(gates: int) -> list[Tensor]:
    rows = 2 * gates
    return [floats(rows, *rest) for features in (5, 5, 4, 4) for rest in ([features], [2], [], [])]


@samples("npu_lstm")
def _lstm() -> Calls:
    for seq_mask, reverse in ((floats(0), False), (listed([4, 3, 1]), True), (floats(4, 3, 2).sign().relu(), False)):
        state = _several(2, 1, 3, 2)
        yield call(floats(4, 3, 5), floats(7, 8), floats(8), seq_mask, *state, *_FLAGS, len(seq_mask) > 0, reverse)


@samples("npu_lstm_data")
def _lstm_data() -> Calls:
    operands = floats(4, 3, 5), _batch_sizes(), floats(7, 8), floats(8), listed([4, 3, 1]), *_several(2, 3, 2)
    yield call(*operands, *_FLAGS, True, False)


@samples("npu_lstm_backward")
def _lstm_backward() -> Calls:
    operands = floats(4, 3, 5), floats(7, 8), floats(8), *_several(2, 1, 3, 2)
    yield call(*_several(3, 4, 3, 2), *operands, *_several(8, 4, 3, 2))


@samples("npu_lstm_data_backward")
def _lstm_data_backward() -> Calls:
    operands = floats(4, 3, 5), _batch_sizes(), floats(7, 8), floats(8), *_several(2, 1, 3, 2)
    yield call(floats(4, 3, 2), None, None, *operands, *_several(8, 4, 3, 2), True)


@samples("npu_lstm_cell")
def _lstm_cell() -> Calls:
    yield call(floats(3, 5), floats(5, 8), floats(2, 8), *_several(2, 3, 2), *_several(2, 8))


@samples("npu_lstm_cell_backward")
def _lstm_cell_backward() -> Calls:
    results = floats(1, 3, 2), *_several(2, 3, 2), *_several(5, 1, 3, 2)
    yield call(*results[:3], floats(3, 5), floats(5, 8), floats(2, 8), *_several(2, 3, 2), *results)


@samples("npu_gru")
def _gru() -> Calls:
    yield call(floats(4, 3, 5), floats(1, 3, 2), floats(5, 6), floats(2, 6), *_several(2, 6), listed([]), *_FLAGS)


@samples("npu_gru_backward")
def _gru_backward() -> Calls:
    operands = floats(4, 3, 5), floats(5, 6), floats(2, 6), *_several(2, 6), listed([]), floats(1, 3, 2)
    yield call(*_several(2, 4, 3, 2), *operands, *_several(6, 4, 3, 2))


@samples("_lstm_npu")
def _stacked_lstm() -> Calls:
    yield call(floats(3, 4, 5), _several(2, 4, 3, 2), _params(4), *_STACK, batch_first=True)
    yield call(floats(12, 5), [], _params(4)[:2], False, 1, 0.0, False, False, batch_sizes=_batch_sizes())


@samples("_gru_npu")
def _stacked_gru() -> Calls:
    yield call(floats(4, 3, 5), floats(4, 3, 2), _params(3), *_STACK, batch_sizes=_batch_sizes())


@samples("_lstm_npu_backward")
def _stacked_lstm_backward() -> Calls:
    operands = floats(3, 4, 5), _several(2, 4, 3, 2), _params(4)
    yield call(floats(3, 4, 4), *_several(2, 4, 3, 2), *operands, *_several(7, 4, 4, 3, 2), *_STACK, batch_first=True)


@samples("_gru_npu_backward")
def _stacked_gru_backward() -> Calls:
    operands = floats(12, 5), floats(4, 3, 2), _params(3)
    yield call(floats(12, 4), floats(4, 3, 2), *operands, *_several(5, 4, 4, 3, 2), *_STACK, batch_sizes=_batch_sizes())
