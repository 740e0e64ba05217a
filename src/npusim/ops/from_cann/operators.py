"""The chips and dtypes of custom operators, from operators.tsv."""

import functools
from pathlib import Path

from npusim.ops.aten.rules.kernels import parse_dtypes, read_rows
from npusim.ops.registry import Operator, amend
from npusim.target.chips import Family


def _restrict(chips: str, dtypes: str, source: str, declared: Operator) -> None:
    if chips != "-":
        declared.restrict_chips(tuple(map(Family, chips.split())), source)
    if dtypes != "-":
        pairs = (each.split(": ") for each in dtypes.split("; "))
        lists = {name: tuple(parse_dtypes(word)[0] for word in words.split()) for name, words in pairs}
        declared.restrict_dtypes(lists, source)


for _name, _chips, _dtypes, _source in read_rows(Path(__file__).with_suffix(".tsv")):
    amend(f"npu::{_name}", functools.partial(_restrict, _chips, _dtypes, _source))
