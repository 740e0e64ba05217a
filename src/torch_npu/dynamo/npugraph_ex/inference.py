"""Compiling for inference."""

from collections.abc import Callable
from typing import Any

from torch_npu.dynamo.npugraph_ex.configs.compiler_config import CompilerConfig
from torch_npu.dynamo.torchair import inference

__all__ = ["cache_compile"]


def cache_compile(
    func: Callable[..., Any],
    *,
    dynamic: bool = True,
    cache_dir: str | None = None,
    global_rank: int | None = None,
    tp_rank: int | None = None,
    pp_rank: int | None = None,
    **kwargs: Any,
) -> Callable[..., Any]:
    kwargs["config"] = kwargs.get("config") or CompilerConfig()
    return inference.cache_compile(
        func, dynamic=dynamic, cache_dir=cache_dir, global_rank=global_rank, tp_rank=tp_rank, pp_rank=pp_rank, **kwargs
    )
