"""The search for a quantisation range from sample data."""

import torch
from torch import Tensor

from npusim.numerics.preconditions import has_values, require_range
from npusim.numerics.quant.number_formats import INT8
from npusim.ops.quant.arguments import vector
from npusim.ops.registry import operator
from npusim.target.errors import require

_MOST_STEPS = 1 << 16


@operator(
    """npu::npu_ifmr(Tensor data, Tensor data_min, Tensor data_max, Tensor cumsum, float min_percentile,
    float max_percentile, float search_start, float search_end, float search_step,
    bool with_offset) -> (Tensor, Tensor)""",
    shapes="cumsum[_+]",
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
    search = f"search_start {search_start} to search_end {search_end} by search_step {search_step}"
    require(search_step > 0 and 0 < search_start < search_end, f"the search must rise from above 0, not from {search}")
    if (search_end - search_start) / search_step > _MOST_STEPS:
        raise NotImplementedError(f"npusim does not simulate a search of over {_MOST_STEPS} steps, as from {search}.")
    require_range("min_percentile", min_percentile, 0, 1)
    require_range("max_percentile", max_percentile, 0, 1)
    vector("data_min", data_min, 1)
    vector("data_max", data_max, 1)
    if not has_values(data):
        return data.new_empty(1, dtype=torch.float32), data.new_empty(1, dtype=torch.float32)
    values, least, most = data.float(), data_min.float().flatten(), data_max.float().flatten()

    def percentile(share: float) -> Tensor:
        return least + (cumsum / data.numel() < share).sum() / cumsum.numel() * (most - least)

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
