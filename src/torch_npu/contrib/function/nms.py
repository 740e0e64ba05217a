"""Non-maximum suppression over classes, in float16 and with results of a fixed size."""

import torch
from torch import Tensor


def npu_batched_multiclass_nms(
    multi_bboxes: Tensor,
    multi_scores: Tensor,
    score_thr: float = 0.05,
    nms_thr: float = 0.45,
    max_num: int = 50,
    score_factors: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Rows of a box and its score, and their classes. The last column of scores is the background, and is dropped."""
    scores = multi_scores[..., :-1] * (1 if score_factors is None else score_factors.unsqueeze(-1))
    boxes = multi_bboxes.reshape(*scores.shape[:2], -1, 4)
    boxes, scores, classes, _ = torch.ops.npu.npu_batch_nms(
        boxes.half(), scores.half(), score_thr, nms_thr, max_size_per_class=max_num, max_total_size=max_num
    )
    return torch.cat([boxes, scores.unsqueeze(-1)], -1), classes


def npu_multiclass_nms(
    multi_bboxes: Tensor,
    multi_scores: Tensor,
    score_thr: float = 0.05,
    nms_thr: float = 0.45,
    max_num: int = 50,
    score_factors: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The same for one image."""
    found = npu_batched_multiclass_nms(multi_bboxes, multi_scores[None], score_thr, nms_thr, max_num, score_factors)
    return found[0][0], found[1][0]
