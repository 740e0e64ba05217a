"""What the operators that make or move elements `require` of sizes, dimensions and dtypes."""

import math
from collections.abc import Sequence

from torch import Tensor

from npusim.numerics.preconditions import require_range
from npusim.target.errors import require


def require_size(name: str, size: Sequence[int]) -> None:
    if not (all(each >= 0 for each in size) and math.prod(size) < 1 << 60):
        require(False, f"{name} must give every size, none negative, of under 2**60 elements, but is {size}")


def require_dim(dim: int | Sequence[int], rank: int, name: str = "dim") -> None:
    """As in PyTorch, a scalar counts as having one dimension."""
    require_range(name, dim, -max(rank, 1), max(rank, 1) - 1)


def require_dtype_of(self: Tensor, name: str, other: Tensor) -> None:
    require(other.dtype == self.dtype, f"{name} must have dtype {self.dtype} like self, but has {other.dtype}")
