"""Errors in the form that Ascend's backend gives them."""

import os
import time
from collections.abc import Callable
from enum import Enum

_MODULES = ("PTA", "OPS", "DIST", "GRAPH", "PROF")
BAD_PARAMETER = 161002
TILING_FAILED = 561002

# Start-up fills this slot. It gives -1 until the runtime has started.
current_device: Callable[[], int] = lambda: -1  # noqa: E731


class Code(Enum):
    """How the `[ERROR]` line ends, after the number of the module."""

    PARAM = "001 {module} invalid parameter"
    TYPE = "002 {module} invalid type"
    VALUE = "003 {module} invalid value"
    PTR = "004 {module} invalid pointer"
    INTERNAL = "005 {module} internal error"
    MEMORY = "006 {module} memory error"
    NOT_SUPPORT = "007 {module} feature not supported"
    NOT_FOUND = "008 {module} resource not found"
    UNAVAIL = "009 {module} resource unavailable"
    SYSCALL = "010 {module} system call failed"
    TIMEOUT = "011 {module} timeout error"
    PERMISSION = "012 {module} permission error"
    ACL = "100 {module} call acl api failed"
    HCCL = "200 {module} call hccl api failed"
    GE = "300 {module} call ge api failed"


CALL_FAILED = (Code.ACL, "PTA")


def suffix(code: Code = Code.PARAM, module: str = "PTA") -> str:
    """The `[ERROR] ... ERR00001 PTA invalid parameter` line that ends the backend's messages."""
    if os.environ.get("TORCH_NPU_COMPACT_ERROR_OUTPUT") == "1":
        return ""
    where = f"(PID:{os.getpid()}, Device:{current_device()}, RankID:{os.environ.get('RANK', -1)})"
    label = f"ERR{_MODULES.index(module):02}{code.value.format(module=module)}"
    return f"\n[ERROR] {time.strftime('%Y-%m-%d-%H:%M:%S')} {where} {label}"


def kernel_failure(kernel: str, detail: str, status: int = 0) -> str:
    """How a refusal by one of CANN's kernels, or ATB's, begins. `status` is its error code, where that is known."""
    if kernel.endswith("Operation"):
        return f"{kernel} setup failed! {detail}"
    if not status:
        return f"call {kernel} failed, detail: {detail}"
    return (
        f"call {kernel} failed, error code is {status}\n{'EZ1001' if status == BAD_PARAMETER else 'EZ9999'}: {detail}"
    )


def require(
    condition: object,
    message: str,
    code: Code = Code.PARAM,
    *,
    module: str = "OPS",
    error: type[Exception] = RuntimeError,
) -> None:
    """Refuse a call that has no meaning. One that we could compute, but the chip does not, breaks a `Rule` instead."""
    if not condition:
        raise error(message + suffix(code, module))
