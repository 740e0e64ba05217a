"""`torch.npu.utils`: versions and overflow checks, and upstream's second home for the device and stream functions."""

import re

from npusim import machine
from npusim.errors import Code, suffix
from torch_npu.npu._device import (
    _get_device_index,
    current_device,
    device,
    device_of,
    get_soc_version,
    is_bf16_supported,
    set_device,
    synchronize,
)
from torch_npu.npu.streams import (
    StreamContext,
    current_stream,
    default_stream,
    get_sync_debug_mode,
    set_stream,
    set_sync_debug_mode,
    stream,
)

_MODULES = ("CANN", "RUNTIME", "COMPILER", "HCCL", "TOOLKIT", "OPP", "OPP_KERNEL")


def get_cann_version(module: str = "CANN") -> str:
    """Empty for the driver, of which there is none, and for an unknown module."""
    return machine.CANN_VERSION if module in _MODULES else ""


def _release(version: str) -> tuple[int, ...]:
    """8.1.RC1 and 8.1.T2 both come before 8.1.0."""
    match = re.match(r"(\d+)\.(\d+)(?:\.(\d+)|\.?[A-Za-z]+\d*)?", version)
    if not match:
        raise RuntimeError(f"{version!r} is not a CANN version such as 8.5.0 or 8.1.RC1." + suffix(Code.VALUE))
    return int(match[1]), int(match[2]), int(match[3] or -1)


def _is_gte_cann_version(version: str, module: str = "CANN") -> bool:
    return module in _MODULES and _release(machine.CANN_VERSION) >= _release(version)
