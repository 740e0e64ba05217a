"""Makes the registry's sample calls, and wrong versions of them, with values and without."""

import contextlib
import os
import random
import re
import warnings
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

import torch_npu  # noqa: F401
from npusim.device import formats
from npusim.device.calls import mapped, tensors
from npusim.device.dry_runs import DryRun
from npusim.device.plans import replan
from npusim.numerics.preconditions import BadValuesError
from npusim.ops import samples
from npusim.ops.gradients import call_operator
from npusim.ops.registry import OPERATORS
from npusim.rules import notices
from npusim.rules.rule import RULES
from npusim.target import machine

HUGE = 1 << 40
PUBLIC = {name: each for name, each in sorted(OPERATORS.items()) if each.namespace in ("npu", "atb")}
_OTHER_DTYPE = {torch.float32: torch.float16, torch.int32: torch.int64, torch.int64: torch.int32}


def _resized(tensor, *shape):
    """With the tensor's own values, repeated as often as it takes."""
    raw = tensor.flatten().contiguous().view(torch.uint8).view(-1, tensor.itemsize)
    count = torch.Size(shape).numel()
    picked = raw[torch.arange(count) % len(raw)] if len(raw) else raw.new_zeros(count, tensor.itemsize)
    return picked.flatten().view(tensor.dtype).view(shape)


def _holds_indices(tensor):
    return tensor.dtype in (torch.int32, torch.int64) and tensor.numel()


# kind: (what it applies to, what it makes of that)
_OF_TENSORS = {
    "empty": (Tensor.dim, lambda t: _resized(t, 0, *t.shape[1:])),
    "empty last": (lambda t: t.dim() > 1, lambda t: _resized(t, *t.shape[:-1], 0)),
    "scalar": (Tensor.dim, _resized),
    "lower rank": (lambda t: t.dim() > 1, lambda t: _resized(t, *t.shape[1:])),
    "higher rank": (torch.is_tensor, lambda t: _resized(t, 2, *t.shape)),
    "longer": (Tensor.dim, lambda t: _resized(t, len(t) + 1, *t.shape[1:])),
    "wider": (lambda t: t.dim() > 1, lambda t: _resized(t, *t.shape[:-1], t.shape[-1] + 1)),
    "negative": (_holds_indices, lambda t: torch.full_like(t, -3)),
    "out of range": (_holds_indices, lambda t: torch.full_like(t, 1000)),
    "huge": (_holds_indices, lambda t: torch.full_like(t, min(HUGE, torch.iinfo(t.dtype).max))),
    "other dtype": (torch.is_tensor, lambda t: torch.ones(t.shape, dtype=_OTHER_DTYPE.get(t.dtype, torch.float32))),
}
_OF_NUMBERS = {"zero": 0, "negative": -3, "out of range": 100, "huge": HUGE}


def _versions(value, schema_type):
    """{kind: a function that makes a wrong version of the value}"""
    if given := tensors(value):
        on_host = all(tensor.is_cpu for tensor in given)  # a sample's device tensors hold addresses
        kinds = {
            kind: change for kind, (applies, change) in _OF_TENSORS.items() if on_host and all(map(applies, given))
        }
        found = {kind: lambda value, change=change: mapped(change, Tensor, value) for kind, change in kinds.items()}
    elif re.fullmatch(r"(Optional\[)?(List\[)?(int|SymInt|float|number)\]*", schema_type) and value not in (None, []):
        found = {
            kind: lambda value, number=number: mapped(lambda old: type(old)(number), (int, float), value)
            for kind, number in _OF_NUMBERS.items()
        }
    else:
        found = {"unknown": lambda value: "?"} if isinstance(value, str) else {}
    if isinstance(value, list | tuple) and value:
        found |= {"empty list": lambda value: [], "longer list": lambda value: [*value, value[-1]]}
    return found


class Case(NamedTuple):
    """One sample, with at most one of its arguments made wrong."""

    source: samples.Source
    group: tuple
    position: int
    argument: str = ""
    kind: str = ""

    def __str__(self):
        change = f" with {self.argument}: {self.kind}" if self.argument else ""
        return f"{self.source.operator.qualified_name} {self.source.function.__name__}[{self.position}]{change}"

    def versions(self, arguments):
        types = (str(each.real_type) for each in self.source.operator.overload._schema.arguments)
        return {name: _versions(value, kind) for (name, value), kind in zip(arguments.items(), types)}

    def arguments(self):
        arguments = self.source.make(*self.group)[self.position]
        if self.argument:
            arguments[self.argument] = self.versions(arguments)[self.argument][self.kind](arguments[self.argument])
        return samples.on_device(self.source.operator, arguments)


def valid_cases(source, group=()):
    return [Case(source, group, position) for position in range(len(source.make(*group)))]


def wrong_cases(source, group=(), most=None):
    cases = [
        case._replace(argument=name, kind=kind)
        for case, arguments in zip(valid_cases(source, group), source.make(*group))
        for name, kinds in case.versions(arguments).items()
        for kind in kinds
        if not (kind == "zero" and name.endswith("rank_id"))  # right on rank 0, which would wait for the others
    ]
    return cases if most is None else random.Random(source.operator.qualified_name).sample(cases, min(most, len(cases)))


@contextlib.contextmanager
def on_chip(name):
    def switch(name):
        os.environ["NPUSIM_CHIP"] = name
        machine.chip.cache_clear()
        replan()

    torch.npu.init()
    outer = os.environ.get("NPUSIM_CHIP", "")
    switch(name)
    try:
        yield
    finally:
        switch(outer)


class Outcome(NamedTuple):
    kind: str  # results, refusal, refusal of values, out of memory, or internal error
    detail: object


def _outline(declared, arguments, returned):
    given = [tensor.untyped_storage() for tensor in tensors(arguments)]

    def describe(leaf):
        if not isinstance(leaf, Tensor):
            return type(leaf).__name__
        if declared.dynamic_shape:
            return leaf.dtype, leaf.dim(), leaf.device.type
        strides = [stride for stride, size in zip(leaf.stride(), leaf.shape) if size > 1 and leaf.numel()]
        aliases = [place for place, storage in enumerate(given) if storage is leaf.untyped_storage()]
        return leaf.dtype, list(leaf.shape), strides, leaf.device.type, str(formats.format_of(leaf)), aliases

    return [describe(leaf) for leaf in tree_leaves((returned, [arguments[name] for name in declared.written]))]


def _rules_in(text):
    return [RULES[found] for found in re.findall(r"\[([\w.-]+)\]$", text) if found in RULES]


def outcome(case, with_values=True):
    declared, arguments = case.source.operator, case.arguments()
    notices._warned.clear()
    try:
        with warnings.catch_warnings(record=True) as caught, contextlib.nullcontext() if with_values else DryRun():
            warnings.simplefilter("always")
            returned = call_operator(declared, arguments)
    except Exception as error:
        text = f"{type(error).__name__}: " + re.sub(r"\n\[ERROR\].*", "", str(error))
        if isinstance(error, torch.OutOfMemoryError):
            return Outcome("out of memory", text)
        if isinstance(error, BadValuesError) or any(rule.reads_values for rule in _rules_in(text)):
            return Outcome("refusal of values", text)
        return Outcome("refusal" if re.search(r"\[ERROR\]|^npusim ", str(error)) else "internal error", text)
    warned = sorted({rule.id for each in caught for rule in _rules_in(str(each.message)) if not rule.reads_values})
    return Outcome("results", (_outline(declared, arguments, returned), warned))


def disagreement(case, computed):
    """How the call without values differs from the computed one, if that did not turn on values or memory."""
    if computed.kind in ("results", "refusal") and (dry := outcome(case, with_values=False)) != computed:
        return f"{case}\n    with values:    {computed.detail}\n    without values: {dry.detail}"
    return None
