"""Checking and shaping the scales and type codes that quantised operators take."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from npusim.numerics.quant.number_formats import TypeCode, named_type
from npusim.target.errors import require

NO_HYBRID = "HiFloat8's `hybrid` rounding is not simulated."


def plain_dtype(name: str, code: TypeCode | None, allowed: Sequence[torch.dtype]) -> torch.dtype:
    """The torch dtype that the argument asks for; the first of `allowed` by default."""
    found = allowed[0] if code is None else named_type(code)
    if found not in allowed:
        require(False, f"{name} must be one of {list(allowed)}, but is {found}")
    assert isinstance(found, torch.dtype)
    return found


def vector(name: str, tensor: Tensor | None, size: int) -> Tensor | None:
    """A factor with one value, or one for each of `size` channels, flattened."""
    if tensor is None:
        return None
    if tensor.numel() != size and tensor.numel() != 1:
        counts = "one value" if size == 1 else f"1 or {size} values"
        require(False, f"{name} must hold {counts}, but has shape {list(tensor.shape)}")
    return tensor.flatten()


def along(name: str, tensor: Tensor | None, x: Tensor, axis: int) -> Tensor | None:
    """A factor for each position of `x` along `axis`, shaped to broadcast."""
    if tensor is None or tensor.numel() == 1:
        return tensor if tensor is None else tensor.reshape(())
    require(-x.dim() <= axis < x.dim(), f"axis must be a dimension of shape {list(x.shape)}, but is {axis}")
    vector(name, tensor, x.shape[axis])
    return tensor.reshape(x.shape[axis], *[1] * (x.dim() - 1 - axis % x.dim()))


def times(values: Tensor, factor: Tensor | None) -> Tensor:
    return values if factor is None else values * factor.float()


def plus(values: Tensor, term: Tensor | None) -> Tensor:
    return values if term is None else values + term.to(values.dtype)


def as_rows(x: Tensor) -> Tensor:
    return x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


def require_matrices(name: str, tensor: Tensor) -> None:
    if tensor.dim() < 2:
        require(False, f"{name} shape dim should be greater than 1, but the shape is {list(tensor.shape)}")


def require_batches(name: str, left: Tensor, other: str, right: Tensor) -> None:
    """The dimensions before two matrices broadcast against each other."""
    if left.dim() <= 2 or right.dim() <= 2:
        return
    pairs = zip(reversed(left.shape[:-2]), reversed(right.shape[:-2]))
    if any(a != b and a != 1 and b != 1 for a, b in pairs):
        require(False, f"the batches of {name} {list(left.shape)} and {other} {list(right.shape)} do not broadcast")
