"""The rules that come from an operator's own page."""

from collections.abc import Callable
from typing import Any

import torch

from npusim.device.calls import Arguments, call_by_name, parameters, tensors_in
from npusim.numerics.dtypes import short_name
from npusim.rules.notices import warn_once
from npusim.rules.rule import Rule
from npusim.target import machine
from npusim.target.chips import ALL_CHIPS, BEFORE_950, Family

Condition = Callable[..., object]

_BOUNDS: dict[str, list[tuple[Rule, Condition]]] = {}
_BETA = "\N{FULLWIDTH LEFT PARENTHESIS}beta\N{FULLWIDTH RIGHT PARENTHESIS}"
DOCSTRINGS = "op-plugin:codegen/templates/_op_plugin_docs.py"


def page(name: str, *, beta: bool = False) -> str:
    """The source string of op-plugin's page for an operator."""
    return f"op-plugin:docs/zh/custom_APIs/torch_npu/{_BETA if beta else ''}torch_npu-{name}.md"


def limit(
    rule_id: str, allowed: str, cure: str, chips: tuple[Family, ...] = ALL_CHIPS, source: str = "", **fields: Any
) -> Rule:
    """`limit("npu_x.size", "needs ...", ...)` is a rule that the page of `npu_x` states. `fields` are `Rule`'s."""
    name = rule_id.partition(".")[0]
    return Rule(rule_id, f"`{name}` {allowed}", cure, source or page(name), chips, **fields)


def bound(
    rule_id: str,
    allowed: str,
    cure: str,
    chips: tuple[Family, ...] = BEFORE_950,
    source: str = "",
    *,
    also: str = "",
    record: str = "",
    doubtful: bool = False,
    **fields: Any,
) -> Callable[[Condition], Condition]:
    """A `limit` with its condition: the decorated function takes arguments by name, and says whether the call fits.

    It sees only calls that the body has accepted, so it may rely on their shapes.
    also: the names of further operators that have the limit.
    record: instead, the name under which several operators pass `check_bounds` one record, as `call` and by field.
    doubtful: the page states it, but programs that run on the chip suggest otherwise. It is then a warning.
    """
    if doubtful:
        allowed, fields["severity"] = f"by its page {allowed}", "warning"
    rule = limit(rule_id, allowed, cure, chips, source, **fields)

    def declare(fits: Condition) -> Condition:
        for name in (record or rule_id.partition(".")[0], *also.split()):
            _BOUNDS.setdefault(name, []).append((rule, fits))
        return fits

    return declare


def _described(value: Any) -> str:
    if isinstance(value, torch.Tensor):
        return f"{short_name(value.dtype)} {list(value.shape)}"
    return _described(value[0]) if tensors_in(value) else repr(value)


def check_bounds(name: str, arguments: Arguments) -> None:
    for rule, fits in _BOUNDS.get(name, ()):
        applies = machine.chip().family in rule.chips and machine.cann() in rule.releases
        if applies and not call_by_name(fits, arguments):
            given = (key for key in parameters(fits) if key != "call" and arguments.get(key) is not None)
            rule.check(False, ", ".join(f"{key} {_described(arguments[key])}" for key in given) or machine.cann())


def same_dtype(name: str, *arguments: str, source: str = "", chips: tuple[Family, ...] = ALL_CHIPS) -> Rule:
    """The rule that some arguments of an operator share one dtype."""
    allowed = f"needs one dtype for {', '.join(f'`{argument}`' for argument in arguments)}"
    return limit(f"{name}.same_dtype", allowed, "Cast them to one dtype.", chips, source)


def check_same_dtype(rule: Rule, *tensors: torch.Tensor | None) -> None:
    dtypes = [tensor.dtype for tensor in tensors if tensor is not None]
    if len(set(dtypes)) > 1:
        rule.check(False, ", ".join(map(short_name, dtypes)))


def warn_unread(when: str, /, **arguments: object) -> None:
    """The chip is known to take these arguments in this call and to ignore them, so a refusal would be a false alarm.

    Each is its value, or whether it differs from its default.
    """
    for name, value in arguments.items():
        if value is not None and value is not False:
            warn_once(f"{name} has no effect {when}, on the chip as here.")
