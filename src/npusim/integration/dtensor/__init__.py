"""Fused operators on DTensors. This is slow to import, so it waits for the first `npu` device mesh."""

import functools

from torch.distributed.tensor import DTensor

from npusim.integration.dtensor import dispatch, layouts, sdpa  # noqa: F401  `layouts` fills LAYOUTS
from npusim.integration.patches import groups
from npusim.ops.registry import OPERATORS


@functools.cache
def register() -> None:
    declared = {OPERATORS[name]: describe for name, describe in dispatch.LAYOUTS.items()}
    handlers = {each.overload: dispatch.register(each, describe) for each, describe in declared.items()}
    groups.apply_to_dtensor(DTensor, handlers | sdpa.HANDLERS)
