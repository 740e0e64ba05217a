"""Boxes as regression targets, in float32."""

from collections.abc import Sequence

import torch
from torch import Tensor

from torch_npu.contrib._checks import expect, expect_paired_boxes

Four = Sequence[float] | None


def _statistics(means: Four, stds: Four) -> list[float]:
    for name, values in (("means", means), ("stds", stds)):
        expect(values is None or len(values) == 4, f"Expected 4 {name}, but got {values}")
    return [*([0.0] * 4 if means is None else means), *([1.0] * 4 if stds is None else stds)]


def npu_bbox_coder_encode_yolo(bboxes: Tensor, gt_bboxes: Tensor, stride: Tensor) -> Tensor:
    expect_paired_boxes(bboxes, gt_bboxes)
    return torch.ops.npu.npu_yolo_boxes_encode(bboxes.float(), gt_bboxes.float(), stride.int())


def npu_bbox_coder_encode_xyxy2xywh(
    bboxes: Tensor,
    gt_bboxes: Tensor,
    means: Four = None,
    stds: Four = None,
    is_normalized: bool = False,
    normalized_scale: float = 10000.0,
) -> Tensor:
    """Normalised boxes are scaled up, because the operator adds one to each side."""
    expect_paired_boxes(bboxes, gt_bboxes)
    boxes = (each.float() * (normalized_scale if is_normalized else 1) for each in (bboxes, gt_bboxes))
    return torch.ops.npu.npu_bounding_box_encode(*boxes, *_statistics(means, stds))


def npu_bbox_coder_decode_xywh2xyxy(
    bboxes: Tensor,
    pred_bboxes: Tensor,
    means: Four = None,
    stds: Four = None,
    max_shape: Sequence[int] | None = None,
    wh_ratio_clip: float = 0.016,
) -> Tensor:
    expect_paired_boxes(bboxes, pred_bboxes)
    settings = *_statistics(means, stds), (9999, 9999) if max_shape is None else max_shape, wh_ratio_clip
    return torch.ops.npu.npu_bounding_box_decode(bboxes.float(), pred_bboxes.float(), *settings)
