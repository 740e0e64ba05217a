import pytest
import torch
from support import run_op
from torch.testing import assert_close

import torch_npu


@pytest.mark.parametrize("name", ["npu_scatter_nd_update", "npu_scatter_nd_update_"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.int8, torch.bool])
def test_nd_update_writes_each_addressed_row(name, dtype):
    table, updates = (torch.randn(3, 4, 5) * 9).to(dtype), (torch.randn(3, 5) * 9).to(dtype)
    expected = table.clone()
    expected[2, 1], expected[0, 3] = updates[0], updates[2]
    assert_close(run_op(name, table, torch.tensor([[2, 1], [-1, -1], [0, 3]]), updates), expected)


def test_nd_update_writes_through_a_view():
    cache = torch.zeros(4, 6).npu()
    torch_npu.npu_scatter_nd_update_(cache[:, ::2], torch.tensor([[3]]).int().npu(), torch.ones(1, 3).npu())
    assert cache.nonzero().tolist() == [[3, 0], [3, 2], [3, 4]]


@pytest.mark.parametrize(
    ("indices", "updates", "message"),
    [
        (torch.tensor([[4]]), torch.ones(1, 2), r"must lie in \[0, 4\)"),
        (torch.tensor([[1]]), torch.ones(2, 2), "updates must have shape"),
        (torch.tensor([[1]]), torch.ones(1, 2).half(), r"npu_scatter_nd_update\.same_dtype"),
        (torch.tensor([1]), torch.ones(2), r"npu_scatter_nd_update\.rank"),
        (torch.tensor([[1]]).short(), torch.ones(1, 2), "DT_INT16"),
    ],
)
def test_a_refused_nd_update_changes_nothing(indices, updates, message):
    table = torch.zeros(4, 2).npu()
    with pytest.raises(RuntimeError, match=message):
        torch_npu.npu_scatter_nd_update_(table, indices.npu(), updates.npu())
    assert not table.any()


@pytest.mark.parametrize("name", ["scatter_update", "scatter_update_"])
@pytest.mark.parametrize("axis", [1, -2, -1])
def test_scatter_update_writes_a_run_for_each_batch(name, axis):
    cache = torch.randn(2, 5, 5, 5)
    updates, expected = torch.randn(2, 5, 5, 5).narrow(axis, 0, 2), cache.clone()
    for batch, start in enumerate([3, 0]):
        expected.narrow(axis, start, 2)[batch] = updates[batch]
    assert_close(run_op(name, cache, torch.tensor([3, 0]), updates, axis), expected)


def test_scatter_update_takes_pairs_and_refuses_a_run_past_the_end():
    result = run_op("scatter_update", torch.zeros(3, 4), torch.tensor([[2, 2]]), torch.ones(1, 2), 1)
    assert result.nonzero().tolist() == [[2, 2], [2, 3]]
    with pytest.raises(RuntimeError, match="starts of 2 positions"):
        run_op("scatter_update", torch.zeros(3, 4), torch.tensor([[2, 3]]), torch.ones(1, 2), 1, opcheck=())


def test_an_in_place_update_is_functionalized_through_a_view():
    def write(cache, updates):
        torch_npu.scatter_update_(cache[1:], torch.tensor([2]).npu(), updates, 1)
        return cache + 1

    cache = torch.zeros(2, 3).npu()
    assert torch.func.functionalize(write)(cache, torch.ones(1, 1).npu()).tolist() == [[1, 1, 1], [1, 1, 2]]
    assert cache.tolist() == [[0, 0, 0], [0, 0, 1]]


def test_scatter_list_honours_lengths_and_the_mask():
    caches, updates = [torch.zeros(4, 1) for _ in range(3)], torch.arange(1.0, 7).view(3, 2, 1)
    rest = torch.tensor([[1, 2], [3, 1], [0, 2]]), updates, torch.tensor([1, 1, 0], dtype=torch.uint8)
    expected = [[0, 1, 2, 0], [0, 0, 0, 3], [0, 0, 0, 0]]
    assert torch.stack(run_op("npu_scatter_list", caches, *rest)).flatten(1).tolist() == expected
    caches = [each.npu() for each in caches]
    torch_npu.npu_scatter_list_(caches, *(each.npu() for each in rest))
    assert torch.stack(caches).flatten(1).tolist() == expected


def test_scatter_adds_the_missing_dimension():
    result = run_op("npu_scatter", torch.zeros(2, 2), torch.tensor([1, 0]).int(), torch.tensor([5.0, 7.0]), 0)
    assert result.tolist() == [[0, 7], [5, 0]]


@pytest.mark.parametrize("name", ["_npu_index_add", "_npu_index_add_"])
def test_index_add_accumulates_repeats(name):
    source = torch.tensor([[1.0, 2.0], [4.0, 8.0]])
    assert run_op(name, torch.ones(3), torch.tensor([[0, 2], [2, 2]]), source, alpha=2).tolist() == [3, 1, 29]


def test_masked_fill_range_fills_each_row_in_order():
    start, end = torch.tensor([[0, 1], [1, 3]]).int(), torch.tensor([[2, 2], [3, 4]]).int()
    result = run_op("npu_masked_fill_range", torch.zeros(2, 4), start, end, torch.tensor([1.0, 2.0]))
    assert result.tolist() == [[1, 2, 2, 0], [0, 1, 0, 2]]


@pytest.mark.parametrize(
    ("name", "positions"),
    [("npu_scatter_nd_update", [[[1]]]), ("npu_masked_fill_range", [[[1]], [[2]]])],
)
def test_values_of_another_dtype_break_a_rule(monkeypatch, name, positions):
    arguments = torch.zeros(3), *(torch.tensor(each).int() for each in positions)
    assert run_op(name, *arguments, torch.ones(1)).tolist() == [0, 1, 0]
    with pytest.raises(RuntimeError, match=rf"\[{name}\.same_dtype\]"):
        run_op(name, *arguments, torch.ones(1).half(), opcheck=())
    monkeypatch.setenv("NPUSIM_RULES", "off")
    assert run_op(name, *arguments, torch.ones(1).half()).tolist() == [0, 1, 0]


@pytest.mark.parametrize("index", [-1, 2])
def test_scatter_refuses_an_index_outside_the_dimension(index):
    with pytest.raises(RuntimeError, match=r"indices must lie in \[0, 2\)"):
        run_op("npu_scatter", torch.zeros(2, 2), torch.tensor([1, index]), torch.ones(2), 0, opcheck=())
