"""The product of one expert's weight with its tokens, in every quantised mode.

A weight is `[k, n]`, or with a leading dimension a stack of experts. Which experts run depends on values, so shapes
are checked beforehand, for all of them.
"""

import copy
from operator import itemgetter

import torch
from torch import Tensor

from npusim.device.core import private_library
from npusim.numerics.preconditions import require_absent
from npusim.numerics.quant.microscaling import MX_BLOCK
from npusim.numerics.quant.number_formats import INT4, INT8
from npusim.numerics.quant.packing import PACKED_SCALES, truncate_scale, unpack_scale
from npusim.numerics.quant.products import spread
from npusim.numerics.shapes import require_shapes
from npusim.numerics.sizes import ceil_div
from npusim.ops.aten.half_precision import MIN_EXTENT, emulated_dtypes
from npusim.ops.matmul.groups import Groups, groups_of, occupied
from npusim.ops.quant.operands import Factor, mx_scaled, product
from npusim.target.errors import require

FLOAT8_BLOCK = 128  # the side of a block that shares one float32 scale

_BY_COLUMN = "[]|[1|n]|[1,1|n]"
_BY_STRETCH = "[]|[1|n]|[G+,1|n]"
_BY_BLOCK = "[(k+127)//128,(n+127)//128]"
_BY_MX_BLOCK = "[(k+63)//64,1|n,2]|[(k+31)//32,n]"


def float_product(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`x @ weight + bias`, added in float32. The caller rounds it."""
    sums = x.float() @ weight.float()
    return sums if bias is None else sums.add_(bias)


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


def _stacked_products(x: Tensor, weight: Tensor, group_list: Tensor, list_type: int, dtype: torch.dtype) -> Tensor:
    groups = groups_of(group_list.long().tolist(), list_type, weight.shape[0], x.shape[0])
    result = x.new_empty(x.shape[0], weight.shape[2], dtype=dtype)
    for number, rows in occupied(groups):
        rounded_product(x[rows], weight[number], result[rows])
    if (end := groups[-1][1].stop if groups else 0) < x.shape[0]:
        result[end:].zero_()
    return result


# Routing differs at every call. As an operator this is one step of a recipe, which can then still skip the checks.
private_library.define("stacked_products(Tensor x, Tensor weight, Tensor groups, int type, ScalarType dtype) -> Tensor")
private_library.impl("stacked_products", "CPU", _stacked_products)
stacked_products = torch.ops.npusim.stacked_products.default


def _is_in_blocks(weight: Factor, scale: Tensor, n: int) -> bool:
    is_table = scale.dim() == weight.stored.dim() and weight.kind not in (INT8, INT4)
    return is_table and scale.shape[-1] == ceil_div(n, FLOAT8_BLOCK) != n


def require_fit(weight: Factor, k: int, **names: str) -> int:
    """Check all that goes with a weight, for tokens of `k` values, and give its width. `names` renames its fields."""
    n, e = weight.width(k), weight.stored.shape[0] if weight.stored.dim() == 3 else None
    if weight.bias is weight.offset is weight.scale is weight.antiquant_scale is None:
        return n

    def check(field: str, tensor: Tensor | None, shapes: str, stretches: int = 1) -> int:
        if tensor is None:
            return 1
        name = names.get(field, field)
        if e is not None and (e != 1 or tensor.dim() > 1):
            shapes = shapes.replace("[", "[e,")
        return require_shapes(name + shapes, e=e, k=k, n=n, groups=stretches, **{name: tensor}).get("G", 1)

    def check_scale(scaled: Factor) -> int:
        in_blocks = scaled.scale is not None and _is_in_blocks(weight, scaled.scale, n)
        shapes = _BY_MX_BLOCK if scaled.is_mx else _BY_BLOCK if in_blocks else _BY_STRETCH
        stretches = check(scaled.scale_name, scaled.scale, shapes)
        if k % stretches:
            name = names.get(scaled.scale_name, scaled.scale_name)
            require(False, f"the {stretches} groups of {name} do not divide the {k} rows of {weight.name}")
        if scaled.offset is not None and (scaled.is_mx or in_blocks):
            require_absent("with scales for blocks", **{"offset" if scaled is weight else "antiquant_offset": True})
        return stretches

    check("bias", weight.bias, _BY_COLUMN)
    check("offset", weight.offset, _BY_COLUMN)
    check_scale(weight)
    if weight.antiquant_scale is not None:
        check("antiquant_offset", weight.antiquant_offset, "[]|[1|n]|[1|groups,1|n]", check_scale(weight.for_floats()))
    return n


def require_token_scales(x: Factor, count: int) -> None:
    """Scales are for each token, for blocks of its values, or for each of `count` groups."""
    if x.scale is not None:
        shapes = "[m,(k+63)//64,2]|[m,(k+31)//32]" if x.is_mx else "[m|e]|[m|e,1]|[m,(k+127)//128]"
        m, k = x.stored.shape[0], x.stored.shape[-1] * x.packing
        require_shapes(
            f"{x.name}[_,_] {x.scale_name}{shapes}", m=m, k=k, e=count, **{x.name: x.stored, x.scale_name: x.scale}
        )


def expert_of(weights: list[Factor], number: int) -> Factor:
    """One weight of a list, or of the stack that is its only entry."""
    if weights[0].stored.dim() == 2:
        return weights[number]
    expert, is_alone = copy.copy(weights[0]), len(weights[0].stored) == 1
    for field, stack in vars(weights[0]).items():
        if isinstance(stack, Tensor) and (stack.dim() > 1 or not is_alone):
            setattr(expert, field, stack[number])
    return expert


def tokens_of(x: Factor, number: int, rows: slice) -> Factor:
    """One group's rows, with their own scales or the group's."""
    tokens = x.moved(itemgetter(rows), with_scale=False)
    if x.scale is not None:
        tokens.scale = x.scale[rows if x.scale.shape[0] == x.stored.shape[0] else number]
    return tokens


def _scale_weight(values: Tensor, weight: Factor, scale: Tensor, offset: Tensor | None = None) -> Tensor:
    """`(values + offset) * scale` with a scale for each column, or for each stretch or block of the weight."""
    k, n = values.shape
    if weight.is_mx:
        return mx_scaled(weight.scale_name, values, scale, -2)
    if _is_in_blocks(weight, scale, n):
        return values * spread(spread(scale, FLOAT8_BLOCK, k, 0), FLOAT8_BLOCK, n, 1)
    scale = torch.atleast_2d(scale)[:, None]
    parts = values.unflatten(0, (len(scale), k // len(scale)))
    return ((parts if offset is None else parts + torch.atleast_2d(offset)[:, None]) * scale).flatten(0, 1)


def expert_product(tokens: Factor, expert: Factor) -> Tensor:
    """Int32 if nothing scales it, else a float that is yet to be rounded.

    Before the 950, int8 tokens meet int4 weights with each byte cut into two signed halves, which takes 8 from it.
    A bias must then put that back, and comes before the tokens' scales.
    """
    x, x_scale, scale, bias = tokens.unpacked(), tokens.scale, expert.scale, expert.bias
    weight = expert.unpacked(-1 if len(expert.stored) == x.shape[-1] else -2)
    if expert.antiquant_scale is not None:
        weight = _scale_weight(weight, expert.for_floats(), expert.antiquant_scale, expert.antiquant_offset)
    if scale is not None and not expert.is_mx:
        scale = truncate_scale(unpack_scale(scale)) if scale.dtype in PACKED_SCALES else scale.float()
    if scale is not None and scale.dim() > 1:
        weight, scale = _scale_weight(weight, expert, scale), None
    if x_scale is not None and tokens.is_mx:
        x, x_scale = mx_scaled(tokens.scale_name, x, x_scale, -1), None
    elif x_scale is not None and x_scale.dim() == 2 and x_scale.shape[1] != 1:
        x, x_scale = x * spread(x_scale, FLOAT8_BLOCK, x.shape[1]), None

    split_bytes = bias is not None and (tokens.kind, expert.kind) == (INT8, INT4) and expert.antiquant_scale is None
    sums = product(x.float() - 8 if split_bytes else x, weight)
    if bias is not None and not bias.is_floating_point():
        sums, bias = sums.add_(bias), None
    if scale is not None:
        sums = sums * scale
    if expert.offset is not None:
        sums = sums + x.sum(-1, keepdim=True, dtype=torch.float32) * expert.offset
    if split_bytes and bias is not None:
        sums, bias = sums + bias, None
    if x_scale is not None:
        sums = sums * x_scale.float().reshape(-1, 1)
    return sums if bias is None else sums.float().add_(bias)


def row_products(x: Factor, weights: list[Factor], groups: Groups, **names: str) -> Tensor:
    """The float32 products of consecutive rows with their experts. Rows outside every group are zero."""
    first, *others = (require_fit(weight, x.stored.shape[1] * x.packing, **names) for weight in weights)
    require(all(n == first for n in others), f"each weight must have {first} columns, but they have {others}")
    require_token_scales(x, weights[0].stored.shape[0] if weights[0].stored.dim() == 3 else len(weights))
    result = x.stored.new_zeros(x.stored.shape[0], first, dtype=torch.float32)
    for number, rows in occupied(groups):
        result[rows] = expert_product(tokens_of(x, number, rows), expert_of(weights, number))
    return result


def axis_products(x: Factor, whole: Factor, groups: Groups, count: int) -> Tensor:
    """[count, m, n] in float32: the product of [m, k] and [k, n] matrices, summed over each stretch of k."""
    require(x.packing == 1, f"groups cannot split the summed axis of {x.name}, which is {x.kind}")
    (m, k), n = x.stored.shape, whole.width(x.stored.shape[1])
    require(whole.stored.shape[0] == k, f"groups cannot split the summed axis of {whole.name}, which is packed")
    require(x.scale is None or x.is_mx == whole.is_mx, f"{x.scale_name} and {whole.scale_name} must be MX, or neither")
    block = 2 * MX_BLOCK if whole.is_mx else FLOAT8_BLOCK
    b, left, right = k // block + count, x.scale, whole.scale
    has_table = right is not None and right.shape == (b, ceil_div(n, block))
    in_blocks = whole.is_mx or (has_table and (left is None or left.shape in ((m, b), (b, m))))
    if whole.is_mx or not in_blocks:
        shapes = "{}[m,b,2]|[b,m,2] {}[b,1|n,2]" if whole.is_mx else "{}[e]|[e,1|m] {}[e]|[e,1|n]"
        scales = {x.scale_name: left, whole.scale_name: right}
        require_shapes(shapes.format(*scales), m=m, n=n, b=b, e=count, **scales)
    if in_blocks and left is not None and left.shape[:2] != (m, b):
        left = left.transpose(0, 1)
    result = x.stored.new_zeros(count, m, n, dtype=torch.float32)
    for number, stretch in occupied(groups):
        start = stretch.start // block + number  # so that no two groups share a block's scale
        own = slice(start, start + ceil_div(stretch.stop - stretch.start, block)) if in_blocks else number
        tokens, expert = x.moved(itemgetter((..., stretch)), False), whole.moved(itemgetter(stretch), False)
        tokens.scale = None if left is None else left[:, own] if in_blocks else left[own]
        expert.scale = None if right is None else right[own]
        result[number] = expert_product(tokens, expert)
    return result
