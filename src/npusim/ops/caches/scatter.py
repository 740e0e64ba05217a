"""Writing new tokens into a paged cache."""

import math
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import is_fake

from npusim.device.formats import Format, format_of
from npusim.numerics.dtypes import INDICES, widen
from npusim.numerics.preconditions import given, require_choice, require_rank, require_shape, require_within
from npusim.numerics.shapes import require_shapes
from npusim.ops.bodies import on_copies
from npusim.ops.caches.pages import Write, checked_write, from_strips
from npusim.ops.limits import page, warn_unread
from npusim.ops.registry import operator
from npusim.target.errors import require

_OPTIONS: dict[str, Any] = {
    "shapes": "key[*T,_] value[*T,_]",
    "dtypes": {"slot_mapping": INDICES},
    "source": page("npu_scatter_pa_kv_cache"),
    "limits": "Compression is simulated for 4-D keys only.",
}


def _scatter(name: str, tokens: Tensor, cache: Tensor, slots: Tensor, in_strips: bool, index: str) -> Write:
    pages = from_strips(f"{name}_cache", cache) if in_strips else cache
    require_shapes(f"{name}[T,_,_] {index}[T]", **{name: tokens, index: slots})
    if in_strips:
        require(
            math.prod(pages.shape[2:]) == math.prod(tokens.shape[1:]),
            f"an NZ {name}_cache is [blocks, heads * size / width, block size, width], but has {list(cache.shape)} "
            f"for {name} of {list(tokens.shape)}; a [blocks, block size, heads, size] cache needs cache_mode='Norm'",
        )
    else:
        require_shape(f"for this {name}, {name}_cache", cache, None, None, *tokens.shape[1:])
    return checked_write(f"{name}_cache", pages, slots, tokens, index)


def _update(
    name: str, tokens: Tensor, cache: Tensor, slots: Tensor, in_strips: bool, *compression: Tensor | None
) -> Write:
    """Each head of each sequence of 4-D tokens fills consecutive slots with a shortened history.

    Without `starts` that is the last `windows` tokens. With them, the window that begins there shrinks to its mean.
    """
    windows, starts, lengths = compression
    require_rank(name, tokens, 3, 4)
    if tokens.dim() == 3:
        if windows is not None or starts is not None:
            raise NotImplementedError("npusim does not simulate compress_lens or compress_seq_offsets with a 3-D key.")
        warn_unread("without compression", seq_lens=lengths)
        return _scatter(name, tokens, cache, slots, in_strips, "slot_mapping")
    windows, lengths = given("compress_lens", windows, "for a 4-D key"), given("seq_lens", lengths, "for a 4-D key")
    declared = f"{name}[B,S,N,D] {name}_cache[_,_,1,D] slot_mapping[B,N] compress_lens[B,N] seq_lens[B]"
    operands = {name: tokens, f"{name}_cache": cache}
    require_shapes(declared, **operands, slot_mapping=slots, compress_lens=windows, seq_lens=lengths)
    batch, length, heads, _ = tokens.shape
    require_within("seq_lens", lengths, 0, length + 1)
    require_within("compress_lens", windows, 0, 2**31)
    position, end, window = torch.arange(length, device=cache.device)[:, None], lengths[:, None, None], windows[:, None]
    if starts is None:
        kept = (position < end) & (position >= end - window)
    else:
        require_shape("compress_seq_offsets", starts.flatten(), batch * heads)
        require_within("compress_seq_offsets", starts, -1, length + 1)
        start = starts.reshape(batch, 1, heads)
        merged = (start >= 0) & (position >= start) & (position < start + window)
        mean = widen(tokens).masked_fill(~merged[..., None], 0).sum(1, keepdim=True) / window[..., None]
        tokens = torch.where(merged[..., None], mean.to(tokens.dtype), tokens)
        kept = (position < end) & (~merged | (position == start))
    slots = torch.where(kept & (slots[:, None] >= 0), slots[:, None] + kept.cumsum(1) - 1, -1)
    return checked_write(f"{name}_cache", cache, slots, tokens, "slot_mapping")


@operator(
    """npu::npu_scatter_pa_kv_cache(Tensor key, Tensor value, Tensor(a!) key_cache, Tensor(b!) value_cache,
    Tensor slot_mapping, *, Tensor? compress_lens=None, Tensor? compress_seq_offsets=None, Tensor? seq_lens=None,
    str? cache_mode='PA_NZ') -> ()""",
    **_OPTIONS,
)
def npu_scatter_pa_kv_cache(
    key: Tensor,
    value: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    slot_mapping: Tensor,
    compress_lens: Tensor | None,
    compress_seq_offsets: Tensor | None,
    seq_lens: Tensor | None,
    cache_mode: str | None,
) -> None:
    """Write new keys and values into their slots of paged caches, plain or NZ."""
    require_choice("cache_mode", cache_mode, "PA_NZ", "Norm", None)
    shared = slot_mapping, cache_mode == "PA_NZ", compress_lens, compress_seq_offsets, seq_lens
    for write in (_update("key", key, key_cache, *shared), _update("value", value, value_cache, *shared)):
        write()


operator(
    """npu::npu_scatter_pa_kv_cache_functional(Tensor key, Tensor value, Tensor key_cache, Tensor value_cache,
    Tensor slot_mapping, *, Tensor? compress_lens=None, Tensor? compress_seq_offsets=None, Tensor? seq_lens=None,
    str? cache_mode='PA_NZ') -> (Tensor, Tensor)""",
    **_OPTIONS,
)(on_copies(npu_scatter_pa_kv_cache, "key_cache", "value_cache"))


@operator(
    """npu::npu_scatter_pa_cache.value(Tensor key, Tensor slot_mapping, *, Tensor? compress_lens=None,
    Tensor? compress_seq_offsets=None, Tensor? seq_lens=None, Tensor(a!) key_cache) -> Tensor(a!)""",
    limits=_OPTIONS["limits"],
)
def npu_scatter_pa_cache(
    key: Tensor,
    slot_mapping: Tensor,
    compress_lens: Tensor | None,
    compress_seq_offsets: Tensor | None,
    seq_lens: Tensor | None,
    key_cache: Tensor,
) -> Tensor:
    """Write new keys into their slots of a paged cache."""
    _update("key", key, key_cache, slot_mapping, False, compress_lens, compress_seq_offsets, seq_lens)()
    return key_cache


@operator(
    """atb::_npu_reshape_and_cache(Tensor key, Tensor value, Tensor(a!) key_cache, Tensor(b!) value_cache,
    Tensor slot_indices) -> ()"""
)
def npu_reshape_and_cache(
    key: Tensor, value: Tensor, key_cache: Tensor, value_cache: Tensor, slot_indices: Tensor
) -> None:
    """Write new keys and values into their slots; caches tagged FRACTAL_NZ are in strips."""
    if is_fake(key_cache):  # it has no format to tell its layout by
        return
    in_strips = format_of(key_cache) == format_of(value_cache) == Format.FRACTAL_NZ
    shared = slot_indices, in_strips, "slot_indices"
    for write in (_scatter("key", key, key_cache, *shared), _scatter("value", value, value_cache, *shared)):
        write()


@operator("atb::_npu_reshape_and_cache_siso(Tensor key, Tensor(a!) key_cache, Tensor slot_indices) -> ()")
def npu_reshape_and_cache_siso(key: Tensor, key_cache: Tensor, slot_indices: Tensor) -> None:
    """Write new keys into their slots of a paged cache."""
    _scatter("key", key, key_cache, slot_indices, in_strips=False, index="slot_indices")()
