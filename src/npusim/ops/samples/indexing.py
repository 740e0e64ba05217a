"""Samples of the strided slice."""

from npusim.ops.samples import Calls, call, floats, samples


@samples("npu_indexing")
def _indexing() -> Calls:
    yield call(floats(2, 3, 4), [0, 2, 1], [2, 0, 4], [1, -1, 2], begin_mask=4, end_mask=2)
    yield call(floats(2, 3, 4), [0, 0, -1], [0, 0, 0], [1, 1, 1], ellipsis_mask=2, new_axis_mask=1, shrink_axis_mask=4)


@samples("npu_indexing.out")
def _indexing_out() -> Calls:
    yield call(floats(4, 3), [1], [3], [1], out=floats(0))
