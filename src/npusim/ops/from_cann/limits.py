"""Limits of custom operators. Each check sees the arguments before the operator's body has looked at them."""

from collections.abc import Callable

import torch
from torch import Tensor

from npusim.device.calls import Arguments
from npusim.numerics.dtypes import HALVES, short_name
from npusim.ops.limits import check_same_dtype, limit, same_dtype
from npusim.ops.matmul.grouped_rules import is_transposed
from npusim.ops.registry import Operator, Tensors, amend
from npusim.rules.proof import Proof
from npusim.rules.rule import Rule
from npusim.target.chips import A2_A3, BEFORE_950

_FUSED_PAGE = "hicann/ops-nn:matmul/fused_mat_mul/README.md"
_GROUPED_CHECKS = "hicann/ops-transformer:gmm/grouped_matmul/op_api/aclnn_grouped_matmul.cpp"


def _checks(*names: str) -> Callable[[Callable[..., None]], None]:
    def declare(check: Callable[..., None]) -> None:
        for name in names:
            amend(f"npu::{name}", lambda declared: declared.checks.append(check))

    return declare


_PSE_GRADIENT = Rule(
    "npu_fusion_attention.pse_gradient",
    "The chip reserves the gradient of `pse` but does not compute it, so a learned `pse` does not train there",
    "Detach pse, or compute attention with plain operators where the bias must learn.",
    "ChunnX/ops-transformer:attention/flash_attention_score_grad/docs/aclnnFlashAttentionScoreGrad.md",
    severity="warning",
    proof="""
        x, pse = f16(1, 2, 4, 16).requires_grad_(), f16(1, 2, 4, 4)<<.requires_grad_()|>>
        torch_npu.npu_fusion_attention(x, x, x, 2, "BNSD", pse=pse)[0].sum().backward()
    """,
)


def _warn_in_backward(declared: Operator) -> None:
    if callable(formula := declared.gradient):

        def warning(arguments: Arguments, grads: Tensors, outputs: Tensors) -> Arguments:
            if arguments["pse"] is not None and arguments["pse"].requires_grad:
                _PSE_GRADIENT.broken("pse requires a gradient, which the chip leaves unwritten")
            return formula(arguments, grads, outputs)

        declared.gradient = warning


for _version in ("", "_v2", "_v3"):
    amend(f"npu::npu_fusion_attention{_version}", _warn_in_backward)


_SINKS = limit(
    "npu_sparse_lightning_indexer_grad_kl_loss.sinks",
    "takes `sinks` only on the 950",
    "Leave sinks out.",
    A2_A3,
    "hicann/ops-transformer:attention/sparse_lightning_indexer_grad_kl_loss/docs/"
    "aclnnSparseLightningIndexerGradKLLossV2.md",
    proof=Proof("sample(npu_sparse_lightning_indexer_grad_kl_loss, sinks=f32(32))", chip="<<910B|950>>"),
)


@_checks("npu_sparse_lightning_indexer_grad_kl_loss")
def _indexer_loss(sinks: Tensor | None) -> None:
    _SINKS.check(sinks is None, "a tensor")


_LATENT = "npu_kv_rmsnorm_rope_cache"
_LATENT_PAGE = "ChunnX/ops-transformer:posembedding/kv_rms_norm_rope_cache/README.md"
_LATENT_DTYPES = same_dtype(_LATENT, "kv", "gamma", "cos", "sin", "v", source=_LATENT_PAGE)


@_checks(_LATENT, f"{_LATENT}_v2", f"{_LATENT}_v2_functional")
def _latent_cache(kv: Tensor, gamma: Tensor, cos: Tensor, sin: Tensor, v: Tensor | None) -> None:
    check_same_dtype(_LATENT_DTYPES, kv, gamma, cos, sin, v)


_FUSED_DTYPES = same_dtype("npu_fused_matmul", "x1", "x2", "x3", source=_FUSED_PAGE)
_FUSED_HALVES = limit(
    "npu_fused_matmul.halves",
    "fuses GELU and '16cast32' only for float16 and bfloat16",
    "Cast x1 and x2.",
    source=_FUSED_PAGE,
    proof='torch_npu.npu_fused_matmul(<<f32|f16>>(3, 4), <<f32|f16>>(4, 5), fused_op_type="gelu_erf")',
)


@_checks("npu_fused_matmul")
def _fused_matmul(x1: Tensor, x2: Tensor, x3: Tensor | None, fused_op_type: str) -> None:
    check_same_dtype(_FUSED_DTYPES, x1, x2, x3)
    if fused_op_type.startswith(("gelu", "16cast32")):
        _FUSED_HALVES.check(x1.dtype in HALVES, short_name(x1.dtype))


_ACTIVATION = limit(
    "npu_grouped_matmul.activation",
    "applies `act_type` 1, 2, 4 or 5, and only to int8 products",
    "Apply the activation to the result instead.",
    source=_GROUPED_CHECKS,
    proof="sample(npu_grouped_matmul, act_type=<<1|0>>)",
)
_TRANSPOSED = limit(
    "npu_grouped_matmul.transposed",
    "needs `x`, and not `weight`, as a transposed view when `group_type` is 2, and `x` untransposed otherwise",
    "With group_type=2 pass x.t() of a contiguous [K, M] tensor; otherwise call x.contiguous().",
    source=_GROUPED_CHECKS,
    proof="sample(npu_grouped_matmul[2], x=[<<f16(4, 6)|f16(6, 4).t()>>])",
)


@_checks("npu_grouped_matmul")
def _grouped_matmul(
    x: list[Tensor], weight: list[Tensor], group_list: object, group_type: int | None, act_type: int | None
) -> None:
    if not (x and weight and x[0].dim() >= 2 and weight[0].dim() >= 2):
        return  # the body says what is wrong
    left, right = x[0], weight[0]
    if group_type == 2 and not isinstance(group_list, list):  # with a list, the chip ignores group_type
        fits = (is_transposed(left) or min(left.shape) <= 1) and not is_transposed(right)
    else:
        fits = not is_transposed(left)
    _TRANSPOSED.check(fits, f"strides {left.stride()} and {right.stride()}")
    if act_type in range(1, 6):
        is_int8 = left.dtype == right.dtype == torch.int8
        found = f"act_type {act_type} with x in {short_name(left.dtype)} and weight in {short_name(right.dtype)}"
        _ACTIVATION.check(is_int8 and act_type != 3, found)


_ADD_PAGE = "hicann/ops-transformer:gmm/grouped_matmul_add/docs/aclnnGroupedMatmulAddV2.md"
_ADD_DTYPES = same_dtype("npu_grouped_matmul_add", "x", "weight", source=_ADD_PAGE)


@_checks("npu_grouped_matmul_add", "npu_grouped_matmul_add_")
def _grouped_matmul_add(x: Tensor, weight: Tensor) -> None:
    check_same_dtype(_ADD_DTYPES, x, weight)


_DEQUANT_ALIGNMENT = limit(
    "npu_quant_grouped_matmul_dequant.alignment",
    "needs K and N divisible by 16",
    "Pad them.",
    source="hicann/ops-transformer:gmm/quant_grouped_matmul_dequant/docs/aclnnQuantGroupedMatmulDequant.md",
    proof="""
        sample(npu_quant_grouped_matmul_dequant, quantized_weight=i8(3, <<24|32>>, 16),
            weight_scale=f32(3, <<24|32>>))
    """,
)


@_checks("npu_quant_grouped_matmul_dequant")
def _grouped_matmul_dequant(quantized_weight: Tensor) -> None:
    shape = list(quantized_weight.shape)  # one of more dimensions is in whole tiles already
    _DEQUANT_ALIGNMENT.check(len(shape) != 3 or shape[1] % 16 == shape[2] % 16 == 0, f"quantized_weight {shape}")


_ADAM_DTYPES = limit(
    "npu_apply_adam_w.same_dtype",
    "and the other Adam steps need one dtype for `var`, `m`, `v` and `grad`",
    "Cast the gradient to the dtype of the parameter.",
    source="hicann/ops-nn:optim/apply_adam_w/README.md",
)


@_checks("npu_apply_adam_w", "npu_apply_adam", "npu_bert_apply_adam")
def _adam(grad: Tensor, var: Tensor | None = None, m: Tensor | None = None, v: Tensor | None = None) -> None:
    check_same_dtype(_ADAM_DTYPES, var, m, v, grad)


_PER_TOKEN = limit(
    "npu_dynamic_quant.quant_mode",
    "and its asymmetric form take only `quant_mode='pertoken'` before the 950",
    "Reshape or transpose the input so that the values that share a scale form its last dimension.",
    BEFORE_950,
    "hicann/ops-nn:quant/dynamic_quant/docs/aclnnDynamicQuantV3.md",
    proof='torch_npu.npu_dynamic_quant(f16(4, 8), quant_mode=<<"perchannel"|"pertoken">>)',
)


@_checks("npu_dynamic_quant", "npu_dynamic_quant_asymmetric")
def _dynamic_quant(quant_mode: str) -> None:
    _PER_TOKEN.check(quant_mode not in ("perchannel", "pertensor"), repr(quant_mode))


_MX_BLOCK = limit(
    "npu_dynamic_mx_quant.block_size",
    "needs `block_size=32` for a float32 input and for `scale_alg=2`",
    "Use block_size=32, or a half-precision input and another algorithm.",
    source="hicann/ops-nn:quant/dynamic_mx_quant/docs/aclnnDynamicMxQuantV3.md",
    proof="torch_npu.npu_dynamic_mx_quant(f32(2, 64), block_size=<<64|32>>)",
)


@_checks("npu_dynamic_mx_quant")
def _mx_quant(input: Tensor, block_size: int, scale_alg: int | None) -> None:
    _MX_BLOCK.check(block_size == 32 or (input.dtype != torch.float32 and scale_alg != 2), block_size)
