"""Errors and warnings in the form that Ascend's backend gives them."""

import os
import sys
import time
import traceback
import warnings
from enum import Enum

from npusim.check.places import Owner, owner_of

_MODULES = ("PTA", "OPS", "DIST", "GRAPH", "PROF")
_warned: set[str] = set()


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


def suffix(code: Code = Code.PARAM, module: str = "PTA") -> str:
    """The `[ERROR] ... ERR00001 PTA invalid parameter` line that ends the backend's messages."""
    if os.environ.get("TORCH_NPU_COMPACT_ERROR_OUTPUT") == "1":
        return ""
    backend = sys.modules.get("torch_npu.npu")
    device = backend.current_device() if backend and backend.is_initialized() else -1
    where = f"(PID:{os.getpid()}, Device:{device}, RankID:{os.environ.get('RANK', -1)})"
    label = f"ERR{_MODULES.index(module):02}{code.value.format(module=module)}"
    return f"\n[ERROR] {time.strftime('%Y-%m-%d-%H:%M:%S')} {where} {label}"


def require(condition: object, message: str) -> None:
    """Refuse an operator call that has no meaning. A limit of the chip is a `Rule` instead."""
    if not condition:
        raise RuntimeError(message + suffix(module="OPS"))


def warn_once(message: str, category: type[Warning] = UserWarning) -> None:
    silenced = "1" in (os.environ.get("TORCH_NPU_WARNING_DISABLE"), os.environ.get("TORCH_NPU_DISABLED_WARNING"))
    if message not in _warned and not silenced:
        _warned.add(message)
        warnings.warn(message, category, stacklevel=_caller_level())


def _caller_level() -> int:
    """The `stacklevel` of the nearest frame outside torch and this project."""
    frames = traceback.walk_stack(sys._getframe(1))
    owners = (owner_of(frame.f_code.co_filename) for frame, _ in frames)
    return next((level for level, owner in enumerate(owners, 1) if owner is not Owner.PLUMBING), 1)
