"""What comes out of ATen's operators without values: torch's Meta kernels, corrected where they describe CUDA's."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor

from npusim.device.calls import find_overload, find_schema
from npusim.device.plans import Plan
from npusim.ops.registry import OPERATORS


def _norm(name: str, input: Tensor, *args: Any) -> tuple[Tensor, ...]:
    """The statistics have the dtype of the parameters, and outside training a batch norm gives none."""
    result, *statistics = find_overload(name)(input, *args)
    dtype = next((each.dtype for each in args if isinstance(each, Tensor)), input.dtype)
    given = dict(zip((argument.name for argument in find_schema(name).arguments[1:]), args))
    statistics[:2] = (
        each.new_empty(each.shape if given.get("training", True) else 0, dtype=dtype) for each in statistics[:2]
    )
    return result, *statistics


def _copy(self: Tensor, src: Tensor, non_blocking: bool = False) -> Tensor:
    """A transfer that the host does not wait for gives it no values yet."""
    (self.to("meta") if non_blocking else self).copy_(src)
    return self


_NORMS = "native_layer_norm native_group_norm native_batch_norm _native_batch_norm_legit _batch_norm_with_update"
_OUTLINES: dict[str, Callable[..., Any]] = {
    **{f"aten::{name}": functools.partial(_norm, f"aten::{name}") for name in _NORMS.split()},
    **dict.fromkeys(("aten::_cummax_helper", "aten::_cummin_helper"), lambda *args: None),
    "aten::copy_": _copy,
    "aten::zero_": lambda self: self,
}


def _by_meta_kernel(name: str, plan: Plan, /, *args: Any, **kwargs: Any) -> Any:
    if plan.stand_in and plan.stand_in_dtypes is None:  # one for only some dtypes changes only the values
        return plan.stand_in(*args, **kwargs)
    try:
        return find_overload(name)(*args, **kwargs)
    except RuntimeError:
        if plan.rescue:
            with contextlib.suppress(Exception):  # the first error stands, as in a computed call
                return plan.rescue(*args, **kwargs)
        raise


def edit_plan(name: str, plan: Plan) -> None:
    if name not in OPERATORS:
        plan.outline = _OUTLINES.get(name) or functools.partial(_by_meta_kernel, name, plan)
