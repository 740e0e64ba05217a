"""The changes to `torch.compile`."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from npusim.device import compat
from npusim.integration import porting
from npusim.integration.patches import wrap


def _compile_without_inductor(
    original: Callable[..., Any], wrapper: Any, graph: Any, inputs: list[Any], **settings: Any
) -> Any:
    """Inductor has no code generator for the device, so a graph that touches it runs as it was traced."""
    values = tree_leaves([node.meta.get("example_value", node.meta.get("val")) for node in graph.graph.nodes])
    on_npu = any(isinstance(value, Tensor) and value.device.type == "npu" for value in (*inputs, *values))
    if on_npu and porting.sink:
        advice = "A card compiles it with torch_npu's Inductor backend, which this run has not tested."
        porting.sink("changed", "torch.compile generated no code: the traced graph ran operator by operator.", advice)
    return graph.forward if on_npu else original(wrapper, graph, inputs, **settings)


def _with_npu_options(original: Callable[..., None], wrapper: Any, options: dict[str, Any] | None) -> None:
    """Upstream adds options that choose its code generator, and Inductor refuses names that it does not know."""
    theirs = ("npu_backend", "enable_shape_handling", "shape_handling_configs", "shape_handling_dict")
    original(wrapper, {name: value for name, value in (options or {}).items() if name not in theirs})


def apply() -> None:
    wrap(torch._TorchCompileInductorWrapper, "__call__", _compile_without_inductor)
    wrap(torch._TorchCompileInductorWrapper, "apply_options", _with_npu_options)


def apply_to_dynamo(npu: ModuleType) -> None:
    """Dynamo lists by hand the classes that it takes for constants, streams and events."""
    dynamo: Any = torch._dynamo
    dynamo.utils.common_constant_types.add(npu._NPUDeviceProperties)
    dynamo.variables.user_defined.UserDefinedClassVariable._in_graph_classes().update((npu.Stream, npu.Event))
    dynamo.trace_rules.get_torch_obj_rule_map.cache_clear()  # it may hold functions from before their patches
    if compat.MATMUL_FIXES_SIZES:  # in C++, and our kernel hides the Python one that tracers use
        for key in (torch._C.DispatchKey.AutogradPrivateUse1, torch._C.DispatchKey.PrivateUse1):
            torch.ops.aten.matmul.default.py_impl(key)(torch._decomp.decompositions.matmul)
