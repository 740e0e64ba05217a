import numpy
import pytest
import torch
from support import run_op

import torch_npu

X = torch.arange(120.0).view(4, 5, 6)
_ = numpy.s_


@pytest.mark.parametrize(
    ("begin", "end", "strides", "masks", "index"),
    [
        ([1, 0], [3, 9], [1, 2], {}, _[1:3, 0:9:2]),
        ([-1, 3, 4], [-9, 0, 1], [-1, -2, -1], {}, _[-1:-9:-1, 3:0:-2, 4:1:-1]),
        ([2, 2], [3, 3], [1, -1], {"begin_mask": 1, "end_mask": 2}, _[:3, 2::-1]),
        ([0, 1], [0, 3], [1, 1], {"ellipsis_mask": 1}, _[..., 1:3]),
        ([1, 0, 2], [2, 0, 4], [1, 1, 1], {"new_axis_mask": 2}, _[1:2, None, 2:4]),
        ([-1, 0, 2], [0, 0, 0], [1, 1, 1], {"shrink_axis_mask": 5, "ellipsis_mask": 2}, _[-1, ..., 2]),
        ([3], [1], [1], {}, _[3:1]),
    ],
)
def test_it_slices_as_numpy_does(begin, end, strides, masks, index):
    numpy.testing.assert_array_equal(run_op("npu_indexing", X, begin, end, strides, **masks), X.numpy()[index])


def test_out():
    out = torch.empty(0, device="npu")
    assert torch_npu.npu_indexing(X.npu(), [1], [3], [1], out=out) is out and torch.equal(out.cpu(), X[1:3])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([0], [1], [0]), "strides must be non-zero"),
        (([0, 0], [1], [1]), "must have one length"),
        (([0] * 4, [1] * 4, [1] * 4), "self has 3"),
        (([4], [5], [1], 0, 0, 0, 0, 1), "outside a dimension of size 4"),
    ],
)
def test_bad_slices(arguments, message):
    with pytest.raises(RuntimeError, match=message):
        torch_npu.npu_indexing(X.npu(), *arguments)
