"""What `npu_fused_infer_attention_score` and its relatives compute."""

import torch
from torch import Tensor

from npusim.numerics.attention.core import Scoring
from npusim.numerics.attention.layouts import Span, from_bnsd, longest, packed_spans, runs, to_bnsd
from npusim.numerics.preconditions import given, has_values, require_absent, require_shape, require_values
from npusim.numerics.quant.number_formats import BYTE_FORMATS, E8M0, NumberFormat, format_named, named_type
from npusim.numerics.quant.packing import unpack_scale
from npusim.numerics.quant.quantiser import quantize
from npusim.numerics.shapes import require_shapes
from npusim.ops.attention import antiquant, inference_rules
from npusim.ops.attention.arguments import is_traced
from npusim.ops.attention.inference_arguments import InferenceArguments
from npusim.ops.attention.inference_masks import InferenceMask
from npusim.ops.attention.sequences import Entries, Pages, Reader, attend_sequences, dense, joined
from npusim.ops.limits import warn_unread
from npusim.ops.quant.chip_formats import decode, number_format
from npusim.target.errors import require

_STAGES = ("dequant_scale1", "quant_scale1", "dequant_scale2")
_PAIRS = [("query_rope", "key_rope"), *((f"key_{x}", f"value_{x}") for x in ("antiquant_scale", "shared_prefix"))]
_NEEDS = [  # an argument, and another without which it has no use
    *_PAIRS,
    *(pair[::-1] for pair in _PAIRS),
    *((f"{stem}antiquant_offset", f"{stem}antiquant_scale") for stem in ("", "key_", "value_")),
    ("quant_offset2", "quant_scale2"),
]


def _tokens_in(store: Pages | Tensor) -> tuple[int, ...]:
    return (store.count, store.block_size) if isinstance(store, Pages) else store.shape[::2]


def _lengths(listed: list[int] | None, count: int, most: int | None, name: str) -> list[int]:
    """A length for each sequence, of at most `most` tokens, which is also the default."""
    if not listed:
        require(most is not None, f"{name} is required with a block_table")
        return [most or 0] * count
    require(len(listed) == 1 or len(listed) >= count, f"{name} needs 1 or at least {count} elements, not {len(listed)}")
    lengths = (listed * count)[:count] if len(listed) == 1 else listed[:count]
    if most is not None and not all(0 <= tokens <= most for tokens in lengths):
        require(False, f"{name} must lie between 0 and {most}, but is {listed}")
    return lengths


class Inference(InferenceArguments):
    """One call of any of the inference operators."""

    def _lse(self, column: Tensor) -> Tensor:
        return from_bnsd(column, "TND" if self.packed else "BNSD") if self.softmax_lse_flag else column.new_empty(0)

    def empty_outputs(self) -> tuple[Tensor, Tensor]:
        out = self.q.new_empty(*self.q.shape[:3], self.value_size, dtype=self.result_dtype)
        return from_bnsd(out, self.out_layout), self._lse(self.q.new_empty(*self.q.shape[:3], 1, dtype=torch.float32))

    def _number(self, field: str) -> Tensor:
        """An argument of one element. Without values, 1 stands in for it."""
        tensor = given(self.name(field), getattr(self, field), "for an int8 query with no dequant_scale_query")
        require(tensor.numel() == 1, f"{self.name(field)} must have one element, but is {list(tensor.shape)}")
        return tensor if has_values(tensor) else torch.ones(1)

    def _valid(self, field: str, listed: list[int] | None, total: int | None, padding: str) -> list[slice]:
        """Where each sequence lies in its row: at the start, or else ending the padding before the end."""
        lengths, size = _lengths(listed, self.q.shape[0], total, self.name(field)), getattr(self, padding)
        if size is not None and total is not None and listed:
            end = total - max(0, int(self._number(padding)))
            if has_values(size):
                fits = self.decoding or end >= max(lengths, default=0)  # a decoding step gives zeros instead
                require_values(fits, f"{padding}, {int(size)}, leaves no room for {listed} tokens in {total}")
                return [slice(end - tokens, end) if end >= tokens else slice(0, 0) for tokens in lengths]
        elif size is not None:
            warn_unread(f"without {field}, or on a single query", **{padding: size})
        return [slice(0, tokens) for tokens in lengths]

    def _spans(self, keys: Pages | Tensor) -> list[Span]:
        (batch, _, queries, _), listed, listed_kv = self.q.shape, self.actual_seq_lengths, self.actual_seq_lengths_kv
        room = None if isinstance(keys, Pages) else keys.shape[2]
        if self.packed or self.paged:
            require_absent("in a packed layout or with a block_table", kv_padding_size=self.kv_padding_size)
        if self.packed:
            name, name_kv = self.name("actual_seq_lengths"), self.name("actual_seq_lengths_kv")
            require(listed and listed_kv, f"layout {self.input_layout} needs both {name} and {name_kv}")
            require_absent("in a packed layout", query_padding_size=self.query_padding_size)
            inference_rules.TOKEN_TOTAL.check(max(listed or ()) == queries, f"{queries} tokens and {name} {listed}")
            query_runs = runs(listed or (), queries, name)
            if room is not None:
                require(len(query_runs) == len(listed_kv or ()), f"{name}, {listed}, must be as long as {name_kv}")
                return packed_spans(query_runs, runs(listed_kv or (), room, name_kv))
            return packed_spans(query_runs, [slice(0, n) for n in _lengths(listed_kv, len(query_runs), None, name_kv)])
        query_parts = self._valid("actual_seq_lengths", None if queries == 1 else listed, queries, "query_padding_size")
        key_parts = self._valid("actual_seq_lengths_kv", listed_kv, room, "kv_padding_size")
        spans = [Span(at, slice(at, at + 1), *parts) for at, parts in enumerate(zip(query_parts, key_parts))]
        if not self.paged and spans and all(span[2:] == spans[0][2:] for span in spans):
            return [spans[0]._replace(batch=slice(0, batch))]
        return spans

    def _reader(self, name: str) -> Reader:
        store = self.store_of(name)
        if name != "key" and _tokens_in(store) != _tokens_in(self.store_of("key")):
            found = list(getattr(self, name).shape)
            require(False, f"{name}, {found}, must hold the tokens of key, {list(self.key.shape)}")
        return store if isinstance(store, Pages) else dense(store)

    def _dequantised(self, name: str, read: Reader, kind: NumberFormat | None, spans: list[Span]) -> Reader:
        """The separate scales of `key` and `value` outrank the combined ones."""
        stem = f"{name}_antiquant_" if self.key_antiquant_scale is not None else "antiquant_"
        scale, offset, mode = (getattr(self, stem + part) for part in ("scale", "offset", "mode"))
        if self.key_antiquant_scale is None:
            pairs = {"antiquant_scale": scale, "antiquant_offset": offset}
            require_shapes("antiquant_scale[2,...] antiquant_offset[2,...]", **pairs)
            scale, offset = (None if pair is None else pair[int(name == "value")] for pair in pairs.values())
        if (code := getattr(self, f"dequant_scale_{name}_dtype")) is not None:
            agrees = format_named(code) is E8M0 if mode == antiquant.TOKEN_GROUP else named_type(code) == scale.dtype
            require(agrees, f"dequant_scale_{name}_dtype, {named_type(code)}, is not the scale's, or in mode 6 E8M0")
        sequences, tokens = len(spans if self.packed else self.q), max((span.keys.stop for span in spans), default=0)
        sizes = sequences, self.key_heads, tokens, self.size_of(name)
        extent = antiquant.Extent(*sizes, self.block_table, _tokens_in(self.store_of(name)))
        return antiquant.dequantised(self.name(f"{stem}scale"), read, kind, scale, offset, mode, extent)

    def _values_of(self, name: str, spans: list[Span], prefix_length: int) -> Reader:
        """A reader of `key` or `value` as attention sees it: after any shared prefix, and dequantised."""
        read, kind, has_rope = self._reader(name), self.kinds[name], name == "key" and self.key_rope is not None
        if has_rope and self.query_kind:  # the scales apply to the whole score
            read, kind = self._with_rope(read, kind), None
        if self.key_shared_prefix is not None:
            read = _after(self._prefix(name)[:, :, :prefix_length], read)
        if self.key_antiquant_scale is not None or self.antiquant_scale is not None:
            read = self._dequantised(name, read, kind, spans)
        else:
            require(kind is None or self.dequant_scale1 is not None, f"{name} is {kind}, so it needs a scale")
        return self._with_rope(read, None) if has_rope and not self.query_kind else read

    def _with_rope(self, read: Reader, kind: NumberFormat | None) -> Reader:
        return joined(lambda entries, tokens: decode(read(entries, tokens), kind), self._reader("key_rope"))

    def _prefix(self, name: str) -> Tensor:
        field = f"{name}_shared_prefix"
        prefix, own = (to_bnsd(getattr(self, each), self.layout, self.key_heads, each) for each in (field, name))
        tokens = given("key_shared_prefix", self.key_shared_prefix).shape[self.layout.index("S")]
        require_shape(f"{field}, as BNSD,", prefix, 1, self.key_heads, tokens, own.shape[3])
        return prefix

    def _prefix_length(self) -> int:
        if self.key_shared_prefix is None:
            require_absent("without a prefix", actual_shared_prefix_len=any(self.actual_shared_prefix_len or ()))
            return 0
        conflicts = {"block_table": self.paged, "key_rope": self.key_rope, "kv_padding_size": self.kv_padding_size}
        require_absent("with key_shared_prefix", **conflicts)
        require(not self.packed, f"key_shared_prefix has no use in layout {self.layout}")
        return _lengths(self.actual_shared_prefix_len, 1, self._prefix("key").shape[2], "actual_shared_prefix_len")[0]

    def _queries(self) -> Tensor:
        query = decode(self.q, self.query_kind) if self.query_kind else self.q
        if self.query_rope is not None:
            rope, keys = to_bnsd(self.query_rope, self.layout, self.num_heads, "query_rope"), self.store_of("key_rope")
            size = keys.size if isinstance(keys, Pages) else keys.shape[3]
            require_shape("query_rope, as BNSD with the head size of key_rope,", rope, *query.shape[:3], size)
            query = torch.cat((query, rope), 3)
        if (scale := self.dequant_scale_query) is None:
            return query
        if scale.numel() == 1:
            return query * scale.float().view(())
        if self.query_quant_mode != antiquant.TOKEN_HEAD:
            raise NotImplementedError(f"npusim does not simulate query_quant_mode {self.query_quant_mode}, only 3.")
        layout = self.layout.replace("H", "ND")
        shape = from_bnsd(query[..., :1], layout).shape
        require(scale.numel() == shape.numel(), f"dequant_scale_query must be {list(shape[:-1])}: {list(scale.shape)}")
        return query * to_bnsd(scale.reshape(shape), layout, self.num_heads, "dequant_scale_query")

    def _scoring(self) -> tuple[Scoring, float]:
        """What all sequences share, and the factor of the result."""
        scoring = Scoring(self.scale, sink=self.learnable_sink)
        if self.learnable_sink is not None:
            require_shape("learnable_sink", self.learnable_sink, self.num_heads)
        if self.query_kind is None or self.dequant_scale_query is not None:
            for field in _STAGES:
                if getattr(self, field) is not None:
                    require(False, f"{self.name(field)} needs an int8 query, and no dequant_scale_query")
            return scoring, 1.0
        before, steps, after = (float(unpack_scale(self._number(field))) for field in _STAGES)
        require_values(steps != 0, "quant_scale1 must not be 0")
        scoring.scale, scoring.round_weights = self.scale * before, antiquant.to_int8_steps(steps)
        return scoring, steps * after

    def _result(self, out: Tensor) -> Tensor:
        if self.quant_scale2 is None:
            return from_bnsd(out, self.out_layout, self.result_dtype)
        scale, offset = (
            None if factor is None else antiquant.per_channel(self.name(field), factor, self.num_heads, self.value_size)
            for field, factor in (("quant_scale2", self.quant_scale2), ("quant_offset2", self.quant_offset2))
        )
        kind = number_format(self.out_dtype, BYTE_FORMATS, "out_dtype")
        return from_bnsd(quantize(out, scale, offset, kind), self.out_layout)

    def _check_options(self) -> None:
        for field, needed in _NEEDS:
            if getattr(self, field) is not None and getattr(self, needed) is None:
                require(False, f"{self.name(field)} must be given together with {self.name(needed)}")
        warn_unread("in any call", key_rope_antiquant_scale=self.key_rope_antiquant_scale)
        if self.key_antiquant_scale is not None:
            warn_unread("beside key_antiquant_scale", antiquant_scale=self.antiquant_scale)

    def run(self) -> tuple[Tensor, Tensor]:
        if is_traced(self.query):
            return self.empty_outputs()
        self._check_options()
        (batch, heads, _, size), keys = self.q.shape, self.store_of("key")
        require(heads == self.num_heads, f"{self.name('num_heads')} is {self.num_heads}, but query has {heads} heads")
        require(heads % self.key_heads == 0, f"num_key_value_heads, {self.key_heads}, must divide the {heads} heads")
        require((found := self.size_of("key")) == size, f"the head size of key, {found}, must be query's, {size}")
        spans = self._spans(keys)
        if isinstance(keys, Pages):
            require(self.block_size == keys.block_size, f"block_size is {self.block_size}, not key's {keys.block_size}")
            keys.check([span.keys.stop for span in spans], self.name("actual_seq_lengths_kv"))
        else:
            require(keys.shape[0] == batch, f"key has a batch size of {keys.shape[0]}, but query of {batch}")
            warn_unread("without a block_table", block_size=self.block_size != 0)
        inference_rules.check(self, keys.block_size if isinstance(keys, Pages) else None)
        if prefix_length := self._prefix_length():
            spans = [span._replace(keys=slice(0, prefix_length + span.keys.stop)) for span in spans]
        query, (shared, factor) = self._queries(), self._scoring()
        mask = InferenceMask(self, spans, longest(spans))
        parts = [(span, mask.scoring_of(span, shared)) for span in spans if all(span.sizes)]
        require(self.value.numel() or not self.key.numel(), "value is empty, but key is not")
        key, value = (self._values_of(name, spans, prefix_length) for name in ("key", "value"))
        result = attend_sequences(query, key, value, parts, self.value_size, self.paged)
        lse = self._lse(result.log_sum_exp() if self.softmax_lse_flag else result.maximum)
        return self._result(result.out if factor == 1 else result.out * factor), lse


def _after(prefix: Tensor, read: Reader) -> Reader:
    def read_all(entries: Entries, tokens: slice) -> Tensor:
        own = read(entries, slice(0, tokens.stop - prefix.shape[2]))
        return torch.cat((prefix.expand(len(own), -1, -1, -1), own), 2)

    return read_all
