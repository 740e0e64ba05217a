"""Operators whose results depend on what a CPU twin does not carry: `requires_grad`, or a result's format."""

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor

from npusim.device import formats
from npusim.device.formats import Format
from npusim.numerics.preconditions import has_values
from npusim.ops.registry import Body, Operator
from npusim.rules.rule import muted

_PACKED_FORMATS = {
    Format.FRACTAL_NZ: Format.FRACTAL_NZ,
    Format.FRACTAL_NZ_C0_16: Format.FRACTAL_NZ_C0_2,
    Format.FRACTAL_NZ_C0_32: Format.FRACTAL_NZ_C0_4,
}


def finished_on_device(finish: Callable[..., Any], schema: str, **options: Any) -> Callable[[Body], Body]:
    """Like `operator`, but the result is `finish(result of the body, *arguments)`, with device tensors."""

    def declare(body: Body) -> Body:
        private = Operator(f"npusim::{schema.partition('::')[2]}", body, hints=options.get("hints", ()))

        @functools.wraps(body)
        def run(**arguments: Any) -> Any:
            first = arguments.pop(next(iter(arguments)))  # it may be called `self`, which cannot be a keyword
            return finish(private.overload(first, **arguments), first, *arguments.values())

        Operator(schema, run, on_device=True, **options)
        return body

    return declare


def keep_tiles(result: Tensor, source: Tensor, *_: Any) -> Tensor:
    """Quantising or packing a tiled weight gives a tiled one."""
    format = _PACKED_FORMATS.get(formats.format_of(source)) if has_values(source) else None
    if format is None:
        return result
    with muted():  # the chip's kernel writes the tiles itself
        return formats.empty(result.shape, result.dtype, result.device, format).copy_(result)


def statistic_if_training(results: tuple[Tensor, ...], x: Tensor, *_: Any) -> tuple[Tensor, ...]:
    """The last result serves backward, so it is empty unless the input requires a gradient."""
    return results if x.requires_grad else (*results[:-1], results[-1].new_empty(0))
