"""The `@operator` decorator: one declaration gives a schema, kernel, Meta kernel, gradient and chip rules."""

import functools
import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, TypeVar

import torch
from torch.utils._pytree import tree_map_only

from npusim import compat, machine
from npusim.chips import ALL_CHIPS, Family
from npusim.core.plans import Plan, planner
from npusim.dtypes import cann_name, short_name
from npusim.errors import require, warn_once
from npusim.rules.rule import Rule

Body = TypeVar("Body", bound=Callable[..., Any])
Arguments = dict[str, Any]
Tensors = tuple[torch.Tensor, ...]

OPERATORS: dict[str, "Operator"] = {}


@functools.cache
def library(namespace: str) -> torch.library.Library:
    return torch.library.Library(namespace, "FRAGMENT")  # a fragment: other packages add operators too


@functools.cache
def parameters(function: Callable[..., Any]) -> tuple[str, ...]:
    return tuple(inspect.signature(function).parameters)


def call_by_name(function: Callable[..., Any], arguments: Arguments) -> Any:
    """Call `function` with those of the arguments that it names."""
    return function(**{name: arguments[name] for name in parameters(function) if name in arguments})


def returns(count: int) -> str:
    """The end of the schema of an operator that gives this many tensors."""
    return f"({', '.join(['Tensor'] * count)})"


def first_paragraph(function: Callable[..., Any]) -> str:
    return (inspect.getdoc(function) or "").partition("\n\n")[0]


def tensors_in(value: Any) -> list[torch.Tensor]:
    items = value if isinstance(value, (list, tuple)) else [value]
    return [item for item in items if isinstance(item, torch.Tensor)]


def write_into(out: torch.Tensor, value: torch.Tensor, name: str = "out") -> torch.Tensor:
    require(out.dtype == value.dtype, f"expected dtype {value.dtype} for {name}, but got {out.dtype}")
    return (out if out.shape == value.shape else out.resize_(value.shape)).copy_(value)


@dataclass(eq=False)
class Operator:
    """One overload. `operator` documents the fields."""

    schema: str
    body: Callable[..., Any]
    shape: Callable[..., Any] | None = None
    gradient: Callable[..., Arguments] | Literal["auto", "composite", "error"] | None = None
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

    def __post_init__(self) -> None:
        self.schema = " ".join(self.schema.split())
        self.qualified_name = self.schema.partition("(")[0]
        self.namespace, _, self.overload_name = self.qualified_name.partition("::")
        self.name = self.overload_name.partition(".")[0]
        if self.qualified_name in OPERATORS:
            raise ValueError(f"{self.qualified_name} is declared twice")
        if self.dtypes or self.chips != ALL_CHIPS:
            self._declare_rules()
        self._register()
        OPERATORS[self.qualified_name] = self

    def _declare_rules(self) -> None:
        source = self.source or f"op-plugin:docs/zh/custom_APIs/torch_npu/torch_npu-{self.name}.md"
        if self.dtypes:
            lists = (f"`{name}` in {', '.join(map(short_name, kinds))}" for name, kinds in self.dtypes.items())
            summary = f"`{self.name}` takes only {'; '.join(lists)}"
            self._dtype_rule = Rule(f"{self.name}.dtype", summary, "Cast the argument to a listed dtype.", source)
        if self.chips != ALL_CHIPS:
            homes = ", ".join(family.value for family in self.chips)
            others = tuple(family for family in Family if family not in self.chips)
            cure = f"Use plain PyTorch operators on this chip, or target {homes}."
            self._chip_rule = Rule(f"{self.name}.chip", f"`{self.name}` exists only on {homes}", cure, source, others)

    def _register(self) -> None:
        target = library(self.namespace)
        target.define(self.published(self.schema.partition("::")[2]))
        compat.register_fake(target, self.qualified_name, self.infer)
        if self.on_device:
            is_factory = "Tensor" not in self.schema.rpartition("->")[0]
            target.impl(self.overload_name, self.run, "BackendSelect" if is_factory else "PrivateUse1")
        if self.gradient:
            target.impl(
                self.overload_name, self.run if self.gradient == "composite" else self._differentiate, "Autograd"
            )
        if self.qualified_name.endswith("_") and self.schema.endswith("-> Tensor(a!)") and self.schema.count("!") == 2:
            target.impl(self.overload_name, self._functionalize, "Functionalize")

    def published(self, text: str) -> str:
        """Upstream's code generator renames `self` to `input` in `torch.ops.npu`, so that it can be a keyword."""
        return re.sub(r"\bself\b", "input", text) if self.namespace == "npu" else text

    @property
    def family(self) -> str:
        """The module or folder under `npusim.ops` that holds the body."""
        return self.body.__module__.split(".")[2]

    @property
    def description(self) -> str:
        return self.summary or first_paragraph(self.body)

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
        arguments = self.bind(args, kwargs)
        self._check(arguments)
        try:
            result = call_by_name(self.body, arguments)
        except (AttributeError, TypeError):  # the dispatcher lets None through for a tensor that is not optional
            for name, argument in zip(self.defaults, self.overload._schema.arguments):
                if isinstance(argument.type, torch.TensorType):
                    require(arguments[name] is not None, f"{self.name} needs a tensor for {argument.name}, not None")
            raise
        return self._store(result, arguments) if self.destinations else result

    def infer(self, *args: Any, **kwargs: Any) -> Any:
        arguments = self.bind(args, kwargs)
        result = call_by_name(self.shape or self.body, arguments)
        if self.destinations:
            return self._store(result, arguments)
        kept = {id(tensor) for name in self.written for tensor in tensors_in(arguments[name])}
        return tree_map_only(torch.Tensor, lambda t: t if id(t) in kept else t.new_empty(t.shape), result)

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
                    self._dtype_rule.broken(
                        f"call {self.name} failed, error code is 161002\nEZ1001: Tensor {name} not implemented for "
                        f"{cann_name(tensor.dtype)}, should be in dtype support list "
                        f"[{','.join(map(cann_name, allowed))}]."
                    )

    def _store(self, result: Any, arguments: Arguments) -> Any:
        targets = [(name, tensor) for name in self.destinations for tensor in tensors_in(arguments[name])]
        values = list(result) if isinstance(result, (list, tuple)) else [result]
        for position, (name, target) in enumerate(targets):
            values[position] = write_into(target, values[position], name)
        returns = self.overload._schema.returns
        if len(returns) != 1:
            return tuple(values[: len(returns)]) or None
        return values if isinstance(returns[0].type, torch.ListType) else values[0]

    def _differentiate(self, *args: Any, **kwargs: Any) -> Any:
        if torch.is_grad_enabled() and torch._C._any_requires_grad(*args, **kwargs):
            from npusim.ops.gradients import record  # it declares operators, so it imports this module

            return record(self, args, kwargs)
        with torch._C._AutoDispatchBelowAutograd():
            return self.overload(*args, **kwargs)

    def _functionalize(self, target: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        """Replace `NAME_` by `NAME`. PyTorch does this by itself only for operators that return no argument."""
        if not torch._is_functional_tensor(target):
            with torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(torch._C.DispatchKey.Functionalize)):
                return self.overload(target, *args, **kwargs)
        twin = OPERATORS.get(self.qualified_name[:-1])
        if twin is None:
            raise RuntimeError(f"{self.qualified_name} cannot be functionalized: it has no out-of-place form")
        torch._functionalize_replace(target, torch._from_functional_tensor(twin.overload(target, *args, **kwargs)))
        torch._functionalize_commit_update(target)
        torch._sync(target)
        return target


def operator(schema: str, **options: Any) -> Callable[[Body], Body]:
    """Declare the decorated function as the body of the operator with this schema (`npu::name(...) -> ...`).

    The body receives CPU tensors over the device's bytes, and only the arguments that it names. An argument that it
    does not name raises unless it has its default, apart from written ones (`out=`), which receive the results.
    The function is returned unchanged: stack the decorator for overloads and renames, and call bodies from bodies.

    shape: the Meta kernel, which also takes arguments by name. Without it the body serves, so must not read values.
    gradient: "auto" differentiates the body; "error" raises in backward. A function takes `grads`, `outputs` (flat
        tuples), `arguments` (all of them) or any by name, runs on device tensors, and returns {name: gradient}.
        "composite", with `on_device`, lets autograd record the operators that the body calls.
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
    hints: arguments that tune only the chip's speed or scheduling: accepted and documented as having no effect.
    summary: the operator table's line, where the first paragraph of a shared body's docstring will not do.
    limits: what the simulation does not cover, and arguments that only some modes read, for the operator table.
    on_device: give the body the `npu` tensors themselves, for operators about storage or communication.
    deprecated: warn once, as upstream does.
    """

    def declare(body: Body) -> Body:
        Operator(schema, body, **options)
        return body

    return declare


@planner
def _plan_custom_operator(name: str, plan: Plan) -> None:
    if declared := OPERATORS.get(name):
        plan.stand_in = declared.run
        plan.host_arguments = tuple(map(declared.published, declared.on_host))
        plan.host_results = declared.host_results
        plan.hidden_writes = tuple(map(declared.published, declared.writes))
        plan.contiguous_results = plan.fresh_results = True
