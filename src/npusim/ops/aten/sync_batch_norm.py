"""The steps of SyncBatchNorm. Statistics are kept in float32."""

from torch import Tensor

from npusim.numerics.dtypes import widen
from npusim.ops.aten.stand_ins import stand_in


def _other_dims(input: Tensor) -> list[int]:
    return [0, *range(2, input.dim())]


def _spread(per_channel: Tensor, input: Tensor) -> Tensor:
    return widen(per_channel).reshape(-1, *[1] * (input.dim() - 2))


@stand_in("batch_norm_stats")
def _stats(input: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    values, dims = widen(input), _other_dims(input)
    return values.mean(dims), (values.var(dims, correction=0) + eps).rsqrt()


@stand_in("batch_norm_gather_stats_with_counts")
def _gather_stats(
    input: Tensor,
    mean: Tensor,
    invstd: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    momentum: float,
    eps: float,
    counts: Tensor,
) -> tuple[Tensor, Tensor]:
    weights = widen(counts).reshape(-1, 1)
    total = weights.sum()
    overall = (weights * mean).sum(0) / total
    # A rank with no samples sends zeros, which would give an infinite variance.
    spread = (widen(invstd) ** -2 - eps + (mean - overall) ** 2).where(weights > 0, 0)
    squares = (weights * spread).sum(0)
    for running, value in ((running_mean, overall), (running_var, squares / (total - 1))):
        if running is not None:
            running.copy_((1 - momentum) * widen(running) + momentum * value)
    return overall.to(mean.dtype), (squares / total + eps).rsqrt().to(mean.dtype)


@stand_in("batch_norm_elemt", "batch_norm_elemt.out")
def _normalise(
    input: Tensor, weight: Tensor | None, bias: Tensor | None, mean: Tensor, invstd: Tensor, eps: float
) -> Tensor:
    """`eps` is already in `invstd`."""
    result = (input - _spread(mean, input)) * _spread(invstd if weight is None else widen(invstd) * weight, input)
    return (result if bias is None else result + _spread(bias, input)).to(input.dtype)


@stand_in("batch_norm_backward_reduce")
def _backward_sums(
    grad_out: Tensor,
    input: Tensor,
    mean: Tensor,
    invstd: Tensor,
    weight: Tensor | None,
    input_g: bool,
    weight_g: bool,
    bias_g: bool,
) -> tuple[Tensor | None, ...]:
    grad, dims = widen(grad_out), _other_dims(input)
    plain, centred = grad.sum(dims), (grad * (input - _spread(mean, input))).sum(dims)
    dtype = plain.dtype if weight is None else weight.dtype
    sums = (plain, centred, (centred * invstd).to(dtype), plain.to(dtype, copy=True))
    return tuple(found if wanted else None for found, wanted in zip(sums, (input_g, input_g, weight_g, bias_g)))


@stand_in("batch_norm_backward_elemt")
def _backward_input(
    grad_out: Tensor,
    input: Tensor,
    mean: Tensor,
    invstd: Tensor,
    weight: Tensor | None,
    sum_dy: Tensor,
    sum_dy_xmu: Tensor,
    count: Tensor,
) -> Tensor:
    total, invstd = count.sum().float(), widen(invstd)
    slope = _spread(invstd**2 * sum_dy_xmu / total, input)
    centred = grad_out - _spread(sum_dy / total, input) - (input - _spread(mean, input)) * slope
    return (centred * _spread(invstd if weight is None else invstd * weight, input)).to(input.dtype)
