"""The anchors that answer for a box, as YOLO chooses them."""

from collections.abc import Sequence

import torch
from torch import Tensor


def box_dtype_check(box: Tensor) -> Tensor:
    return box.float()


def npu_single_level_responsible_flags(
    featmap_size: Sequence[int], gt_bboxes: Tensor, stride: Sequence[int], num_base_anchors: int
) -> Tensor:
    return torch.ops.npu.npu_anchor_response_flags(box_dtype_check(gt_bboxes), featmap_size, stride, num_base_anchors)
