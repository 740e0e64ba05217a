"""Warnings as Ascend's backend gives them: once, and at the user's own line."""

import os
import sys
import traceback
import warnings

from npusim.rules.places import Owner, owner_of

_warned: set[str] = set()

# Grows with each warning, given or not, and each question whether a rule is on. A call that adds to it is not routine.
occasions = 0


def note_occasion() -> None:
    global occasions
    occasions += 1


def warn_once(message: str, category: type[Warning] = UserWarning) -> None:
    note_occasion()
    silenced = "1" in (os.environ.get("TORCH_NPU_WARNING_DISABLE"), os.environ.get("TORCH_NPU_DISABLED_WARNING"))
    if message not in _warned and not silenced:
        _warned.add(message)
        warnings.warn(message, category, stacklevel=_caller_level())


def _caller_level() -> int:
    """The `stacklevel` of the nearest frame outside torch and this project."""
    frames = traceback.walk_stack(sys._getframe(1))
    owners = (owner_of(frame.f_code.co_filename) for frame, _ in frames)
    return next((level for level, owner in enumerate(owners, 1) if owner is not Owner.PLUMBING), 1)
