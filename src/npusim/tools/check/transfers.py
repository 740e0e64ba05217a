"""Finds the host, or another stream, using pinned memory that a `non_blocking` copy may still be using.

The core reports the CPU's operators on that memory. A write through NumPy is no operator, so the source of a small
upload is also compared with what it held, when the host next waits or copies from it.
"""

import ctypes
import functools
import sys
import traceback
import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from npusim.device.calls import find_schema
from npusim.device.core import native
from npusim.rules.rule import Rule
from npusim.rules.running import EARLY_ARRAY, HOST_RACE
from npusim.tools.check import races
from npusim.tools.check.journals import Journal
from npusim.tools.check.views import View, view_of

_LARGEST_COMPARED = 1 << 20  # bytes
_LAST_STEP_OF_A_READ = "aten::resolve_neg"  # of tolist() and numpy(), which then go on without an operator
_FIRST_STEP_OF_NUMPY = "aten::detach"  # tolist() lacks it


@dataclass(eq=False)
class _Transfer:
    access: races.Access  # `written` is about the host's memory, so it is true of a download
    view: View
    content: bytes | None


@functools.cache
def _writes(name: str) -> tuple[bool, ...] | None:
    """For each argument, whether it is written. None if the operator touches no values, or leaves that to others."""
    schema, packet = find_schema(name), name.partition(".")[0]
    aliases = [argument.alias_info for argument in schema.arguments]
    is_view = any(alias and not alias.is_write for alias in aliases)
    is_composite = torch._C._dispatch_has_kernel_for_dispatch_key(name, "CompositeImplicitAutograd")
    takes_metadata = packet.endswith(("_like", "set_", "resize_", "as_strided_", "_unsafe_view")) or packet.startswith(
        ("aten::new_", "aten::is_", "aten::_to_copy", "aten::clone", "aten::sym_")
    )
    if name != _LAST_STEP_OF_A_READ and (is_view or is_composite or takes_metadata):
        return None
    return tuple(bool(alias and alias.is_write) for alias in aliases)


def _instructions() -> list[tuple[object, int]]:
    """Equal for the operators that one call from Python runs."""
    return [(frame.f_code, frame.f_lasti) for frame, _ in traceback.walk_stack(sys._getframe(2))]


class Transfers:
    """The copies that the host has not waited for. The caller holds the detector's lock."""

    def __init__(self, journal: Journal, detector: races.Detector) -> None:
        self._journal, self._detector = journal, detector
        self._pending: dict[int, list[_Transfer]] = {}  # by the storage's address
        self._finalizers: dict[int, Callable[[], object]] = {}
        self._detached_at: list[tuple[object, int]] = []

    def _report(self, message: str, transfer: _Transfer, rule: Rule = HOST_RACE) -> None:
        doing = "writing" if transfer.access.written else "reading"
        copy = f"a non_blocking copy on {races.lane_name(transfer.access.lane)}"
        self._journal.record(rule, f"{message} that {copy} may still be {doing}.", other=transfer.access.origin[0])

    def _compare(self, address: int, transfer: _Transfer) -> None:
        content, transfer.content = transfer.content, None
        if content is not None and ctypes.string_at(address + transfer.view.start, len(content)) != content:
            message = "The host changed the source of this non_blocking copy before it had waited for the copy."
            self._journal.record(HOST_RACE, message, origin=transfer.access.origin)

    def _forget(self, address: int) -> None:
        """The allocator holds freed pinned memory back until its copies are done."""
        self._pending.pop(address, None)
        self._finalizers.pop(address, None)
        native.watch_host_storage(address, False)

    def begin(self, host: Tensor, access: races.Access) -> None:
        storage = host.untyped_storage()
        address, view = storage.data_ptr(), view_of((host.itemsize, int(host.storage_offset()), host.numel(), 1))
        if address not in self._pending:
            self._pending[address], self._finalizers[address] = [], weakref.finalize(storage, self._forget, address)
            native.watch_host_storage(address, True)
        kept = []
        for earlier in self._pending[address]:
            if view.overlaps(earlier.view):
                self._compare(address, earlier)
                is_ordered = self._detector.is_before(earlier.access, access.lane)
                if (earlier.access.written or access.written) and not is_ordered:
                    self._report(f"A copy on {races.lane_name(access.lane)} uses pinned memory", earlier)
                if is_ordered and access.written >= earlier.access.written and view.covers(earlier.view):
                    continue
            kept.append(earlier)
        is_compared = not access.written and host.nbytes <= _LARGEST_COMPARED
        content = ctypes.string_at(host.data_ptr(), host.nbytes) if is_compared else None
        self._pending[address] = [*kept, _Transfer(access, view, content)]

    def settle(self) -> None:
        """Call this when the host has waited."""
        for address, transfers in list(self._pending.items()):
            for transfer in [each for each in transfers if self._detector.is_before(each.access, None)]:
                self._compare(address, transfer)
                transfers.remove(transfer)
            if not transfers and (finalize := self._finalizers.get(address)):
                finalize()

    def on_host_operator(self, name: str, overload: str, touches: Iterable[tuple[int, ...]]) -> None:
        if name == _FIRST_STEP_OF_NUMPY:
            self._detached_at = _instructions()
        if not (writes := _writes(f"{name}.{overload}".rstrip("."))):
            return
        if name == _LAST_STEP_OF_A_READ and self._detached_at == _instructions():
            rule, doing = EARLY_ARRAY, "makes a NumPy array over"
        else:
            rule, doing = HOST_RACE, "reads"
        for position, address, *geometry in touches:
            view, is_written = view_of(tuple(geometry)), writes[position]
            for transfer in self._pending.get(address, ()):
                if (is_written or transfer.access.written) and view.overlaps(transfer.view):
                    transfer.content = None
                    self._report(f"The host {'writes' if is_written else doing} a tensor", transfer, rule)
