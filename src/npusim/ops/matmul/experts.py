"""The product of one expert's weight with its tokens, in every quantised mode."""

from dataclasses import dataclass, fields, replace
from typing import Any

import torch
from torch import Tensor

from npusim.numerics.preconditions import require_broadcast, require_shape
from npusim.numerics.quant.microscaling import MX_BLOCK, apply_mx_scales
from npusim.numerics.quant.number_formats import E2M1, E8M0, INT4, INT8, NumberFormat, encode
from npusim.numerics.quant.packing import PACKED_SCALES, truncate_scale, unpack_int4, unpack_offset, unpack_scale
from npusim.numerics.quant.products import int_matmul, spread
from npusim.numerics.sizes import ceil_div
from npusim.ops.aten.half_precision import MIN_EXTENT, emulated_dtypes
from npusim.ops.matmul.groups import Groups, occupied
from npusim.ops.quant.chip_formats import decode, find_format
from npusim.target.errors import require

FLOAT8_BLOCK = 128  # the side of a block that shares one float32 scale


def float_product(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`x @ weight + bias`, added in float32. The caller rounds it."""
    product = x.float() @ weight.float()
    return product if bias is None else product.add_(bias)


def _is_quicker_unwidened(x: Tensor, weight: Tensor) -> bool:
    if x.dtype not in emulated_dtypes():
        return True
    # For a few rows, widening the weight costs more than it saves, unless the CPU must step through its columns.
    has_vector_kernel = x.dtype == torch.bfloat16 and torch.cpu._is_avx512_supported()
    return x.shape[0] <= MIN_EXTENT and (has_vector_kernel or weight.stride(0) == 1)


def rounded_product(x: Tensor, weight: Tensor, out: Tensor) -> None:
    """`float_product` into `out`, by the quickest way."""
    if x.dim() == 2 and x.dtype == weight.dtype == out.dtype and _is_quicker_unwidened(x, weight):
        torch.mm(x, weight, out=out)
    else:
        out.copy_(float_product(x, weight))


def is_mx(scale: Tensor | None) -> bool:
    return scale is not None and scale.dtype.itemsize == 1


def stored_format(tensor: Tensor, code: int | None) -> NumberFormat | None:
    """The format of a matrix: the one named by its `*_dtype` argument, or by its dtype. An int32 holds eight int4."""
    return INT4 if code is None and tensor.dtype == torch.int32 else find_format(tensor.dtype if code is None else code)


def values_per_element(tensor: Tensor, kind: NumberFormat | None) -> int:
    return 2 * tensor.dtype.itemsize if kind and kind.per_item > 1 else 1


def unpack(tensor: Tensor, kind: NumberFormat | None, dim: int = -1) -> Tensor:
    """Integers as int8 and narrow floats as float32; ordinary floats stay as they are."""
    if kind is None or kind is INT8:
        return tensor
    return unpack_int4(tensor, dim) if kind is INT4 else decode(tensor, kind, dim)


def _scale_weight(weight: Tensor, scale: Tensor, offset: Tensor | None = None) -> Tensor:
    """`(weight + offset) * scale` with a scale for each column, or for each stretch or block of the [k, n] weight."""
    k, n = weight.shape
    if is_mx(scale):
        if scale.dim() == 3:
            require_broadcast("the weight's scale", scale, (len(scale), n, 2))
            return apply_mx_scales(weight.float(), scale, -2)
        return weight * spread(decode(scale, E8M0), MX_BLOCK, k, 0)
    if scale.dim() == 2 and weight.is_floating_point() and scale.shape[1] == ceil_div(n, FLOAT8_BLOCK) != n:
        return weight * spread(spread(scale, FLOAT8_BLOCK, k, 0), FLOAT8_BLOCK, n, 1)
    stretches = len(scale) if scale.dim() == 2 else 1
    require(stretches and k % stretches == 0, f"{stretches} groups of scales do not divide the weight's {k} rows")
    require_broadcast("the weight's scale", scale, (stretches, n))
    parts = weight.unflatten(0, (stretches, -1))
    if offset is not None:
        require_broadcast("the weight's offset", offset, (stretches, n))
        parts = parts + offset.reshape(stretches, 1, -1)
    return (parts * scale.reshape(stretches, 1, -1)).flatten(0, 1)


@dataclass
class Expert:
    """A [k, n] weight as it is stored, and what goes with it. With a leading dimension, a stack of experts."""

    weight: Tensor
    kind: NumberFormat | None = None
    bias: Tensor | None = None
    scale: Tensor | None = None
    offset: Tensor | None = None
    antiquant_scale: Tensor | None = None
    antiquant_offset: Tensor | None = None

    def __getitem__(self, number: int) -> "Expert":
        parts: dict[str, Any] = {}
        for name in (field.name for field in fields(self)):
            stack = getattr(self, name)
            if isinstance(stack, Tensor) and (stack.dim() > 1 or len(self.weight) > 1):
                if stack.shape[:1] != self.weight.shape[:1]:
                    entries = f"an entry for each of {len(self.weight)} groups"
                    require(False, f"{name} must have {entries}, but has shape {list(stack.shape)}")
                parts[name] = stack[number]
        return replace(self, **parts)

    def width(self, k: int) -> int:
        """The columns of the product with `k` values a token. Four-bit values may be packed along either side."""
        rows, columns = self.weight.shape[-2:]
        packing = values_per_element(self.weight, self.kind)
        if rows == k:
            return columns * packing
        if rows * packing != k:
            require(False, f"x has {k} values in a row, which do not fit a weight of shape {list(self.weight.shape)}")
        return columns

    def multiply(self, x: Tensor, x_scale: Tensor | None = None, split_bytes: bool = False) -> Tensor:
        """The product with unpacked tokens: int32 if nothing scales it, else a float that is yet to be rounded.

        `split_bytes` is how int8 tokens meet int4 weights before the 950. The chip cuts each byte into two signed
        halves, which takes 8 from it; `bias` must put that back, and comes before the tokens' scales.
        """
        weight = unpack(self.weight, self.kind, -1 if len(self.weight) == x.shape[-1] else -2)
        if self.antiquant_scale is not None:
            weight = _scale_weight(weight, self.antiquant_scale, self.antiquant_offset)
        scale = self.scale
        if scale is not None and not is_mx(scale):
            scale = truncate_scale(unpack_scale(scale)) if scale.dtype in PACKED_SCALES else scale.float()
        if scale is not None and (is_mx(scale) or scale.dim() > 1):
            weight, scale = _scale_weight(weight, scale), None
        if x_scale is not None and is_mx(x_scale):
            x, x_scale = apply_mx_scales(x.float(), x_scale), None
        elif x_scale is not None and x_scale.dim() == 2 and x_scale.shape[1] > 1:
            x, x_scale = x * spread(x_scale, FLOAT8_BLOCK, x.shape[1]), None

        bias = self.bias
        for name, column_values in (("bias", bias), ("scale", scale), ("offset", self.offset)):
            if column_values is not None:
                require_broadcast(name, column_values, (1, weight.shape[1]))
        if split_bytes and bias is not None:
            product = float_product(x.float() - 8, weight)
        else:
            product = int_matmul(x, weight) if x.dtype == weight.dtype == torch.int8 else float_product(x, weight)
        if bias is not None and not bias.is_floating_point():
            product, bias = product.add_(bias), None
        if scale is not None:
            product = product * scale
        if self.offset is not None:
            product = product + x.sum(-1, keepdim=True, dtype=torch.float32) * self.offset
        if split_bytes and bias is not None:
            product, bias = product + bias, None
        if x_scale is not None:
            product = product * x_scale.float().reshape(-1, 1)
        return product if bias is None else product.float().add_(bias)

    def round(self, product: Tensor, dtype: torch.dtype) -> Tensor:
        """A result in int8 takes the offset in the scale's word and saturates; others are cast when they are stored."""
        if dtype != torch.int8:
            return product
        if self.scale is not None and self.scale.dtype in PACKED_SCALES:
            product = product + unpack_offset(self.scale)
        return encode(product, INT8)


def weight_format(weight: Tensor, code: int | None, antiquantised: bool = False) -> NumberFormat | None:
    """A float32 weight that comes with dequantisation scales holds eight float4 values in each element."""
    return E2M1 if antiquantised and weight.dtype == torch.float32 else stored_format(weight, code)


def splits_bytes(x: Tensor, expert: Expert) -> bool:
    return x.dtype == torch.int8 and expert.kind is INT4 and expert.antiquant_scale is None


def token_scales(x_scale: Tensor | None, number: int, rows: slice, row_count: int) -> Tensor | None:
    """The scales of one group's tokens, out of scales for each token or for each group."""
    if x_scale is None:
        return None
    if x_scale.dim() and len(x_scale) == row_count:
        return x_scale[rows]
    if not (x_scale.dim() and number < x_scale.numel() == len(x_scale)):
        require(False, f"the tokens' scales must cover {row_count} rows, but have shape {list(x_scale.shape)}")
    return x_scale[number]


def grouped_rows(
    x: Tensor, kind: NumberFormat | None, x_scale: Tensor | None, experts: Expert | list[Expert], groups: Groups
) -> Tensor:
    """The float32 products of consecutive rows with their experts. Rows outside every group are zero."""
    first = experts[0] if isinstance(experts, list) else experts
    tokens = unpack(x, kind)
    result = x.new_zeros(x.shape[0], first.width(tokens.shape[1]), dtype=torch.float32)
    for number, rows in occupied(groups):
        scales = token_scales(x_scale, number, rows, len(x))
        result[rows] = experts[number].multiply(tokens[rows], scales, splits_bytes(x, first))
    return result


def _blocks_of_group(scale: Tensor, dim: int, block: int, number: int, stretch: slice) -> Tensor:
    """Along the summed axis, a group's scales start at `start // block + number`, so that no two groups share one."""
    start, count = stretch.start // block + number, ceil_div(stretch.stop - stretch.start, block)
    require(start + count <= scale.shape[dim], f"scales of shape {list(scale.shape)} do not cover group {number}")
    return scale.narrow(dim, start, count)


def grouped_columns(x: Tensor, x_scale: Tensor | None, whole: Expert, groups: Groups, count: int) -> Tensor:
    """[count, m, n] in float32: the product of unpacked [m, k] and [k, n] matrices, summed over each stretch of k."""
    (m, k), scale = x.shape, whole.scale
    require(k == whole.weight.shape[0], f"x of shape {list(x.shape)} does not fit weight {list(whole.weight.shape)}")
    n = whole.weight.shape[1]
    result = x.new_zeros(count, m, n, dtype=torch.float32)
    block = 2 * MX_BLOCK if is_mx(scale) else FLOAT8_BLOCK
    blocks = k // block + count
    in_blocks = scale is not None and (is_mx(scale) or scale.shape == (blocks, ceil_div(n, block)))
    if in_blocks and x_scale is not None and x_scale.shape[:2] != (m, blocks):
        x_scale = x_scale.transpose(0, 1)
    for name, scales in (("x", x_scale), ("the weight", scale)):
        if scales is not None and not in_blocks:
            require_shape(f"the scale of {name}", scales, count, *(None,) * (scales.dim() > 1))
    for number, stretch in occupied(groups):
        left, right = None, None
        if x_scale is not None:
            left = _blocks_of_group(x_scale, 1, block, number, stretch) if in_blocks else x_scale[number]
        if scale is not None:
            right = _blocks_of_group(scale, 0, block, number, stretch) if in_blocks else scale[number]
        result[number] = Expert(whole.weight[stretch], whole.kind, scale=right).multiply(x[:, stretch], left)
    return result
