"""The caching allocator as a program sees it."""

import collections
import contextlib
import itertools
import pickle
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from npusim.device import memory, runtime
from npusim.device.core import native
from npusim.device.streams import stream_action
from npusim.target import machine
from npusim.target.errors import Code, suffix
from torch_npu.npu import _device, streams
from torch_npu.npu._device import Device, _existing_index, _get_device_index, device_count

__all__ = [
    "MemPool",
    "NPUPluggableAllocator",
    "caching_allocator_alloc",
    "caching_allocator_delete",
    "change_current_allocator",
    "empty_cache",
    "empty_virt_addr_cache",
    "get_allocator_backend",
    "get_per_process_memory_fraction",
    "host_empty_cache",
    "host_memory_stats",
    "host_memory_stats_as_nested_dict",
    "max_memory_allocated",
    "max_memory_cached",
    "max_memory_reserved",
    "mem_get_info",
    "memory_allocated",
    "memory_cached",
    "memory_reserved",
    "memory_snapshot",
    "memory_stats",
    "memory_stats_as_nested_dict",
    "memory_summary",
    "reset_accumulated_host_memory_stats",
    "reset_accumulated_memory_stats",
    "reset_max_memory_allocated",
    "reset_max_memory_cached",
    "reset_peak_host_memory_stats",
    "reset_peak_memory_stats",
    "set_per_process_memory_fraction",
    "use_mem_pool",
]

_raw_allocations: dict[int, torch.Tensor] = {}
_pool_numbers = itertools.count(1)


def _flattened(nested: dict[str, Any], prefix: str = "") -> collections.OrderedDict[str, int]:
    flat: dict[str, int] = {}
    for key, value in nested.items():
        flat |= _flattened(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value}
    return collections.OrderedDict(sorted(flat.items()))


def memory_stats_as_nested_dict(device: Device = None) -> dict[str, Any]:
    return memory.statistics(_get_device_index(device, optional=True)) if runtime.started else {}


def memory_stats(device: Device = None) -> dict[str, int]:
    return _flattened(memory_stats_as_nested_dict(device))


def _figure(device: Device, statistic: str, figure: str) -> int:
    stats = memory_stats_as_nested_dict(device)
    return stats[statistic]["all"][figure] if stats else 0


def memory_allocated(device: Device = None) -> int:
    return _figure(device, "allocated_bytes", "current")


def max_memory_allocated(device: Device = None) -> int:
    return _figure(device, "allocated_bytes", "peak")


def memory_reserved(device: Device = None) -> int:
    return _figure(device, "reserved_bytes", "current")


def max_memory_reserved(device: Device = None) -> int:
    return _figure(device, "reserved_bytes", "peak")


def reset_peak_memory_stats(device: Device = None) -> None:
    native.reset_memory_stats(_get_device_index(device, optional=True), True)


def reset_accumulated_memory_stats(device: Device = None) -> None:
    native.reset_memory_stats(_get_device_index(device, optional=True), False)


def _renamed(old: str, new: Any) -> Any:
    def call(device: Device = None) -> Any:
        warnings.warn(f"torch_npu.npu.{old} now calls torch_npu.npu.{new.__name__}", DeprecationWarning, stacklevel=2)
        return new(device)

    call.__name__ = call.__qualname__ = old
    return call


memory_cached = _renamed("memory_cached", memory_reserved)
max_memory_cached = _renamed("max_memory_cached", max_memory_reserved)
reset_max_memory_allocated = _renamed("reset_max_memory_allocated", reset_peak_memory_stats)
reset_max_memory_cached = _renamed("reset_max_memory_cached", reset_peak_memory_stats)


def mem_get_info(device: Device = None) -> tuple[int, int]:
    """Free and total bytes. Other processes take nothing from a simulated card."""
    index = _existing_index(device)
    runtime.start()
    return machine.capacity() - memory_reserved(index), machine.capacity()


def empty_cache() -> None:
    stream_action("empty_cache", 0, 0, 0)
    native.empty_cache()


def empty_virt_addr_cache() -> None:
    """As `empty_cache`: the physical pages that the chip would keep are not simulated."""
    native.empty_cache()


def set_per_process_memory_fraction(fraction: float, device: Device = None) -> None:
    runtime.start()
    if not isinstance(fraction, float):
        raise TypeError("Invalid type for fraction argument, must be `float`" + suffix(Code.TYPE))
    if not 0 <= fraction <= 1:
        raise ValueError(f"Invalid fraction value: {fraction}. Allowed range: 0~1" + suffix(Code.VALUE))
    memory.set_fraction(_get_device_index(device, optional=True), fraction)


def get_per_process_memory_fraction(device: Device = None) -> float:
    runtime.start()
    return memory.fractions.get(_existing_index(device), 1.0)


def get_allocator_backend() -> str:
    return "native"


def _set_allocator_settings(settings: str) -> None:
    runtime.start()
    memory.configure(memory.parse_settings(settings))


def caching_allocator_alloc(size: int, device: Device = None, stream: torch.Stream | None = None) -> int:
    with streams.stream(stream), _device.device(device):
        block = torch.empty(size, dtype=torch.uint8, device="npu")
    _raw_allocations[block.data_ptr()] = block
    return block.data_ptr()


def caching_allocator_delete(mem_ptr: int) -> None:
    if _raw_allocations.pop(mem_ptr, None) is None and mem_ptr:
        raise RuntimeError(f"invalid device pointer: {mem_ptr:#x} did not come from caching_allocator_alloc")


def _size(count: int) -> str:
    power = min(max(abs(count).bit_length() - 7, 0) // 10, 4)
    return f"{count >> 10 * power} {('B  ', 'KiB', 'MiB', 'GiB', 'TiB')[power]}"


def memory_summary(device: Device = None, abbreviated: bool = False) -> str:
    index = _existing_index(device)
    stats = memory.statistics(index)
    titles = {
        "allocated_bytes": "Allocated memory",
        "active_bytes": "Active memory",
        "requested_bytes": "Requested memory",
        "reserved_bytes": "NPU reserved memory",
        "inactive_split_bytes": "Non-releasable memory",
        "allocation": "Allocations",
        "active": "Active allocs",
        "segment": "NPU reserved segments",
        "inactive_split": "Non-releasable allocs",
    }
    rule = "-" * 75
    lines = [f"PyTorch NPU memory summary, device ID {index}".center(75), rule]
    lines += [f"NPU OOMs: {stats['num_ooms']}   |   npuMalloc retries: {stats['num_alloc_retries']}".center(75), rule]
    lines.append("Metric".center(23) + "|".join(["", " Cur Usage  ", " Peak Usage ", " Tot Alloc  ", " Tot Freed  "]))
    for name, title in titles.items():
        rows = {title: "all", "      from large pool": "large_pool", "      from small pool": "small_pool"}
        lines.append(rule)
        for label, pool in itertools.islice(rows.items(), 1 if abbreviated else None):
            cells = map(_size if name.endswith("bytes") else str, stats[name][pool].values())
            lines.append(f" {label:<22}" + "".join(f"|{cell:>11} " for cell in cells))
    return "".join(f"|{line}|\n" for line in ["=" * 75, *lines, "=" * 75])


def memory_snapshot(mempool_id: tuple[int, int] | None = None) -> list[dict[str, Any]]:
    return [found for found in memory.segments() if mempool_id in (None, found["segment_pool_id"])]


def _record_memory_history(
    enabled: str | bool | None = "all",
    context: str | None = "all",
    stacks: str = "all",
    max_entries: int = sys.maxsize,
    device: Device = None,
) -> None:
    """Recording covers every device, as upstream's does, and the stacks are Python's."""
    enabled = {True: "all", False: None}[enabled] if isinstance(enabled, bool) else enabled
    for name, value, allowed in (
        ("enabled", enabled, (None, "state", "all")),
        ("context", context, (None, "state", "alloc", "all")),
        ("stacks", stacks, ("python", "all")),
    ):
        if value not in allowed:
            raise RuntimeError(f"expected {name} to be one of {allowed}, but got {value!r}" + suffix())
    runtime.start()
    native.record_history(max_entries if enabled == "all" else 0, bool(enabled and context), enabled is None)


def _snapshot(device: Device = None) -> dict[str, Any]:
    """The snapshot covers every device, as upstream's does."""
    return {"segments": memory.segments(), "device_traces": [memory.trace(index) for index in range(device_count())]}


def _dump_snapshot(filename: str = "dump_snapshot.pickle") -> None:
    Path(filename).write_bytes(pickle.dumps(_snapshot()))


def _new_pool_id() -> tuple[int, int]:
    return 0, next(_pool_numbers)


_OWN_ALLOCATOR = "npusim cannot call an allocator written for CANN"


class NPUPluggableAllocator:
    """Exists so that projects can name it."""

    def __init__(self, path_to_so_file: str, alloc_fn_name: str, free_fn_name: str) -> None:
        raise NotImplementedError(f"{_OWN_ALLOCATOR}; turn off the feature that needs one, such as vLLM's sleep mode.")


def change_current_allocator(allocator: NPUPluggableAllocator) -> None:
    raise NotImplementedError(f"{_OWN_ALLOCATOR}; keep the default one.")


class MemPool:
    """A pool whose cached blocks serve only allocations made under `use_mem_pool`."""

    def __init__(self, allocator: None = None) -> None:
        self.id = _new_pool_id()
        self.allocator = allocator
        if allocator is not None:
            raise NotImplementedError(f"{_OWN_ALLOCATOR}; leave allocator=None.")

    def snapshot(self) -> list[dict[str, Any]]:
        return memory_snapshot(self.id)

    def __del__(self, release: Any = native.release_pool) -> None:  # bound early: globals vanish at exit
        release(self.id[1])


@contextlib.contextmanager
def use_mem_pool(pool: MemPool, device: Device = None) -> Iterator[None]:
    index = _existing_index(device)
    previous = native.exchange_pool(index, pool.id[1])
    try:
        yield
    finally:
        native.exchange_pool(index, previous)


def host_memory_stats_as_nested_dict() -> dict[str, Any]:
    """Pinned memory is not cached here, so whatever is allocated is active."""
    numbers = iter(native.pinned_stats())
    count, size = (dict(zip(memory.FIGURES, numbers)) for _ in range(2))
    stats = {"allocations": count, "active_requests": count, "allocated_bytes": size, "active_bytes": size}
    return stats | {"num_host_alloc": count["allocated"], "num_host_free": count["freed"]}


def host_memory_stats() -> dict[str, int]:
    return _flattened(host_memory_stats_as_nested_dict())


def reset_peak_host_memory_stats() -> None:
    native.reset_pinned_stats(True)


def reset_accumulated_host_memory_stats() -> None:
    native.reset_pinned_stats(False)


def host_empty_cache() -> None:
    """Pinned memory goes back to the host as soon as it is freed, so its cache is always empty."""
