"""Crashes and wrong results that a public report pins to a condition. Each is a warning, and the result here is right.

A defect is tied to releases only where a report names the one that brought it or mended it.
"""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from npusim.device.calls import Arguments, call_by_name
from npusim.device.plans import Check
from npusim.ops.limits import Condition
from npusim.rules.rule import Rule
from npusim.rules.sources import url_of
from npusim.target.chips import A2_A3, Family

_CHECKS: dict[str, list[tuple[Rule, Check]]] = defaultdict(list)


def defect(
    rule_id: str,
    summary: str,
    cure: str,
    source: str,
    chips: tuple[Family, ...] = A2_A3,
    *,
    operators: str,
    dtypes: Iterable[torch.dtype] = (),
    **fields: Any,
) -> Callable[[Condition], Condition]:
    """The decorated function takes a call's arguments by name, and says from their metadata whether it is hit.

    operators: overloads such as `aten::add.Tensor`, with spaces between them.
    dtypes: only a call with one of these can be hit, so no other enters Python.
    fields: any other of `Rule`'s.
    """
    rule = Rule(rule_id, summary, cure, source, chips, severity="warning", **fields)

    def declare(condition: Condition) -> Condition:
        check = Check(functools.partial(_report, rule, condition), always=not dtypes, dtypes=dtypes)
        for name in operators.split():
            _CHECKS[name].append((rule, check))
        return condition

    return declare


def _report(rule: Rule, condition: Condition, arguments: Arguments) -> None:
    if call_by_name(condition, arguments):
        rule.broken(f"On the chip, {rule.summary.replace('`', '')}: {url_of(rule.source)}")


def checks(name: str) -> Iterator[Check]:
    return (check for rule, check in _CHECKS.get(name, ()) if rule.active)
