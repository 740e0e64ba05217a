"""Samples of the Adam steps. The forms without `out` take no call."""

from torch import Tensor

from npusim.ops.samples import Calls, call, samples, scales


def _state() -> dict[str, Tensor]:
    return {name: scales(2, 3) for name in ("var", "m", "v")}


@samples("npu_apply_adam_w.out")
def _adam_w() -> Calls:
    yield call(0.9, 0.99, 0.1, 0.01, 0.9, 0.99, 1e-8, scales(2, 3), None, False, True, **_state())
    yield call(0.9, 0.99, 0.1, 0.01, 0.9, 0.99, 1e-8, scales(2, 3), scales(2, 3), True, False, **_state())


@samples("npu_apply_adam.out")
def _adam() -> Calls:
    for use_nesterov in (False, True):
        yield call(0.9, 0.99, 0.1, 0.9, 0.99, 1e-8, scales(2, 3), False, use_nesterov, **_state())


@samples("npu_bert_apply_adam.out")
def _bert_adam() -> Calls:
    yield call(0.1, 0.9, 0.99, 1e-6, scales(2, 3), 1.0, 4.0, 0.01, **_state())
    yield call(0.1, 0.9, 0.99, 1e-6, scales(2, 3), 0.0, 0.0, 0.01, 0.5, 1, **_state())
