"""The bytes of a storage that a tensor covers, and a grid that finds the views near one without a look at the rest."""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Generic, NamedTuple, TypeVar

import numpy as np

Cell = TypeVar("Cell")

_ENDLESS = 1 << 62
_SOLVER_STEPS = 100_000  # beyond these it is quicker to list the runs
_ANCHOR = np.zeros(1, np.uint8)


class View(NamedTuple):
    """Runs of adjacent bytes."""

    start: int
    end: int
    run: int
    strides: tuple[int, ...] = ()  # between runs, smallest first
    sizes: tuple[int, ...] = ()

    def covers(self, other: "View") -> bool:
        """Whether it plainly has every byte of the other."""
        if not self.strides:
            return self.start <= other.start and other.end <= self.end
        is_alike = self.start == other.start and self.strides == other.strides
        return is_alike and self.run >= other.run and all(map(int.__ge__, self.sizes, other.sizes))

    @functools.lru_cache(1024)  # noqa: B019
    def window(self, period: int) -> tuple[int, int]:
        """Modulo `period`, all its addresses lie in a range with this start and length, which may wrap around."""
        reach = sum((size - 1) * (stride % period) for size, stride in zip(self.sizes, self.strides))
        return self.start % period, min(self.run + reach, period)

    def overlaps(self, other: "View") -> bool:
        if self.end <= other.start or other.end <= self.start:
            return False
        if not (self.strides or other.strides) or self.covers(other) or other.covers(self):
            return True
        for period in {*self.strides, *other.strides}:
            (start, length), (other_start, other_length) = self.window(period), other.window(period)
            if length <= (other_start - start) % period <= period - other_length:
                return False
        try:
            return np.shares_memory(self._footprint(), other._footprint(), _SOLVER_STEPS)  # type: ignore[arg-type]
        except np.exceptions.TooHardError:
            ours, theirs = self._run_starts(), other._run_starts()
            return bool((ours.searchsorted(theirs - self.run, "right") < ours.searchsorted(theirs + other.run)).any())

    def _footprint(self) -> np.ndarray:
        """An array whose addresses are laid out as the view's bytes are. It has no memory, and must never be read."""
        first = np.lib.stride_tricks.as_strided(_ANCHOR, (2, 1), (self.start, 1))[1]
        return np.lib.stride_tricks.as_strided(first, (self.run, *self.sizes), (1, *self.strides))

    def _run_starts(self) -> np.ndarray:
        starts = np.array([self.start])
        for size, stride in zip(self.sizes, self.strides):
            starts = np.unique(np.add.outer(np.arange(size) * stride, starts))
        return starts


WHOLE = View(0, _ENDLESS, _ENDLESS)


@functools.lru_cache(1024)
def _layout(item_size: int, dims: tuple[int, ...]) -> tuple[int, int, tuple[int, ...], tuple[int, ...]]:
    strides, sizes = [1], [item_size]
    for stride, size in sorted(zip(dims[len(dims) // 2 :], dims)):
        if size > 1 and stride:
            steps, rest = divmod(stride * item_size, strides[-1])
            if not rest and steps <= sizes[-1]:  # it only lengthens the last dimension
                sizes[-1] += (size - 1) * steps
            else:
                strides.append(stride * item_size)
                sizes.append(size)
    extent = 1 + sum((size - 1) * stride for size, stride in zip(sizes, strides))
    return extent, sizes[0], tuple(strides[1:]), tuple(sizes[1:])


def view_of(geometry: tuple[int, ...]) -> View:
    """From a tensor's item size, offset, sizes and strides, or from nothing for all of a storage."""
    if not geometry:
        return WHOLE
    extent, run, strides, sizes = _layout(geometry[0], geometry[2:])
    start = geometry[0] * geometry[1]
    return View(start, start + extent, run, strides, sizes)


class Grid(Generic[Cell]):
    """Files a view by where it starts: in the storage, and modulo each of its strides, which tells columns apart.

    Views of about one shape share a table, whose cells are about as wide as they are.
    """

    def __init__(self, new_cell: Callable[[], Cell]) -> None:
        self._new_cell = new_cell
        self._tables: dict[tuple[tuple[int, int], ...], dict[tuple[int, ...], Cell]] = {}  # by periods and widths

    def cell(self, view: View) -> Cell:
        axes = tuple((period, 1 << (view.window(period)[1] - 1).bit_length()) for period in (_ENDLESS, *view.strides))
        table = self._tables.setdefault(axes, {})
        place = tuple(view.start % period // width for period, width in axes)
        if place not in table:
            table[place] = self._new_cell()
        return table[place]

    def near(self, view: View) -> Iterator[Cell | None]:
        """Every cell that may hold a view which overlaps this one. None stands for a look at an empty place."""
        for axes, table in self._tables.items():
            spans = [_cells_reaching(*view.window(period), period, width) for period, width in axes]
            is_narrow = math.prod(sum(map(len, span)) for span in spans) < len(table)
            places: Iterable = itertools.product(*(itertools.chain(*span) for span in spans)) if is_narrow else table
            yield from map(table.get, places)


def _cells_reaching(start: int, length: int, period: int, width: int) -> list[range]:
    """Where a window of up to `width` may start, if it is to meet the given one."""
    first, last = (start - width + 1) % period, (start + length - 1) % period
    cells = (period - 1) // width + 1
    if length + width > period:
        return [range(cells)]
    if first <= last:
        return [range(first // width, last // width + 1)]
    return [range(first // width, cells), range(last // width + 1)]
