"""The IoU operators with the argument conventions of detection libraries."""

import torch
from torch import Tensor

from torch_npu.contrib._checks import deprecated, expect


def npu_iou(
    boxes1: Tensor, boxes2: Tensor, mode: str = "ptiou", is_normalized: bool = False, normalized_scale: float = 100.0
) -> Tensor:
    """One row for each of `boxes1`. Normalised boxes are scaled up, because the operator adds 0.01 to each side."""
    deprecated("npu_iou", "torch_npu.npu_iou")
    expect(mode in ("iou", "ptiou"), f"Expected mode in [iou, ptiou], but got {mode!r}")
    scale = normalized_scale if is_normalized else 1
    return getattr(torch.ops.npu, f"npu_{mode}")(boxes2.float() * scale, boxes1.float() * scale)


npu_ptiou = npu_iou


def npu_giou(boxes1: Tensor, boxes2: Tensor, is_permuted: bool = True) -> Tensor:
    """Pairs of (x, y, w, h) boxes: rows if `is_permuted`, else columns."""
    deprecated("npu_giou", "torch_npu.npu_giou")
    expect(boxes1.shape == boxes2.shape, f"Expected boxes of one shape, but got {boxes1.shape} and {boxes2.shape}")
    return torch.ops.npu.npu_giou(*(each.float().T if is_permuted else each.float() for each in (boxes1, boxes2)), True)


def npu_diou(boxes1: Tensor, boxes2: Tensor, trans: bool = True, is_cross: bool = False, mode: int = 0) -> Tensor:
    deprecated("function.npu_diou", "torch_npu.npu_diou")
    return torch.ops.npu.npu_diou(boxes1, boxes2, trans, is_cross, mode)


def npu_ciou(boxes1: Tensor, boxes2: Tensor, trans: bool = True, is_cross: bool = False, mode: int = 0) -> Tensor:
    deprecated("function.npu_ciou", "torch_npu.npu_ciou")
    return torch.ops.npu.npu_ciou(boxes1, boxes2, trans, is_cross, mode, atan_sub_flag=True)
