"""Matrix products of quantised values."""

import functools
from collections.abc import Sequence

import torch

from npusim.numerics.preconditions import has_values
from npusim.numerics.sizes import broadcasts_to
from npusim.target.errors import require

_EXACT_RUN = 1024  # this many int8 products sum to at most 2**24, so float32 adds them exactly in any order
_PIECE = 1 << 20  # elements


@functools.cache
def _has_integer_kernel() -> bool:
    """Without VNNI `torch._int_mm` is a slow loop, and when oneDNN is held to older instructions it saturates."""
    if not (torch.backends.mkldnn.is_available() and torch.cpu._is_vnni_supported()):
        return False
    extreme = torch.full((64, 64), 127, dtype=torch.int8)
    return bool((torch._int_mm(extreme, extreme) == 64 * 127**2).all())


def _dense(matrix: torch.Tensor) -> torch.Tensor:
    """`torch._int_mm` misreads zero strides, and the arbitrary stride of a dimension of size 1."""
    rows, columns = matrix.shape
    if matrix.stride() == (columns, 1) or (min(rows, columns) > 1 and matrix.stride() == (1, rows)):
        return matrix
    return matrix.contiguous().as_strided((rows, columns), (columns, 1))


def _parts(tensor: torch.Tensor, size: int, dim: int) -> Sequence[torch.Tensor]:
    return (tensor,) if tensor.shape[dim] <= size else tensor.split(size, dim)


def _multiply_in_float32(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    """Widening `b` dominates a thin product, so it is done in pieces that lie along memory and stay in the cache."""
    least = 2 * a.shape[-2]
    if b.stride(-1) == 1:
        run, width = min(_EXACT_RUN, max(least, _PIECE // max(b.shape[-1], 1), 1)), b.shape[-1]
    else:
        run, width = _EXACT_RUN, max(least, _PIECE // _EXACT_RUN)
    left_runs = _parts(a.float(), run, -1)

    def panel(columns: torch.Tensor) -> torch.Tensor:
        runs = zip(left_runs, _parts(columns, run, -2))
        return functools.reduce(torch.Tensor.add_, ((left @ right.float()).int() for left, right in runs))

    panels = [panel(columns) for columns in _parts(b, width, -1)]
    return panels[0] if len(panels) == 1 else torch.cat(panels, -1)


def int_matmul(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    """The exact int32 product of int8 matrices, whose batch dimensions broadcast as in `torch.matmul`."""
    if a.dim() < 2 or b.dim() < 2 or a.shape[-1] != b.shape[-2]:
        require(False, f"matrices of shapes {list(a.shape)} and {list(b.shape)} cannot be multiplied")
    if not has_values(a):  # splitting would fix a symbolic size
        return (a.float() @ b.float()).int()
    if b.dim() == 2 and a.dtype == b.dtype == torch.int8 and a.numel() and b.numel() and _has_integer_kernel():
        return torch._int_mm(_dense(a.flatten(0, -2)), _dense(b)).view(*a.shape[:-1], b.shape[1])
    return _multiply_in_float32(a, b)


def spread(scale: torch.Tensor, block: int, size: int, dim: int = -1) -> torch.Tensor:
    """Repeat each scale along `dim` over its `block` values, `size` in all."""
    require(
        block > 0 and scale.shape[dim] * block >= size,
        f"{scale.shape[dim]} scales for groups of {block} do not cover a dimension of size {size}",
    )
    return scale.index_select(dim, torch.arange(size, device=scale.device) // block)


def dequantize(
    sums: torch.Tensor,
    column_scale: torch.Tensor | None,
    row_scale: torch.Tensor | None = None,
    bias: torch.Tensor | None = None,
) -> torch.Tensor:
    """Scale a product, in float32. An integer bias joins the sums, and a floating one the scaled result."""
    late = bias is not None and bias.is_floating_point()
    values = (sums if bias is None or late else sums + bias).float()
    for combine, term in ((torch.mul, column_scale), (torch.mul, row_scale), (torch.add, bias if late else None)):
        if term is not None:
            reusable = values is not sums and has_values(values) and broadcasts_to(term.shape, values.shape)
            values = combine(values, term.float(), out=values if reusable else None)
    return values
