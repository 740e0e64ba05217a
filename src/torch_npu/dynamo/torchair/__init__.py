"""`torchair`: the compiler interface, without the graph engine's converters and exporters."""

import functools
import logging
from collections.abc import Callable
from typing import Any

from torch_npu.dynamo import _backend
from torch_npu.dynamo._backend import register_replacement
from torch_npu.dynamo.torchair import inference, scope
from torch_npu.dynamo.torchair.configs.compiler_config import CompilerConfig

__all__ = [
    "CompilerConfig",
    "get_compiler",
    "get_npu_backend",
    "inference",
    "logger",
    "patch_for_hcom",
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


def patch_for_hcom() -> None:
    """Dynamo has traced collectives by itself since torch 2.3.1."""
