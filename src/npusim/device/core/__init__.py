"""The C++ core: `build` compiles it, `bridge` loads it and talks to it, `plans` tells it how to treat operators."""

from typing import Any


def __getattr__(name: str) -> Any:
    # Lazily, so that `build` can be used on a machine where the core cannot be loaded.
    if name not in ("callback", "native", "private_library"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from npusim.device.core import bridge

    return getattr(bridge, name)
