"""The dtypes and ranks that CANN's kernels accept, from the tables named kernels.tsv."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from npusim.device import formats, options
from npusim.device.calls import Arguments
from npusim.device.plans import Check
from npusim.numerics.dtypes import short_name
from npusim.ops import cann
from npusim.ops.aten import support
from npusim.ops.aten.rules import detours
from npusim.rules.rule import Rule
from npusim.target import machine
from npusim.target.chips import Family

_WORDS = {
    "f32": (torch.float32,),
    "f16": (torch.float16,),
    "bf16": (torch.bfloat16,),
    "f64": (torch.float64,),
    "u8": (torch.uint8,),
    "i8": (torch.int8,),
    "i16": (torch.int16,),
    "i32": (torch.int32,),
    "i64": (torch.int64,),
    "u16": (torch.uint16,),
    "u32": (torch.uint32,),
    "u64": (torch.uint64,),
    "bool": (torch.bool,),
    "c32": (torch.complex32,),
    "c64": (torch.complex64,),
    "c128": (torch.complex128,),
    "e4m3": (torch.float8_e4m3fn,),
    "e5m2": (torch.float8_e5m2,),
}
JUDGED = tuple(dtype for (dtype,) in _WORDS.values())  # the table says nothing about any other dtype
GROUPS = {
    "floats": "f32 f16 bf16",
    "ints": "u8 i8 i16 i32 i64",
    "uints": "u16 u32 u64",
    "complex": "c64 c128",
    "f8": "e4m3 e5m2",
}
_COLUMNS = {Family.GEN1: 1, Family.P310: 2, Family.A2: 0, Family.A3: 0, Family.A5: 3}
_UNKNOWN = "?"


@functools.cache
def parse_dtypes(words: str) -> tuple[torch.dtype, ...]:
    """Each word adds a dtype or a group of them, or with a leading minus takes it away."""
    found: set[torch.dtype] = set()
    for word in words.split():
        name = word.lstrip("+-")
        dtypes = {_WORDS[member][0] for member in GROUPS.get(name, name).split()}
        found = found - dtypes if word.startswith("-") else found | dtypes
    return tuple(dtype for dtype in JUDGED if dtype in found)


@dataclass(frozen=True)
class Kernel:
    """One row of the table."""

    rule: Rule
    name: str
    operators: tuple[str, ...]
    arguments: tuple[str, ...]
    limits_rank: bool
    columns: tuple[str, ...]

    def accepted(self, family: Family) -> tuple[torch.dtype, ...]:
        if family not in self.rule.chips:
            return JUDGED
        own = self.columns[_COLUMNS[family]]
        return parse_dtypes(f"{self.columns[0]} {own.lstrip('=')}")

    def check(self, arguments: Arguments) -> None:
        values = [(key, arguments.get(key)) for key in self.arguments]
        operands = [(key, item) for key, value in values for item in (value if isinstance(value, list) else [value])]
        tensors = [(key, item) for key, item in operands if isinstance(item, Tensor) and not item.is_cpu]
        if any(not tensor.numel() and key != "out" for key, tensor in tensors):
            return  # many operators return before they reach the kernel
        if any(formats.is_internal(formats.format_of(tensor)) for _, tensor in tensors):
            return  # an older kernel takes the call
        if (arguments.get("correction") or 0) % 1 or arguments.get("output_size") == [1, 1]:
            return  # such a variance is computed on the CPU, and such a pooling as a mean
        if detours.under_way():
            return
        if self.limits_rank:
            for key, tensor in tensors:
                cann.check_rank(self.name, key, tensor)
        accepted = self.accepted(machine.chip().family)
        refused = [(key, t.dtype) for key, t in tensors if t.dtype in JUDGED and t.dtype not in accepted]
        if refused and not arguments.get("dtype") and _promoted([item for _, item in operands]) not in accepted:
            key, dtype = refused[0]
            self.rule.broken(cann.wrong_dtype(self.name, key, dtype, accepted), short_name(dtype))


def _promoted(operands: list[Tensor | complex | None]) -> torch.dtype | None:
    """The dtype that the operands meet in. Some kernels check only that."""
    given = (operand for operand in operands if operand is not None)
    first, *rest = sorted(given, key=lambda operand: -getattr(operand, "ndim", -1))
    assert isinstance(first, Tensor)
    try:
        for operand in rest:
            first = torch.empty(first.shape, dtype=torch.result_type(first, operand), device="meta")
    except RuntimeError:  # float8 and the wide unsigned types promote to nothing
        return None
    return first.dtype


def read_rows(path: Path) -> list[list[str]]:
    return [line.split("\t") for line in path.read_text().splitlines() if not line.startswith("#")]


def _merged_rows() -> list[list[str]]:
    """Our own rows, with their gaps filled from the tables of other folders. Each ends in one source or more."""
    rows: dict[str, list[str]] = {}
    own = Path(__file__).with_suffix(".tsv")
    for path in (own, *sorted(own.parents[2].glob(f"*/{own.name}"))):
        for *cells, source in read_rows(path):
            row = rows.setdefault(cells[0], cells)
            row[: len(cells)] = [new if old in (_UNKNOWN, "-") else old for old, new in zip(row, cells)]
            row.append(source)
    return sorted(rows.values())


def _read() -> list[Kernel]:
    kernels = []
    for label, name, operators, arguments, rank, *rest in _merged_rows():
        columns, (source, *further_sources) = rest[:4], rest[4:]
        rule = Rule(
            f"{label}.dtype",
            f"`{label}` takes only the dtypes that `{name}` lists",
            "Cast to a dtype that the kernel lists, or do this step on the CPU.",
            source,
            tuple(family for family, column in _COLUMNS.items() if columns[column] != _UNKNOWN),
            code=cann.CALL_FAILED,
            further_sources=tuple(further_sources),
        )
        overloads = tuple(f"aten::{operator}" for operator in operators.split())
        kernels.append(Kernel(rule, name, overloads, tuple(arguments.split()), rank == "8", tuple(columns)))
    return kernels


KERNELS = _read()


def checks(name: str) -> Iterator[Check]:
    if options.compiles_just_in_time() and "aclnn-only" not in support.traits(name):
        return  # the older kernels serve the call, and their limits are not public
    for kernel in (kernel for kernel in KERNELS if name in kernel.operators):
        accepted = kernel.accepted(machine.chip().family) if kernel.rule.active else JUDGED
        refused = [dtype for dtype in JUDGED if dtype not in accepted]
        rank = cann.MAX_RANK if kernel.limits_rank and cann.RANK_LIMIT.active else None
        yield Check(kernel.check, dtypes=refused, dtypes_of=kernel.arguments, above_rank=rank)
