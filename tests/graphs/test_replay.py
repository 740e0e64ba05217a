"""Captured work runs only on replay, on the same memory."""

import copy
import gc
import json
import os
import threading
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import torch_npu


def test_only_a_replay_computes(captured):
    x, total = torch.arange(4.0, device="npu"), torch.zeros(4, device="npu")
    graph, y = captured(lambda: total.add_(x) * 2)
    assert total.tolist() == [0] * 4
    assert y.isnan().all()
    graph.replay()
    x.fill_(10)
    graph.replay()
    assert total.tolist() == [10, 11, 12, 13]
    assert y.tolist() == [20, 22, 24, 26]


def test_host_values_are_frozen_and_rebinding_a_name_changes_nothing(captured):
    inputs = {"x": torch.ones(2, device="npu"), "scale": torch.tensor(3.0), "shift": 1}
    graph, y = captured(lambda: inputs["x"] * inputs["scale"] + inputs["shift"])
    inputs["scale"].fill_(100)
    inputs.update(x=torch.zeros(2, device="npu"), shift=100)
    graph.replay()
    assert y.tolist() == [4, 4]


def _out_argument(x):
    out = x.new_empty(0)
    torch.mul(x, x, out=out)
    return out


def _written_through_views(x):
    y = torch.zeros_like(x)
    y[1:].copy_(x[:-1])
    y.t()[0] += 1
    return y.t()[1:]


def _with_gradients(norm):
    def program(x):
        inputs = [part.half().requires_grad_() for part in (x, x[0])]
        return torch.autograd.grad(norm(*inputs), inputs, x.half())

    return program


PROGRAMS = {
    "layer norm": _with_gradients(lambda x, weight: F.layer_norm(x, [4], weight)),
    "group norm": _with_gradients(lambda x, weight: F.group_norm(x, 2, weight)),
    "batch norm": _with_gradients(lambda x, weight: F.batch_norm(x, None, None, weight, training=True)),
    "batch norm in eval": lambda x: F.batch_norm(x, x[0], x[1].abs()),
    "out=": _out_argument,
    "views": _written_through_views,
    "several results": lambda x: (*x.sort(0), *x.topk(2)),
    "lists": lambda x: torch.cat(torch._foreach_add(list(x.unbind()), 1)),
    "factories": lambda x: x + torch.arange(4, device=x.device) + torch.eye(4, device=x.device),
    "casts": lambda x: (x.half() @ x.half()).float().view(torch.int32),
    "indices": lambda x: x[x[:, 0].argsort()].index_put_((x[0].argmax()[None],), x[:1]),
    "attention": lambda x: F.scaled_dot_product_attention(*[x[None, None]] * 3, is_causal=True),
    "convolution": lambda x: F.conv2d(x[None, None], x[None, None, :2, :2]),
    "conjugates": lambda x: torch.view_as_real(torch.complex(x, x).conj() * 2),
    "custom": lambda x: torch_npu.npu_rms_norm(x, x[0]),
    "one_hot": lambda x: F.one_hot(x.argmax(0), 4),
    "loss": lambda x: F.cross_entropy(x, x.argmin(0)),
    "changed view": lambda x: (x + 1).t_().unsqueeze_(0) * 2,
}


@pytest.mark.parametrize("program", PROGRAMS.values(), ids=PROGRAMS)
def test_a_replay_equals_eager_mode_on_new_values(captured, program):
    x = torch.randn(4, 4, device="npu")
    graph, results = captured(lambda: program(x))
    for _ in range(2):
        x.normal_()
        graph.replay()
        assert_close(results, program(x), rtol=0, atol=0)


def test_a_write_that_the_schema_hides_waits_for_the_replay(captured):
    q, k, cos, sin = (torch.randn(1, 2, 1, 128, device="npu").half() for _ in range(4))
    before = q.clone()
    expected = torch_npu.npu_apply_rotary_pos_emb(q.clone(), k.clone(), cos, sin)
    graph, _ = captured(lambda: torch_npu.npu_apply_rotary_pos_emb(q, k, cos, sin))
    assert torch.equal(q, before)
    graph.replay()
    assert_close((q, k), expected)


def test_indices_need_be_valid_only_at_replay(captured):
    table, index = torch.arange(3.0, device="npu"), torch.tensor([7], device="npu")
    graph, row = captured(lambda: table[index])
    with pytest.raises((IndexError, RuntimeError), match="out of"):
        graph.replay()
    index.fill_(2)
    graph.replay()
    assert row.tolist() == [2]


def test_a_wrong_shape_is_reported_by_the_capture(captured):
    x = torch.ones(2, 3, device="npu")
    with pytest.raises(RuntimeError, match=r"2x3|\[2, 3\]"):
        captured(lambda: x @ x)


def test_each_replay_draws_what_eager_mode_would(captured):
    x = torch.ones(64, device="npu")

    def draw():
        return torch.rand(64, device="npu") + F.dropout(x)

    expected = [draw(), draw()]
    torch.manual_seed(0)
    graph, y = captured(draw)
    for wanted in expected:
        graph.replay()
        assert torch.equal(y, wanted)


@pytest.mark.parametrize("autocast", [False, True])
def test_a_whole_training_step(captured, autocast):
    model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, 1)).npu()
    twin, x = copy.deepcopy(model), torch.zeros(6, 4, device="npu")

    def step(net):
        with torch.autocast("npu", enabled=autocast, cache_enabled=False):
            net(x).float().square().mean().backward()
        torch.optim.SGD(net.parameters(), lr=0.1).step()
        net.zero_grad()

    graph, _ = captured(lambda: step(model))
    assert_close(model.state_dict(), twin.state_dict())
    for _ in range(3):
        x.normal_()
        graph.replay()
        step(twin)
    assert_close(model.state_dict(), twin.state_dict())


def test_a_capturable_adam(captured):
    weights = [nn.Parameter(torch.ones(3, device="npu")) for _ in range(2)]
    optimisers = [torch.optim.Adam([weight], lr=0.1, capturable=True) for weight in weights]
    for weight, optimiser in zip(weights, optimisers):
        weight.grad = torch.arange(3.0, device="npu")
        optimiser.step()
    graph, _ = captured(optimisers[0].step)
    for _ in range(2):
        graph.replay()
        optimisers[1].step()
    assert_close(*weights)


def test_a_replay_ignores_the_callers_modes(captured):
    x = torch.randn(4, 4, device="npu", requires_grad=True)
    with torch.inference_mode():
        graph, y = captured(lambda: x @ x)
    with torch.autocast("npu"), torch.device("meta"):
        graph.replay()
    assert torch.equal(y, x @ x)


def test_a_tiled_weight_stays_tiled(captured, internal_formats):
    x = torch.randn(4, 32, device="npu").half()
    weight = torch_npu.npu_format_cast(torch.randn(32, 20, device="npu").half(), torch_npu.Format.FRACTAL_NZ)
    graph, y = captured(lambda: x @ weight)
    graph.replay()
    assert torch.equal(y, x @ weight)
    assert torch_npu.get_npu_format(weight) == torch_npu.Format.FRACTAL_NZ


def test_pinned_memory_is_read_and_written_at_replay(captured):
    source, target = torch.zeros(2).pin_memory(), torch.zeros(2).pin_memory()
    graph, _ = captured(lambda: target.copy_(source.to("npu", non_blocking=True) + 1, non_blocking=True))
    assert target.tolist() == [0, 0]
    source.fill_(4)
    graph.replay()
    assert target.tolist() == [5, 5]


def test_a_side_stream_joins_the_capture(captured):
    x, side = torch.zeros(2, device="npu"), torch.npu.Stream()

    def fork_and_join():
        side.wait_stream(torch.npu.current_stream())
        with torch.npu.stream(side):
            assert torch.npu.is_current_stream_capturing()
            x.add_(1)
        torch.npu.current_stream().wait_stream(side)

    graph, _ = captured(fork_and_join)
    assert x.tolist() == [0, 0]
    graph.replay()
    assert x.tolist() == [1, 1]
    assert not torch.npu.is_current_stream_capturing()


def test_work_on_an_unrelated_stream_runs_at_once_and_is_left_out(captured):
    x, other = torch.zeros(1, device="npu"), torch.npu.Stream()

    def elsewhere():
        with torch.npu.stream(other):
            x.add_(1)

    captured(elsewhere)[0].replay()
    assert x.item() == 1


def test_a_graph_on_another_device(captured):
    x = torch.ones(2, device="npu:1")
    with torch.npu.device(1):
        graph, y = captured(lambda: x + torch.ones(2, device="npu"), stream=torch.npu.Stream())
    graph.replay()
    assert (y.device, y.tolist(), torch.npu.current_device()) == (x.device, [2, 2], 0)


def test_another_packages_operator_is_captured_as_its_parts(captured):
    calls = []
    with torch.library._scoped_library("graph_test", "DEF") as library:
        library.define("double(Tensor x) -> Tensor")
        library.impl("double", lambda x: calls.append(1) or x * 2, "PrivateUse1")
        x = torch.ones(1, device="npu")
        graph, y = captured(lambda: torch.ops.graph_test.double(x))
        x.fill_(4)
        graph.replay()
    assert (y.item(), len(calls)) == (8, 1)


def test_graphs_that_share_a_pool_share_its_memory(captured):
    x = torch.ones(1 << 21, device="npu")

    def reserved_by_two(**options):
        gc.collect()
        torch.npu.empty_cache()
        before = torch.npu.memory_reserved()
        graphs = [captured(lambda: (x + 1).sum(), **options)[0] for _ in range(2)]
        assert (graphs[0].pool() == graphs[1].pool()) == bool(options)
        torch.npu.empty_cache()
        held = torch.npu.memory_reserved() - before
        graphs.clear()
        torch.npu.empty_cache()
        assert torch.npu.memory_reserved() == before
        return held

    assert reserved_by_two() == 2 * reserved_by_two(pool=torch.npu.graph_pool_handle()) > x.nbytes


def test_a_replay_allocates_nothing_outside_its_pool(captured):
    x = torch.ones(1 << 21, device="npu")
    graph, _ = captured(lambda: (x + 1).mul(2).sum())
    torch.npu.empty_cache()
    before = torch.npu.memory_reserved()
    graph.replay()
    assert torch.npu.memory_reserved() == before


def test_reset_allows_another_capture(captured, tmp_path):
    x = torch.zeros(1, device="npu")
    graph, _ = captured(lambda: x.add_(1))
    graph.reset()
    with torch.npu.graph(graph):
        x.sub_(1)
    graph.replay()
    graph.debug_dump(tmp_path / "graph.json")
    assert x.item() == -1
    assert json.loads((tmp_path / "graph.json").read_text()) == [{"name": "aten::sub_.Tensor"}]


def test_graphed_modules_train_like_eager_ones():
    parts = nn.Sequential(nn.Linear(4, 8), nn.Tanh()).npu(), nn.Linear(8, 2).npu()
    twin = copy.deepcopy(nn.Sequential(*parts))
    samples = ((torch.zeros(3, 4, device="npu"),), (torch.zeros(3, 8, device="npu", requires_grad=True),))
    model = nn.Sequential(*torch.npu.make_graphed_callables(parts, samples))
    for x in torch.randn(3, 3, 4, device="npu"):
        for net in (model, twin):
            net.zero_grad()
            net(x).square().sum().backward()
            torch.optim.SGD(net.parameters(), lr=0.1).step()
    assert_close(model.state_dict(), twin.state_dict())
    other_batch = torch.randn(5, 4, device="npu")
    assert_close(model.eval()(other_batch), twin(other_batch))


def test_a_graphed_function_keeps_the_structure_of_its_results():
    sample = torch.zeros(2, device="npu", requires_grad=True)
    graphed = torch.npu.make_graphed_callables(lambda x: {"square": x * x, "sign": x > 0}, (sample,))
    x = torch.tensor([-1.0, 3.0], device="npu", requires_grad=True)
    results = graphed(x)
    results["square"].sum().backward()
    assert (results["sign"].tolist(), x.grad.tolist()) == ([False, True], [-2, 6])


def test_what_make_graphed_callables_refuses():
    x, hooked = torch.zeros(2, device="npu"), nn.Identity()
    hooked.register_forward_hook(lambda *call: None)
    with pytest.raises(RuntimeError, match="only Tensors"):
        torch.npu.make_graphed_callables(torch.add, (x, 1))
    with pytest.raises(RuntimeError, match="hooks"):
        torch.npu.make_graphed_callables(hooked, (x,))
    with pytest.raises(RuntimeError, match="autocast caching"), torch.autocast("npu"):
        torch.npu.make_graphed_callables(torch.neg, (x,))


def test_attention_dropout_has_the_same_mask_in_forward_and_backward(captured):
    q = torch.randn(1, 2, 8, 16, device="npu").half().requires_grad_()

    def step():
        y = torch_npu.npu_fusion_attention_v3(q, q, q, 2, "BNSD", keep_prob=0.5)[0]
        return y.detach(), *torch.autograd.grad(y.sum(), q)

    state, expected = torch.npu.get_rng_state(), [step(), step()]
    graph, results = captured(step)
    torch.npu.set_rng_state(state)
    for wanted in expected:
        graph.replay()
        assert_close(results, wanted)


def _resident_mib():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") >> 20


def test_a_capture_touches_no_memory(captured):
    cache, index = torch.empty(1 << 27, device="npu"), torch.zeros(1, dtype=torch.int64, device="npu")
    growth = []

    def work(target):
        before = _resident_mib()
        results = target.index_copy_(0, index, target.new_ones(1)) * 2, target.clone(), target.long().cumsum(0)
        growth.append(_resident_mib() - before)
        return results

    captured(lambda: work(cache[:8]))  # torch imports modules for its Meta kernels
    before = _resident_mib()
    _, (doubled, copied, sums) = captured(lambda: work(cache))
    assert max(growth[1], _resident_mib() - before) < 32
    assert doubled[-3:].isnan().all() and copied[:3].isnan().all() and sums[-3:].tolist() == [0] * 3


def test_a_capture_runs_no_kernel(captured):
    zero = torch.zeros(1, dtype=torch.int64, device="npu")
    graph, _ = captured(lambda: zero.remainder(zero))
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        graph.replay()


def test_a_write_through_an_expanded_view(captured):
    x = torch.zeros(4, device="npu")
    graph, _ = captured(lambda: x.expand(2, 4).fill_(1))
    assert x.tolist() == [0] * 4
    graph.replay()
    assert x.tolist() == [1] * 4


@pytest.mark.parametrize("sizes", [[0], [0, 16], [64]])
def test_a_replay_refuses_memory_that_was_freed(captured, sizes):
    x = torch.ones(4, device="npu")
    graph, _ = captured(lambda: x * 2)
    graph.replay()
    for size in sizes:
        x.untyped_storage().resize_(size)
    with pytest.raises(RuntimeError, match=r"float32 \[4\] on npu:0\) whose memory was freed"):
        graph.replay()


def test_memory_that_a_capture_allocates_and_frees_by_resizing(captured):
    x, buffer = torch.ones(4, device="npu"), torch.empty(4, device="npu")
    buffer.untyped_storage().resize_(0)

    def unshard_and_reshard():
        buffer.untyped_storage().resize_(16)
        result = buffer.copy_(x) * 2
        buffer.untyped_storage().resize_(0)
        return result

    graph, y = captured(unshard_and_reshard)
    graph.replay()
    assert (y.tolist(), buffer.untyped_storage().nbytes()) == ([2] * 4, 0)


def test_another_threads_work_on_the_capturing_stream_is_captured(captured):
    x = torch.zeros(2, device="npu")

    def add_on(stream):
        with torch.npu.stream(stream):
            x.add_(1)

    def from_a_thread():
        (thread := threading.Thread(target=add_on, args=(torch.npu.current_stream(),))).start()
        thread.join()

    graph, _ = captured(from_a_thread)
    assert x.tolist() == [0, 0]
    graph.replay()
    graph.replay()
    assert x.tolist() == [2, 2]


def test_a_format_cast_is_replayed(captured, use_cann):
    use_cann("9.1.0")
    x = torch.zeros(20, 20, device="npu").half()
    graph, y = captured(lambda: x @ torch_npu.npu_format_cast(x, torch_npu.Format.FRACTAL_NZ))
    x.fill_(1)
    graph.replay()
    assert (y == 20).all()
