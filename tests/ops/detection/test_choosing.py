import torch
from formulas import call, refused
from support import run_op

# Each of the first three overlaps the next by 3/7, and the last stands alone.
BOXES = torch.tensor([[0.0, 0, 10, 10], [4, 0, 14, 10], [8, 0, 18, 10], [50, 50, 60, 60]])
SCORES = torch.tensor([0.75, 0.5, 0.25, 0.875])


def test_a_suppressed_box_suppresses_no_other():
    def survivors(most, iou, score):
        indices, count = run_op("npu_nms_v4", BOXES, SCORES, most, torch.tensor(iou), torch.tensor(score))
        return indices[:count].tolist()

    assert survivors(5, 0.4, 0.0) == [3, 0, 2]
    assert survivors(5, 0.5, 0.3) == [3, 0, 1]
    assert survivors(2, 0.4, 0.0) == [3, 0]


def test_nms_with_mask():
    rows = torch.cat([BOXES, torch.tensor([[4.0], [3], [2], [1]])], 1)
    boxes, positions, mask = run_op("npu_nms_with_mask", rows, 0.4)
    assert torch.equal(boxes, rows) and positions.tolist() == [0, 1, 2, 3] and mask.tolist() == [1, 0, 1, 1]


def test_rotated_nms():
    bars = torch.tensor([[0.0, 0, 10, 1, 0], [0, 0, 10, 1, 90], [0, 0, 10, 1, 2]])
    kept, count = run_op("npu_nms_rotated", bars, SCORES[:3].flip(0), 0.5)
    assert kept.tolist() == [2, 1] and count.tolist() == [2]


def test_batch_nms_keeps_classes_apart_and_pads_with_zeros():
    table = torch.stack([SCORES, torch.tensor([0, 0.625, 0, 0])], 1)
    boxes, scores, classes, counts = run_op("npu_batch_nms", BOXES[None, :, None], table[None], 0.1, 0.4, 2, 4)
    assert boxes[0].tolist() == [*BOXES[[3, 0, 1]].tolist(), [0] * 4]
    assert (scores.tolist(), classes.tolist(), counts.tolist()) == ([[0.875, 0.75, 0.625, 0]], [[0, 0, 1, 0]], [3])


def test_anchor_response_flags():
    flags = run_op("npu_anchor_response_flags", BOXES[[0, 2]], [2, 3], [8, 4], 2)
    assert flags.view(2, 3, 2).tolist() == [[[0, 0]] * 3, [[1, 1], [1, 1], [0, 0]]]


def test_grid_assign_positive():
    overlaps = torch.tensor([[0.9, 0.1, 0.8, 0.0, 0.0], [0.2, 0.3, 0.0, 0.3, 0.1]])
    best = [each for values, at in (overlaps.max(0), overlaps.max(1)) for each in (values, at.int())]
    arguments = torch.zeros(5), overlaps, torch.tensor([1, 1, 0, 1, 1], dtype=torch.uint8), *best, 2, 0.5, 0.2
    assert run_op("npu_grid_assign_positive", *arguments, True).tolist() == [1, 2, 0, 2, 0]
    assert run_op("npu_grid_assign_positive", *arguments, False).tolist() == [1, 2, 0, 0, 0]


def test_sub_sample_fills_its_quota_with_negatives():
    labels = torch.tensor([1] * 3 + [0] * 20 + [-1] * 5).int()
    for fraction, positives in [(0.25, 2), (0.75, 3)]:
        kept = run_op("npu_sub_sample", labels, 8, fraction)
        assert ((kept == 1).sum(), (kept == 0).sum()) == (positives, 8 - positives)
        assert ((kept == labels) | (kept == -1)).all()


def test_random_choice_with_mask():
    x = torch.eye(6, dtype=torch.bool)
    chosen, valid = run_op("npu_random_choice_with_mask", x, 4, 1, 2)
    assert x[chosen[:, 0], chosen[:, 1]].all() and valid.all() and len(chosen.unique(dim=0)) == 4
    assert torch.equal(run_op("npu_random_choice_with_mask", x, 4, 1, 2)[0], chosen)
    assert run_op("npu_random_choice_with_mask", x, 8)[1].tolist() == [True] * 6 + [False] * 2


def test_grid_assign_positive_refuses_a_missing_true_box():
    def assign(box, count=1):
        ones, first = torch.ones(1), torch.zeros(1).int()
        return call(
            "npu_grid_assign_positive", ones, ones[None], ones, ones, first + box, ones, first, count, 0, 2, True
        )

    assert assign(0).tolist() == [1]
    with refused("argmax_overlaps must lie in [0, 1)"):
        assign(1)
    with refused("num_gts must be at least 0"):
        assign(0, count=-1)


NO_BOXES = torch.empty(1, 0, 1, 4), torch.empty(1, 0, 2), 0.1, 0.4, 2, 4
SIX_DIMENSIONS = torch.ones([1] * 6, dtype=torch.bool)


def test_those_calls_are_computed_without_rules(rules_off):
    assert call("npu_random_choice_with_mask", SIX_DIMENSIONS, 1)[0].tolist() == [[0] * 6]
    assert call("npu_batch_nms", *NO_BOXES)[3].tolist() == [0]
