"""Write docs/operators.md from the operator registry. With --check, only say whether it is up to date."""

import collections
from collections.abc import Iterable

from pages import cell, publish, table

import torch_npu  # noqa: F401
from npusim.ops.registry import OPERATORS, Operator
from npusim.target.chips import ALL_CHIPS

PREFACE = """\
# Operators

<!-- Written by tools/generate_operators_doc.py. Change the operators, then run `make docs`. -->

npusim has {count} custom operators, under `torch.ops.npu` and `torch.ops.atb` and, where upstream has it, as
`torch_npu.NAME`. Each has upstream's schema, and gives its shapes without values. It computes in float32 and rounds
once, unless a public definition rounds in between; integer results are exact. An operator that is not listed is absent,
so `hasattr` tells the truth; [limits.md](limits.md) says why. [rules.md](rules.md) has the shapes and dtypes that each
one refuses.

- **chips**: the families that have the operator, if not all.
- **grad**: `yes` where upstream has a formula, `raises` where its backward raises. The others pass no gradient.
- **not covered**: an argument that *raises* is accepted only at its default. One with *no effect* tunes the chip's
  speed.
"""


TITLES = {
    "bert": "BERT-style attention",
    "collective": "Compute and communicate",
    "matmul": "Matrix products",
    "moe": "Mixture of experts",
    "quant": "Quantisation",
    "sparse": "Sparse attention",
}


def title_of(family: str) -> str:
    return TITLES.get(family) or family.replace("_", " ").capitalize()


def _unique(items: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(item for item in items if item))


def _arguments(label: str, names: Iterable[str]) -> str:
    listed = ", ".join(f"`{name}`" for name in _unique(names))
    return f"{label}: {listed}." if listed else ""


def row(overloads: list[Operator]) -> list[str]:
    first = overloads[0]
    gradient = next((each.gradient for each in overloads if each.gradient), None)
    gaps = [
        *(each.limits for each in overloads),
        _arguments("Raises", (name for each in overloads for name in each.uncovered)),
        _arguments("No effect", (name for each in overloads for name in each.hints if name in each.defaults)),
    ]
    return [
        f"`{first.name}`"
        + " (atb)" * (first.namespace == "atb")
        + " (deprecated)" * any(each.deprecated for each in overloads),
        cell(first.description),
        "" if set(first.chips) == set(ALL_CHIPS) else ", ".join(family.value for family in first.chips),
        "raises" if gradient == "error" else "yes" * bool(gradient),
        cell(" ".join(_unique(gaps))),
    ]


def render() -> str:
    families: dict[str, dict[tuple[str, str], list[Operator]]] = collections.defaultdict(dict)
    for _, declared in sorted(OPERATORS.items()):
        if declared.namespace in ("npu", "atb"):
            families[title_of(declared.family)].setdefault((declared.name, declared.namespace), []).append(declared)
    count = len({key for operators in families.values() for key in operators})
    heading = ("operator", "what it computes", "chips", "grad", "not covered")
    sections = (f"## {family}\n\n{table(heading, map(row, families[family].values()))}" for family in sorted(families))
    dynamic = {each.name: each.dynamic_shape for _, each in sorted(OPERATORS.items()) if each.dynamic_shape}
    listed = table(("operator", "its results"), ([f"`{name}`", cell(text)] for name, text in dynamic.items()))
    return "\n".join([PREFACE.format(count=count), *sections, f"## Shapes that depend on values\n\n{listed}"])


if __name__ == "__main__":
    publish("operators.md", render())
