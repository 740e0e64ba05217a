"""Choosing which anchors a detector trains on."""

import torch
from torch import Tensor

from npusim.device.random import kernel_generator
from npusim.numerics.preconditions import require_rank, require_shape, require_within
from npusim.ops.bodies import like_self
from npusim.ops.detection.boxes import NARROW_INTEGERS, Boxes
from npusim.ops.limits import page
from npusim.ops.registry import operator
from npusim.target.errors import require


@operator(
    "npu::npu_anchor_response_flags(Tensor self, int[2] featmap_size, int[2] stride, int num_base_anchors) -> Tensor",
    dtypes={"self": (torch.float16, torch.float32)},
    source="op-plugin:op_plugin/ops/aclops/AnchorResponseFlagsKernelNpu.cpp",
    deprecated=True,
)
def npu_anchor_response_flags(
    self: Tensor, featmap_size: list[int], stride: list[int], num_base_anchors: int
) -> Tensor:
    """Flag the anchors of each cell that holds the centre of a box."""
    require_shape("self", self, None, 4)
    require(
        len(featmap_size) == len(stride) == 2 and min(*featmap_size, *stride, num_base_anchors) > 0,
        f"featmap_size and stride must be pairs, and all sizes positive, but they are {featmap_size} and {stride} "
        f"with num_base_anchors={num_base_anchors}",
    )
    height, width = featmap_size
    x, y = Boxes.from_corners(self.float()).centres.unbind(1)
    cells = (y / stride[1]).long().clamp(0, height - 1) * width + (x / stride[0]).long().clamp(0, width - 1)
    return self.new_zeros(height * width, num_base_anchors, dtype=torch.uint8).index_fill_(0, cells, 1).flatten()


@operator(
    """npu::npu_grid_assign_positive(Tensor self, Tensor overlaps, Tensor box_responsible_flags, Tensor max_overlaps,
    Tensor argmax_overlaps, Tensor gt_max_overlaps, Tensor gt_argmax_overlaps, int num_gts, float pos_iou_thr,
    float min_pos_iou, bool gt_max_assign_all) -> Tensor""",
    shape=like_self,
    dtypes={"argmax_overlaps": NARROW_INTEGERS, "gt_argmax_overlaps": NARROW_INTEGERS},
    source="op-plugin:op_plugin/ops/aclops/GridAssignPositiveKernelNpu.cpp",
    deprecated=True,
)
def npu_grid_assign_positive(
    self: Tensor,
    overlaps: Tensor,
    box_responsible_flags: Tensor,
    max_overlaps: Tensor,
    argmax_overlaps: Tensor,
    gt_max_overlaps: Tensor,
    gt_argmax_overlaps: Tensor,
    num_gts: int,
    pos_iou_thr: float,
    min_pos_iou: float,
    gt_max_assign_all: bool,
) -> Tensor:
    """Give each responsible anchor the number, from one, of the true box that it fits or that claims it."""
    require_rank("self", self, 1)
    require_shape("overlaps", overlaps, None, len(self))
    require_shape("box_responsible_flags", box_responsible_flags, len(self))
    require_shape("max_overlaps", max_overlaps, len(self))
    require_shape("argmax_overlaps", argmax_overlaps, len(self))
    require_shape("gt_max_overlaps", gt_max_overlaps, len(overlaps))
    require_shape("gt_argmax_overlaps", gt_argmax_overlaps, len(overlaps))
    responsible = box_responsible_flags.bool()
    assigned = torch.where(responsible & (max_overlaps > pos_iou_thr), (argmax_overlaps + 1).to(self.dtype), self)
    if gt_max_assign_all:
        best = overlaps == gt_max_overlaps[:, None]
    else:
        require_within("gt_argmax_overlaps", gt_argmax_overlaps[:num_gts], 0, len(self))
        best = torch.arange(len(self)) == gt_argmax_overlaps[:, None]
    for number, claimed in enumerate((best & responsible & (gt_max_overlaps > min_pos_iou)[:, None])[:num_gts], 1):
        assigned[claimed] = number
    return assigned


def _draw(candidates: Tensor, count: int, generator: torch.Generator) -> Tensor:
    """The coordinates of `count` true elements chosen at random, or of all if there are no more."""
    found = candidates.nonzero()
    return found if len(found) <= count else found[torch.randperm(len(found), generator=generator)[:count]]


@operator("npu::npu_sub_sample(Tensor self, int per_images, float positive_fraction) -> Tensor", shape=like_self)
def npu_sub_sample(self: Tensor, per_images: int, positive_fraction: float) -> Tensor:
    """Keep a random sample of the positive and the zero labels, and set the others to -1."""
    require_rank("self", self, 1)
    require(
        per_images >= 0 and 0 <= positive_fraction <= 1,
        f"per_images must be a count and positive_fraction a fraction, not {per_images} and {positive_fraction}",
    )
    generator = kernel_generator()
    positives = _draw(self > 0, int(per_images * positive_fraction), generator)
    kept = torch.cat([positives, _draw(self == 0, per_images - len(positives), generator)]).flatten()
    return torch.full_like(self, -1).index_copy_(0, kept, self[kept])


def _choice_results(x: Tensor, count: int) -> tuple[Tensor, Tensor]:
    require_rank("x", x, 1, 2, 3, 4, 5)
    require(count > 0, f"count must be positive, but is {count}")
    return x.new_zeros(count, x.dim(), dtype=torch.int32), x.new_zeros(count, dtype=torch.bool)


@operator(
    "npu::npu_random_choice_with_mask(Tensor x, int count=256, int seed=0, int seed2=0) -> (Tensor, Tensor)",
    shape=_choice_results,
    dtypes={"x": (torch.bool,)},
    source=page("npu_random_choice_with_mask", beta=True),
    limits="When `count` covers every true element, they come in index order.",
    deprecated=True,
)
def npu_random_choice_with_mask(x: Tensor, count: int, seed: int, seed2: int) -> tuple[Tensor, Tensor]:
    """The coordinates of up to `count` true elements chosen at random, and which of the rows hold one."""
    coordinates, valid = _choice_results(x, count)
    generator = torch.Generator().manual_seed(hash((seed, seed2))) if seed or seed2 else kernel_generator()
    chosen = _draw(x, count, generator)
    coordinates[: len(chosen)] = chosen
    valid[: len(chosen)] = True
    return coordinates, valid
