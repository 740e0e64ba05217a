"""Every change to torch itself, each where torch has no hook, with the reason.

Start-up applies `eager`, `compiler` and `extensions`, the first `hccl` group `groups`, and `transfer_to_npu` `cuda`.
`npusim size` applies `sizing`.
"""

import functools
from collections.abc import Callable
from typing import Any

Function = Callable[..., Any]


def wrap(owner: Any, name: str, wrapper: Function) -> None:
    """Replace `owner.name`. The wrapper gets the original as its first argument."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def patched(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    setattr(owner, name, patched)
