"""Lets Python watch what a program does with streams and events, and when it makes the host wait."""

from collections.abc import Callable, Iterator

import torch

from npusim.device.calls import Arguments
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


def checks(name: str) -> Iterator[Check]:
    def always(arguments: Arguments) -> None:
        _host_waits(name, arguments["self"].get_device())

    def if_blocking_transfer(arguments: Arguments) -> None:
        target, source = arguments["self"], arguments["src"]
        if target.is_cpu != source.is_cpu and not arguments["non_blocking"] and target.numel():
            direction = "to the host" if target.is_cpu else "to the device"
            _host_waits(f"a copy {direction}", max(target.get_device(), source.get_device()))

    def if_masked(arguments: Arguments) -> None:
        if any(index is not None and index.dtype in (torch.bool, torch.uint8) for index in arguments["indices"]):
            always(arguments)

    conditional = {"aten::copy_": if_blocking_transfer, "aten::index.Tensor": if_masked}
    if _sync_watchers and (inspect := always if name in _WAITING_OPERATORS else conditional.get(name)):
        yield Check(inspect, always=True)
