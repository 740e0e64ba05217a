"""Valid calls of every custom operator, as PyTorch's OpInfo has of ATen's. One module a family; `load` reads them.

A sample is made of small CPU tensors, which `on_device` moves to where the operator takes them.
"""

import functools
import importlib
import pkgutil
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from npusim.device import formats
from npusim.device.calls import Arguments, mapped
from npusim.ops.registry import OPERATORS, Operator
from npusim.rules.rule import muted
from npusim.target.chips import DEFAULT_CHIP

Call = tuple[tuple[Any, ...], Arguments]
Calls = Iterable[Call]

UNNAMED_GROUP = "hcom"  # stands for the communicator's name in a sample that is only written out as text


@dataclass(frozen=True)
class Source:
    """Some samples of one overload, and the machine that takes them."""

    operator: Operator
    function: Callable[..., Calls]
    chip: str
    ranks: int
    has_defined_values: bool

    def make(self, *group: Any) -> list[Arguments]:
        """Every argument by name, with the same values each time. `group` is the communicator's name and the rank."""
        with torch.random.fork_rng([]), muted():
            torch.default_generator.manual_seed(group[1] if group else 0)
            return [self.operator.bind(*each) for each in self.function(*group)]


_sources: dict[str, list[Source]] = {}


def samples(
    *overloads: str, chip: str = "", ranks: int = 0, unwritten: bool = False
) -> Callable[[Callable[..., Calls]], Callable[..., Calls]]:
    """The decorated function yields `call(...)`s of these overloads: `npu_x`, `npu_x.out` or `atb::npu_x`.

    chip: by default the 910B, or else the last family that has the operator.
    ranks: the size of the group that the calls need. The function then takes the group's name and the rank.
    unwritten: the results are only allocated, as by `torch.empty`.
    """

    def declare(function: Callable[..., Calls]) -> Callable[..., Calls]:
        for name in overloads:
            declared = OPERATORS[name if "::" in name else f"npu::{name}"]
            home = DEFAULT_CHIP.family if DEFAULT_CHIP.family in declared.chips else declared.chips[-1]
            source = Source(declared, function, chip or home.value, ranks, not unwritten)
            _sources.setdefault(declared.qualified_name, []).append(source)
        return function

    return declare


@functools.cache
def load() -> dict[str, list[Source]]:
    for module in pkgutil.iter_modules(__path__, f"{__name__}."):
        importlib.import_module(module.name)
    return _sources


def on_device(declared: Operator, arguments: Arguments) -> Arguments:
    def moved(tensor: Tensor) -> Tensor:
        result = tensor.to("npu")
        if getattr(tensor, "is_tiled", False):
            return formats.empty(result.shape, result.dtype, result.device, formats.Format.FRACTAL_NZ).copy_(result)
        return result

    with muted():
        return {
            name: value if name in declared.on_host else mapped(moved, Tensor, value)
            for name, value in arguments.items()
        }


def call(*args: Any, **kwargs: Any) -> Call:
    return args, kwargs


def floats(*shape: int, dtype: torch.dtype = torch.float16) -> Tensor:
    return torch.randn(shape).to(dtype)


def scales(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    """Positive, and near 1."""
    return (torch.rand(shape) + 0.5).to(dtype)


def integers(*shape: int, low: int = 0, high: int, dtype: torch.dtype = torch.int32) -> Tensor:
    return torch.randint(low, high, shape).to(dtype)


def int8s(*shape: int) -> Tensor:
    return integers(*shape, low=-8, high=8, dtype=torch.int8)


def listed(values: Sequence[Any], dtype: torch.dtype = torch.int32) -> Tensor:
    return torch.tensor(values, dtype=dtype)


def tiled(tensor: Tensor) -> Tensor:
    """Marks a tensor that gets the format FRACTAL_NZ on the device."""
    tensor.is_tiled = True  # type: ignore[attr-defined]
    return tensor
