"""Switches that `torch.npu` shares with `torch.backends.cuda`. They set torch's own flags."""

import contextlib
import warnings
from collections.abc import Iterator

import torch
from torch.backends.cuda import (
    enable_flash_sdp,
    enable_math_sdp,
    enable_mem_efficient_sdp,
    flash_sdp_enabled,
    math_sdp_enabled,
    mem_efficient_sdp_enabled,
)

from torch_npu.npu._device import get_soc_version

__all__ = [
    "enable_flash_sdp",
    "enable_math_sdp",
    "enable_mem_efficient_sdp",
    "flash_sdp_enabled",
    "get_soc_version",
    "math_sdp_enabled",
    "mem_efficient_sdp_enabled",
    "preferred_linalg_library",
    "sdp_kernel",
]


@contextlib.contextmanager
def sdp_kernel(
    enable_flash: bool = True, enable_math: bool = True, enable_mem_efficient: bool = True
) -> Iterator[dict]:
    with contextlib.ExitStack() as restore:
        for read, write, value in (
            (flash_sdp_enabled, enable_flash_sdp, enable_flash),
            (math_sdp_enabled, enable_math_sdp, enable_math),
            (mem_efficient_sdp_enabled, enable_mem_efficient_sdp, enable_mem_efficient),
        ):
            restore.callback(write, read())
            write(value)
        yield {}


def preferred_linalg_library(backend: object = None) -> torch._C._LinalgBackend:
    """The chip has one library, so asking for another warns, as upstream does."""
    if backend is not None:
        warnings.warn("torch.npu.preferred_linalg_library isn't implemented!", stacklevel=2)
    return torch._C._LinalgBackend.Default
