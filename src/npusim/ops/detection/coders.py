"""Boxes as regression targets relative to anchors, and back."""

import math

import torch
from torch import Tensor

from npusim.numerics.dtypes import widen
from npusim.ops.detection.boxes import NARROW_INTEGERS, Boxes, half_precision
from npusim.ops.limits import limit
from npusim.ops.registry import operator
from npusim.target import machine
from npusim.target.chips import BEFORE_A2, Family
from npusim.target.errors import require

_YOLO_SOURCE = "op-plugin:op_plugin/ops/aclops/YoloBoxesEncodeKernelNpu.cpp"
_YOLO_SIZE = limit(
    "npu_yolo_boxes_encode.size",
    "takes at most 20480 boxes",
    "Split the boxes.",
    source=_YOLO_SOURCE,
    proof="""
        boxes = f32(<<20481|20480>>, 4)
        torch_npu.npu_yolo_boxes_encode(boxes, boxes, i32(len(boxes)) + 8)
    """,
)
_YOLO_EPSILON = 1e-6


def _apply(deltas: Tensor, centres: Tensor, sides: Tensor) -> tuple[Tensor, Tensor]:
    """The centres and sides that deltas describe."""
    return centres + sides * deltas[..., :2], sides * deltas[..., 2:4].exp()


@operator(
    """npu::npu_bounding_box_encode(Tensor anchor_box, Tensor ground_truth_box, float means0, float means1,
    float means2, float means3, float stds0, float stds1, float stds2, float stds3) -> Tensor""",
    shapes="anchor_box[N,4] ground_truth_box[N,4]",
    limits="Before the 950 the result has float16's precision whatever its dtype, as in upstream's recorded outputs.",
    deprecated=True,
)
def npu_bounding_box_encode(
    anchor_box: Tensor,
    ground_truth_box: Tensor,
    means0: float,
    means1: float,
    means2: float,
    means3: float,
    stds0: float,
    stds1: float,
    stds2: float,
    stds3: float,
) -> Tensor:
    """The normalised shifts and logarithms of growth that lead from anchors to true boxes.
    Corners are pixel indices, so a side is one more than their difference.
    """
    anchors, truths = Boxes.from_corners(widen(anchor_box)), Boxes.from_corners(widen(ground_truth_box))
    family = machine.chip().family
    growth = (truths.sides + 1) / (anchors.sides + 1)
    if family in BEFORE_A2:  # these chips have no NaN, and take the logarithm of the magnitude
        growth = growth.abs()
    deltas = torch.cat([(truths.centres - anchors.centres) / (anchors.sides + 1), growth.log()], 1)
    means, stds = deltas.new_tensor([[means0, means1, means2, means3], [stds0, stds1, stds2, stds3]])
    if family is Family.A5:
        return ((deltas - means) / stds).to(anchor_box.dtype)
    return half_precision((half_precision(deltas) - means) / stds).to(anchor_box.dtype)


@operator(
    """npu::npu_bounding_box_decode(Tensor rois, Tensor deltas, float means0, float means1, float means2, float means3,
    float stds0, float stds1, float stds2, float stds3, int[1] max_shape, float wh_ratio_clip) -> Tensor""",
    shapes="rois[N,4] deltas[N,4]",
    deprecated=True,
)
def npu_bounding_box_decode(
    rois: Tensor,
    deltas: Tensor,
    means0: float,
    means1: float,
    means2: float,
    means3: float,
    stds0: float,
    stds1: float,
    stds2: float,
    stds3: float,
    max_shape: list[int],
    wh_ratio_clip: float,
) -> Tensor:
    """The boxes that `deltas` describe relative to `rois`, clipped to the image."""
    require(len(max_shape) >= 2, f"max_shape must be a height and a width, but is {max_shape}")
    require(wh_ratio_clip > 0, f"wh_ratio_clip must be positive, but is {wh_ratio_clip}")
    anchors, deltas = Boxes.from_corners(widen(rois)), widen(deltas)
    means, stds = deltas.new_tensor([[means0, means1, means2, means3], [stds0, stds1, stds2, stds3]])
    deltas = deltas * stds + means
    reach = abs(math.log(wh_ratio_clip))
    deltas[:, 2:].clamp_(-reach, reach)
    centres, sides = _apply(deltas, anchors.centres, anchors.sides + 1)
    last_pixel = deltas.new_tensor([max_shape[1], max_shape[0]] * 2) - 1
    return torch.cat(Boxes.from_centres(centres, sides - 1), 1).clamp(min=0).minimum(last_pixel).to(rois.dtype)


@operator(
    "npu::npu_yolo_boxes_encode(Tensor self, Tensor gt_bboxes, Tensor stride, bool performance_mode=False) -> Tensor",
    shapes="self[N,4] gt_bboxes[N,4] stride[N]",
    dtypes={"stride": NARROW_INTEGERS},
    source=_YOLO_SOURCE,
    hints=("performance_mode",),
    deprecated=True,
)
def npu_yolo_boxes_encode(self: Tensor, gt_bboxes: Tensor, stride: Tensor) -> Tensor:
    """YOLO's targets: each true centre's place in its anchor's cell, and the logarithms of growth."""
    _YOLO_SIZE.check(self.shape[0] <= 20480, self.shape[0])
    anchors, truths = Boxes.from_corners(widen(self)), Boxes.from_corners(widen(gt_bboxes))
    within_cell = ((truths.centres - anchors.centres) / stride[:, None] + 0.5).clamp(_YOLO_EPSILON, 1 - _YOLO_EPSILON)
    growth = (truths.sides / anchors.sides).clamp(min=_YOLO_EPSILON)
    return torch.cat([within_cell, growth.log()], 1).to(gt_bboxes.dtype)


def _rotated_parts(boxes: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Centres, sides of at least one, and slopes, from columns of (x1, y1, x2, y2, degrees)."""
    rows = widen(boxes).mT
    upright = Boxes.from_corners(rows)
    sides = upright.sides.clamp(min=1)
    return upright.low + sides / 2, sides, rows[..., 4:].deg2rad().tan()


@operator(
    "npu::npu_rotated_box_encode(Tensor self, Tensor gt_bboxes, Tensor weight) -> Tensor",
    shapes="self[B,5,N] gt_bboxes[B,5,N] weight[5]",
    on_host=("weight",),
)
def npu_rotated_box_encode(self: Tensor, gt_bboxes: Tensor, weight: Tensor) -> Tensor:
    """The weighted shifts, logarithms of growth and changes of slope from rotated anchors to true boxes."""
    centres, sides, slopes = _rotated_parts(self)
    true_centres, true_sides, true_slopes = _rotated_parts(gt_bboxes)
    deltas = torch.cat([(true_centres - centres) / sides, (true_sides / sides).log(), true_slopes - slopes], -1)
    return (deltas * weight.to(deltas.device)).mT.to(self.dtype)


@operator(
    "npu::npu_rotated_box_decode(Tensor self, Tensor deltas, Tensor weight) -> Tensor",
    shapes="self[B,5,N] deltas[B,5,N] weight[5]",
    on_host=("weight",),
)
def npu_rotated_box_decode(self: Tensor, deltas: Tensor, weight: Tensor) -> Tensor:
    """The rotated boxes that `deltas` describe: the inverse of `npu_rotated_box_encode`."""
    centres, sides, slopes = _rotated_parts(self)
    deltas = widen(deltas).mT / weight.to(deltas.device)
    corners = Boxes.from_centres(*_apply(deltas, centres, sides))
    return torch.cat([*corners, (slopes + deltas[..., 4:]).atan().rad2deg()], -1).mT.to(self.dtype)
