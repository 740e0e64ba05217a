"""The extensions behind `--optimizer-selection`."""

import torch
from torch import Tensor

from npusim.integration.adapters import adapter
from npusim.numerics.dtypes import FLOATS, widen
from npusim.numerics.preconditions import has_values, require_choice, require_dtype, require_shape
from npusim.ops.optimiser_steps import updating
from npusim.ops.registry import Tensors


@adapter(
    """npu_apply_fused_adamw_v2::npu_apply_fused_adamw_v2(Tensor(a!) var, Tensor grad, Tensor(b!) m, Tensor(c!) v,
    Tensor(d!) max_v, Tensor step, float lr, float beta1, float beta2, float weight_decay, float eps, bool amsgrad,
    bool maximize) -> ()""",
    shapes="var[*S] grad[*S] m[*S] v[*S] step[1]|[]",
    on_host=("max_v",),  # without amsgrad, MindSpeed passes a placeholder
)
def adamw(
    var: Tensor,
    grad: Tensor,
    m: Tensor,
    v: Tensor,
    max_v: Tensor,
    step: Tensor,
    lr: float,
    beta1: float,
    beta2: float,
    weight_decay: float,
    eps: float,
    amsgrad: bool,
    maximize: bool,
) -> None:
    """AdamW's step number `step`, in float32."""
    require_dtype(FLOATS, var=var, grad=grad)
    require_dtype((var.dtype,), m=m, v=v)
    if amsgrad:
        require_shape("max_v", max_v, *var.shape)
    if not has_values(var):
        return
    with updating(var, m, v, -grad if maximize else grad, beta1, beta2) as (weights, mean, square):
        if amsgrad:
            square = square.maximum(widen(max_v))
            max_v.copy_(square)
        weights.mul_(1 - lr * weight_decay).sub_(_direction(mean, square, step, beta1, beta2, eps), alpha=lr)


@adapter(
    """npu_apply_fused_ema_adamw::npu_apply_fused_ema_adamw(Tensor grad, Tensor(a!) var, Tensor(b!) m, Tensor(c!) v,
    Tensor(d!) s, Tensor step, float lr=0.001, float ema_decay=0.9999, float beta1=0.9, float beta2=0.999,
    float eps=1e-8, int mode=1, bool bias_correction=True, float weight_decay=0.)
    -> (Tensor(a!), Tensor(b!), Tensor(c!), Tensor(d!))""",
    shapes="var[*S] grad[*S] m[*S] v[*S] s[*S] step[1]|[]",
)
def ema_adamw(
    grad: Tensor,
    var: Tensor,
    m: Tensor,
    v: Tensor,
    s: Tensor,
    step: Tensor,
    lr: float,
    ema_decay: float,
    beta1: float,
    beta2: float,
    eps: float,
    mode: int,
    bias_correction: bool,
    weight_decay: float,
) -> Tensors:
    """A step of Adam (mode 0) or AdamW (1), after which the moving average `s` follows the parameter."""
    require_choice("mode", mode, 0, 1)
    require_dtype((torch.float32,), grad=grad, var=var, m=m, v=v, s=s)
    if not has_values(var):
        return var, m, v, s
    with updating(var, m, v, grad if mode else grad + weight_decay * var, beta1, beta2) as (weights, mean, square):
        direction = _direction(mean, square, step if bias_correction else None, beta1, beta2, eps)
        s.lerp_(weights.mul_(1 - lr * weight_decay * mode).sub_(direction, alpha=lr), 1 - ema_decay)
    return var, m, v, s


def _direction(mean: Tensor, square: Tensor, step: Tensor | None, beta1: float, beta2: float, eps: float) -> Tensor:
    """Adam's, corrected for its bias at `step` unless that is None."""
    first, second = (1 if step is None else 1 - beta ** step.item() for beta in (beta1, beta2))
    return (mean / first).div_((square / second).sqrt_().add_(eps))
