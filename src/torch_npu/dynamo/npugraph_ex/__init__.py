"""`npugraph_ex`: the compiler that captures what it traces."""

import logging
from collections.abc import Callable
from typing import Any

from torch.fx import GraphModule

from torch_npu.dynamo import _backend, torchair
from torch_npu.dynamo._backend import register_replacement
from torch_npu.dynamo.npugraph_ex import inference, scope
from torch_npu.dynamo.npugraph_ex.configs.compiler_config import CompilerConfig
from torch_npu.dynamo.npugraph_ex.npu_fx_compiler import _NpuFxCompiler

__all__ = [
    "CompilerConfig",
    "compile_fx",
    "get_compiler",
    "get_npu_backend",
    "inference",
    "logger",
    "register_replacement",
    "scope",
]

logger = logging.getLogger("npugraph_ex")


def get_npu_backend(*, compiler_config: Any = None, custom_decompositions: dict | None = None) -> Callable[..., Any]:
    config: Any = compiler_config or CompilerConfig()
    return torchair.get_npu_backend(compiler_config=config, custom_decompositions=custom_decompositions)


def get_compiler(compiler_config: Any = None) -> Callable[..., Any]:
    return _NpuFxCompiler(compiler_config or CompilerConfig())


def compile_fx(gm: GraphModule, example_inputs: Any = None, options: dict | None = None) -> Callable[..., Any]:
    return _backend.compile_aten(gm, example_inputs, CompilerConfig(), options)
