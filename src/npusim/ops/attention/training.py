"""What `npu_fusion_attention` and its relatives compute, and what the chip asks of their arguments."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch

from npusim.numerics.attention import layouts, positions
from npusim.numerics.attention.core import Attended, Bias, Scoring, attend, differentiate, require_matching
from npusim.numerics.attention.dropout import Dropout
from npusim.numerics.attention.layouts import Span, from_bnsd, packed_spans, runs, to_bnsd
from npusim.numerics.preconditions import given, has_values, require_choice
from npusim.numerics.shapes import require_shapes
from npusim.numerics.sizes import length
from npusim.ops.attention import masks
from npusim.ops.attention.arguments import Lengths, integers, is_traced
from npusim.ops.attention.sequences import assemble
from npusim.ops.attention.training_masks import DOC, TrainingMask
from npusim.ops.limits import check_bounds, limit, warn_unread
from npusim.rules.proof import Proof
from npusim.rules.rule import Rule
from npusim.target.chips import A2_A3
from npusim.target.errors import require

LAYOUTS = ("BSH", "SBH", "BNSD", "BSND", "TND")
COPIES = 8  # the chip writes each softmax statistic this many times
_LARGEST_HEAD = 768

SAME_DTYPE = Rule(
    "npu_fusion_attention.same_dtype",
    "`npu_fusion_attention` takes query, key, value and pse of one dtype",
    "Cast them to the query's dtype.",
    DOC,
    proof="sample(npu_fusion_attention, value=<<bf16|f16>>(2, 2, 5, 16))",
)
HEAD_SIZE = Rule(
    "npu_fusion_attention.head_size",
    f"`npu_fusion_attention` takes heads of up to {_LARGEST_HEAD} elements, and values no larger than the keys",
    "Pad query and key to the value's head size, or use smaller heads.",
    DOC,
    proof="""
        x = f16(1, 2, 4, <<784|768>>)
        torch_npu.npu_fusion_attention(x, x, x, 2, "BNSD")
    """,
)
ROPE_LAYOUT = Rule(
    "npu_fusion_attention.rope_layout",
    "Before the 950, `npu_fusion_attention_v2` takes `query_rope` and `key_rope` only in layout TND",
    "Concatenate them to query and key, or pack the batch as TND.",
    "op-plugin:op_plugin/ops/opapi/FlashAttentionV2KernelNpuOpApi.cpp",
    A2_A3,
    proof=Proof(
        """
            x, rope = bf16(1, 2, 4, 128), bf16(1, 2, 4, 64)
            torch.ops.npu.npu_fusion_attention_v2(x, x, x, 2, "BNSD", query_rope=rope, key_rope=rope)
        """,
        chip="<<910B|950>>",
    ),
)
MODE_LAYOUT = limit(
    "npu_fusion_attention.mode_layout",
    "takes `sparse_mode` 7 and 8 only in layout TND, and 5 only in the others",
    "Use sparse_mode 6 in layout TND, and 4 in the others.",
    source="op-plugin:op_plugin/ops/opapi/FlashAttentionKernelNpuOpApi.cpp",
    proof="""
        x, mask = f16(1, 2, 4, 16), torch.ones(2048, 2048, dtype=torch.bool).triu(1).npu()
        torch_npu.npu_fusion_attention(x, x, x, 2, "BNSD", atten_mask=mask, sparse_mode=<<7|3>>)
    """,
)


def store_statistics(column: torch.Tensor, packed: bool, by_head: Sequence[slice]) -> torch.Tensor:
    """A BNSD column as the chip lays it out. The packed sequences in `by_head` run head by head."""
    column = layouts.to_sequence_major(from_bnsd(column, "TND"), by_head) if packed else column
    return column.expand(*column.shape[:-1], COPIES).contiguous()


def load_statistics(stored: torch.Tensor, packed: bool, by_head: Sequence[slice]) -> torch.Tensor:
    column = stored[..., :1].float()
    return layouts.from_sequence_major(column, by_head)[None].transpose(1, 2) if packed else column


@dataclass
class Training:
    """The arguments that the forward and backward operators share. There are no `spans` until `check`."""

    query: torch.Tensor
    key: torch.Tensor
    value: torch.Tensor
    head_num: int
    input_layout: str
    pse: torch.Tensor | None = None
    atten_mask: torch.Tensor | None = None
    query_rope: torch.Tensor | None = None
    key_rope: torch.Tensor | None = None
    scale: float = 1.0
    keep_prob: float = 1.0
    pre_tokens: int = masks.ALL_TOKENS
    next_tokens: int = masks.ALL_TOKENS
    inner_precise: int = 0
    prefix: list[int] | None = None
    actual_seq_qlen: Lengths = None
    actual_seq_kvlen: Lengths = None
    sparse_mode: int = masks.DEFAULT
    pse_type: int = positions.ADD_BEFORE_SCALE
    q_start_idx: list[int] | None = None
    kv_start_idx: list[int] | None = None
    softmax_layout: str = ""
    sink: torch.Tensor | None = None

    def __post_init__(self) -> None:
        self.layout, heads = self.input_layout.upper(), self.head_num
        require(heads > 0, f"head_num must > 0, but got {heads}")
        require(self.layout in LAYOUTS, f"The input_layout should be {'/'.join(LAYOUTS)}, but got {self.input_layout}")
        self.packed = self.layout == "TND"
        self.spans: list[Span] = []
        self.q = to_bnsd(self.query, self.layout, heads, "query")
        hidden, size = self.key.shape[-1] if self.key.dim() else 0, self.q.shape[3]
        self.key_heads = max(1, hidden // size) if hidden and size else heads  # matters only in BSH and SBH
        self.k = to_bnsd(self.key, self.layout, self.key_heads, "key")
        self.v = to_bnsd(self.value, self.layout, self.key_heads, "value")

    def _find_spans(self) -> list[Span]:
        query_ends, key_ends = integers(self.actual_seq_qlen), integers(self.actual_seq_kvlen)
        batch, _, queries, _ = self.q.shape
        if not self.packed:
            require(not (query_ends and key_ends), f"actual_seq_qlen and actual_seq_kvlen need TND, not {self.layout}")
            warn_unread("outside layout TND", actual_seq_qlen=bool(query_ends), actual_seq_kvlen=bool(key_ends))
            return [Span(0, slice(0, batch), slice(0, queries), slice(0, self.k.shape[2]))]
        require(
            len(query_ends) == len(key_ends) > 0,
            "the size of actual_seq_qlen and actual_seq_kvlen must be the same and cannot be empty in layout TND",
        )
        key_runs = runs(key_ends, self.k.shape[2], "actual_seq_kvlen")
        return packed_spans(runs(query_ends, queries, "actual_seq_qlen"), key_runs)

    def _weights_in(self, span: Span) -> int:
        return length(span.batch) * self.head_num * span.sizes[0] * span.sizes[1]

    @property
    def weight_count(self) -> int:
        return sum(map(self._weights_in, self.spans))

    def check(self) -> None:
        if is_traced(self.query):
            return
        heads, size, value_size, mode = self.q.shape[1], self.q.shape[3], self.v.shape[3], self.sparse_mode
        if not 0 < self.keep_prob <= 1:
            require(False, f"The keep_prob value must be in range of (0, 1], but got {self.keep_prob}")
        require_choice("sparse_mode", mode, *range(masks.TREE))
        MODE_LAYOUT.check(mode != masks.PREFIX if self.packed else mode < masks.RIGHT_DOWN_BAND, mode)
        require(heads == self.head_num, f"head_num is {self.head_num}, but query has {heads} heads")
        require_matching(self.q, self.k, self.v)
        require_choice("pse_type", self.pse_type, 0, 1, 2, 3)
        require_choice("softmax_layout", self.softmax_layout, "", *["TND"] * self.packed)
        if self.sink is not None:
            require_shapes("sink[head_num]", sink=self.sink, head_num=heads)
        HEAD_SIZE.require(size <= _LARGEST_HEAD, f"Head dim must <= {_LARGEST_HEAD}, but query has {size}")
        HEAD_SIZE.require(value_size <= size, f"the head size of value, {value_size}, exceeds the key's, {size}")
        for name in ("key", "value", "pse") if self.pse_type < positions.SLOPES else ("key", "value"):
            if (tensor := getattr(self, name)) is not None and tensor.dtype != self.query.dtype:
                SAME_DTYPE.broken(f"query is {self.query.dtype}, but {name} is {tensor.dtype}")
        self.spans = self._find_spans()
        check_bounds("training", vars(self) | {"call": self})

    def _with_rope(self) -> tuple[torch.Tensor, torch.Tensor]:
        if self.query_rope is None or self.key_rope is None:
            require(self.query_rope is self.key_rope, "query_rope and key_rope must be given together")
            return self.q, self.k
        ROPE_LAYOUT.require(self.packed, f"query_rope and key_rope are not supported in layout {self.layout}")
        query_rope = to_bnsd(self.query_rope, self.layout, self.head_num, "query_rope")
        key_rope = to_bnsd(self.key_rope, self.layout, self.key_heads, "key_rope")
        require(
            query_rope.shape[:3] == self.q.shape[:3] and key_rope.shape == (*self.k.shape[:3], query_rope.shape[3]),
            f"query_rope, {list(self.query_rope.shape)}, and key_rope, {list(self.key_rope.shape)}, must have one "
            "head size, and otherwise the shapes of query and key",
        )
        return torch.cat((self.q, query_rope), 3), torch.cat((self.k, key_rope), 3)

    def _biases(self, pse: torch.Tensor | None) -> Sequence[Bias]:
        if pse is None or not self.spans:
            return [None] * len(self.spans)
        shift = (self.kv_start_idx or [0])[0] - (self.q_start_idx or [0])[0]
        return positions.position_terms(pse, self.pse_type, self.spans, self.head_num, self.packed, shift)

    def _entries(self, span: Span, bias: Bias, grad: Bias) -> Iterator[tuple[Span, Bias, Bias]]:
        """The span, its bias and the bias's gradient; entry by entry if each has a prefix of its own."""
        if self.packed or self.sparse_mode != masks.PREFIX_COMPRESSED or self.atten_mask is None:
            yield span, bias, grad
            return
        for entry in range(length(span.batch)):
            one = slice(entry, entry + 1)
            yield span._replace(number=entry, batch=one), positions.of_entry(bias, one), positions.of_entry(grad, one)

    def _parts(
        self, kept: torch.Tensor | None, pse_grad: torch.Tensor | None = None
    ) -> list[tuple[Span, Scoring, torch.Tensor | None]]:
        """Each span that has queries and keys, its scoring, and where the gradient of its bias belongs."""
        bias_scale = self.scale if self.pse_type == positions.ADD_BEFORE_SCALE else 1.0
        parts, start = [], 0
        for whole in zip(self.spans, self._biases(self.pse), self._biases(pse_grad)):
            for span, bias, bias_grad in self._entries(*whole):
                scoring = Scoring(self.scale, bias=bias, bias_scale=bias_scale, sink=self.sink)
                if kept is not None:
                    scoring.dropout = Dropout(kept, self.keep_prob, start, self.head_num, *span.sizes)
                start += self._weights_in(span)
                if all(span.sizes):
                    parts.append((span, scoring, bias_grad if isinstance(bias_grad, torch.Tensor) else None))
        if self.atten_mask is None:
            warn_unread("without atten_mask", sparse_mode=self.sparse_mode > masks.ALL)
        elif self.spans:
            settings = self.sparse_mode, self.pre_tokens, self.next_tokens, self.prefix or [], self.inner_precise == 2
            scores = *self.q.shape[:3], self.k.shape[2]
            TrainingMask(self.atten_mask, *settings, self.spans, scores, self.packed).apply([p[:2] for p in parts])
        return parts if has_values(self.query) else []

    @property
    def _by_head(self) -> list[slice]:
        return [span.queries for span in self.spans] if self.packed and not self.softmax_layout else []

    def _load_statistics(self, stored: torch.Tensor | None, name: str) -> torch.Tensor:
        stored, (batch, heads, queries, _) = given(name, stored), self.q.shape
        shape = [queries, heads, COPIES] if self.packed else [batch, heads, queries, COPIES]
        require(stored.numel() == math.prod(shape), f"{name} must be {shape}, not {list(stored.shape)}")
        return load_statistics(stored.reshape(shape), self.packed, self._by_head)

    def _like_output(self, tensor: torch.Tensor | None, name: str) -> torch.Tensor:
        tensor = given(name, tensor)
        view = to_bnsd(tensor, self.layout, self.head_num, name)
        wanted = (*self.q.shape[:3], self.v.shape[3])
        require(view.shape == wanted, f"{name} must have the shape of the output, but is {list(tensor.shape)}")
        return view

    def forward(self, kept: torch.Tensor | None) -> tuple[torch.Tensor, ...]:
        """The output, the softmax's maximum and sum, and an unused tensor. `kept` is the packed dropout mask."""
        query, key = self._with_rope()
        pieces = (
            (span, attend(span.of_queries(query), span.of_keys(key), span.of_keys(self.v), scoring))
            for span, scoring, _ in self._parts(kept)
        )
        out, maximum, total = assemble(query, self.v.shape[3], pieces, query.dtype)
        statistics = [store_statistics(column, self.packed, self._by_head) for column in (maximum, total)]
        return from_bnsd(out, self.layout, query.dtype), *statistics, query.new_empty(0)

    def backward(
        self,
        kept: torch.Tensor | None,
        dy: torch.Tensor,
        out: torch.Tensor | None,
        maximum: torch.Tensor | None,
        total: torch.Tensor | None,
    ) -> dict[str, torch.Tensor]:
        """The gradient of each differentiable argument that was given, by name."""
        query, key = self._with_rope()
        grad = self._like_output(dy, "dy")
        forward = (
            self._like_output(out, "attention_in"),
            self._load_statistics(maximum, "softmax_max"),
            self._load_statistics(total, "softmax_sum"),
        )
        query_grad, key_grad, value_grad = map(torch.zeros_like, (query, key, self.v))
        sink_grad = query.new_zeros(self.head_num, dtype=torch.float32)
        pse_grad = None if self.pse is None else query.new_zeros(self.pse.shape, dtype=torch.float32)
        for span, scoring, bias_grad in self._parts(kept, pse_grad):
            inputs = span.of_queries(query), span.of_keys(key), span.of_keys(self.v)
            saved = Attended(*map(span.of_queries, forward))
            part = differentiate(*inputs, scoring, saved, span.of_queries(grad), bias_grad)
            span.of_queries(query_grad).copy_(part.query)
            span.of_keys(key_grad).copy_(part.key)
            span.of_keys(value_grad).copy_(part.value)
            if part.sink is not None:
                sink_grad += part.sink
        size = self.q.shape[3]
        grads = {"query": query_grad[..., :size], "key": key_grad[..., :size], "value": value_grad}
        if self.query_rope is not None:
            grads |= {"query_rope": query_grad[..., size:], "key_rope": key_grad[..., size:]}
        grads = {name: from_bnsd(found, self.layout, getattr(self, name).dtype) for name, found in grads.items()}
        if self.pse is not None and pse_grad is not None:
            grads["pse"] = pse_grad.to(self.pse.dtype)
        return grads if self.sink is None else {**grads, "sink": sink_grad}
