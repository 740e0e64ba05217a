"""Checks that many operators make of their arguments, and the rules that come from an operator's own page."""

from collections.abc import Sequence

import torch

from npusim.chips import ALL_CHIPS, Family
from npusim.dtypes import short_name
from npusim.errors import require
from npusim.ops.bodies import has_values
from npusim.ops.sizes import broadcasts_to
from npusim.rules.rule import Rule

_BETA = "\N{FULLWIDTH LEFT PARENTHESIS}beta\N{FULLWIDTH RIGHT PARENTHESIS}"
DOCSTRINGS = "op-plugin:codegen/templates/_op_plugin_docs.py"


def page(name: str, *, beta: bool = False) -> str:
    """The source string of op-plugin's page for an operator."""
    return f"op-plugin:docs/zh/custom_APIs/torch_npu/{_BETA if beta else ''}torch_npu-{name}.md"


class Limit(Rule):
    """A rule of one operator, whose message is its summary and then what was found."""

    def check(self, condition: object, found: object) -> None:
        if not condition:
            self.broken(f"{self.summary.replace('`', '')}, but got {found}")


def limit(rule_id: str, allowed: str, cure: str, chips: tuple[Family, ...] = ALL_CHIPS, source: str = "") -> Limit:
    """`limit("npu_x.size", "needs ...", ...)` is a limit that the page of `npu_x` states."""
    name = rule_id.partition(".")[0]
    return Limit(rule_id, f"`{name}` {allowed}", cure, source or page(name), chips)


class SameDtype:
    """The rule that some arguments of an operator share one dtype."""

    def __init__(self, name: str, *arguments: str, source: str = "", chips: tuple[Family, ...] = ALL_CHIPS) -> None:
        allowed = f"needs one dtype for {', '.join(f'`{argument}`' for argument in arguments)}"
        self._rule = limit(f"{name}.same_dtype", allowed, "Cast them to one dtype.", chips, source)

    def check(self, *tensors: torch.Tensor | None) -> None:
        dtypes = [tensor.dtype for tensor in tensors if tensor is not None]
        if len(set(dtypes)) > 1:
            self._rule.check(False, ", ".join(map(short_name, dtypes)))


def require_shape(name: str, tensor: torch.Tensor, *sizes: int | None) -> None:
    """None stands for any size."""
    shape = tensor.shape
    if len(shape) != len(sizes) or any(size is not None and size != found for size, found in zip(sizes, shape)):
        wanted = ", ".join("*" if size is None else str(size) for size in sizes)
        require(False, f"{name} must have shape [{wanted}], but has {list(shape)}")


def require_rank(name: str, tensor: torch.Tensor, *ranks: int) -> None:
    if tensor.dim() not in ranks:
        require(False, f"{name} must have {' or '.join(map(str, ranks))} dimensions, but has {list(tensor.shape)}")


def require_broadcast(name: str, tensor: torch.Tensor, shape: Sequence[int]) -> None:
    if not broadcasts_to(tensor.shape, shape):
        require(False, f"{name} must broadcast to {list(shape)}, but has shape {list(tensor.shape)}")


def require_choice(name: str, value: object, *choices: object) -> None:
    if value not in choices:
        require(False, f"{name} must be one of {', '.join(map(repr, choices))}, but is {value!r}")


def given(name: str, tensor: torch.Tensor | None, when: str = "") -> torch.Tensor:
    """An optional argument that this call needs."""
    require(tensor is not None, f"{name} must be given{when and ' '}{when}, but is None")
    assert tensor is not None
    return tensor


def require_within(name: str, values: torch.Tensor, low: int, high: int) -> None:
    """Every value lies in [low, high). A Meta kernel has no values to check."""
    if has_values(values) and values.numel():
        least, most = int(values.min()), int(values.max())
        require(low <= least and most < high, f"{name} must lie in [{low}, {high}), but spans {least} to {most}")
