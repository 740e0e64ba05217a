"""Group lists: which stretch of an axis belongs to which expert."""

import itertools

import torch
from torch import Tensor

from npusim.numerics.preconditions import has_values, require_choice, require_shape, require_values
from npusim.ops.limits import limit

Groups = list[tuple[int, slice]]

_LIST_DTYPE = limit(
    "npu_grouped_matmul.group_list_dtype",
    "and its fusions need `group_list` in int64",
    "Cast it with .long().",
    proof="sample(npu_grouped_matmul, group_list=<<i32|i64>>([2, 2, 6]))",
)
_LIST_LENGTH = limit(
    "npu_grouped_matmul.group_count",
    "and its fusions take at most 1024 groups",
    "Make several calls.",
    proof="""
        groups = <<1025|1024>>
        sample(npu_grouped_matmul, weight=[f16(groups, 16, 8)], bias=None, group_list=i64([6] * groups))
    """,
)


def consecutive(sizes: list[int]) -> Groups:
    return [(index, slice(end - sizes[index], end)) for index, end in enumerate(itertools.accumulate(sizes))]


def check_group_list(group_list: Tensor | list[int], list_type: int | None, count: int | None) -> None:
    """What `read_groups` asks that needs no values."""
    require_choice("group_list_type", list_type or 0, 0, 1, 2)
    if isinstance(group_list, Tensor):
        require_shape("group_list", group_list, *((None, 2) if list_type == 2 else (count,)))
        _LIST_DTYPE.check(group_list.dtype == torch.int64, group_list.dtype)
        _LIST_LENGTH.check(group_list.shape[0] <= 1024, f"a group_list of {group_list.shape[0]}")


def read_groups(group_list: Tensor | list[int], list_type: int | None, count: int | None, extent: int) -> Groups:
    """Each group's number and stretch; none when the list has no values to read.

    Type 0 lists the ends of the `count` groups, 1 their sizes, and 2 pairs of number and size. The groups may leave
    the end of the axis, which has length `extent`, unused.
    """
    check_group_list(group_list, list_type, count)
    if not isinstance(group_list, Tensor):
        return groups_of(group_list, list_type or 0, count, extent)
    return groups_of(group_list.long().tolist(), list_type or 0, count, extent) if has_values(group_list) else []


def groups_of(entries: list, list_type: int, count: int | None, extent: int) -> Groups:
    numbers = [entry[0] for entry in entries] if list_type == 2 else range(len(entries))
    if list_type == 0:
        sizes = [end - start for start, end in itertools.pairwise([0, *entries])]
    else:
        sizes = entries if list_type == 1 else [entry[1] for entry in entries]
    if min(sizes, default=0) < 0 or sum(sizes) > extent:
        meaning = "running totals that never fall" if list_type == 0 else "sizes that are not negative"
        require_values(
            False,
            f"with group_list_type {list_type}, group_list must hold {meaning} and cover at most the {extent} "
            f"entries of the grouped axis, but is {entries}",
        )
    groups = [(number, stretch) for number, (_, stretch) in zip(numbers, consecutive(sizes))]
    if count is not None and any(size and not 0 <= number < count for number, size in zip(numbers, sizes)):
        require_values(False, f"group_list must name only the {count} groups that have a weight, but is {entries}")
    return groups


def occupied(groups: Groups) -> Groups:
    return [(number, stretch) for number, stretch in groups if stretch.stop > stretch.start]
