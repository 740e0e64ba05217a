"""Expand one test method into a test for each dtype and storage format."""

import functools
import inspect
import itertools
from collections.abc import Callable
from typing import Any

import torch

__all__ = ["Dtypes", "Formats", "feed_data", "instantiate_tests"]

Test = Callable[..., Any]


class Dtypes:
    def __init__(self, *args: torch.dtype) -> None:
        if not args:
            raise RuntimeError("No dtypes given")
        if others := [arg for arg in args if not isinstance(arg, torch.dtype)]:
            raise RuntimeError(f"Unknown dtype in {others}: give torch dtypes, such as torch.float16")
        self.args = args

    def __call__(self, fn: Test) -> Test:
        vars(fn)["dtypes"] = self.args
        return fn


class Formats:
    def __init__(self, *args: int) -> None:
        if not args:
            raise RuntimeError("No formats given")
        self.args = args

    def __call__(self, fn: Test) -> Test:
        vars(fn)["formats"] = self.args
        return fn


def feed_data(func: Test, new_name: str, *args: Any, **kwargs: Any) -> Test:
    """`func` as a test method called `new_name`, with its other arguments filled in."""

    def test(self: object) -> Any:
        return func(self, *args, **kwargs)

    functools.update_wrapper(test, func)
    test.__name__ = new_name
    return test


def _parameter_for(kind: str, test: Test) -> str:
    names = [name for name in inspect.signature(test).parameters if kind in name]
    if len(names) != 1:
        count = "Multiple matches" if names else "No match"
        raise RuntimeError(f"{count} for {kind}: {test.__name__} needs one parameter with {kind!r} in its name")
    return names[0]


def instantiate_tests(arg: Any = None, **kwargs: Any) -> Any:
    """Class decorator: replace each method tagged by `Dtypes` or `Formats` with `test_x_float32_29` and its kin."""
    for name, test in list(vars(arg).items()):
        axes = {
            _parameter_for(kind, test): getattr(test, f"{kind}s")
            for kind in ("dtype", "format")
            if hasattr(test, f"{kind}s")
        }
        if not axes:
            continue
        delattr(arg, name)
        device = {"device": "npu"} if "device" in inspect.signature(test).parameters else {}
        for values in itertools.product(*axes.values()):
            case = "_".join([name, *(str(value).removeprefix("torch.") for value in values)])
            setattr(arg, case, feed_data(test, case, **device, **dict(zip(axes, values))))
    return arg
