"""A rule's proof: a short program that breaks it and a twin that does not, written as one text."""

import re
from dataclasses import dataclass
from typing import Literal

Side = Literal["broken", "twin"]
SIDES: tuple[Side, ...] = ("broken", "twin")


def choose(text: str, side: Side) -> str:
    """Of each `<<A|B>>`, the program that breaks the rule has A and its twin has B."""
    return re.sub(r"<<(.*?)\|(.*?)>>", lambda choice: choice[1 + SIDES.index(side)], text, flags=re.DOTALL)


@dataclass(frozen=True)
class Proof:
    """A text alone stands for `Proof(text)`. Any field that is text may hold `<<A|B>>`.

    program: Python without its imports. `tools/proofs/programs.py` lists the names that it may use, such as `f16(4, 8)`
        for a tensor on the device, and `sample(npu_x, dim=1)` for an operator's sample call with other arguments.
    chip: by default the first of 910B, 950, 910_93 and 310P that has the rule, and takes its operator's samples.
    cann: the release. By default the usual one if the rule applies there, or else the rule's last.
    env: environment variables, as `NAME=value NAME=value`.
    ranks: the size of the process group. The program then has `rank`, and the communicator's name in `hcom`.
    watched: only the watch that `npusim check` keeps on streams and memory finds the fault.
    """

    program: str
    chip: str = ""
    cann: str = ""
    env: str = ""
    ranks: int | str = 0
    watched: bool = False
