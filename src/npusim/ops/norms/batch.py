"""The two halves of synchronised batch normalisation: local sums, then statistics from every rank's sums."""

from torch import Tensor

from npusim.numerics.dtypes import widen
from npusim.numerics.preconditions import require_shape
from npusim.ops.registry import operator
from npusim.target.errors import require


def _channels(input: Tensor) -> int:
    require(input.dim() > 1, f"The dim input tensor must be more than 1, but its shape is {list(input.shape)}")
    return input.shape[1]


@operator(
    "npu::batch_norm_reduce(Tensor input, float eps) -> (Tensor, Tensor)",
    hints=("eps",),
    limits="Channels are dimension 1, also for a tensor tagged NHWC or NDHWC.",
)
def batch_norm_reduce(input: Tensor) -> tuple[Tensor, Tensor]:
    """Each channel's sum and sum of squares."""
    _channels(input)
    wide, others = input.float(), [0, *range(2, input.dim())]
    return wide.sum(others), wide.square().sum(others)


def _statistics_shape(input: Tensor, mean: Tensor) -> tuple[Tensor, Tensor]:
    return mean.new_empty(_channels(input)), mean.new_empty(_channels(input))


@operator(
    """npu::batch_norm_gather_stats_update(Tensor input, Tensor mean, Tensor invstd, Tensor? running_mean,
    Tensor? running_var, float momentum, float eps, Tensor counts) -> (Tensor, Tensor)""",
    shape=_statistics_shape,
    writes=("running_mean", "running_var"),
)
def batch_norm_gather_stats_update(
    input: Tensor,
    mean: Tensor,
    invstd: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    momentum: float,
    eps: float,
    counts: Tensor,
) -> tuple[Tensor, Tensor]:
    """The mean and reciprocal deviation over all ranks; also updates the running statistics.

    Despite their names, `mean` and `invstd` are each rank's sums and sums of squares.
    """
    channels = _channels(input)
    require_shape("mean", mean, None, channels)
    require_shape("invstd", invstd, *mean.shape)
    total = counts.long().sum()
    average = widen(mean).sum(0) / total
    variance = widen(invstd).sum(0) / total - average.square()
    unbiased = variance * total / (total - 1)
    for name, running, value in (("running_mean", running_mean, average), ("running_var", running_var, unbiased)):
        if running is not None:
            require_shape(name, running, channels)
            running.copy_(widen(running) * (1 - momentum) + value * momentum)
    return average.to(mean.dtype), (variance + eps).rsqrt().to(mean.dtype)
