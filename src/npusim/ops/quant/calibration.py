"""The search for a quantisation range from sample data."""

import math

import torch
from torch import Tensor

from npusim.numerics.preconditions import require_rank
from npusim.numerics.quant.number_formats import INT8
from npusim.ops.quant.arguments import vector
from npusim.ops.registry import operator
from npusim.target.errors import require


@operator(
    """npu::npu_ifmr(Tensor data, Tensor data_min, Tensor data_max, Tensor cumsum, float min_percentile,
    float max_percentile, float search_start, float search_end, float search_step,
    bool with_offset) -> (Tensor, Tensor)"""
)
def npu_ifmr(
    data: Tensor,
    data_min: Tensor,
    data_max: Tensor,
    cumsum: Tensor,
    min_percentile: float,
    max_percentile: float,
    search_start: float,
    search_end: float,
    search_step: float,
    with_offset: bool,
) -> tuple[Tensor, Tensor]:
    """The int8 scale and offset that reconstruct `data` best, among multiples of a percentile of its histogram."""
    require(
        search_step > 0 and 0 < search_start < search_end < math.inf,
        f"the search must step up from a positive start, but goes from {search_start} to {search_end} by {search_step}",
    )
    vector("data_min", data_min, 1)
    vector("data_max", data_max, 1)
    require_rank("cumsum", cumsum, 1)
    values, least = data.float(), data_min.float()

    def percentile(share: float) -> Tensor:
        return least + (cumsum / data.numel() < share).sum() / cumsum.numel() * (data_max.float() - least)

    low, high = percentile(1 - min_percentile), percentile(max_percentile)
    multiples = torch.arange(search_start, search_end, search_step, dtype=torch.float32, device=data.device)
    if with_offset:
        low = low.clamp(max=0)
        scales = (high.clamp(min=0) * multiples - low) / (INT8.highest - INT8.lowest)
        scales = scales.masked_fill(scales < torch.finfo(torch.float32).eps, 1)
        offsets = INT8.lowest - (low / scales).round()
    else:
        scales = torch.maximum(low.abs(), high.abs()) * multiples / INT8.highest
        offsets = torch.zeros_like(scales)

    def error(scale: Tensor, offset: Tensor) -> Tensor:
        steps = (values / scale).round().clamp(INT8.lowest - offset, INT8.highest - offset)
        return (steps * scale - values).square().sum()

    best = torch.stack([error(*pair) for pair in zip(scales, offsets)]).argmin(0, keepdim=True)
    return scales[best], offsets[best]
