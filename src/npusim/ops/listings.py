"""What upstream says of each operator, from listings.tsv: its kernels, and the chips for which it is not listed."""

import functools
from pathlib import Path
from typing import NamedTuple

from npusim.target.chips import Family


class Listing(NamedTuple):
    kernels: tuple[str, ...] = ()  # the usual one first
    unlisted: tuple[Family, ...] = ()
    source: str = ""  # of `unlisted`


@functools.cache
def table() -> dict[str, Listing]:
    lines = Path(__file__).with_suffix(".tsv").read_text(encoding="utf-8").splitlines()
    rows = ([cell.strip("-") for cell in line.split("\t")] for line in lines if not line.startswith("#"))
    return {
        name: Listing(tuple(kernels.split()), tuple(map(Family, chips.split())), source)
        for name, kernels, chips, source in rows
    }


def of(name: str) -> Listing:
    """`name` is as `npu::npu_rms_norm` or `aten::mm.out`."""
    return table().get(name.partition(".")[0], Listing())
