import numpy as np
import pytest
import torch
from support import assert_same_gradients, run_op
from torch.testing import assert_close

import torch_npu

X = torch.arange(24.0).view(2, 3, 4)
ARRAY = X.numpy()
COPIES = [
    ("npu_transpose", ([2, 0, 1],), ARRAY.transpose(2, 0, 1)),
    ("npu_reshape", ([4, 6],), ARRAY.reshape(4, 6)),
    ("npu_broadcast", ([2, 2, 3, 4],), np.stack([ARRAY, ARRAY])),
    ("npu_slice", ([1, 0, 1], [1, 2, 3]), ARRAY[1:, :2, 1:]),
    ("npu_stride_copy", ([2, 2], [1, 5], 3), np.float32([[3, 8], [4, 9]])),
    ("npu_indexing", ([0, 2, 1], [2, 0, 4], [1, -1, 2]), ARRAY[0:2, 2:0:-1, 1:4:2]),
    ("npu_indexing", ([0, 0, -1], [0, 0, 0], [1, 1, 1], 0, 0, 0b010, 0b001, 0b100), ARRAY[None, ..., -1]),
    ("npu_indexing", ([1, 1], [1, 1], [1, -1], 0b01, 0b10), ARRAY[:1, 1::-1]),
    ("npu_sort_v2", (1, True), ARRAY[:, ::-1]),
]


@pytest.mark.parametrize(("name", "arguments", "expected"), COPIES)
def test_copies_match_numpy(name, arguments, expected):
    expected = torch.tensor(expected.copy())
    assert_close(run_op(name, X, *arguments), expected, check_stride=expected.shape[0] > 1)
    assert_close(run_op(f"{name}.out", X, *arguments, out=torch.empty(0), opcheck=()), expected)


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("npu_slice", ([1, 0, 2], [1, 2, 3]), "inside each dimension"),
        ("npu_reshape", ([-1, 6],), "every size"),
        ("npu_pad", ([-1, 0],), "paddings must be at least 0"),
        ("npu_stride_copy", ([100], [100], 0), "out of bounds"),
        ("npu_indexing", ([0], [1], [0]), "non-zero"),
    ],
)
def test_bad_geometry_is_refused(name, arguments, message):
    with pytest.raises(RuntimeError, match=message):
        run_op(name, X, *arguments, opcheck=())


def test_pad_counts_from_the_first_dimension():
    assert_close(run_op("npu_pad", X, [1, 0, 0, 2]).numpy(), np.pad(ARRAY, [(1, 0), (0, 2), (0, 0)]))


@pytest.mark.parametrize(
    ("shape", "first", "plain"),
    [
        ([8, 3], True, lambda x: x.permute(2, 0, 1).reshape(8, 3)),
        ([6, 2, 2], False, lambda x: x.view(6, 2, 2).movedim(2, 0)),
    ],
)
def test_confusion_transpose(shape, first, plain):
    assert_close(run_op("npu_confusion_transpose", X, [2, 0, 1], shape, first), plain(X))
    assert_same_gradients(lambda x: torch_npu.npu_confusion_transpose(x, [2, 0, 1], shape, first), plain, X)


def test_stride_add_counts_in_blocks_of_16_channels():
    first, second = torch.randn(1, 20, 2, 2), torch.randn(1, 32, 2, 2)
    expected = second[:, :16].clone()
    expected[:, :4] += first[:, 16:]
    assert_close(run_op("npu_stride_add", first, second, 1, 0, 1), expected)


def test_in_place_copies():
    assert_close(run_op("one_", X), torch.ones_like(X))
    assert_close(run_op("npu_view_copy", torch.zeros(4, 3, 2).permute(2, 1, 0), X, False), X)
    assert_close(run_op("copy_memory_", torch.zeros(6, 4), X), X.view(6, 4))


def test_pad_warns_of_paddings_beyond_the_last_dimension():
    with pytest.warns(UserWarning, match="paddings has no effect beyond the last dimension"):
        assert run_op("npu_pad", torch.ones(1), [1, 2, 3, 0]).tolist() == [0, 1, 0, 0]


def test_reshape_does_not_pass_over_can_refresh():
    with pytest.raises(NotImplementedError, match="can_refresh"):
        torch_npu.npu_reshape(X.npu(), [24], True)
