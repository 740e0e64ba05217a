"""`npu_fused_infer_attention_score`, and the prompt and incremental operators that it unites."""

from typing import Any

import torch
from torch import Tensor

from npusim.numerics.dtypes import HALVES
from npusim.numerics.preconditions import require_choice
from npusim.ops.attention import masks
from npusim.ops.attention.arguments import NO_WORKSPACE, fill, workspace_like
from npusim.ops.attention.inference import Inference
from npusim.ops.bodies import takes
from npusim.ops.limits import page
from npusim.ops.registry import operator
from npusim.target.chips import A2_A3, FROM_A2, Family
from npusim.target.errors import require

_NAME = "npu_fused_infer_attention_score"
_HIGH_PRECISION = 10  # added to the sparse mode of `npu_prompt_flash_attention`


def _optional(kind: str, names: str) -> str:
    return ", ".join(f"{kind}? {name}=None" for name in names.split())


def _tensors(names: str) -> str:
    return _optional("Tensor", names)


_INPUTS = "Tensor query, Tensor key, Tensor value, *"
_BAND = 'int pre_tokens=2147483647, int next_tokens=2147483647, str input_layout="BSH"'
_STAGES = _tensors("dequant_scale1 quant_scale1 dequant_scale2 quant_scale2 quant_offset2")
_V1 = f"""{_INPUTS}, {_tensors("pse_shift atten_mask")},
    {_optional("SymInt[]", "actual_seq_lengths actual_seq_lengths_kv")}, {_STAGES},
    {_tensors("antiquant_scale antiquant_offset key_antiquant_scale key_antiquant_offset value_antiquant_scale")},
    {_tensors("value_antiquant_offset block_table query_padding_size kv_padding_size key_shared_prefix")},
    Tensor? value_shared_prefix=None, SymInt[]? actual_shared_prefix_len=None,
    {_tensors("query_rope key_rope key_rope_antiquant_scale")}, int num_heads=1, float scale=1.0, {_BAND},
    int num_key_value_heads=0, int sparse_mode=0, int inner_precise=0, int block_size=0, int antiquant_mode=0,
    int key_antiquant_mode=0, int value_antiquant_mode=0, bool softmax_lse_flag=False"""
_V1_SHAPES = """Tensor query, Tensor value, *, str input_layout="BSH", Tensor? quant_scale2=None,
    Tensor? block_table=None, int num_heads=1, int num_key_value_heads=0, bool softmax_lse_flag=False,
    Tensor? query_rope=None"""
_V2 = f"""{_INPUTS}, {_tensors("query_rope key_rope pse_shift atten_mask")},
    {_optional("SymInt[]", "actual_seq_qlen actual_seq_kvlen")},
    {_tensors("block_table dequant_scale_query dequant_scale_key dequant_offset_key dequant_scale_value")},
    {_tensors("dequant_offset_value dequant_scale_key_rope quant_scale_out quant_offset_out quant_scale_p")},
    Tensor? learnable_sink=None, int num_query_heads=1, int num_key_value_heads=0, float softmax_scale=1.0, {_BAND},
    int sparse_mode=0, int block_size=0, int query_quant_mode=0, int key_quant_mode=0, int value_quant_mode=0,
    int inner_precise=0, bool return_softmax_lse=False,
    {_optional("int", "query_dtype key_dtype value_dtype query_rope_dtype key_rope_dtype key_shared_prefix_dtype")},
    {_optional("int", "value_shared_prefix_dtype dequant_scale_query_dtype dequant_scale_key_dtype")},
    {_optional("int", "dequant_scale_value_dtype dequant_scale_key_rope_dtype out_dtype")}"""
_V2_SHAPES = """Tensor query, Tensor value, *, int? query_dtype=None, int? value_dtype=None, str input_layout="BSH",
    Tensor? quant_scale_out=None, Tensor? block_table=None, int num_query_heads=1, int num_key_value_heads=0,
    bool return_softmax_lse=False, Tensor? query_rope=None, int? out_dtype=None"""

_takes = takes(
    Inference,
    actual_seq_qlen="actual_seq_lengths",
    actual_seq_kvlen="actual_seq_lengths_kv",
    dequant_scale_key="key_antiquant_scale",
    dequant_offset_key="key_antiquant_offset",
    dequant_scale_value="value_antiquant_scale",
    dequant_offset_value="value_antiquant_offset",
    quant_scale_out="quant_scale2",
    quant_offset_out="quant_offset2",
    num_query_heads="num_heads",
    softmax_scale="scale",
    key_quant_mode="key_antiquant_mode",
    value_quant_mode="value_antiquant_mode",
    return_softmax_lse="softmax_lse_flag",
    scale_value="scale",
    deq_scale1="dequant_scale1",
    deq_scale2="dequant_scale2",
)
_DTYPES = {"query": (*HALVES, torch.int8), "atten_mask": masks.DTYPES, "block_table": (torch.int32,)}
_DTYPES_V2 = _DTYPES | {"query": (*HALVES, torch.int8, torch.float8_e4m3fn, torch.uint8)}
# Upstream documents the first as unused. Mode 6 implies the dtype of its scales.
_HINTS = ("key_rope_antiquant_scale", "workspace", "dequant_scale_key_dtype", "dequant_scale_value_dtype")
_PRECISION = "Every `inner_precise` computes in float32. A quantised query takes scales per tensor or token and head."


@_takes
def _score(call: Inference) -> tuple[Tensor, Tensor]:
    """Attention for prefill and decoding: paged, packed, latent or quantised, with each row's log-sum-exp."""
    return call.run()


@_takes
def _score_into(call: Inference, out: list[Tensor]) -> tuple[Tensor, ...]:
    """The same, into `out=[attention_out, softmax_lse]`."""
    require(len(out) == 2, f"out must hold attention_out and softmax_lse, but has {len(out)} tensors")
    result, lse = call.run()
    return fill(out[0], result, "attention_out"), fill(out[1], lse, "softmax_lse") if call.softmax_lse_flag else out[1]


@_takes
def _outputs(call: Inference) -> tuple[Tensor, Tensor]:
    """Unwritten tensors for the `.out` form."""
    return call.empty_outputs()


@_takes
def _workspace(call: Inference) -> Tensor:
    """Scratch memory for the `.out` form."""
    return workspace_like(call.query)


def _declare(name: str, arguments: str, shapes: str, dtypes: dict[str, Any]) -> None:
    options: dict[str, Any] = {"dtypes": dtypes, "chips": FROM_A2, "hints": _HINTS, "source": page(name)}
    pair = "(Tensor, Tensor)"
    operator(f"npu::{name}({arguments}) -> {pair}", shape=_outputs, limits=_PRECISION, **options)(_score)
    into = f"npu::{name}.out({arguments}, Tensor? workspace=None, Tensor[] out) -> {pair}"
    operator(into, shape=lambda out: tuple(out), writes=("out",), **options)(_score_into)
    operator(f"npu::_{name}_infer_output({shapes}) -> {pair}")(_outputs)
    operator(f"npu::_{name}_get_max_workspace({arguments}) -> Tensor", hints=_HINTS, limits=NO_WORKSPACE)(_workspace)


_declare(_NAME, _V1, _V1_SHAPES, _DTYPES)
_declare(f"{_NAME}_v2", _V2, _V2_SHAPES, _DTYPES_V2)


@_takes
def _output(call: Inference) -> Tensor:
    return call.empty_outputs()[0]


@operator(
    """npu::npu_prompt_flash_attention(Tensor query, Tensor key, Tensor value, *, Tensor? padding_mask=None,
    Tensor? atten_mask=None, Tensor? pse_shift=None, int[]? actual_seq_lengths=None, Tensor? deq_scale1=None,
    Tensor? quant_scale1=None, Tensor? deq_scale2=None, Tensor? quant_scale2=None, Tensor? quant_offset2=None,
    int num_heads=1, float scale_value=1.0, int pre_tokens=2147483647, int next_tokens=0, str input_layout="BSH",
    int num_key_value_heads=0, int[]? actual_seq_lengths_kv=None, int sparse_mode=0) -> Tensor""",
    shape=_output,
    dtypes={name: _DTYPES[name] for name in ("query", "atten_mask")},
    chips=(Family.P310, *A2_A3),
    limits="It computes in float32, also where the chip's fast mode uses float16.",
)
@_takes
def npu_prompt_flash_attention(call: Inference) -> Tensor:
    """Attention for prefill."""
    if call.sparse_mode >= _HIGH_PRECISION:
        call.sparse_mode -= _HIGH_PRECISION
    require_choice("sparse_mode", call.sparse_mode, *range(masks.BAND + 1))
    return call.run()[0]


@operator(
    """npu::npu_incre_flash_attention(Tensor query, Tensor key, Tensor value, *, Tensor? padding_mask=None,
    Tensor? atten_mask=None, Tensor? pse_shift=None, SymInt[]? actual_seq_lengths=None, Tensor? antiquant_scale=None,
    Tensor? antiquant_offset=None, Tensor? block_table=None, Tensor? dequant_scale1=None, Tensor? quant_scale1=None,
    Tensor? dequant_scale2=None, Tensor? quant_scale2=None, Tensor? quant_offset2=None, Tensor? kv_padding_size=None,
    int num_heads=1, float scale_value=1.0, str input_layout="BSH", int num_key_value_heads=0, int block_size=0,
    int inner_precise=1) -> Tensor""",
    shape=_output,
    dtypes=_DTYPES | {"query": HALVES},
    chips=(Family.P310, *A2_A3),
    limits="It computes in float32, also where the chip's fast mode uses float16.",
)
@_takes
def npu_incre_flash_attention(call: Inference) -> Tensor:
    """Attention for one query of each sequence. `actual_seq_lengths` counts the keys."""
    require_choice("input_layout", call.input_layout, "BSH", "BNSD", "BSND")
    require(call.q.shape[2] == 1, f"query must have one token for each sequence, but is {list(call.query.shape)}")
    call.actual_seq_lengths_kv = call.actual_seq_lengths
    return call.run()[0]
