"""The simulated machine, as the environment describes it."""

import functools
import itertools
import os
import re
from collections.abc import Callable
from typing import TypeVar

from npusim.target.chips import DEFAULT_CHIP, Chip, find_chip
from npusim.target.releases import DEFAULT_RELEASE, find_release

CANN_VERSION = DEFAULT_RELEASE  # its released name; `cann()` is the one in use
MAX_DEVICES = 64
_UNITS = {"": 1, "b": 1} | {
    f"{prefix}{suffix}": base**power
    for power, prefix in enumerate("kmgt", 1)
    for suffix, base in (("ib", 1024), ("", 1024), ("b", 1000))
}

T = TypeVar("T")


def parse_size(text: str) -> int:
    match = re.fullmatch(r"(\d+(?:\.\d+)?) *([a-z]*)", text.strip().lower())
    if match and match[2] in _UNITS and 0 < (size := int(float(match[1]) * _UNITS[match[2]])) < 1 << 50:
        return size
    raise ValueError(f"{text!r} is not a memory size. Give a positive number and a unit, such as 2GiB or 512MiB.")


def parse_device_count(text: str) -> int:
    if text.strip().isdecimal() and int(text) <= MAX_DEVICES:
        return int(text)
    raise ValueError(f"{text!r} is not a device count. Give a whole number from 0 to {MAX_DEVICES}.")


def _setting(variable: str, parse: Callable[[str], T], default: T) -> T:
    text = os.environ.get(variable)
    try:
        return parse(text) if text else default
    except ValueError as error:
        raise ValueError(f"{variable}: {error}") from None


@functools.cache
def chip() -> Chip:
    return _setting("NPUSIM_CHIP", find_chip, DEFAULT_CHIP)


@functools.cache
def cann() -> str:
    return _setting("NPUSIM_CANN", find_release, DEFAULT_RELEASE)


@functools.cache
def capacity() -> int:
    """Bytes of memory on each device. A chip with no public figure borrows the default chip's."""
    return _setting("NPUSIM_MEMORY", parse_size, chip().memory or DEFAULT_CHIP.memory or 0)


def installed_devices() -> int:
    return _setting("NPUSIM_DEVICES", parse_device_count, 8)


def visible_devices() -> list[int]:
    """The physical ids that `ASCEND_RT_VISIBLE_DEVICES` leaves, by CANN's rules."""
    installed = installed_devices()
    listed = os.environ.get("ASCEND_RT_VISIBLE_DEVICES")
    if listed is None:
        return list(range(installed))
    readable = re.split(r"[^0-9,]", listed)[0]
    ids = [int(part) for part in itertools.takewhile(bool, readable.split(","))]
    if any(later <= earlier for earlier, later in itertools.pairwise(ids)):
        return []
    return list(itertools.takewhile(lambda physical: physical < installed, ids))
