from typing import Any

import torch
from torch.distributed import pipelining

__all__ = ["pipeline"]


def pipeline(
    module: torch.nn.Module,
    mb_args: tuple[Any, ...],
    mb_kwargs: dict[str, Any] | None = None,
    split_spec: Any = None,
    split_policy: Any = None,
    mode: str | None = None,
    atomic_units: list[str] | None = None,
) -> pipelining.Pipe:
    """Cut a module into stages, as `torch.distributed.pipelining.pipeline` does."""
    if mode == "fx":
        raise NotImplementedError("npusim does not cut a module by FX tracing; use mode='export'.")
    if mode not in (None, "export") or atomic_units is not None:
        raise ValueError(f"mode must be None, 'export' or 'fx', and atomic_units needs 'fx', but mode is {mode!r}.")
    return pipelining.pipeline(module, mb_args, mb_kwargs, split_spec, split_policy)
