"""Differences between the supported releases of torch."""

from collections.abc import Callable
from typing import Any

import torch

TORCH = tuple(int(part) for part in torch.__version__.split(".")[:2])


def register_fake(library: torch.library.Library, name: str, function: Callable[..., Any]) -> None:
    """`torch.library.register_fake` without its look at the caller's source, which is slow for hundreds of operators."""
    entry = torch._library.simple_registry.singleton.find(name)
    entry.fake_impl.register(function, "npusim", library)
