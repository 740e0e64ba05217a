"""Experts' products with an all-to-all before or after them, beside a shared expert's product.

Counts are listed by rank, then by expert. Away from the experts' rank, rows are in that order too; on it they are
ordered by expert, then by rank.
"""

import itertools
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from npusim.hccl.communicator import Communicator
from npusim.numerics.dtypes import HALVES
from npusim.numerics.preconditions import has_values, require_choice, require_rank
from npusim.numerics.quant.number_formats import FLOAT4, FLOAT8, HIFLOAT8
from npusim.ops.collective.groups import GroupSizes, find_group, kernel_file, mc2_page
from npusim.ops.collective.products import Matrix, multiply
from npusim.ops.limits import page
from npusim.ops.quant.arguments import plain_dtype
from npusim.ops.quant.chip_formats import number_format
from npusim.ops.registry import operator
from npusim.rules.rule import Rule
from npusim.target.chips import Family
from npusim.target.errors import require

_SUBJECT = "the all-to-all grouped products"
_SIZES = (
    GroupSizes(
        "alltoallv_gmm.world_size_910_93", _SUBJECT, (8, 16, 32, 64, 128), page("npu_alltoallv_gmm"), (Family.A3,)
    ),
    GroupSizes(
        "alltoallv_gmm.world_size_950",
        _SUBJECT,
        (2, 4, 8, 16, 32, 64, 128, 256),
        kernel_file("AllToAllvQuantGmmNpuOpApi"),
        (Family.A5,),
    ),
)
_EXPERTS = Rule(
    "alltoallv_gmm.experts",
    "The all-to-all grouped products take at most 32 experts a rank, and 256 in all",
    "Call all_to_all_single and npu_grouped_matmul apart.",
    page("npu_alltoallv_gmm"),
)
_OPTIONS: dict[str, Any] = {
    "dtypes": {"gmm_x": HALVES, "mm_x": HALVES},
    "chips": (Family.A3, Family.A5),
    "source": mc2_page("allto_allv_grouped_mat_mul"),
}
_PER_TENSOR, _MX = 1, 6

_GROUP = "str hcom, int ep_world_size, int[] send_counts, int[] recv_counts"
_SHARED = """Tensor? send_counts_tensor=None, Tensor? recv_counts_tensor=None, Tensor? mm_x=None,
    Tensor? mm_weight=None"""
_PLAIN = f"""Tensor gmm_x, Tensor gmm_weight, {_GROUP}, *, {_SHARED}, bool trans_gmm_weight=False,
    bool trans_mm_weight=False"""
_QUANT = f"""Tensor gmm_x, Tensor gmm_weight, Tensor gmm_x_scale, Tensor gmm_weight_scale, {_GROUP}, int gmm_y_dtype, *,
    {_SHARED}, Tensor? mm_x_scale=None, Tensor? mm_weight_scale=None"""
_MODES = """int? gmm_x_quant_mode=None, int? gmm_weight_quant_mode=None, int? mm_x_quant_mode=None,
    int? mm_weight_quant_mode=None"""
_CODES = """int[]? group_size=None, int? gmm_x_dtype=None, int? gmm_weight_dtype=None, int? gmm_x_scale_dtype=None,
    int? gmm_weight_scale_dtype=None, int? mm_x_dtype=None, int? mm_weight_dtype=None, int? mm_x_scale_dtype=None,
    int? mm_weight_scale_dtype=None"""


class _Exchange:
    """The routes of one call."""

    def __init__(
        self, name: str, x: Tensor, weight: Tensor, hcom: str, size: int, counts: dict[str, list[int]], mode: str | None
    ) -> None:
        self.name, self.experts = name, weight.shape[0]
        for sizes in _SIZES:
            sizes.check(size)
        _EXPERTS.require(self.experts <= 32 and self.experts * size <= 256, f"{size} ranks have {self.experts} experts")
        for label, entries in counts.items():
            if len(entries) != self.experts * size or not entries or min(entries) < 0:
                require(False, f"{label} must hold {size} x {self.experts} counts, none negative, but is {entries}")
        self.sent, self.received = counts.values()
        if sum(self.sent) != x.shape[0]:
            require(False, f"send_counts must sum to the {x.shape[0]} rows of gmm_x, but sum to {sum(self.sent)}")
        self.group: Communicator = find_group(hcom, size, x, mode)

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


def _expert_products(x: Matrix, weight: Matrix, counts: list[int], group_size: list[int] | None) -> Tensor:
    ends = itertools.pairwise(itertools.accumulate(counts, initial=0))
    rows = [x.moved(itemgetter(slice(start, end)), x.is_mx) for start, end in ends]
    weights = [weight.moved(itemgetter(expert), weight.is_mx) for expert in range(len(counts))]
    return torch.cat([multiply(left, right, None, group_size) for left, right in zip(rows, weights)])


def _require_ranks(gmm_x: Tensor, gmm_weight: Tensor, mm_x: Tensor | None, mm_weight: Tensor | None) -> None:
    require(gmm_x.dim() == 2, f"The dimension of gmm_x should be 2D, but its shape is {list(gmm_x.shape)}")
    require(gmm_weight.dim() == 3, f"The dimension of gmm_weight should be 3D, but it has {list(gmm_weight.shape)}")
    require((mm_x is None) == (mm_weight is None), "mm_x and mm_weight must be both provided or both None")
    if mm_x is not None and mm_weight is not None:
        require_rank("mm_x", mm_x, 2)
        require_rank("mm_weight", mm_weight, 2)


def _routed(
    exchange: _Exchange, x: Matrix, weight: Matrix, dtype: torch.dtype, first: bool, group_size: list[int] | None = None
) -> tuple[Tensor, Tensor]:
    """The result, and the rows that the experts saw. `first` says that the exchange comes before the products."""
    if first:
        x = x.moved(lambda rows: exchange.move(rows, to_experts=True), x.is_mx)
    counts = exchange.of_experts(exchange.received if first else exchange.sent)
    result = _expert_products(x, weight, counts, group_size).to(dtype)
    return result if first else exchange.move(result, to_experts=False), x.values


def _declare_plain(name: str, first: bool, more: str, returns: str) -> None:
    def body(
        gmm_x: Tensor,
        gmm_weight: Tensor,
        hcom: str,
        ep_world_size: int,
        send_counts: list[int],
        recv_counts: list[int],
        mm_x: Tensor | None,
        mm_weight: Tensor | None,
        trans_gmm_weight: bool,
        trans_mm_weight: bool,
        comm_mode: str | None,
        permute_out_flag: bool = False,
    ) -> tuple[Tensor | None, ...]:
        _require_ranks(gmm_x, gmm_weight, mm_x, mm_weight)
        shared = None
        if mm_x is not None and mm_weight is not None:
            shared = multiply(Matrix(mm_x), Matrix(mm_weight.mT if trans_mm_weight else mm_weight)).to(mm_x.dtype)
        counts = {"send_counts": send_counts, "recv_counts": recv_counts}
        exchange = _Exchange(name, gmm_x, gmm_weight, hcom, ep_world_size, counts, comm_mode)
        weight = Matrix(gmm_weight.mT if trans_gmm_weight else gmm_weight)
        result, seen = _routed(exchange, Matrix(gmm_x), weight, gmm_x.dtype, first)
        return (result, shared, seen if permute_out_flag else None) if first else (result, shared)

    body.__doc__ = _SUMMARIES[first]
    operator(f"npu::{name}({_PLAIN}, {more}str? comm_mode=None) -> {returns}", **_OPTIONS)(body)


def _quantised(name: str, mode: int | None, matrix: Matrix, stacked: int = 0) -> Matrix:
    """Check that an operand and its scale are what its mode says: hifloat8 with one scale, or an MX format."""
    require(mode is not None, f"The input {name}_quant_mode must be provided, but got None.")
    assert matrix.scale is not None
    kinds, scale_rank = ((HIFLOAT8,), 1) if mode == _PER_TENSOR else ((*FLOAT8, *FLOAT4), 3 + stacked)
    number_format(matrix.values.dtype if matrix.code is None else matrix.code, kinds, f"{name}_dtype")
    require_rank(f"{name}_scale", matrix.scale, scale_rank)
    fits = matrix.is_mx if mode == _MX else matrix.scale.dtype == torch.float32 and matrix.scale.numel() == 1
    require(fits, f"{name}_scale must be {'float8_e8m0fnu' if mode == _MX else 'one float32'} in mode {mode}")
    return matrix


def _declare_quant(name: str, first: bool, schema: str) -> None:
    def body(
        gmm_x: Tensor,
        gmm_weight: Tensor,
        gmm_x_scale: Tensor,
        gmm_weight_scale: Tensor,
        hcom: str,
        ep_world_size: int,
        send_counts: list[int],
        recv_counts: list[int],
        gmm_y_dtype: int,
        mm_x: Tensor | None,
        mm_weight: Tensor | None,
        mm_x_scale: Tensor | None,
        mm_weight_scale: Tensor | None,
        gmm_x_quant_mode: int | None,
        gmm_weight_quant_mode: int | None,
        mm_x_quant_mode: int | None,
        mm_weight_quant_mode: int | None,
        group_size: list[int] | None,
        gmm_x_dtype: int | None,
        gmm_weight_dtype: int | None,
        gmm_x_scale_dtype: int | None,
        gmm_weight_scale_dtype: int | None,
        mm_x_dtype: int | None,
        mm_weight_dtype: int | None,
        mm_x_scale_dtype: int | None,
        mm_weight_scale_dtype: int | None,
        mm_y_dtype: int | None,
        comm_mode: str | None,
        permute_out_flag: bool = False,
        comm_quant_mode: int | None = None,
    ) -> tuple[Tensor | None, ...]:
        _require_ranks(gmm_x, gmm_weight, mm_x, mm_weight)
        modes = (gmm_x_quant_mode, gmm_weight_quant_mode, mm_x_quant_mode, mm_weight_quant_mode)
        for label, mode in zip(("gmm_x", "gmm_weight", "mm_x", "mm_weight"), modes):
            message = f"{label}_quant_mode only support 1 (per tensor) or 6 (MX), but is {mode}"
            require(mode in (None, _PER_TENSOR, _MX), message)
        require(not comm_quant_mode, f"comm_quant_mode only support 0, but is {comm_quant_mode}")
        require(len(set(modes) - {None}) <= 1, f"the quant modes must be all 1 or all 6, but are {modes}")

        shared = None
        if mm_x is not None and mm_weight is not None:
            given = mm_x_scale is not None and mm_weight_scale is not None
            require(given, "mm_x_scale and mm_weight_scale are required when mm_x is given")
            require(mm_y_dtype is not None, "mm_y_dtype is required when mm_x is given")
            x = _quantised("mm_x", modes[2], Matrix(mm_x, mm_x_scale, mm_x_dtype, mm_x_scale_dtype))
            weight = Matrix(mm_weight, mm_weight_scale, mm_weight_dtype, mm_weight_scale_dtype)
            shared = multiply(x, _quantised("mm_weight", modes[3], weight), None, group_size)
            shared = shared.to(plain_dtype("mm_y_dtype", mm_y_dtype, HALVES))
        else:
            require_choice("mm_x_quant_mode, without mm_x,", mm_x_quant_mode or mm_weight_quant_mode, None)

        x = _quantised("gmm_x", modes[0], Matrix(gmm_x, gmm_x_scale, gmm_x_dtype, gmm_x_scale_dtype))
        weight = Matrix(gmm_weight, gmm_weight_scale, gmm_weight_dtype, gmm_weight_scale_dtype)
        weight = _quantised("gmm_weight", modes[1], weight, stacked=1)
        dtype = plain_dtype("gmm_y_dtype", gmm_y_dtype, HALVES)
        counts = {"send_counts": send_counts, "recv_counts": recv_counts}
        exchange = _Exchange(name, gmm_x, gmm_weight, hcom, ep_world_size, counts, comm_mode)
        result, seen = _routed(exchange, x, weight, dtype, first, group_size)
        return (result, shared, seen if permute_out_flag else None) if first else (result, shared)

    body.__doc__ = f"{_SUMMARIES[first]} Operands are hifloat8 with one scale, or in an MX format."
    operator(f"npu::{name}({_QUANT}, {schema}")(body)


_SUMMARIES = {
    True: "Send tokens to their experts' ranks, and multiply them there.",
    False: "Multiply tokens by their experts, and send the results back to the tokens' ranks.",
}
_declare_plain("npu_alltoallv_gmm", True, "bool permute_out_flag=False, ", "(Tensor, Tensor, Tensor)")
_declare_plain("npu_gmm_alltoallv", False, "", "(Tensor, Tensor)")
_declare_quant(
    "npu_alltoallv_quant_gmm",
    True,
    f"""{_MODES}, bool permute_out_flag=False, {_CODES}, int? mm_y_dtype=None,
    str? comm_mode=None) -> (Tensor, Tensor, Tensor)""",
)
_declare_quant(
    "npu_quant_gmm_alltoallv",
    False,
    f"""Tensor? comm_quant_scale=None, {_MODES}, int? comm_quant_mode=None, {_CODES}, int? comm_quant_dtype=None,
    int? mm_y_dtype=None, str? comm_mode=None) -> (Tensor, Tensor)""",
)
