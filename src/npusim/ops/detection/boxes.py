"""Axis-aligned boxes, and what the detection operators share."""

from typing import NamedTuple

import torch
from torch import Tensor

NARROW_INTEGERS = (torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool)
LARGEST_SIZE = torch.iinfo(torch.int32).max


class Boxes(NamedTuple):
    """Opposite corners, each with x and y in its last dimension."""

    low: Tensor
    high: Tensor

    @classmethod
    def from_corners(cls, boxes: Tensor) -> "Boxes":
        return cls(boxes[..., :2], boxes[..., 2:4])

    @classmethod
    def from_centres(cls, centres: Tensor, sides: Tensor) -> "Boxes":
        return cls(centres - sides / 2, centres + sides / 2)

    @property
    def sides(self) -> Tensor:
        return self.high - self.low

    @property
    def centres(self) -> Tensor:
        return (self.low + self.high) / 2

    def shared_sides(self, other: "Boxes") -> Tensor:
        """The sides of the intersection: negative where there is a gap."""
        return torch.minimum(self.high, other.high) - torch.maximum(self.low, other.low)

    def hull_sides(self, other: "Boxes") -> Tensor:
        return torch.maximum(self.high, other.high) - torch.minimum(self.low, other.low)


def area(sides: Tensor) -> Tensor:
    return sides[..., 0] * sides[..., 1]


def half_precision(values: Tensor) -> Tensor:
    """Round to the 11 significant bits of float16, without its narrow range."""
    mantissas, exponents = torch.frexp(values)
    return torch.ldexp(mantissas.half().to(values.dtype), exponents)
