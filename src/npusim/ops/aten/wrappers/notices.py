"""Wrappers that warn, or that do something else than they were asked without a word."""

import torch
from torch import Tensor

from npusim.device import options
from npusim.numerics.dtypes import INDICES
from npusim.ops.aten.wrappers.declaration import breaks, wrapper
from npusim.rules.rule import Rule
from npusim.target import machine, releases
from npusim.target.chips import BEFORE_950, BEFORE_A2, Family

_LARGEST_SHRINK = 50

INNER_FALLBACK = Rule(
    "cpu-fallback-inside",
    "some operators have a kernel only for some arguments or chips, and otherwise warn and run on the CPU",
    "Keep it out of hot loops, or change the arguments so that the kernel takes them.",
    wrapper("MaskedSoftMax"),
    severity="warning",
    proof="F.adaptive_max_pool3d(<<f64|f32>>(1, 2, 2, 2), 1)",
)
SILENT_FALLBACK = Rule(
    "cpu-fallback-silent",
    "some operators run on the CPU for some arguments, without a warning",
    "Keep it out of hot loops. For sums, scatter_add_ stays on the device.",
    wrapper("ScatterReduce"),
    severity="warning",
    report_only=True,
    proof='f32(4).scatter_reduce(0, i64(4), f32(4), <<"amax"|"sum">>)',
)


def _falls_back(name: str) -> str:
    return (
        f"CAUTION: The operator aten::{name} is currently not supported on the NPU backend. Now this operator will "
        "fallback to run on the CPU and may have performance implications."
    )


def _masked_softmax(self: Tensor, dim: int | None, mask_type: int | None) -> str | None:
    if self.dim() == 4 and dim in (None, -1, 3) and mask_type == 2:
        return None
    return (
        "CAUTION: The operator aten::_masked_softmax runs on the NPU only over the last of four dimensions with "
        "mask_type=2. Now this operator will fallback to run on the CPU and may have performance implications."
    )


def _is_old() -> bool:
    return machine.chip().family in BEFORE_A2


breaks(INNER_FALLBACK, "_masked_softmax", _masked_softmax)
breaks(
    INNER_FALLBACK,
    "_native_multi_head_attention",
    lambda query, mask, mask_type: mask is not None and _masked_softmax(query[None], 3, mask_type),
)
breaks(
    INNER_FALLBACK,
    "adaptive_max_pool3d adaptive_max_pool3d.out adaptive_max_pool3d_backward adaptive_max_pool3d_backward.grad_input",
    lambda: "adaptive_max_pool3d is not supported by NPU currently. Now this kernel is running on CPU.",
    dtypes=(torch.float64,),
)
breaks(INNER_FALLBACK, "logit logit_ logit.out", lambda: _is_old() and _falls_back("logit"))
breaks(INNER_FALLBACK, "logit_backward logit_backward.grad_input", lambda: _is_old() and _falls_back("logit_backward"))
breaks(
    INNER_FALLBACK,
    "unfold_backward",
    lambda: (_is_old() or machine.cann() in releases.before("8.3.RC1")) and _falls_back("unfold_backward"),
)
breaks(
    SILENT_FALLBACK,
    "scatter_reduce.two scatter_reduce_.two",
    lambda self, reduce, include_self: (
        (
            not (include_self and reduce in ("sum", "add") and self.dtype == torch.float32)
            or machine.chip().family == Family.A5
        )
        and "scatter_reduce runs on the CPU, but for a float32 sum with include_self=True before the 950."
    ),
)
breaks(
    SILENT_FALLBACK,
    "var.correction var.correction_out std.correction std.correction_out var_mean.correction std_mean.correction",
    lambda correction: (correction or 0) % 1 and "A correction that is no whole number is computed on the CPU.",
)
breaks(
    SILENT_FALLBACK,
    "_upsample_bilinear2d_aa _upsample_bicubic2d_aa",
    lambda self, output_size: (
        (_is_old() or any(old > _LARGEST_SHRINK * new for old, new in zip(self.shape[2:], output_size)))
        and f"Antialiasing runs on the CPU before the 910B, and where it shrinks over {_LARGEST_SHRINK} times."
    ),
)
breaks(
    SILENT_FALLBACK,
    "_embedding_bag_per_sample_weights_backward",
    lambda: "The gradient of per_sample_weights is computed on the CPU.",
)
breaks(
    Rule(
        "argsort.integers",
        "`argsort` of int32 or int64 runs on the card's slow control cores",
        "Cast to float32 first, if the values are below 2**24.",
        wrapper("ArgSort"),
        severity="warning",
        proof="<<i64|f32>>(4).argsort()",
    ),
    "argsort argsort.stable",
    lambda: "kernel [ArgSort] can not support dtype int32 or int64 on AiCore, Now this kernel is running on AiCpu.",
    dtypes=INDICES,
)
breaks(
    Rule(
        "gelu.approximate",
        "`gelu` ignores `approximate` and always uses the tanh formula, which is up to 5e-4 off. npusim does not",
        "Call torch_npu.npu_gelu, or torch_npu.npu.use_compatible_impl(True).",
        wrapper("GeluOut"),
        BEFORE_950,
        severity="warning",
        report_only=True,
        proof='F.gelu(f32(4), approximate=<<"none"|"tanh">>)',
    ),
    "gelu gelu_ gelu.out",
    lambda self, approximate: (
        approximate == "none"
        and self.dtype == torch.float32  # half precision rounds by more than that
        and not options.uses_compatible_impl()
        and "The chip computes this gelu as if approximate were 'tanh'."
    ),
)
breaks(
    Rule(
        "bce_with_logits.target_gradient",
        "`binary_cross_entropy_with_logits` gives its target no gradient. npusim does",
        "Detach the target, or write the loss with logsigmoid.",
        "op-plugin:op_plugin/config/derivatives.yaml",
        severity="warning",
        proof="F.binary_cross_entropy_with_logits(f32(4), f32(4).requires_grad_(<<True|False>>))",
    ),
    "binary_cross_entropy_with_logits",
    lambda target: (
        target.requires_grad and torch.is_grad_enabled() and "target requires a gradient, which the chip does not give."
    ),
    with_jit=True,
)


def _announce() -> str:
    """Says once that it runs."""
    return "Non finite check and unscale on NPU device!"


breaks(None, "_amp_foreach_non_finite_check_and_unscale_", _announce, with_jit=True)
