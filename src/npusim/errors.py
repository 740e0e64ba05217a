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
    PARAM = (1, "invalid parameter")
    TYPE = (2, "invalid type")
    VALUE = (3, "invalid value")
    PTR = (4, "invalid pointer")
    INTERNAL = (5, "internal error")
    MEMORY = (6, "memory error")
    NOT_SUPPORT = (7, "feature not supported")
    NOT_FOUND = (8, "resource not found")
    UNAVAIL = (9, "resource unavailable")
    SYSCALL = (10, "system call failed")
    TIMEOUT = (11, "timeout error")
    PERMISSION = (12, "permission error")
    ACL = (100, "call acl api failed")
    HCCL = (200, "call hccl api failed")
    GE = (300, "call ge api failed")


def suffix(code: Code = Code.PARAM, module: str = "PTA") -> str:
    """The `[ERROR] ... ERR00001 PTA invalid parameter` line that ends the backend's messages."""
    if os.environ.get("TORCH_NPU_COMPACT_ERROR_OUTPUT") == "1":
        return ""
    number, text = code.value
    backend = sys.modules.get("torch_npu.npu")
    device = backend.current_device() if backend and backend.is_initialized() else -1
    where = f"(PID:{os.getpid()}, Device:{device}, RankID:{os.environ.get('RANK', -1)})"
    label = f"ERR{_MODULES.index(module):02}{number:03} {module} {text}"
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
