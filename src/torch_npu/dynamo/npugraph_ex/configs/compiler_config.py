from collections.abc import Mapping
from typing import Any

from torch_npu.dynamo._options import NPUGRAPH_EX, Options

__all__ = ["CompilerConfig"]


class CompilerConfig(Options):
    def __init__(self) -> None:
        super().__init__(NPUGRAPH_EX)


def _process_kwargs_options(config: CompilerConfig, kwargs: Mapping[str, Any]) -> None:
    """Set the `options` among these keywords of `torch.compile`."""
    for name, value in kwargs.get("options", {}).items():
        setattr(config, name, value)
