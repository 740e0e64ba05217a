"""`torch.npu.utils`: versions and overflow checks, and upstream's second home for the device and stream functions."""

import math
import warnings

import torch

from npusim.device import options, runtime
from npusim.device.core import native
from npusim.target import machine, releases
from npusim.target.errors import Code, suffix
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
    return machine.cann() if module in _MODULES else ""


def _is_gte_cann_version(version: str, module: str = "CANN") -> bool:
    try:
        return module in _MODULES and releases.order(machine.cann()) >= releases.order(version)
    except ValueError as error:
        raise RuntimeError(f"{error}{suffix(Code.VALUE)}") from None


def is_support_inf_nan() -> bool:
    runtime.start()
    return not options.saturates()


def get_npu_overflow_flag() -> bool:
    if is_support_inf_nan():
        raise RuntimeError(
            "Unsupported api when soc_version >= Ascend910B1, please use npu_check_overflow" + suffix(Code.NOT_SUPPORT)
        )
    return native.read_overflow_flag(-1, False)


def clear_npu_overflow_flag() -> None:
    if is_support_inf_nan():
        warnings.warn("clear_npu_overflow_flag is useless on a chip that keeps infinities.", stacklevel=2)
    native.read_overflow_flag(-1, True)


def npu_check_overflow(grad: torch.Tensor | float) -> bool:
    if not is_support_inf_nan():
        return native.read_overflow_flag(-1, True)
    if not isinstance(grad, (float, torch.Tensor)):
        raise RuntimeError(f"Unsupported type {type(grad).__name__}: pass a tensor or a float." + suffix(Code.TYPE))
    return not math.isfinite(grad if isinstance(grad, float) else grad.float().sum().item())


def ipc_collect() -> None:
    """Shared memory is released when its last user lets go of it, so none ever waits to be collected."""


def set_op_timeout_ms(timeout: int) -> None:
    """Stored: no operator is timed."""
    torch.ops.npu.set_op_timeout_ms(timeout)
