"""Loads every declaration: of operators, of stand-ins and of rules. Only `load_device` registers them with PyTorch."""

import functools
import importlib
import pkgutil
from collections.abc import Iterator

from npusim.rules.rule import RULES, Rule

_PACKAGES = ("npusim.rules", "npusim.hccl", "npusim.ops", "npusim.graphs")


def _modules(package: str) -> Iterator[str]:
    for found in pkgutil.iter_modules(importlib.import_module(package).__path__, f"{package}."):
        if found.name != "npusim.ops.samples":
            yield from _modules(found.name) if found.ispkg else [found.name]


@functools.cache
def load() -> None:
    for package in _PACKAGES:
        for module in _modules(package):
            importlib.import_module(module)
    importlib.import_module("npusim.triton.rules")  # the rest waits for `import triton`


def every_rule() -> dict[str, Rule]:
    """This imports torch."""
    load()
    return RULES


def load_device() -> None:
    """For a tool that writes out calls, and so needs the operators registered. Start-up belongs to `torch_npu`."""
    importlib.import_module("torch_npu")
