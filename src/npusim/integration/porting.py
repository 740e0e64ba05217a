"""Tells `npusim check --from-cuda` what became of a CUDA program's calls."""

from collections.abc import Callable
from typing import Literal

import torch

Kind = Literal["add", "redirected", "changed"]

# The check fills this slot. It takes the kind, what happened, and what to do about it.
sink: Callable[[Kind, str, str], None] | None = None


def redirected(what: str) -> None:
    if sink and not torch.compiler.is_compiling():
        sink("redirected", what, "")
