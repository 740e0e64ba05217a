"""Non-maximum suppression."""

from collections.abc import Callable

import torch
from torch import Tensor

from npusim.device.dry_runs import is_outlining
from npusim.numerics.dtypes import widen
from npusim.numerics.preconditions import has_values, require_choice, require_range
from npusim.numerics.shapes import require_shapes
from npusim.ops.detection.boxes import Boxes, area
from npusim.ops.detection.rotated import centre_form, overlap_ratio, shared_area
from npusim.ops.limits import limit
from npusim.ops.registry import operator

_SOURCE = "op-plugin:op_plugin/ops/aclops/BatchNMSKernelNpu.cpp"
_SOME_BOXES = limit(
    "npu_batch_nms.empty",
    "takes no empty `self`",
    "Skip the call.",
    source=_SOURCE,
    proof="sample(npu_batch_nms, self=f32(2, <<0|5>>, 1, 4), scores=f32(2, <<0|5>>, 3))",
)


def _upright_iou(box: Tensor, others: Tensor) -> Tensor:
    first, second = Boxes.from_corners(box), Boxes.from_corners(others)
    shared = area(first.shared_sides(second).clamp(min=0))
    return shared / (area(first.sides) + area(second.sides) - shared).clamp(min=1e-12)


def _rotated_iou(box: Tensor, others: Tensor) -> Tensor:
    return overlap_ratio(box, others, shared_area(box, others))


def _ranking(scores: Tensor, threshold: float) -> Tensor:
    """The positions of the scores above the threshold, best first."""
    order = scores.argsort(descending=True, stable=True)
    return order[widen(scores)[order] > threshold]


def _suppress(
    boxes: Tensor, queue: Tensor, threshold: float, most: int, iou: Callable[[Tensor, Tensor], Tensor] = _upright_iou
) -> Tensor:
    """Take boxes in the order of `queue`, dropping each that overlaps one already taken."""
    kept: list[int] = []
    while len(queue) and len(kept) < most:
        kept.append(int(queue[0]))
        queue = queue[1:]
        queue = queue[~(iou(boxes[kept[-1]], boxes[queue]) > threshold)]
    return torch.tensor(kept, dtype=torch.int32)


@operator(
    """npu::npu_nms_v4(Tensor self, Tensor scores, Scalar max_output_size, Tensor iou_threshold,
    Tensor scores_threshold, bool pad_to_max_output_size=False) -> (Tensor, Tensor)""",
    shapes="self[N,4] scores[N] iou_threshold[]|[1] scores_threshold[]|[1]",
    hints=("pad_to_max_output_size",),
    limits="The indices always have `max_output_size` entries, as upstream allocates them, and are padded with zeros.",
    deprecated=True,
)
def npu_nms_v4(
    self: Tensor, scores: Tensor, max_output_size: int, iou_threshold: Tensor, scores_threshold: Tensor
) -> tuple[Tensor, Tensor]:
    """The indices of the boxes that survive non-maximum suppression, and their number.
    A box may be given by either pair of opposite corners.
    """
    require_range("max_output_size", max_output_size, 0)
    indices, count = self.new_zeros(int(max_output_size), dtype=torch.int32), self.new_zeros((), dtype=torch.int32)
    if not has_values(self):
        return indices, count
    boxes = torch.cat(widen(self).unflatten(1, (2, 2)).aminmax(dim=1), 1)
    kept = _suppress(boxes, _ranking(scores, float(scores_threshold)), float(iou_threshold), len(indices))
    indices[: len(kept)] = kept
    return indices, count.fill_(len(kept))


@operator(
    "npu::npu_nms_with_mask(Tensor input, Scalar iou_threshold) -> (Tensor, Tensor, Tensor)",
    shapes="input[_,5|8]",
    deprecated=True,
)
def npu_nms_with_mask(input: Tensor, iou_threshold: float) -> tuple[Tensor, Tensor, Tensor]:
    """Non-maximum suppression as a mask.
    Rows are a box and its score, already sorted by score. They all come back, with a mask of those to keep.
    """
    boxes, positions = input[:, :5].clone(), torch.arange(input.shape[0], dtype=torch.int32, device=input.device)
    mask = torch.zeros_like(positions, dtype=torch.uint8)
    if has_values(input):
        mask[_suppress(widen(boxes), positions, iou_threshold, len(boxes))] = 1
    return boxes, positions, mask


@operator(
    """npu::npu_nms_rotated(Tensor self, Tensor scores, float iou_threshold, float scores_threshold=0,
    int max_output_size=-1, int mode=0) -> (Tensor, Tensor)""",
    shapes="self[N,5] scores[N]",
    dynamic_shape="There is an index for each box that survives. A call without values gives as many as could.",
    deprecated=True,
)
def npu_nms_rotated(
    self: Tensor, scores: Tensor, iou_threshold: float, scores_threshold: float, max_output_size: int, mode: int
) -> tuple[Tensor, Tensor]:
    """The indices of the rotated boxes that survive non-maximum suppression, and their number."""
    require_choice("mode", mode, 0, 1)
    most = self.shape[0] if max_output_size < 0 else torch.sym_min(self.shape[0], max_output_size)
    if not has_values(self):
        count = most if is_outlining() else torch.library.get_ctx().new_dynamic_size()
        return self.new_empty(count, dtype=torch.int32), self.new_empty(1, dtype=torch.int32)
    boxes = centre_form(self, mode == 1)
    kept = _suppress(boxes, _ranking(scores, scores_threshold), iou_threshold, most, _rotated_iou)
    return kept, kept.new_tensor([len(kept)])


@operator(
    """npu::npu_batch_nms(Tensor self, Tensor scores, float score_threshold, float iou_threshold,
    int max_size_per_class, int max_total_size, bool change_coordinate_frame=False, bool transpose_box=False)
    -> (Tensor, Tensor, Tensor, Tensor)""",
    deprecated=True,
)
def npu_batch_nms(
    self: Tensor,
    scores: Tensor,
    score_threshold: float,
    iou_threshold: float,
    max_size_per_class: int,
    max_total_size: int,
    transpose_box: bool,
) -> tuple[Tensor, ...]:
    """Suppress within each class of each image, then keep the image's best. Classes may share one set of boxes."""
    _SOME_BOXES.require(self.numel() > 0, "The input tensor [self] is an empty tensor.")
    require_shapes(f"scores[B,N,C+] self[{'B,4,N,1|C' if transpose_box else 'B,N,1|C,4'}]", scores=scores, self=self)
    require_range("max_size_per_class", max_size_per_class, 0)
    require_range("max_total_size", max_total_size, 1)
    slots, counts = (self.shape[0], max_total_size), self.new_zeros(self.shape[0], dtype=torch.int32)
    best_boxes, best_scores, best_classes = self.new_zeros(*slots, 4), self.new_zeros(slots), self.new_zeros(slots)
    if not has_values(self):
        return best_boxes, best_scores, best_classes, counts
    boxes = widen(self.movedim(1, 3) if transpose_box else self)
    for image, (candidates, table) in enumerate(zip(boxes.expand(*scores.shape, 4), scores)):
        survivors = [
            _suppress(candidates[:, label], _ranking(column, score_threshold), iou_threshold, max_size_per_class)
            for label, column in enumerate(table.T)
        ]
        anchors = torch.cat(survivors)
        labels = torch.repeat_interleave(torch.tensor([len(each) for each in survivors]))
        best = _ranking(table[anchors, labels], score_threshold)[:max_total_size]
        counts[image] = found = len(best)
        best_boxes[image, :found] = candidates[anchors[best], labels[best]]
        best_scores[image, :found] = table[anchors[best], labels[best]]
        best_classes[image, :found] = labels[best]
    return best_boxes, best_scores, best_classes, counts
