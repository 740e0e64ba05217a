"""Loops, assertions, printing, and what only advises the compiler."""

import builtins
import functools
from collections.abc import Iterator
from typing import Any

import numpy as np

from npusim.triton.errors import CompileTimeAssertionFailure
from npusim.triton.state import running, state
from npusim.triton.types import common_type, int32, plain
from npusim.triton.values import as_tensor, constant, language, tensor, truth


@language("range")
class Range:
    """Its index is a tensor. The options tune the compiler's schedule, and change no value."""

    def __init__(
        self,
        arg1: Any,
        arg2: Any = None,
        step: Any = None,
        num_stages: int | None = None,
        loop_unroll_factor: int | None = None,
        disallow_acc_multi_buffer: bool = False,
        flatten: bool = False,
        warp_specialize: bool = False,
        disable_licm: bool = False,
        bind_sub_block: bool = False,
    ) -> None:
        bounds = (0, arg1) if arg2 is None else (arg1, arg2)
        self._bounds = [as_tensor(each) for each in (*bounds, 1 if step is None else step)]
        if any(each.numel != 1 or not each.dtype.is_int() for each in self._bounds):
            raise TypeError(f"For loop bounds and step must all be ints, are {[each.type for each in self._bounds]}")
        self._kind = functools.reduce(common_type, (each.dtype for each in self._bounds), int32)

    def first(self) -> tensor:
        return tensor(self._kind.numpy(0), self._kind)

    def __iter__(self) -> Iterator[tensor]:
        kind = self._kind
        return (tensor(kind.numpy(at), kind) for at in range(*(each.data.item() for each in self._bounds)))


@language()
def static_range(arg1: int, arg2: int | None = None, step: int | None = None) -> range:
    bounds = (0, arg1) if arg2 is None else (arg1, arg2)
    return range(*(constant(each, "a bound of static_range") for each in (*bounds, 1 if step is None else step)))


@language()
def static_assert(cond: Any, msg: str = "") -> None:
    if state.survey and not constant(cond, "the condition of static_assert"):
        raise CompileTimeAssertionFailure(msg)


@language()
def static_print(*values: Any, **options: Any) -> None:
    if state.survey:
        builtins.print(*(each.type if type(each) is tensor else plain(each) for each in values), **options)


def print_(*values: Any, **options: Any) -> None:
    if not state.survey and not running().is_trial:
        builtins.print(*values, **options)


def breakpoint_() -> None:
    """Stands in for the built-in where there are no values to look at."""


@language()
def device_print(prefix: str, *args: Any, hex: bool = False) -> None:
    if not isinstance(prefix, str):
        raise TypeError(f"the first argument of device_print must be a string, but is {prefix!r}")
    shown = [as_tensor(each) for each in args]
    if not state.survey:
        with np.printoptions(formatter={"int": builtins.hex} if hex else None):
            bits = (np.array2string(np.asarray(each.data).view(f"u{each.dtype.itemsize}")) for each in shown)
            print_(f"pid {running().program} {prefix}", *(bits if hex else shown))


@language()
def device_assert(cond: Any, msg: str = "", mask: Any = None) -> None:
    """As in Triton, it is checked only under `TRITON_DEBUG=1` or `debug=True`."""
    holds = truth(cond) | (False if mask is None else ~truth(mask))
    if not state.survey and running().checks_assertions and not running().is_trial and not holds.all():
        raise RuntimeError(f"device-side assertion failed in {running().name}, program {running().program}: {msg}")


@language("multiple_of", "max_contiguous", "max_constancy")
def _promise(input: Any, values: Any) -> Any:
    """It lets the compiler make quicker code."""
    count = len(values) if isinstance(values, tuple | list) else 1
    if type(input) is tensor and count != max(len(input.shape), 1):
        raise ValueError(f"a block of shape {list(input.shape)} needs one value for each dimension, not {values}")
    return input


@language()
def assume(cond: Any) -> None:
    """It lets the compiler make quicker code."""
    truth(cond)


@language()
def debug_barrier() -> None:
    """A program's steps are in order already."""


def not_simulated(what: str) -> Any:
    def refuse(*args: Any, **kwargs: Any) -> None:
        raise NotImplementedError(f"npusim does not simulate {what}.")

    return refuse


language("inline_asm_elementwise")(not_simulated("inline assembly"))
language("extern_elementwise")(not_simulated("calls into external libraries"))
