"""The `@operator` decorator: one declaration gives an operator's schema, refusals, shapes, values and gradient."""

import functools
import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, TypeVar

import torch
from torch.utils._pytree import tree_map_only

from npusim.device import dry_runs
from npusim.device.calls import Arguments, call_by_name, parameters, tensors_in
from npusim.device.plans import Plan
from npusim.numerics.dtypes import short_name
from npusim.numerics.shapes import match_shapes
from npusim.ops import cann, listings
from npusim.ops.limits import check_bounds
from npusim.rules.notices import warn_once
from npusim.rules.rule import Rule, exchange_kernel, muted
from npusim.target import machine
from npusim.target.chips import ALL_CHIPS, Family
from npusim.target.errors import require

Body = TypeVar("Body", bound=Callable[..., Any])
Tensors = tuple[torch.Tensor, ...]

OPERATORS: dict[str, "Operator"] = {}
_amendments: dict[str, list[Callable[["Operator"], None]]] = {}

# Start-up registers what has been declared with PyTorch, then fills this slot for whatever is declared later.
on_declared: Callable[["Operator"], None] | None = None


def returns(count: int) -> str:
    """The end of the schema of an operator that gives this many tensors."""
    return f"({', '.join(['Tensor'] * count)})"


def first_paragraph(function: Callable[..., Any]) -> str:
    return (inspect.getdoc(function) or "").partition("\n\n")[0]


def write_into(out: torch.Tensor, value: torch.Tensor, name: str = "out") -> torch.Tensor:
    require(out.dtype == value.dtype, f"expected dtype {value.dtype} for {name}, but got {out.dtype}")
    return (out if out.shape == value.shape else out.resize_(value.shape)).copy_(value)


@dataclass(eq=False)
class Operator:
    """One overload. `operator` documents the fields."""

    schema: str
    body: Callable[..., Any]
    shape: Callable[..., Any] | None = None
    gradient: Callable[..., Arguments] | Literal["auto", "composite", "error", "none"] | None = None
    non_differentiable: tuple[int, ...] = ()
    unsaved: Callable[..., tuple[str | int, ...]] = lambda: ()
    dtypes: Mapping[str, Sequence[torch.dtype]] = field(default_factory=dict)
    chips: tuple[Family, ...] = ALL_CHIPS
    source: str = ""
    in_place: bool = False
    writes: tuple[str, ...] = ()
    on_host: tuple[str, ...] = ()
    host_results: tuple[int, ...] = ()
    hints: tuple[str, ...] = ()
    summary: str = ""
    limits: str = ""
    on_device: bool = False
    deprecated: bool = False
    shapes: str = ""
    dynamic_shape: str = ""
    takes_cpu: bool = False
    has_side_effect: bool = False
    repeatable: bool = False

    def __post_init__(self) -> None:
        self.schema = " ".join(self.schema.split())
        self.qualified_name = self.schema.partition("(")[0]
        self.namespace, _, self.overload_name = self.qualified_name.partition("::")
        self.name = self.overload_name.partition(".")[0]
        if self.qualified_name in OPERATORS:
            raise ValueError(f"{self.qualified_name} is declared twice")
        self.checks: list[Callable[..., None]] = []  # on arguments by name; unlike a bound, before the body writes
        source = self.source or f"op-plugin:docs/zh/custom_APIs/torch_npu/torch_npu-{self.name}.md"
        if self.dtypes:
            self.restrict_dtypes(self.dtypes, source)
        if self.chips != ALL_CHIPS:
            self.restrict_chips(self.chips, source)
        for change in _amendments.get(f"{self.namespace}::{self.name}", ()):
            change(self)
        OPERATORS[self.qualified_name] = self
        if on_declared:
            on_declared(self)

    def restrict_dtypes(self, dtypes: Mapping[str, Sequence[torch.dtype]], source: str) -> None:
        self.dtypes = dtypes
        lists = (f"`{name}` in {', '.join(map(short_name, kinds))}" for name, kinds in dtypes.items())
        summary, cure = f"`{self.name}` takes only {'; '.join(lists)}", "Cast the argument to a listed dtype."
        self._dtype_rule = Rule(f"{self.name}.dtype", summary, cure, source, code=cann.CALL_FAILED)

    def restrict_chips(self, chips: tuple[Family, ...], source: str) -> None:
        self.chips = chips
        homes = ", ".join(family.value for family in chips)
        others = tuple(family for family in Family if family not in chips)
        cure = f"Use plain PyTorch operators on this chip, or target {homes}."
        self._chip_rule = Rule(f"{self.name}.chip", f"`{self.name}` exists only on {homes}", cure, source, others)

    def published(self, text: str) -> str:
        """Upstream's code generator renames `self` to `input` in `torch.ops.npu`, so that it can be a keyword."""
        return re.sub(r"\bself\b", "input", text) if self.namespace == "npu" else text

    @property
    def family(self) -> str:
        """The module or folder under `npusim.ops` that holds the body. A program's own adapter has none."""
        module = self.body.__module__ or ""
        return module.split(".")[2] if module.startswith("npusim.") else ""

    @property
    def description(self) -> str:
        return self.summary or first_paragraph(self.body)

    @functools.cached_property
    def kernel(self) -> str:
        """The chip's kernel that its refusals name, if one is known. Host code leaves that to what it calls."""
        listing = listings.of(self.qualified_name.replace("npusim::", "npu::"))
        return "" if self.on_device else next(iter(listing.kernels), "")

    @functools.cached_property
    def overload(self) -> torch._ops.OpOverload:
        packet = getattr(getattr(torch.ops, self.namespace), self.name)
        return getattr(packet, self.overload_name.partition(".")[2] or "default")

    @functools.cached_property
    def defaults(self) -> Arguments:
        """Every argument in schema order, with its default or None."""
        return {argument.name: argument.default_value for argument in torch._C.parse_schema(self.schema).arguments}

    @functools.cached_property
    def written(self) -> tuple[str, ...]:
        arguments = torch._C.parse_schema(self.schema).arguments
        return (*(a.name for a in arguments if a.alias_info and a.alias_info.is_write), *self.writes)

    @functools.cached_property
    def destinations(self) -> tuple[str, ...]:
        """The arguments that receive the body's results."""
        return tuple(name for name in self.written if self.in_place or name not in parameters(self.body))

    @functools.cached_property
    def uncovered(self) -> tuple[str, ...]:
        """The arguments that are accepted at their defaults only."""
        covered = {*parameters(self.body), *self.hints, *self.destinations}
        return tuple(name for name in self.defaults if name not in covered)

    def bind(self, args: Sequence[Any], kwargs: Arguments) -> Arguments:
        return {**self.defaults, **dict(zip(self.defaults, args)), **kwargs}

    def run(self, *args: Any, **kwargs: Any) -> Any:
        """A call on the device, with values or without."""
        arguments = self.bind(args, kwargs)
        uses_shape = self.shape and not self.on_device and dry_runs.is_outlining()
        outer = exchange_kernel(self.kernel)
        try:
            self._check(arguments)
            return self._call(self.shape if self.shape and uses_shape else self.body, arguments, not self.on_device)
        finally:
            exchange_kernel(outer)

    def infer(self, *args: Any, **kwargs: Any) -> Any:
        """A call on fake or Meta tensors. As on a card, it asks only what comes out."""
        arguments = self.bind(args, kwargs)
        with muted():
            result = self._call(self.shape or self.body, arguments)
        if self.destinations:
            return result
        kept = {id(tensor) for name in self.written for tensor in tensors_in(arguments[name])}
        return tree_map_only(torch.Tensor, lambda t: t if id(t) in kept else t.new_empty(t.shape), result)

    def _call(self, function: Callable[..., Any], arguments: Arguments, is_checked: bool = False) -> Any:
        if self.shapes:
            match_shapes(self.shapes, arguments)
        try:
            for check in self.checks:
                call_by_name(check, arguments)
            result = call_by_name(function, arguments)
        except (AttributeError, TypeError):  # the dispatcher lets None through for a tensor that is not optional
            for name, argument in zip(self.defaults, self.overload._schema.arguments):
                if isinstance(argument.type, torch.TensorType):
                    require(arguments[name] is not None, f"{self.name} needs a tensor for {argument.name}, not None")
            raise
        if is_checked:
            check_bounds(self.name, arguments)
        return self._store(result, arguments) if self.destinations else result

    def _check(self, arguments: Arguments) -> None:
        if self.deprecated:
            warn_once(f"torch_npu.{self.name} is deprecated and will be removed in a future version.")
        if machine.chip().family not in self.chips:
            self._chip_rule.broken(f"{self.name} is not supported on {machine.chip().name}")
        for name in self.uncovered:
            value, default = arguments[name], self.defaults[name]
            if value is not None and (tensors_in(value) or value not in (default, [])):
                raise NotImplementedError(
                    f"npusim does not simulate the argument {name!r} of {self.name}; leave it at {default!r}."
                )
        for name, allowed in self.dtypes.items():
            for tensor in tensors_in(arguments.get(name)):
                if tensor.dtype not in allowed:
                    self._dtype_rule.broken(cann.wrong_dtype(self.kernel or self.name, name, tensor.dtype, allowed))

    def _store(self, result: Any, arguments: Arguments) -> Any:
        targets = [(name, tensor) for name in self.destinations for tensor in tensors_in(arguments[name])]
        values = list(result) if isinstance(result, (list, tuple)) else [result]
        for position, (name, target) in enumerate(targets):
            values[position] = write_into(target, values[position], name)
        returns = self.overload._schema.returns
        if len(returns) != 1:
            return tuple(values[: len(returns)]) or None
        return values if isinstance(returns[0].type, torch.ListType) else values[0]


def operator(schema: str, **options: Any) -> Callable[[Body], Body]:
    """Declare the decorated function as the body of the operator with this schema (`npu::name(...) -> ...`).

    The body is preconditions, then mathematics. It receives CPU tensors over the device's bytes or, in a call without
    values, Meta tensors. One that reads values returns empty results after its preconditions `if not has_values(x)`.
    It gets only the arguments that it names. Any other raises unless it has its default, apart from written ones
    (`out=`), which receive the results.
    The function is returned unchanged: stack the decorator for overloads and renames, and call bodies from bodies.

    shapes: the shapes that the arguments must have, as `numerics/shapes.py` describes.
    dynamic_shape: says, of an operator whose result's shape depends on values, what a call without them gives.
    gradient: "auto" differentiates the body; "error" raises in backward. A function takes `grads`, `outputs` (flat
        tuples), `arguments` (all of them) or any by name, runs on device tensors, and returns {name: gradient}.
        "composite", with `on_device`, lets autograd record the operators that the body calls.
        "none" hides the call from autograd.
    non_differentiable: positions of the outputs that carry no gradient, such as statistics kept for backward.
    unsaved: from arguments by name, gives the arguments (names) and outputs (positions) whose values the gradient
        does not read. Only their shapes and dtypes are kept, so that users may change or free them before backward.
    dtypes: {argument: the dtypes that the chip takes}; becomes the rule `NAME.dtype`.
    chips: the families that have the operator; becomes the rule `NAME.chip`.
    source: where those two are known from, if not op-plugin's page for this name.
    in_place: copy the body's results into the arguments that the schema marks as written.
    writes: arguments that the body changes although the schema does not say so.
    on_host: tensor arguments that may be on the CPU.
    host_results: positions of the results that stay on the CPU.
    hints: arguments that tune only the chip's speed or scheduling, never a result. They are accepted and documented.
    summary: the operator table's line, where the first paragraph of a shared body's docstring will not do.
    limits: what the simulation does not cover, and arguments that only some modes read, for the operator table.
    on_device: the body is host code, for operators about storage. It gets the `npu` tensors themselves, and runs once
        in a capture, so it must reach their values only through other operators.
    shape: stands in for the body where there are no values. Only an `on_device` body needs one, for fake tensors.
    takes_cpu: with `on_device`, the body also gets the calls whose tensors are all on the CPU.
    has_side_effect: a compiler must keep the call although nothing uses a result.
    repeatable: the core may repeat the body's calls without it, as `ops/repeats.py` lets it for whole families.
    deprecated: warn once, as upstream does.
    """

    def declare(body: Body) -> Body:
        Operator(schema, body, **options)
        return body

    return declare


def amend(name: str, change: Callable[[Operator], None]) -> None:
    """Restrict every overload of `npu::name` from outside its module, whichever of the two is loaded first."""
    _amendments.setdefault(name, []).append(change)
    for declared in OPERATORS.values():
        if declared.qualified_name.partition(".")[0] == name:
            change(declared)


def edit_plan(name: str, plan: Plan) -> None:
    if declared := OPERATORS.get(name):
        plan.stand_in = plan.outline = declared.run
        plan.host_arguments = tuple(map(declared.published, declared.on_host))
        plan.host_results = declared.host_results
        plan.hidden_writes = tuple(map(declared.published, declared.writes))
        plan.contiguous_results = plan.fresh_results = plan.outline_is_final = True
