"""Reading whole sequences out of a paged cache, end to end."""

import math
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import is_fake

from npusim.device.formats import Format, format_of
from npusim.numerics.preconditions import has_values, require_shape, require_values, require_within
from npusim.ops.bodies import on_copies
from npusim.ops.caches.pages import from_strips, read_slots, spans, table_slots
from npusim.ops.registry import operator
from npusim.target.errors import require

_CACHES = "key_cache[_,_,_,_] value_cache[_,_,_,_]"
_SHAPES = f"{_CACHES} block_tables[B,_] seq_lens[B+is_seq_lens_cumsum] seq_offset[B]"
_ATB_SHAPES = f"{_CACHES} block_table[B,_] context_lens[B+cumsum] seq_starts[B]"


def _load(keys: Tensor, values: Tensor, cumulative: bool, **sequences: Any) -> tuple[Tensor, Tensor]:
    """`sequences` are the block table, the lengths and the starts, by the operator's names. No values, no tokens."""
    (table_name, lengths_name, starts_name), (table, lengths, starts) = sequences, sequences.values()
    if format_of(keys) == Format.FRACTAL_NZ:
        keys, values = from_strips("key_cache", keys), from_strips("value_cache", values)
    if not is_fake(keys):  # a fake cache has no format to tell its layout by
        require_shape("value_cache, like key_cache,", values, *keys.shape[:2], None, None)
    if not has_values(keys):
        return keys.new_empty(0, *keys.shape[2:]), values.new_empty(0, *values.shape[2:])
    lengths, room = lengths.diff() if cumulative else lengths, table.shape[1] * keys.shape[1]
    require_within(f"the lengths in {lengths_name}, which {table_name} must cover,", lengths, 0, room + 1)
    sequence, position = spans(lengths)
    if starts is not None:  # a start selects a block, and is not an offset into it
        require_within(starts_name, starts := starts[sequence], 0, room)
        position += starts - starts % keys.shape[1]
    slots = table_slots(table, sequence, position, keys, table_name)
    return read_slots(keys, slots), read_slots(values, slots)


def _fill(name: str, target: Tensor, tokens: Tensor) -> Tensor:
    if is_fake(target):
        return target
    features, count = math.prod(tokens.shape[1:]), tokens.shape[0]
    fits = target.dim() > 1 and target.dtype == tokens.dtype and math.prod(target.shape[1:]) == features
    require(fits, f"{name} must hold {features} {tokens.dtype} a token, but is {list(target.shape)} of {target.dtype}")
    require_values(target.shape[0] >= count, f"{name} must have room for {count} tokens, but has {target.shape[0]}")
    target[:count] = tokens.reshape(count, *target.shape[1:])
    return target


@operator(
    """npu::npu_gather_pa_kv_cache(Tensor key_cache, Tensor value_cache, Tensor block_tables, Tensor seq_lens,
    Tensor(a!) key, Tensor(b!) value, *, Tensor? seq_offset=None, bool is_seq_lens_cumsum=False) -> ()""",
    shapes=_SHAPES,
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
    keys, values = _load(
        key_cache, value_cache, is_seq_lens_cumsum, block_tables=block_tables, seq_lens=seq_lens, seq_offset=seq_offset
    )
    _fill("key", key, keys)
    _fill("value", value, values)


operator(
    """npu::npu_gather_pa_kv_cache_functional(Tensor key_cache, Tensor value_cache, Tensor block_tables,
    Tensor seq_lens, Tensor key, Tensor value, *, Tensor? seq_offset=None, bool is_seq_lens_cumsum=False)
    -> (Tensor, Tensor)""",
    shapes=_SHAPES,
)(on_copies(npu_gather_pa_kv_cache, "key", "value"))


@operator(
    """atb::npu_paged_cache_load.out(Tensor key_cache, Tensor value_cache, Tensor block_table, Tensor context_lens, *,
    Tensor? seq_starts=None, bool cumsum=False, Tensor(a!) key, Tensor(b!) value) -> (Tensor(a!), Tensor(b!))""",
    shapes=_ATB_SHAPES,
)
@operator(
    """atb::npu_paged_cache_load(Tensor key_cache, Tensor value_cache, Tensor block_table, Tensor context_lens, *,
    Tensor? seq_starts=None, bool cumsum=False) -> (Tensor, Tensor)""",
    shapes=_ATB_SHAPES,
    dynamic_shape="There are as many tokens as `context_lens` counts; without values, as `block_table` can hold.",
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
    keys, values = _load(
        key_cache, value_cache, cumsum, block_table=block_table, context_lens=context_lens, seq_starts=seq_starts
    )
    if key is not None and value is not None:
        return _fill("key", key, keys), _fill("value", value, values)
    require(format_of(key_cache) != Format.FRACTAL_NZ, "an NZ key_cache needs the outputs key= and value=")
    if has_values(keys):
        return keys, values
    count = torch.library.get_ctx().new_dynamic_size() if is_fake(keys) else block_table.numel() * key_cache.shape[1]
    return keys.new_empty(count, *keys.shape[1:]), values.new_empty(count, *values.shape[1:])
