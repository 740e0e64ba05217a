import threading

import pytest
import torch

import torch_npu
from npusim.device.streams import watch_streams


def test_the_stream_context_nests_and_switches_device():
    first, second = torch.npu.Stream(), torch.npu.Stream("npu:2", priority=-1)
    with torch.npu.stream(first):
        with torch.npu.stream(second), torch.npu.stream(None):
            assert (torch.npu.current_stream(), torch.npu.current_device(), second.priority) == (second, 2, -1)
        assert torch.npu.current_stream() == torch.accelerator.current_stream() == first
    assert torch.npu.current_stream(2) == torch.npu.default_stream(2) != torch.npu.current_stream()


def test_each_thread_has_its_own_stream():
    seen = []
    with torch.Stream("npu") as stream:
        thread = threading.Thread(target=lambda: seen.append(torch.npu.current_stream()))
        thread.start(), thread.join()
        assert torch.npu.current_stream() == stream
    assert seen == [torch.npu.default_stream()]


@pytest.mark.parametrize("make", [torch.npu.Event, lambda **options: torch.Event("npu", **options)])
def test_events(make):
    start, end, untimed = make(enable_timing=True), make(enable_timing=True), make()
    with pytest.raises((RuntimeError, ValueError), match="must be recorded"):
        start.elapsed_time(end)
    for event in (start, end, untimed):
        event.record()
    end.synchronize()
    assert end.query() and start.elapsed_time(end) == -end.elapsed_time(start) >= 0
    with pytest.raises((RuntimeError, ValueError), match="enable_timing=True"):
        start.elapsed_time(untimed)


def test_watchers_see_what_orders_the_streams():
    actions, side, x = [], torch.npu.Stream(), torch.ones(1, device="npu")

    def watcher(action, device, stream, subject):
        actions.append((action, stream == side.stream_id))

    watch_streams(watcher)
    side.wait_stream(torch.npu.current_stream())
    x.record_stream(side)
    torch_npu.erase_stream(x, side)
    watch_streams(watcher, False)
    assert actions == [("record_event", False), ("wait_event", True), ("record_stream", True), ("erase_stream", True)]


def test_pinned_memory():
    pinned = torch.arange(4.0).pin_memory()
    assert pinned.is_pinned() and pinned[1:].is_pinned() and not torch.ones(1).is_pinned()
    back = pinned.to("npu", non_blocking=True).to("cpu", non_blocking=True)
    assert back.is_pinned() and back.tolist() == [0, 1, 2, 3]
    assert torch.npu.host_memory_stats()["allocated_bytes.current"] >= 32


def test_sync_debug_mode():
    x = torch.ones(2, device="npu")
    torch.npu.set_sync_debug_mode("error")
    try:
        (x + 1).to("cpu", non_blocking=True)
        for wait in (x.cpu, x.nonzero, x[0].item):
            with pytest.raises(RuntimeError, match="synchronizing NPU operation"):
                wait()
    finally:
        torch.npu.set_sync_debug_mode(0)
