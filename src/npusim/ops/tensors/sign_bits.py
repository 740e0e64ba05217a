"""Gradients compressed to their signs."""

import torch
from torch import Tensor

from npusim.numerics.bits import pack_bits, unpack_bits
from npusim.numerics.preconditions import require_rank
from npusim.numerics.sizes import ceil_div
from npusim.ops.limits import limit, page
from npusim.ops.registry import operator
from npusim.target.errors import require

_SIGNED = (torch.float16, torch.float32)
_UNPACKED_DTYPE = limit(
    "npu_sign_bits_unpack.result",
    "gives only float16 or float32",
    "Unpack to float32, then cast.",
    source=page("npu_sign_bits_unpack", beta=True),
)


def _rows(name: str, source: Tensor, count: int, size: int, dtype: torch.dtype) -> Tensor:
    require_rank(name, source, 1)
    require(size > 0 and count % size == 0, f"size must divide the {count} elements of the result, but is {size}")
    return source.new_empty((size, count // size), dtype=dtype)


def _packed(self: Tensor, size: int) -> Tensor:
    return _rows("self", self, ceil_div(self.numel(), 8), size, torch.uint8)


def _unpacked(input: Tensor, size: int, dtype: torch.dtype) -> Tensor:
    return _rows("input", input, input.numel() * 8, size, dtype)


@operator(
    "npu::npu_sign_bits_pack(Tensor self, int size) -> Tensor",
    shape=_packed,
    dtypes={"self": _SIGNED},
    source=page("npu_sign_bits_pack", beta=True),
    deprecated=True,
)
def npu_sign_bits_pack(self: Tensor, size: int) -> Tensor:
    """A bit for each element, set unless it is negative, packed eight to a byte in `size` rows."""
    shape = _packed(self, size).shape
    return pack_bits(~(self < 0)).view(shape)


@operator(
    "npu::npu_sign_bits_unpack(Tensor input, int size, ScalarType dtype) -> Tensor",
    shape=_unpacked,
    deprecated=True,
)
def npu_sign_bits_unpack(input: Tensor, size: int, dtype: torch.dtype) -> Tensor:
    """1 for each bit that is set and -1 for the others, in `size` rows."""
    require(input.dtype == torch.uint8, f"input must have dtype torch.uint8, but has {input.dtype}")
    _UNPACKED_DTYPE.check(dtype in _SIGNED, dtype)
    result = _unpacked(input, size, dtype)
    return result.fill_(-1).masked_fill_(unpack_bits(input).view(result.shape), 1)
