"""For the operators that compute what one of `torch_npu`'s does."""

from typing import Any

from npusim.ops.registry import OPERATORS
from npusim.rules.rule import muted


def as_torch_npu(name: str, /, *args: Any, **kwargs: Any) -> Any:
    """That operator's body, with its defaults and preconditions but without the limits of CANN's kernel."""
    with muted():
        return OPERATORS[f"npu::{name}"].run(*args, **kwargs)
