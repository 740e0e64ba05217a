"""A launch is the operator `npusim::triton_launch`, so graphs record it, Dynamo traces it and the profiler sees it."""

import contextlib
import itertools
import linecache
import math
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from npusim.device import absence, dry_runs, formats, plans
from npusim.device.calls import find_overload
from npusim.device.core.bridge import hidden_from_dynamo
from npusim.ops.registry import operator
from npusim.rules import rule
from npusim.target import machine
from npusim.target.chips import Family
from npusim.target.errors import require
from npusim.triton import rules, types
from npusim.triton.extensions import SUB_CORES
from npusim.triton.frontend import survey_call
from npusim.triton.hazards import Hazards
from npusim.triton.regions import Region
from npusim.triton.state import Execution, Line, Survey, inside
from npusim.triton.syntax import Source
from npusim.triton.values import literal, tensor

# How a parameter is given: ("tensor",), ("int",), ("float",), ("constant", its type's name, value), ("tuple", parts).
Part = tuple[Any, ...]

NAME = "npusim::triton_launch"
_MOST_PROGRAMS = 65_535


@dataclass
class Form:
    """A kernel with its constants. The operator takes its number, and the other arguments in lists."""

    source: Source
    parts: dict[str, Part]
    annotated: dict[str, types.dtype]
    unspecialised: frozenset[str]
    options: dict[str, Any]
    surveys: dict[Any, Survey] = field(default_factory=dict)


FORMS: list[Form] = []
runnables: dict[Source, Callable[..., Any]] = {}  # emptied at each new survey, which reads the globals again


def _pointer(name: str, given: Tensor, regions: list[Region] | None) -> tensor:
    require(given.dtype in types.BY_TORCH, f"{name} is {given.dtype}, which a kernel cannot take", error=TypeError)
    kind = types.pointer_type(types.BY_TORCH[given.dtype])
    if regions is None:
        return tensor(np.int64(0), kind)
    regions.append(Region(name, given))
    return tensor(np.int64(given.storage_offset()), kind, regions[-1])


def _value(form: Form, name: str, part: Part, supplies: dict[str, Iterator[Any]], regions: list[Region] | None) -> Any:
    if part[0] == "constant":
        return part[2]
    if part[0] == "tuple":
        return tuple(_value(form, f"{name}[{at}]", each, supplies, regions) for at, each in enumerate(part[1]))
    if part[0] == "tensor":
        return _pointer(name, next(supplies["tensor"]), regions)
    value = next(supplies["float" if part[0] == "float" else "int"])
    if part[0] == "int" and value == 1 and name not in form.unspecialised and name not in form.annotated:
        return 1  # Triton makes it a constant
    kind = {"float": types.float32, "bool": types.int1, "uint64": types.uint64}.get(part[0])
    kind = form.annotated.get(name) or kind or (types.int32 if -(2**31) <= value < 2**31 else types.int64)
    return tensor(literal(value, kind), kind)


def _arguments(form: Form, *lists: Sequence[Any], regions: list[Region] | None = None) -> dict[str, Any]:
    supplies = dict(zip(("tensor", "int", "float"), map(iter, lists)))
    return {name: _value(form, name, part, supplies, regions) for name, part in form.parts.items()}


@hidden_from_dynamo
def survey_of(form: Form, tensors: Sequence[Any], integers: Sequence[int], floats: Sequence[float]) -> Survey:
    """Raises `CompilationError` for what the front end rejects. Of the tensors, it reads only the dtypes."""
    key = *[each.dtype for each in tensors], *[(each == 1, -(2**31) <= each < 2**31) for each in integers]
    if key not in form.surveys:
        arguments = _arguments(form, tensors, integers, floats)
        runnables.clear()
        with inside(survey := Survey()):
            survey_call(form.source, (), arguments)
        form.surveys[key] = survey
    return form.surveys[key]


def _at(line: Line) -> str:
    return f"\n{line[0]}:{line[1]}  {linecache.getline(*line).strip()}"


def _largest_block(form: Form, survey: Survey) -> tuple[int, Line]:
    """Of those in the unified buffer."""
    if form.options.get("force_simt_only") or form.options.get("compile_mode") == "simt_only":
        return 0, survey.line
    if "dot" in survey.uses:  # its operands and sums lie in other buffers, and two vector cores share the rest
        return survey.largest_computed[0] // SUB_CORES, survey.largest_computed[1]
    return max(survey.largest_moved, survey.largest_computed)


def _unified_buffer() -> int:
    return (256 if machine.chip().family is Family.A5 else 192) << 10


def _overflow(size: int, line: Line) -> str:
    return f"ub overflow, requires {8 * size} bits while {8 * _unified_buffer()} bits available{_at(line)}"


def refusals(form: Form, survey: Survey) -> Iterator[tuple[rule.Rule, str]]:
    """Those of the chip's compiler."""
    name = form.source.function.__name__
    if survey.float64_line:
        yield rules.FLOAT64, f"Kernel {name}: 'hivm.hir' op failed to verify for float64{_at(survey.float64_line)}"
    size, line = _largest_block(form, survey)
    if size > _unified_buffer():
        yield rules.UNIFIED_BUFFER, f"Kernel {name}: {_overflow(size, line)}"


def _doubts(form: Form, survey: Survey) -> Iterator[tuple[rule.Rule, str]]:
    """What the compiler often refuses. An autotuner keeps such a configuration."""
    name = form.source.function.__name__
    for feature, line in survey.doubts.items():
        doubted, phrase = rules.DOUBTS[feature]
        yield doubted, f"Kernel {name}: {phrase}{_at(line)}"
    size, line = _largest_block(form, survey)
    if size <= _unified_buffer() < 2 * size and form.options.get("multibuffer") is not False:
        yield rules.DOUBLE_BUFFER, f"Kernel {name}: with two copies of this block, {_overflow(2 * size, line)}"


def _check(form: Form, survey: Survey, tensors: list[Tensor], grid: list[int]) -> None:
    name, programs = form.source.function.__name__, math.prod(grid)
    rules.CHIP.broken(f"bishengir-compile: for the --target option: Cannot find option named '{machine.chip().name}'!")
    for broken, message in (*refusals(form, survey), *_doubts(form, survey)):
        broken.broken(message, name)
    for position, given in enumerate(tensors):
        if given.is_cpu and given.numel():
            rules.HOST_TENSOR.broken(
                f"Kernel {name}: Pointer argument (at {position}) cannot be accessed from Triton (cpu tensor?)"
            )
        elif formats.is_internal(formats.format_of(given)):
            raise NotImplementedError(
                f"npusim does not simulate the tiles that {name} would see in an internal format."
            )
    require(min(grid) >= 0, f"the grid of {name} must not be negative, but is {grid}")
    if not programs:
        rules.EMPTY_GRID.broken(f"Kernel {name}: value 0 for parameter coreDim is invalid")
    if programs > _MOST_PROGRAMS and os.environ.get("TRITON_ALL_BLOCKS_PARALLEL", "").lower() not in ("1", "true"):
        rules.GRID_SIZE.broken(f"Kernel {name}: grid should be less than 65536! It is {grid}.")
    plans.check_host_code(NAME, {"tensors": tensors})


def runnable(source: Source) -> Callable[..., Any]:
    return runnables.get(source) or runnables.setdefault(source, source.runnable())


def _execute(form: Form, survey: Survey, grid: list[int], *lists: Sequence[Any]) -> None:
    checks_assertions = bool(form.options.get("debug")) or os.environ.get("TRITON_DEBUG") == "1"
    execution = Execution(form.source.function.__name__, tuple(grid), [], checks_assertions)
    arguments, function = _arguments(form, *lists, regions=execution.regions), runnable(form.source)
    hazards = execution.hazards = Hazards(execution, orders_itself="atomics" in survey.uses) if rule.sink else None

    def program() -> None:
        execution.idle_polls = 0
        for execution.sub_core in range(SUB_CORES if "sub_vec_id" in survey.uses else 1):
            function(**arguments)

    named = torch.profiler.record_function(execution.name) if torch.autograd._profiler_enabled() else None
    with named or contextlib.nullcontext(), inside(execution):
        for backwards in itertools.product(*map(range, reversed(grid))):
            execution.program = backwards[::-1]
            hazards.run(program) if hazards else program()
    if hazards:
        hazards.show_race_detector()


@operator(
    "npusim::triton_launch(int form, Tensor(a!)[] tensors, SymInt[] integers, float[] floats, SymInt[] grid) -> ()",
    on_device=True,
    shape=lambda: None,
    has_side_effect=True,
    gradient="none",
)
@hidden_from_dynamo
def triton_launch(form: int, tensors: list[Tensor], integers: list[int], floats: list[float], grid: list[int]) -> None:
    survey = survey_of(FORMS[form], tensors, integers, floats)
    _check(FORMS[form], survey, tensors, grid)
    if dry_run := dry_runs.of_call(tensors):
        dry_run.issued(find_overload(NAME), (form, tensors, integers, floats, grid), {}, None)
    elif absence.of(tensors):  # which of them the kernel would write is not known
        absence.note([tensor for tensor in tensors if not absence.of([tensor])], absence.Absence.GUESSED)
        absence.on_assumption(
            "Triton kernels on tensors without values were checked, and left their outputs unwritten."
        )
    else:
        with torch._C.DisableTorchFunction():
            _execute(FORMS[form], survey, grid, tensors, integers, floats)
