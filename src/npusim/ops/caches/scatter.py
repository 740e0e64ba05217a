"""Writing new tokens into a paged cache."""

import torch
from torch import Tensor

from npusim.device.formats import Format, format_of
from npusim.numerics.dtypes import INDICES, widen
from npusim.numerics.preconditions import given, has_values, require_choice, require_rank, require_shape, require_within
from npusim.ops.bodies import on_copies
from npusim.ops.caches.pages import from_strips, write_slots
from npusim.ops.limits import page
from npusim.ops.registry import operator
from npusim.target.errors import require

_OPTIONS = {
    "dtypes": {"slot_mapping": INDICES},
    "source": page("npu_scatter_pa_kv_cache"),
    "limits": "Compression is simulated, and `seq_lens` read, for 4-D keys only.",
}


def _scatter(name: str, tokens: Tensor, cache: Tensor, slots: Tensor, in_strips: bool) -> None:
    require_rank(name, tokens, 3)
    require_shape("the slot mapping", slots, tokens.shape[0])
    if in_strips:
        pages = from_strips(f"{name}_cache", cache)
        require(
            pages.shape[2:].numel() == tokens.shape[1:].numel(),
            f"an NZ {name}_cache is [blocks, heads * size / width, block size, width], but has {list(cache.shape)} "
            f"for heads of {list(tokens.shape[1:])}; a [blocks, block size, heads, size] cache needs cache_mode='Norm'",
        )
    else:
        require_shape(f"{name}_cache", cache, None, None, *tokens.shape[1:])
        pages = cache
    write_slots(f"{name}_cache", pages, slots, tokens)


def _scatter_compressed(
    name: str, tokens: Tensor, cache: Tensor, slots: Tensor, windows: Tensor, starts: Tensor | None, lengths: Tensor
) -> None:
    """Each head of each sequence fills consecutive slots with a shortened history.

    Without `starts` that is the last `windows` tokens. With them, the window that begins there shrinks to its mean.
    """
    batch, length, heads, size = tokens.shape
    require_shape(f"{name}_cache", cache, None, None, 1, size)
    require_shape("slot_mapping", slots, batch, heads)
    require_shape("compress_lens", windows, batch, heads)
    require_shape("seq_lens", lengths, batch)
    require_within("seq_lens", lengths, 0, length + 1)
    if not has_values(cache):
        return
    position, end, window = torch.arange(length)[:, None], lengths[:, None, None], windows[:, None]
    kept = position < end
    if starts is None:
        kept = kept & (position >= end - window)
    else:
        require_shape("compress_seq_offsets", starts.flatten(), batch * heads)
        start = starts.reshape(batch, 1, heads)
        merged = (start >= 0) & (position >= start) & (position < start + window)
        mean = widen(tokens).masked_fill(~merged[..., None], 0).sum(1, keepdim=True) / window[..., None]
        tokens = torch.where(merged[..., None], mean.to(tokens.dtype), tokens)
        kept = kept & (~merged | (position == start))
    first = slots[:, None]
    write_slots(f"{name}_cache", cache, torch.where(kept & (first >= 0), first + kept.cumsum(1) - 1, -1), tokens)


def _update(
    name: str, tokens: Tensor, cache: Tensor, slots: Tensor, in_strips: bool, *compression: Tensor | None
) -> None:
    windows, starts, lengths = compression
    if tokens.dim() == 4:
        windows, lengths = given("compress_lens", windows, "for 4-D keys"), given("seq_lens", lengths, "for 4-D keys")
        _scatter_compressed(name, tokens, cache, slots, windows, starts, lengths)
    elif windows is not None or starts is not None:
        raise NotImplementedError("npusim simulates compress_lens and compress_seq_offsets only for 4-D keys.")
    else:
        _scatter(name, tokens, cache, slots, in_strips)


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
    require_shape("value", value, *key.shape[:-1], None)
    for name, tokens, cache in (("key", key, key_cache), ("value", value, value_cache)):
        _update(name, tokens, cache, slot_mapping, cache_mode == "PA_NZ", compress_lens, compress_seq_offsets, seq_lens)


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
    _update("key", key, key_cache, slot_mapping, False, compress_lens, compress_seq_offsets, seq_lens)
    return key_cache


@operator(
    """atb::_npu_reshape_and_cache(Tensor key, Tensor value, Tensor(a!) key_cache, Tensor(b!) value_cache,
    Tensor slot_indices) -> ()""",
    shape=lambda: None,
)
def npu_reshape_and_cache(
    key: Tensor, value: Tensor, key_cache: Tensor, value_cache: Tensor, slot_indices: Tensor
) -> None:
    """Write new keys and values into their slots; caches tagged FRACTAL_NZ are in strips."""
    in_strips = format_of(key_cache) == format_of(value_cache) == Format.FRACTAL_NZ
    _scatter("key", key, key_cache, slot_indices, in_strips)
    _scatter("value", value, value_cache, slot_indices, in_strips)


@operator("atb::_npu_reshape_and_cache_siso(Tensor key, Tensor(a!) key_cache, Tensor slot_indices) -> ()")
def npu_reshape_and_cache_siso(key: Tensor, key_cache: Tensor, slot_indices: Tensor) -> None:
    """Write new keys into their slots of a paged cache."""
    _scatter("key", key, key_cache, slot_indices, in_strips=False)
