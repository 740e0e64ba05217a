"""Defects in the kernels behind the fused operators of inference."""

from torch import Tensor

from npusim.ops.defects import defect
from npusim.rules.proof import Proof
from npusim.target.chips import FROM_A2, Family
from npusim.target.releases import since

_SCORE = "npu::npu_fused_infer_attention_score npu::npu_fused_infer_attention_score.out"


def _decodes_from_pages(query: Tensor, input_layout: str, block_table: Tensor | None) -> bool:
    layout = input_layout.partition("_")[0]
    return block_table is not None and layout.startswith("B") and query.shape[layout.index("S")] == 1


@defect(
    "npu_fused_infer_attention_score.long_mask",
    "paged decoding with a mask of [1, 1, 1, S] gives wrong results, in silence, once more than 512 keys are seen",
    "Give the lengths in actual_seq_lengths_kv, or the mask as a pse_shift of [1, N, 1, S].",
    "vllm-project/vllm-ascend#15503",
    operators=_SCORE,
    proof="""
        cache, table = bf16(8, 128, 128), i32([list(range(8))])
        torch_npu.npu_fused_infer_attention_score(
            bf16(1, 1, 128), cache, cache, <<atten_mask=bools(1, 1, 1, 1024)|pse_shift=bf16(1, 2, 1, 1024)>>,
            actual_seq_lengths_kv=[1024], block_table=table, block_size=128, num_heads=2)
    """,
)
def _masks_many_keys(
    query: Tensor, input_layout: str, block_table: Tensor | None, atten_mask: Tensor | None, sparse_mode: int
) -> bool:
    is_one_row = atten_mask is not None and atten_mask.shape[:-1] == (1, 1, 1) and atten_mask.shape[-1] > 512
    return is_one_row and not sparse_mode and _decodes_from_pages(query, input_layout, block_table)


@defect(
    "npu_fused_infer_attention_score.shared_bias",
    "paged decoding gives wrong results, in silence, if several heads share one head of `pse_shift`",
    "Pass pse_shift.expand(-1, num_heads, -1, -1).contiguous().",
    "vllm-project/vllm-ascend#15503",
    operators=_SCORE,
    proof="""
        torch_npu.npu_fused_infer_attention_score(
            bf16(1, 1, 128), bf16(1, 128, 128), bf16(1, 128, 128), pse_shift=bf16(1, <<1|2>>, 1, 128),
            actual_seq_lengths_kv=[128], block_table=i32(1, 1), block_size=128, num_heads=2)
    """,
)
def _shares_a_bias(
    query: Tensor, input_layout: str, block_table: Tensor | None, pse_shift: Tensor | None, num_heads: int
) -> bool:
    is_shared = pse_shift is not None and pse_shift.shape[1:2] == (1,) and num_heads > 1
    return is_shared and _decodes_from_pages(query, input_layout, block_table)


@defect(
    "npu_fused_infer_attention_score.strided_keys",
    "newer kernels refuse a `key`, `value` or `key_rope` without pages that is not contiguous",
    "Call .contiguous() on them.",
    "sgl-project/sglang#34936",
    FROM_A2,
    operators=_SCORE,
    releases=since("9.1.0"),
    proof=Proof(
        """
            keys = f16(1, 1, 4, 256)[..., :128]<<|.contiguous()>>
            torch_npu.npu_fused_infer_attention_score(f16(1, 1, 4, 128), keys, keys, input_layout="BNSD")
        """,
        cann="9.1.0",
    ),
)
def _has_strided_keys(key: Tensor, value: Tensor, key_rope: Tensor | None, block_table: Tensor | None) -> bool:
    return block_table is None and not all(each is None or each.is_contiguous() for each in (key, value, key_rope))


@defect(
    "npu_moe_gating_top_k_softmax.many_tokens",
    "routing more than 1024 tokens at once gives wrong results, in silence",
    "Split the tokens into pieces of 1024.",
    "vllm-project/vllm-ascend#11391",
    (Family.P310,),
    operators="npu::npu_moe_gating_top_k_softmax",
    proof="torch_npu.npu_moe_gating_top_k_softmax(f16(<<2048|1024>>, 64), k=8)",
)
def _routes_many_tokens(x: Tensor) -> bool:
    return x.shape[:-1].numel() > 1024


@defect(
    "npu_add_rms_norm_dynamic_quant.second_output",
    "y2 without `smooth_scale2` is refused (EZ1001: Input tensor's shape should be same with output's shape)",
    "Pass output_mask=[True, False].",
    "vllm-project/vllm-ascend#9334",
    (Family.A5,),
    operators="npu::npu_add_rms_norm_dynamic_quant",
    proof="x = f16(2, 32); torch_npu.npu_add_rms_norm_dynamic_quant(x, x, f16(32), output_mask=[True, <<True|False>>])",
)
def _asks_for_an_unsmoothed_second(smooth_scale2: Tensor | None, output_mask: list[bool] | None) -> bool:
    return smooth_scale2 is None and list(output_mask or ())[1:] == [True]


@defect(
    "_npu_flash_attention_unpad.device_lengths",
    "the kernel crashes if `seq_len` is on the device",
    "Keep seq_len on the CPU.",
    "vllm-project/vllm-ascend#6448",
    operators="atb::_npu_flash_attention_unpad",
    proof="x = f16(8, 2, 64); torch_npu._npu_flash_attention_unpad(x, x, x, i32([8])<<|.cpu()>>, 0.1, 2, 2, x + 0)",
)
def _has_lengths_on_the_device(seq_len: Tensor) -> bool:
    return not seq_len.is_cpu
