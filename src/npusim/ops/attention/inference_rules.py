"""What the chip asks of the inference operators' arguments."""

from npusim.ops.attention.inference_arguments import InferenceArguments
from npusim.ops.limits import check_bounds, check_same_dtype, limit, page, same_dtype
from npusim.rules.rule import Rule
from npusim.target.chips import A2_A3, BEFORE_950
from npusim.target.errors import TILING_FAILED
from npusim.target.releases import since

_NAME = "npu_fused_infer_attention_score"
_V2 = page(f"{_NAME}_v2")

SAME_DTYPE = same_dtype(_NAME, "query", "key", "value")
HEAD_SIZE = limit(
    f"{_NAME}.head_size",
    "takes heads of up to 512 elements",
    "Use smaller heads.",
    proof="""
        x = f16(1, 1, 4, <<528|512>>)
        torch_npu.npu_fused_infer_attention_score(x, x, x, input_layout="BNSD")
    """,
)
GROUP = limit(
    f"{_NAME}.group",
    "lets at most 64 query heads share a key head, outside MLA",
    "Repeat the key heads.",
    BEFORE_950,
    proof="""
        query, kv = f16(1, <<65|64>>, 1, 16), f16(1, 1, 4, 16)
        torch_npu.npu_fused_infer_attention_score(query, kv, kv, num_heads=<<65|64>>, num_key_value_heads=1,
            input_layout="BNSD")
    """,
)
BLOCK_SIZE = limit(
    f"{_NAME}.block_size",
    "takes blocks of a multiple of 16 tokens (32 for int8), and at most 1024",
    "Use blocks of 128 tokens.",
    BEFORE_950,
    proof="""
        query, cache = f16(1, 1, 64), f16(2, <<24|128>>, 64)
        torch_npu.npu_fused_infer_attention_score(query, cache, cache, block_table=i32([[1]]),
            block_size=<<24|128>>, actual_seq_lengths_kv=[4])
    """,
)
LATENT = limit(
    f"{_NAME}.mla",
    "takes `query_rope` with heads of 128, or with one key head of 512 and a power of two, to 128, of query heads",
    "Pad the query heads, or concatenate the rotary parts to query and key.",
    A2_A3,
    proof="""
        query, kv, rope = f16(1, <<3|4>>, 1, 512), f16(1, 1, 4, 512), f16(1, <<3|4>>, 1, 64)
        torch_npu.npu_fused_infer_attention_score(query, kv, kv, query_rope=rope, key_rope=f16(1, 1, 4, 64),
            num_heads=<<3|4>>, num_key_value_heads=1, input_layout="BNSD")
    """,
)
MASK_SHAPE = limit(
    f"{_NAME}.mask_shape",
    "takes a mask with a row for each query and no head dimension",
    "Pass a mask of [B, 1, Sq, Skv]: mask.expand(-1, -1, Sq, -1).",
    BEFORE_950,
    proof="""
        x, mask = f16(1, 2, 4, 16), bools(1, <<2|1>>, 4, 4)
        torch_npu.npu_fused_infer_attention_score(x, x, x, atten_mask=mask, num_heads=2, input_layout="BNSD")
    """,
)
COMPRESSED_MASK = limit(
    f"{_NAME}.compressed_mask",
    "needs a 2048 x 2048 mask in sparse modes 2, 3 and 4",
    "Pass torch.ones(2048, 2048, dtype=torch.bool).triu(1), whatever the lengths.",
    source=_V2,
    proof="""
        x, mask = f16(1, 1, 4, 16), torch.ones(<<4, 4|2048, 2048>>, dtype=torch.bool).triu(1).npu()
        torch_npu.npu_fused_infer_attention_score(x, x, x, atten_mask=mask, sparse_mode=3, input_layout="BNSD")
    """,
)
TOKEN_TOTAL = limit(
    f"{_NAME}.token_total",
    "needs the last of the query lengths to be the number of packed queries (queryT)",
    "Give the padding tokens a sequence of their own.",
    A2_A3,
    "vllm-project/vllm-ascend#6285",
    releases=since("8.3.RC1"),  # vllm-project/vllm-ascend#4518 is the earliest log
    status=TILING_FAILED,
    proof="""
        x, ends = f16(4, 1, 128), <<[3]|[3, 4]>>
        torch_npu.npu_fused_infer_attention_score(x, x, x, actual_seq_lengths=ends, actual_seq_lengths_kv=ends,
            input_layout="TND")
    """,
)
PACKED_HEAD_SIZE = Rule(
    f"{_NAME}.packed_head_size",
    f"In layout TND, some of `{_NAME}`'s kernels take only heads of 64, 128 or 192 (with values of 128)",
    "Pad the heads to one of these sizes, or use layout BSND.",
    "vllm-project/vllm-ascend#9632",
    A2_A3,
    severity="warning",
    proof="""
        x = f16(4, 1, <<80|128>>)
        torch_npu.npu_fused_infer_attention_score(x, x, x, actual_seq_lengths=[4], actual_seq_lengths_kv=[4],
            input_layout="TND")
    """,
)


def check(call: InferenceArguments, block_size: int | None) -> None:
    heads, size = call.q.shape[1], call.q.shape[3]
    if call.key.is_floating_point() and call.key.itemsize > 1:
        check_same_dtype(SAME_DTYPE, call.query, call.key, call.value)
    HEAD_SIZE.check(max(size, call.value_size) <= 512, f"{size} in query and {call.value_size} in value")
    if block_size is not None:
        BLOCK_SIZE.check(
            block_size % (32 if call.key.itemsize == 1 else 16) == 0 and block_size <= 1024, f"block_size {block_size}"
        )
    check_bounds("inference", vars(call) | {"call": call})
    if call.query_rope is not None:
        absorbed = size == 512 and call.key_heads == 1 and heads <= 128 and heads.bit_count() == 1
        LATENT.check(size == 128 or absorbed, f"{heads} query heads and {call.key_heads} key heads of {size}")
        return
    GROUP.check(heads <= 64 * call.key_heads, f"{heads} and {call.key_heads}")
    if call.packed and not call.paged and (size, call.value_size) not in ((64, 64), (128, 128), (192, 192), (192, 128)):
        PACKED_HEAD_SIZE.broken(f"in layout TND, the chip may refuse heads of {size} with values of {call.value_size}")
