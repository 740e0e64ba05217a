"""Rotary operators that look positions up in a table whose rows are the cosines and then the sines."""

import torch
from torch import Tensor

from npusim.numerics import rotary as core
from npusim.numerics.dtypes import FLOATS, INDICES
from npusim.numerics.preconditions import require_rank, require_shape, require_within
from npusim.ops.activations.gated import halves
from npusim.ops.limits import check_same_dtype, limit, same_dtype, warn_unread
from npusim.ops.registry import Tensors, operator
from npusim.ops.rotary.direct import rotated
from npusim.target.chips import A2_A3, FROM_A2
from npusim.target.errors import require

_DTYPES = same_dtype("npu_mrope", "query", "key", "cos_sin_cache")
_ALIGNMENT = limit(
    "npu_mrope.alignment",
    "needs `head_size` and the width of `cos_sin_cache` to be multiples of 64 bytes",
    "Use npu_rotary_mul for heads of this size.",
    A2_A3,
    proof="""
        size = <<16|32>>
        torch_npu.npu_mrope(i64([1, 2]), f16(2, size), f16(2, size), f16(4, size), size)
    """,
)


def _look_up(cache: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
    require_within("positions", positions, 0, cache.shape[0])
    cos, sin = halves(cache, -1, "cos_sin_cache")
    return cos[positions], sin[positions]


def _rotate_both(query: Tensor, key: Tensor, head_size: int, cos: Tensor, sin: Tensor, mode: str) -> Tensors:
    """Both hold whole heads for each token; `cos` and `sin` hold one value for each token and pair."""
    tokens, pairs = cos.shape
    require(2 * pairs <= head_size, f"cos_sin_cache is {2 * pairs} wide, more than head_size, {head_size}")
    cos, sin = (torch.stack((half, half), 1 if mode == "half" else 2).flatten(1)[:, None] for half in (cos, sin))
    turn = rotated if 2 * pairs == head_size else core.rotate_leading

    def rotate(name: str, x: Tensor) -> Tensor:
        if x.numel() == 0:
            return x.clone()
        whole = tokens * head_size > 0 and x.numel() % (tokens * head_size) == 0
        require(whole, f"{name} must hold {tokens} tokens with a head_size of {head_size}, but has {list(x.shape)}")
        return turn(x.reshape(tokens, -1, head_size), cos, sin, mode).reshape(x.shape)

    return rotate("query", query), rotate("key", key)


def _axis_of_each_pair(sections: list[int], pairs: int, cache_mode: str) -> list[int]:
    """Which row of the positions (time, height, width) turns each pair."""
    fits = sum(sections) == pairs and min(sections) >= 0
    require(fits, f"mrope_section must sum to half the width of cos_sin_cache, {pairs}, but is {sections}")
    if cache_mode == "default":
        return [axis for axis, size in enumerate(sections) for _ in range(size)]
    require(len(sections) == 3, f"cache_mode 'interleave' needs 3 sections, but mrope_section is {sections}")
    bound = 3 * sections[1]  # the chip bounds height and width by the same section
    return [pair % 3 if pair < bound else 0 for pair in range(sum(sections))]


@operator(
    """npu::npu_mrope(Tensor positions, Tensor query, Tensor key, Tensor cos_sin_cache, int head_size, *,
    int[]? mrope_section=None, str? rotary_mode='half', str? cache_mode='default') -> (Tensor, Tensor)""",
    shapes="positions[...,T] query[T,_] key[T,_] cos_sin_cache[_,_]",
    dtypes={"positions": INDICES, "query": FLOATS},
    chips=FROM_A2,
    limits="`cache_mode` is read only with `mrope_section`.",
)
def npu_mrope(
    positions: Tensor,
    query: Tensor,
    key: Tensor,
    cos_sin_cache: Tensor,
    head_size: int,
    mrope_section: list[int] | None,
    rotary_mode: str | None,
    cache_mode: str | None,
) -> Tensors:
    """Rotate query and key by their positions, which may have an axis for each section of the features."""
    mode, order = "half" if rotary_mode is None else rotary_mode, "default" if cache_mode is None else cache_mode
    require(mode in ("half", "interleave"), f"rotary_mode only support half or interleave, not {mode!r}")
    require(order in ("default", "interleave"), f"cache_mode only support default or interleave, not {order!r}")
    check_same_dtype(_DTYPES, query, key, cos_sin_cache)
    cos, sin = _look_up(cos_sin_cache, positions)
    if mrope_section and any(mrope_section):
        require_shape("positions", positions, len(mrope_section), None)
        axes = cos.new_tensor(_axis_of_each_pair(mrope_section, cos.shape[-1], order), dtype=torch.int64)
        cos, sin = (half.gather(0, axes.expand_as(half[:1]))[0] for half in (cos, sin))
    else:
        require_rank("positions, without mrope_section,", positions, 1)
        warn_unread("without mrope_section", cache_mode=order != "default")
    sizes = (head_size, cos_sin_cache.shape[1])
    _ALIGNMENT.check(all(size * query.itemsize % 64 == 0 for size in sizes), f"{sizes} in {query.dtype}")
    return _rotate_both(query, key, head_size, cos, sin, mode)


@operator(
    """atb::_npu_rotary_embedding(Tensor positions, Tensor(a!) query, Tensor(b!) key, int head_size,
    Tensor cos_sin_cache, bool is_neox_style) -> ()""",
    shapes="cos_sin_cache[_,_]",
    limits="Each call reads the table that it is given; upstream keeps the first table of the process for ever.",
)
def npu_rotary_embedding(
    positions: Tensor, query: Tensor, key: Tensor, head_size: int, cos_sin_cache: Tensor, is_neox_style: bool
) -> None:
    """Rotate query and key in place by their positions."""
    cos, sin = _look_up(cos_sin_cache, positions.flatten())
    turned = _rotate_both(query, key, head_size, cos, sin, "half" if is_neox_style else "interleave")
    query.copy_(turned[0])
    key.copy_(turned[1])
