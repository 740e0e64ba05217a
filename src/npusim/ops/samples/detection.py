"""Samples of the detection operators."""

import torch
from torch import Tensor

from npusim.ops.samples import Calls, call, floats, integers, listed, samples, scales

_STATISTICS = 0.0, 0.0, 0.1, 0.1, 1.0, 1.0, 0.5, 0.5


def _boxes(*counts: int, dtype: torch.dtype = torch.float32) -> Tensor:
    """Rows of (x1, y1, x2, y2)."""
    low = 4 * scales(*counts, 2)
    return torch.cat([low, low + 4 * scales(*counts, 2)], -1).to(dtype)


def _with_fifth(*counts: int) -> Tensor:
    """Boxes, each with an angle or a score."""
    return torch.cat([_boxes(*counts), 30 * scales(*counts, 1)], -1)


def _regions(*counts: int) -> Tensor:
    return torch.cat([integers(*counts, 1, high=2, dtype=torch.float32), _boxes(*counts)], -1)


@samples("npu_bounding_box_encode")
def _encode() -> Calls:
    yield call(_boxes(3), _boxes(3), *_STATISTICS)


@samples("npu_bounding_box_decode")
def _decode() -> Calls:
    yield call(_boxes(3, dtype=torch.float16), floats(3, 4), *_STATISTICS, [16, 16], 0.1)


@samples("npu_yolo_boxes_encode")
def _yolo() -> Calls:
    yield call(_boxes(3), _boxes(3), listed([8, 8, 16]))


@samples("npu_rotated_box_encode", "npu_rotated_box_decode")
def _rotated_coders() -> Calls:
    yield call(_with_fifth(2, 3).mT, _with_fifth(2, 3).mT / 4, scales(5))


@samples("npu_iou", "npu_ptiou")
def _pairwise() -> Calls:
    yield call(_boxes(3), _boxes(2))
    yield call(_boxes(3, dtype=torch.float16), _boxes(2, dtype=torch.float16), 1)


@samples("npu_giou", "npu_diou", "npu_ciou", "_npu_ciou")
def _paired() -> Calls:
    yield call(scales(4, 3), scales(4, 3), True, False)


@samples("npu_diou", "npu_ciou", "_npu_ciou")
def _crossed() -> Calls:
    yield call(_boxes(3).T, _boxes(2, dtype=torch.float16).T, False, True, 1)


@samples("npu_giou_backward", "npu_diou_backward")
def _paired_backward() -> Calls:
    yield call(scales(3), scales(4, 3), scales(4, 3), True)


@samples("npu_ciou_backward")
def _ciou_backward() -> Calls:
    yield call(scales(1, 3), scales(4, 3), scales(4, 3), scales(1, 3), True, False)


@samples("npu_rotated_overlaps", "npu_rotated_iou")
def _rotated() -> Calls:
    yield call(_with_fifth(2, 3), _with_fifth(2, 4))
    yield call(_with_fifth(1, 3), _with_fifth(1, 2), True)


@samples("npu_roi_align")
def _roi_align() -> Calls:
    yield call(floats(2, 3, 6, 7), _regions(4), 0.5, 2, 3, 2, 1)
    yield call(scales(2, 3, 6, 7), _regions(4), 0.5, 2, 2, 0, 2)


@samples("npu_roi_alignbk")
def _roi_align_backward() -> Calls:
    yield call(floats(4, 3, 2, 3), _regions(4), [2, 3, 6, 7], 3, 2, 0.5, 2)


@samples("npu_ps_roi_pooling")
def _position_sensitive() -> Calls:
    yield call(floats(2, 12, 6, 7), _regions(2, 3).mT, 0.5, 2, 3)


@samples("npu_ps_roi_pooling_backward")
def _position_sensitive_backward() -> Calls:
    yield call(floats(6, 3, 2, 2), _regions(2, 3).mT, 0.5, 2, 3, [6, 7])


@samples("npu_nms_v4")
def _nms_v4() -> Calls:
    yield call(_boxes(6), scales(6), 4, torch.tensor(0.5), torch.tensor(0.6))


@samples("npu_nms_with_mask")
def _nms_with_mask() -> Calls:
    yield call(_with_fifth(6), 0.5)


@samples("npu_nms_rotated")
def _nms_rotated() -> Calls:
    yield call(_with_fifth(6), scales(6), 0.5)
    yield call(_with_fifth(6), scales(6), 0.5, 0.6, 2, 1)


@samples("npu_batch_nms")
def _batch_nms() -> Calls:
    yield call(_boxes(2, 5, 1), scales(2, 5, 3), 0.6, 0.5, 2, 4)
    yield call(_boxes(2, 5, 3).movedim(3, 1), scales(2, 5, 3), 0.6, 0.5, 2, 4, transpose_box=True)


@samples("npu_anchor_response_flags")
def _anchor_flags() -> Calls:
    yield call(_boxes(3), [2, 3], [4, 4], 2)


@samples("npu_grid_assign_positive")
def _grid_assign() -> Calls:
    for assigns_all in (True, False):
        overlaps, flags = torch.rand(2, 5), listed([1, 1, 0, 1, 1], torch.uint8)
        best = [each for values, at in (overlaps.max(0), overlaps.max(1)) for each in (values, at.int())]
        yield call(torch.zeros(5), overlaps, flags, *best, 2, 0.5, 0.2, assigns_all)


@samples("npu_sub_sample")
def _sub_sample() -> Calls:
    yield call(integers(12, low=-1, high=2), 4, 0.5)


@samples("npu_random_choice_with_mask")
def _random_choice() -> Calls:
    yield call(floats(3, 4) > 0, 2)
    yield call(floats(12) > 0, 16, 1, 2)
