import torch
from support import run_op

import torch_npu

check_gradients = torch.ops.npu._amp_foreach_non_finite_check


def test_the_register_stays_set_until_it_is_cleared(use_chip):
    use_chip("910A")
    status = run_op("npu_alloc_float_status", torch.ones(8))
    assert status.tolist() == [0] * 8
    status, large = status.npu(), torch.tensor([60000.0]).half().npu()
    torch_npu.npu_clear_float_status(status)
    assert (large / 2).item() == 30000 and torch_npu.npu_get_float_status(status).tolist() == [0] * 8
    assert (large * 2).item() == 65504
    for _ in range(2):
        assert torch_npu.npu_get_float_status(status).tolist() == [1] + [0] * 7
    assert torch_npu.npu_clear_float_status(status).tolist() == [0] * 8
    assert not torch_npu.npu_get_float_status(status).any()


def test_the_gradient_check_finds_what_is_not_finite():
    finite = torch.ones(2).npu()
    assert not check_gradients([finite, finite])
    for value in (torch.inf, -torch.inf, torch.nan):
        assert check_gradients([finite, torch.tensor([1, value]).npu()])


def test_the_gradient_check_reads_and_clears_the_register(use_chip):
    use_chip("910A")
    saturated = torch.tensor([60000.0]).half().npu() * 2
    assert check_gradients([saturated])
    assert not check_gradients([saturated])


def test_a_graph_reads_and_clears_the_register_at_each_replay(use_chip):
    use_chip("910A")
    torch.npu.set_compile_mode(jit_compile=False)  # or this chip captures nothing
    x, status, graph = torch.ones(1).half().npu(), torch.zeros(8).npu(), torch.npu.NPUGraph()
    torch_npu.npu_clear_float_status(status)
    x * 60000 * 2
    with torch.npu.graph(graph):
        torch_npu.npu_clear_float_status(status)
        x * 2
        found = torch_npu.npu_get_float_status(status)
    assert torch_npu.npu_get_float_status(status)[0] == 1  # the capture cleared nothing
    for value, expected in [(1, 0), (60000, 1), (1, 0)]:
        x.fill_(value)
        graph.replay()
        assert found[0] == expected


def test_the_status_is_eight_float32_words_whatever_it_is_given():
    torch.testing.assert_close(run_op("npu_alloc_float_status", torch.ones(2, 3).int()), torch.zeros(8))
