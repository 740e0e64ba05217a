"""Arithmetic on sizes, which may be symbolic."""

from collections.abc import Sequence


def ceil_div(size: int, block: int) -> int:
    return (size + block - 1) // block


def round_up(size: int, block: int) -> int:
    return ceil_div(size, block) * block


def length(part: slice) -> int:
    return part.stop - part.start


def broadcasts_to(shape: Sequence[int], full: Sequence[int]) -> bool:
    pairs = zip(reversed(shape), reversed(full))
    return len(shape) <= len(full) and all(size == whole or size == 1 for size, whole in pairs)
