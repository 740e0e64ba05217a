"""Samples of the operators on the overflow register."""

from npusim.ops.samples import Calls, call, floats, samples, scales


@samples("npu_alloc_float_status", "npu_get_float_status", "npu_clear_float_status")
def _status() -> Calls:
    yield call(scales(8))


@samples("_amp_foreach_non_finite_check")
def _non_finite_check() -> Calls:
    yield call([floats(2, 3), floats(4)])
