"""Environment variables that only CANN would act on. They are checked as the runtime starts, and change nothing."""

import json
import os
from pathlib import Path

from npusim.rules.notices import warn_once
from npusim.target.errors import Code, suffix


def _check_init_config(path: str) -> None:
    """Source: pytorch:torch_npu/csrc/core/npu/sys_ctrl/npu_sys_ctrl.cpp."""
    try:
        config = json.loads(Path(path).read_bytes())
    except OSError as error:
        problem = f"TORCH_ACL_INIT_CONFIG_PATH {path} is invalid ({error.strerror}). Name a JSON file."
        raise RuntimeError(problem + suffix(Code.UNAVAIL)) from None
    except ValueError as error:
        raise RuntimeError(f"Failed to parse user acl json {path}: {error}" + suffix(Code.UNAVAIL)) from None
    match config:
        case {"defaultDevice": {"default_device": "0"}}:
            return
        case {"defaultDevice": dict()}:
            problem = "requires 'defaultDevice.default_device' to be \"0\""
        case _:
            problem = "lacks 'defaultDevice'"
    cure = 'Put "defaultDevice": {"default_device": "0"} in it.'
    raise RuntimeError(f"User acl json {path} {problem}. {cure}" + suffix(Code.VALUE))


def check() -> None:
    if (path := os.environ.get("TORCH_ACL_INIT_CONFIG_PATH")) is not None:
        _check_init_config(path)
    if os.environ.get("ACL_OP_INIT_MODE", "0") not in ("0", "1", "2"):
        warn_once("Get env ACL_OP_INIT_MODE not in [0, 1, 2], so the chip's default is used.")
