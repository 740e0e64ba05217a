"""Limits of `npu_fused_infer_attention_score` and its relatives."""

import functools

import torch
from torch import Tensor

from npusim.ops.attention import antiquant, masks
from npusim.ops.attention.inference_arguments import InferenceArguments as Call
from npusim.ops.limits import bound, page
from npusim.rules.proof import Proof
from npusim.target.chips import A2_A3
from npusim.target.errors import TILING_FAILED
from npusim.target.releases import before, since

_NAME = "npu_fused_infer_attention_score"
_CALL = f"torch_npu.{_NAME}"
_BNSD = "input_layout='BNSD'"
_TND = "input_layout='TND', actual_seq_lengths=[4]"
_PAGED = "block_table=i32(1, 2), actual_seq_lengths_kv=[4]"
_V2 = page(f"{_NAME}_v2")

_bound = functools.partial(bound, chips=A2_A3, record="inference")


@_bound(
    f"{_NAME}.key_total",
    "in layout TND without pages needs keyT and valueT to equal the last element of the keys' lengths",
    "Slice key and value to the tokens in use.",
    source="vllm-project/vllm-ascend#5397",
    releases=since("8.5.0"),
    status=TILING_FAILED,
    proof=f"q, k = f16(4, 1, 128), f16(8, 1, 128); {_CALL}(q, k, k, {_TND}, actual_seq_lengths_kv=[<<5|8>>])",
)
def _keys_are_all_used(call: Call, key: Tensor, actual_seq_lengths_kv: list[int]) -> bool:
    return call.paged or call.input_layout != "TND" or max(actual_seq_lengths_kv) == len(key)


@_bound(
    f"{_NAME}.packed_pages",
    "before CANN 8.3.RC1 does not support Page Attention when the layout is TND, outside MLA",
    "Use _npu_paged_attention_splitfuse, or CANN 8.3.RC1 or later.",
    source="vllm-project/vllm-ascend#4373",
    releases=before("8.3.RC1"),
    severity="warning",
    proof=Proof(
        f"k = f16(1, 128, 128); {_CALL}(f16(4, 1, 128), k, k, {_TND}, {_PAGED}, block_size=128)",
        cann="<<8.2.RC1|8.3.RC1>>",
    ),
)
def _pages_are_unpacked(call: Call, input_layout: str) -> bool:
    return not (call.packed and call.paged) or call.query_rope is not None


@_bound(
    f"{_NAME}.packed_heads_of_256",
    "before CANN 8.5.0 takes no heads above 192 in layout TND, outside MLA",
    "Use layout BSND, or CANN 8.5.0 or later.",
    source="vllm-project/vllm-ascend#4020",
    releases=before("8.5.0"),
    status=TILING_FAILED,
    proof=f"x = f16(4, 1, <<256|128>>); {_CALL}(x, x, x, {_TND}, actual_seq_lengths_kv=[4])",
)
def _packed_heads_are_narrow(call: Call, query: Tensor) -> bool:
    return not call.packed or call.query_rope is not None or query.shape[-1] <= 192


@_bound(
    f"{_NAME}.counts",
    "takes up to 256 heads and 65536 sequences (4096 if packed), and for one query up to 262144 unpaged keys",
    "Split the call.",
    proof=f"n = <<257|256>>; x = f16(1, n, 2, 16); {_CALL}(x, x, x, num_heads=n, {_BNSD})",
)
def _counts_fit(call: Call, query: Tensor, key: Tensor) -> bool:
    sequences = len(call.actual_seq_lengths or ()) if call.packed else len(call.q)
    keys = key.shape[call.layout.index("S") - len(call.layout)] if call.decoding and not call.paged else 0
    return call.num_heads <= 256 and sequences <= (4096 if call.packed else 65536) and keys <= 262144


@_bound(
    f"{_NAME}.value_size",
    "takes values no wider than the keys",
    "Pad query and key to the value's head size.",
    proof=f"x = f16(1, 1, 2, 32); {_CALL}(x, x, f16(1, 1, 2, <<64|32>>), {_BNSD})",
)
def _values_are_narrow(call: Call, key: Tensor, value: Tensor) -> bool:
    return call.value_size <= call.q.shape[3]


@_bound(
    f"{_NAME}.alignment",
    "needs heads of a multiple of 16 elements (32 with int8) for several queries, or with `pse_shift`",
    "Pad the heads with zeros, and keep the scale.",
    doubtful=True,
    proof=f"x = f16(1, 1, 2, <<40|48>>); {_CALL}(x, x, x, {_BNSD})",
)
def _heads_are_aligned(call: Call, query: Tensor, key: Tensor) -> bool:
    if call.packed or (call.decoding and call.pse_shift is None):
        return True
    return call.q.shape[3] % (32 if key.dtype == torch.int8 and not call.decoding else 16) == 0


@_bound(
    f"{_NAME}.rope",
    "needs `query_rope` and `key_rope` with heads of 64, in the dtype of a floating query",
    "Pad the rotary parts to 64, and cast them.",
    proof=f"x, r = f16(1, 1, 2, 128), f16(1, 1, 2, <<32|64>>); {_CALL}(x, x, x, query_rope=r, key_rope=r, {_BNSD})",
)
def _rope_fits(call: Call, query: Tensor, query_rope: Tensor | None, key_rope: Tensor) -> bool:
    if query_rope is None:
        return True
    dtypes_fit = call.query_kind is not None or query_rope.dtype == key_rope.dtype == query.dtype
    return dtypes_fit and query_rope.numel() * call.q.shape[3] == 64 * query.numel()


@_bound(
    f"{_NAME}.mla_options",
    "with `query_rope` takes no `pse_shift`, left padding or output scale, and for heads of 512 no sparse mode 1 or 2",
    "Concatenate the rotary parts to query and key.",
    proof=f"""
        x, r = f16(1, 1, 2, 128), f16(1, 1, 2, 64)
        {_CALL}(x, x, x, query_rope=r, key_rope=r, pse_shift=<<f16(1, 1, 2, 2)|None>>, {_BNSD})
    """,
)
def _latent_call_is_plain(call: Call, pse_shift: Tensor | None, quant_scale2: Tensor | None, sparse_mode: int) -> bool:
    extras = pse_shift, quant_scale2, call.query_padding_size, call.kv_padding_size
    mode_fits = call.q.shape[3] != 512 or sparse_mode not in (masks.ALL, masks.LEFT_UP)
    return call.query_rope is None or (mode_fits and all(extra is None for extra in extras))


@_bound(
    f"{_NAME}.packed_options",
    "in a packed layout takes no `pse_shift`, and no int8 query outside MLA",
    "Use layout BNSD.",
    proof=f"""
        x, pse = f16(4, 1, 128), <<f16(1, 1, 4, 4)|None>>
        {_CALL}(x, x, x, {_TND}, actual_seq_lengths_kv=[4], pse_shift=pse)
    """,
)
def _packed_call_is_plain(call: Call, query: Tensor, pse_shift: Tensor | None) -> bool:
    return not call.packed or (pse_shift is None and (query.dtype != torch.int8 or call.query_rope is not None))


@_bound(
    f"{_NAME}.pse_dtype",
    "needs `pse_shift` in the dtype of the query, or in float16 for int8",
    "Cast pse_shift.",
    proof=f"x = f16(1, 1, 2, 16); {_CALL}(x, x, x, pse_shift=<<f32|f16>>(1, 1, 2, 2), {_BNSD})",
)
def _pse_matches(query: Tensor, pse_shift: Tensor | None) -> bool:
    return pse_shift is None or pse_shift.dtype == (torch.float16 if query.dtype == torch.int8 else query.dtype)


@_bound(
    f"{_NAME}.cache_layout",
    "takes a cache of [blocks, heads, tokens, size] only in layouts BNSD and TND, and others up to 65535 wide",
    "View the cache as [blocks, tokens, heads * size], or use layout BNSD.",
    proof=f"""
        k = f16(2, 1, 128, 16)
        {_CALL}(f16(1, 1, 1, 16), k, k, {_PAGED}, block_size=128, input_layout="<<BSND|BNSD>>")
    """,
)
def _cache_layout_fits(call: Call, key: Tensor, input_layout: str) -> bool:
    if not call.paged or call.query_rope is not None:
        return True
    return key.shape[2] <= 65535 if key.dim() == 3 else key.dim() != 4 or call.layout not in ("BSH", "BSND")


@_bound(
    f"{_NAME}.unpacked_blocks",
    "outside MLA and packed layouts takes blocks of up to 512 tokens, and for several queries a multiple of 128",
    "Use blocks of 128 tokens.",
    doubtful=True,
    proof=f"n = <<64|128>>; k = f16(2, n, 16); {_CALL}(f16(1, 2, 16), k, k, {_PAGED}, block_size=n)",
)
def _blocks_fit(call: Call, block_size: int) -> bool:
    if not call.paged or call.packed or call.query_rope is not None:
        return True
    return block_size <= 512 and (call.decoding or block_size % 128 == 0)


@_bound(
    f"{_NAME}.paged_mask",
    "with pages and one query needs `atten_mask` and `pse_shift` as wide as the block table's tokens",
    "Pad them to block_table.shape[1] * block_size.",
    proof=f"""
        k, mask = f16(2, 128, 16), bools(1, 1, 1, <<128|256>>)
        {_CALL}(f16(1, 1, 16), k, k, {_PAGED}, block_size=128, atten_mask=mask)
    """,
)
def _terms_cover_table(
    call: Call, atten_mask: Tensor | None, pse_shift: Tensor | None, block_table: Tensor | None, block_size: int
) -> bool:
    if block_table is None or not call.decoding:
        return True
    terms = pse_shift, atten_mask if call.sparse_mode <= masks.ALL else None
    return all(term is None or term.shape[-1] >= block_table.shape[1] * block_size for term in terms)


@_bound(
    f"{_NAME}.int8_query",
    "outside MLA takes an int8 query neither with pages nor with one token for each sequence",
    "Keep the query in float16, and quantise only the cache.",
    proof=f"""
        q, k, scales = i8(1, 1, <<1|2>>, 32), i8(1, 1, 2, 32), ("dequant_scale1", "quant_scale1", "dequant_scale2")
        {_CALL}(q, k, k, **dict.fromkeys(scales, f32(1)), {_BNSD})
    """,
)
def _int8_query_prefills(call: Call, query: Tensor) -> bool:
    return query.dtype != torch.int8 or call.query_rope is not None or not (call.paged or call.decoding)


@_bound(
    f"{_NAME}.int4_cache",
    "takes int4 keys only with heads of a multiple of 64, and with no pages, left padding or output scale",
    "Quantise the cache to int8.",
    proof=f"""
        n = <<32|64>>
        k = i32(1, 1, 2, n // 8)
        {_CALL}(f16(1, 1, 1, n), k, k, key_antiquant_scale=f16(1, n), value_antiquant_scale=f16(1, n), {_BNSD})
    """,
)
def _int4_cache_is_plain(call: Call, key: Tensor) -> bool:
    extras = call.block_table, call.kv_padding_size, call.quant_scale2
    return key.dtype != torch.int32 or (call.q.shape[3] % 64 == 0 and all(extra is None for extra in extras))


@_bound(
    f"{_NAME}.output_scale",
    "needs the output's scale in float32, or in bfloat16 for a bfloat16 query, and its offset like it",
    "Cast both to float32, in one shape.",
    proof=f"x = f16(1, 1, 2, 32); {_CALL}(x, x, x, quant_scale2=<<f16|f32>>(1), {_BNSD})",
)
def _output_scale_fits(query: Tensor, quant_scale2: Tensor | None, quant_offset2: Tensor | None) -> bool:
    if quant_scale2 is None:
        return True
    offset = quant_scale2 if quant_offset2 is None else quant_offset2
    is_listed = quant_scale2.dtype == torch.float32 or quant_scale2.dtype == query.dtype == torch.bfloat16
    return is_listed and (offset.dtype, offset.shape) == (quant_scale2.dtype, quant_scale2.shape)


_INT8_CACHE = f"k = i8(1, 1, 2, 32); {_CALL}(f16(1, 1, 1, 32), k, k, {_BNSD}"


@_bound(
    f"{_NAME}.cache_scale_dtype",
    "needs a quantised cache's scales in float32 if they go by token, and otherwise in the dtype of the query",
    "Cast the scales and offsets.",
    source=_V2,
    proof=f"{_INT8_CACHE}, antiquant_scale=<<f32|f16>>(2, 32))",
)
def _cache_scales_fit(
    call: Call, query: Tensor, antiquant_scale: Tensor | None, key_antiquant_scale: Tensor | None
) -> bool:
    scales = [(key_antiquant_scale, call.key_antiquant_mode), (call.value_antiquant_scale, call.value_antiquant_mode)]
    return call.query_kind is not None or all(
        scale is None or scale.dtype == (query.dtype if mode in (antiquant.CHANNEL, antiquant.HEAD) else torch.float32)
        for scale, mode in ([(antiquant_scale, call.antiquant_mode)] if key_antiquant_scale is None else scales)
    )


@_bound(
    f"{_NAME}.cache_scale_modes",
    "needs one quantisation mode for keys and values, or for one query 0 and 1; several queries take only 0 or 1",
    "Quantise keys and values alike, by channel or by token.",
    source=_V2,
    proof=f"""
        scales = {{"key_antiquant_scale": f32(1, 1, 2), "value_antiquant_scale": <<f16(1, 32)|f32(1, 1, 2)>>}}
        {_INT8_CACHE}, **scales, key_antiquant_mode=1, value_antiquant_mode=<<0|1>>)
    """,
)
def _modes_agree(call: Call, key_antiquant_mode: int, value_antiquant_mode: int) -> bool:
    modes = key_antiquant_mode, value_antiquant_mode
    if call.key_antiquant_scale is None:
        return True
    if call.q.shape[2] > 1 and not call.packed:
        return modes in ((0, 0), (1, 1))
    return modes[0] == modes[1] or modes == (0, 1)


@_bound(
    f"{_NAME}.sink",
    "takes `learnable_sink` only in a packed layout, with values of up to 128 and nothing quantised",
    "Pack the batch as TND.",
    source=_V2,
    doubtful=True,
    proof=f"x = f16(1, 1, 2, 64); {_CALL}_v2(x, x, x, learnable_sink=<<f16(1)|None>>, {_BNSD})",
)
def _sink_is_served(call: Call, learnable_sink: Tensor | None, input_layout: str, value: Tensor) -> bool:
    is_plain = call.kinds["value"] is None and call.quant_scale2 is None
    return learnable_sink is None or (call.packed and call.value_size <= 128 and is_plain)


@_bound(
    f"{_NAME}.first_packed_heads",
    "in layout TND says that queryD and keyD must be 192 before CANN 8.2.RC1",
    "Use layout BSND, or a later release of CANN.",
    source="vllm-project/vllm-ascend#8045",
    releases=before("8.2.RC1"),
    status=TILING_FAILED,
    proof=f"x = f16(4, 1, <<128|192>>); {_CALL}(x, x, x, {_TND}, actual_seq_lengths_kv=[4])",
)
def _has_heads_of_192(call: Call, query: Tensor) -> bool:
    return not call.packed or call.paged or call.query_rope is not None or query.shape[-1] == 192


@_bound(
    f"{_NAME}.first_latent_heads",
    "in MLA with heads of 512 takes only 32, 64 or 128 query heads for each key head before CANN 8.2.RC1",
    "Split the heads over fewer ranks, or use a later release of CANN.",
    source="vllm-project/vllm-ascend#933",
    releases=before("8.2.RC1"),
    status=TILING_FAILED,
    proof=f"""
        n, x, r = <<16|32>>, f16(1, 1, 2, 512), f16(1, 1, 2, 64)
        {_CALL}(f16(1, n, 1, 512), x, x, query_rope=f16(1, n, 1, 64), key_rope=r, num_heads=n, num_key_value_heads=1,
            {_BNSD})
    """,
)
def _has_many_latent_heads(call: Call) -> bool:
    _, heads, _, size = call.q.shape
    return call.query_rope is None or size != 512 or heads // call.key_heads in (32, 64, 128)


@_bound(
    f"{_NAME}.wide_head_blocks",
    "in layout TND with heads of 256 is reported to refuse blocks of under 128 tokens",
    "Use blocks of 128 tokens.",
    source="InternLM/lmdeploy#4723",
    severity="warning",
    proof=f"n = <<64|128>>; k = f16(2, n, 256); {_CALL}(f16(4, 1, 256), k, k, {_TND}, {_PAGED}, block_size=n)",
)
def _wide_heads_have_long_blocks(call: Call, query: Tensor, block_size: int) -> bool:
    return not (call.packed and call.paged) or query.shape[-1] != 256 or block_size >= 128
