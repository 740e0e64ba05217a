"""The settings and the statistics of the caching allocator, which itself is in the core."""

import os
import re
import sys
from collections.abc import Callable
from typing import Any

from npusim.device.core import native
from npusim.rules.notices import warn_once
from npusim.target import machine
from npusim.target.chips import MIB, Family
from npusim.target.errors import Code, suffix
from npusim.target.releases import since

STATISTICS = (
    "allocation",
    "segment",
    "active",
    "inactive_split",
    "allocated_bytes",
    "reserved_bytes",
    "active_bytes",
    "inactive_split_bytes",
    "requested_bytes",
)
POOLS = ("all", "small_pool", "large_pool")
FIGURES = ("current", "peak", "allocated", "freed")
_POWERS = 16  # size classes of roundup_power2_divisions, from 1 MiB

settings: dict[str, Any] = {}
fractions: dict[int, float] = {}


def _number(kind: type, low: float, high: float = float("inf")) -> Callable[[str], Any]:
    def parse(text: str) -> Any:
        if not low <= (value := kind(text)) <= high:
            raise ValueError(f"it must be from {low} to {high}")
        return value

    return parse


def _choice(**choices: Any) -> Callable[[str], Any]:
    def parse(text: str) -> Any:
        if text not in choices:
            raise ValueError(f"it must be {' or '.join(choices)}")
        return choices[text]

    return parse


def _divisions(text: str) -> list[int]:
    """`4`, or `[256:1,512:2,>:8]` with sizes in MiB."""
    divisions: list[int] = []
    for entry in text.strip("[]").split(",") if text.startswith("[") else [f">:{text}"]:
        size, _, count = entry.partition(":")
        if int(count) < 0 or int(count).bit_count() > 1 or (size != ">" and int(size).bit_count() != 1):
            raise ValueError("sizes and divisions must be powers of two")
        last = _POWERS if size == ">" else min(int(size).bit_length(), _POWERS)
        divisions += [int(count)] * (last - len(divisions))
    return divisions + [0] * (_POWERS - len(divisions))


_switch = _choice(**{"True": True, "False": False})
_PARSERS: dict[str, Callable[[str], Any]] = {
    "max_split_size_mb": _number(int, 20),
    "garbage_collection_threshold": _number(float, 0, 1),
    "expandable_segments": _switch,
    "roundup_power2_divisions": _divisions,
    "large_segment_size_mb": _number(int, 11),
    "segment_size_mb": _number(int, 20, 512),
    "per_process_memory_fraction": _number(float, 0, 1),
    # The rest tune the driver: they are checked and stored.
    "page_size": _choice(**{"1g": "1g", "1G": "1g", "1GB": "1g"}),
    "base_addr_aligned_kb": _number(int, 0, 16),
    "max_non_split_rounding_mb": _number(int, 1),
    "pinned_max_round_threshold_mb": _number(int, 1),
    "pinned_max_cached_size_mb": _number(int, 1),
    "pinned_reserve_segment_size_mb": _number(int, 1),
    "multi_stream_lazy_reclaim": _switch,
    "pinned_use_background_threads": _switch,
    "pin_memory_expandable_segments": _switch,
    "pinned_mem_register": _switch,
    "throw_on_npumalloc_oom": _switch,
    "release_lock_on_npumalloc": _switch,
}


def parse_settings(text: str) -> dict[str, Any]:
    found = {}
    for entry in re.findall(r"(?:\[[^\]]*\]|[^,])+", text.replace(" ", "")):
        key, _, value = entry.partition(":")
        if key not in _PARSERS:
            raise RuntimeError(
                f"Unrecognized CachingAllocator option: {key}. Choose from {', '.join(_PARSERS)}." + suffix()
            )
        try:
            found[key] = _PARSERS[key](value)
        except ValueError as error:
            raise RuntimeError(f"CachingAllocator option {key} cannot be {value!r}: {error}." + suffix()) from None
    if found.get("expandable_segments") and found.keys() & {"max_split_size_mb", "garbage_collection_threshold"}:
        raise RuntimeError(
            "`max_split_size_mb` or `garbage_collection_threshold` cannot be enabled with `expandable_segments`. "
            "Keep one or the other." + suffix()
        )
    return found


def configure(changes: dict[str, Any]) -> None:
    settings.update(changes)
    if settings.get("pin_memory_expandable_segments") and machine.cann() not in since("8.5.0"):
        warn_once("pin_memory_expandable_segments needs CANN 8.5.0 or later, so it is now False.")
        settings["pin_memory_expandable_segments"] = False
    expandable = settings.get("expandable_segments", False)
    segment = settings.get("large_segment_size_mb") or (expandable and settings.get("segment_size_mb")) or 20
    native.configure_allocator(
        machine.capacity(),
        settings["max_split_size_mb"] * MIB if "max_split_size_mb" in settings else -1,
        segment * MIB,
        settings.get("roundup_power2_divisions", []),
        settings.get("garbage_collection_threshold", 0.0),
        expandable,
        os.environ.get("PYTORCH_NO_NPU_MEMORY_CACHING", "0") == "0",
        0 if machine.chip().family == Family.A5 and machine.cann() in since("9.1.0") else 32,
    )
    if "per_process_memory_fraction" in changes:
        for device in range(len(machine.visible_devices())):
            set_fraction(device, changes["per_process_memory_fraction"])


def configure_from_environment() -> None:
    texts = [os.environ[name] for name in ("PYTORCH_NPU_ALLOC_CONF", "PYTORCH_ALLOC_CONF") if os.environ.get(name)]
    if len(texts) > 1:
        raise RuntimeError(
            "Both PYTORCH_NPU_ALLOC_CONF and PYTORCH_ALLOC_CONF are set. Unset one." + suffix(Code.VALUE)
        )
    configure(parse_settings("".join(texts)))


def set_fraction(device: int, fraction: float) -> None:
    native.set_memory_fraction(device, fraction)
    fractions[device] = fraction


def statistics(device: int) -> dict[str, Any]:
    numbers = iter(native.memory_stats(device))
    found: dict[str, Any] = {name: {pool: dict(zip(FIGURES, numbers)) for pool in POOLS} for name in STATISTICS}
    found |= {name: dict(zip(FIGURES, numbers)) for name in ("oversize_allocations", "oversize_segments")}
    return found | dict(zip(("num_alloc_retries", "num_ooms", "max_split_size"), numbers))


# Each distinct call stack is kept once, so recording costs memory by place, not by allocation.
_stack_numbers: dict[tuple[tuple[str, int, str], ...], int] = {}


def allocation_stack() -> int:
    frames = []
    frame = sys._getframe(1).f_back
    while frame:
        frames.append((frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_name))
        frame = frame.f_back
    return _stack_numbers.setdefault(tuple(frames), len(_stack_numbers))


def _frames_by_number() -> dict[int, list[dict[str, Any]]]:
    keys = ("filename", "line", "name")
    stacks = list(_stack_numbers.items())
    return {-1: []} | {number: [dict(zip(keys, frame)) for frame in stack] for stack, number in stacks}


def segments() -> list[dict[str, Any]]:
    """In the form that PyTorch's memory viewer reads."""
    numbers, frames = iter(native.memory_segments()), _frames_by_number()
    found = []
    for device, stream, pool, small, expandable, count in zip(*[numbers] * 6):
        blocks = [
            {
                "address": address,
                "size": size,
                "requested_size": requested,
                "state": "active_allocated" if requested else "inactive",
                "frames": frames[stack] if requested else [],
            }
            for _, address, size, requested, stack in zip(range(count), *[numbers] * 4)
        ]
        used = sum(block["size"] for block in blocks if block["requested_size"])
        found.append(
            {
                "device": device,
                "address": blocks[0]["address"],
                "total_size": sum(block["size"] for block in blocks),
                "allocated_size": used,
                "active_size": used,
                "requested_size": sum(block["requested_size"] for block in blocks),
                "stream": stream,
                "segment_type": "small" if small else "large",
                "segment_pool_id": (0, pool),
                "is_expandable": bool(expandable),
                "frames": [],
                "blocks": blocks,
            }
        )
    return sorted(found, key=lambda segment: (segment["device"], segment["address"]))


def trace(device: int) -> list[dict[str, Any]]:
    actions, flat = native.memory_trace(device)
    frames = _frames_by_number()
    return [
        {
            "action": action,
            "device_free" if action == "oom" else "addr": address,
            "size": size,
            "stream": stream,
            "time_us": time,
            "frames": frames[stack],
        }
        for action, address, size, stream, time, stack in zip(actions, *[iter(flat)] * 5)
    ]
