"""Compiling for inference."""

from collections.abc import Callable
from typing import Any

import torch

from torch_npu.dynamo import _backend
from torch_npu.dynamo._options import TORCHAIR, Options

__all__ = ["cache_compile"]


def cache_compile(
    func: Callable[..., Any],
    *,
    config: Options | None = None,
    dynamic: bool = True,
    cache_dir: str | None = None,
    global_rank: int | None = None,
    tp_rank: int | None = None,
    pp_rank: int | None = None,
    custom_decompositions: dict | None = None,
    options: dict[str, Any] | None = None,
    ge_cache: bool = False,
) -> Callable[..., Any]:
    """Compile `func` whole. No code is generated, so nothing is cached, and the folder and ranks are not used."""
    config = config or Options(TORCHAIR)

    def backend(graph: torch.fx.GraphModule, inputs: list[Any]) -> Callable[..., Any]:
        return _backend.compile_traced(
            graph, inputs, config=config, decompositions=custom_decompositions, options=options
        )

    return torch.compile(func, backend=backend, dynamic=dynamic, fullgraph=True)
