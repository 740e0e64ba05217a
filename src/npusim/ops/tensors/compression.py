"""HANS, the lossless codec for activations."""

from typing import Any

import torch
from torch import Tensor

from npusim.numerics.dtypes import FLOATS
from npusim.numerics.preconditions import has_values
from npusim.ops.limits import DOCSTRINGS, limit
from npusim.ops.registry import operator
from npusim.target import machine
from npusim.target.chips import FROM_A2
from npusim.target.errors import require

_HANS_SIZE = limit(
    "npu_hans_encode.size",
    "needs a multiple of 64 elements, and at least 32768",
    "Pad the tensor, or leave it uncompressed.",
    source=DOCSTRINGS,
    proof="sample(npu_hans_encode.out, input=f16(<<64|128>>, 256), mantissa=i32(<<4096|8192>>))",
)
_HANS_ROOM = limit(
    "npu_hans_encode.room",
    "needs 512 bytes in `fixed`, and the worst case of n + n / 64 + 8448 bytes a vector core in `fixed` and `var` "
    "together, or in `fixed` alone with `reshuff`",
    "Allocate larger buffers.",
    source=DOCSTRINGS,
    proof="sample(npu_hans_encode.out, fixed=i32(<<64|256>>))",
)
_HANS: dict[str, Any] = {
    "chips": FROM_A2,
    "source": DOCSTRINGS,
    "limits": "The round trip and the buffer sizes are the chip's. The bytes in the buffers are not: "
    "nothing is compressed.",
}


def _bytes(name: str, buffer: Tensor) -> Tensor:
    require(buffer.is_contiguous(), f"{name} must be contiguous, but has strides {buffer.stride()}")
    return buffer.view(-1).view(torch.uint8)


def _hans_buffers(
    name: str, plain: Tensor, mantissa: Tensor, fixed: Tensor, var: Tensor, pdf: Tensor, reshuff: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """Views of the bytes that hold each element's low bytes, the first top bytes, and the other top bytes."""
    count, low_bytes = plain.numel(), plain.element_size() - 1
    _HANS_SIZE.check(count % 64 == 0 and count >= 32768, f"{count} in {name}")
    require(
        pdf.dtype == torch.int32 and pdf.numel() == 256,
        f"pdf must hold 256 int32 counts, but has shape {list(pdf.shape)} and dtype {pdf.dtype}",
    )
    low, head, tail = _bytes("mantissa", mantissa), _bytes("fixed", fixed), _bytes("var", var)
    held, first, needed = low.numel(), head.numel(), count * low_bytes
    require(held >= needed, f"mantissa must hold {needed} bytes, but holds {held}")
    room = first + (0 if reshuff else tail.numel())
    worst = count + count // 64 + 8448 * (machine.chip().vector_cores or 0)
    _HANS_ROOM.check(first >= 512 and room >= worst, f"{first} and {room} bytes for a worst case of {worst}")
    require(room >= count, f"fixed and var must hold {count} bytes, but hold {room}")
    return low[:needed].view(count, low_bytes), head[:count], tail[: max(count - first, 0)]


@operator(
    """npu::npu_hans_encode.out(Tensor input, bool statistic=False, bool reshuff=False, *, Tensor(a!) pdf,
    Tensor(b!) mantissa, Tensor(c!) fixed, Tensor(d!) var) -> (Tensor(a!), Tensor(b!), Tensor(c!), Tensor(d!))""",
    dtypes={"input": FLOATS},
    **_HANS,
)
def npu_hans_encode(
    input: Tensor, statistic: bool, reshuff: bool, pdf: Tensor, mantissa: Tensor, fixed: Tensor, var: Tensor
) -> tuple[Tensor, ...]:
    """Split floats without loss into their low bytes and their top bytes, which `statistic` counts in `pdf`."""
    low, head, tail = _hans_buffers("input", input, mantissa, fixed, var, pdf, reshuff)
    if not has_values(input):
        return pdf, mantissa, fixed, var
    elements = _bytes("input", input.contiguous()).view(-1, input.element_size())
    exponents = elements[:, -1]
    if statistic:
        pdf.copy_(exponents.bincount(minlength=256).view(pdf.shape))
    low.copy_(elements[:, :-1])
    head.copy_(exponents[: len(head)])
    tail.copy_(exponents[len(head) :])
    return pdf, mantissa, fixed, var


@operator(
    """npu::npu_hans_decode.out(Tensor mantissa, Tensor fixed, Tensor var, Tensor pdf, bool reshuff=False, *,
    Tensor(a!) out) -> Tensor(a!)""",
    dtypes={"out": FLOATS},
    **_HANS,
)
def npu_hans_decode(mantissa: Tensor, fixed: Tensor, var: Tensor, pdf: Tensor, reshuff: bool, out: Tensor) -> Tensor:
    """The floats that `npu_hans_encode` was given."""
    low, head, tail = _hans_buffers("out", out, mantissa, fixed, var, pdf, reshuff)
    elements = torch.cat([low, torch.cat([head, tail])[:, None]], 1)
    return out.copy_(elements.view(out.dtype).view(out.shape))
