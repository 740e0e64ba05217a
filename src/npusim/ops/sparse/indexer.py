"""The lightning indexer, which lists for each query the keys that score highest."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from operator import attrgetter

import torch
from torch import Tensor

from npusim.device.calls import Arguments
from npusim.numerics.dtypes import FLOATS, HALVES, short_name
from npusim.numerics.preconditions import require_choice
from npusim.ops.bodies import takes
from npusim.ops.caches.pages import read_slots
from npusim.ops.limits import limit, page
from npusim.ops.quant.chip_formats import decode
from npusim.ops.registry import operator
from npusim.ops.sparse.batches import EVERY_KEY, PAGED, Batch
from npusim.ops.sparse.limits import CacheLimits, require_hifloat8_or_none
from npusim.ops.sparse.scores import ScoreGradients, Scorer, weigh
from npusim.target.chips import FROM_A2, ONLY_950
from npusim.target.errors import require

_PLAIN, _QUANTISED = "npu_lightning_indexer", "npu_quant_lightning_indexer"
_USUAL_COUNT = 2048


@dataclass
class _Call:
    query: Tensor
    key: Tensor
    weights: Tensor
    actual_seq_lengths_query: Tensor | None
    actual_seq_lengths_key: Tensor | None
    block_table: Tensor | None
    layout_query: str
    layout_key: str
    sparse_count: int
    sparse_mode: int
    pre_tokens: int
    next_tokens: int
    names = "query key layout_query layout_key actual_seq_lengths_query actual_seq_lengths_key"

    def __post_init__(self) -> None:
        require(self.sparse_count > 0, f"sparse_count should be greater than 0, but now is {self.sparse_count}")
        self.batch = Batch(*attrgetter(*self.names.split(), "sparse_mode", "block_table", "names")(self))

    def rank(self, score: Callable[[slice, Tensor], Tensor], dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """The best keys in order, the earlier first among equals, and their scores. -1 and -inf pad the lists."""
        batch, count = self.batch, self.sparse_count
        indices = batch.new(1, count, dtype=torch.int32, fill=-1)
        values = batch.new(1, count, dtype=dtype, fill=-math.inf)
        for strip in batch.strips(batch.heads):
            scores = score(strip.rows, strip.slots).masked_fill_(strip.hidden, -math.inf)
            best, order = (part[:, :count] for part in scores.sort(dim=1, descending=True, stable=True))
            filled = strip.rows, 0, slice(order.shape[1])
            indices[filled], values[filled] = order.masked_fill(order >= strip.reach[:, None], -1), best
        return batch.unflatten(indices), batch.unflatten(values)


class _Limits(CacheLimits):
    def __init__(self, name: str, paged: str, tensors: Callable[..., str], larger_counts: tuple[int, ...] = ()) -> None:
        super().__init__(name, paged, tensors)
        self._larger_counts = larger_counts
        self._sizes = limit(
            f"{name}.size",
            "takes up to 64 heads of 128",
            "Pad the heads to 128, or use fewer.",
            proof=f"sample({paged}, {tensors(heads='<<72|64>>')})",
        )
        self._head_counts = limit(
            f"{name}.heads",
            "takes 8, 16, 24, 32 or 64 heads",
            "Add heads of weight 0.",
            ONLY_950,
            proof=f"sample({paged}, {tensors(heads='<<4|8>>')})",
        )
        others = "".join(f" or {count}" for count in larger_counts)
        self._count = limit(
            f"{name}.count",
            f"takes a `sparse_count` of up to 2048{others}",
            "Choose fewer keys.",
            proof=f"sample({paged}, sparse_count=<<2049|2048>>)",
        )

    def scorer(self, call: _Call) -> Scorer:
        self.check(call.batch, call.pre_tokens, call.next_tokens)
        (heads, size), count = call.query.shape[-2:], call.sparse_count
        self._sizes.check(heads <= 64 and size == 128, f"{heads} of {size} in query")
        self._head_counts.check(heads in (8, 16, 24, 32, 64), f"{heads} in query")
        self._count.check(count <= _USUAL_COUNT or count in self._larger_counts, count)
        return Scorer(call.batch, call.weights)


def _plain_tensors(heads: str = "8", key_heads: str = "1", page: str = "16") -> str:
    return f"query=f16(3, {heads}, 128), key=f16(3, {page}, {key_heads}, 128), weights=f16(3, {heads})"


def _quantised_tensors(heads: str = "8", key_heads: str = "1", page: str = "16") -> str:
    queries = f"query=i8(3, {heads}, 128), weights=f16(3, {heads}), query_dequant_scale=f16(3, {heads})"
    return f"{queries}, key=i8(3, {page}, {key_heads}, 128), key_dequant_scale=f16(3, {page}, {key_heads})"


_PLAIN_LIMITS = _Limits(_PLAIN, f"{_PLAIN}[1]", _plain_tensors, tuple(range(3072, 8193, 1024)))
_QUANTISED_LIMITS = _Limits(_QUANTISED, _QUANTISED, _quantised_tensors)
_PAGED_VALUES = limit(
    f"{_PLAIN}.paged_values",
    "returns scores only for keys that are not paged",
    "Leave return_value out.",
    proof="sample(npu_lightning_indexer[1], return_value=<<True|False>>)",
)
_HALF_WEIGHTS = limit(
    f"{_PLAIN}.half_weights",
    "takes no float32 `weights`",
    "Cast them as the query.",
    ONLY_950,
    proof="sample(npu_lightning_indexer, weights=<<f32|f16>>(2, 3, 8))",
)
_FACTOR_DTYPES = limit(
    f"{_QUANTISED}.factor_dtypes",
    "takes float16 `weights` and scales with int8, bfloat16 and float32 ones with HiFloat8, and either with float8",
    "Cast the weights and both scales.",
    proof="sample(npu_quant_lightning_indexer, weights=<<bf16|f16>>(3, 8))",
)
_ALL_HALF, _WIDE_SCALES = (torch.float16,) * 3, (torch.bfloat16, torch.float32, torch.float32)
_FACTORS = {torch.int8: [_ALL_HALF], torch.uint8: [_WIDE_SCALES], torch.float8_e4m3fn: [_ALL_HALF, _WIDE_SCALES]}
_INTEGERS = dict.fromkeys(("actual_seq_lengths_query", "actual_seq_lengths_key", "block_table"), (torch.int32,))
_NEAR_TIES = "Keys whose scores differ only by rounding may be ordered otherwise than on the chip."


@takes(_Call)
def _gradient(call: _Call, grads: tuple[Tensor, ...], outputs: tuple[Tensor, ...], return_value: bool) -> Arguments:
    require(return_value and call.layout_key != PAGED, f"the gradient of {_PLAIN} needs return_value=True, unpaged")
    found = torch.ops.npu.npu_lightning_indexer_grad(
        *(call.query, call.key, grads[1], outputs[0], call.weights),
        *(call.actual_seq_lengths_query, call.actual_seq_lengths_key, call.layout_query, call.sparse_mode),
    )
    return dict(zip(("query", "key", "weights"), found))


@operator(
    """npu::npu_lightning_indexer(Tensor query, Tensor key, Tensor weights, *, Tensor? actual_seq_lengths_query=None,
    Tensor? actual_seq_lengths_key=None, Tensor? block_table=None, str layout_query="BSND", str layout_key="BSND",
    int sparse_count=2048, int sparse_mode=3, int pre_tokens=9223372036854775807, int next_tokens=9223372036854775807,
    bool return_value=False) -> (Tensor, Tensor)""",
    gradient=_gradient,
    non_differentiable=(0,),
    unsaved=lambda: (1,),
    dtypes={"query": HALVES, "weights": FLOATS, **_INTEGERS},
    chips=FROM_A2,
    limits=_NEAR_TIES,
)
@takes(_Call)
def npu_lightning_indexer(call: _Call, return_value: bool) -> tuple[Tensor, Tensor]:
    """The positions of the `sparse_count` keys that score highest for each query, padded with -1, and their scores."""
    scorer = _PLAIN_LIMITS.scorer(call)
    scorer.check_dtypes()
    _HALF_WEIGHTS.check(call.weights.dtype != torch.float32, "float32")
    _PAGED_VALUES.check(not (return_value and call.layout_key == PAGED), f"layout {PAGED}")
    indices, values = call.rank(lambda rows, slots: scorer.score(rows, slots)[0], call.query.dtype)
    return indices, values if return_value else values.new_empty(0)


@operator(
    """npu::npu_lightning_indexer_grad(Tensor query, Tensor key, Tensor dy, Tensor sparse_indices, Tensor weights,
    Tensor? actual_seq_lengths_query=None, Tensor? actual_seq_lengths_key=None, str? layout="BSND", int? sparse_mode=3,
    int? pre_tokens=9223372036854775807, int? next_tokens=9223372036854775807) -> (Tensor, Tensor, Tensor)""",
    shapes="sparse_indices[...,_+]",
    dtypes={"query": HALVES, "sparse_indices": (torch.int32,)},
    chips=FROM_A2,
    source=page(_PLAIN),
)
def npu_lightning_indexer_grad(
    query: Tensor,
    key: Tensor,
    dy: Tensor,
    sparse_indices: Tensor,
    weights: Tensor,
    actual_seq_lengths_query: Tensor | None,
    actual_seq_lengths_key: Tensor | None,
    layout: str | None,
    sparse_mode: int | None,
) -> tuple[Tensor, ...]:
    """The gradients of the query, the key and the weights, from that of the listed keys' scores."""
    layouts, lengths = (layout or "BSND",) * 2, (actual_seq_lengths_query, actual_seq_lengths_key)
    names = "query key layout layout actual_seq_lengths_query actual_seq_lengths_key"
    batch = Batch(query, key, *layouts, *lengths, sparse_mode or EVERY_KEY, names=names)
    scorer = Scorer(batch, weights)
    scorer.check_dtypes()
    indices, dy = (part.unsqueeze(-2) if part.dim() == weights.dim() else part for part in (sparse_indices, dy))
    indices = batch.by_query("sparse_indices", indices, 1, None)
    dy = batch.by_query("dy, like sparse_indices,", dy, *indices.shape[1:])
    gradients = ScoreGradients(scorer)
    for strip in batch.strips(batch.heads):
        slots, slopes = strip.spread(indices, dy)
        gradients.add(strip.rows, slots, scorer.score(strip.rows, slots)[1], slopes[0])
    return gradients.rounded()


@operator(
    """npu::npu_quant_lightning_indexer(Tensor query, Tensor key, Tensor weights, Tensor query_dequant_scale,
    Tensor key_dequant_scale, int query_quant_mode, int key_quant_mode, *, Tensor? actual_seq_lengths_query=None,
    Tensor? actual_seq_lengths_key=None, Tensor? block_table=None, str layout_query="BSND", str layout_key="BSND",
    int sparse_count=2048, int sparse_mode=3, int pre_tokens=9223372036854775807, int next_tokens=9223372036854775807,
    int? query_dtype=None, int? key_dtype=None) -> Tensor""",
    dtypes=_INTEGERS,
    chips=FROM_A2,
    limits=_NEAR_TIES,
)
@takes(_Call)
def npu_quant_lightning_indexer(
    call: _Call,
    query_dequant_scale: Tensor,
    key_dequant_scale: Tensor,
    query_quant_mode: int,
    key_quant_mode: int,
    query_dtype: int | None,
    key_dtype: int | None,
) -> Tensor:
    """The lightning indexer over one-byte queries and keys that have a scale for each token and head."""
    batch, stored = call.batch, call.query.dtype
    require_choice("query_quant_mode", query_quant_mode, 0)
    require_choice("key_quant_mode", key_quant_mode, 0)
    require_hifloat8_or_none(query_dtype=query_dtype, key_dtype=key_dtype)
    require((stored, query_dtype) == (call.key.dtype, key_dtype), "query and key must have one dtype")
    require_choice("query's dtype", stored, *((torch.uint8,) if query_dtype else (torch.int8, torch.float8_e4m3fn)))
    scorer = _QUANTISED_LIMITS.scorer(call)
    factors = call.weights.dtype, query_dequant_scale.dtype, key_dequant_scale.dtype
    _FACTOR_DTYPES.check(factors in _FACTORS[stored], ", ".join(map(short_name, factors)))
    weights = scorer.weights.float() * batch.by_query("query_dequant_scale", query_dequant_scale, batch.heads)
    key_scales = batch.by_key("key_dequant_scale", key_dequant_scale, 1)

    def score(rows: slice, slots: Tensor) -> Tensor:
        query, key = decode(scorer.query[rows], query_dtype), decode(read_slots(scorer.key, slots), key_dtype)
        return weigh(query, key, weights[rows])[0] * read_slots(key_scales, slots).T

    return call.rank(score, torch.float32)[0]
