"""Lets Python watch what a program does with streams and events, and when it makes the host wait."""

from collections.abc import Callable, Iterator

import torch

from npusim.device.calls import Arguments, call_by_name, tensors_in
from npusim.device.core import native
from npusim.device.plans import Check, replan

# (action, device, stream, subject). The actions are record_event, wait_event, query_event, synchronize_event,
# query_stream, synchronize_stream, synchronize_device, record_stream, erase_stream and empty_cache, which waits for
# every device; the subject is an event or an address.
StreamWatcher = Callable[[str, int, int, int], None]
# (cause, device). The cause is a synchronize action, or an operator whose result the host must wait for.
SyncWatcher = Callable[[str, int], None]

Stream = tuple[int, int]  # device, id

_stream_watchers: list[StreamWatcher] = []
_sync_watchers: list[SyncWatcher] = []
capturing: set[Stream] = set()  # seen by the core only while streams are watched

# The host reads a value, or needs one to know the result's shape.
_WAITING_OPERATORS = frozenset(
    f"aten::{name}"
    for name in """_local_scalar_dense equal nonzero nonzero.out masked_select masked_select.out _unique _unique2
    unique_dim unique_consecutive bincount""".split()  # noqa: SIM905
)


def current_stream(device: int = -1) -> Stream:
    device = native.current_device() if device < 0 else device
    return device, native.current_stream(device)


def _toggle(watchers: list, watcher: Callable[..., None], enabled: bool) -> None:
    if enabled != (watcher in watchers):
        watchers.append(watcher) if enabled else watchers.remove(watcher)
    native.watch_streams(bool(_stream_watchers or _sync_watchers))


def watch_streams(watcher: StreamWatcher, enabled: bool = True) -> None:
    _toggle(_stream_watchers, watcher, enabled)


def watch_host_syncs(watcher: SyncWatcher, enabled: bool = True) -> None:
    _toggle(_sync_watchers, watcher, enabled)
    replan()


def _host_waits(cause: str, device: int) -> None:
    for watcher in tuple(_sync_watchers):
        watcher(cause, device)


def stream_action(action: str, device: int, stream: int, subject: int) -> None:
    for watcher in tuple(_stream_watchers):
        watcher(action, device, stream, subject)
    if action.startswith("synchronize"):
        _host_waits(action, device)


def is_capturing(device: int, stream: int) -> bool:
    return (device, stream) in capturing


def _is_masked(indices: list[torch.Tensor | None]) -> bool:
    return any(index is not None and index.dtype in (torch.bool, torch.uint8) for index in indices)


def _puts_by_mask(indices: list[torch.Tensor | None], values: torch.Tensor, accumulate: bool) -> bool:
    """Upstream counts a mask's elements, or else reads the one value that it fills them with."""
    is_fill = values.is_cpu and values.numel() == 1 and not accumulate and len(tensors_in(indices)) == 1
    return _is_masked(indices) and not is_fill


# Operators whose wrappers wait in some calls.
_WAITS_IF: dict[str, Callable[..., object]] = {
    "aten::index.Tensor": _is_masked,
    **dict.fromkeys(("aten::index_put", "aten::index_put_", "aten::_index_put_impl_"), _puts_by_mask),
    **dict.fromkeys(("aten::index_fill.int_Tensor", "aten::index_fill_.int_Tensor"), lambda value: not value.is_cpu),
    **dict.fromkeys(("aten::histc", "aten::histc.out"), lambda min, max: min == max),
    **dict.fromkeys(("aten::normal.Tensor_Tensor", "aten::normal.float_Tensor"), lambda std: std.numel()),
    "aten::repeat_interleave.Tensor": lambda output_size: output_size is None,
}


def checks(name: str) -> Iterator[Check]:
    def inspect(arguments: Arguments) -> None:
        if name not in _WAITS_IF or call_by_name(_WAITS_IF[name], arguments):
            _host_waits(name, max(tensor.get_device() for value in arguments.values() for tensor in tensors_in(value)))

    def if_blocking_transfer(arguments: Arguments) -> None:
        target, source = arguments["self"], arguments["src"]
        if target.is_cpu != source.is_cpu and not arguments["non_blocking"] and target.numel():
            direction = "to the host" if target.is_cpu else "to the device"
            _host_waits(f"a copy {direction}", max(target.get_device(), source.get_device()))

    if _sync_watchers and name == "aten::copy_":
        yield Check(if_blocking_transfer, always=True)
    elif _sync_watchers and (name in _WAITING_OPERATORS or name in _WAITS_IF):
        yield Check(inspect, always=True)
