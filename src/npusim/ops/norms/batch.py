"""The two halves of synchronised batch normalisation: local sums, then statistics from every rank's sums."""

from torch import Tensor

from npusim.numerics.dtypes import widen
from npusim.numerics.preconditions import require_within
from npusim.ops.registry import operator
from npusim.target.errors import require


@operator(
    "npu::batch_norm_reduce(Tensor input, float eps) -> (Tensor, Tensor)",
    hints=("eps",),
    limits="Channels are dimension 1, also for a tensor tagged NHWC or NDHWC.",
)
def batch_norm_reduce(input: Tensor) -> tuple[Tensor, Tensor]:
    """Each channel's sum and sum of squares."""
    require(input.dim() > 1, f"The dim input tensor must be more than 1, but its shape is {list(input.shape)}")
    wide, others = input.float(), [0, *range(2, input.dim())]
    return wide.sum(others), wide.square().sum(others)


@operator(
    """npu::batch_norm_gather_stats_update(Tensor input, Tensor mean, Tensor invstd, Tensor? running_mean,
    Tensor? running_var, float momentum, float eps, Tensor counts) -> (Tensor, Tensor)""",
    shapes="input[_,C,...] mean[R,C] invstd[R,C] running_mean[C] running_var[C] counts[R,...]",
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
    require_within("counts", counts, 0, 1 << 31)  # upstream casts them to int32
    total = counts.long().sum()
    average = widen(mean).sum(0) / total
    variance = widen(invstd).sum(0) / total - average.square()
    unbiased = variance * total / (total - 1)
    for running, value in ((running_mean, average), (running_var, unbiased)):
        if running is not None:
            running.copy_(widen(running) * (1 - momentum) + value * momentum)
    return average.to(mean.dtype), (variance + eps).rsqrt().to(mean.dtype)
