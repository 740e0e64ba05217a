"""The chip takes dtypes that CPU kernels refuse. When one does, the call is made again with wider dtypes."""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from npusim.device.calls import find_overload, find_schema
from npusim.device.plans import Plan
from npusim.numerics.dtypes import HALVES
from npusim.ops.aten import support
from npusim.ops.aten.mixed_products import MIXED_PRODUCTS, promoted_product

_INDEX_ARGUMENTS = ("target", "targets", "index", "indices", "sorter")


def call_widened(name: str, *args: Any, **kwargs: Any) -> Any:
    """Call the operator with float32 for half precision and int64 for int32 indices, and narrow its results."""
    schema = find_schema(name)
    given = dict(zip((argument.name for argument in schema.arguments), args)) | kwargs
    written = [argument.name for argument in schema.arguments if argument.alias_info and argument.alias_info.is_write]
    floats = {leaf.dtype for leaf in tree_leaves(given) if isinstance(leaf, Tensor) and leaf.is_floating_point()}
    # A mix of float dtypes is a fault of the call, which widening would hide.
    half = floats.pop() if len(floats) == 1 and floats <= set(HALVES) else None

    def wider(key: str, tensor: Tensor) -> Tensor:
        if tensor.dtype == torch.int32 and key in _INDEX_ARGUMENTS:
            return tensor.long()
        return tensor.float() if tensor.dtype == half else tensor

    wide = {key: tree_map_only(Tensor, functools.partial(wider, key), value) for key, value in given.items()}
    if half and wide.get("dtype") == half:
        wide["dtype"] = torch.float32
    if all(new is old for new, old in zip(tree_leaves(wide), tree_leaves(given))):
        raise RuntimeError("no argument can be widened")
    stays_wide = wide.get("half_to_float") or given.get("dtype") == torch.float32
    if wide.get("half_to_float"):
        wide["half_to_float"] = False
    results = find_overload(name)(
        *(wide[key] for key in given if key not in kwargs), **{key: wide[key] for key in kwargs}
    )

    originals = {}
    for key in written:
        for original, copy in zip(tree_leaves(given.get(key)), tree_leaves(wide.get(key))):
            if copy is not original:
                originals[id(copy)] = original.resize_(copy.shape).copy_(copy)

    def narrower(tensor: Tensor) -> Tensor:
        if id(tensor) in originals:
            return originals[id(tensor)]
        return tensor.to(half) if half and tensor.dtype == torch.float32 and not stays_wide else tensor

    return tree_map_only(Tensor, narrower, results)


def _softmax_backward(name: str, grad: Tensor, output: Tensor, dim: int, input_dtype: torch.dtype) -> Tensor:
    return find_overload(name)(grad, output, dim, grad.dtype).to(input_dtype)


def _random_integers(name: str, self: Tensor, *bounds: float, generator: torch.Generator | None = None) -> Tensor:
    """The chip draws floats and casts them."""
    if self.is_floating_point() or self.is_complex():
        return call_widened(name, self, *bounds, generator=generator)
    return self.copy_(find_overload(name)(torch.empty_like(self, dtype=torch.float32), *bounds, generator=generator))


def _fill_by_cast(self: Tensor, value: Any) -> Tensor:
    """Nothing checks that the value fits an integer dtype (op-plugin:op_plugin/ops/opapi/FillKernelNpuOpApi.cpp)."""
    if self.is_floating_point() or self.is_complex():
        raise OverflowError(value)  # the caller gets the CPU's error
    return self.fill_(torch.tensor(value).to(self.dtype).item())


def _on_floats(name: str, self: Tensor) -> Tensor:
    if self.dtype != torch.int32:
        return call_widened(name, self)
    result = find_overload(name)(self.float())
    return self.copy_(result) if name.endswith("_") else result.int()


def edit_plan(name: str, plan: Plan) -> None:
    if name in ("aten::_softmax_backward_data", "aten::_log_softmax_backward_data"):
        plan.rescue = functools.partial(_softmax_backward, name)
    elif name in MIXED_PRODUCTS:
        plan.rescue = functools.partial(promoted_product, name)
    elif name in ("aten::normal_", "aten::uniform_"):
        plan.rescue = functools.partial(_random_integers, name)
    elif name == "aten::fill_.Scalar":
        plan.rescue = _fill_by_cast
    elif name in ("aten::hardsigmoid", "aten::hardsigmoid_"):  # the chip takes int32 too
        plan.rescue = functools.partial(_on_floats, name)
    elif name.startswith("aten::") and "fallback" not in support.traits(name):
        plan.rescue = functools.partial(call_widened, name)
