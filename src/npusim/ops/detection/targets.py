"""Choosing which anchors a detector trains on."""

import torch
from torch import Tensor

from npusim.device.random import kernel_generator
from npusim.numerics.preconditions import has_values, require_range, require_within
from npusim.ops.detection.boxes import LARGEST_SIZE, NARROW_INTEGERS, Boxes
from npusim.ops.limits import limit, page
from npusim.ops.registry import operator

_SOURCE = "op-plugin:op_plugin/ops/aclops/RandomChoiceWithMaskKernelNpu.cpp"
_RANK = limit(
    "npu_random_choice_with_mask.rank",
    "takes an `x` of 1 to 5 dimensions",
    "Reshape it.",
    source=_SOURCE,
    proof="sample(npu_random_choice_with_mask, x=~bools(<<1, |>>1, 1, 1, 1, 4))",
)


@operator(
    "npu::npu_anchor_response_flags(Tensor self, int[2] featmap_size, int[2] stride, int num_base_anchors) -> Tensor",
    shapes="self[_,4] featmap_size[2] stride[2]",
    dtypes={"self": (torch.float16, torch.float32)},
    source="op-plugin:op_plugin/ops/aclops/AnchorResponseFlagsKernelNpu.cpp",
    deprecated=True,
)
def npu_anchor_response_flags(
    self: Tensor, featmap_size: list[int], stride: list[int], num_base_anchors: int
) -> Tensor:
    """Flag the anchors of each cell that holds the centre of a box."""
    require_range("featmap_size", featmap_size, 1, LARGEST_SIZE)
    require_range("stride", stride, 1)
    require_range("num_base_anchors", num_base_anchors, 1)
    height, width = featmap_size
    x, y = Boxes.from_corners(self.float()).centres.unbind(1)
    cells = (y / stride[1]).long().clamp(0, height - 1) * width + (x / stride[0]).long().clamp(0, width - 1)
    return self.new_zeros(height * width, num_base_anchors, dtype=torch.uint8).index_fill_(0, cells, 1).flatten()


@operator(
    """npu::npu_grid_assign_positive(Tensor self, Tensor overlaps, Tensor box_responsible_flags, Tensor max_overlaps,
    Tensor argmax_overlaps, Tensor gt_max_overlaps, Tensor gt_argmax_overlaps, int num_gts, float pos_iou_thr,
    float min_pos_iou, bool gt_max_assign_all) -> Tensor""",
    shapes="""self[N] overlaps[K,N] box_responsible_flags[N] max_overlaps[N] argmax_overlaps[N] gt_max_overlaps[K]
    gt_argmax_overlaps[K]""",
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
    require_range("num_gts", num_gts, 0)
    if not has_values(self):
        return torch.empty_like(self)
    responsible = box_responsible_flags.bool()
    fits = responsible & (max_overlaps > pos_iou_thr)
    require_within("argmax_overlaps", argmax_overlaps[fits], 0, len(overlaps))
    assigned = torch.where(fits, (argmax_overlaps + 1).to(self.dtype), self)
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


@operator("npu::npu_sub_sample(Tensor self, int per_images, float positive_fraction) -> Tensor", shapes="self[_]")
def npu_sub_sample(self: Tensor, per_images: int, positive_fraction: float) -> Tensor:
    """Keep a random sample of the positive and the zero labels, and set the others to -1."""
    require_range("per_images", per_images, 0)
    require_range("positive_fraction", positive_fraction, 0, 1)
    if not has_values(self):
        return torch.empty_like(self)
    generator = kernel_generator()
    positives = _draw(self > 0, int(per_images * positive_fraction), generator)
    kept = torch.cat([positives, _draw(self == 0, per_images - len(positives), generator)]).flatten()
    return torch.full_like(self, -1).index_copy_(0, kept, self[kept])


@operator(
    "npu::npu_random_choice_with_mask(Tensor x, int count=256, int seed=0, int seed2=0) -> (Tensor, Tensor)",
    dtypes={"x": (torch.bool,)},
    source=page("npu_random_choice_with_mask", beta=True),
    limits="When `count` covers every true element, they come in index order.",
    deprecated=True,
)
def npu_random_choice_with_mask(x: Tensor, count: int, seed: int, seed2: int) -> tuple[Tensor, Tensor]:
    """The coordinates of up to `count` true elements chosen at random, and which of the rows hold one."""
    _RANK.check(1 <= x.dim() <= 5, x.dim())
    require_range("count", count, 1)
    coordinates, valid = x.new_zeros(count, x.dim(), dtype=torch.int32), x.new_zeros(count, dtype=torch.bool)
    if not has_values(x):
        return coordinates, valid
    generator = torch.Generator().manual_seed(hash((seed, seed2))) if seed or seed2 else kernel_generator()
    chosen = _draw(x, count, generator)
    coordinates[: len(chosen)] = chosen
    valid[: len(chosen)] = True
    return coordinates, valid
