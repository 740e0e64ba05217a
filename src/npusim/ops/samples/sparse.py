"""Samples of sparse attention and its indexers."""

from typing import Any

import torch
from torch import Tensor

from npusim.ops.samples import Calls, call, floats, int8s, integers, listed, samples, scales

_PACKED = {"actual_seq_qlen": [1, 3], "actual_seq_kvlen": [16, 40]}


def _wide(*shape: int) -> Tensor:
    return scales(*shape) * 8


def _paged(key_lengths: str, layout: str) -> dict[str, Any]:
    """Three packed queries, over two sequences in three pages of 16."""
    lengths = {"actual_seq_lengths_query": listed([1, 3]), key_lengths: listed([20, 7])}
    return lengths | {"block_table": listed([[2, 0], [1, 0]]), "layout_query": "TND", layout: "PA_BSND"}


def _ropes(queries: tuple[int, ...], keys: tuple[int, ...]) -> dict[str, Tensor]:
    return {"query_rope": floats(*queries, 64), "key_rope": floats(*keys, 64)}


@samples("npu_block_sparse_attention")
def _blocks() -> Calls:
    lengths = {"actual_seq_lengths": [2, 3], "actual_seq_lengths_kv": [4, 3]}
    mask = torch.ones(2, 2, 2, 1, dtype=torch.int8)
    yield call(floats(5, 2, 64), floats(7, 1, 64), floats(7, 1, 64), mask, [2, 128], **lengths, softmax_lse_flag=1)
    tensors, layouts = (floats(2, 2, 3, 64) for _ in range(3)), {"q_input_layout": "BNSD", "kv_input_layout": "BNSD"}
    yield call(*tensors, mask, [2, 128], **layouts, num_key_value_heads=2, scale_value=0.1)


@samples("npu_block_sparse_attention_backward")
def _blocks_backward() -> Calls:
    query, key, mask = floats(5, 2, 128), floats(7, 1, 128), torch.ones(2, 2, 1, 1, dtype=torch.int8)
    yield call(query, query, key, key, query, _wide(5, 2, 1), mask, [4, 128], [2, 3], [4, 3], "TND", "TND", 1, 0.1)


@samples("npu_sparse_flash_attention")
def _flash() -> Calls:
    key, ropes = floats(2, 5, 1, 512), _ropes((2, 3, 2), (2, 5, 1))
    operands = floats(2, 3, 2, 512), key, key, integers(2, 3, 1, 2, high=3), 0.05
    yield call(*operands, **ropes, attention_mode=2, return_softmax_lse=True)
    pages, options = floats(3, 16, 1, 512), _ropes((3, 2), (3, 16, 1)) | _paged("actual_seq_lengths_kv", "layout_kv")
    yield call(floats(3, 2, 512), pages, pages, integers(3, 1, 2, high=3), 0.05, **options, attention_mode=2)


@samples("npu_sparse_flash_attention_grad")
def _flash_grad() -> Calls:
    query, key, statistics = floats(3, 2, 512), floats(7, 1, 512), _wide(1, 3, 2)
    operands = query, key, key, integers(3, 1, 2, high=2), query, query, statistics, statistics, 0.05, 1
    yield call(*operands, floats(3, 2, 64), floats(7, 1, 64), listed([1, 3]), listed([3, 7]), "TND")


@samples("npu_kv_quant_sparse_flash_attention", chip="950")
def _quantised_flash() -> Calls:
    parts = int8s(3, 16, 1, 512), floats(3, 16, 1, 64), scales(3, 16, 1, 4)
    pages, options = (
        torch.cat([part.view(torch.int8) for part in parts], 3),
        _paged("actual_seq_lengths_kv", "layout_kv"),
    )
    operands = floats(3, 2, 576), pages, pages, integers(3, 1, 2, high=5), 0.05, 2, 2
    yield call(*operands, **options, attention_mode=2, sinks=scales(2))


@samples("npu_lightning_indexer")
def _indexer() -> Calls:
    yield call(floats(2, 3, 8, 128), floats(2, 5, 1, 128), floats(2, 3, 8), sparse_count=4, return_value=True)
    options = _paged("actual_seq_lengths_key", "layout_key")
    yield call(floats(3, 8, 128), floats(3, 16, 1, 128), scales(3, 8), **options, sparse_count=4, sparse_mode=0)


@samples("npu_lightning_indexer_grad")
def _indexer_grad() -> Calls:
    operands = floats(3, 8, 128), floats(7, 1, 128), floats(3, 1, 2), integers(3, 1, 2, high=2), floats(3, 8)
    yield call(*operands, listed([1, 3]), listed([3, 7]), "TND")


@samples("npu_quant_lightning_indexer")
def _quantised_indexer() -> Calls:
    factors, options = (floats(3, 8), floats(3, 8), floats(3, 16, 1)), _paged("actual_seq_lengths_key", "layout_key")
    yield call(int8s(3, 8, 128), int8s(3, 16, 1, 128), *factors, 0, 0, **options, sparse_count=4)


def _index_operands() -> tuple[Tensor, ...]:
    return floats(3, 8, 128) / 8, floats(7, 1, 128) / 8, floats(3, 8)


_INDEX_LENGTHS = {"actual_seq_qlen": [1, 3], "actual_seq_klen": [3, 7], "layout": "TND"}


@samples("npu_dense_lightning_indexer_softmax_lse")
def _index_statistics() -> Calls:
    yield call(*_index_operands(), **_INDEX_LENGTHS)
    yield call(*(part[None] for part in _index_operands()))


@samples("npu_dense_lightning_indexer_grad_kl_loss")
def _dense_loss() -> Calls:
    operands = floats(3, 32, 128), floats(7, 32, 128), *_index_operands()
    statistics = _wide(32, 3, 1), _wide(32, 3, 1), _wide(1, 3), _wide(1, 3)
    yield call(*operands, *statistics, 0.05, **_ropes((3, 32), (7, 32)), **_INDEX_LENGTHS)


@samples("npu_sparse_lightning_indexer_grad_kl_loss")
def _sparse_loss() -> Calls:
    indices = torch.nn.functional.pad(integers(3, 1, 2, high=2), (0, 1022), value=-1)
    operands = floats(3, 32, 512), floats(7, 1, 512), *_index_operands(), indices
    yield call(*operands, _wide(1, 3, 32), _wide(1, 3, 32), 0.05, **_ropes((3, 32), (7, 1)), **_INDEX_LENGTHS)


@samples("npu_nsa_compress")
def _compress() -> Calls:
    yield call(floats(40, 2, 16), floats(16, 2), 16, 16, actual_seq_len=[5, 40])


@samples("npu_nsa_compress_grad")
def _compress_grad() -> Calls:
    yield call(floats(2, 2, 16), floats(40, 2, 16), floats(16, 2), 16, 16, actual_seq_len=[5, 40])


@samples("npu_nsa_compress_infer.cache")
def _compress_infer() -> Calls:
    options = {"block_table": listed([[1], [0]]), "actual_seq_len": [32, 5], "cache": floats(3, 2, 16)}
    yield call(floats(2, 64, 2, 16), floats(16, 2), listed([2, 0]), 16, 16, 64, **options)


@samples("npu_nsa_compress_attention")
def _compress_attention() -> Calls:
    lengths = {"actual_seq_qlen": [1, 3], "actual_cmp_seq_kvlen": [8, 20], "actual_sel_seq_kvlen": [2, 5]}
    masks = {"topk_mask": torch.eye(2, 3).bool(), "atten_mask": torch.ones(2, 12).triu(6).bool()}
    yield call(floats(3, 4, 16), floats(20, 2, 16), floats(20, 2, 8), 0.3, 4, 32, 16, 64, 2, **masks, **lengths)


@samples("npu_nsa_compress_attention_infer")
def _compress_attention_infer() -> Calls:
    operands = floats(2, 4, 16), floats(3, 16, 32), floats(3, 16, 16), 0.3, 4, 2, 64, 2, 16, 32, 16
    yield call(*operands, block_table=listed([[2, 0], [1, 0]]), actual_cmp_seq_kvlen=[20, 7])


def _selected() -> tuple[Tensor, ...]:
    return floats(3, 2, 192), floats(40, 1, 192), floats(40, 1, 128)


@samples("npu_nsa_select_attention")
def _select() -> Calls:
    yield call(*_selected(), listed([[[0]], [[1]], [[0]]]), 0.05, 2, 16, 1, **_PACKED)


@samples("npu_nsa_select_attention_grad")
def _select_grad() -> Calls:
    out, statistics = floats(3, 2, 128), _wide(3, 2, 8)
    yield call(out, *_selected(), out, statistics, statistics, listed([[[0]]] * 3), 0.05, 2, 16, 1, **_PACKED)


@samples("npu_nsa_select_attention_infer")
def _select_infer() -> Calls:
    settings = listed([[[1]], [[0]]]), 0.05, 2, 1, 16, 1, 64
    options = {"block_table": listed([[1], [0]]), "actual_seq_kvlen": [20, 7]}
    yield call(floats(2, 1, 2, 192), floats(2, 64, 1, 192), floats(2, 64, 1, 128), *settings, **options)
    yield call(floats(2, 1, 384), floats(2, 64, 192), floats(2, 64, 128), *settings, **options, layout="BSH")
