"""What a capture refuses, each beside a near twin that it accepts."""

import threading

import pytest
import torch

import torch_npu

HOST_WAIT = "107027[^$]*Not allow to synchronize captured-stream"


def _recorded_event():
    return torch.npu.current_stream().record_event()


def _with_side_stream(x, join):
    side = torch.npu.Stream()
    side.wait_stream(torch.npu.current_stream())
    with torch.npu.stream(side):
        x.add_(1)
    if join:
        torch.npu.current_stream().wait_stream(side)


def _attention(x, keep_prob):
    q = x.new_ones(1, 1, 4, 16).half()
    return torch_npu.npu_fusion_attention(q, q, q, 1, "BNSD", keep_prob=keep_prob)


def _pinned():
    return torch.ones(4).pin_memory()


CASES = {
    "item": (HOST_WAIT, lambda x: x.sum().item(), lambda x: x.sum()),
    "if": (HOST_WAIT, lambda x: x if x.any() else -x, lambda x: torch.where(x.any(), x, -x)),
    "nonzero": (HOST_WAIT, lambda x: x.nonzero(), lambda x: x != 0),
    "mask": (HOST_WAIT, lambda x: x[x > 0], lambda x: x.masked_fill(x > 0, 0)),
    "unique": (HOST_WAIT, lambda x: x.unique(), lambda x: x.sort()),
    "stream": (HOST_WAIT, lambda x: torch.npu.current_stream().synchronize(), lambda x: torch.npu.Stream().query()),
    "device": ("capture-synchronize", lambda x: torch.npu.synchronize(), lambda x: torch.npu.synchronize(1)),
    "event": ("capture-synchronize", lambda x: _recorded_event().synchronize(), lambda x: _recorded_event().wait()),
    "to host": ("107030", lambda x: x.cpu(), lambda x: _pinned().copy_(x, non_blocking=True)),
    "print": ("107030", repr, torch_npu.print_npugraph_tensor),
    "literal": ("107030", lambda x: torch.tensor([1], device="npu"), lambda x: torch.full([1], 1, device="npu")),
    "pageable": (
        "capture-pageable-copy",
        lambda x: x.copy_(torch.ones(4), non_blocking=True),
        lambda x: x.copy_(_pinned(), non_blocking=True),
    ),
    "fallback": ("capture-cpu-fallback", lambda x: torch.fmax(x, x), lambda x: torch.maximum(x, x)),
    "randperm": ("during NPU graph capture", lambda x: torch.randperm(4, device="npu"), torch.rand_like),
    "attention dropout": ("capture-random", lambda x: _attention(x, 0.9), lambda x: _attention(x, 1)),
    "seed": ("same as the original seed", lambda x: torch.manual_seed(1), lambda x: torch.manual_seed(0)),
    "offset": ("during NPU graph capture", lambda x: torch.npu._get_rng_state_offset(), lambda x: None),
    "unjoined": ("107025", lambda x: _with_side_stream(x, False), lambda x: _with_side_stream(x, True)),
}


@pytest.mark.filterwarnings("ignore:.*fall back")
@pytest.mark.parametrize(("phrase", "illegal", "legal"), CASES.values(), ids=CASES)
def test_a_capture_refuses(captured, phrase, illegal, legal):
    x = torch.ones(4, device="npu")
    with pytest.raises(RuntimeError, match=phrase):
        captured(lambda: illegal(x))
    assert torch.npu.current_stream() == torch.npu.default_stream()
    captured(lambda: legal(x))[0].replay()
    illegal(x)


def test_a_custom_operator_may_read_values_inside(captured):
    x, weight = torch.randn(4, 8, device="npu").half(), torch.randn(2, 8, 8, device="npu").half()
    ends = torch.tensor([1, 4], device="npu")
    graph, (y,) = captured(
        lambda: torch_npu.npu_grouped_matmul([x], [weight], group_list=ends, split_item=3, group_type=0)
    )
    ends[0] = 3
    graph.replay()
    torch.testing.assert_close(y, torch.cat([x[:3] @ weight[0], x[3:] @ weight[1]]))


def test_aclop_kernels_cannot_be_captured(captured, internal_formats):
    x = torch.ones(16, 16, device="npu").half()
    tiled = torch_npu.npu_format_cast(x, torch_npu.Format.FRACTAL_NZ)
    with pytest.raises(RuntimeError, match="Cannot run aclop operators"):
        captured(lambda: tiled.abs())
    captured(lambda: x.abs())
    torch.npu.set_compile_mode(jit_compile=True)
    with pytest.raises(RuntimeError, match="Cannot run aclop operators"):
        captured(lambda: x.abs())


@pytest.mark.parametrize(("mode", "refusals"), [("global", 2), ("thread_local", 1), ("relaxed", 0)])
def test_the_error_mode_says_which_threads_may_copy(captured, mode, refusals):
    x, other, errors = torch.ones(1, device="npu"), torch.npu.Stream(), []

    def copy():
        try:
            with torch.npu.stream(other):
                x.cpu()
        except RuntimeError as error:
            errors.append(error)

    def on_two_threads():
        copy()
        (thread := threading.Thread(target=copy)).start()
        thread.join()

    captured(on_two_threads, capture_error_mode=mode)
    assert len(errors) == refusals


def test_the_life_cycle_is_checked(captured):
    graph = torch.npu.NPUGraph()
    for method in (graph.replay, graph.pool):
        with pytest.raises(RuntimeError, match="without a preceding successful capture"):
            method()
    with pytest.raises(RuntimeError, match="non-default stream"):
        graph.capture_begin()
    with torch.npu.stream(torch.npu.Stream()):
        with pytest.raises(RuntimeError, match="Unknown capture error mode"):
            graph.capture_begin(capture_error_mode="lenient")
        graph.capture_begin()
        with pytest.raises(RuntimeError, match="same stream"), torch.npu.stream(torch.npu.Stream()):
            graph.capture_end()
        graph.capture_end()
        with pytest.raises(RuntimeError, match="already owns a captured graph"):
            graph.capture_begin()
    with pytest.raises(RuntimeError, match="capture-replay"):
        captured(graph.replay)


def test_with_its_rule_off_a_read_gives_the_value_at_capture(captured, monkeypatch):
    monkeypatch.setenv("NPUSIM_DISABLE", "capture-host-wait")
    x = torch.tensor(3.0, device="npu")
    assert captured(lambda: (x * 2).item())[1] == 6


def test_such_a_read_changes_no_memory(captured, monkeypatch):
    monkeypatch.setenv("NPUSIM_DISABLE", "capture-host-wait,capture-blocking-copy")
    x = torch.arange(3.0, device="npu")
    _, found = captured(lambda: (x.add_(1).nonzero().shape, x.mul_(2).tolist()))
    assert found == ((3, 1), [2, 4, 6]) and x.tolist() == [0, 1, 2]
