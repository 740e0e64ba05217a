"""Names of npusim 0.1.0 that nothing of ours uses any more, in terms of what replaced them. `moved.py` finds them."""

import importlib
from collections.abc import Callable
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from npusim.device.plans import Check
from npusim.numerics.quant.number_formats import E2M1, E8M0, INT4, INT8, NumberFormat, encode
from npusim.numerics.quant.packing import PACKED_SCALES, unpack_offset
from npusim.numerics.shapes import require_shapes
from npusim.ops import limits
from npusim.ops.collective import groups
from npusim.ops.matmul import grouped_rules
from npusim.ops.matmul.experts import axis_products, expert_of, expert_product, row_products
from npusim.ops.quant.chip_formats import find_format
from npusim.ops.quant.operands import Factor, factor_product, unpack_quantised
from npusim.ops.sparse.limits import NO_WINDOW

Key = torch._C.DispatchKey
WINDOW = f"int pre_tokens={NO_WINDOW}, int next_tokens={NO_WINDOW}"
OPTIONAL_WINDOW = WINDOW.replace("int ", "int? ")


def start_up(device_module: Any = None) -> None:
    """The steps of start-up are now one, which is done once."""
    importlib.import_module("torch_npu")


def handlers() -> dict[Any, Callable[..., Any]]:
    return importlib.import_module("torch.distributed.tensor").DTensor._op_dispatcher._custom_op_handlers


def let_dtensors_detach(handlers: dict[Any, Callable[..., Any]]) -> None:
    importlib.import_module("npusim.integration.dtensor").register()


def register_fake(library: torch.library.Library, name: str, function: Callable[..., Any]) -> None:
    torch.library.register_fake(name, function, lib=library)


class Judge(Check):
    def __init__(self, *args: Any, private_formats: bool = False, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.internal_formats = self.private_formats = self.internal_formats or private_formats


class SameDtype:
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._rule = limits.same_dtype(*args, **kwargs)

    def check(self, *tensors: Tensor | None) -> None:
        limits.check_same_dtype(self._rule, *tensors)


class GroupSizes:
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._rule = groups.group_sizes(*args, **kwargs)

    def check(self, size: int) -> None:
        groups.check_group_size(self._rule, size)


def _factor(name: str, stored: Tensor, kind: Any, scale: Tensor | None = None) -> Factor:
    return Factor(name, stored, scale, kind and kind.code, E8M0.code if is_one_byte(scale) else None)


def is_one_byte(scale: Tensor | None) -> bool:
    return scale is not None and scale.itemsize == 1


def is_mx(scale: Tensor | None, code: int | None = None) -> bool:
    return scale is not None and find_format(scale.dtype if code is None else code) is E8M0


class Operand(NamedTuple):
    values: Tensor
    kind: NumberFormat | None


def operand(name: str, stored: Tensor, code: Any = None, depth: int | None = None) -> Operand:
    if code is None and stored.dtype == torch.float32:
        code = E2M1.code
    factor = Factor(name, stored, code=code)
    return Operand(unpack_quantised(factor, depth), factor.kind)


def scaled_product(
    left: Tensor,
    right: Tensor,
    left_scale: Tensor | None,
    right_scale: Tensor,
    bias: Tensor | None = None,
    group_sizes: list[int] | None = None,
    mx: bool = False,
) -> Tensor:
    """`mx` repeats what the scales' dtype says."""
    factors = _factor("x1", left, None, left_scale), _factor("x2", right, None, right_scale)
    return factor_product(*factors, bias, group_sizes, (left, right))


def Matrix(values: Tensor, scale: Any = None, code: Any = None, scale_code: Any = None) -> Factor:
    factor = Factor("x", values, scale, code, scale_code)
    vars(factor)["values"] = values
    return factor


def require_two_matrices(x1: Tensor, x2: Tensor) -> None:
    require_shapes("x1[_,_] x2[_,_]", x1=x1, x2=x2)


def stored_format(tensor: Tensor, code: int | None) -> NumberFormat | None:
    return Factor("x", tensor, code=code).kind


def weight_format(weight: Tensor, code: int | None, antiquantised: bool = False) -> NumberFormat | None:
    return E2M1 if antiquantised and weight.dtype == torch.float32 else stored_format(weight, code)


def values_per_element(tensor: Tensor, kind: NumberFormat | None) -> int:
    return _factor("x", tensor, kind).packing


def unpack(tensor: Tensor, kind: NumberFormat | None, dim: int = -1) -> Tensor:
    return _factor("x", tensor, kind).unpacked(dim)


class Expert(Factor):
    weight = property(attrgetter("stored"))

    def __init__(
        self,
        weight: Tensor,
        kind: NumberFormat | None = None,
        bias: Tensor | None = None,
        scale: Tensor | None = None,
        offset: Tensor | None = None,
        antiquant_scale: Tensor | None = None,
        antiquant_offset: Tensor | None = None,
    ) -> None:
        vars(self).update(vars(_factor("weight", weight, kind, scale)), bias=bias, offset=offset)
        self.antiquant_scale, self.antiquant_offset = antiquant_scale, antiquant_offset

    def __getitem__(self, number: int) -> "Expert":
        one = expert_of([self], number)
        return Expert(one.stored, one.kind, one.bias, one.scale, one.offset, one.antiquant_scale, one.antiquant_offset)

    def multiply(self, x: Tensor, x_scale: Tensor | None = None, split_bytes: bool = False) -> Tensor:
        """`split_bytes` repeats what the formats say."""
        return expert_product(_factor("x", x, None, x_scale), self)

    def round(self, product: Tensor, dtype: torch.dtype) -> Tensor:
        if dtype == torch.int8 and self.scale is not None and self.scale.dtype in PACKED_SCALES:
            product = product + unpack_offset(self.scale)
        return encode(product, INT8) if dtype == torch.int8 else product


def splits_bytes(x: Tensor, expert: Expert) -> bool:
    return x.dtype == torch.int8 and expert.kind is INT4 and expert.antiquant_scale is None


def token_scales(x_scale: Tensor | None, number: int, rows: slice, row_count: int) -> Tensor | None:
    return None if x_scale is None else x_scale[rows if len(x_scale) == row_count else number]


def grouped_rows(x: Tensor, kind: Any, x_scale: Tensor | None, experts: Any, groups: Any) -> Tensor:
    return row_products(_factor("x", x, kind, x_scale), experts if isinstance(experts, list) else [experts], groups)


def grouped_columns(x: Tensor, x_scale: Tensor | None, whole: Expert, groups: Any, count: int) -> Tensor:
    return axis_products(_factor("x", x, None, x_scale), whole, groups, count)


def check_layout(x: list[Tensor], weight: list[Tensor], group_type: int | None) -> None:
    """The limit by `group_type` is now checked with the operator's call."""
    grouped_rules.check_matrices(x, weight)


def check_dtypes(x: Tensor, expert: Factor, dtype: torch.dtype, act_type: int) -> None:
    """The limit by `act_type` is now checked with the operator's call."""
    grouped_rules.check_dtype_mix(x, expert, dtype)


def cann_page(folder: str, name: str) -> str:
    return f"hicann/ops-nn:{folder}/docs/aclnn{name}.md"


def mc2_page(kernel: str) -> str:
    return f"hicann/ops-transformer:mc2/{kernel}/README.md"


CANN_PAGE = mc2_page("moe_distribute_dispatch_v2")
