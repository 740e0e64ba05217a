"""Training the indexer: the KL divergence of the softmax of its scores from the attention's mean weights."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from npusim.numerics.attention.core import LOWEST
from npusim.numerics.dtypes import FLOATS, HALVES
from npusim.numerics.preconditions import require_shape
from npusim.ops.bodies import takes
from npusim.ops.limits import check_same_dtype, limit, same_dtype, warn_unread
from npusim.ops.registry import operator
from npusim.ops.sparse.batches import CAUSAL, Batch, read_joined
from npusim.ops.sparse.chosen import softmax_weights, with_rope
from npusim.ops.sparse.limits import warn_of_window
from npusim.ops.sparse.scores import ScoreGradients, Scorer
from npusim.target.chips import A2_A3, FROM_A2

_SPARSE, _DENSE = "npu_sparse_lightning_indexer_grad_kl_loss", "npu_dense_lightning_indexer_grad_kl_loss"
_STATISTICS = "npu_dense_lightning_indexer_softmax_lse"
_LEAST_PROBABILITY = 1e-8  # the chip clips both distributions to this before their logarithms

_SAME_DTYPE = same_dtype(_SPARSE, "query", "key", "query_index", "key_index")
_SPARSE_SIZES = limit(
    f"{_SPARSE}.size",
    "takes 32, 64 or 128 heads of 512 over one key head, and lists of a multiple of 1024 keys, up to 8192",
    "Use DeepSeek's sizes, and pad the lists with -1.",
    A2_A3,
    proof="sample(npu_sparse_lightning_indexer_grad_kl_loss, sparse_indices=i32(3, 1, <<512|1024>>))",
)
_DENSE_SIZES = limit(
    f"{_DENSE}.size",
    "takes 32, 64 or 128 heads of 128 in both query and key",
    "Use DeepSeek's sizes.",
    A2_A3,
    proof="""
        sample(npu_dense_lightning_indexer_grad_kl_loss, query=f16(3, 32, <<64|128>>), key=f16(7, 32, <<64|128>>))
    """,
)
_INDEX_SIZES = limit(
    f"{_STATISTICS}.size",
    "and both losses take 8, 16, 32 or 64 index heads of 128",
    "Add heads of weight 0.",
    A2_A3,
    proof="""
        sample(npu_dense_lightning_indexer_softmax_lse, query_index=f16(3, <<4|8>>, 128), weights=f16(3, <<4|8>>))
    """,
)
_CAUSAL_ONLY = limit(
    f"{_DENSE}.sparse_mode",
    "and its two companions take only `sparse_mode=3`",
    "Leave it out.",
    proof="sample(npu_dense_lightning_indexer_grad_kl_loss, sparse_mode=<<0|3>>)",
)


@dataclass(kw_only=True)
class _Indexing:
    query_index: Tensor
    key_index: Tensor
    weights: Tensor
    actual_seq_qlen: list[int] | None
    actual_seq_klen: list[int] | None
    layout: str | None
    sparse_mode: int | None
    pre_tokens: int | None = None
    next_tokens: int | None = None

    def __post_init__(self) -> None:
        self.batch = self.batch_of("query_index", "key_index")
        self.scorer = Scorer(self.batch, self.weights)
        self.scorer.check_dtypes()
        heads, size = self.query_index.shape[-2:]
        _INDEX_SIZES.check(heads in (8, 16, 32, 64) and size == 128, f"{heads} of {size} in query_index")
        _CAUSAL_ONLY.check(self.batch.sparse_mode == CAUSAL, self.sparse_mode)
        warn_of_window(self.pre_tokens, self.next_tokens)
        self.statistics_shape = *self.batch.token_shape[:-1], 1, self.batch.token_shape[-1]

    def batch_of(self, query: str, key: str) -> Batch:
        layout, lengths = self.layout or "BSND", (self.actual_seq_qlen, self.actual_seq_klen)
        if layout == "BSND":
            warn_unread("in layout BSND", actual_seq_qlen=bool(lengths[0]), actual_seq_klen=bool(lengths[1]))
            lengths = None, None
        mode = CAUSAL if self.sparse_mode is None else self.sparse_mode
        names = f"{query} {key} layout layout actual_seq_qlen actual_seq_klen"
        return Batch(getattr(self, query), getattr(self, key), layout, layout, *lengths, mode, names=names)


@dataclass
class _Loss(_Indexing):
    query: Tensor
    key: Tensor
    query_rope: Tensor | None
    key_rope: Tensor | None
    softmax_max: Tensor
    softmax_sum: Tensor
    scale_value: float

    def __post_init__(self) -> None:
        super().__post_init__()
        self.attention = batch = self.batch_of("query", "key")
        check_same_dtype(_SAME_DTYPE, self.query, self.key, self.query_index, self.key_index)
        self._query, self._keys = with_rope(batch, self.query_rope, self.key_rope)
        self._maximum = batch.load_statistics("softmax_max", self.softmax_max)
        self._total = batch.load_statistics("softmax_sum", self.softmax_sum)
        self._gradients, self._loss = ScoreGradients(self.scorer), self.query.new_zeros(1, dtype=torch.float32)

    def target(self, rows: slice, slots: Tensor, hidden: Tensor) -> Tensor:
        key, statistics = read_joined(slots, *self._keys), (self._maximum[rows], self._total[rows])
        weights = softmax_weights(self._query[rows], key, self.scale_value, *statistics)
        return weights.sum(0).div_(self.attention.heads).masked_fill_(hidden, 0)

    def add(
        self, rows: slice, slots: Tensor, terms: Tensor, target: Tensor, predicted: Tensor, counts: Tensor | int = 1
    ) -> None:
        logs = [part.clamp(min=_LEAST_PROBABILITY).log_() for part in (target, predicted)]
        self._loss += (counts * target * (logs[0] - logs[1])).sum()
        self._gradients.add(rows, slots, terms, counts * (predicted - target))

    def results(self) -> tuple[Tensor, ...]:
        return *self._gradients.rounded(), self._loss


_SHAPES = "query[*T,N,_] key[*S,_,_] query_index[*T,_,_] key_index[*S,_,_]"
_OPTIONS: dict[str, Any] = {"dtypes": {"query_index": HALVES, "weights": FLOATS}, "chips": FROM_A2}


@operator(
    """npu::npu_sparse_lightning_indexer_grad_kl_loss(Tensor query, Tensor key, Tensor query_index, Tensor key_index,
    Tensor weights, Tensor sparse_indices, Tensor softmax_max, Tensor softmax_sum, float scale_value, *,
    Tensor? query_rope=None, Tensor? key_rope=None, SymInt[]? actual_seq_qlen=None, SymInt[]? actual_seq_klen=None,
    str? layout='BSND', int? sparse_mode=3, int? pre_tokens=9223372036854775807, int? next_tokens=9223372036854775807,
    Tensor? sinks=None) -> (Tensor, Tensor, Tensor, Tensor)""",
    shapes=f"{_SHAPES} sparse_indices[*T,1,_+] sinks[N]",
    limits="With `sinks`, the statistics must count them, as those of `npu_sparse_flash_attention` do.",
    **_OPTIONS | {"dtypes": _OPTIONS["dtypes"] | {"sparse_indices": (torch.int32,)}},
)
@takes(_Loss)
def npu_sparse_lightning_indexer_grad_kl_loss(
    call: _Loss, sparse_indices: Tensor, sinks: Tensor | None
) -> tuple[Tensor, ...]:
    """The gradients of the indexer's query, key and weights, and its loss over the keys that it chose."""
    indices = sparse_indices.flatten(0, -3)
    (heads, size), key_heads, count = call.query.shape[-2:], call.attention.key_heads, indices.shape[2]
    usual = heads in (32, 64, 128) and (size, key_heads) == (512, 1) and count % 1024 == 0 and count <= 8192
    _SPARSE_SIZES.check(usual, f"{heads} heads of {size} over {key_heads} in key, and sparse_indices of {count}")
    for strip in call.batch.strips(max(heads, call.batch.heads)):
        slots, (counts,) = strip.spread(indices)
        if not len(slots):
            continue
        target, (scores, terms) = call.target(strip.rows, slots, counts == 0), call.scorer.score(strip.rows, slots)
        if sinks is not None:  # what they took is given back to the keys
            target /= (counts * target).sum(1, keepdim=True).clamp_(min=torch.finfo(torch.float32).tiny)
        total = (scores + counts.log()).logsumexp(1, keepdim=True)
        call.add(strip.rows, slots, terms, target, (scores - total).exp_().masked_fill_(counts == 0, 0), counts)
    return call.results()


@operator(
    """npu::npu_dense_lightning_indexer_softmax_lse(Tensor query_index, Tensor key_index, Tensor weights, *,
    SymInt[]? actual_seq_qlen=None, SymInt[]? actual_seq_klen=None, str? layout='BSND', int? sparse_mode=3,
    int? pre_tokens=9223372036854775807, int? next_tokens=9223372036854775807) -> (Tensor, Tensor)""",
    **_OPTIONS,
)
@takes(_Indexing)
def npu_dense_lightning_indexer_softmax_lse(call: _Indexing) -> tuple[Tensor, Tensor]:
    """The maximum and sum of the softmax of the indexer's causal scores."""
    maximum, total = call.batch.new(fill=LOWEST), call.batch.new()
    for strip in call.batch.strips(call.batch.heads):
        scores = call.scorer.score(strip.rows, strip.slots)[0].masked_fill_(strip.hidden, -math.inf)
        maximum[strip.rows] = largest = scores.amax(1).clamp_(min=LOWEST)
        total[strip.rows] = scores.sub_(largest[:, None]).exp_().sum(1)
    return maximum.view(call.statistics_shape), total.view(call.statistics_shape)


@operator(
    """npu::npu_dense_lightning_indexer_grad_kl_loss(Tensor query, Tensor key, Tensor query_index, Tensor key_index,
    Tensor weights, Tensor softmax_max, Tensor softmax_sum, Tensor softmax_max_index, Tensor softmax_sum_index,
    float scale_value, *, Tensor? query_rope=None, Tensor? key_rope=None, SymInt[]? actual_seq_qlen=None,
    SymInt[]? actual_seq_klen=None, str? layout='BSND', int? sparse_mode=3, int? pre_tokens=9223372036854775807,
    int? next_tokens=9223372036854775807) -> (Tensor, Tensor, Tensor, Tensor)""",
    shapes=_SHAPES,
    **_OPTIONS,
)
@takes(_Loss)
def npu_dense_lightning_indexer_grad_kl_loss(
    call: _Loss, softmax_max_index: Tensor, softmax_sum_index: Tensor
) -> tuple[Tensor, ...]:
    """The gradients of the indexer's query, key and weights, and its loss over every earlier key."""
    (heads, size), key_heads = call.query.shape[-2:], call.attention.key_heads
    usual = heads in (32, 64, 128) and (size, key_heads) == (128, heads)
    _DENSE_SIZES.check(usual, f"{heads} and {key_heads} of {size}")
    require_shape("softmax_max_index", softmax_max_index, *call.statistics_shape)
    require_shape("softmax_sum_index", softmax_sum_index, *call.statistics_shape)
    maximum, total = softmax_max_index.reshape(-1, 1), softmax_sum_index.reshape(-1, 1)
    for strip in call.batch.strips(max(heads, call.batch.heads)):
        rows, slots, hidden = strip.rows, strip.slots, strip.hidden
        scores, terms = call.scorer.score(rows, slots)
        predicted = scores.sub_(maximum[rows]).exp_().div_(total[rows]).masked_fill_(hidden, 0)
        call.add(rows, slots, terms, call.target(rows, slots, hidden), predicted)
    return call.results()
