"""The memory that a launch can reach. Every access is held to one storage, so a wild one touches nothing else."""

import gc
import linecache
import weakref
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from npusim.device import formats
from npusim.rules.rule import Rule
from npusim.triton import rules
from npusim.triton.state import Line, kernel_line, running
from npusim.triton.types import dtype
from npusim.triton.values import tensor

_known: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()  # the device's storages, when last looked for
_frozen = 0  # how many objects were frozen by then


class Region:
    """The storage of the argument `name`, which itself starts `origin` bytes in."""

    def __init__(self, name: str, owner: torch.Tensor) -> None:
        self.name, self.owner, self.origin = name, owner, owner.storage_offset() * owner.itemsize
        self.address, self.bytes = owner.untyped_storage().data_ptr(), formats.raw_bytes(owner).numpy()
        self._views: dict[tuple[dtype, int], Any] = {}

    def view(self, kind: dtype, skipped: int = 0) -> Any:
        if (kind, skipped) not in self._views:
            end = len(self.bytes) - (len(self.bytes) - skipped) % kind.itemsize
            self._views[kind, skipped] = self.bytes[skipped:end].view(kind.numpy)
        return self._views[kind, skipped]


def report(rule: Rule, what: str, line: Line | None = None, subject: str = "") -> None:
    """Once for each line and argument of a launch."""
    execution, (file, number) = running(), line or kernel_line()
    if not execution.is_trial and (key := (rule, file, number, subject)) not in execution.reported:
        execution.reported.add(key)
        source = linecache.getline(file, number).strip()
        rule.broken(f"Kernel {execution.name}, program {execution.program}: {what}\n{file}:{number}  {source}", subject)


def _objects() -> list[Any]:
    """`gc.freeze`, which vLLM calls, hides objects. They are thawed for a moment, once for each such call."""
    global _frozen
    if gc.get_freeze_count() <= _frozen:
        return gc.get_objects()
    gc.unfreeze()
    gc.collect()  # garbage would never be freed once frozen
    found = gc.get_objects()
    gc.freeze()
    _frozen = gc.get_freeze_count()
    return found


def _region_at(address: int) -> Region | None:
    """For a pointer that was made from an integer."""
    execution = running()
    for region in execution.regions:
        if 0 <= address - region.address < len(region.bytes):
            return region
    for is_fresh in (False, True):
        if is_fresh and "storages" not in execution.reported:
            execution.reported.add("storages")
            found = (each for each in _objects() if type(each) in (torch.Tensor, torch.nn.Parameter))
            _known.update(each.untyped_storage() for each in found if each.is_npu and each.layout == torch.strided)
        for storage in list(_known):
            if 0 <= address - storage.data_ptr() < storage.nbytes():
                owner = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
                execution.regions.append(Region(f"the tensor at {storage.data_ptr():#x}", owner))
                return execution.regions[-1]
    return None


def _by_address(addresses: Any, kind: dtype, wanted: Any, verb: str) -> Iterator[tuple[Region, Any, Any, Any]]:
    left = np.ones(addresses.shape, bool) if wanted is None else np.array(wanted)
    while left.any():
        address = int(addresses[left][0])
        region = _region_at(address)
        skipped = (address - region.address) % kind.itemsize if region else 0
        if region is None or address - region.address + kind.itemsize > len(region.bytes):
            report(rules.OUT_OF_BOUNDS, f"it {verb} the address {address:#x}, which is in no tensor.")
            left &= (addresses >> 12 != address >> 12) if region is None else addresses != address
            continue
        memory = region.view(kind, skipped)
        places, misaligned = np.divmod(addresses - (region.address + skipped), kind.itemsize)
        lanes = left & (places >= 0) & (places < len(memory)) & (misaligned == 0)
        left &= ~lanes
        yield region, memory, places[lanes], lanes


def reach(pointer: tensor, wanted: Any, verb: str) -> Iterator[tuple[Region, Any, Any, Any]]:
    """The lanes that are `wanted` and inside a storage: (region, its elements, places there, lanes or None for all)."""
    region, places, kind = pointer.region, pointer.data, pointer.dtype.element_ty
    if region is None:
        yield from _by_address(np.asarray(places), kind, wanted, verb)
        return
    memory = region.view(kind)
    chosen = places if wanted is None else np.asarray(places)[wanted]
    if not chosen.size:
        return
    # As unsigned numbers, negative places are huge.
    if (chosen.view(np.uint64).max() >= len(memory)) if chosen.ndim else not 0 <= chosen < len(memory):
        inside = (places >= 0) & (places < len(memory))
        stray = np.asarray(places)[~inside if wanted is None else wanted & ~inside][0]
        first, count = region.origin // kind.itemsize, len(memory)
        where = f"element {stray - first} of {region.name}, whose memory holds {-first} to {count - first - 1}"
        report(rules.OUT_OF_BOUNDS, f"it {verb} {where}.", subject=region.name)
        wanted = inside if wanted is None else wanted & inside
        chosen = np.asarray(places)[wanted]
    yield region, memory, chosen, wanted
