"""Operators and arguments that came with a release of CANN."""

from torch import Tensor

from npusim.ops.limits import bound
from npusim.ops.matmul.grouped_rules import is_tiled
from npusim.rules.proof import Proof
from npusim.target.chips import A2_A3, ALL_CHIPS, BEFORE_950, ONLY_950
from npusim.target.errors import Code
from npusim.target.releases import before

_WRAPPERS = "op-plugin:op_plugin/ops/opapi"
_FUSION = "torch_npu.npu_fusion_attention(x, x, x, 2, 'TND', actual_seq_qlen=[4], actual_seq_kvlen=[4]"
_FUSIONS = "npu_fusion_attention_v2 npu_fusion_attention_v3"


def _upgrade(release: str) -> str:
    return f"Do without it, or use CANN {release} or later (--cann {release})."


@bound(
    "npu_fusion_attention.softmax_layout",
    "takes `softmax_layout` only from CANN 8.3.RC1",
    _upgrade("8.3.RC1"),
    also=_FUSIONS,
    releases=before("8.3.RC1"),
    proof=Proof(f"x = f16(4, 2, 16); {_FUSION}, softmax_layout='TND')", cann="<<8.2.RC1|8.3.RC1>>"),
)
def _has_usual_statistics(softmax_layout: str = "") -> bool:
    return not softmax_layout


@bound(
    "npu_fusion_attention.sink",
    "takes `sink` only from CANN 8.5.0",
    _upgrade("8.5.0"),
    also=_FUSIONS,
    releases=before("8.5.0"),
    proof=Proof(f"x = f16(4, 2, 16); {_FUSION}, sink=f32(2))", cann="<<8.3.RC1|8.5.0>>"),
)
def _has_no_sink(sink: Tensor | None = None) -> bool:
    return sink is None


@bound(
    "npu_add_rms_norm_quant.release",
    "takes `beta`, a second scale and `div_mode=False` only from CANN 8.3.RC1",
    _upgrade("8.3.RC1"),
    BEFORE_950,
    f"{_WRAPPERS}/AddRmsNormQuantKernelOpApi.cpp",
    releases=before("8.3.RC1"),
    proof=Proof(
        "x = f16(2, 64); torch_npu.npu_add_rms_norm_quant(x, x, f16(64), f32(64), i32(64), f16(64))",
        cann="<<8.2.RC1|8.3.RC1>>",
    ),
)
def _has_first_form(beta: Tensor | None, scales2: Tensor | None, zero_points2: Tensor | None, div_mode: bool) -> bool:
    return beta is None and scales2 is None and zero_points2 is None and div_mode


@bound(
    "npu_moe_gating_top_k.release",
    "takes other than 256 experts only from CANN 8.3.RC1",
    "Use npu_moe_gating_top_k_softmax, or CANN 8.3.RC1 or later.",
    A2_A3,
    "vllm-project/vllm-ascend#4356",
    releases=before("8.3.RC1"),
    proof=Proof("torch_npu.npu_moe_gating_top_k(f32(4, 128), 8)", cann="<<8.2.RC1|8.3.RC1>>"),
)
def _has_256_experts(x: Tensor) -> bool:
    return x.shape[1] == 256


@bound(
    "npu_apply_rotary_pos_emb.release",
    "rotates only whole heads of 128 before CANN 8.3.RC1",
    "Use npu_rotary_mul on the part that turns.",
    A2_A3,
    "vllm-project/vllm-ascend#2847",
    releases=before("8.3.RC1"),
    proof="""
        table = f16(1, 3, 1, <<64|128>>)
        torch_npu.npu_apply_rotary_pos_emb(f16(1, 3, 2, 128), f16(1, 3, 2, 128), table, table)
    """,
)
def _turns_whole_heads(query: Tensor, cos: Tensor) -> bool:
    return query.shape[-1] == cos.shape[-1] == 128


@bound(
    "npu_top_k_top_p.release",
    "takes `k` or `p` alone only from CANN 8.3.RC1",
    "Pass both, or use CANN 8.3.RC1 or later.",
    A2_A3,
    "vllm-project/vllm-ascend#4153",
    releases=before("8.3.RC1"),
    proof=Proof("torch_npu.npu_top_k_top_p(f32(1, 64), f32(1))", cann="<<8.2.RC1|8.3.RC1>>"),
)
def _has_both(p: Tensor | None, k: Tensor | None) -> bool:
    return p is not None and k is not None


@bound(
    "npu_mhc_pre.release",
    "requires CANN >= 9.0.0, as do its gradient and that of `npu_mhc_post`",
    _upgrade("9.0.0"),
    ALL_CHIPS,
    f"{_WRAPPERS}/MhcPreNpuOpapi.cpp",
    also="npu_mhc_pre_backward npu_mhc_post_backward",
    releases=before("9.0.0"),
    code=(Code.NOT_SUPPORT, "OPS"),
    proof=Proof("sample(npu_mhc_pre)", chip="950", cann="<<8.5.1|9.0.0>>"),
)
@bound(
    "npu_add_quant_matmul_.release",
    "needs aclnnQuantBatchMatmulInplaceAdd, which came with CANN 9.0.0",
    _upgrade("9.0.0"),
    ALL_CHIPS,
    f"{_WRAPPERS}/QuantBatchMatmulInplaceAddNpuOpApi.cpp",
    also="npu_add_quant_matmul",
    releases=before("9.0.0"),
    proof=Proof("sample(npu_add_quant_matmul_)", chip="950", cann="<<8.5.1|9.0.0>>"),
)
def _never() -> bool:
    return False


@bound(
    "npu_transpose_quant_batchmatmul.nz_weight",
    "takes `x2` in FRACTAL_NZ only from CANN 9.1.0",
    "Leave x2 in ND format, or use CANN 9.1.0 or later (--cann 9.1.0).",
    ONLY_950,
    f"{_WRAPPERS}/TransposeQuantBatchMatMulKernelNpuOpApi.cpp",
    releases=before("9.1.0"),
    proof=Proof(
        "sample(npu_transpose_quant_batchmatmul, x2=torch_npu.npu_format_cast(e4m3(2, 512, 128), 29))",
        cann="<<9.0.0|9.1.0>>",
    ),
)
def _is_untiled(x2: Tensor) -> bool:
    return not is_tiled(x2)
