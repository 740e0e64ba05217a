"""Experts' products with an all-to-all before or after them, beside a shared expert's product.

Counts are listed by rank, then by expert. Away from the experts' rank, rows are in that order too; on it they are
ordered by expert, then by rank.
"""

import functools
import itertools
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from npusim.device.calls import Arguments
from npusim.device.dry_runs import is_outlining
from npusim.hccl.communicator import Communicator
from npusim.numerics.dtypes import HALVES
from npusim.numerics.preconditions import has_values, require_absent, require_rank, require_shape
from npusim.numerics.quant.number_formats import FLOAT4, FLOAT8, HIFLOAT8
from npusim.numerics.shapes import require_shapes
from npusim.ops.bodies import naming
from npusim.ops.collective import groups
from npusim.ops.collective.groups import check_group_size, find_group, kernel_file
from npusim.ops.collective.products import multiply
from npusim.ops.limits import page
from npusim.ops.quant.arguments import plain_dtype
from npusim.ops.quant.chip_formats import number_format
from npusim.ops.quant.operands import Factor
from npusim.ops.registry import operator
from npusim.rules.proof import Proof
from npusim.rules.rule import Rule
from npusim.target.chips import Family
from npusim.target.errors import require

_SUBJECT = "the all-to-all grouped products"
_SIZES = (
    groups.group_sizes(
        "alltoallv_gmm.world_size_910_93",
        _SUBJECT,
        (8, 16, 32, 64, 128),
        page("npu_alltoallv_gmm"),
        (Family.A3,),
        proof=Proof("sample(npu_alltoallv_gmm)", chip="<<910_93|950>>", ranks=2),
    ),
    groups.group_sizes(
        "alltoallv_gmm.world_size_950",
        _SUBJECT,
        (2, 4, 8, 16, 32, 64, 128, 256),
        kernel_file("AllToAllvQuantGmmNpuOpApi"),
        (Family.A5,),
        proof=Proof(
            """
            size = dist.get_world_size()
            torch_npu.npu_alltoallv_gmm(f16(size, 8), f16(1, 8, 4), hcom, size, [1] * size, [1] * size)
        """,
            ranks="<<3|2>>",
        ),
    ),
)
_EXPERTS = Rule(
    "alltoallv_gmm.experts",
    "The all-to-all grouped products take at most 32 experts a rank, and 256 in all",
    "Call all_to_all_single and npu_grouped_matmul apart.",
    page("npu_alltoallv_gmm"),
    proof=Proof(
        """
            experts = <<33|32>>
            counts = [1] * (2 * experts)
            torch_npu.npu_alltoallv_gmm(f16(2 * experts, 8), f16(experts, 8, 4), hcom, 2, counts, counts)
        """,
        chip="950",
        ranks=2,
    ),
)
_OPTIONS: dict[str, Any] = {"dtypes": {"gmm_x": HALVES, "mm_x": HALVES}, "chips": (Family.A3, Family.A5)}
_PER_TENSOR, _MX = 1, 6
_QUANTISED = "Operands are hifloat8 with one scale, or in an MX format."
_MATRICES = ("gmm_x", "gmm_weight", "mm_x", "mm_weight")
_ARGUMENTS = (
    *(matrix + part for matrix in _MATRICES for part in ("", "_scale", "_dtype", "_scale_dtype", "_quant_mode")),
    *("hcom", "ep_world_size", "send_counts", "recv_counts", "comm_mode", "comm_quant_mode", "permute_out_flag"),
    *("trans_gmm_weight", "trans_mm_weight", "group_size", "gmm_y_dtype", "mm_y_dtype"),
)


class _Exchange:
    """The routes of one call."""

    def __init__(self, name: str, call: Arguments) -> None:
        x, size, self.sent, self.received = (
            call["gmm_x"],
            call["ep_world_size"],
            call["send_counts"],
            call["recv_counts"],
        )
        self.name, self.experts = name, call["gmm_weight"].shape[0]
        for label, entries in (("send_counts", self.sent), ("recv_counts", self.received)):
            if len(entries) != self.experts * size or not entries or min(entries) < 0:
                counts = f"{size} x {self.experts} counts (ep_world_size x experts)"
                require(False, f"{label} must hold {counts}, none negative, but is {entries}")
        for sizes in _SIZES:
            check_group_size(sizes, size)
        fits = self.experts <= 32 and self.experts * size <= 256
        _EXPERTS.require(fits, f"gmm_weight has {self.experts} experts for {size} ranks")
        if sum(self.sent) != x.shape[0]:
            require(False, f"send_counts must sum to the {x.shape[0]} rows of gmm_x, but sum to {sum(self.sent)}")
        self.group: Communicator = find_group(call["hcom"], size, x, call["comm_mode"], prefix="ep_")
        own = slice(self.group.rank * self.experts, (self.group.rank + 1) * self.experts)
        if (has_values(x) or is_outlining()) and self.sent[own] != self.received[own]:  # a fake call has no rank
            require(False, f"this rank sends itself {self.sent[own]}, but recv_counts has {self.received[own]}")

    def of_experts(self, counts: list[int]) -> list[int]:
        return [sum(counts[expert :: self.experts]) for expert in range(self.experts)]

    def _runs(self, rows: Tensor, counts: list[int], at_experts: bool) -> list[tuple[Tensor, ...]]:
        """For each expert, its run of rows for each rank."""
        if at_experts:
            parts = enumerate(rows.split(self.of_experts(counts)))
            return [part.split(counts[expert :: self.experts]) for expert, part in parts]
        runs = rows.split(counts)
        return [runs[expert :: self.experts] for expert in range(self.experts)]

    def move(self, rows: Tensor, to_experts: bool) -> Tensor:
        result = rows.new_empty(sum(self.received), *rows.shape[1:])
        if has_values(rows):
            pairs = zip(self._runs(rows, self.sent, not to_experts), self._runs(result, self.received, to_experts))
            for expert, (sends, receives) in enumerate(pairs):
                self.group.exchange(f"{self.name} for expert {expert}", sends, receives)
        return result


def _expert_products(x: Factor, weight: Factor, counts: list[int], group_size: list[int] | None) -> Tensor:
    ends = itertools.pairwise(itertools.accumulate(counts, initial=0))
    rows = [x.moved(itemgetter(slice(start, end)), x.is_mx) for start, end in ends]
    weights = [weight.moved(itemgetter(expert), weight.is_mx) for expert in range(len(counts))]
    return torch.cat([multiply(left, right, None, group_size) for left, right in zip(rows, weights)])


def _require_call(call: Arguments) -> None:
    for name, rank in (("gmm_x", 2), ("gmm_weight", 3)):
        if call[name].dim() != rank:
            require(False, f"The dimension of {name} should be {rank}D, but its shape is {list(call[name].shape)}")
    require_shapes("mm_x[_,_] mm_weight[_,_]", **call)
    is_paired = (call["mm_x"] is None) == (call["mm_weight"] is None)
    require(is_paired, "mm_x and mm_weight must be both provided or both None")
    modes = {f"{name}_quant_mode": call.get(f"{name}_quant_mode") for name in _MATRICES}
    for name, mode in modes.items():
        require(mode in (None, _PER_TENSOR, _MX), f"{name} only support 1 (per tensor) or 6 (MX), but is {mode}")
    require(not call.get("comm_quant_mode"), f"comm_quant_mode only support 0, but is {call.get('comm_quant_mode')}")
    require(len({*modes.values()} - {None}) <= 1, f"the quant modes must be all 1 or all 6, but are {modes}")
    if call["mm_x"] is None:
        unread = ("mm_x_quant_mode", "mm_weight_quant_mode", "mm_x_scale", "mm_weight_scale")
        require_absent("without mm_x", **{name: call.get(name) for name in unread})
    elif "mm_y_dtype" in call:
        has_scales = call["mm_x_scale"] is not None and call["mm_weight_scale"] is not None
        require(has_scales, "mm_x_scale and mm_weight_scale are required when mm_x is given")
        require(call["mm_y_dtype"] is not None, "mm_y_dtype is required when mm_x is given")


def _operand(name: str, call: Arguments) -> Factor:
    """A quantised one must be what its mode says: hifloat8 with one scale, or in an MX format."""
    stored = call[name].mT if call.get(f"trans_{name}") else call[name]
    if f"{name}_scale" not in call:
        return Factor(name, stored)
    scale, code, scale_code, mode = (call[f"{name}_{part}"] for part in ("scale", "dtype", "scale_dtype", "quant_mode"))
    require(mode is not None, f"The input {name}_quant_mode must be provided, but got None.")
    kinds, rank = ((HIFLOAT8,), 1) if mode == _PER_TENSOR else ((*FLOAT8, *FLOAT4), stored.dim() + 1)
    number_format(stored.dtype if code is None else code, kinds, f"{name}_dtype")
    require_rank(f"{name}_scale", scale, rank)
    if mode == _MX and name != "mm_weight":  # these are cut along with their matrix
        require_shape(f"{name}_scale", scale, stored.shape[0], *[None] * (rank - 1))
    matrix = Factor(name, stored, scale, code, scale_code)
    fits = matrix.is_mx if mode == _MX else scale.dtype == torch.float32 and scale.numel() == 1
    require(fits, f"{name}_scale must be {'float8_e8m0fnu' if mode == _MX else 'one float32'} in mode {mode}")
    return matrix


def _result_dtype(kind: str, call: Arguments) -> torch.dtype:
    name = f"{kind}_y_dtype"
    return plain_dtype(name, call[name], HALVES) if name in call else call[f"{kind}_x"].dtype


def _shared_product(call: Arguments) -> Tensor | None:
    if call["mm_x"] is None:
        return None
    product = multiply(_operand("mm_x", call), _operand("mm_weight", call), None, call.get("group_size"))
    return product.to(_result_dtype("mm", call))


@operator(
    """npu::npu_alltoallv_gmm(Tensor gmm_x, Tensor gmm_weight, str hcom, int ep_world_size, int[] send_counts, int[]
    recv_counts, *, Tensor? send_counts_tensor=None, Tensor? recv_counts_tensor=None, Tensor? mm_x=None, Tensor?
    mm_weight=None, bool trans_gmm_weight=False, bool trans_mm_weight=False, bool permute_out_flag=False, str?
    comm_mode=None) -> (Tensor, Tensor, Tensor)""",
    **_OPTIONS,
)
@operator(
    """npu::npu_alltoallv_quant_gmm(Tensor gmm_x, Tensor gmm_weight, Tensor gmm_x_scale, Tensor gmm_weight_scale, str
    hcom, int ep_world_size, int[] send_counts, int[] recv_counts, int gmm_y_dtype, *, Tensor? send_counts_tensor=None,
    Tensor? recv_counts_tensor=None, Tensor? mm_x=None, Tensor? mm_weight=None, Tensor? mm_x_scale=None, Tensor?
    mm_weight_scale=None, int? gmm_x_quant_mode=None, int? gmm_weight_quant_mode=None, int? mm_x_quant_mode=None, int?
    mm_weight_quant_mode=None, bool permute_out_flag=False, int[]? group_size=None, int? gmm_x_dtype=None, int?
    gmm_weight_dtype=None, int? gmm_x_scale_dtype=None, int? gmm_weight_scale_dtype=None, int? mm_x_dtype=None, int?
    mm_weight_dtype=None, int? mm_x_scale_dtype=None, int? mm_weight_scale_dtype=None, int? mm_y_dtype=None, str?
    comm_mode=None) -> (Tensor, Tensor, Tensor)""",
    limits=_QUANTISED,
)
@functools.partial(naming, _ARGUMENTS)
def _exchange_then_multiply(**call: Any) -> tuple[Tensor | None, ...]:
    """Send tokens to their experts' ranks, and multiply them there."""
    _require_call(call)
    shared, x, weight = _shared_product(call), _operand("gmm_x", call), _operand("gmm_weight", call)
    dtype = _result_dtype("gmm", call)
    exchange = _Exchange("npu_alltoallv_gmm" if x.scale is None else "npu_alltoallv_quant_gmm", call)
    x = x.moved(lambda rows: exchange.move(rows, to_experts=True), x.is_mx)
    result = _expert_products(x, weight, exchange.of_experts(exchange.received), call.get("group_size"))
    return result.to(dtype), shared, x.stored if call["permute_out_flag"] else None


@operator(
    """npu::npu_gmm_alltoallv(Tensor gmm_x, Tensor gmm_weight, str hcom, int ep_world_size, int[] send_counts, int[]
    recv_counts, *, Tensor? send_counts_tensor=None, Tensor? recv_counts_tensor=None, Tensor? mm_x=None, Tensor?
    mm_weight=None, bool trans_gmm_weight=False, bool trans_mm_weight=False, str? comm_mode=None) -> (Tensor,
    Tensor)""",
    **_OPTIONS,
)
@operator(
    """npu::npu_quant_gmm_alltoallv(Tensor gmm_x, Tensor gmm_weight, Tensor gmm_x_scale, Tensor gmm_weight_scale, str
    hcom, int ep_world_size, int[] send_counts, int[] recv_counts, int gmm_y_dtype, *, Tensor? send_counts_tensor=None,
    Tensor? recv_counts_tensor=None, Tensor? mm_x=None, Tensor? mm_weight=None, Tensor? mm_x_scale=None, Tensor?
    mm_weight_scale=None, Tensor? comm_quant_scale=None, int? gmm_x_quant_mode=None, int? gmm_weight_quant_mode=None,
    int? mm_x_quant_mode=None, int? mm_weight_quant_mode=None, int? comm_quant_mode=None, int[]? group_size=None, int?
    gmm_x_dtype=None, int? gmm_weight_dtype=None, int? gmm_x_scale_dtype=None, int? gmm_weight_scale_dtype=None, int?
    mm_x_dtype=None, int? mm_weight_dtype=None, int? mm_x_scale_dtype=None, int? mm_weight_scale_dtype=None, int?
    comm_quant_dtype=None, int? mm_y_dtype=None, str? comm_mode=None) -> (Tensor, Tensor)""",
    limits=_QUANTISED,
)
@functools.partial(naming, _ARGUMENTS)
def _multiply_then_exchange(**call: Any) -> tuple[Tensor | None, ...]:
    """Multiply tokens by their experts, and send the results back to the tokens' ranks."""
    _require_call(call)
    shared, x, weight = _shared_product(call), _operand("gmm_x", call), _operand("gmm_weight", call)
    dtype = _result_dtype("gmm", call)
    exchange = _Exchange("npu_gmm_alltoallv" if x.scale is None else "npu_quant_gmm_alltoallv", call)
    result = _expert_products(x, weight, exchange.of_experts(exchange.sent), call.get("group_size"))
    return exchange.move(result.to(dtype), to_experts=False), shared
