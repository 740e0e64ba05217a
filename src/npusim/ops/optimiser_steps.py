"""One step of an Adam optimiser, applied in place to a parameter and its two moments."""

import contextlib
import functools
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from npusim.device.calls import Arguments
from npusim.device.plans import Check
from npusim.numerics.dtypes import FLOATS, widen
from npusim.numerics.preconditions import has_values, require_choice
from npusim.numerics.shapes import require_shapes
from npusim.ops.bodies import naming
from npusim.ops.limits import page, warn_unread
from npusim.ops.registry import Tensors, operator
from npusim.target import machine
from npusim.target.chips import BEFORE_950
from npusim.target.errors import require

_SHAPES = "var[*S] m[*S] v[*S] grad[*S]"
_SETTINGS = """beta1_power beta2_power lr weight_decay beta1 beta2 epsilon grad max_grad_norm global_grad_norm amsgrad
    maximize use_locking use_nesterov step_size adam_mode"""


@operator(
    """npu::npu_apply_adam_w(Scalar beta1_power, Scalar beta2_power, Scalar lr, Scalar weight_decay, Scalar beta1,
    Scalar beta2, Scalar epsilon, Tensor grad, Tensor? max_grad_norm, bool? amsgrad, bool? maximize)
    -> (Tensor, Tensor, Tensor)"""
)
@operator(
    """npu::npu_apply_adam(Scalar beta1_power, Scalar beta2_power, Scalar lr, Scalar beta1, Scalar beta2,
    Scalar epsilon, Tensor grad, bool? use_locking, bool? use_nesterov) -> (Tensor, Tensor, Tensor)"""
)
@operator(
    """npu::npu_bert_apply_adam(Scalar lr, Scalar beta1, Scalar beta2, Scalar epsilon, Tensor grad,
    Scalar max_grad_norm, Scalar global_grad_norm, Scalar weight_decay, Scalar? step_size=None, int adam_mode=0)
    -> (Tensor var, Tensor m, Tensor v)"""
)
@functools.partial(naming, _SETTINGS.split())
def _without_out(**_: Any) -> None:
    """A step of Adam. This form is given no parameter to update, so it raises, as on the chip."""
    require(False, "An Adam step is not implemented for Tensor: pass out=(var, m, v)")


def _as_stored(var: Tensor, *settings: float) -> list[float]:
    """The chip receives each setting in the parameter's dtype: in float16 1e-8 is 0, and in bfloat16 0.999 is 1."""
    return torch.tensor(settings, dtype=var.dtype).tolist()


def _ratio(numerator: float, denominator: float) -> float:
    """Division that overflows as the chip's does, where Python's raises."""
    return numerator / denominator if denominator else numerator * math.inf


@contextlib.contextmanager
def updating(var: Tensor, m: Tensor, v: Tensor, grad: Tensor, beta1: float, beta2: float) -> Iterator[Tensors]:
    """Gives the parameter and the advanced moments in float32, and stores them when the step is done."""
    weights, mean, square = map(widen, (var, m, v))
    grad = grad.to(mean.dtype)
    yield weights, mean.lerp_(grad, 1 - beta1), square.mul_(beta2).addcmul_(grad, grad, value=1 - beta2)
    for stored, wide in ((var, weights), (m, mean), (v, square)):
        stored.copy_(wide)


@operator(
    """npu::npu_apply_adam_w.out(Scalar beta1_power, Scalar beta2_power, Scalar lr, Scalar weight_decay, Scalar beta1,
    Scalar beta2, Scalar epsilon, Tensor grad, Tensor? max_grad_norm, bool? amsgrad, bool? maximize, *, Tensor(a!) var,
    Tensor(b!) m, Tensor(c!) v) -> (Tensor(a!), Tensor(b!), Tensor(c!))""",
    limits="`max_grad_norm` is read only with `amsgrad`.",
    shapes=_SHAPES,
)
def npu_apply_adam_w(
    beta1_power: float,
    beta2_power: float,
    lr: float,
    weight_decay: float,
    beta1: float,
    beta2: float,
    epsilon: float,
    grad: Tensor,
    max_grad_norm: Tensor | None,
    amsgrad: bool | None,
    maximize: bool | None,
    var: Tensor,
    m: Tensor,
    v: Tensor,
) -> Tensors:
    """AdamW. The powers are those of the step before; `max_grad_norm` is AMSGrad's maximum, and is only read."""
    require(not amsgrad or max_grad_norm is not None, "if amsgrad is true, max_grad_norm input must be entered")
    floor, unread = (max_grad_norm, None) if amsgrad else (None, max_grad_norm)
    require_shapes("var[*S] max_grad_norm[*S]", var=var, max_grad_norm=floor)
    warn_unread("without amsgrad", max_grad_norm=unread)
    if not has_values(var):
        return var, m, v
    beta1_power, beta2_power, lr, weight_decay, beta1, beta2, epsilon = _as_stored(
        var, beta1_power, beta2_power, lr, weight_decay, beta1, beta2, epsilon
    )
    with updating(var, m, v, -grad if maximize else grad, beta1, beta2) as (weights, mean, square):
        square = square if floor is None else square.maximum(floor)
        spread = (square / (1 - beta2_power * beta2)).sqrt_().add_(epsilon)
        weights.mul_(1 - lr * weight_decay).addcdiv_(mean, spread, value=_ratio(-lr, 1 - beta1_power * beta1))
    return var, m, v


@operator(
    """npu::npu_apply_adam.out(Scalar beta1_power, Scalar beta2_power, Scalar lr, Scalar beta1, Scalar beta2,
    Scalar epsilon, Tensor grad, bool? use_locking, bool? use_nesterov, *, Tensor(a!) var, Tensor(b!) m, Tensor(c!) v)
    -> (Tensor(a!), Tensor(b!), Tensor(c!))""",
    hints=("use_locking",),
    deprecated=True,
    shapes=_SHAPES,
)
def npu_apply_adam(
    beta1_power: float,
    beta2_power: float,
    lr: float,
    beta1: float,
    beta2: float,
    epsilon: float,
    grad: Tensor,
    use_nesterov: bool | None,
    var: Tensor,
    m: Tensor,
    v: Tensor,
) -> Tensors:
    """TensorFlow's Adam: the powers are those of this step, and `epsilon` joins the uncorrected root."""
    require(beta2_power <= 1, f"beta2_power must be at most 1, but is {beta2_power}")
    if not has_values(var):
        return var, m, v
    beta1_power, beta2_power, lr, beta1, beta2, epsilon = _as_stored(
        var, beta1_power, beta2_power, lr, beta1, beta2, epsilon
    )
    with updating(var, m, v, grad, beta1, beta2) as (weights, mean, square):
        direction = mean.lerp(grad.to(mean.dtype), 1 - beta1) if use_nesterov else mean
        rate = _ratio(lr * math.sqrt(1 - beta2_power), 1 - beta1_power)
        weights.addcdiv_(direction, square.sqrt().add_(epsilon), value=-rate)
    return var, m, v


@operator(
    """npu::npu_bert_apply_adam.out(Scalar lr, Scalar beta1, Scalar beta2, Scalar epsilon, Tensor grad,
    Scalar max_grad_norm, Scalar global_grad_norm, Scalar weight_decay, Scalar? step_size=None, int adam_mode=0, *,
    Tensor(a!) var, Tensor(b!) m, Tensor(c!) v) -> (Tensor(a!), Tensor(b!), Tensor(c!))""",
    source=page("npu_bert_apply_adam", beta=True),
    limits="Mode 0 does not read `step_size`, nor mode 1 the two norms.",
    deprecated=True,
    dtypes={"var": FLOATS},
    shapes=_SHAPES,
)
def npu_bert_apply_adam(
    lr: float,
    beta1: float,
    beta2: float,
    epsilon: float,
    grad: Tensor,
    max_grad_norm: float,
    global_grad_norm: float,
    weight_decay: float,
    step_size: float | None,
    adam_mode: int,
    var: Tensor,
    m: Tensor,
    v: Tensor,
) -> Tensors:
    """Adam without bias correction. Mode 0 clips to norm 1 if `max_grad_norm` is positive; 1 steps by `step_size`."""
    require_choice("adam_mode", adam_mode, 0, 1)
    require(adam_mode == 0 or step_size is not None, "adam_mode 1 needs step_size")
    warn_unread("with adam_mode 0", step_size=adam_mode == 0 and step_size is not None)
    if not has_values(var):
        return var, m, v
    lr, rate, beta1, beta2, epsilon, norm, weight_decay = _as_stored(
        var, lr, (step_size or 0) if adam_mode else lr, beta1, beta2, epsilon, global_grad_norm, weight_decay
    )
    if adam_mode == 0 and max_grad_norm > 0 and 1 < norm < math.inf:
        grad = widen(grad) / norm
    with updating(var, m, v, grad, beta1, beta2) as (weights, mean, square):
        weights.mul_(1 - lr * weight_decay).addcdiv_(mean, square.sqrt().add_(epsilon), value=-rate)
    return var, m, v


def _take_memory_for_copies(arguments: Arguments) -> None:
    """Before the 950, upstream's wrapper allocates a copy of each tensor that is not the whole of its storage.

    Megatron's gradients are slices of one buffer, so this can be its peak. See op-plugin's
    `aclops/ApplyAdamWKernelNpu.cpp`, and `ContiguousOptimizeWithAnyFormat` in torch_npu.
    """
    if machine.chip().family in BEFORE_950:
        state = (arguments[name] for name in ("var", "m", "v", "grad"))
        copies = [x.new_empty(x.shape) for x in state if not x.is_contiguous() or x.nbytes < x.untyped_storage().size()]
        copies.clear()


def checks(name: str) -> Iterator[Check]:
    if name in ("npu::npu_apply_adam_w.out", "npu::npu_apply_adam.out", "npu::npu_bert_apply_adam.out"):
        yield Check(_take_memory_for_copies, always=True)
