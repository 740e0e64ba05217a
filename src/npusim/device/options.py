"""Process-wide switches, under the names and string values that `torch.npu.set_option` takes."""

import os

from npusim.device.plans import replan
from npusim.rules.notices import warn_once
from npusim.target import machine
from npusim.target.chips import BEFORE_A2, Family
from npusim.target.errors import Code, suffix

INTERNAL_FORMAT = "ALLOW_INTERNAL_FORMAT"
JIT_COMPILE = "jitCompile"
MATMUL_IN_ND = "MM_BMM_ND_ENABLE"
COMPATIBLE_IMPL = "TORCH_NPU_USE_COMPATIBLE_IMPL"

values: dict[str, str] = {}


def store(name: str, value: str) -> None:
    if name in (INTERNAL_FORMAT, JIT_COMPILE) and value == "enable" and machine.chip().family == Family.A5:
        warn_once(f"{machine.chip().name} does not support {name}=enable, so it stays disabled.")
        value = "disable"
    changed = values.get(name) != value
    values[name] = value
    if changed and name in (JIT_COMPILE, INTERNAL_FORMAT):
        replan()


def switch(name: str, enabled: object) -> None:
    store(name, "enable" if enabled else "disable")


def is_enabled(name: str, default: bool) -> bool:
    return values[name] == "enable" if name in values else default


def allows_internal_formats() -> bool:
    return is_enabled(INTERNAL_FORMAT, machine.chip().default_internal_format)


def compiles_just_in_time() -> bool:
    return is_enabled(JIT_COMPILE, machine.chip().default_jit_compile)


def uses_compatible_impl() -> bool:
    return is_enabled(COMPATIBLE_IMPL, os.environ.get(COMPATIBLE_IMPL) == "1")


def saturates() -> bool:
    """Whether overflow gives the largest finite value, not infinity."""
    family = machine.chip().family
    if family in BEFORE_A2 or family == Family.A5:
        return family in BEFORE_A2
    if os.environ.get("INF_NAN_MODE_FORCE_DISABLE") == "1":
        return True
    if os.environ.get("INF_NAN_MODE_ENABLE") == "0":
        raise RuntimeError(
            "INF_NAN_MODE_ENABLE=0 is refused on this chip. Unset it, or set INF_NAN_MODE_FORCE_DISABLE=1 to "
            "saturate." + suffix(Code.NOT_SUPPORT)
        )
    return False
