"""Native sparse attention: attention over compressed keys ranks blocks of keys, and a second attends over the best."""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from npusim.device.calls import Arguments
from npusim.numerics.attention.core import HIGHEST, LOWEST, Scoring, attend
from npusim.numerics.attention.layouts import runs, to_sequence_major
from npusim.numerics.dtypes import HALVES
from npusim.numerics.preconditions import require_choice, require_rank, require_shape
from npusim.numerics.sizes import ceil_div, length
from npusim.ops.attention.training import COPIES
from npusim.ops.bodies import takes
from npusim.ops.limits import DOCSTRINGS, check_same_dtype, limit, same_dtype
from npusim.ops.registry import operator
from npusim.ops.sparse.batches import PAGED, Batch, Strip
from npusim.ops.sparse.chosen import Chosen, grouped, like, reader, softmax_weights, ungrouped
from npusim.target.chips import FROM_A2
from npusim.target.errors import require

_COMPRESS, _SELECT = "npu_nsa_compress_attention", "npu_nsa_select_attention"
_SAME_DTYPE = same_dtype(_SELECT, "query", "key", "value", source=DOCSTRINGS)
_WINDOWS = limit(
    f"{_COMPRESS}.window",
    "takes a stride, a compressed block and a selected block that are multiples of 16 and do not shrink in that order",
    "Use 16, 32 and 64, as the paper does.",
    source=DOCSTRINGS,
)
_GROUP = limit(
    f"{_COMPRESS}.group",
    "needs the heads that share a key to divide 128",
    "Pad the query's heads.",
    source=DOCSTRINGS,
)
_SELECT_SIZES = limit(
    f"{_SELECT}.size",
    "takes keys of 192 and values of 128, in blocks of a multiple of 16",
    "Pad the heads with zeros.",
    source=DOCSTRINGS,
)
_OPTIONS: dict[str, Any] = {"dtypes": {"query": HALVES}, "chips": FROM_A2, "source": DOCSTRINGS}
_SELECT_OPTIONS = _OPTIONS | {"dtypes": {"query": HALVES, "topk_indices": (torch.int32,)}}


class _Operands:
    def __init__(self, batch: Batch, value: Tensor, head_num: int) -> None:
        self.batch, self.value_size = batch, value.shape[-1]
        self.query = batch.by_query("query", batch.query, head_num, None)
        self.key = batch.by_key("key", batch.key, None, self.query.shape[2])
        self.read = reader((self.key,), batch.by_key("value", value, batch.key_heads, None))
        check_same_dtype(_SAME_DTYPE, batch.query, batch.key, value)

    def empty_out(self) -> Tensor:
        return self.batch.new(self.batch.heads, self.value_size, dtype=self.query.dtype)


@dataclass
class _Packed:
    """The arguments of the training operators."""

    query: Tensor
    key: Tensor
    value: Tensor
    scale_value: float
    head_num: int
    select_block_size: int
    select_block_count: int
    actual_seq_qlen: list[int] | None
    actual_seq_kvlen: list[int] | None

    def __post_init__(self) -> None:
        batch = Batch(self.query, self.key, "TND", "TND", self.actual_seq_qlen, self.actual_seq_kvlen)
        self.operands = _Operands(batch, self.value, self.head_num)

    def empty_outputs(self) -> tuple[Tensor, Tensor, Tensor]:
        batch = self.operands.batch
        return self.operands.empty_out(), batch.new(batch.heads, COPIES), batch.new(batch.heads, COPIES)


@dataclass
class _Paged:
    """The arguments of the inference operators, which take one query for each sequence."""

    query: Tensor
    key: Tensor
    value: Tensor
    scale_value: float
    head_num: int
    key_value_head_num: int
    select_block_size: int
    select_block_count: int
    page_block_size: int
    layout: str
    block_table: Tensor | None
    actual_seq_kvlen: list[int] | None

    def __post_init__(self) -> None:
        require_choice("layout", self.layout, "BSH", "BSND", "TND")
        require_rank(f"In layout {self.layout}, query", self.query, len(self.layout))
        query = self.query[:, None] if self.layout == "TND" else _split_heads("query", self.query, self.head_num)
        key, value = (_split_heads(name, getattr(self, name), self.key_value_head_num) for name in ("key", "value"))
        require(query.shape[1] == 1, f"query must hold one token for each sequence, but holds {query.shape[1]}")
        require_shape("key", key, None, self.page_block_size, self.key_value_head_num, None)
        batch = Batch(query, key, "BSND", PAGED, None, self.actual_seq_kvlen, block_table=self.block_table)
        self.operands = _Operands(batch, value, self.head_num)

    def laid_out(self, tokens: Tensor) -> Tensor:
        if self.layout == "TND":
            return tokens
        return tokens.flatten(1)[:, None] if self.layout == "BSH" else tokens[:, None]


def _split_heads(name: str, tensor: Tensor, heads: int) -> Tensor:
    require_rank(name, tensor, 3, 4)
    if tensor.dim() == 4:
        return tensor
    require(heads > 0 and tensor.shape[2] % heads == 0, f"{name}, {list(tensor.shape)}, cannot hold {heads} heads")
    return tensor.unflatten(2, (heads, tensor.shape[2] // heads))


class _Ranking:
    """Attention over the compressed keys, a strip at a time, and the blocks that its weights favour."""

    def __init__(self, call: _Packed | _Paged, window: int, stride: int) -> None:
        block, self._call, self._operands = call.select_block_size, call, call.operands
        batch = self._operands.batch
        require(
            min(stride, window, block, call.select_block_count) > 0 and block % stride == window % stride == 0,
            f"compress_stride, {stride}, must divide compress_block_size, {window}, and select_block_size, {block}, "
            f"and select_block_count, {call.select_block_count}, must be positive",
        )
        _WINDOWS.check(stride % 16 == 0 and window <= block, f"{stride}, {window} and {block}")
        _GROUP.check(128 % (batch.heads // batch.key_heads) == 0, batch.heads // batch.key_heads)
        self._per_block, self._per_window = block // stride, window // stride
        self.out = self._operands.empty_out()
        self.maximum, self.total = batch.new(batch.heads, 1, fill=LOWEST), batch.new(batch.heads, 1, fill=HIGHEST)
        self.indices = batch.new(batch.key_heads, call.select_block_count, dtype=torch.int32)

    def add(self, strip: Strip, forced: Tensor, discard: Tensor | None = None) -> None:
        """`forced` [queries, blocks] marks the blocks that come first, and `discard` the keys that are masked."""
        rows, scale, count = strip.rows, self._call.scale_value, self._call.select_block_count
        blocks = forced.shape[1]
        require(count <= blocks, f"select_block_count is {count}, but a sequence has only {blocks} blocks")
        query, (key, value) = self._operands.query[rows], self._operands.read(strip.slots)
        scoring = Scoring(scale, discard=None if discard is None else discard[None, None])
        heads = key.shape[1]
        found = attend(grouped(query, heads), grouped(key, heads), grouped(value, heads), scoring)
        self.out[rows], self.maximum[rows], self.total[rows] = map(ungrouped, found)
        weights = softmax_weights(query, key, scale, self.maximum[rows, :, 0], self.total[rows, :, 0])
        importance = self._by_block(weights if discard is None else weights.masked_fill_(discard, 0), blocks)
        order = importance.masked_fill_(forced, math.inf).argsort(dim=2, descending=True, stable=True)
        self.indices[rows] = order[..., :count].transpose(0, 1)

    def _by_block(self, weights: Tensor, blocks: int) -> Tensor:
        """Block j sums the weights of the compressed keys `(j + 1) * per_block - a - b`, over a block and a window."""
        padded = F.pad(weights, (self._per_window - 1, blocks * self._per_block + 1 - weights.shape[2]))
        by_window = padded.unfold(2, self._per_window, 1).sum(3)
        return by_window[..., 1:].unflatten(2, (blocks, self._per_block)).sum(3)


def _part_of(name: str, mask: Tensor, strip: Strip, width: int) -> Tensor:
    rows = int(strip.positions[-1]) + 1
    fits = mask.dim() == 2 and mask.shape[0] >= rows and mask.shape[1] >= width
    require(fits, f"{name} must be a matrix of at least [{rows}, {width}], but has shape {list(mask.shape)}")
    return mask[strip.positions, :width].bool()


def _copied(column: Tensor) -> Tensor:
    return column.expand(-1, -1, COPIES)


_takes_compressed = takes(_Packed, actual_cmp_seq_kvlen="actual_seq_kvlen")
_takes_paged_compressed = takes(_Paged, actual_cmp_seq_kvlen="actual_seq_kvlen")


def _empty_indices(call: _Packed | _Paged) -> Tensor:
    return call.operands.batch.new(call.operands.batch.key_heads, call.select_block_count, dtype=torch.int32)


@_takes_compressed
def _compress_shapes(call: _Packed) -> tuple[Tensor, ...]:
    out, *statistics = call.empty_outputs()
    return out, _empty_indices(call), *statistics


@_takes_compressed
def _compress_gradient(
    call: _Packed, grads: tuple[Tensor, ...], outputs: tuple[Tensor, ...], atten_mask: Tensor | None
) -> Arguments:
    found = torch.ops.npu.npu_fusion_attention_grad(
        *(call.query, call.key, call.value, grads[0], call.head_num, "TND"),
        atten_mask=atten_mask,
        softmax_max=outputs[2],
        softmax_sum=outputs[3],
        attention_in=outputs[0],
        scale_value=call.scale_value,
        actual_seq_qlen=call.actual_seq_qlen,
        actual_seq_kvlen=call.actual_seq_kvlen,
        sparse_mode=1,
    )
    return dict(zip(("query", "key", "value"), found))


@operator(
    """npu::npu_nsa_compress_attention(Tensor query, Tensor key, Tensor value, float scale_value, int head_num,
    int compress_block_size, int compress_stride, int select_block_size, int select_block_count, *,
    Tensor? topk_mask=None, Tensor? atten_mask=None, int[]? actual_seq_qlen=None, int[]? actual_cmp_seq_kvlen=None,
    int[]? actual_sel_seq_kvlen=None) -> (Tensor, Tensor, Tensor, Tensor)""",
    shape=_compress_shapes,
    gradient=_compress_gradient,
    non_differentiable=(1,),
    **_OPTIONS,
)
@_takes_compressed
def npu_nsa_compress_attention(
    call: _Packed,
    compress_block_size: int,
    compress_stride: int,
    topk_mask: Tensor | None,
    atten_mask: Tensor | None,
    actual_sel_seq_kvlen: list[int] | None,
) -> tuple[Tensor, ...]:
    """Attention over compressed keys, the blocks that it favours (those in `topk_mask` first), and its statistics."""
    ranking, batch = _Ranking(call, compress_block_size, compress_stride), call.operands.batch
    ends, sequences = actual_sel_seq_kvlen or [], runs(call.actual_seq_qlen or [], len(call.query), "actual_seq_qlen")
    require(len(ends) == len(sequences), f"actual_sel_seq_kvlen must have {len(sequences)} totals, but is {ends}")
    blocks = list(map(length, runs(ends, len(call.key), "actual_sel_seq_kvlen")))
    for strip in batch.strips(batch.heads):
        count = blocks[strip.sequence]
        forced = torch.zeros(1, count).bool() if topk_mask is None else _part_of("topk_mask", topk_mask, strip, count)
        discard = None if atten_mask is None else _part_of("atten_mask", atten_mask, strip, len(strip.slots))
        ranking.add(strip, forced, discard)
    statistics = (_copied(to_sequence_major(part, sequences)) for part in (ranking.maximum, ranking.total))
    return ranking.out, ranking.indices, *statistics


@operator(
    """npu::npu_nsa_compress_attention_infer(Tensor query, Tensor key, Tensor value, float scale_value, int head_num,
    int key_value_head_num, int select_block_size, int select_block_count, int page_block_size,
    int compress_block_size, int compress_stride, *, str layout='TND', Tensor? atten_mask=None,
    Tensor? block_table=None, Tensor? topk_mask=None, int[]? actual_seq_qlen=None, int[]? actual_cmp_seq_kvlen=None,
    int[]? actual_sel_seq_kvlen=None) -> (Tensor, Tensor)""",
    shape=_takes_paged_compressed(
        lambda call: (call.laid_out(call.operands.empty_out()), call.laid_out(_empty_indices(call)))
    ),
    **_OPTIONS,
)
@_takes_paged_compressed
def npu_nsa_compress_attention_infer(
    call: _Paged, compress_block_size: int, compress_stride: int
) -> tuple[Tensor, Tensor]:
    """Attention over paged compressed keys, and the blocks that it favours, after the first and the last two."""
    require_choice("layout", call.layout, "TND", "BSND")
    ranking = _Ranking(call, compress_block_size, compress_stride)
    for strip in call.operands.batch.strips():
        tokens = (len(strip.slots) - 1) * compress_stride + compress_block_size
        block = torch.arange(ceil_div(tokens, call.select_block_size))
        ranking.add(strip, ((block == 0) | (block >= len(block) - 2))[None])
    return call.laid_out(ranking.out), call.laid_out(ranking.indices)


def _selected(call: _Packed | _Paged, topk_indices: Tensor) -> Chosen:
    operands, batch = call.operands, call.operands.batch
    require_shape("topk_indices", topk_indices, len(operands.query), batch.key_heads, call.select_block_count)
    return Chosen(batch, operands.query, operands.read, topk_indices, call.select_block_size, call.scale_value)


def _round_softmax(dtype: torch.dtype, weights: Tensor) -> Tensor:
    """The training kernel normalises the weights, and rounds them, before it multiplies the values."""
    total = weights.sum(3, keepdim=True).clamp_(min=1)
    return (weights / total).to(dtype) * total


def _attend_selected(call: _Packed | _Paged, topk_indices: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    size, value_size, block = call.operands.query.shape[2], call.operands.value_size, call.select_block_size
    _SELECT_SIZES.check((size, value_size) == (192, 128) and block % 16 == 0, f"{size}, {value_size} and {block}")
    chosen = _selected(call, topk_indices)
    if isinstance(call, _Packed):
        chosen.round_weights = partial(_round_softmax, call.query.dtype)
    return chosen.forward(value_size)


def _select_gradient(arguments: Arguments, grads: tuple[Tensor, ...], outputs: tuple[Tensor, ...]) -> Arguments:
    saved = dict(zip(("attention_out", "softmax_max", "softmax_sum"), outputs))
    found = torch.ops.npu.npu_nsa_select_attention_grad(grads[0], **arguments, **saved)
    return dict(zip(("query", "key", "value"), found))


_CAUSAL_GRADIENT = (
    "As on the chip, the gradient drops keys that lie after their query, although the result counts them."
)


@operator(
    """npu::npu_nsa_select_attention(Tensor query, Tensor key, Tensor value, Tensor topk_indices, float scale_value,
    int head_num, int select_block_size, int select_block_count, *, Tensor? atten_mask=None,
    int[]? actual_seq_qlen=None, int[]? actual_seq_kvlen=None) -> (Tensor, Tensor, Tensor)""",
    shape=takes(_Packed)(_Packed.empty_outputs),
    gradient=_select_gradient,
    limits=_CAUSAL_GRADIENT,
    **_SELECT_OPTIONS,
)
@takes(_Packed)
def npu_nsa_select_attention(call: _Packed, topk_indices: Tensor) -> tuple[Tensor, ...]:
    """Attention over the blocks of keys in `topk_indices`, and the softmax's maximum and sum."""
    out, maximum, total = _attend_selected(call, topk_indices)
    return out, _copied(maximum[..., None]), _copied(total[..., None])


@operator(
    """npu::npu_nsa_select_attention_grad(Tensor grad, Tensor query, Tensor key, Tensor value, Tensor attention_out,
    Tensor softmax_max, Tensor softmax_sum, Tensor topk_indices, float scale_value, int head_num,
    int select_block_size, int select_block_count, *, Tensor? atten_mask=None, int[]? actual_seq_qlen=None,
    int[]? actual_seq_kvlen=None) -> (Tensor, Tensor, Tensor)""",
    shape=lambda query, key, value: (query, key, value),
    limits=_CAUSAL_GRADIENT,
    **_SELECT_OPTIONS,
)
@takes(_Packed)
def npu_nsa_select_attention_grad(
    call: _Packed, grad: Tensor, attention_out: Tensor, softmax_max: Tensor, softmax_sum: Tensor, topk_indices: Tensor
) -> tuple[Tensor, ...]:
    """The gradients of the query, the key and the value."""
    rows, value_size = call.query.shape[:2], call.operands.value_size
    for name, tensor in (("grad", grad), ("attention_out", attention_out)):
        require_shape(name, tensor, *rows, value_size)
    for name, tensor in (("softmax_max", softmax_max), ("softmax_sum", softmax_sum)):
        require_shape(name, tensor, *rows, COPIES)
    saved = attention_out, softmax_max[..., 0], softmax_sum[..., 0]
    # op-plugin always asks the gradient's kernel for sparse mode 2; the forward kernel masks only when given a mask.
    found = _selected(call, topk_indices).backward(grad, *saved, causal_from_start=True)
    return tuple(map(like, (call.query, call.key, call.value), found))


@operator(
    """npu::npu_nsa_select_attention_infer(Tensor query, Tensor key, Tensor value, Tensor topk_indices,
    float scale_value, int head_num, int key_value_head_num, int select_block_size, int select_block_count,
    int page_block_size, *, str layout='BSND', Tensor? atten_mask=None, Tensor? block_table=None,
    int[]? actual_seq_qlen=None, int[]? actual_seq_kvlen=None) -> Tensor""",
    shape=takes(_Paged)(lambda call: call.laid_out(call.operands.empty_out())),
    **_SELECT_OPTIONS,
)
@takes(_Paged)
def npu_nsa_select_attention_infer(call: _Paged, topk_indices: Tensor) -> Tensor:
    """Attention of each sequence's newest query over the blocks of paged keys in `topk_indices`, up to the first -1."""
    one_query = topk_indices.squeeze(1) if topk_indices.dim() == 4 else topk_indices
    return call.laid_out(_attend_selected(call, one_query)[0])
