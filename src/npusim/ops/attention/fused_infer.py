"""`npu_fused_infer_attention_score`, and the prompt and incremental operators that it unites."""

from typing import Any

import torch
from torch import Tensor

from npusim.numerics.dtypes import HALVES
from npusim.numerics.preconditions import require_choice
from npusim.ops.attention import masks
from npusim.ops.attention.arguments import NO_WORKSPACE, fill, workspace_like
from npusim.ops.attention.inference import Inference
from npusim.ops.registry import operator
from npusim.target.chips import A2_A3, FROM_A2, Family
from npusim.target.errors import require

_HIGH_PRECISION = 10  # added to the sparse mode of `npu_prompt_flash_attention`

_takes = Inference.taken()
_takes_v2 = Inference.taken(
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
)
_DTYPES = {"query": (*HALVES, torch.int8), "atten_mask": masks.DTYPES, "block_table": (torch.int32,)}
_V1: dict[str, Any] = {"dtypes": _DTYPES, "chips": FROM_A2, "hints": ("workspace",)}
_V2 = _V1 | {"dtypes": _DTYPES | {"query": (*HALVES, torch.int8, torch.float8_e4m3fn, torch.uint8)}}
_LIMITS = (
    "Every `inner_precise` computes in float32. A quantised query takes scales per tensor or token and head. Only "
    "scales read the quantisation modes, and only sparse modes 0 (with a mask) and 4 the token counts. One query for "
    "each sequence, unpacked and without rope, reads neither these, the query lengths nor `sparse_mode`."
)


def _score(call: Inference) -> tuple[Tensor, Tensor]:
    """Attention for prefill and decoding: paged, packed, latent or quantised, with each row's log-sum-exp."""
    return call.run()


def _score_into(call: Inference, out: list[Tensor]) -> tuple[Tensor, ...]:
    """The same, into `out=[attention_out, softmax_lse]`."""
    require(len(out) == 2, f"out must hold attention_out and softmax_lse, but has {len(out)} tensors")
    result, lse = call.run()
    return fill(out[0], result, "out[0]"), fill(out[1], lse, "out[1]") if call.softmax_lse_flag else out[1]


def _outputs(call: Inference) -> tuple[Tensor, Tensor]:
    """Unwritten tensors for the `.out` form."""
    return call.empty_outputs()


def _workspace(call: Inference) -> Tensor:
    """Scratch memory for the `.out` form."""
    return workspace_like(call.query)


operator(
    """npu::npu_fused_infer_attention_score(Tensor query, Tensor key, Tensor value, *, Tensor? pse_shift=None,
    Tensor? atten_mask=None, SymInt[]? actual_seq_lengths=None, SymInt[]? actual_seq_lengths_kv=None,
    Tensor? dequant_scale1=None, Tensor? quant_scale1=None, Tensor? dequant_scale2=None, Tensor? quant_scale2=None,
    Tensor? quant_offset2=None, Tensor? antiquant_scale=None, Tensor? antiquant_offset=None,
    Tensor? key_antiquant_scale=None, Tensor? key_antiquant_offset=None, Tensor? value_antiquant_scale=None,
    Tensor? value_antiquant_offset=None, Tensor? block_table=None, Tensor? query_padding_size=None,
    Tensor? kv_padding_size=None, Tensor? key_shared_prefix=None, Tensor? value_shared_prefix=None,
    SymInt[]? actual_shared_prefix_len=None, Tensor? query_rope=None, Tensor? key_rope=None,
    Tensor? key_rope_antiquant_scale=None, int num_heads=1, float scale=1.0, int pre_tokens=2147483647,
    int next_tokens=2147483647, str input_layout="BSH", int num_key_value_heads=0, int sparse_mode=0,
    int inner_precise=0, int block_size=0, int antiquant_mode=0, int key_antiquant_mode=0, int value_antiquant_mode=0,
    bool softmax_lse_flag=False) -> (Tensor, Tensor)""",
    limits=_LIMITS,
    **_V1,
)(_takes(_score))
operator(
    """npu::npu_fused_infer_attention_score.out(Tensor query, Tensor key, Tensor value, *, Tensor? pse_shift=None,
    Tensor? atten_mask=None, SymInt[]? actual_seq_lengths=None, SymInt[]? actual_seq_lengths_kv=None,
    Tensor? dequant_scale1=None, Tensor? quant_scale1=None, Tensor? dequant_scale2=None, Tensor? quant_scale2=None,
    Tensor? quant_offset2=None, Tensor? antiquant_scale=None, Tensor? antiquant_offset=None,
    Tensor? key_antiquant_scale=None, Tensor? key_antiquant_offset=None, Tensor? value_antiquant_scale=None,
    Tensor? value_antiquant_offset=None, Tensor? block_table=None, Tensor? query_padding_size=None,
    Tensor? kv_padding_size=None, Tensor? key_shared_prefix=None, Tensor? value_shared_prefix=None,
    SymInt[]? actual_shared_prefix_len=None, Tensor? query_rope=None, Tensor? key_rope=None,
    Tensor? key_rope_antiquant_scale=None, int num_heads=1, float scale=1.0, int pre_tokens=2147483647,
    int next_tokens=2147483647, str input_layout="BSH", int num_key_value_heads=0, int sparse_mode=0,
    int inner_precise=0, int block_size=0, int antiquant_mode=0, int key_antiquant_mode=0, int value_antiquant_mode=0,
    bool softmax_lse_flag=False, Tensor? workspace=None, Tensor[] out) -> (Tensor, Tensor)""",
    writes=("out",),
    **_V1,
)(_takes(_score_into))
operator(
    """npu::_npu_fused_infer_attention_score_infer_output(Tensor query, Tensor value, *, str input_layout="BSH",
    Tensor? quant_scale2=None, Tensor? block_table=None, int num_heads=1, int num_key_value_heads=0,
    bool softmax_lse_flag=False, Tensor? query_rope=None) -> (Tensor, Tensor)"""
)(_takes(_outputs))
operator(
    """npu::_npu_fused_infer_attention_score_get_max_workspace(Tensor query, Tensor key, Tensor value, *,
    Tensor? pse_shift=None, Tensor? atten_mask=None, SymInt[]? actual_seq_lengths=None,
    SymInt[]? actual_seq_lengths_kv=None, Tensor? dequant_scale1=None, Tensor? quant_scale1=None,
    Tensor? dequant_scale2=None, Tensor? quant_scale2=None, Tensor? quant_offset2=None, Tensor? antiquant_scale=None,
    Tensor? antiquant_offset=None, Tensor? key_antiquant_scale=None, Tensor? key_antiquant_offset=None,
    Tensor? value_antiquant_scale=None, Tensor? value_antiquant_offset=None, Tensor? block_table=None,
    Tensor? query_padding_size=None, Tensor? kv_padding_size=None, Tensor? key_shared_prefix=None,
    Tensor? value_shared_prefix=None, SymInt[]? actual_shared_prefix_len=None, Tensor? query_rope=None,
    Tensor? key_rope=None, Tensor? key_rope_antiquant_scale=None, int num_heads=1, float scale=1.0,
    int pre_tokens=2147483647, int next_tokens=2147483647, str input_layout="BSH", int num_key_value_heads=0,
    int sparse_mode=0, int inner_precise=0, int block_size=0, int antiquant_mode=0, int key_antiquant_mode=0,
    int value_antiquant_mode=0, bool softmax_lse_flag=False) -> Tensor""",
    limits=NO_WORKSPACE,
)(_takes(_workspace))
operator(
    """npu::npu_fused_infer_attention_score_v2(Tensor query, Tensor key, Tensor value, *, Tensor? query_rope=None,
    Tensor? key_rope=None, Tensor? pse_shift=None, Tensor? atten_mask=None, SymInt[]? actual_seq_qlen=None,
    SymInt[]? actual_seq_kvlen=None, Tensor? block_table=None, Tensor? dequant_scale_query=None,
    Tensor? dequant_scale_key=None, Tensor? dequant_offset_key=None, Tensor? dequant_scale_value=None,
    Tensor? dequant_offset_value=None, Tensor? dequant_scale_key_rope=None, Tensor? quant_scale_out=None,
    Tensor? quant_offset_out=None, Tensor? quant_scale_p=None, Tensor? learnable_sink=None, int num_query_heads=1,
    int num_key_value_heads=0, float softmax_scale=1.0, int pre_tokens=2147483647, int next_tokens=2147483647,
    str input_layout="BSH", int sparse_mode=0, int block_size=0, int query_quant_mode=0, int key_quant_mode=0,
    int value_quant_mode=0, int inner_precise=0, bool return_softmax_lse=False, int? query_dtype=None,
    int? key_dtype=None, int? value_dtype=None, int? query_rope_dtype=None, int? key_rope_dtype=None,
    int? key_shared_prefix_dtype=None, int? value_shared_prefix_dtype=None, int? dequant_scale_query_dtype=None,
    int? dequant_scale_key_dtype=None, int? dequant_scale_value_dtype=None, int? dequant_scale_key_rope_dtype=None,
    int? out_dtype=None) -> (Tensor, Tensor)""",
    limits=_LIMITS,
    **_V2,
)(_takes_v2(_score))
operator(
    """npu::npu_fused_infer_attention_score_v2.out(Tensor query, Tensor key, Tensor value, *, Tensor? query_rope=None,
    Tensor? key_rope=None, Tensor? pse_shift=None, Tensor? atten_mask=None, SymInt[]? actual_seq_qlen=None,
    SymInt[]? actual_seq_kvlen=None, Tensor? block_table=None, Tensor? dequant_scale_query=None,
    Tensor? dequant_scale_key=None, Tensor? dequant_offset_key=None, Tensor? dequant_scale_value=None,
    Tensor? dequant_offset_value=None, Tensor? dequant_scale_key_rope=None, Tensor? quant_scale_out=None,
    Tensor? quant_offset_out=None, Tensor? quant_scale_p=None, Tensor? learnable_sink=None, int num_query_heads=1,
    int num_key_value_heads=0, float softmax_scale=1.0, int pre_tokens=2147483647, int next_tokens=2147483647,
    str input_layout="BSH", int sparse_mode=0, int block_size=0, int query_quant_mode=0, int key_quant_mode=0,
    int value_quant_mode=0, int inner_precise=0, bool return_softmax_lse=False, int? query_dtype=None,
    int? key_dtype=None, int? value_dtype=None, int? query_rope_dtype=None, int? key_rope_dtype=None,
    int? key_shared_prefix_dtype=None, int? value_shared_prefix_dtype=None, int? dequant_scale_query_dtype=None,
    int? dequant_scale_key_dtype=None, int? dequant_scale_value_dtype=None, int? dequant_scale_key_rope_dtype=None,
    int? out_dtype=None, Tensor? workspace=None, Tensor[] out) -> (Tensor, Tensor)""",
    writes=("out",),
    **_V2,
)(_takes_v2(_score_into))
operator(
    """npu::_npu_fused_infer_attention_score_v2_infer_output(Tensor query, Tensor value, *, int? query_dtype=None,
    int? value_dtype=None, str input_layout="BSH", Tensor? quant_scale_out=None, Tensor? block_table=None,
    int num_query_heads=1, int num_key_value_heads=0, bool return_softmax_lse=False, Tensor? query_rope=None,
    int? out_dtype=None) -> (Tensor, Tensor)"""
)(_takes_v2(_outputs))
operator(
    """npu::_npu_fused_infer_attention_score_v2_get_max_workspace(Tensor query, Tensor key, Tensor value, *,
    Tensor? query_rope=None, Tensor? key_rope=None, Tensor? pse_shift=None, Tensor? atten_mask=None,
    SymInt[]? actual_seq_qlen=None, SymInt[]? actual_seq_kvlen=None, Tensor? block_table=None,
    Tensor? dequant_scale_query=None, Tensor? dequant_scale_key=None, Tensor? dequant_offset_key=None,
    Tensor? dequant_scale_value=None, Tensor? dequant_offset_value=None, Tensor? dequant_scale_key_rope=None,
    Tensor? quant_scale_out=None, Tensor? quant_offset_out=None, Tensor? quant_scale_p=None,
    Tensor? learnable_sink=None, int num_query_heads=1, int num_key_value_heads=0, float softmax_scale=1.0,
    int pre_tokens=2147483647, int next_tokens=2147483647, str input_layout="BSH", int sparse_mode=0, int block_size=0,
    int query_quant_mode=0, int key_quant_mode=0, int value_quant_mode=0, int inner_precise=0,
    bool return_softmax_lse=False, int? query_dtype=None, int? key_dtype=None, int? value_dtype=None,
    int? query_rope_dtype=None, int? key_rope_dtype=None, int? key_shared_prefix_dtype=None,
    int? value_shared_prefix_dtype=None, int? dequant_scale_query_dtype=None, int? dequant_scale_key_dtype=None,
    int? dequant_scale_value_dtype=None, int? dequant_scale_key_rope_dtype=None, int? out_dtype=None) -> Tensor""",
    limits=NO_WORKSPACE,
)(_takes_v2(_workspace))


@operator(
    """npu::npu_prompt_flash_attention(Tensor query, Tensor key, Tensor value, *, Tensor? padding_mask=None,
    Tensor? atten_mask=None, Tensor? pse_shift=None, int[]? actual_seq_lengths=None, Tensor? deq_scale1=None,
    Tensor? quant_scale1=None, Tensor? deq_scale2=None, Tensor? quant_scale2=None, Tensor? quant_offset2=None,
    int num_heads=1, float scale_value=1.0, int pre_tokens=2147483647, int next_tokens=0, str input_layout="BSH",
    int num_key_value_heads=0, int[]? actual_seq_lengths_kv=None, int sparse_mode=0) -> Tensor""",
    dtypes={name: _DTYPES[name] for name in ("query", "atten_mask")},
    chips=(Family.P310, *A2_A3),
    limits="It computes in float32, also where the chip's fast mode uses float16.",
)
@Inference.taken(scale_value="scale", deq_scale1="dequant_scale1", deq_scale2="dequant_scale2")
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
    dtypes=_DTYPES | {"query": HALVES},
    chips=(Family.P310, *A2_A3),
    limits="It computes in float32, also where the chip's fast mode uses float16.",
)
@Inference.taken(scale_value="scale", actual_seq_lengths="actual_seq_lengths_kv")
def npu_incre_flash_attention(call: Inference) -> Tensor:
    """Attention for one query of each sequence. `actual_seq_lengths` counts the keys."""
    require_choice("input_layout", call.input_layout, "BSH", "BNSD", "BSND")
    require(call.q.shape[2] == 1, f"query must have one token for each sequence, but is {list(call.query.shape)}")
    return call.run()[0]
