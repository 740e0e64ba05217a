"""Every rule, including those that a program loads only when it needs them."""

import importlib
import pkgutil

from npusim import rules
from npusim.rules.rule import RULES, Rule


def every_rule() -> dict[str, Rule]:
    """This imports torch."""
    importlib.import_module("npusim.ops").register_all()
    importlib.import_module("npusim.hccl.rules")
    for module in pkgutil.iter_modules(rules.__path__, f"{rules.__name__}."):
        importlib.import_module(module.name)
    return RULES
