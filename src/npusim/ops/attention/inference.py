"""What `npu_fused_infer_attention_score` and its relatives compute."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from npusim.numerics.attention.core import Scoring
from npusim.numerics.attention.layouts import PACKED, Span, from_bnsd, longest, packed_spans, runs, to_bnsd
from npusim.numerics.preconditions import given, require_choice, require_rank
from npusim.numerics.quant.number_formats import BYTE_FORMATS, INT4, NumberFormat, named_type
from npusim.numerics.quant.packing import unpack_scale
from npusim.numerics.quant.quantiser import quantize
from npusim.ops.attention import antiquant, inference_rules, masks
from npusim.ops.attention.inference_masks import InferenceMask
from npusim.ops.attention.sequences import Pages, Reader, attend_sequences, dense, joined
from npusim.ops.quant.chip_formats import decode, find_format
from npusim.ops.quant.chip_formats import number_format as format_asked
from npusim.target.errors import require

_PLAIN_LAYOUTS = ("BSH", "BSND", "BNSD", "NSD", "TND", "NTD")
_MIXED_LAYOUTS = ("BNSD_BSND", "BSH_BNSD", "BSND_BNSD", "BSH_NBSD", "BSND_NBSD", "BNSD_NBSD", "NTD_TND", "TND_NTD")
_BLOCK_LAYOUTS = {3: "SH", 4: "NSD", 5: "NHSW"}


def _kind(tensor: Tensor, code: int | None) -> NumberFormat | None:
    return INT4 if tensor.dtype == torch.int32 else find_format(tensor.dtype if code is None else code)


def _tokens_in(store: Pages | Tensor) -> tuple[int, ...]:
    return (store.count, store.block_size) if isinstance(store, Pages) else store.shape[::2]


def _scalar(tensor: Tensor | None, name: str) -> float:
    tensor = given(name, tensor, "for an int8 query")
    require(tensor.numel() == 1, f"{name} must have one element, but is {list(tensor.shape)}")
    return float(unpack_scale(tensor))


def _lengths(listed: list[int] | None, count: int, most: int | None, name: str) -> list[int]:
    """A length for each sequence, of at most `most` tokens, which is also the default."""
    if not listed:
        require(most is not None, f"{name} is required with a block_table")
        return [most or 0] * count
    require(len(listed) == 1 or len(listed) >= count, f"{name} must have 1 or at least {count} elements, not {listed}")
    lengths = (listed * count)[:count] if len(listed) == 1 else listed[:count]
    if most is not None and not all(0 <= tokens <= most for tokens in lengths):
        require(False, f"{name} must lie between 0 and {most}, but is {listed}")
    return lengths


def _valid(listed: list[int] | None, count: int, total: int | None, padding: Tensor | None, name: str) -> list[slice]:
    """Where each sequence lies in its row: at the start, or else ending `padding` before the end."""
    lengths = _lengths(listed, count, total, name)
    if padding is None or total is None or not listed:
        return [slice(0, tokens) for tokens in lengths]
    end = total - max(0, int(padding))
    return [slice(end - tokens, end) if end >= tokens else slice(0, 0) for tokens in lengths]


@dataclass
class Inference:
    """The arguments of all the inference operators, as `npu_fused_infer_attention_score` spells them."""

    query: Tensor
    value: Tensor
    key: Tensor = None  # type: ignore[assignment]  # the operators that only give shapes have none
    pse_shift: Tensor | None = None
    atten_mask: Tensor | None = None
    actual_seq_lengths: list[int] | None = None
    actual_seq_lengths_kv: list[int] | None = None
    dequant_scale1: Tensor | None = None
    quant_scale1: Tensor | None = None
    dequant_scale2: Tensor | None = None
    quant_scale2: Tensor | None = None
    quant_offset2: Tensor | None = None
    antiquant_scale: Tensor | None = None
    antiquant_offset: Tensor | None = None
    key_antiquant_scale: Tensor | None = None
    key_antiquant_offset: Tensor | None = None
    value_antiquant_scale: Tensor | None = None
    value_antiquant_offset: Tensor | None = None
    dequant_scale_query: Tensor | None = None
    block_table: Tensor | None = None
    query_padding_size: Tensor | None = None
    kv_padding_size: Tensor | None = None
    key_shared_prefix: Tensor | None = None
    value_shared_prefix: Tensor | None = None
    actual_shared_prefix_len: list[int] | None = None
    query_rope: Tensor | None = None
    key_rope: Tensor | None = None
    learnable_sink: Tensor | None = None
    num_heads: int = 1
    num_key_value_heads: int = 0
    scale: float = 1.0
    pre_tokens: int = masks.ALL_TOKENS
    next_tokens: int = masks.ALL_TOKENS
    input_layout: str = "BSH"
    sparse_mode: int = masks.DEFAULT
    inner_precise: int = 0
    block_size: int = 0
    antiquant_mode: int = 0
    query_quant_mode: int = 0
    key_antiquant_mode: int = 0
    value_antiquant_mode: int = 0
    softmax_lse_flag: bool = False
    query_dtype: int | None = None
    key_dtype: int | None = None
    value_dtype: int | None = None
    out_dtype: int | None = None

    def __post_init__(self) -> None:
        require(self.num_heads > 0, f"num_heads should be greater than 0, but is {self.num_heads}")
        require_choice("input_layout", self.input_layout, *_PLAIN_LAYOUTS, *_MIXED_LAYOUTS)
        self.layout, _, out_layout = self.input_layout.partition("_")
        self.out_layout, self.key_heads = out_layout or self.layout, self.num_key_value_heads or self.num_heads
        self.packed, self.paged = self.layout in PACKED, self.block_table is not None
        self.q = to_bnsd(self.query, self.layout, self.num_heads, "query")
        self.query_kind = _kind(self.query, self.query_dtype)
        self._stores: dict[str, Pages | Tensor] = {}

    def _store(self, name: str) -> Pages | Tensor:
        """The pages of a cache, or else a BNSD view."""
        if name in self._stores:
            return self._stores[name]
        tensor = getattr(self, name)
        store: Pages | Tensor
        if self.block_table is not None:
            require_rank(name, tensor, *_BLOCK_LAYOUTS)
            store = Pages(name, tensor, self.block_table, _BLOCK_LAYOUTS[tensor.dim()], self.key_heads)
        else:
            store = to_bnsd(tensor, self.layout, self.key_heads, name)
            heads, wanted = store.shape[1], self.key_heads
            require(heads == wanted, f"{name} has {heads} heads, but num_key_value_heads (or num_heads) is {wanted}")
        return self._stores.setdefault(name, store)

    def _size_of(self, name: str) -> int:
        store, kind = self._store(name), _kind(getattr(self, name), getattr(self, f"{name}_dtype"))
        return (store.size if isinstance(store, Pages) else store.shape[3]) * (kind.per_item if kind else 1)

    @cached_property
    def value_size(self) -> int:
        return self._size_of("value") or self.q.shape[3]

    @property
    def result_dtype(self) -> torch.dtype:
        if self.quant_scale2 is not None:
            return format_asked(self.out_dtype, BYTE_FORMATS, "out_dtype").storage
        if self.query_kind is None:
            return self.query.dtype
        if self.out_dtype is None:
            return torch.float16 if self.query_rope is None else self.query_rope.dtype
        asked = named_type(self.out_dtype)
        require_choice("without an output scale, out_dtype", asked, torch.float16, torch.bfloat16)
        assert isinstance(asked, torch.dtype)
        return asked

    def _lse(self, column: Tensor) -> Tensor:
        return from_bnsd(column, "TND" if self.packed else "BNSD") if self.softmax_lse_flag else column.new_empty(0)

    def empty_outputs(self) -> tuple[Tensor, Tensor]:
        out = self.q.new_empty(*self.q.shape[:3], self.value_size, dtype=self.result_dtype)
        return from_bnsd(out, self.out_layout), self._lse(self.q.new_empty(*self.q.shape[:3], 1, dtype=torch.float32))

    @property
    def decoding(self) -> bool:
        """Whether this goes to the incremental kernel, which heeds neither query lengths nor the sparse mode."""
        return self.q.shape[2] == 1 and not self.packed and self.query_rope is None

    def _spans(self, keys: Pages | Tensor) -> list[Span]:
        (batch, _, queries, _), listed, listed_kv = self.q.shape, self.actual_seq_lengths, self.actual_seq_lengths_kv
        room = None if isinstance(keys, Pages) else keys.shape[2]
        if self.packed:
            require(listed and listed_kv, f"layout {self.input_layout} needs the lengths of both queries and keys")
            inference_rules.TOKEN_TOTAL.check(max(listed or ()) == queries, f"{queries} tokens and {listed}")
            query_runs = runs(listed or (), queries, "the query lengths")
            if room is not None:
                return packed_spans(query_runs, runs(listed_kv or (), room, "the key lengths"))
            return packed_spans(query_runs, _valid(listed_kv, len(query_runs), None, None, "the key lengths"))
        listed = None if queries == 1 else listed
        require(not self.paged or self.kv_padding_size is None, "kv_padding_size cannot be used with a block_table")
        query_parts = _valid(listed, batch, queries, self.query_padding_size, "the query lengths")
        key_parts = _valid(listed_kv, batch, room, self.kv_padding_size, "the key lengths")
        spans = [
            Span(entry, slice(entry, entry + 1), *parts) for entry, parts in enumerate(zip(query_parts, key_parts))
        ]
        if not self.paged and spans and all(span[2:] == spans[0][2:] for span in spans):
            return [spans[0]._replace(batch=slice(0, batch))]
        return spans

    def _reader(self, name: str) -> Reader:
        store = self._store(name)
        if name != "key" and _tokens_in(store) != _tokens_in(self._store("key")):
            found = list(getattr(self, name).shape)
            require(False, f"{name}, {found}, must hold the tokens of key, {list(self.key.shape)}")
        return store if isinstance(store, Pages) else dense(store)

    def _scales(self, name: str) -> tuple[Tensor | None, Tensor | None, int]:
        """The scale, offset and mode of `key` or `value`. The separate arguments outrank the combined ones."""
        require(
            (self.key_antiquant_scale is None) == (self.value_antiquant_scale is None),
            "the scales of key and value must be given together",
        )
        if self.key_antiquant_scale is not None or self.antiquant_scale is None:
            scale, offset, mode = (getattr(self, f"{name}_antiquant_{part}") for part in ("scale", "offset", "mode"))
            return scale, offset, mode
        for pair in (self.antiquant_scale, self.antiquant_offset):
            require(pair is None or pair.shape[:1] == (2,), "antiquant_scale and _offset must have a first size of 2")
        half = int(name == "value")
        offset = None if self.antiquant_offset is None else self.antiquant_offset[half]
        return self.antiquant_scale[half], offset, self.antiquant_mode

    def _values_of(self, name: str, spans: list[Span]) -> Reader:
        """A reader of `key` or `value` as attention sees it: after any shared prefix, and dequantised."""
        tensor, prefix = getattr(self, name), getattr(self, f"{name}_shared_prefix")
        read, kind = self._reader(name), _kind(tensor, getattr(self, f"{name}_dtype"))
        if name == "key" and self.key_rope is not None and self.query_kind:  # the scales apply to the whole score
            read, kind = self._with_rope(read, kind), None
        if prefix is not None:
            read = _after(to_bnsd(prefix, self.layout, self.key_heads, "the prefix")[:, :, : self.prefix_length], read)
        scale, offset, mode = self._scales(name)
        if scale is not None:
            sequences = len(spans) if self.packed else len(self.q)
            tokens = max((span.keys.stop for span in spans), default=0)
            extent = antiquant.Extent(sequences, self.key_heads, tokens, self._size_of(name), self.block_table)
            read = antiquant.dequantised(name, read, kind, scale, offset, mode, extent)
        else:
            require(kind is None or self.dequant_scale1 is not None, f"{name} is {kind}, so it needs a scale")
        if name == "key" and self.key_rope is not None and not self.query_kind:
            read = self._with_rope(read, None)
        return read

    def _with_rope(self, read: Reader, kind: NumberFormat | None) -> Reader:
        rope = self._reader("key_rope")
        return joined(lambda entries, tokens: decode(read(entries, tokens), kind), rope)

    @cached_property
    def prefix_length(self) -> int:
        if self.key_shared_prefix is None or self.value_shared_prefix is None:
            require(self.key_shared_prefix is self.value_shared_prefix, "the shared prefix needs both key and value")
            return 0
        require(
            not (self.paged or self.packed or self.key_rope is not None or self.kv_padding_size is not None),
            "a shared prefix cannot be used with a block_table, packed sequences, key_rope or kv_padding_size",
        )
        batch, _, tokens, _ = to_bnsd(self.key_shared_prefix, self.layout, self.key_heads, "key_shared_prefix").shape
        require(batch == 1, f"key_shared_prefix must have a batch size of 1, not {batch}")
        return _lengths(self.actual_shared_prefix_len, 1, tokens, "actual_shared_prefix_len")[0]

    def _queries(self) -> Tensor:
        query = decode(self.q, self.query_kind) if self.query_kind else self.q
        require((self.query_rope is None) == (self.key_rope is None), "query_rope and key_rope must be given together")
        if self.query_rope is not None:
            rope = to_bnsd(self.query_rope, self.layout, self.num_heads, "query_rope")
            require(rope.shape[:3] == query.shape[:3], "query_rope may differ from query only in head size")
            query = torch.cat((query, rope), 3)
        if (scale := self.dequant_scale_query) is None:
            return query
        if self.query_quant_mode != antiquant.TOKEN_HEAD and scale.numel() > 1:
            raise NotImplementedError(f"npusim simulates query_quant_mode 3 only, not {self.query_quant_mode}.")
        if scale.numel() == 1:
            return query * scale.float().view(())
        layout = self.layout.replace("H", "ND")
        shape = from_bnsd(query[..., :1], layout).shape
        require(scale.numel() == shape.numel(), f"dequant_scale_query must be {list(shape[:-1])}: {list(scale.shape)}")
        return query * to_bnsd(scale.reshape(shape), layout, self.num_heads, "dequant_scale_query")

    def _scoring(self) -> tuple[Scoring, float]:
        """What all sequences share, and the factor of the result."""
        scoring = Scoring(self.scale, sink=self.learnable_sink)
        if (sink := self.learnable_sink) is not None:
            require(sink.shape == (self.num_heads,), f"learnable_sink must be [{self.num_heads}]: {list(sink.shape)}")
        if self.query_kind is None or self.dequant_scale_query is not None:
            stages = self.dequant_scale1, self.quant_scale1, self.dequant_scale2
            require(
                all(s is None for s in stages), "dequant_scale1, quant_scale1 and dequant_scale2 need an int8 query"
            )
            return scoring, 1.0
        scoring.scale *= _scalar(self.dequant_scale1, "dequant_scale1 or dequant_scale_query")
        steps = _scalar(self.quant_scale1, "quant_scale1")
        require(steps != 0, "quant_scale1 must not be 0")
        scoring.round_weights = antiquant.to_int8_steps(steps)
        return scoring, steps * _scalar(self.dequant_scale2, "dequant_scale2")

    def _result(self, out: Tensor) -> Tensor:
        if self.quant_scale2 is None:
            require(self.quant_offset2 is None, "the offset of the output needs its scale")
            return from_bnsd(out, self.out_layout, self.result_dtype)
        scale, offset = (
            None if factor is None else antiquant.per_channel(name, factor, self.num_heads, self.value_size)
            for name, factor in (("the output's scale", self.quant_scale2), ("its offset", self.quant_offset2))
        )
        kind = format_asked(self.out_dtype, BYTE_FORMATS, "out_dtype")
        return from_bnsd(quantize(out, scale, offset, kind), self.out_layout)

    def run(self) -> tuple[Tensor, Tensor]:
        batch, heads, _, size = self.q.shape
        require(heads == self.num_heads, f"num_heads is {self.num_heads}, but query has {heads} heads")
        require(heads % self.key_heads == 0, f"the {self.key_heads} key heads must divide the {heads} query heads")
        key_size = self._size_of("key")
        require(key_size == size, f"the head size of key, {key_size}, must be query's, {size}")
        require_choice("inner_precise", self.inner_precise, 0, 1, 2, 3)
        keys = self._store("key")
        spans = self._spans(keys)
        if isinstance(keys, Pages):
            require(self.block_size == keys.block_size, f"block_size is {self.block_size}, not key's {keys.block_size}")
            keys.check([span.keys.stop for span in spans], "the key lengths")
        else:
            require(keys.shape[0] == batch, f"key has a batch size of {keys.shape[0]}, but query of {batch}")
        inference_rules.check(self, keys.block_size if isinstance(keys, Pages) else None)
        if self.prefix_length:
            spans = [span._replace(keys=slice(0, self.prefix_length + span.keys.stop)) for span in spans]
        query, (shared, factor) = self._queries(), self._scoring()
        mask = InferenceMask(self, spans, longest(spans))
        parts = [(span, mask.scoring_of(span, shared)) for span in spans if all(span.sizes)]
        key, value = (self._values_of(name, spans) for name in ("key", "value"))
        found = attend_sequences(query, key, value, parts, self.value_size, self.paged)
        lse = self._lse(found.log_sum_exp() if self.softmax_lse_flag else found.maximum)
        return self._result(found.out if factor == 1 else found.out * factor), lse


def _after(prefix: Tensor, read: Reader) -> Reader:
    def read_all(entries: slice | list[int], tokens: slice) -> Tensor:
        own = read(entries, slice(0, tokens.stop - prefix.shape[2]))
        require(prefix.shape[1::2] == own.shape[1::2], "the shared prefix must have the heads of key and value")
        return torch.cat((prefix.expand(len(own), -1, -1, -1), own), 2)

    return read_all
