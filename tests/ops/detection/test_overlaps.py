import math

import pytest
import torch
from support import assert_same_gradients, run_op
from torch.testing import assert_close

import torch_npu

BOXES = torch.tensor([[0.0, 0, 100, 100], [300, 300, 400, 400], [50, 0, 100, 100]])
TRUTHS = torch.tensor([[50.0, 0, 250, 100], [0, 0, 100, 100]])


@pytest.mark.parametrize(("name", "chip"), [("npu_iou", "910B"), ("npu_iou", "950"), ("npu_ptiou", "910B")])
def test_pairwise_iou(name, chip, use_chip):
    use_chip(chip)
    for mode, expected in enumerate([[[0.2, 0, 0.25], [1, 0, 0.5]], [[0.25, 0, 0.25], [1, 0, 0.5]]]):
        assert_close(run_op(name, BOXES, TRUTHS, mode), torch.tensor(expected), rtol=1e-3, atol=0)


def textbook(kind, first, second):
    (x, y, w, h), (u, v, s, t) = first, second
    left, right = torch.stack([x - w / 2, u - s / 2]), torch.stack([x + w / 2, u + s / 2])
    top, bottom = torch.stack([y - h / 2, v - t / 2]), torch.stack([y + h / 2, v + t / 2])
    shared = (right.amin(0) - left.amax(0)).relu() * (bottom.amin(0) - top.amax(0)).relu()
    wide, tall, union = right.amax(0) - left.amin(0), bottom.amax(0) - top.amin(0), w * h + s * t - shared
    iou = shared / union
    if kind == "giou":
        return (iou - 1 + union / (wide * tall))[:, None]
    diou = iou - ((x - u) ** 2 + (y - v) ** 2) / (wide**2 + tall**2)
    aspect = 4 / math.pi**2 * (torch.atan(s / t) - torch.atan(w / h)) ** 2
    return (diou if kind == "diou" else diou - (aspect / (1 - iou + aspect)).detach() * aspect)[None]


@pytest.mark.parametrize("kind", ["giou", "diou", "ciou"])
def test_penalised_forms(kind):
    boxes = torch.rand(2, 4, 20) + 0.2
    assert_close(run_op(f"npu_{kind}", *boxes, True, False), textbook(kind, *boxes))
    fused = getattr(torch_npu, f"npu_{kind}")
    assert_same_gradients(lambda *x: fused(*x, True, False), lambda *x: textbook(kind, *x), *boxes)
    with pytest.raises(RuntimeError, match="takes only trans=True"):
        fused(*boxes.npu().requires_grad_(), False, False).sum().backward()


def test_ciou_crosses_every_pair_and_returns_the_aspect_gap():
    first, second = torch.rand(4, 3) + 0.2, torch.rand(4, 2) + 0.2
    score, gap = run_op("_npu_ciou", first, second, True, True, 0, True)
    assert_close(score, textbook("ciou", first.repeat(1, 2), second.repeat_interleave(3, 1)).view(2, 3))
    assert_close(gap, (second[2] / second[3]).atan()[:, None] - (first[2] / first[3]).atan())


def test_ciou_on_the_950_takes_multiples_of_1024(use_chip):
    use_chip("950")
    boxes = torch.ones(4, 1024).npu()
    assert torch_npu.npu_ciou(boxes, boxes, True, False).min().item() == pytest.approx(1)
    with pytest.raises(RuntimeError, match="multiple of 1024"):
        torch_npu.npu_ciou(boxes[:, 1:], boxes[:, 1:], True, False)


def test_rotated_overlaps_of_known_shapes():
    square = torch.tensor([[[0.0, 0, 2, 2, 0]]])
    others = torch.tensor([[[0.0, 0, 2, 2, 45], [0, 0, 2, 2, 90], [2, 0, 2, 2, 0], [1, 0, 4, 1, 0], [9, 9, 1, 1, 30]]])
    shared = torch.tensor([[[8 * (math.sqrt(2) - 1), 4, 0, 2, 0]]])
    assert_close(run_op("npu_rotated_overlaps", square, others), shared)
    assert_close(run_op("npu_rotated_iou", square, others), shared / (torch.tensor([8, 8, 8, 8, 5]) - shared))
    assert_close(run_op("npu_rotated_iou", square, others, False, 1), shared / 4)
    corners = torch.tensor([[[0.0, 0, 4, 2, 0], [0, 0, 4, 2, 90]]])
    assert run_op("npu_rotated_overlaps", corners, corners, True).tolist() == [[[8, 4], [4, 8]]]


def test_rotated_overlaps_agree_with_counting_points():
    boxes = torch.rand(1, 8, 5) * torch.tensor([2, 2, 3, 3, 360])
    axis = torch.arange(-3, 5, 0.02)
    x, y, width, height, degrees = boxes[0].T[..., None]
    local = (torch.complex(*torch.cartesian_prod(axis, axis).T) - torch.complex(x, y)) * (-1j * degrees.deg2rad()).exp()
    inside = ((local.real.abs() < width / 2) & (local.imag.abs() < height / 2)).float()
    assert_close(run_op("npu_rotated_overlaps", boxes, boxes)[0], inside @ inside.T * 0.02**2, atol=0.03, rtol=0)


def test_rotated_iou_takes_at_most_1600_queries():
    boxes = torch.ones(1, 1601, 5).npu()
    assert torch_npu.npu_rotated_iou(boxes[:, :1], boxes[:, 1:]).sum().item() == pytest.approx(1600)
    with pytest.raises(RuntimeError, match="at most 1600"):
        torch_npu.npu_rotated_iou(boxes[:, :1], boxes)


@pytest.mark.parametrize("name", ["v_threshold", "e_threshold"])
def test_rotated_iou_does_not_drop_a_tolerance(name):
    boxes = torch.ones(1, 1, 5).npu()
    assert torch_npu.npu_rotated_iou(boxes, boxes, **{name: 0.0}).item() == pytest.approx(1)
    with pytest.raises(NotImplementedError, match=name):
        torch_npu.npu_rotated_iou(boxes, boxes, **{name: 0.5})
