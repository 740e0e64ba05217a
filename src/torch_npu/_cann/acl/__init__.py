"""The part of CANN's Python binding that projects call. As there, a function gives its results and then a status."""

from acl import rt
from npusim.target import machine

__all__ = ["finalize", "get_soc_name", "init", "rt"]


def init(config_path: str = "") -> int:
    """The runtime starts on first use."""
    if config_path:
        raise NotImplementedError("npusim reads no configuration of dumps or profiling; call acl.init() without one.")
    return rt.SUCCESS


def finalize() -> int:
    """Everything is released when the process ends."""
    return rt.SUCCESS


def get_soc_name() -> str:
    return machine.chip().name
