"""Sums that the CPU rounds to half precision after every term, and the chip only at the end."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from npusim.core.plans import Plan, planner
from npusim.dtypes import HALVES


def _index_add_(self: Tensor, dim: int, index: Tensor, source: Tensor, *, alpha: Any = 1) -> Tensor:
    """It is also the gradient of `index_select` and `repeat_interleave`. Only the slices that change are widened.

    See hicann/ops-nn:index/inplace_scatter_add/op_host/op_api/aclnn_index_add.cpp.
    """
    if source.dtype != self.dtype or not self.dim() or not source.numel():
        return self.index_add_(dim, index, source, alpha=alpha)
    changed, places = index.unique(return_inverse=True)
    sums = self.index_select(dim, changed).float().index_add_(dim, places, source.float(), alpha=alpha)
    return self.index_copy_(dim, changed.long(), sums.to(self.dtype))


def _index_add(self: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return _index_add_(self.clone(), *args, **kwargs)


_STAND_INS: dict[str, Callable[..., Tensor]] = {"aten::index_add_": _index_add_, "aten::index_add": _index_add}


@planner
def _plan_accumulation(name: str, plan: Plan) -> None:
    if name in _STAND_INS:
        plan.stand_in, plan.stand_in_dtypes = _STAND_INS[name], HALVES
