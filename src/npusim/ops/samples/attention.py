"""Samples of attention for training and for inference."""

from typing import Any

import torch
from torch import Tensor

from npusim.numerics.quant.number_formats import HIFLOAT8, encode
from npusim.ops.samples import Calls, call, floats, int8s, integers, listed, samples, scales

_SCORE = "npu_fused_infer_attention_score"
_HIFLOAT8_CODE = 290


def _batch(queries: int = 3, size: int = 16) -> tuple[Tensor, ...]:
    """BNSD, with four query heads, two key heads and five keys."""
    return floats(2, 4, queries, size), floats(2, 2, 5, size), floats(2, 2, 5, size)


def _packed(size: int = 16) -> tuple[Tensor, ...]:
    """TND, with sequences that end at queries 2 and 5 and at keys 3 and 7."""
    return floats(5, 4, size), floats(7, 2, size), floats(7, 2, size)


def _mask(*shape: int) -> Tensor:
    return torch.ones(shape, dtype=torch.bool).triu(1)


def _ends(as_tensors: bool = False) -> dict[str, Any]:
    ends = {"actual_seq_qlen": [2, 5], "actual_seq_kvlen": [3, 7]}
    return {name: torch.tensor(values) for name, values in ends.items()} if as_tensors else ends


def _saved(out: tuple[int, ...], copies: int = 8) -> dict[str, Tensor]:
    statistics = {name: scales(*out[:-1], copies) for name in ("softmax_max", "softmax_sum")}
    return {"attention_in": floats(*out), **statistics}


@samples("npu_fusion_attention", "npu_fusion_attention_v2", "npu_fusion_attention_v3")
def _fusion() -> Calls:
    yield call(*_batch(), 4, "BNSD", pse=floats(1, 4, 3, 5), atten_mask=_mask(3, 5), sink=scales(4), scale=0.25)
    yield call(floats(3, 2, 32), floats(5, 2, 16), floats(5, 2, 8), 2, "SBH")


@samples("npu_fusion_attention")
def _fusion_modes() -> Calls:
    kept = integers(32, high=256, dtype=torch.uint8)
    yield call(*_packed(), 4, "TND", atten_mask=_mask(3, 4), keep_prob=0.5, dropout_mask=kept, seed=1, **_ends())
    yield call(*_batch(), 4, "BNSD", atten_mask=_mask(3072, 2048), sparse_mode=6, prefix=[2, 4])


@samples("npu_fusion_attention_v2")
def _fusion_v2_modes() -> Calls:
    ropes = {"query_rope": floats(5, 4, 8), "key_rope": floats(7, 2, 8)}
    yield call(*_packed(), 4, "TND", pse=scales(4), pse_type=2, q_start_idx=[1], kv_start_idx=[0], **ropes, **_ends())


@samples("npu_fusion_attention_v3", "_npu_fusion_attention_v3_get_max_workspace")
def _fusion_v3_modes() -> Calls:
    yield call(*_packed(), 4, "TND", keep_prob=0.5, softmax_layout="TND", **_ends(as_tensors=True))


@samples("npu_fusion_attention_v3.out")
def _fusion_into() -> Calls:
    out = [floats(5, 4, 16), scales(5, 4, 8), scales(5, 4, 8), floats(0), *(torch.tensor([0]) for _ in range(2))]
    yield call(*_packed(), 4, "TND", out=[tensor.to("npu") for tensor in out], **_ends(as_tensors=True))


@samples("_npu_fusion_attention_v3_infer_output")
def _fusion_outputs() -> Calls:
    yield call(*_packed(), 4, "TND")


@samples("_npu_fusion_attention_grad_v3_infer_output", unwritten=True)
def _fusion_gradient_outputs() -> Calls:
    yield call(*_batch(), floats(1, 4, 3, 5), scales(4))


@samples("npu_fusion_attention_grad", "npu_fusion_attention_grad_v2", "npu_fusion_attention_grad_v3")
def _fusion_gradient() -> Calls:
    terms = {"pse": floats(1, 4, 3, 5), "atten_mask": _mask(3, 5), "sink": scales(4)}
    yield call(*_batch(), floats(2, 4, 3, 16), 4, "BNSD", **terms, **_saved((2, 4, 3, 16)))


@samples("npu_fusion_attention_grad_v2")
def _fusion_gradient_v2() -> Calls:
    options = {"query_rope": floats(5, 4, 8), "key_rope": floats(7, 2, 8), "keep_prob": 0.5, "seed": 1, "numels": 72}
    yield call(*_packed(), floats(5, 4, 16), 4, "TND", **options, **_saved((5, 4, 16)), **_ends())


def _gradient_v3() -> dict[str, Any]:
    dropout = {"keep_prob": 0.5, "seed": torch.tensor([1]), "offset": torch.tensor([0])}
    return dropout | _saved((5, 4, 16)) | _ends(as_tensors=True)


@samples("npu_fusion_attention_grad_v3", "_npu_fusion_attention_grad_v3_get_max_workspace")
def _fusion_gradient_v3() -> Calls:
    yield call(*_packed(), floats(5, 4, 16), 4, "TND", **_gradient_v3())


@samples("npu_fusion_attention_grad_v3.out")
def _fusion_gradient_into() -> Calls:
    yield call(*_packed(), floats(5, 4, 16), 4, "TND", out=[*_packed(), floats(0), scales(0)], **_gradient_v3())


def _pages(dtype: torch.dtype = torch.float16, size: int = 16, heads: int = 2) -> tuple[Tensor, dict[str, Any]]:
    """A cache, and the arguments for two sequences in it."""
    table = {"block_table": listed([[2, 0], [1, -1]]), "block_size": 32, "num_key_value_heads": heads}
    return int8s(3, 32, heads * size).to(dtype), table


_HEADS = {"num_heads": 4, "num_key_value_heads": 2, "input_layout": "BNSD"}
_HEADS_V2 = {"num_query_heads": 4, "num_key_value_heads": 2, "input_layout": "BNSD"}


@samples(_SCORE, f"_{_SCORE}_get_max_workspace")
def _score() -> Calls:
    lengths = {"actual_seq_lengths": [2, 1], "actual_seq_lengths_kv": [4, 3]}
    paddings = {"query_padding_size": torch.tensor([1]), "kv_padding_size": torch.tensor([1])}
    terms = {"pse_shift": floats(1, 4, 3, 5), "atten_mask": _mask(2, 1, 3, 5), "softmax_lse_flag": True}
    yield call(*_batch(), **lengths, **paddings, **terms, **_HEADS)


@samples(_SCORE)
def _quantised_score() -> Calls:
    cache, paging = _pages(torch.int8)
    factors = {f"{name}_antiquant_{part}": scales(3, 32) for name in ("key", "value") for part in ("scale", "offset")}
    modes = {"key_antiquant_mode": 4, "value_antiquant_mode": 4, "actual_seq_lengths_kv": [40, 3], "num_heads": 4}
    yield call(floats(2, 1, 64), cache, cache, **paging, **factors, **modes)
    query, key, value = _batch(size=32)
    prefix = {"key_shared_prefix": int8s(1, 2, 4, 32), "value_shared_prefix": int8s(1, 2, 4, 32)}
    factors = {"antiquant_scale": floats(2, 64), "antiquant_offset": floats(2, 64), "quant_scale2": scales(128)}
    yield call(query, key.char(), value.char(), actual_shared_prefix_len=[3], **prefix, **factors, **_HEADS)


@samples(f"{_SCORE}_v2", f"_{_SCORE}_v2_get_max_workspace")
def _score_v2() -> Calls:
    options = {"atten_mask": _mask(2048, 2048), "sparse_mode": 4, "pre_tokens": 2, "learnable_sink": floats(4)}
    yield call(*_packed(64), **options, **_ends(), **_HEADS_V2 | {"input_layout": "TND"})


@samples(f"{_SCORE}_v2")
def _score_v2_modes() -> Calls:
    (cache, paging), (ropes, _) = _pages(torch.int8, 512, 1), _pages(torch.bfloat16, 64, 1)
    factors = {"dequant_scale_query": scales(2, 1, 4), "dequant_scale_key": scales(1), "dequant_scale_value": scales(1)}
    options = {"query_rope": floats(2, 1, 256, dtype=torch.bfloat16), "key_rope": ropes, "actual_seq_kvlen": [40, 3]}
    yield call(int8s(2, 1, 2048), cache, cache, num_query_heads=4, query_quant_mode=3, **paging, **factors, **options)
    factors = {"quant_scale_out": scales(4, 16), "quant_offset_out": scales(4, 16)}
    yield call(*_batch(), atten_mask=_mask(2, 3, 3), sparse_mode=9, return_softmax_lse=True, **factors, **_HEADS_V2)


@samples(f"{_SCORE}.out")
def _score_into() -> Calls:
    yield call(*_batch(), softmax_lse_flag=True, out=[floats(2, 4, 3, 16), scales(2, 4, 3, 1)], **_HEADS)


@samples(f"{_SCORE}_v2.out")
def _score_v2_into() -> Calls:
    yield call(*_batch(1), actual_seq_kvlen=[5, 2], out=[floats(2, 4, 1, 16), floats(1)], **_HEADS_V2)


@samples(f"_{_SCORE}_infer_output", unwritten=True)
def _score_outputs() -> Calls:
    yield call(*_batch()[::2], softmax_lse_flag=True, quant_scale2=scales(1), **_HEADS)


@samples(f"_{_SCORE}_v2_infer_output", unwritten=True)
def _score_v2_outputs() -> Calls:
    yield call(floats(2, 4, 1, 16), _pages()[0], block_table=listed([[0], [1]]), **_HEADS_V2)


@samples("npu_prompt_flash_attention")
def _prompt() -> Calls:
    yield call(*_batch(), atten_mask=_mask(3, 5), pse_shift=floats(2, 4, 3, 5), actual_seq_lengths=[3, 2], **_HEADS)
    stages = {name: scales(1) for name in ("deq_scale1", "quant_scale1", "deq_scale2", "quant_scale2", "quant_offset2")}
    yield call(*(tensor.char() for tensor in _batch()), **stages, **_HEADS)


@samples("npu_incre_flash_attention")
def _incremental() -> Calls:
    yield call(*_batch(1), atten_mask=_mask(2, 5), actual_seq_lengths=[4], kv_padding_size=torch.tensor([1]), **_HEADS)
    cache, paging = _pages(torch.int8)
    yield call(
        floats(2, 1, 64), cache, cache, num_heads=4, actual_seq_lengths=[40, 3], antiquant_scale=floats(2), **paging
    )


@samples("npu_attention_update")
def _update() -> Calls:
    for update_type in (0, 1):
        yield call([scales(3), scales(3)], [floats(3, 8), floats(3, 8)], update_type)


@samples("npu_ring_attention_update")
def _ring_update() -> Calls:
    def parts(out: tuple[int, ...], rows: tuple[int, ...]) -> list[Tensor]:
        return [tensor for _ in range(2) for tensor in (floats(*out), scales(*rows, 8), scales(*rows, 8))]

    yield call(*parts((3, 2, 32), (2, 4, 3)))
    yield call(*parts((5, 4, 16), (5, 4)), actual_seq_qlen=torch.tensor([0, 2, 5]), input_layout="TND")


def _edges() -> list[Tensor]:
    return [floats(1, 1, rows, 128, 32) for rows in (16, 16, 16, 128, 128)]


@samples("npu_fused_floyd_attention")
def _floyd() -> Calls:
    yield call(*_edges(), atten_mask=floats(1, 1, 16, 1, 128) > 1, scale_value=0.1)


@samples("npu_fused_floyd_attention_backward")
def _floyd_gradient() -> Calls:
    yield call(_edges()[0], *_edges(), *_saved((1, 1, 16, 128, 32)).values(), scale_value=0.1)


def _hifloat8() -> tuple[list[Tensor], list[Tensor]]:
    """Query, key, value and the output's gradient, and their scales."""
    tensors = [encode(tensor.float(), HIFLOAT8) for tensor in (*_batch(), floats(2, 4, 3, 16))]
    return tensors, [scales(*tensor.shape[:2], 1, 1) for tensor in tensors]


@samples("npu_quant_fusion_attention", chip="950")
def _quantised_fusion() -> Calls:
    tensors, factors = _hifloat8()
    named = dict(zip(("d_scale_q", "d_scale_k", "d_scale_v"), factors))
    yield call(*tensors[:3], 4, "BNSD", p_scale=scales(1), query_dtype=_HIFLOAT8_CODE, **named)


@samples("npu_quant_fusion_attention_backward", chip="950")
def _quantised_fusion_gradient() -> Calls:
    (tensors, factors), saved = _hifloat8(), _saved((2, 4, 3, 16), copies=1)
    yield call(*tensors, 4, "BNSD", *factors, ds_scale=scales(1), query_dtype=_HIFLOAT8_CODE, **saved)
