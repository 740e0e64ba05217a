"""Loads, stores and atomics, through blocks of pointers, block pointers and descriptors."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from npusim.triton.blocks import sizes_of
from npusim.triton.regions import reach
from npusim.triton.state import running, state
from npusim.triton.types import int1, int64, plain
from npusim.triton.values import as_tensor, convert, language, literal, tensor

_MOST_IDLE_POLLS = 50_000


def _spread(pointer: Any, mask: Any, name: str) -> tuple[tensor, Any]:
    """The pointer and its mask at their common shape. The mask is None where every lane is on."""
    if type(pointer) is not tensor or pointer.dtype.kind != 3:
        raise ValueError(f"Unsupported ptr type {getattr(pointer, 'type', pointer)} in `tl.{name}`")
    if mask is None:
        return pointer, None
    mask = as_tensor(mask)
    if mask.dtype is not int1:
        raise ValueError(f"Mask must have boolean scalar type, but is {mask.type}")
    if mask.data.shape != pointer.data.shape:
        if not pointer.shape:
            raise ValueError("Mask argument cannot be block type if pointer argument is not a block")
        places, lanes = np.broadcast_arrays(pointer.data, mask.data)
        return pointer.like(places), None if mask.data.all() else lanes
    return pointer, None if mask.data.all() else mask.data


def _values_for(pointer: tensor, value: Any, name: str) -> Any:
    kind, value = pointer.dtype.element_ty, plain(value)
    if type(value) is tensor and value.dtype.kind == 3:
        value = value.to(int64)  # type: ignore[attr-defined]
    data = convert(value.data, kind) if type(value) is tensor else literal(value, kind)
    if data.shape == pointer.data.shape:
        return data
    if data.shape and not pointer.shape:
        raise ValueError(f"{name} argument cannot be block type if pointer argument is not a block")
    return np.broadcast_to(data, pointer.shape)


def _poll(changed: bool) -> None:
    execution = running()
    execution.idle_polls = 0 if changed else execution.idle_polls + 1
    if execution.idle_polls > _MOST_IDLE_POLLS:
        raise NotImplementedError(
            f"npusim does not simulate a program that waits for a later one, as program {execution.program} of "
            f"{execution.name} seems to. Programs run one after another."
        )


def read(pointer: tensor, wanted: Any, padding: Any) -> tensor:
    kind = pointer.dtype.element_ty
    if state.survey:
        state.survey.see(zeros := np.zeros(pointer.shape, kind.numpy), moved=True)
        return tensor(zeros[()], kind)
    hazards, result = running().hazards, None
    for region, memory, places, lanes in reach(pointer, wanted, "reads"):
        if hazards:
            hazards.read(region, memory, places)
        if lanes is None:
            return tensor(memory.take(places), kind)
        if result is None:
            result = np.full(pointer.shape, padding, kind.numpy)
        result[lanes] = memory.take(places)
    return tensor((np.full(pointer.shape, padding, kind.numpy) if result is None else result)[()], kind)


def write(pointer: tensor, wanted: Any, values: Any) -> None:
    if state.survey:
        return state.survey.see(values, moved=True)
    hazards = running().hazards
    for region, memory, places, lanes in reach(pointer, wanted, "writes"):
        chosen = values if lanes is None else np.asarray(values)[lanes]
        if hazards:
            hazards.write(region, memory, places, chosen)
        memory[places] = chosen


@dataclasses.dataclass(eq=False)
class BlockPointer:
    base: tensor
    bounds: Sequence[Any]
    strides: Sequence[Any]
    offsets: Sequence[Any]
    block_shape: tuple[int, ...]

    def __post_init__(self) -> None:
        if type(self.base) is not tensor or not self.base.dtype.is_ptr() or self.base.shape:
            raise ValueError("Expected `base` to be a pointer type (but not a block pointer type or others)")
        if not len(self.bounds) == len(self.strides) == len(self.offsets) == len(self.block_shape):
            raise ValueError("Expected shape/strides/offsets/block_shape to have the same length")
        self.dtype = self.type = self.base.dtype

    def lanes(self, checked: Sequence[int] | int) -> tuple[tensor, Any]:
        places, wanted, rank = np.int64(0), None, len(self.block_shape)
        checked = (checked,) if isinstance(checked, int) else checked
        if not set(checked) <= set(range(rank)):
            raise ValueError(f"boundary_check must name dimensions of the block, but is {checked}")
        for dim, (bound, stride, start, size) in enumerate(
            zip(self.bounds, self.strides, self.offsets, self.block_shape)
        ):
            along = np.arange(start, start + size).reshape(-1, *[1] * (rank - 1 - dim))
            places = places + along * stride
            if dim in checked and (start < 0 or start + size > bound):
                wanted = (along >= 0) & (along < bound) & (True if wanted is None else wanted)
        pointer = self.base + tensor(places, int64)  # type: ignore[operator]
        return pointer, None if wanted is None else np.broadcast_to(wanted, self.block_shape)

    def advance(self, offsets: Sequence[Any]) -> "BlockPointer":
        moved = [start + step for start, step in zip(self.offsets, integers(offsets), strict=True)]
        return dataclasses.replace(self, offsets=moved)

    def load(self, boundary_check: Any = (), padding_option: str = "") -> tensor:
        if padding_option not in ("", "zero", "nan") or (padding_option == "nan" and self.dtype.element_ty.is_int()):
            raise ValueError(f"Padding option {padding_option!r} is not supported for {self.dtype}")
        return read(*self.lanes(boundary_check), np.nan if padding_option == "nan" else 0)

    def store(self, value: Any, boundary_check: Any = ()) -> None:
        pointer, wanted = self.lanes(boundary_check)
        if type(value) is tensor and value.shape not in ((), self.block_shape):
            raise ValueError(f"Block shape({list(self.block_shape)}) and value shape({list(value.shape)}) mismatch")
        if type(value) is tensor and value.dtype is not (kind := self.dtype.element_ty) and kind is not int1:
            raise TypeError(f"Block element type({kind}) and value element type({value.dtype}) mismatch")
        write(pointer, wanted, _values_for(pointer, value, "Value"))


def integers(values: Any) -> list[int]:
    scalars = [as_tensor(each) for each in (values if isinstance(values, tuple | list) else [values])]
    if any(each.numel != 1 or not each.dtype.is_int() for each in scalars):
        raise TypeError(f"Expected scalar integers in shape/strides/offsets, but got {[each.type for each in scalars]}")
    return [each.data.item() for each in scalars]


@language()
def make_block_ptr(base: tensor, shape: Any, strides: Any, offsets: Any, block_shape: Any, order: Any) -> BlockPointer:
    """`order` only tells the compiler which dimension is contiguous."""
    if sorted(sizes_of([order])) != list(range(len(sizes := sizes_of([block_shape])))):
        raise ValueError(f"Expected a permutation of the dimensions in order, but got {order}")
    return BlockPointer(base, integers(shape), integers(strides), integers(offsets), sizes)


@language()
def advance(base: BlockPointer, offsets: Any) -> BlockPointer:
    return base.advance(offsets)


@language(method=True)
def load(
    pointer: Any,
    mask: Any = None,
    other: Any = None,
    boundary_check: Any = (),
    padding_option: str = "",
    cache_modifier: str = "",
    eviction_policy: str = "",
    volatile: bool = False,
    care_padding: bool = True,
) -> tensor:
    """The cache's settings change only speed. Without `other` the padding is 0, and `npusim check` traces it."""
    if type(pointer) is BlockPointer:
        if mask is not None or other is not None:
            raise ValueError("`mask` and `other` arguments cannot be specified for loading block pointers")
        return pointer.load(boundary_check, padding_option)
    if boundary_check or padding_option or (mask is None and other is not None):
        raise ValueError("`other` needs a `mask`, and `boundary_check` and `padding_option` need a block pointer")
    pointer, wanted = _spread(pointer, mask, "load")
    if state.survey or wanted is not None:
        padding = 0 if other is None else _values_for(pointer, other, "Other")
        if other is None and state.execution and state.execution.hazards:
            padding = state.execution.hazards.padding(pointer.dtype.element_ty)
    else:
        padding = 0
    if volatile and not state.survey:
        _poll(False)
    return read(pointer, wanted, padding)


@language(method=True)
def store(
    pointer: Any,
    value: Any,
    mask: Any = None,
    boundary_check: Any = (),
    cache_modifier: str = "",
    eviction_policy: str = "",
) -> None:
    if type(pointer) is BlockPointer and mask is None:
        return pointer.store(value, boundary_check)
    if boundary_check or type(pointer) is BlockPointer:
        raise ValueError("a block pointer takes `boundary_check` and no `mask`, and other pointers the reverse")
    pointer, wanted = _spread(pointer, mask, "store")
    write(pointer, wanted, _values_for(pointer, value, "Value"))


def _update(name: str, combine: Callable[..., Any], pointer: Any, mask: Any, *operands: Any) -> tensor:
    pointer, wanted = _spread(pointer, mask, name)
    kind, values = pointer.dtype.element_ty, [_values_for(pointer, each, "Value") for each in operands]
    result = np.zeros(pointer.shape, kind.numpy)
    if state.survey:
        state.survey.uses.add("atomics")
        combine(result, *values)
        return tensor(result[()], kind)
    hazards, changed = running().hazards, False
    for region, memory, places, lanes in reach(pointer, wanted, "updates"):
        left = np.arange(result.size) if lanes is None else np.flatnonzero(lanes)
        places, flat = np.reshape(places, -1), [np.reshape(each, -1) for each in values]
        while left.size:  # lanes that share an address take turns
            now = np.unique(places, return_index=True)[1]
            old = result.reshape(-1)[left[now]] = memory[places[now]]
            new = combine(old, *(each[left[now]] for each in flat))
            if hazards:
                hazards.write(region, memory, places[now], new)
            memory[places[now]], changed = new, changed or bool((new != old).any())
            left, places = np.delete(left, now), np.delete(places, now)
    if not pointer.shape:
        _poll(changed)
    return tensor(result[()], kind)


def _atomic(name: str, combine: Callable[[Any, Any], Any]) -> None:
    def update(pointer: Any, val: Any, mask: Any = None, sem: str | None = None, scope: str | None = None) -> tensor:
        """Programs run one after another, which every `sem` and `scope` allows."""
        return _update(name, combine, pointer, mask, val)

    language(name, method=True)(update)


_COMBINATIONS: dict[str, Any] = {"add": np.add, "max": np.maximum, "min": np.minimum, "xchg": lambda old, new: new}
for _name, _combine in (
    _COMBINATIONS | {name: getattr(np, f"bitwise_{name}") for name in ("and", "or", "xor")}
).items():
    _atomic(f"atomic_{_name}", _combine)


@language(method=True)
def atomic_cas(pointer: Any, cmp: Any, val: Any, sem: str | None = None, scope: str | None = None) -> tensor:
    return _update(
        "atomic_cas", lambda old, expected, new: np.where(old == expected, new, old), pointer, None, cmp, val
    )


class tensor_descriptor:
    """A block pointer that is given its offsets at each access, and always checks its bounds."""

    def __init__(self, base: tensor, shape: Any, strides: Any, block_shape: Any, padding_option: str = "zero") -> None:
        self.shape, self.strides, self.block_shape = shape, strides, sizes_of([block_shape])
        self._start = BlockPointer(base, integers(shape), integers(strides), [0] * len(shape), self.block_shape)
        self.dtype, self._padding, self._dims = base.dtype.element_ty, padding_option, range(len(shape))

    def load(self, offsets: Any) -> tensor:
        return self._start.advance(offsets).load(self._dims, self._padding)

    def store(self, offsets: Any, value: tensor) -> None:
        self._start.advance(offsets).store(value.to(self.dtype), self._dims)  # type: ignore[attr-defined]


language("make_tensor_descriptor", "tensor_descriptor")(tensor_descriptor)
language("load_tensor_descriptor")(lambda desc, offsets: desc.load(offsets))
language("store_tensor_descriptor")(lambda desc, offsets, value: desc.store(offsets, value))
