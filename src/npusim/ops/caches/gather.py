"""Reading whole sequences out of a paged cache, end to end."""

import torch
from torch import Tensor

from npusim.device.formats import Format, format_of
from npusim.numerics.preconditions import require_rank, require_shape
from npusim.ops.bodies import on_copies
from npusim.ops.caches.pages import from_strips, read_slots, spans, table_slots
from npusim.ops.registry import operator
from npusim.target.errors import require


def _load(
    key_cache: Tensor, value_cache: Tensor, table: Tensor, lengths: Tensor, starts: Tensor | None, cumulative: bool
) -> tuple[Tensor, Tensor]:
    require_rank("the block table", table, 2)
    require_shape("the sequence lengths", lengths, len(table) + cumulative)
    require_rank("key_cache", key_cache, 4)
    keys, values = key_cache, value_cache
    if format_of(key_cache) == Format.FRACTAL_NZ:
        keys, values = from_strips("key_cache", key_cache), from_strips("value_cache", value_cache)
    require_shape("value_cache", values, *keys.shape[:2], None, None)
    sequence, position = spans(lengths.diff() if cumulative else lengths)
    if starts is not None:  # a start selects a block, and is not an offset into it
        require_shape("the sequence starts", starts, len(table))
        position = position + (starts - starts % keys.shape[1])[sequence]
    slots = table_slots(table, sequence, position, keys)
    return read_slots(keys, slots), read_slots(values, slots)


def _fill(name: str, target: Tensor, tokens: Tensor) -> Tensor:
    require(
        target.dim() > 1
        and target.dtype == tokens.dtype
        and len(target) >= len(tokens)
        and target.shape[1:].numel() == tokens.shape[1:].numel(),
        f"{name} must have room for {list(tokens.shape)} of {tokens.dtype}, "
        f"but is {list(target.shape)} of {target.dtype}",
    )
    target[: len(tokens)] = tokens.reshape(len(tokens), *target.shape[1:])
    return target


@operator(
    """npu::npu_gather_pa_kv_cache(Tensor key_cache, Tensor value_cache, Tensor block_tables, Tensor seq_lens,
    Tensor(a!) key, Tensor(b!) value, *, Tensor? seq_offset=None, bool is_seq_lens_cumsum=False) -> ()""",
    shape=lambda: None,
)
def npu_gather_pa_kv_cache(
    key_cache: Tensor,
    value_cache: Tensor,
    block_tables: Tensor,
    seq_lens: Tensor,
    key: Tensor,
    value: Tensor,
    seq_offset: Tensor | None,
    is_seq_lens_cumsum: bool,
) -> None:
    """Copy each sequence's keys and values out of paged caches, end to end."""
    keys, values = _load(key_cache, value_cache, block_tables, seq_lens, seq_offset, is_seq_lens_cumsum)
    _fill("key", key, keys)
    _fill("value", value, values)


operator(
    """npu::npu_gather_pa_kv_cache_functional(Tensor key_cache, Tensor value_cache, Tensor block_tables,
    Tensor seq_lens, Tensor key, Tensor value, *, Tensor? seq_offset=None, bool is_seq_lens_cumsum=False)
    -> (Tensor, Tensor)""",
    shape=lambda key, value: (key, value),
)(on_copies(npu_gather_pa_kv_cache, "key", "value"))


def _load_shape(key_cache: Tensor, value_cache: Tensor) -> tuple[Tensor, Tensor]:
    tokens = torch.library.get_ctx().new_dynamic_size()
    return key_cache.new_empty((tokens, *key_cache.shape[2:])), value_cache.new_empty((tokens, *value_cache.shape[2:]))


@operator(
    """atb::npu_paged_cache_load.out(Tensor key_cache, Tensor value_cache, Tensor block_table, Tensor context_lens, *,
    Tensor? seq_starts=None, bool cumsum=False, Tensor(a!) key, Tensor(b!) value) -> (Tensor(a!), Tensor(b!))""",
    shape=lambda key, value: (key, value),
)
@operator(
    """atb::npu_paged_cache_load(Tensor key_cache, Tensor value_cache, Tensor block_table, Tensor context_lens, *,
    Tensor? seq_starts=None, bool cumsum=False) -> (Tensor, Tensor)""",
    shape=_load_shape,
)
def npu_paged_cache_load(
    key_cache: Tensor,
    value_cache: Tensor,
    block_table: Tensor,
    context_lens: Tensor,
    seq_starts: Tensor | None,
    cumsum: bool,
    key: Tensor | None = None,
    value: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Each sequence's keys and values from paged caches, end to end."""
    keys, values = _load(key_cache, value_cache, block_table, context_lens, seq_starts, cumsum)
    if key is not None and value is not None:
        return _fill("key", key, keys), _fill("value", value, values)
    require(format_of(key_cache) != Format.FRACTAL_NZ, "an NZ cache needs the outputs key= and value=")
    return keys, values
