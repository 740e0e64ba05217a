import math

import pytest
import torch
from support import run_op
from torch.testing import assert_close

import torch_npu

ANCHOR, TRUTH = torch.tensor([[10.0, 10, 19, 29]]), torch.tensor([[10.0, 5, 29, 14]])
STATISTICS = 0.25, 0.0, 0.0, 0.0, 0.5, 1.0, 1.0, 2.0
DELTAS = torch.tensor([[0.5, -0.5, math.log(2), math.log(0.5) / 2]])


@pytest.mark.parametrize(("chip", "precision"), [("910B", 1e-3), ("950", 1e-6)])
def test_encode(chip, precision, use_chip, monkeypatch):
    monkeypatch.setenv("NPUSIM_DISABLE", "aclop-only")  # which refuses it on the 950
    use_chip(chip)
    assert_close(run_op("npu_bounding_box_encode", ANCHOR, TRUTH, *STATISTICS), DELTAS, rtol=precision, atol=0)


@pytest.mark.parametrize(
    ("shape", "clip", "expected"),
    [([99, 99], 0.01, [10.0, 5, 29, 14]), ([12, 20], 0.01, [10.0, 5, 19, 11]), ([99, 99], 1.0, [15.0, 0, 24, 19])],
)
def test_decode_inverts_encode_within_its_bounds(shape, clip, expected):
    assert_close(run_op("npu_bounding_box_decode", ANCHOR, DELTAS, *STATISTICS, shape, clip), torch.tensor([expected]))


def test_yolo_encode():
    anchor, truth = torch.tensor([[0.0, 0, 8, 8]]), torch.tensor([[-2.0, 98, 14, 102]])
    expected = torch.tensor([[0.75, 1 - 1e-6, math.log(2), math.log(0.5)]])
    assert_close(run_op("npu_yolo_boxes_encode", anchor, truth, torch.tensor([8]).int()), expected)
    boxes, strides = anchor.repeat(20481, 1).npu(), torch.ones(20481).int().npu()
    assert len(torch_npu.npu_yolo_boxes_encode(boxes[1:], boxes[1:], strides[1:])) == 20480
    with pytest.raises(RuntimeError, match="at most 20480"):
        torch_npu.npu_yolo_boxes_encode(boxes, boxes, strides)


def test_rotated_coders():
    anchor, truth = torch.tensor([[0.0, 0, 4, 2, 0], [1, 1, 9, 3, 45]]).view(2, 1, 5, 1)
    weight = torch.tensor([1.0, 2, 1, 1, 3])
    deltas = torch.tensor([0.75, 1, math.log(2), 0, 3]).view(1, 5, 1)
    assert_close(run_op("npu_rotated_box_encode", anchor, truth, weight), deltas)
    assert_close(run_op("npu_rotated_box_decode", anchor, deltas, weight), truth)
