import pytest
import torch
from support import assert_same_gradients
from torch.nn import functional
from torch.testing import assert_close

import torch_npu
from torch_npu import contrib
from torch_npu.contrib.function import fuse_add_softmax_dropout, fused_attention

pytestmark = pytest.mark.filterwarnings("ignore:.*deprecated")


def npu(rows):
    return torch.tensor(rows).npu()


def test_iou_has_a_row_for_each_of_the_first_boxes():
    first, second = npu([[0, 0, 0.5, 1], [0, 0, 0.25, 1]]), npu([[0.0, 0, 1, 1]])
    with pytest.warns(FutureWarning, match="contrib.npu_iou is deprecated"):
        assert_close(contrib.npu_iou(first, second, "iou", True), npu([[0.5], [0.25]]), rtol=1e-3, atol=0)
    with pytest.raises(ValueError, match="'iof'"):
        contrib.npu_ptiou(first, second, "iof")


def test_penalised_iou_of_two_squares_apart():
    first, second = npu([[0.0, 0, 2, 2]]), npu([[4.0, 0, 2, 2]])
    assert contrib.npu_giou(first, second).item() == pytest.approx(-4 / 12)
    for function in (contrib.npu_diou, contrib.npu_ciou):
        assert function(first.T, second.T).item() == pytest.approx(-16 / 40)


def test_multiclass_nms_drops_the_background_and_applies_the_factors():
    boxes = npu([[0.0, 0, 10, 10], [1, 0, 10, 10], [20, 20, 30, 30]])
    scores = npu([[0.5, 0, 1], [0.75, 0, 1], [0, 0.5, 1]])
    rows, classes = contrib.npu_multiclass_nms(boxes, scores, max_num=3, score_factors=npu([1, 0.5, 0.25]))
    assert rows.tolist() == [[0, 0, 10, 10, 0.5], [20, 20, 30, 30, 0.125], [0] * 5]
    assert classes.tolist() == [0, 1, 0]


def test_box_coders():
    anchors, truths, stds = npu([[0, 0, 9, 9]]), npu([[5, 0, 14, 9]]), [0.5, 1, 1, 1]
    deltas = contrib.npu_bbox_coder_encode_xyxy2xywh(anchors, truths, stds=stds)
    assert deltas.tolist() == [[1, 0, 0, 0]]
    assert contrib.npu_bbox_coder_decode_xywh2xyxy(anchors, deltas, stds=stds).tolist() == truths.tolist()
    assert contrib.npu_bbox_coder_encode_yolo(anchors, truths, npu([20])).tolist() == [[0.75, 0.5, 0, 0]]
    assert contrib.npu_single_level_responsible_flags([1, 2], truths, [8, 8], 1).tolist() == [0, 1]
    with pytest.raises(ValueError, match=r"\[1, 4\] and \[1, 3\]"):
        contrib.npu_bbox_coder_encode_xyxy2xywh(anchors, truths[:, 1:])


def test_condition_index_put_copies():
    x = npu([1, 2, 3])
    assert_close(contrib.npu_fast_condition_index_put(x, x > 1, 0.0), npu([1, 0, 0]))
    assert_close(contrib.npu_fast_condition_index_put(x, x > 2, 0.5), npu([1, 2, 0.5]))
    with pytest.raises(TypeError, match="int64"):
        contrib.npu_fast_condition_index_put(x, x, 0)


def test_roll_always_shifts_height_and_width():
    x = torch.arange(6).view(1, 2, 3, 1).npu()
    assert contrib.roll(x, (1, -1), (1, 2)).flatten().tolist() == [4, 5, 3, 1, 2, 0]
    with pytest.warns(UserWarning, match="although dims"):
        assert contrib.roll(x, (1, -1), (0, 3)).flatten().tolist() == [4, 5, 3, 1, 2, 0]


@pytest.mark.parametrize("shifts", [(0, 0), (-1, 2), (7, -9)])
def test_roll_and_its_gradient(shifts):
    x = torch.randn(2, 3, 4, 2)
    assert_same_gradients(lambda x: contrib.roll(x, shifts, (1, 2)), lambda x: x.roll(shifts, (1, 2)), x)


def test_batched_nms_keeps_images_apart():
    boxes, scores = npu([[[0.0, 0, 10, 10]], [[1, 0, 10, 10]]]), npu([[[0.5, 0, 1]], [[0, 0.75, 1]]])
    rows, classes = contrib.npu_batched_multiclass_nms(boxes, scores, max_num=1)
    assert (rows.tolist(), classes.tolist()) == ([[[0, 0, 10, 10, 0.5]], [[1, 0, 10, 10, 0.75]]], [[0], [1]])


def test_matmul_transpose():
    operands = torch.randn(2, 3, 4), torch.randn(2, 5, 4)
    assert_same_gradients(contrib.matmul_transpose, lambda *x: torch.einsum("bik,bjk->bij", *x), *operands)


@pytest.mark.parametrize(("length", "gain"), [(128, 1), (5, 2)])
def test_add_softmax_dropout_calls_the_module_only_off_the_fused_sizes(length, gain):
    scores, mask = torch.randn(2, 1, 32, length, 4).npu()
    assert_close(
        fuse_add_softmax_dropout(False, lambda x: 2 * x, mask, scores, 16), gain * (scores / 4 + mask).softmax(3)
    )


def test_fused_attention(internal_formats, monkeypatch):
    monkeypatch.setattr(fused_attention, "_checked", False)
    tokens, mask, vectors = torch.randn(32, 768), torch.randn(2, 1, 16, 16), torch.randn(5, 768)
    operands = [each.half().npu() for each in (tokens, mask, *torch.randn(3, 768, 768) / 32, *vectors)]
    with pytest.raises(RuntimeError, match="must be FRACTAL_NZ"):
        contrib.npu_fused_attention(*operands[:8], 0.125, 1)
    monkeypatch.setattr(fused_attention, "_checked", False)
    operands[:5] = (torch_npu.npu_format_cast(each, torch_npu.Format.FRACTAL_NZ) for each in operands[:5])
    context, norm = contrib.npu_fused_attention_with_layernorm(*operands, 0.125, 1)

    tokens, mask, *rest = (each.cpu().float() for each in operands)
    assert_close(norm.cpu(), functional.layer_norm(tokens, [768], *rest[6:]).half())
    layers = ((norm.cpu().float() @ w + b).half().view(2, 16, 12, 64).transpose(1, 2) for w, b in zip(rest, rest[3:6]))
    expected = functional.scaled_dot_product_attention(*(each.float() for each in layers), mask)
    assert_close(context.cpu().float(), expected.transpose(1, 2).reshape(32, 768), atol=1e-2, rtol=1e-3)
    assert torch.equal(contrib.npu_fused_attention(norm, *operands[1:8], 0.125, 1), context)
