"""Matrix products of quantised values."""

import functools

import torch

from npusim.errors import require

_EXACT_RUN = 1024  # this many int8 products sum to at most 2**24, so float32 adds them exactly in any order


def has_values(tensor: torch.Tensor) -> bool:
    """False while a body serves as its own Meta kernel."""
    return tensor.untyped_storage().device.type != "meta"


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


def int_matmul(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    """The exact int32 product of int8 matrices, whose batch dimensions broadcast as in `torch.matmul`."""
    if a.dim() < 2 or b.dim() < 2 or a.shape[-1] != b.shape[-2]:
        require(False, f"matrices of shapes {list(a.shape)} and {list(b.shape)} cannot be multiplied")
    if not has_values(a):  # splitting would fix a symbolic size
        return (a.float() @ b.float()).int()
    if b.dim() == 2 and a.dtype == b.dtype == torch.int8 and a.numel() and b.numel() and _has_integer_kernel():
        return torch._int_mm(_dense(a.flatten(0, -2)), _dense(b)).view(*a.shape[:-1], b.shape[1])
    runs = zip(a.split(_EXACT_RUN, -1), b.split(_EXACT_RUN, -2))
    return functools.reduce(torch.Tensor.add_, ((left.float() @ right.float()).int() for left, right in runs))


def spread(scale: torch.Tensor, block: int, size: int, dim: int = -1) -> torch.Tensor:
    """Repeat each scale along `dim` over its `block` values, `size` in all."""
    require(
        block > 0 and scale.shape[dim] * block >= size,
        f"{scale.shape[dim]} scales for groups of {block} do not cover a dimension of size {size}",
    )
    return scale.index_select(dim, torch.arange(size, device=scale.device) // block)


def _fits(term: torch.Tensor, values: torch.Tensor) -> bool:
    sizes = zip(reversed(term.shape), reversed(values.shape))
    return term.dim() <= values.dim() and all(size in (1, full) for size, full in sizes)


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
            reusable = values is not sums and has_values(values) and _fits(term, values)
            values = combine(values, term.float(), out=values if reusable else None)
    return values
