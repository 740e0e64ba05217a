"""Overlaps of rotated boxes. Angles are in degrees, and turn the x axis towards the y axis."""

import torch
from torch import Tensor

from npusim.numerics.preconditions import has_values, require_choice
from npusim.ops.detection.boxes import Boxes, area
from npusim.ops.limits import limit, page
from npusim.ops.registry import operator

_PAIRS_AT_ONCE = 1 << 16
_QUERY_COUNT = limit(
    "npu_rotated_iou.size",
    "takes at most 1600 `query_boxes` a batch",
    "Split the query boxes.",
    source=page("npu_rotated_iou", beta=True),
    proof="torch_npu.npu_rotated_iou(f32(1, 1, 5), f32(1, <<1601|16>>, 5))",
)


def centre_form(boxes: Tensor, from_corners: bool) -> Tensor:
    """(x, y, w, h, angle) in float64, from that or from (x1, y1, x2, y2, angle)."""
    boxes = boxes.double()
    if not from_corners:
        return boxes
    upright = Boxes.from_corners(boxes)
    return torch.cat([upright.centres, upright.sides, boxes[..., 4:]], -1)


def _turn(points: Tensor, degrees: Tensor) -> Tensor:
    cos, sin = degrees.deg2rad().cos(), degrees.deg2rad().sin()
    x, y = points.unbind(-1)
    return torch.stack([x * cos - y * sin, x * sin + y * cos], -1)


def shared_area(first: Tensor, second: Tensor) -> Tensor:
    """The area common to boxes in centre form, which broadcast against each other.

    Seen from its own frame, `second` is an upright rectangle. Clamping the outline of `first` to that rectangle
    gives a closed path around exactly the intersection, with no special case for boxes that touch or coincide.
    """
    unit_square = first.new_tensor([[-0.5, -0.5], [0.5, -0.5], [0.5, 0.5], [-0.5, 0.5]])
    corners = _turn(unit_square * first[..., None, 2:4].abs(), first[..., 4:] - second[..., 4:])
    corners = corners + _turn(first[..., :2] - second[..., :2], -second[..., 4])[..., None, :]
    edges = corners.roll(-1, -2) - corners
    reach = second[..., None, 2:4].abs() / 2
    # The clamped path bends only at a corner, or where an edge crosses the line through a side.
    bends = torch.cat([(reach - corners) / edges, (-reach - corners) / edges, torch.zeros_like(edges[..., :1])], -1)
    bends = bends.nan_to_num().clamp(0, 1).sort().values
    path = (corners[..., None, :] + bends[..., None] * edges[..., None, :]).flatten(-3, -2).clamp(-reach, reach)
    x, y = path.unbind(-1)
    enclosed = (x * y.roll(-1, -1) - y * x.roll(-1, -1)).sum(-1) / 2
    return enclosed.masked_fill(enclosed < 1e-12 * area(reach[..., 0, :]), 0)  # disjoint boxes leave rounding noise


def overlap_ratio(first: Tensor, second: Tensor, shared: Tensor, over_first: bool = False) -> Tensor:
    own, other = area(first[..., 2:4]).abs(), area(second[..., 2:4]).abs()
    return torch.where(shared == 0, 0, shared / (own if over_first else own + other - shared))


def _all_pairs(self: Tensor, query_boxes: Tensor, trans: bool) -> tuple[Tensor, Tensor, Tensor]:
    (batch, count, _), queries = self.shape, query_boxes.shape[1]
    first, second = centre_form(self, trans)[:, :, None], centre_form(query_boxes, trans)[:, None]
    if not has_values(self):
        return first, second, first.new_empty(batch, count, queries)
    parts = first.split(1 + _PAIRS_AT_ONCE // max(batch * queries, 1), 1)
    return first, second, torch.cat([shared_area(part, second) for part in parts], 1)


@operator(
    "npu::npu_rotated_overlaps(Tensor self, Tensor query_boxes, bool trans=False) -> Tensor",
    shapes="self[B,_,5] query_boxes[B,_,5]",
    deprecated=True,
)
def npu_rotated_overlaps(self: Tensor, query_boxes: Tensor, trans: bool) -> Tensor:
    """The area that each pair of rotated boxes shares."""
    return _all_pairs(self, query_boxes, trans)[2].to(self.dtype)


@operator(
    """npu::npu_rotated_iou(Tensor self, Tensor query_boxes, bool trans=False, int mode=0, bool is_cross=True,
    float v_threshold=0.0, float e_threshold=0.0) -> Tensor""",
    shapes="self[B,_,5] query_boxes[B,_,5]",
    deprecated=True,
)
def npu_rotated_iou(self: Tensor, query_boxes: Tensor, trans: bool, mode: int) -> Tensor:
    """The IoU of every pair of rotated boxes. Mode 1 divides by the area of the box from `self`, not the union."""
    require_choice("mode", mode, 0, 1)
    _QUERY_COUNT.check(query_boxes.shape[1] <= 1600, query_boxes.shape[1])
    first, second, shared = _all_pairs(self, query_boxes, trans)
    return overlap_ratio(first, second, shared, over_first=mode == 1).to(self.dtype)
