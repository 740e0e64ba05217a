"""Gradients compressed to their signs."""

import torch
from torch import Tensor

from npusim.numerics.bits import pack_bits, unpack_bits
from npusim.ops.limits import limit, page
from npusim.ops.registry import operator
from npusim.target.errors import require

_SIGNED = (torch.float16, torch.float32)
_UNPACKED_DTYPE = limit(
    "npu_sign_bits_unpack.result",
    "gives only float16 or float32",
    "Unpack to float32, then cast.",
    source=page("npu_sign_bits_unpack", beta=True),
    proof="sample(npu_sign_bits_unpack, dtype=torch.<<bfloat16|float16>>)",
)


def _rows(flat: Tensor, size: int) -> Tensor:
    count = flat.numel()
    require(size > 0 and count % size == 0, f"size must divide the {count} elements of the result, but is {size}")
    return flat.view(size, count // size)


@operator(
    "npu::npu_sign_bits_pack(Tensor self, int size) -> Tensor",
    shapes="self[_]",
    dtypes={"self": _SIGNED},
    source=page("npu_sign_bits_pack", beta=True),
    deprecated=True,
)
def npu_sign_bits_pack(self: Tensor, size: int) -> Tensor:
    """A bit for each element, set unless it is negative, packed eight to a byte in `size` rows."""
    return _rows(pack_bits(~(self < 0)), size)


@operator(
    "npu::npu_sign_bits_unpack(Tensor input, int size, ScalarType dtype) -> Tensor", shapes="input[_]", deprecated=True
)
def npu_sign_bits_unpack(input: Tensor, size: int, dtype: torch.dtype) -> Tensor:
    """1 for each bit that is set and -1 for the others, in `size` rows."""
    require(input.dtype == torch.uint8, f"input must have dtype torch.uint8, but has {input.dtype}")
    _UNPACKED_DTYPE.check(dtype in _SIGNED, dtype)
    return _rows(torch.where(unpack_bits(input), input.new_ones((), dtype=dtype), -1), size)
