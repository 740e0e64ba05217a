"""Loads the core. `native.NAME(...)` calls into it, and it calls the functions in `callbacks`."""

import ctypes
import functools
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from npusim.device.core.build import BuildError, build
from npusim.target.installation import require_sole_owner

Function = TypeVar("Function", bound=Callable[..., Any])

_CPU = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
callbacks: dict[str, Callable[..., Any]] = {}


class _Native:
    def __getattr__(self, name: str) -> Callable[..., Any]:
        # Redispatching keeps these calls out of sight of dispatch modes, function modes and the profiler.
        handle = torch._C._dispatch_find_schema_or_throw(f"npusim::{name}", "")
        function = self.__dict__[name] = functools.partial(handle.redispatch_boxed, _CPU)
        return function


def callback(name: str) -> Callable[[Function], Function]:
    """Answer the core's `call_python(name, ...)` with the decorated function."""

    def register(function: Function) -> Function:
        callbacks[name] = function
        return function

    return register


def hidden_from_dynamo(function: Function) -> Function:
    """Between the graphs of a compiled function, Dynamo would otherwise compile what this calls as the user's code."""
    frames = torch._C._dynamo.eval_frame
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(*[frames._FrameAction.SKIP] * 2))
    return function


@hidden_from_dynamo
def _answer(name: str, arguments: list[Any]) -> Any:
    with torch._C.DisableTorchFunction():
        return callbacks[name](*arguments)


def _load() -> None:
    require_sole_owner()
    owner = torch._C._get_privateuse1_backend_name()
    if owner != "privateuseone":
        raise BuildError(
            f"PyTorch has room for one out-of-tree device, and {owner!r} has taken it. "
            "Run npusim in a process, or an environment, without that backend."
        )
    library = build()
    try:
        ctypes.CDLL(str(library))
    except OSError as error:
        raise BuildError(f"npusim cannot load its core ({error}). Delete {library} to have it built again.") from None


_load()
native = _Native()

# Not a torch.library.Library, which unregisters itself at exit while the core still holds its operators.
private_library = torch._C._dispatch_library("FRAGMENT", "npusim", "")
ctypes.pythonapi.Py_IncRef(ctypes.py_object(private_library))
private_library.impl("callback", "CPU", _answer)
