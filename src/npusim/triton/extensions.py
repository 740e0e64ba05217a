"""What Triton-Ascend adds to the language."""

import contextlib
import enum
from collections.abc import Sequence
from typing import Any

import numpy as np

from npusim.triton import memory
from npusim.triton.blocks import sizes_of
from npusim.triton.control import Range, not_simulated
from npusim.triton.functions import LIBDEVICE
from npusim.triton.state import running, state
from npusim.triton.types import int1, int64
from npusim.triton.values import LANGUAGE, as_tensor, index, tensor

SUB_CORES = 2  # vector cores in an AI core


def _window(block: tensor, offsets: Any, sizes: Any, strides: Any) -> tuple[Any, ...]:
    """The part of a block that lies at these offsets, and the part of the window that is inside the block."""
    parts = memory.integers(offsets), sizes_of([sizes]), sizes_of([strides])
    if any(len(part) != len(block.shape) for part in parts) or min(parts[1]) < 1:
        raise ValueError(f"offsets, sizes and strides need one entry for each dimension of {block.type}")
    places = [start + np.arange(size) * step for start, size, step in zip(*parts)]
    inside = [(each >= 0) & (each < size) for each, size in zip(places, block.shape)]
    return np.ix_(*(each[kept] for each, kept in zip(places, inside))), np.ix_(*inside)


def extract_slice(ful: tensor, offsets: Any, sizes: Any, strides: Any) -> tensor:
    there, here = _window(ful, offsets, sizes, strides)
    result = np.zeros(sizes_of([sizes]), ful.data.dtype)
    result[here] = ful.data[there]
    return ful.like(result)


def insert_slice(ful: tensor, sub: tensor, offsets: Any, sizes: Any, strides: Any) -> tensor:
    there, here = _window(ful, offsets, sizes, strides)
    if sub.dtype is not ful.dtype or sub.shape != sizes_of([sizes]):
        raise TypeError(f"the slice must be {ful.dtype}{list(sizes_of([sizes]))}, but is {sub.type}")
    result = np.array(ful.data)
    result[there] = sub.data[here]
    return ful.like(result)


def get_element(src: tensor, indice: Any) -> tensor:
    return src.like(extract_slice(src, indice, [1] * len(src.shape), [1] * len(src.shape)).data.flat[0])


def sort(ptr: tensor, dim: int = -1, descending: bool = False) -> tensor:
    return LANGUAGE["sort"](ptr, dim, descending)


def _strided(base: tensor, coordinates: Sequence[Any], strides: Sequence[int], wanted: Any) -> tuple[tensor, tensor]:
    places = sum(each.astype(np.int64) * stride for each, stride in zip(coordinates, strides, strict=True))
    return base + tensor(places, int64), tensor(np.broadcast_to(wanted, np.shape(places)), int1)  # type: ignore[operator]


def index_select_simd(src: tensor, dim: int, index: tensor, src_shape: Any, src_offset: Any, read_shape: Any) -> tensor:
    shape, starts, sizes = map(memory.integers, (src_shape, src_offset, read_shape))
    if sizes[dim] != -1 or len(index.shape) != 1:
        raise ValueError("read_shape[dim] must be -1, and index a vector")
    lines = [
        index.data if at == dim else np.arange(start, start + size)
        for at, (start, size) in enumerate(zip(starts, sizes))
    ]
    coordinates = np.ix_(*lines)
    wanted: Any = np.True_
    for at, each in enumerate(coordinates):
        wanted = wanted if at == dim else wanted & (each < shape[at])
    strides = [int(np.prod(shape[at + 1 :])) for at in range(len(shape))]
    return memory.load(*_strided(src, coordinates, strides, wanted), 0)


def _indexed(base: tensor, picks: Any, boundary: Any, dim: int, strides: Any, ends: Any, starts: Any) -> Any:
    """Along `dim` the places are `picks`. Along the others they run from `starts` to `ends`."""
    wanted = (picks >= 0) & (picks < memory.integers(boundary)[0])
    coordinates = []
    for at, (line, start, end) in enumerate(
        zip(np.indices(picks.shape, sparse=True), *map(memory.integers, (starts, ends)))
    ):
        wanted = wanted & (start + line < end)
        coordinates.append(start + (picks if at == dim else line))
    return _strided(base, coordinates, memory.integers(strides), wanted)


def gather_out_to_ub(
    src: tensor,
    index: tensor,
    index_boundary: Any,
    dim: int,
    src_stride: Any,
    end_offset: Any,
    start_offset: Any,
    other: Any = None,
) -> tensor:
    pointers, mask = _indexed(src, index.data, index_boundary, dim, src_stride, end_offset, start_offset)
    return memory.load(pointers, mask, other)


def scatter_ub_to_out(
    ptr: tensor,
    value: Any,
    index: tensor,
    index_boundary: Any,
    dim: int,
    dst_stride: Any,
    end_offset: Any,
    start_offset: Any,
) -> None:
    pointers, mask = _indexed(ptr, index.data, index_boundary, dim, dst_stride, end_offset, start_offset)
    memory.store(pointers, value, mask)


def index_put(
    ptr: tensor,
    index: tensor,
    value: tensor,
    dim: int,
    index_boundary: Any,
    end_offset: Any,
    start_offset: Any,
    dst_stride: Any,
) -> None:
    starts, ends = memory.integers(start_offset), memory.integers(end_offset)
    starts[dim], ends[dim] = 0, value.shape[dim]
    picks = np.broadcast_to(index.data.reshape(-1, *[1] * (len(value.shape) - 1 - dim)), value.shape)
    scatter_ub_to_out(ptr, value, index.like(picks), index_boundary, dim, dst_stride, ends, starts)


def sub_vec_id() -> tensor:
    """A kernel that asks runs each program once for each vector core."""
    if state.survey:
        state.survey.uses.add("sub_vec_id")
    return index(0 if state.survey else running().sub_core).to(int64)  # type: ignore[attr-defined]


def compile_hint(ptr: Any, hint_name: str, hint_val: Any = None) -> None:
    """Hints tune the compiler, but for this one, which it takes to mean another value."""
    if hint_name in ("bitwise_mask", "overflow_mode"):
        raise NotImplementedError(f"npusim does not simulate the hint {hint_name!r}, which changes values.")


def multibuffer(src: tensor, size: int) -> None:
    """It changes only speed."""
    if size != 2:
        raise ValueError(f"only support bufferize equals 2, not {size}")


def _signal(sender: str, receiver: str, event_id: Any, sender_pipe: Any = None, receiver_pipe: Any = None) -> None:
    """A program's cube and vector steps run in the order written, so there is nothing to wait for."""
    if {sender, receiver} != {"cube", "vector"} or (type(event_id) is int and not 0 <= event_id < 16):
        raise ValueError(
            f"a signal goes between 'cube' and 'vector', with an id below 16: {sender}, {receiver}, {event_id}"
        )
    as_tensor(event_id)


def scope(core_mode: str = "vector", **attributes: Any) -> contextlib.nullcontext[None]:
    """It says which unit runs the block, which changes no value."""
    if core_mode not in ("cube", "vector"):
        raise ValueError(f"core_mode must be 'cube' or 'vector', but is {core_mode!r}")
    return contextlib.nullcontext()


_LOCAL_FUNCTIONS = (extract_slice, insert_slice, get_element, sort, index_select_simd, gather_out_to_ub)
EXTENSIONS: dict[str, Any] = {
    **{each.__name__: each for each in (*_LOCAL_FUNCTIONS, scatter_ub_to_out, index_put, sub_vec_id)},
    **{each.__name__: each for each in (compile_hint, multibuffer, scope)},
    **{name: LANGUAGE[name] for name in ("flip", "cast")},
    **{name: LIBDEVICE[name] for name in ("atan2", "isfinited", "finitef")},
    **dict.fromkeys(("sync_block_set", "sync_block_wait"), _signal),
    **{
        name: not_simulated(f"the chip's own buffers, which `{name}` needs")
        for name in ("copy", "copy_from_ub_to_l1", "fixpipe")
    },
    **dict.fromkeys(
        ("custom", "register_custom_op"), not_simulated("custom operations, which are the chip's own code")
    ),
    "sync_block_all": not_simulated("a barrier between programs, which run one after another"),
    "debug_barrier": lambda sync_mode: None,
    "sub_vec_num": lambda: SUB_CORES,
    "parallel": Range,
    "PIPE": enum.Enum("PIPE", [f"PIPE_{name}" for name in ("S", "V", "M", "MTE1", "MTE2", "MTE3", "ALL", "FIX")]),
}
