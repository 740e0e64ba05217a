"""Pooling over regions of interest. Each bin's weights are a product of one for rows and one for columns."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from npusim.device.calls import Arguments
from npusim.numerics.dtypes import widen
from npusim.numerics.preconditions import has_values, require_choice, require_range, require_values, require_within
from npusim.ops.detection.boxes import LARGEST_SIZE
from npusim.ops.limits import limit, page
from npusim.ops.registry import operator
from npusim.rules.rule import Rule
from npusim.target.errors import require

_GROUP_SIZE = limit(
    "npu_ps_roi_pooling.group_size",
    "needs `group_size` below 128",
    "Use fewer bins.",
    source=page("npu_ps_roi_pooling", beta=True),
    proof="""
        bins = <<128|2>>
        torch_npu.npu_ps_roi_pooling(f16(1, bins * bins, 2, 2), f32(1, 5, 1) * 0, 0.5, bins, 1)
    """,
)
_MISSING_IMAGE = Rule(
    "npu_ps_roi_pooling.image",
    "`npu_ps_roi_pooling` does not check that `rois` name images of the batch",
    "Start each region with the index of its image.",
    "op-plugin:test/test_base_ops/test_ps_roi_pooling.py",
    severity="warning",
    reads_values=True,
    proof="torch_npu.npu_ps_roi_pooling(f32(1, 1, 2, 2), f32([<<1|0>>, 9, 9, 9, 9]).view(1, 5, 1), 1.0, 1, 1)",
)


class _Region(NamedTuple):
    """The part of an image that one region reads, and the weight of its rows and columns in each bin."""

    position: int
    window: tuple[int, slice, slice, slice]
    rows: Tensor
    columns: Tensor


def _region(position: int, image: float, batch: int, rows: Tensor, columns: Tensor) -> Iterator[_Region]:
    """The region, unless it lies outside the image."""
    used_rows, used_columns = (weights.any(0).nonzero().flatten().tolist() for weights in (rows, columns))
    if used_rows and used_columns:
        require_values(0 <= image < batch, f"rois: region {position} is in image {image:g}, but the batch has {batch}")
        tall, wide = slice(used_rows[0], used_rows[-1] + 1), slice(used_columns[0], used_columns[-1] + 1)
        yield _Region(position, (int(image), slice(None), tall, wide), rows[:, tall], columns[:, wide])


def _bilinear_weights(start: float, length: float, bins: int, samples: int, size: int) -> Tensor:
    """Each bin averages evenly spaced samples. One that is over a pixel outside the image counts as zero."""
    samples = samples if samples > 0 else max(math.ceil(length / bins), 1)
    points = start + (torch.arange(bins * samples) + 0.5) * (length / (bins * samples))
    shares = (1 - (points.clamp(0, size - 1)[:, None] - torch.arange(size)).abs()).clamp(min=0)
    return (shares * ((points >= -1) & (points <= size))[:, None]).view(bins, samples, size).mean(1)


def _aligned_regions(
    rois: Tensor, shape: Sequence[int], bins: tuple[int, int], scale: float, samples: int, mode: int
) -> Iterator[_Region]:
    """Mode 1 includes the last pixel; 2 and 3 shift by half a pixel; all but 2 make a region at least one pixel."""
    if not has_values(rois):
        return
    require_values(rois.isfinite().all(), "rois must be finite")
    require_within("the image indices in rois", rois[:, 0], 0, shape[0])
    starts = widen(rois[:, 1:3]) * scale - (0.5 if mode >= 2 else 0)
    lengths = (widen(rois[:, 3:]) + (mode == 1)) * scale - widen(rois[:, 1:3]) * scale
    lengths = lengths if mode == 2 else lengths.clamp(min=1)
    for position, (image, x, y, width, height) in enumerate(torch.cat([rois[:, :1], starts, lengths], 1).tolist()):
        rows = _bilinear_weights(y, height, bins[0], samples, shape[2])
        columns = _bilinear_weights(x, width, bins[1], samples, shape[3])
        yield from _region(position, image, shape[0], rows, columns)


def _require_bins(pooled_height: int, pooled_width: int, sample_num: int, roi_end_mode: int) -> tuple[int, int]:
    require_range("pooled_height", pooled_height, 1, LARGEST_SIZE)
    require_range("pooled_width", pooled_width, 1, LARGEST_SIZE)
    require_range("sample_num", sample_num, -LARGEST_SIZE, LARGEST_SIZE)
    require_choice("roi_end_mode", roi_end_mode, 0, 1, 2, 3)
    return pooled_height, pooled_width


@operator(
    """npu::npu_roi_align(Tensor self, Tensor rois, float spatial_scale, int pooled_height, int pooled_width,
    int sample_num, int roi_end_mode) -> Tensor""",
    shapes="self[_,_,_,_] rois[_,5]",
)
def npu_roi_align(
    self: Tensor,
    rois: Tensor,
    spatial_scale: float,
    pooled_height: int,
    pooled_width: int,
    sample_num: int,
    roi_end_mode: int,
) -> Tensor:
    """Pool each region into a grid of bins, each the mean of bilinear samples."""
    bins = _require_bins(pooled_height, pooled_width, sample_num, roi_end_mode)
    pooled = self.new_zeros(rois.shape[0], self.shape[1], *bins)
    for region in _aligned_regions(rois, self.shape, bins, spatial_scale, sample_num, roi_end_mode):
        pooled[region.position] = region.rows @ self[region.window].float() @ region.columns.T
    return pooled


@operator(
    """npu::npu_roi_alignbk(Tensor self, Tensor rois, int[] xdiff_shape, int pooled_width, int pooled_height,
    float spatial_scale, int sample_num, int? roi_end_mode=None) -> Tensor""",
    shapes="rois[R,5] self[R,_,pooled_height,pooled_width] xdiff_shape[4]",
)
def npu_roi_alignbk(
    self: Tensor,
    rois: Tensor,
    xdiff_shape: list[int],
    pooled_width: int,
    pooled_height: int,
    spatial_scale: float,
    sample_num: int,
    roi_end_mode: int | None,
) -> Tensor:
    """The gradient of `npu_roi_align` for its images."""
    mode = 1 if roi_end_mode is None else roi_end_mode
    bins = _require_bins(pooled_height, pooled_width, sample_num, mode)
    require_range("xdiff_shape", xdiff_shape, 0, LARGEST_SIZE)
    require(xdiff_shape[1] == self.shape[1], f"xdiff_shape is {xdiff_shape}, but self has {self.shape[1]} channels")
    total = self.new_zeros(xdiff_shape, dtype=torch.float32)
    for region in _aligned_regions(rois, xdiff_shape, bins, spatial_scale, sample_num, mode):
        total[region.window] += region.rows.T @ self[region.position].float() @ region.columns
    return total.to(self.dtype)


def _average_weights(start: Tensor, stop: Tensor, bins: int, size: int) -> Tensor:
    """Each bin averages every pixel that it touches."""
    borders = (torch.arange(bins + 1) * ((stop - start).clamp(min=0.1) / bins) + start)[:, None]
    touched = (borders[:-1].floor() <= torch.arange(size)) & (torch.arange(size) < borders[1:].ceil())
    return touched.float() / touched.sum(1, keepdim=True).clamp(min=1)


def _position_sensitive_regions(rois: Tensor, shape: Sequence[int], bins: int, scale: float) -> Iterator[_Region]:
    _GROUP_SIZE.check(bins < 128, bins)
    for position, (image, x1, y1, x2, y2) in enumerate(rois.float().mT.flatten(0, 1) if has_values(rois) else ()):
        _MISSING_IMAGE.require(0 <= image < shape[0], f"rois name an image outside the batch of {shape[0]}")
        rows = _average_weights(y1.round() * scale, (y2 + 1).round() * scale, bins, shape[2])
        columns = _average_weights(x1.round() * scale, (x2 + 1).round() * scale, bins, shape[3])
        yield from _region(position, float(image), shape[0], rows, columns)


def _position_sensitive_gradient(
    grads: tuple[Tensor], self: Tensor, rois: Tensor, spatial_scale: float, group_size: int, output_dim: int
) -> Arguments:
    backward = torch.ops.npu.npu_ps_roi_pooling_backward
    return {"self": backward(grads[0], rois, spatial_scale, group_size, output_dim, self.shape[2:])}


@operator(
    "npu::npu_ps_roi_pooling(Tensor self, Tensor rois, float spatial_scale, int group_size, int output_dim) -> Tensor",
    shapes="self[_,output_dim*group_size**2,_,_] rois[_,5,_]",
    gradient=_position_sensitive_gradient,
    deprecated=True,
)
def npu_ps_roi_pooling(self: Tensor, rois: Tensor, spatial_scale: float, group_size: int, output_dim: int) -> Tensor:
    """Position-sensitive pooling: every bin of every output channel averages an input channel of its own."""
    require_range("group_size", group_size, 1)
    pooled = self.new_zeros(rois.shape[0] * rois.shape[2], output_dim, group_size, group_size)
    for region in _position_sensitive_regions(rois, self.shape, group_size, spatial_scale):
        maps = self[region.window].float().unflatten(0, pooled.shape[1:])
        pooled[region.position] = torch.einsum("cijhw,ih,jw->cij", maps, region.rows, region.columns)
    return pooled


@operator(
    """npu::npu_ps_roi_pooling_backward(Tensor output_grad, Tensor rois, float spatial_scale, int group_size,
    int output_dim, SymInt[] input_size) -> Tensor""",
    shapes="rois[B,5,R] output_grad[B*R,output_dim,group_size,group_size]",
)
def npu_ps_roi_pooling_backward(
    output_grad: Tensor, rois: Tensor, spatial_scale: float, group_size: int, output_dim: int, input_size: list[int]
) -> Tensor:
    """The gradient of the feature maps."""
    require(len(input_size) >= 2, f"input_size must be a height and a width, but is {input_size}")
    require_range("input_size", input_size, 0, LARGEST_SIZE)
    require_range("group_size", group_size, 1)
    total = output_grad.new_zeros(rois.shape[0], output_dim * group_size**2, *input_size[:2], dtype=torch.float32)
    for region in _position_sensitive_regions(rois, total.shape, group_size, spatial_scale):
        spread = torch.einsum("cij,ih,jw->cijhw", output_grad[region.position].float(), region.rows, region.columns)
        total[region.window] += spread.flatten(0, 2)
    return total.to(output_grad.dtype)
