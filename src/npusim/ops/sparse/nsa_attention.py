"""Native sparse attention: attention over compressed keys ranks blocks of keys, and a second attends over the best."""

import math
from collections.abc import Callable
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
from npusim.numerics.preconditions import has_values, require_choice, require_range, require_rank, require_shape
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
    proof="sample(npu_nsa_compress_attention_infer, compress_stride=<<8|16>>)",
)
_GROUP = limit(
    f"{_COMPRESS}.group",
    "needs the heads that share a key to divide 128",
    "Pad the query's heads.",
    source=DOCSTRINGS,
    proof="sample(npu_nsa_compress_attention_infer, query=f16(2, <<6|8>>, 16), head_num=<<6|8>>)",
)
_LAYOUT = limit(
    f"{_COMPRESS}_infer.layout",
    "takes `layout` TND or BSND",
    "Split the heads.",
    source=DOCSTRINGS,
    proof='sample(npu_nsa_compress_attention_infer, query=f16(2, <<1, 64|4, 16>>), layout=<<"BSH"|"TND">>)',
)
_SELECT_SIZES = limit(
    f"{_SELECT}.size",
    "takes keys of 192 and values of 128, in blocks of a multiple of 16",
    "Pad the heads with zeros.",
    source=DOCSTRINGS,
    proof="sample(npu_nsa_select_attention, value=f16(40, 1, <<64|128>>))",
)
_OPTIONS: dict[str, Any] = {"dtypes": {"query": HALVES}, "chips": FROM_A2, "source": DOCSTRINGS}
_SELECT_OPTIONS = _OPTIONS | {"dtypes": {"query": HALVES, "topk_indices": (torch.int32,)}}


@dataclass(kw_only=True)
class _Call:
    """Packed sequences for training or, with a `page_block_size`, one query for each paged sequence."""

    query: Tensor
    key: Tensor
    value: Tensor
    scale_value: float
    head_num: int
    select_block_size: int
    select_block_count: int
    actual_seq_kvlen: list[int] | None
    actual_seq_qlen: list[int] | None = None
    key_value_head_num: int = 0
    page_block_size: int | None = None
    layout: str = "TND"
    block_table: Tensor | None = None
    names = Batch.names

    def __post_init__(self) -> None:
        require_range("select_block_size", self.select_block_size, 1)
        require_range("select_block_count", self.select_block_count, 1)
        query, key, value, layouts = self.query, self.key, self.value, ("TND", "TND")
        if self.page_block_size is not None:
            require_choice("layout", self.layout, "BSH", "BSND", "TND")
            require_rank(f"In layout {self.layout}, query", query, len(self.layout))
            query = query[:, None] if self.layout == "TND" else _split_heads("query", query, self.head_num)
            key, value = (_split_heads(name, getattr(self, name), self.key_value_head_num) for name in ("key", "value"))
            require(query.shape[1] == 1, f"query must hold one token for each sequence, but holds {query.shape[1]}")
            wanted, layouts = (self.page_block_size, self.key_value_head_num), ("BSND", PAGED)
            require_shape("for this page_block_size and key_value_head_num, key", key, None, *wanted, None)
        lengths = self.actual_seq_qlen, self.actual_seq_kvlen
        self.batch = batch = Batch(query, key, *layouts, *lengths, block_table=self.block_table, names=self.names)
        self.queries = batch.by_query("for this head_num, query", query, self.head_num, None)
        keys = batch.by_key("key", key, None, query.shape[-1])
        self.read = reader((keys,), batch.by_key("value", value, batch.key_heads, None))
        self.value_size = value.shape[-1]
        check_same_dtype(_SAME_DTYPE, query, key, value)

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


@dataclass(kw_only=True)
class _Compressed(_Call):
    compress_block_size: int
    compress_stride: int
    names = Batch.names.replace("actual_seq_kvlen", "actual_cmp_seq_kvlen")

    def __post_init__(self) -> None:
        super().__post_init__()
        stride, window, block = self.compress_stride, self.compress_block_size, self.select_block_size
        found = f"compress_stride {stride}, compress_block_size {window} and select_block_size {block}"
        require(
            min(stride, window) > 0 and block % stride == window % stride == 0, f"{found}: the first must divide all"
        )
        _WINDOWS.check(stride % 16 == 0 and window <= block, found)
        _GROUP.check(128 % (self.batch.heads // self.batch.key_heads) == 0, f"{self.head_num} in query")

    def rank(self, blocks: dict[int, int], masks: Callable[[Strip], tuple[Tensor, Tensor | None]]) -> list[Tensor]:
        """The attention, the blocks that its weights favour, and its statistics.

        `blocks` counts those of each sequence that has queries and keys. `masks` marks, for each query of a strip, the
        blocks that come first and the keys that are left out.
        """
        batch, heads, count = self.batch, self.batch.key_heads, self.select_block_count
        fewest = min(blocks.values(), default=count)
        require(count <= fewest, f"select_block_count is {count}, but a sequence has only {fewest} blocks")
        out = batch.new(batch.heads, self.value_size, dtype=self.query.dtype)
        maximum, total = batch.new(batch.heads, 1, fill=LOWEST), batch.new(batch.heads, 1, fill=HIGHEST)
        indices = batch.new(heads, count, dtype=torch.int32)
        for strip in batch.strips(batch.heads):
            rows, (forced, discard), (key, value) = strip.rows, masks(strip), self.read(strip.slots)
            query, scoring = self.queries[rows], Scoring(self.scale_value, discard=discard)
            found = attend(grouped(query, heads), grouped(key, heads), grouped(value, heads), scoring)
            out[rows], maximum[rows], total[rows] = map(ungrouped, found)
            weights = softmax_weights(query, key, self.scale_value, maximum[rows, :, 0], total[rows, :, 0])
            weights = weights if discard is None else weights.masked_fill_(discard[0], 0)
            importance = self._by_block(weights, blocks[strip.sequence]).masked_fill_(forced, math.inf)
            indices[rows] = importance.argsort(dim=2, descending=True, stable=True)[..., :count].transpose(0, 1)
        return [out, indices, maximum, total]

    def _by_block(self, weights: Tensor, blocks: int) -> Tensor:
        """Block j sums the weights of the compressed keys `(j + 1) * per_block - a - b`, over a block and a window."""
        per_window = self.compress_block_size // self.compress_stride
        per_block = min(self.select_block_size // self.compress_stride, weights.shape[2] + per_window)
        padded = F.pad(weights, (per_window - 1, blocks * per_block + 1 - weights.shape[2]))
        return padded.unfold(2, per_window, 1).sum(3)[..., 1:].unflatten(2, (blocks, per_block)).sum(3)


def _copied(column: Tensor) -> Tensor:
    return column.expand(-1, -1, COPIES)


_takes_compressed = takes(_Compressed, actual_cmp_seq_kvlen="actual_seq_kvlen")


@_takes_compressed
def _compress_gradient(
    call: _Call, grads: tuple[Tensor, ...], outputs: tuple[Tensor, ...], atten_mask: Tensor | None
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
    shapes="actual_seq_qlen[B] actual_sel_seq_kvlen[B] topk_mask[_,_] atten_mask[_,_]",
    gradient=_compress_gradient,
    non_differentiable=(1,),
    **_OPTIONS,
)
@_takes_compressed
def npu_nsa_compress_attention(
    call: _Compressed, topk_mask: Tensor | None, atten_mask: Tensor | None, actual_sel_seq_kvlen: list[int] | None
) -> tuple[Tensor, ...]:
    """Attention over compressed keys, the blocks that it favours (those in `topk_mask` first), and its statistics."""
    require(actual_sel_seq_kvlen, "actual_sel_seq_kvlen must be given")
    sequences, blocks = call.batch.sequences(), {}
    for number, selected in enumerate(runs(actual_sel_seq_kvlen or [], call.key.shape[0], "actual_sel_seq_kvlen")):
        rows, keys = map(length, sequences[number])
        if rows and keys:
            blocks[number] = length(selected)
            for name, mask, width in (("topk_mask", topk_mask, blocks[number]), ("atten_mask", atten_mask, keys)):
                if mask is not None and (mask.shape[0] < rows or mask.shape[1] < width):
                    require(False, f"{name} must be at least [{rows}, {width}], but has shape {list(mask.shape)}")

    def masks(strip: Strip) -> tuple[Tensor, Tensor | None]:
        forced = torch.zeros(1) if topk_mask is None else topk_mask[strip.positions, : blocks[strip.sequence]]
        discard = None if atten_mask is None else atten_mask[None, None, strip.positions, : len(strip.slots)].bool()
        return forced.bool(), discard

    out, indices, *statistics = call.rank(blocks, masks)
    queries = [tokens for tokens, _ in sequences if has_values(out)]
    return out, indices, *(_copied(to_sequence_major(part, queries)) for part in statistics)


@operator(
    """npu::npu_nsa_compress_attention_infer(Tensor query, Tensor key, Tensor value, float scale_value, int head_num,
    int key_value_head_num, int select_block_size, int select_block_count, int page_block_size,
    int compress_block_size, int compress_stride, *, str layout='TND', Tensor? atten_mask=None,
    Tensor? block_table=None, Tensor? topk_mask=None, int[]? actual_seq_qlen=None, int[]? actual_cmp_seq_kvlen=None,
    int[]? actual_sel_seq_kvlen=None) -> (Tensor, Tensor)""",
    **_OPTIONS,
)
@takes(_Compressed, without=("actual_seq_qlen",), actual_cmp_seq_kvlen="actual_seq_kvlen")
def npu_nsa_compress_attention_infer(call: _Compressed) -> tuple[Tensor, Tensor]:
    """Attention over paged compressed keys, and the blocks that it favours, after the first and the last two."""
    _LAYOUT.check(call.layout != "BSH", call.layout)
    blocks = {
        number: ceil_div((keys - 1) * call.compress_stride + call.compress_block_size, call.select_block_size)
        for number, keys in enumerate(call.actual_seq_kvlen or [])
        if keys > 0
    }

    def masks(strip: Strip) -> tuple[Tensor, None]:
        block = torch.arange(blocks[strip.sequence])
        return (block == 0) | (block >= len(block) - 2), None

    out, indices, _, _ = call.rank(blocks, masks)
    return call.laid_out(out), call.laid_out(indices)


def _selected(call: _Call, topk_indices: Tensor) -> Chosen:
    wanted = call.queries.shape[0], call.batch.key_heads, call.select_block_count
    require_shape("for this select_block_count, topk_indices", topk_indices, *wanted)
    return Chosen(call.batch, call.queries, call.read, topk_indices, call.select_block_size, call.scale_value)


def _round_softmax(dtype: torch.dtype, weights: Tensor) -> Tensor:
    """The training kernel normalises the weights, and rounds them, before it multiplies the values."""
    total = weights.sum(3, keepdim=True).clamp_(min=1)
    return (weights / total).to(dtype) * total


def _attend_selected(call: _Call, topk_indices: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    sizes, block = (call.queries.shape[2], call.value_size), call.select_block_size
    _SELECT_SIZES.check(sizes == (192, 128) and block % 16 == 0, f"{sizes} in key and value, select_block_size {block}")
    chosen = _selected(call, topk_indices)
    if call.page_block_size is None:
        chosen.round_weights = partial(_round_softmax, call.query.dtype)
    return chosen.forward(call.value_size)


def _select_gradient(arguments: Arguments, grads: tuple[Tensor, ...], outputs: tuple[Tensor, ...]) -> Arguments:
    saved = dict(zip(("attention_out", "softmax_max", "softmax_sum"), outputs))
    found = torch.ops.npu.npu_nsa_select_attention_grad(grads[0], **arguments, **saved)
    return dict(zip(("query", "key", "value"), found))


_CAUSAL_GRADIENT = "As on the chip, the gradient drops keys after their query, although the result counts them."


@operator(
    """npu::npu_nsa_select_attention(Tensor query, Tensor key, Tensor value, Tensor topk_indices, float scale_value,
    int head_num, int select_block_size, int select_block_count, *, Tensor? atten_mask=None,
    int[]? actual_seq_qlen=None, int[]? actual_seq_kvlen=None) -> (Tensor, Tensor, Tensor)""",
    gradient=_select_gradient,
    limits=_CAUSAL_GRADIENT,
    **_SELECT_OPTIONS,
)
@takes(_Call)
def npu_nsa_select_attention(call: _Call, topk_indices: Tensor) -> tuple[Tensor, ...]:
    """Attention over the blocks of keys in `topk_indices`, and the softmax's maximum and sum."""
    out, maximum, total = _attend_selected(call, topk_indices)
    return out, _copied(maximum[..., None]), _copied(total[..., None])


@operator(
    """npu::npu_nsa_select_attention_grad(Tensor grad, Tensor query, Tensor key, Tensor value, Tensor attention_out,
    Tensor softmax_max, Tensor softmax_sum, Tensor topk_indices, float scale_value, int head_num,
    int select_block_size, int select_block_count, *, Tensor? atten_mask=None, int[]? actual_seq_qlen=None,
    int[]? actual_seq_kvlen=None) -> (Tensor, Tensor, Tensor)""",
    shapes="query[T,N,_] value[_,_,V] grad[T,N,V] attention_out[T,N,V] softmax_max[T,N,8] softmax_sum[T,N,8]",
    limits=_CAUSAL_GRADIENT,
    **_SELECT_OPTIONS,
)
@takes(_Call)
def npu_nsa_select_attention_grad(
    call: _Call, grad: Tensor, attention_out: Tensor, softmax_max: Tensor, softmax_sum: Tensor, topk_indices: Tensor
) -> tuple[Tensor, ...]:
    """The gradients of the query, the key and the value."""
    saved = attention_out, softmax_max[..., 0], softmax_sum[..., 0]
    # op-plugin always asks the gradient's kernel for sparse mode 2; the forward kernel masks only when given a mask.
    found = _selected(call, topk_indices).backward(grad, *saved, causal_from_start=True)
    return tuple(map(like, (call.query, call.key, call.value), found))


@operator(
    """npu::npu_nsa_select_attention_infer(Tensor query, Tensor key, Tensor value, Tensor topk_indices,
    float scale_value, int head_num, int key_value_head_num, int select_block_size, int select_block_count,
    int page_block_size, *, str layout='BSND', Tensor? atten_mask=None, Tensor? block_table=None,
    int[]? actual_seq_qlen=None, int[]? actual_seq_kvlen=None) -> Tensor""",
    **_SELECT_OPTIONS,
)
@takes(_Call, without=("actual_seq_qlen",))
def npu_nsa_select_attention_infer(call: _Call, topk_indices: Tensor) -> Tensor:
    """Attention of each sequence's newest query over the blocks of paged keys in `topk_indices`, up to the first -1."""
    one_query = topk_indices.squeeze(1) if topk_indices.dim() == 4 else topk_indices
    return call.laid_out(_attend_selected(call, one_query)[0])
