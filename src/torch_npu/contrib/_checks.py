"""The errors and warnings that contrib's functions and modules share."""

from torch import Tensor

from npusim.rules.notices import warn_once
from npusim.target.errors import Code, suffix


def expect(condition: object, message: str, error: type[Exception] = ValueError) -> None:
    if not condition:
        raise error(message + suffix(Code.VALUE if error is ValueError else Code.TYPE, "OPS"))


def expect_probability(p: float) -> None:
    expect(0 <= p <= 1, f"dropout probability has to be between 0 and 1, but got {p}")


def expect_paired_boxes(first: Tensor, second: Tensor) -> None:
    expect(
        len(first) == len(second) and first.shape[-1] == second.shape[-1] == 4,
        f"Expected two sets of as many boxes of 4 numbers, but got {list(first.shape)} and {list(second.shape)}",
    )


def deprecated(name: str, replacement: str) -> None:
    warn_once(f"torch_npu.contrib.{name} is deprecated; {replacement} replaces it.", FutureWarning)
