"""Intersection over union of axis-aligned boxes, and its generalised, distance and complete forms."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from npusim.device.calls import Arguments
from npusim.numerics.dtypes import widen
from npusim.numerics.preconditions import has_values, require_choice
from npusim.numerics.shapes import require_shapes
from npusim.ops.detection.boxes import Boxes, area, half_precision
from npusim.ops.gradients import pull_back
from npusim.ops.limits import limit, page
from npusim.ops.registry import operator
from npusim.rules.rule import Rule
from npusim.target import machine
from npusim.target.chips import BEFORE_950, ONLY_950, Family
from npusim.target.errors import require

_SIDE_MARGIN = 0.01  # what npu_iou adds to each side, so that no area is zero
_EPSILON = 1e-9
_PAIRWISE: dict[str, Any] = {
    "shapes": "bboxes[_,4] gtboxes[_,4]",
    "limits": "Before the 950 it has float16's precision, as on the chip, but large areas do not overflow.",
    "deprecated": True,
}


@operator("npu::npu_ptiou(Tensor bboxes, Tensor gtboxes, int mode=0) -> Tensor", **_PAIRWISE)
@operator("npu::npu_iou(Tensor bboxes, Tensor gtboxes, int mode=0) -> Tensor", **_PAIRWISE)
def npu_iou(bboxes: Tensor, gtboxes: Tensor, mode: int) -> Tensor:
    """The intersection over union of every pair of boxes.
    One row for each of `gtboxes`. Mode 1 divides by that box's area instead of the union.
    """
    require_choice("mode", mode, 0, 1)
    if machine.chip().family is Family.A5:
        boxes, truths = Boxes.from_corners(widen(bboxes)), Boxes.from_corners(widen(gtboxes)[:, None])
        shared = area((boxes.shared_sides(truths) + _SIDE_MARGIN).clamp(min=0))
        own, true = area(boxes.sides + _SIDE_MARGIN), area(truths.sides + _SIDE_MARGIN)
        return (shared / (true if mode else own + true - shared)).to(bboxes.dtype)
    # The older kernel takes float16, and widens the boxes but not their intersection.
    boxes, truths = Boxes.from_corners(bboxes.half().float()), Boxes.from_corners(gtboxes.half().float()[:, None])
    shared = area(boxes.shared_sides(truths).clamp(min=0))
    own, true = (half_precision(area(half_precision(each.sides + _SIDE_MARGIN))) for each in (boxes, truths))
    return (shared / (true if mode else own + true - shared)).half().to(bboxes.dtype)


# Given boxes, truths, their IoU and their union: what a form of IoU subtracts from the plain one.
Penalty = Callable[[Boxes, Boxes, Tensor, Tensor], Tensor]


def _empty_hull(boxes: Boxes, truths: Boxes, iou: Tensor, union: Tensor) -> Tensor:
    hull = area(boxes.hull_sides(truths)) + _EPSILON
    return (hull - union) / hull


def _distance(boxes: Boxes, truths: Boxes, iou: Tensor, union: Tensor) -> Tensor:
    return (boxes.centres - truths.centres).square().sum(-1) / (boxes.hull_sides(truths).square().sum(-1) + _EPSILON)


def _aspect_gap(boxes: Boxes, truths: Boxes) -> Tensor:
    own, true = (torch.atan(each.sides[..., 0] / (each.sides[..., 1] + _EPSILON)) for each in (boxes, truths))
    return true - own


def _distance_and_aspect(boxes: Boxes, truths: Boxes, iou: Tensor, union: Tensor) -> Tensor:
    mismatch = (2 / math.pi * _aspect_gap(boxes, truths)).square()
    weight = (mismatch / (1 - iou + mismatch).clamp(min=_EPSILON)).detach()  # a constant, as CIoU is defined
    return _distance(boxes, truths, iou, union) + weight * mismatch


def _pair(bboxes: Tensor, gtboxes: Tensor, trans: bool, is_cross: bool) -> tuple[Boxes, Boxes]:
    """Boxes come as columns: (x, y, w, h) if `trans`, else (x1, y1, x2, y2)."""
    rows = widen(bboxes).T[None], widen(gtboxes).T.unsqueeze(1 if is_cross else 0)
    boxes, truths = (Boxes.from_centres(*row.split(2, -1)) if trans else Boxes.from_corners(row) for row in rows)
    return boxes, truths


def _score(penalty: Penalty, bboxes: Tensor, gtboxes: Tensor, trans: bool, is_cross: bool, mode: int) -> Tensor:
    require_choice("mode", mode, 0, 1)
    require_shapes("self[4,N] gtboxes[4,_]" if is_cross else "self[4,N] gtboxes[4,N]", self=bboxes, gtboxes=gtboxes)
    boxes, truths = _pair(bboxes, gtboxes, trans, is_cross)
    shared = area(boxes.shared_sides(truths).clamp(min=0))
    union = area(boxes.sides) + area(truths.sides) - shared + _EPSILON
    iou = shared / (area(truths.sides) + _EPSILON if mode else union)
    return (iou - penalty(boxes, truths, iou, union)).to(
        torch.float16 if gtboxes.dtype == torch.float16 else bboxes.dtype
    )


_PLAIN_SETTINGS = "takes only `trans=True`, `is_cross=False` and `mode=0`"
_SETTINGS_CURE = "Pass paired boxes as columns of (x, y, w, h), with trans=True."
_GIOU_SETTINGS = limit(
    "npu_giou.settings",
    _PLAIN_SETTINGS,
    _SETTINGS_CURE,
    source="op-plugin:op_plugin/ops/aclops/GiouKernelNpu.cpp",
    proof="sample(npu_giou, trans=<<False|True>>)",
)
_BACKWARD_SETTINGS: dict[Penalty, Rule] = {
    _empty_hull: _GIOU_SETTINGS,
    _distance: limit(
        "npu_diou_backward.settings",
        _PLAIN_SETTINGS,
        _SETTINGS_CURE,
        source=page("npu_diou", beta=True),
        proof="sample(npu_diou_backward, trans=<<False|True>>)",
    ),
    _distance_and_aspect: limit(
        "npu_ciou_backward.settings",
        _PLAIN_SETTINGS,
        _SETTINGS_CURE,
        source=page("npu_ciou", beta=True),
        proof="sample(npu_ciou_backward, trans=<<False|True>>)",
    ),
}
_CIOU_ON_950 = limit(
    "npu_ciou.size",
    "needs `is_cross=False` and a multiple of 1024 boxes",
    "Pad the boxes, and pair them.",
    ONLY_950,
    page("npu_ciou", beta=True),
    proof="sample(npu_ciou, self=f32(4, <<1000|1024>>), gtboxes=f32(4, <<1000|1024>>))",
)


def _backward(
    penalty: Penalty, grad: Tensor, bboxes: Tensor, gtboxes: Tensor, trans: bool, is_cross: bool, mode: int
) -> tuple[Tensor, ...]:
    _BACKWARD_SETTINGS[penalty].check(trans and not is_cross and not mode, f"{trans=}, {is_cross=}, {mode=}")
    require_shapes("bboxes[4,N] gtboxes[4,_]", bboxes=bboxes, gtboxes=gtboxes)
    score = functools.partial(_score, penalty, trans=trans, is_cross=is_cross, mode=mode)
    scores, found = score(bboxes, gtboxes), [widen(bboxes), widen(gtboxes)]
    require(grad.numel() == scores.numel(), f"grad must have {scores.numel()} elements, but has {list(grad.shape)}")
    if has_values(grad):
        found = pull_back(score, found, [widen(grad).reshape(scores.shape)])
    return tuple(gradient.to(scores.dtype) for gradient in found)


def _gradient_by(name: str, *atan_sub: None) -> Callable[..., Arguments]:
    def gradient(
        grads: tuple[Tensor, ...], self: Tensor, gtboxes: Tensor, trans: bool, is_cross: bool, mode: int
    ) -> Arguments:
        found = getattr(torch.ops.npu, name)(grads[0], self, gtboxes, *atan_sub, trans, is_cross, mode)
        return dict(zip(("self", "gtboxes"), found))

    return gradient


@operator(
    "npu::npu_giou(Tensor self, Tensor gtboxes, bool trans=False, bool is_cross=False, int mode=0) -> Tensor",
    gradient=_gradient_by("npu_giou_backward"),
    deprecated=True,
)
def npu_giou(self: Tensor, gtboxes: Tensor, trans: bool, is_cross: bool, mode: int) -> Tensor:
    """The generalised IoU of paired boxes. Unlike the other forms, it gives one row for each of `self`."""
    _GIOU_SETTINGS.check(trans and not is_cross and not mode, f"{trans=}, {is_cross=}, {mode=}")
    return _score(_empty_hull, self, gtboxes, trans, is_cross, mode).T


@operator("""npu::npu_giou_backward(Tensor grad, Tensor bboxes, Tensor gtboxes, bool trans=False, bool is_cross=False,
    int mode=0) -> (Tensor, Tensor)""")
def npu_giou_backward(
    grad: Tensor, bboxes: Tensor, gtboxes: Tensor, trans: bool, is_cross: bool, mode: int
) -> tuple[Tensor, ...]:
    """The gradients of both sets of boxes."""
    return _backward(_empty_hull, grad.transpose(0, -1), bboxes, gtboxes, trans, is_cross, mode)


@operator(
    "npu::npu_diou(Tensor self, Tensor gtboxes, bool trans=False, bool is_cross=False, int mode=0) -> Tensor",
    gradient=_gradient_by("npu_diou_backward"),
    deprecated=True,
)
def npu_diou(self: Tensor, gtboxes: Tensor, trans: bool, is_cross: bool, mode: int) -> Tensor:
    """The distance IoU, which subtracts a penalty for the distance between the boxes' centres."""
    return _score(_distance, self, gtboxes, trans, is_cross, mode)


@operator("""npu::npu_diou_backward(Tensor grad, Tensor bboxes, Tensor gtboxes, bool trans=False, bool is_cross=False,
    int mode=0) -> (Tensor, Tensor)""")
def npu_diou_backward(
    grad: Tensor, bboxes: Tensor, gtboxes: Tensor, trans: bool, is_cross: bool, mode: int
) -> tuple[Tensor, ...]:
    """The gradients of both sets of boxes."""
    return _backward(_distance, grad, bboxes, gtboxes, trans, is_cross, mode)


_ciou_gradient = _gradient_by("npu_ciou_backward", None)


@operator(
    """npu::npu_ciou(Tensor self, Tensor gtboxes, bool trans=False, bool is_cross=True, int mode=0,
    bool atan_sub_flag=False) -> Tensor""",
    gradient=_ciou_gradient,
    hints=("atan_sub_flag",),
    deprecated=True,
)
def npu_ciou(self: Tensor, gtboxes: Tensor, trans: bool, is_cross: bool, mode: int) -> Tensor:
    """The complete IoU, which subtracts penalties for the boxes' distance and for unlike aspect ratios."""
    score = _score(_distance_and_aspect, self, gtboxes, trans, is_cross, mode)
    _CIOU_ON_950.check(not is_cross and self.shape[1] % 1024 == 0, f"{is_cross=} and {self.shape[1]} boxes")
    return score


@operator(
    """npu::_npu_ciou(Tensor self, Tensor gtboxes, bool trans=False, bool is_cross=True, int mode=0,
    bool atan_sub_flag=False) -> (Tensor, Tensor)""",
    gradient=_ciou_gradient,
    non_differentiable=(1,),
    hints=("atan_sub_flag",),
    limits="The difference of arctangents is always returned; the chip writes it only with `atan_sub_flag`.",
)
def ciou_with_aspect_gap(
    self: Tensor, gtboxes: Tensor, trans: bool, is_cross: bool, mode: int
) -> tuple[Tensor, Tensor]:
    """`npu_ciou`, and the difference of the arctangents of the boxes' aspect ratios."""
    score, gap = npu_ciou(self, gtboxes, trans, is_cross, mode), _aspect_gap(*_pair(self, gtboxes, trans, is_cross))
    return score, gap.to(score.dtype) if machine.chip().family is Family.A5 else gap


@operator(
    """npu::npu_ciou_backward(Tensor grad, Tensor bboxes, Tensor gtboxes, Tensor? atan_sub, bool trans=False,
    bool is_cross=True, int mode=0) -> (Tensor, Tensor)""",
    shapes="bboxes[4,N] atan_sub[_,N]",
    chips=BEFORE_950,
    source=page("npu_ciou", beta=True),
    hints=("atan_sub",),
    limits="`atan_sub` is computed again from the boxes.",
)
def npu_ciou_backward(
    grad: Tensor, bboxes: Tensor, gtboxes: Tensor, trans: bool, is_cross: bool, mode: int
) -> tuple[Tensor, ...]:
    """The gradients of both sets of boxes."""
    return _backward(_distance_and_aspect, grad, bboxes, gtboxes, trans, is_cross, mode)
