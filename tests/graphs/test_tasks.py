"""Task groups, updates, external events, host functions, and looking inside a graph."""

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from ranks import on_ranks
from torch.distributed import _functional_collectives as functional
from torch.testing import assert_close

import torch_npu


class Decoding:
    """One query over a cache, of which only a length given on the host is in use."""

    def __init__(self):
        self.q, self.k, self.v = (torch.randn(1, 2, length, 16, device="npu").half() for length in (1, 8, 8))

    def attend(self, length, operator=torch_npu.npu_fused_infer_attention_score, **extras):
        options = {"num_heads": 2, "input_layout": "BNSD", "scale": 0.25, "actual_seq_lengths_kv": [length]}
        return operator(self.q, self.k, self.v, **options, **extras)[0]

    def check(self, result, length):
        q, k, v = (tensor.cpu().float()[:, :, :length] for tensor in (self.q, self.k, self.v))
        assert_close(result.cpu(), F.scaled_dot_product_attention(q, k, v).half())


@pytest.mark.parametrize("replay_first", [False, True])
def test_a_task_group_is_updated_behind_an_external_event(captured, replay_first):
    problem, event, side = Decoding(), torch.npu.ExternalEvent(), torch.npu.Stream()
    out = [torch.empty_like(problem.q), torch.empty(1, device="npu")]

    def attend(length):
        problem.attend(length, torch_npu.npu_fused_infer_attention_score.out, out=out)

    def work():
        stream = torch.npu.current_stream()
        event.wait(stream)
        event.reset(stream)
        torch.npu.graph_task_group_begin(stream)
        attend(8)
        return torch.npu.graph_task_group_end(stream), out[0].clone()

    def update(length):
        with torch.npu.stream(side):
            torch.npu.graph_task_update_begin(side, handle)
            attend(length)
            torch.npu.graph_task_update_end(side)
            event.record(side)

    graph, (handle, result) = captured(work)
    for length in (3, 5):
        if replay_first:
            graph.replay()
        update(length)
        if not replay_first:
            graph.replay()
        problem.check(result, length)


def test_update_changes_the_lengths_of_each_attention_call(captured):
    problem = Decoding()
    graph, results = captured(lambda: [problem.attend(8).clone() for _ in range(2)], auto_dispatch_capture=True)
    for lengths in ([2, 6], [4]):
        problem.q.normal_()
        graph.update(cpu_update_input=[{"actual_seq_lengths_kv": [length]} for length in lengths])
        graph.replay()
        problem.check(results[0], lengths[0])
        problem.check(results[1], lengths[-1])
    with pytest.raises(RuntimeError, match="2 operators"):
        graph.update([{}] * 3)
    with pytest.raises(RuntimeError, match="auto_dispatch_capture"):
        captured(list)[0].update([{}])


def test_a_registered_handler_makes_an_operator_updatable(captured):
    @torch.npu.register_npu_graph_handler("roll.default")
    class Roll(torch.npu.NpuGraphOpHandler):
        UPDATE_SPECS = {"roll.default": [("arg", 1, "shifts")]}  # noqa: RUF012

    x = torch.arange(3, device="npu")
    graph, y = captured(lambda: x.roll(1), auto_dispatch_capture=True)
    graph.update([{"shifts": [2]}])
    graph.replay()
    assert y.tolist() == [1, 2, 0]


def test_waiting_for_an_event_that_never_comes_is_an_error_not_a_hang(captured):
    x, event = torch.zeros(1, device="npu"), torch.npu.ExternalEvent()
    graph, _ = captured(lambda: (event.wait(), x.add_(1)))
    graph.replay()
    try:
        for wait in (torch.npu.synchronize, x.item):
            with pytest.raises(RuntimeError, match="ExternalEvent that has not been recorded"):
                wait()
    finally:
        event.record(torch.npu.Stream())
    assert x.item() == 1


def test_groups_must_be_paired(captured):
    with pytest.raises(RuntimeError, match="capturing stream"):
        torch.npu.graph_task_group_begin(torch.npu.Stream())
    with pytest.raises(RuntimeError, match="inside a task group"):
        captured(lambda: torch.npu.graph_task_group_begin(torch.npu.current_stream()))
    with pytest.raises(RuntimeError, match="needs a graph_task_update_begin"):
        torch.npu.graph_task_update_end(torch.npu.Stream())


def test_a_host_function_runs_in_every_replay(captured):
    calls = []
    graph, _ = captured(lambda: torch.npu._launch_host_func(torch.npu.current_stream(), calls.append, "called"))
    assert not calls
    graph.replay()
    graph.replay()
    assert calls == ["called"] * 2


def test_printing_happens_at_replay(captured, capsys):
    x = torch.zeros(2, device="npu")
    graph, _ = captured(lambda: torch_npu.print_npugraph_tensor(x + 1, tensor_name="y"))
    assert not capsys.readouterr().out
    x.fill_(2)
    graph.replay()
    torch_npu.print_npugraph_tensor(torch.tensor(1))
    assert capsys.readouterr().out.splitlines() == [
        "y=tensor([3., 3.]), shape=(2,), dtype=torch.float32",
        "tensor(1), shape=(), dtype=torch.int64",
    ]


def test_saving_names_files_by_device_and_call(captured, tmp_path):
    x, path = torch.zeros(2, device="npu"), str(tmp_path / "x.bin")
    torch_npu.save_npugraph_tensor([x, x], save_path=path)
    torch_npu.save_npugraph_tensor(x, save_path=path, overwrite=True)
    graph, _ = captured(lambda: torch_npu.save_npugraph_tensor(x.add_(1), save_path=path))
    graph.replay()
    graph.replay()
    zeros = torch.zeros(2)
    expected = {"x_device_0_0.bin": [zeros, zeros], "x_device_0.bin": zeros, "x_device_0_1.bin": zeros + 2}
    assert_close({file.name: torch.load(file) for file in tmp_path.iterdir()}, expected)
    with pytest.raises(ValueError, match="file name"):
        torch_npu.save_npugraph_tensor(x, save_path=f"{tmp_path}/")
    with pytest.raises(ValueError, match="same device"):
        torch_npu.save_npugraph_tensor([x, x.to(1)], save_path=path)


def test_super_kernels_change_no_value(captured):
    x = torch.ones(1, device="npu")
    graph, (_, y, _) = captured(
        lambda: (torch.npu.super_kernel_scope_begin("a"), x + 1, torch_npu.super_kernel_scope_end("a"))
    )
    graph.super_kernel_optimize({"split_mode": 4})
    graph.replay()
    assert y.item() == 2
    with pytest.raises(RuntimeError, match="non-empty"):
        torch.npu.super_kernel_scope_begin(" ")
    with pytest.raises(RuntimeError, match="Invalid optimize_options param key"):
        graph.super_kernel_optimize({"faster": 1})


@on_ranks(2)
def test_collectives_run_at_replay(rank, size):
    x, gathered, graph = torch.zeros(2, device="npu"), torch.zeros(4, device="npu"), torch.npu.NPUGraph()
    dist.barrier()
    with torch.npu.graph(graph):
        total = x * 2
        dist.all_reduce(total)
        dist.all_gather_into_tensor(gathered, x, async_op=True).wait()
        again = functional.all_reduce(total, "sum", dist.group.WORLD) + 0
    for step in (1, 2):
        x.fill_(step + rank)
        graph.replay()
        assert total.tolist() == [4 * step + 2] * 2
        assert gathered.tolist() == [step, step, step + 1, step + 1]
        assert again.tolist() == [8 * step + 4] * 2


def test_an_external_stream_is_a_known_one_by_its_number():
    stream = torch.npu.Stream(1, priority=-1)
    with torch.npu.stream(torch.npu.ExternalStream(stream.npu_stream)):
        assert torch.npu.current_stream() == stream
    with pytest.raises(ValueError, match="must be the npu_stream"):
        torch.npu.ExternalStream(0x1234)
