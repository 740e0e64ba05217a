"""Samples of the operators that change no value."""

from npusim.ops.samples import Calls, call, floats, samples, tiled


@samples("npu_prefetch")
def _prefetch() -> Calls:
    yield call(floats(4, 8), None, 1024)
    yield call(tiled(floats(4, 8)), floats(2), 64, 128)


@samples("set_op_timeout_ms")
def _timeout() -> Calls:
    yield call(1000)
