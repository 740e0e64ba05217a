"""Norms, rotary embedding and the mixing of residual streams."""

from torch import Tensor

from npusim.integration.adapters import adapter
from npusim.integration.projects.vllm_ascend.variants import as_torch_npu
from npusim.numerics.preconditions import require_choice, require_range
from npusim.numerics.quant.quantiser import quantize_dynamic
from npusim.numerics.rotary import rotate_into
from npusim.ops.norms.rms import rms_normalise, rms_rounded
from npusim.ops.quant.arguments import plus, times
from npusim.ops.registry import Tensors
from npusim.target.errors import require


@adapter(
    """_C_ascend::npu_add_rms_norm_bias(Tensor x1, Tensor x2, Tensor gamma, Tensor? beta=None, float epsilon=1e-6)
    -> (Tensor y, Tensor rstd, Tensor x)""",
    shapes="x1[*S] x2[*S] gamma[*G] beta[*G]",
    repeatable=True,
)
def npu_add_rms_norm_bias(x1: Tensor, x2: Tensor, gamma: Tensor, beta: Tensor | None, epsilon: float) -> Tensors:
    """RMS normalisation of `x1 + x2`, plus `beta`, with the reciprocal root and the sum."""
    total = (x1 + x2).to(x1.dtype)
    if beta is None:
        return *rms_rounded(total, gamma, epsilon), total
    result, rstd = rms_normalise(total, gamma, epsilon)
    return (result + beta).to(x1.dtype), rstd, total


@adapter("_C_ascend::npu_gemma_rms_norm(Tensor x, Tensor gamma, float epsilon=1e-6) -> (Tensor y, Tensor rstd)")
def npu_gemma_rms_norm(x: Tensor, gamma: Tensor, epsilon: float) -> Tensors:
    """RMS normalisation that scales by `1 + gamma`."""
    return as_torch_npu("npu_gemma_rms_norm", x, gamma, epsilon)


@adapter(
    """_C_ascend::npu_rms_norm_dynamic_quant(Tensor x, Tensor gamma, Tensor? smooth_scale=None, Tensor? beta=None,
    float epsilon=1e-6) -> (Tensor y_out, Tensor scale_out)""",
    shapes="x[...,H+] gamma[H] smooth_scale[H] beta[H]",
)
def npu_rms_norm_dynamic_quant(
    x: Tensor, gamma: Tensor, smooth_scale: Tensor | None, beta: Tensor | None, epsilon: float
) -> Tensors:
    """RMS normalisation plus `beta`, smoothed, and quantised to int8 with a scale for each token."""
    return quantize_dynamic(times(plus(rms_normalise(x, gamma, epsilon)[0], beta), smooth_scale))


@adapter(
    """_C_ascend::inplace_partial_rotary_mul(Tensor(a!) x, Tensor r1, Tensor r2, str rotary_mode, int[] partial_slice)
    -> ()""",
    shapes="x[...,_] partial_slice[2]",
)
def inplace_partial_rotary_mul(x: Tensor, r1: Tensor, r2: Tensor, rotary_mode: str, partial_slice: list[int]) -> None:
    """Rotates the features from `partial_slice[0]` up to `partial_slice[1]`, by the cosines `r1` and sines `r2`."""
    require_choice("rotary_mode", rotary_mode, "half", "interleave")
    start, stop = partial_slice
    require(0 <= start <= stop <= x.shape[-1], f"partial_slice, {partial_slice}, must rise within 0 to {x.shape[-1]}")
    if start < stop:
        rotate_into(x[..., start:stop], x[..., start:stop], r1, r2, rotary_mode)


@adapter(
    """_C_ascend::npu_hc_pre_v2(Tensor x, Tensor hc_fn, Tensor hc_scale, Tensor hc_base, int hc_mult,
    int hc_sinkhorn_iters, float norm_eps, float hc_eps) -> (Tensor out0, Tensor out1, Tensor out2)""",
    shapes="x[...,hc_mult,D] hc_fn[hc_mult*(hc_mult+2),hc_mult*D] hc_scale[3]",
)
def npu_hc_pre_v2(
    x: Tensor,
    hc_fn: Tensor,
    hc_scale: Tensor,
    hc_base: Tensor,
    hc_mult: int,
    hc_sinkhorn_iters: int,
    norm_eps: float,
    hc_eps: float,
) -> Tensors:
    """A layer's input from the streams, the weights of its output, and the doubly stochastic mix of the streams."""
    require_range("hc_sinkhorn_iters", hc_sinkhorn_iters, 1)
    mixed, post, logits, *_ = as_torch_npu("npu_mhc_pre", x, hc_fn, hc_scale, hc_base, norm_eps=norm_eps, hc_eps=hc_eps)
    matrices = logits.reshape(-1, hc_mult, hc_mult)
    mix = as_torch_npu("npu_mhc_sinkhorn", matrices, eps=hc_eps, num_iters=hc_sinkhorn_iters)[0]
    return mixed, post, mix.reshape(logits.shape)


@adapter("_C_ascend::npu_hc_post(Tensor x, Tensor residual, Tensor post, Tensor comb) -> (Tensor out)")
def npu_hc_post(x: Tensor, residual: Tensor, post: Tensor, comb: Tensor) -> Tensor:
    """The next streams: those in `residual` mixed by `comb`, plus the layer's output `x` times the weight of each."""
    return as_torch_npu("npu_mhc_post", residual, comb, x, post)
