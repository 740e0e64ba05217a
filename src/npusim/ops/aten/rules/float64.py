"""Operators that refuse float64 themselves, before any of CANN's kernels is asked."""

from collections.abc import Iterator

import torch

from npusim.device.plans import Check
from npusim.rules.rule import Rule
from npusim.target.errors import Code

_FOLDER = "op-plugin:op_plugin/ops/opapi"
_CURE = "Use float32, or do this step on the CPU."

STABLE_SORT = Rule(
    "float64-stable-sort",
    "`sort` with a `stable` argument refuses float64",
    _CURE,
    f"{_FOLDER}/SortKernelNpuOpApi.cpp",
    code=(Code.TYPE, "OPS"),
    proof="torch.sort(<<f64|f32>>(4), stable=True)",
)
BILINEAR = Rule(
    "float64-bilinear",
    "bilinear `interpolate` refuses float64",
    _CURE,
    f"{_FOLDER}/UpsampleBilinear2dKernelNpuOpApi.cpp",
    code=(Code.TYPE, "OPS"),
    proof='F.interpolate(<<f64|f32>>(1, 1, 2, 2), scale_factor=2, mode="bilinear")',
)
_REFUSALS = {
    "aten::sort.stable": (STABLE_SORT, "Input data type should not be float64"),
    "aten::sort.values_stable": (STABLE_SORT, "Input data type should not be float64"),
    "aten::upsample_bilinear2d": (BILINEAR, "upsample_binlinear_2d not support torch.fp64 dtypes"),
    "aten::upsample_bilinear2d.out": (BILINEAR, "upsample_binlinear_2d not support torch.fp64 dtypes"),
}


def checks(name: str) -> Iterator[Check]:
    if name in _REFUSALS:
        rule, message = _REFUSALS[name]
        yield Check(lambda _: rule.broken(message), dtypes=(torch.float64,), dtypes_of=("self",))
