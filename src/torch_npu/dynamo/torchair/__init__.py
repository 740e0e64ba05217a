"""`torchair`: the compiler interface, without the graph engine itself and its exporters."""

import functools
import logging
from collections.abc import Callable
from typing import Any

from torch._ops import OpOverload, OpOverloadPacket

from torch_npu.dynamo import _backend
from torch_npu.dynamo._backend import register_replacement
from torch_npu.dynamo.torchair import ge, inference, scope
from torch_npu.dynamo.torchair.configs.compiler_config import CompilerConfig

__all__ = [
    "CompilerConfig",
    "ge",
    "get_compiler",
    "get_npu_backend",
    "inference",
    "logger",
    "patch_for_hcom",
    "register_fx_node_ge_converter",
    "register_replacement",
    "scope",
]

logger = logging.getLogger("torchair")


def get_npu_backend(
    *, compiler_config: CompilerConfig | None = None, custom_decompositions: dict | None = None
) -> Callable[..., Any]:
    config = compiler_config or CompilerConfig()
    return functools.partial(_backend.compile_traced, config=config, decompositions=custom_decompositions)


def get_compiler(compiler_config: CompilerConfig | None = None) -> Callable[..., Any]:
    return functools.partial(_backend.compile_aten, config=compiler_config or CompilerConfig())


def register_fx_node_ge_converter(aten_op: OpOverload | None) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """The converter is never called, since a compiled program runs the operator itself."""
    if not isinstance(aten_op, OpOverload | OpOverloadPacket | None):
        raise TypeError(f"aten_op must be an operator, such as torch.ops.my.op.default, but is {aten_op!r}.")
    return lambda converter: converter


def patch_for_hcom() -> None:
    """Dynamo has traced collectives by itself since torch 2.3.1."""
