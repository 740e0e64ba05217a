"""Which tensors have values under `npusim size`, on the card and on the CPU. The core keeps a mark for each storage."""

from collections.abc import Callable, Sequence
from enum import IntEnum

import torch
from torch import Tensor

from npusim.device.core import native

TINY = 1024  # elements. Losses, norms and flags get placeholders, and the program goes on computing with them

kept_elements = 0  # above zero once large tensors have no values

# Slots for `npusim size`. `on_read` is told what was read, and `on_need` does not return.
on_read: Callable[[str], None] = lambda what: None  # noqa: E731
on_assumption: Callable[[str], None] = lambda text: None  # noqa: E731
on_need: Callable[[str], None] = lambda text: None  # noqa: E731


class Absence(IntEnum):
    PRESENT = 0
    GUESSED = 1  # it holds placeholders, or was computed from some
    ABSENT = 2  # it holds nothing, and reads as zeros
    LARGE = 3  # likewise, whatever is written to it


def of(tensors: Sequence[Tensor]) -> int:
    """The most absent."""
    return native.absence_of(tensors) if kept_elements and tensors else Absence.PRESENT


def note(written: Sequence[Tensor], absence: int) -> None:
    if kept_elements and written:
        native.settle(written, min(int(absence), 2))


def is_index(tensor: Tensor) -> bool:
    return tensor.dtype in (torch.int64, torch.int32)


def skip_writing(written: Sequence[Tensor]) -> list[Tensor]:
    """Note that these were to be written, and were not. Returns those that are worth placeholders."""
    guessed: list[Tensor] = []
    absent: list[Tensor] = []
    for tensor in written:
        (guessed if tensor.numel() <= TINY or is_index(tensor) else absent).append(tensor)
    note(absent, Absence.ABSENT)
    note(guessed, Absence.GUESSED)
    return [tensor for tensor in guessed if tensor.numel() and of([tensor]) == Absence.GUESSED]
