import pytest
import torch
from support import assert_same_gradients, run_op
from torch.testing import assert_close

import torch_npu


def test_gather_sparse_index_is_an_embedding():
    table, index = torch.randn(5, 3), torch.tensor([[4, 0], [4, 2]])
    assert_close(run_op("npu_gather_sparse_index", table, index), table[index])
    assert_same_gradients(lambda x: torch_npu.npu_gather_sparse_index(x, index.npu()), lambda x: x[index], table)
    with pytest.raises(RuntimeError, match=r"index must lie in \[0, 5\)"):
        torch_npu.npu_gather_sparse_index(table.npu(), index.npu() + 1)


def test_gather_sparse_index_gives_at_most_8_dimensions():
    table, index = torch.ones([1] * 5).npu(), torch.zeros([1] * 4).long().npu()
    assert torch_npu.npu_gather_sparse_index(table, index).dim() == 8
    with pytest.raises(RuntimeError, match="at most 8"):
        torch_npu.npu_gather_sparse_index(table, index[None])


@pytest.mark.parametrize("kind", ["max", "min"])
@pytest.mark.parametrize("keepdim", [False, True])
def test_extrema_have_int32_indices_and_gradients(kind, keepdim):
    x, fused, plain = torch.randn(3, 4, 2), getattr(torch_npu, f"npu_{kind}"), getattr(torch, kind)
    values, indices = plain(x, -2, keepdim)
    assert_close(run_op(f"npu_{kind}.dim", x, -2, keepdim), (values, indices.int()))
    assert_same_gradients(lambda x: fused(x, -2, keepdim)[0], lambda x: plain(x, -2, keepdim)[0], x)
    grad = run_op(f"npu_{kind}_backward", torch.ones_like(values), 1, indices.int(), x.shape, keepdim)
    assert_close(grad, (x == plain(x, 1, True)[0]).float())


def test_one_hot_puts_its_axis_where_asked_and_skips_other_labels():
    labels = torch.tensor([2, 0, 7]).int()
    expected = torch.tensor([[0.5, 0.5, 3], [3, 0.5, 0.5], [0.5, 0.5, 0.5]])
    assert_close(run_op("npu_one_hot", labels, -1, 3, 3, 0.5), expected)
    assert_close(run_op("npu_one_hot", labels, 0, 3, 3, 0.5), expected.T)


def test_one_hot_on_the_950_takes_its_dtype_from_the_values(use_chip):
    use_chip("950")
    assert_close(torch_npu.npu_one_hot(torch.tensor([1, 0]).npu(), -1, -1).cpu(), torch.tensor([[0, 1], [1, 0]]))


@pytest.mark.parametrize("kind", [0, 1])
def test_normalize_batch_uses_each_sequences_own_frames(kind):
    x, lengths = torch.randn(2, 3, 6), [4, 6]
    result = run_op("npu_normalize_batch", x, torch.tensor(lengths).int(), kind)
    for row, sequence, length in zip(result, x, lengths):
        deviation, mean = torch.std_mean(sequence[:, :length], None if kind else 1, keepdim=True)
        assert_close(row, (sequence - mean) / (deviation + 1e-5))
