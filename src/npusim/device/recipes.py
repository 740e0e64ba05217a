"""Repeated calls without Python.

When a stand-in gets a call with the same metadata a second time, the core notes the CPU calls that it makes: a recipe.
From then on it makes them itself. The checks that passed would pass again, and the results have the same bits.

Whatever the stand-in read of a tensor's values, such as a length or whether indices are in range, is read again. If
that comes out otherwise, or a call raises, the stand-in gets the call after all. So there is no recipe if it reads
values after it has changed an argument. Nor is there one if it warns, asks whether a rule is on, or draws at random.
Recipes end with their plan.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from npusim.device.core import native
from npusim.rules import notices, rule


@dataclass(frozen=True)
class Repeatable:
    """A stand-in that acts only through torch, and depends only on its arguments, the chip and the CANN release."""

    function: Callable[..., Any]

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        before = notices.occasions
        result = self.function(*args, **kwargs)
        if notices.occasions != before or rule.is_muted():
            native.spoil_recipe()
        return result
