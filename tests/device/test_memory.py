import gc
import pickle

import pytest
import torch
from torch.cuda import _memory_viz

from npusim.device import memory

MIB = 1 << 20
DEVICE = 6  # no other test leaves tensors here


@pytest.fixture(autouse=True)
def empty_device():
    gc.collect()
    torch.npu.empty_cache()
    with torch.npu.device(DEVICE):
        torch.npu.reset_peak_memory_stats()
        yield
        torch.npu.set_per_process_memory_fraction(1.0)
    memory.settings.clear()
    memory.configure({})


def allocate(size):
    return torch.empty(size, dtype=torch.uint8, device="npu")


@pytest.mark.parametrize(
    ("size", "allocated", "reserved"),
    [
        (0, 0, 0),
        (480, 512, 2 * MIB),
        (481, 1024, 2 * MIB),
        (MIB - 32, MIB, 2 * MIB),
        (MIB, MIB + 512, 20 * MIB),
        (10 * MIB, 10 * MIB + 512, 12 * MIB),
        (11 * MIB, 12 * MIB, 12 * MIB),  # too little is left to split off
    ],
)
def test_padding_rounding_and_segments(size, allocated, reserved):
    held = allocate(size)
    assert (torch.npu.memory_allocated(), torch.npu.memory_reserved()) == (allocated, reserved)
    assert torch.npu.memory_stats()["requested_bytes.all.current"] == held.numel()
    assert torch.npu.mem_get_info() == (62420 * MIB - reserved, 62420 * MIB)


def test_results_count_and_views_do_not():
    x = torch.ones(120, device="npu")
    held = [x + 1, x.view(2, -1), x.sum()]
    assert torch.npu.memory_allocated() == 3 * 512
    del held
    assert (torch.npu.memory_allocated(), torch.npu.max_memory_allocated()) == (512, 3 * 512)


def test_the_cache_is_reused_by_stream_and_emptied_by_segment():
    kept = allocate(4 * MIB)
    allocate(8 * MIB), allocate(9 * MIB)[0:0].clone()
    assert torch.npu.memory_reserved() == 40 * MIB
    with torch.npu.stream(torch.npu.Stream()):
        allocate(4 * MIB)
    assert torch.npu.memory_reserved() == 60 * MIB
    torch.npu.empty_cache()
    assert torch.npu.memory_stats()["inactive_split_bytes.all.current"] == 20 * MIB - kept.numel() - 512
    del kept
    torch.npu.empty_cache()
    assert torch.npu.memory_reserved() == 0


@pytest.mark.parametrize(
    "exhaust",
    [
        lambda: allocate(70 << 30),
        lambda: torch.ones(1, device="npu").expand(20 << 30) + 1,
        lambda: torch.outer(*torch.ones(2, 150_000, device="npu")),
    ],
)
def test_out_of_memory_comes_before_the_host_fills(exhaust):
    with pytest.raises(torch.OutOfMemoryError, match=r"NPU out of memory. Tried to allocate .* 60.96 GiB total"):
        exhaust()
    assert torch.ones(3, device="npu").sum().item() == 3


def test_untouched_memory_costs_the_host_nothing():
    huge = allocate(50 << 30)
    assert huge[-4:].fill_(2).sum().item() == 8 and torch.npu.memory_allocated() >= 50 << 30


def test_the_fraction_limits_and_the_cache_gives_way():
    torch.npu.set_per_process_memory_fraction(100 / 62420)
    allocate(60 * MIB)
    held = allocate(80 * MIB)
    assert torch.npu.memory_reserved() == held.numel() + 2 * MIB
    with pytest.raises(torch.OutOfMemoryError, match="MiB allowed"):
        held + 1
    with pytest.raises(ValueError, match="Invalid fraction"):
        torch.npu.set_per_process_memory_fraction(1.5)


def test_expandable_segments_join_freed_neighbours():
    torch.npu.memory._set_allocator_settings("expandable_segments:True")
    allocate(30 * MIB), allocate(30 * MIB)
    allocate(70 * MIB)
    assert torch.npu.memory_reserved() == 80 * MIB


def test_max_split_keeps_large_blocks_whole():
    torch.npu.memory._set_allocator_settings("max_split_size_mb:40")
    allocate(100 * MIB), allocate(0)
    allocate(30 * MIB)
    assert torch.npu.memory_reserved() == (102 + 32) * MIB


def test_power_of_two_divisions():
    torch.npu.memory._set_allocator_settings("roundup_power2_divisions:4")
    held = allocate(4 * MIB + 1)
    assert torch.npu.memory_allocated() == 5 * MIB > held.numel()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("turbo:True", "Unrecognized CachingAllocator option: turbo"),
        ("max_split_size_mb:5", "must be from 20"),
        ("expandable_segments:yes", "must be True or False"),
        ("expandable_segments:True,max_split_size_mb:64", "Keep one or the other"),
    ],
)
def test_bad_settings(monkeypatch, text, message):
    monkeypatch.setenv("PYTORCH_NPU_ALLOC_CONF", text)
    with pytest.raises(RuntimeError, match=message):
        memory.configure_from_environment()


def test_a_private_pool_keeps_its_cache():
    pool = torch.npu.MemPool()
    with torch.npu.use_mem_pool(pool):
        allocate(1)
    allocate(1)
    torch.npu.empty_cache()
    assert [segment["total_size"] for segment in pool.snapshot()] == [torch.npu.memory_reserved()] == [2 * MIB]


def test_pytorchs_viewer_reads_a_snapshot(tmp_path):
    torch.npu.memory._record_memory_history()
    held = allocate(3 * MIB)
    torch.npu.memory._dump_snapshot(tmp_path / "snapshot.pickle")
    torch.npu.memory._record_memory_history(None)
    snapshot = pickle.loads((tmp_path / "snapshot.pickle").read_bytes())
    *_, event = snapshot["device_traces"][DEVICE]
    assert (event["action"], event["size"], event["frames"][0]["name"]) == ("alloc", held.numel(), "allocate")
    assert "3.0MiB" in _memory_viz.trace(snapshot) and "total_reserved" in _memory_viz.segsum(snapshot)


def test_the_summary_and_the_accelerator_interface():
    held = allocate(3 * MIB - 32)
    assert "3072 KiB" in torch.npu.memory_summary()
    assert torch.accelerator.memory_allocated() == held.numel() + 32
