"""A profiler must not stop the program it watches, so a bad setting gets a warning and the default."""

import warnings
from typing import Any


def setting(name: str, value: Any, valid: object, allowed: object, default: Any) -> Any:
    if valid:
        return value
    warnings.warn(f"Invalid parameter {name}={value!r}: expected {allowed}. Using {default!r}.", stacklevel=3)
    return default


def switch(name: str, value: Any, default: bool = False) -> bool:
    return setting(name, value, isinstance(value, bool), "True or False", default)


def count(name: str, value: Any, least: int = 0) -> int:
    return setting(name, value, isinstance(value, int) and value >= least, f"an integer from {least}", least)


def choice(name: str, value: Any, choices: set[str], default: str) -> str:
    return setting(name, value, isinstance(value, str) and value in choices, f"one of {sorted(choices)}", default)


def names(name: str, value: Any, choices: set[str] | None = None, default: tuple[str, ...] = ()) -> list[str]:
    """A list of strings, from `choices` if there are any. Nothing means the default."""
    value = value or list(default)
    valid = isinstance(value, list) and all(
        isinstance(item, str) and (not choices or item in choices) for item in value
    )
    return setting(name, value, valid, f"a list of {sorted(choices) if choices else 'strings'}", list(default))
