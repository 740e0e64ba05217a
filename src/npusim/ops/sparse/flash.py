"""Sparse flash attention: latent attention over the keys that an indexer chose, from a plain or a quantised cache."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from npusim.device.calls import Arguments
from npusim.numerics.dtypes import HALVES
from npusim.numerics.preconditions import require_choice, require_range
from npusim.ops.bodies import takes
from npusim.ops.caches.pages import read_slots
from npusim.ops.limits import check_same_dtype, limit, page, same_dtype, warn_unread
from npusim.ops.quant.chip_formats import decode
from npusim.ops.registry import operator
from npusim.ops.sparse.batches import CAUSAL, PAGED, Batch
from npusim.ops.sparse.chosen import Chosen, Reader, like, reader, with_rope
from npusim.ops.sparse.limits import NO_WINDOW, CacheLimits, require_hifloat8_or_none, warn_of_window
from npusim.rules.proof import Proof
from npusim.target.chips import A2_A3, FROM_A2, ONLY_950
from npusim.target.errors import require

_PLAIN, _QUANTISED = "npu_sparse_flash_attention", "npu_kv_quant_sparse_flash_attention"
_LATENT, _ROPE, _TILE = 512, 64, 128
_ABSORBED = 2  # the attention_mode in which keys and values are one latent


@dataclass
class _Call:
    query: Tensor
    key: Tensor
    value: Tensor
    sparse_indices: Tensor
    scale_value: float
    block_table: Tensor | None = None
    actual_seq_lengths_query: Tensor | None = None
    actual_seq_lengths_kv: Tensor | None = None
    query_rope: Tensor | None = None
    key_rope: Tensor | None = None
    sparse_block_size: int = 1
    layout_query: str = "BSND"
    layout_kv: str | None = None
    sparse_mode: int | None = CAUSAL
    pre_tokens: int = NO_WINDOW
    next_tokens: int = NO_WINDOW
    sinks: Tensor | None = None
    names = "query key layout_query layout_kv actual_seq_lengths_query actual_seq_lengths_kv"

    def __post_init__(self) -> None:
        layout, lengths = self.layout_query or "BSND", (self.actual_seq_lengths_query, self.actual_seq_lengths_kv)
        layouts, mode = (layout, self.layout_kv or layout), CAUSAL if self.sparse_mode is None else self.sparse_mode
        self.batch = Batch(self.query, self.key, *layouts, *lengths, mode, self.block_table, self.names)
        require_range("sparse_block_size", self.sparse_block_size, 1)

    def chosen(self, query: Tensor, read: Reader) -> Chosen:
        if self.sinks is not None and self.batch.key_heads != 1:
            raise NotImplementedError("npusim does not simulate sinks with a key of several heads.")
        indices = self.batch.by_query("sparse_indices", self.sparse_indices, self.batch.key_heads, None)
        return Chosen(self.batch, query, read, indices, self.sparse_block_size, self.scale_value, self.sinks)

    def plain(self) -> Chosen:
        query, keys = with_rope(self.batch, self.query_rope, self.key_rope)
        check_same_dtype(_SAME_DTYPE, self.query, self.key, self.value, self.query_rope, self.key_rope)
        size, rope = self.query.shape[-1], query.shape[2] - self.query.shape[-1]
        _SIZES.check((size, rope) == (_LATENT, _ROPE), f"{size} in query and {rope} in query_rope")
        return self.chosen(query, reader(keys, self.batch.by_key("value", self.value, self.batch.key_heads, size)))


class _Limits(CacheLimits):
    def __init__(self, name: str, paged: str, tensors: Callable[..., str], largest_block: int) -> None:
        super().__init__(name, paged, tensors)
        self._largest_block = largest_block
        self._mode = limit(
            f"{name}.attention_mode",
            "takes only `attention_mode=2`",
            "Pass attention_mode=2.",
            proof=f"sample({paged}, {tensors()}, attention_mode=<<0|2>>)",
        )
        self._query_heads = limit(
            f"{name}.heads",
            "takes a power of two of heads, up to 128",
            "Pad the query's heads.",
            A2_A3,
            proof=f"sample({paged}, {tensors(heads='<<3|4>>')})",
        )
        self._blocks = limit(
            f"{name}.block_size",
            f"takes a `sparse_block_size` that is a power of two, up to {largest_block}, and divides a page",
            "Choose smaller blocks of keys.",
            A2_A3,
            proof=f"sample({paged}, {tensors()}, sparse_block_size=<<3|4>>)",
        )
        self._tokens = limit(
            f"{name}.single_keys",
            "takes only `sparse_block_size=1`",
            "List each key.",
            ONLY_950,
            proof=f"sample({paged}, sparse_block_size=<<2|1>>)",
        )
        self._sinks = limit(
            f"{name}.sinks",
            "takes `sinks` only on the 950",
            "Leave sinks out.",
            A2_A3,
            proof=f"sample({paged}, sinks=<<f32(2)|None>>)",
        )

    def check_call(self, call: _Call, attention_mode: int) -> None:
        batch, block = call.batch, call.sparse_block_size
        self.check(batch, call.pre_tokens, call.next_tokens)
        self._mode.check(attention_mode == _ABSORBED, attention_mode)
        self._query_heads.check(128 % batch.heads == 0, f"{batch.heads} in query")
        divides = batch.key_layout != PAGED or batch.key.shape[1] % block == 0
        self._blocks.check(self._largest_block % block == 0 and divides, block)
        self._tokens.check(block == 1, block)
        self._sinks.check(call.sinks is None, "a tensor")


def _plain_tensors(heads: str = "2", key_heads: str = "1", page: str = "16") -> str:
    cache = f"3, {page}, {key_heads}"
    queries = f"query=f16(3, {heads}, 512), query_rope=f16(3, {heads}, 64), sparse_indices=i32(3, {key_heads}, 1)"
    return f"{queries}, key=f16({cache}, 512), value=f16({cache}, 512), key_rope=f16({cache}, 64)"


def _quantised_tensors(heads: str = "2", key_heads: str = "1", page: str = "16") -> str:
    cache = f"i8(3, {page}, {key_heads}, 656)"
    return f"query=f16(3, {heads}, 576), sparse_indices=i32(3, {key_heads}, 1), key={cache}, value={cache}, sinks=None"


_PLAIN_LIMITS = _Limits(_PLAIN, f"{_PLAIN}[1]", _plain_tensors, 128)
_QUANTISED_LIMITS = _Limits(_QUANTISED, _QUANTISED, _quantised_tensors, 16)
_SAME_DTYPE = same_dtype(_PLAIN, "query", "key", "value", "query_rope", "key_rope")
_SIZES = limit(
    f"{_PLAIN}.head_size",
    "takes heads of 512 with a rotary part of 64",
    "Use DeepSeek's latent sizes.",
    proof="""
        sample(npu_sparse_flash_attention, query_rope=f16(2, 3, 2, <<32|64>>), key_rope=f16(2, 5, 1, <<32|64>>))
    """,
)
_PACKING = limit(
    f"{_QUANTISED}.head_size",
    "takes heads of 512 in tiles of 128, with a rotary part of 64",
    "Use DeepSeek's latent sizes.",
    proof=Proof(
        """
            cache = i8(3, 16, 1, <<648|656>>)
            sample(npu_kv_quant_sparse_flash_attention, key=cache, value=cache, tile_size=<<256|128>>)
        """,
        chip="950",
    ),
)
_PAGED_STATISTICS = limit(
    f"{_PLAIN}.paged_statistics",
    "returns the softmax's statistics only for keys that are not paged",
    "Gather the keys, or leave return_softmax_lse out.",
    A2_A3,
    proof="sample(npu_sparse_flash_attention[1], return_softmax_lse=<<True|False>>)",
)
_INTEGERS = dict.fromkeys(
    ("sparse_indices", "block_table", "actual_seq_lengths_query", "actual_seq_lengths_kv"), (torch.int32,)
)
_OPTIONS: dict[str, Any] = {
    "shapes": "query[...,N,_] sinks[N] sparse_indices[...,_+]",
    "dtypes": {"query": HALVES, **_INTEGERS, "sinks": (torch.float32,)},
    "chips": FROM_A2,
}
_OPERANDS = ("query", "key", "value", "query_rope", "key_rope")


@takes(_Call)
def _gradient(
    call: _Call, grads: tuple[Tensor, ...], outputs: tuple[Tensor, ...], return_softmax_lse: bool
) -> Arguments:
    is_saved = return_softmax_lse and call.layout_kv != PAGED
    require(is_saved, f"the gradient of {_PLAIN} needs return_softmax_lse=True, and keys that are not paged")
    found = torch.ops.npu.npu_sparse_flash_attention_grad(
        *(call.query, call.key, call.value, call.sparse_indices, grads[0], *outputs),
        *(call.scale_value, call.sparse_block_size, call.query_rope, call.key_rope),
        *(call.actual_seq_lengths_query, call.actual_seq_lengths_kv, call.layout_query, call.sparse_mode),
    )
    return dict(zip(_OPERANDS, found))


@operator(
    """npu::npu_sparse_flash_attention(Tensor query, Tensor key, Tensor value, Tensor sparse_indices,
    float scale_value, *, Tensor? block_table=None, Tensor? actual_seq_lengths_query=None,
    Tensor? actual_seq_lengths_kv=None, Tensor? query_rope=None, Tensor? key_rope=None, int sparse_block_size=1,
    str layout_query="BSND", str layout_kv="BSND", int sparse_mode=3, int pre_tokens=9223372036854775807,
    int next_tokens=9223372036854775807, int attention_mode=0, bool return_softmax_lse=False, Tensor? sinks=None)
    -> (Tensor, Tensor, Tensor)""",
    gradient=_gradient,
    **_OPTIONS,
)
@takes(_Call)
def npu_sparse_flash_attention(call: _Call, attention_mode: int, return_softmax_lse: bool) -> tuple[Tensor, ...]:
    """Attention of each query over the keys in its row of `sparse_indices`, and the softmax's maximum and sum."""
    chosen = call.plain()
    _PLAIN_LIMITS.check_call(call, attention_mode)
    _PAGED_STATISTICS.check(not (return_softmax_lse and call.layout_kv == PAGED), f"layout {PAGED}")
    out, *statistics = chosen.forward(call.value.shape[-1])
    kept = (call.batch.store_statistics(part) if return_softmax_lse else part.new_empty(0) for part in statistics)
    return call.batch.unflatten(out), *kept


class _GradientCall(_Call):
    names = Batch.names


@operator(
    """npu::npu_sparse_flash_attention_grad(Tensor query, Tensor key, Tensor value, Tensor sparse_indices,
    Tensor d_out, Tensor out, Tensor softmax_max, Tensor softmax_sum, float scale_value, int sparse_block_size,
    Tensor? query_rope=None, Tensor? key_rope=None, Tensor? actual_seq_qlen=None, Tensor? actual_seq_kvlen=None,
    str? layout="BSND", int? sparse_mode=3, int? pre_tokens=9223372036854775807, int? next_tokens=9223372036854775807,
    int? attention_mode=0) -> (Tensor, Tensor, Tensor, Tensor, Tensor)""",
    shapes="sparse_indices[...,_+]",
    dtypes={"query": HALVES, "sparse_indices": (torch.int32,)},
    chips=FROM_A2,
    source=page(_PLAIN),
    limits="As on the chip, `pre_tokens`, `next_tokens` and `attention_mode` have no effect.",
)
@takes(
    _GradientCall,
    layout="layout_query",
    actual_seq_qlen="actual_seq_lengths_query",
    actual_seq_kvlen="actual_seq_lengths_kv",
)
def npu_sparse_flash_attention_grad(
    call: _Call, d_out: Tensor, out: Tensor, softmax_max: Tensor, softmax_sum: Tensor, attention_mode: int | None = 0
) -> tuple[Tensor, ...]:
    """The gradients of the query, the key, the value and the two rotary parts."""
    warn_of_window(call.pre_tokens, call.next_tokens)
    warn_unread("in the gradient", attention_mode=attention_mode not in (None, 0, _ABSORBED))
    batch, (heads, size) = call.batch, call.query.shape[-2:]
    query, key, value = call.plain().backward(
        batch.by_query("d_out", d_out, heads, size),
        batch.by_query("out", out, heads, size),
        batch.load_statistics("softmax_max", softmax_max),
        batch.load_statistics("softmax_sum", softmax_sum),
    )
    grads = query[..., :size], key[..., :size], value, query[..., size:], key[..., size:]
    operands = (getattr(call, name) for name in _OPERANDS)
    return tuple(call.query.new_empty(0) if part is None else like(part, grad) for part, grad in zip(operands, grads))


@operator(
    """npu::npu_kv_quant_sparse_flash_attention(Tensor query, Tensor key, Tensor value, Tensor sparse_indices,
    float scale_value, int key_quant_mode, int value_quant_mode, *, Tensor? key_dequant_scale=None,
    Tensor? value_dequant_scale=None, Tensor? block_table=None, Tensor? actual_seq_lengths_query=None,
    Tensor? actual_seq_lengths_kv=None, int sparse_block_size=1, str layout_query="BSND", str layout_kv="BSND",
    int sparse_mode=3, int pre_tokens=9223372036854775807, int next_tokens=9223372036854775807, int attention_mode=0,
    int quant_scale_repo_mode=1, int tile_size=128, int rope_head_dim=64, int? key_dtype=None, int? value_dtype=None,
    Tensor? sinks=None) -> Tensor""",
    limits="The values are the latents in `key`; `value` is only checked.",
    **_OPTIONS,
)
@takes(_Call)
def npu_kv_quant_sparse_flash_attention(
    call: _Call,
    key_quant_mode: int,
    value_quant_mode: int,
    attention_mode: int,
    tile_size: int,
    rope_head_dim: int,
    key_dtype: int | None,
    value_dtype: int | None,
) -> Tensor:
    """Sparse flash attention over keys whose bytes are a quantised latent, a rotary part and a scale for each tile."""
    batch, dtype, stored = call.batch, call.query.dtype, call.key.dtype
    require_choice("key_quant_mode", key_quant_mode, 2)
    require_choice("value_quant_mode", value_quant_mode, 2)
    require_hifloat8_or_none(key_dtype=key_dtype, value_dtype=value_dtype)
    require((stored, key_dtype) == (call.value.dtype, value_dtype), "key and value must have one dtype")
    require_choice("the dtype of key", stored, *((torch.uint8,) if key_dtype else (torch.int8, torch.float8_e4m3fn)))
    latent = call.query.shape[-1] - rope_head_dim
    fits = min(latent, tile_size, rope_head_dim) > 0 and latent % tile_size == 0
    require(fits, f"a head of query is not tiles of tile_size, {tile_size}, and then rope_head_dim, {rope_head_dim}")
    sizes = latent, tile_size, rope_head_dim
    _PACKING.check(sizes == (_LATENT, _TILE, _ROPE), f"{sizes} from query, tile_size and rope_head_dim")
    widths = latent, rope_head_dim * dtype.itemsize, latent // tile_size * torch.float32.itemsize
    pages = batch.by_key("key", call.key, None, sum(widths))
    batch.by_key("value", call.value, batch.key_heads, None)

    def read(slots: Tensor) -> tuple[Tensor, Tensor]:
        codes, rope, scales = (part.contiguous() for part in read_slots(pages, slots).split(widths, 2))
        tiles = decode(codes, key_dtype).unflatten(2, (-1, tile_size)) * scales.view(torch.float32)[..., None]
        values = tiles.flatten(2).to(dtype)
        return torch.cat((values, rope.view(dtype)), 2), values

    _QUANTISED_LIMITS.check_call(call, attention_mode)
    return batch.unflatten(call.chosen(call.query.flatten(0, -3), read).forward(latent)[0])
