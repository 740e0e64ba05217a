"""Operators that refuse float64 themselves, before any of CANN's kernels is asked."""

import torch

from npusim.core.plans import Judge, Plan, planner
from npusim.errors import Code
from npusim.rules.rule import Rule

_FOLDER = "op-plugin:op_plugin/ops/opapi"
_CURE = "Use float32, or do this step on the CPU."

STABLE_SORT = Rule(
    "float64-stable-sort",
    "`sort` with a `stable` argument refuses float64",
    _CURE,
    f"{_FOLDER}/SortKernelNpuOpApi.cpp",
    code=(Code.TYPE, "OPS"),
)
BILINEAR = Rule(
    "float64-bilinear",
    "bilinear `interpolate` refuses float64",
    _CURE,
    f"{_FOLDER}/UpsampleBilinear2dKernelNpuOpApi.cpp",
    code=(Code.TYPE, "OPS"),
)
_REFUSALS = {
    "aten::sort.stable": (STABLE_SORT, "Input data type should not be float64"),
    "aten::sort.values_stable": (STABLE_SORT, "Input data type should not be float64"),
    "aten::upsample_bilinear2d": (BILINEAR, "upsample_bilinear2d does not support torch.fp64 dtypes"),
}


@planner
def _plan_float64(name: str, plan: Plan) -> None:
    if name in _REFUSALS:
        rule, message = _REFUSALS[name]
        plan.judges.insert(0, Judge(lambda _: rule.broken(message), dtypes=(torch.float64,), dtypes_of=("self",)))
