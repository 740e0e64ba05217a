"""Chips on which float16 arithmetic has no infinity and no NaN."""

from npusim.device import options
from npusim.device.plans import Plan
from npusim.rules.proof import Proof
from npusim.rules.rule import Rule
from npusim.target.chips import BEFORE_950

# Nothing is raised or warned, as on the chip: the rule is here to be documented and turned off.
SATURATION = Rule(
    "float16-saturation",
    "float16 arithmetic silently gives ±65504 for an overflow and 0 for NaN (on 910B and 910_93 only with "
    "`INF_NAN_MODE_FORCE_DISABLE=1`)",
    "Scale the loss with torch.npu.amp.GradScaler, which reads the chip's overflow flag, or compute in float32.",
    "pytorch:docs/zh/api/environment_variable/op_execution/INF_NAN_MODE_ENABLE.md",
    BEFORE_950,
    severity="warning",
    proof=Proof(
        """
            x = <<f16|f32>>([60000.0])
            assert (x + x).item() > 65504
        """,
        chip="310P",
    ),
)

# Operators that only move, select or compare values are left out: an infinity that was uploaded passes through them.
_ARITHMETIC = """
    add sub rsub mul div addcmul addcdiv lerp reciprocal pow sqrt rsqrt exp exp2 expm1 log log2 log10 log1p xlogy
    sin cos tan asin acos sinh cosh acosh atanh erfinv logit fmod remainder
    sum mean prod cumsum cumprod var std var_mean std_mean norm linalg_vector_norm logsumexp
    mm bmm addmm baddbmm addbmm mv addmv addr dot convolution convolution_backward
    _softmax _log_softmax _softmax_backward_data _log_softmax_backward_data mse_loss mse_loss_backward
    native_layer_norm native_layer_norm_backward native_batch_norm native_batch_norm_backward
    native_group_norm native_group_norm_backward embedding_dense_backward
"""
_SATURATING = frozenset(f"aten::{packet}" for packet in _ARITHMETIC.split())


def edit_plan(name: str, plan: Plan) -> None:
    if name.partition(".")[0].removesuffix("_") in _SATURATING:
        plan.saturate = SATURATION.active and options.saturates()
