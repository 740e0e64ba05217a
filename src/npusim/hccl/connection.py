"""Gloo connections. Like HCCL's communicators, each is made when it is first needed."""

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from npusim.target.errors import Code, suffix

Gloo = Any  # a ProcessGroupGloo, whose type stubs lack its collectives


def unused_part(store: dist.Store, key: str, rank: int) -> dist.Store:
    """A store can outlive a group (torchrun's does), and still hold what the last one left there."""
    generation = store.add(f"{key}/generation/{rank}", 1)
    return dist.PrefixStore(f"{key}/{generation}", store)


def own_client(store: dist.Store) -> dist.Store:
    """For a background thread: a client serves one request at a time, and a request may wait for a peer."""
    return store.clone()  # type: ignore[attr-defined]


def connect(store: dist.Store, key: str, rank: int, size: int, timeout: timedelta) -> Gloo:
    return dist.ProcessGroupGloo(unused_part(store, key, rank), rank, size, timeout)


def bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    """The bytes of a contiguous tensor. Gloo moves these, whatever their dtype."""
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)


@contextmanager
def explained(call: str, timeout: timedelta) -> Iterator[None]:
    """Turn Gloo's errors about sockets into one about ranks."""
    try:
        yield
    except RuntimeError as error:
        raise dist.DistBackendError(
            f"HCCL {call} failed: another rank has exited, or did not make this call within the group's timeout of "
            f"{timeout.total_seconds():g} s. Look for that rank's own error first; if it is only slow, raise "
            f"`timeout` in init_process_group.\nGloo said: {error}{suffix(Code.HCCL, 'DIST')}"
        ) from None
