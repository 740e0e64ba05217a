"""Compare our operator schemas and Python signatures with lists of upstream's. Exits with 1 on a difference.

FACTS is a folder with custom-op-schemas.txt (one schema a line), public-api.tsv (name, signature) and api-demand.tsv
(name, number of projects that use it).
"""

import argparse
import ast
import csv
import importlib
import inspect
import re
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

import torch_npu  # noqa: F401
from npusim.ops.registry import OPERATORS

WIDELY_USED_SHARE = 0.95
SIDE_EFFECTS = "torch_npu.contrib.transfer_to_npu"  # importing it changes torch
WRITE_ONLY = "torch.npu.config.allow_internal_format"
ABSENT = object()


def rows(path: Path) -> list[list[str]]:
    return list(csv.reader(path.read_text().splitlines()[1:], delimiter="\t", quoting=csv.QUOTE_NONE))


def find(name: str) -> Any:
    parts = name.split(".")
    found: Any = None
    for depth, part in enumerate(parts, 1):
        try:
            is_attribute = depth > 1 and hasattr(found, part)
            found = getattr(found, part) if is_attribute else importlib.import_module(".".join(parts[:depth]))
        except ImportError:
            return ABSENT
    return found


def spellings(schema: str) -> list[str]:
    """A schema as listed, and as upstream's code generator registers one with several `out` tensors."""
    arguments, _, returns = schema.rpartition(" -> ")
    gathered = re.sub(r"Tensor\(a!\) \w+(, Tensor\(\w!\) \w+)+\)$", "Tensor[] out)", arguments)
    return [str(torch._C.parse_schema(text)) for text in (schema, gathered + " -> " + re.sub(r"\(\w!\)", "", returns))]


def schema_differences(facts: Path) -> Iterator[str]:
    theirs = {line.partition("(")[0]: line for line in (facts / "custom-op-schemas.txt").read_text().splitlines()}
    ours = {name: declared for name, declared in OPERATORS.items() if declared.namespace in ("npu", "atb")}
    for name, declared in ours.items():
        if name not in theirs:
            yield f"{name}: upstream has no such operator"
        elif str(torch._C.parse_schema(declared.schema)) not in spellings(theirs[name]):
            yield f"{name}: ours is\n  {declared.schema}\nand upstream's\n  {theirs[name]}"
    present, known = ({name.partition(".")[0] for name in names} for names in (ours, theirs))
    print(f"{len(ours)} of {len(theirs)} overloads, {len(present)} of {len(known)} operators")
    print("  absent:", *sorted(known - present))


def parameters(signature: str) -> tuple[list[str], set[str], set[str]]:
    """The positional names in order, the keyword-only names, and the names that need no value."""
    arguments = ast.parse(f"def f{re.sub(r'<[^<>]*>', 'None', signature)}: pass").body[0].args
    positional = [argument.arg for argument in (*arguments.posonlyargs, *arguments.args)]
    keywords = {argument.arg: default for argument, default in zip(arguments.kwonlyargs, arguments.kw_defaults)}
    optional = {*positional[len(positional) - len(arguments.defaults) :], *filter(keywords.get, keywords)}
    return positional, set(keywords), optional


def takes_every_call(ours: inspect.Signature, theirs: str) -> bool:
    positional, keywords, optional = parameters(theirs)
    kinds = [parameter.kind for parameter in ours.parameters.values()]
    if inspect.Parameter.VAR_POSITIONAL not in kinds:
        named = [name for name, parameter in ours.parameters.items() if parameter.kind < parameter.VAR_POSITIONAL]
        if named[: len(positional)] != positional and positional[:1] not in (["self"], ["ctx"], ["cls"]):
            return False
        if named[1 : len(positional)] != positional[1:]:
            return False
    try:
        ours.bind_partial(*positional, **dict.fromkeys(keywords))
        if "*args" not in theirs:
            ours.bind(*(name for name in positional if name not in optional), **dict.fromkeys(keywords - optional))
    except TypeError:
        return False
    return True


def signature_differences(facts: Path) -> Iterator[str]:
    listed = [(name, signature, find(name)) for name, signature in rows(facts / "public-api.tsv")]
    present = [entry for entry in listed if entry[2] is not ABSENT]
    for name, signature, found in present:
        is_python = inspect.isfunction(found) or inspect.ismethod(found) or inspect.isclass(found)
        is_spelled = signature.startswith("(") and not signature.startswith("(*args, **kwargs)")
        if is_python and is_spelled and not takes_every_call(ours := inspect.signature(found), signature):
            yield f"{name}: ours is\n  {ours}\nand upstream's\n  {signature}"
    print(f"{len(present)} of {len(listed)} public names")
    print("  absent:", *(name.removeprefix("torch_npu.") for name, _, found in listed if found is ABSENT))


def demand_shortfall(facts: Path) -> Iterator[str]:
    wanted = [name for name, projects, *_ in rows(facts / "api-demand.tsv") if int(projects) >= 2]
    absent = [name for name in wanted if name not in (SIDE_EFFECTS, WRITE_ONLY) and find(name) is ABSENT]
    print(f"{len(wanted) - len(absent)} of {len(wanted)} names that two or more projects use\n  absent:", *absent)
    if len(absent) > (1 - WIDELY_USED_SHARE) * len(wanted):
        yield f"fewer than {WIDELY_USED_SHARE:.0%} of the widely used names exist"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("facts", type=Path, metavar="FACTS")
    facts = parser.parse_args().facts
    warnings.simplefilter("ignore")
    differences = [*schema_differences(facts), *signature_differences(facts), *demand_shortfall(facts)]
    print(*differences, f"{len(differences)} differences", sep="\n")
    return int(bool(differences))


if __name__ == "__main__":
    sys.exit(main())
