"""Fused operators on DTensors. This is slow to import, so it waits for the first `npu` device mesh."""

import functools

from npusim.device import compat
from npusim.integration.dtensor import dispatch, layouts, sdpa  # noqa: F401  `layouts` fills LAYOUTS
from npusim.ops.registry import OPERATORS


@functools.cache
def register() -> None:
    compat.let_dtensors_detach(dispatch.handlers())
    for name, describe in dispatch.LAYOUTS.items():
        dispatch.register(OPERATORS[name], describe)
    sdpa.register()
