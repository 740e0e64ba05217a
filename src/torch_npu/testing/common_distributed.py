"""Process groups and skips for tests that need several devices."""

import functools
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

import torch_npu
from torch_npu.testing.common_utils import Test, _SkipWhenRun


class TestSkip(NamedTuple):
    exit_code: int
    message: str


TEST_SKIPS = {
    "multi-npu": TestSkip(75, "Multi-NPU condition not satisfied"),
    **{f"multi-npu-{count}": TestSkip(75, f"Need at least {count} ASCEND devices") for count in range(1, 9)},
    "hccl": TestSkip(76, "c10d not compiled with HCCL support"),
    "known_issues": TestSkip(77, "Test skipped due to known issues"),
}


class _NeedsDevices(_SkipWhenRun):
    def __init__(self, count: int) -> None:
        self.count = count

    def reason(self) -> str | None:
        if torch_npu.npu.device_count() >= self.count:
            return None
        return f"Multi-NPU {self.count} condition not satisfied. NPUSIM_DEVICES sets the number of devices."


def skipIfUnsupportMultiNPU(npu_number_needed: int) -> Callable[[Test], Test]:
    return _NeedsDevices(npu_number_needed)


def init_pg(backend: str = "hccl", world_size: int = 1, rank: int = 0, file_name: str = "file://") -> None:
    """Join the default group through a file. Under hccl, the rank also selects the device."""
    if backend not in ("hccl", "gloo"):
        raise RuntimeError(f"Backend {backend} not supported! Use hccl or gloo.")
    if backend == "hccl":
        if world_size > torch_npu.npu.device_count():
            raise RuntimeError(f"Need at least {world_size} ASCEND devices. NPUSIM_DEVICES sets their number.")
        torch_npu.npu.set_device(rank)
    dist.init_process_group(backend, f"file://{file_name}", world_size=world_size, rank=rank)


def with_comms(func: Test) -> Test:
    """Run a method of a multi-process test case inside a process group: hccl, or gloo if devices are too few."""
    if func is None:
        raise RuntimeError("Test function is None.")

    @functools.wraps(func)
    def in_group(self: Any, *args: Any, **kwargs: Any) -> None:
        backend = "hccl" if self.world_size <= torch_npu.npu.device_count() else "gloo"
        init_pg(backend, self.world_size, self.rank, self.file_name)
        torch_npu.npu.manual_seed(0)
        func(self, *args, **kwargs)
        self.destroy_pg()

    return in_group


def _reset_dynamo() -> None:
    torch.compiler.reset()
    torch._dynamo.utils.counters.clear()


@contextmanager
def _dynamo_dist_per_rank_init(rank: int, world_size: int, init_pg_: bool = True) -> Iterator[None]:
    """One rank of a test of `torch.compile`: a fresh compiler, and a group on the port that all ranks assume."""
    os.environ.update(MASTER_ADDR="localhost", MASTER_PORT="6789")
    torch_npu.npu.set_device(rank)
    if init_pg_:
        dist.init_process_group("hccl", world_size=world_size, rank=rank)
    _reset_dynamo()
    try:
        yield
    finally:
        _reset_dynamo()
        if init_pg_:
            dist.destroy_process_group()
