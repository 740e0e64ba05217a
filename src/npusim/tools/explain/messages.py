"""What each rule says when it is broken. `make docs` records that in messages.tsv, by running the rule's program."""

import functools
from pathlib import Path

from npusim.ops import cann
from npusim.ops.aten.rules.kernels import KERNELS

PATH = Path(__file__).with_suffix(".tsv")


@functools.cache
def recorded() -> dict[str, str]:
    rows = (line.partition("\t") for line in PATH.read_text(encoding="utf-8").splitlines() if not line.startswith("#"))
    return {rule_id: message for rule_id, _, message in rows}


@functools.cache
def table() -> dict[str, str]:
    """With the words that are common to all the messages of each row in the table of kernels."""
    reason = "Tensor self not implemented for DT_..., should be in dtype support list [...]."
    return recorded() | {kernel.rule.id: " ".join(cann.refusal(kernel.name, reason).split()) for kernel in KERNELS}
