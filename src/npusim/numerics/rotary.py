"""The rotation that every rotary operator applies: `x * cos + turned(x) * sin`."""

import torch
from torch import Tensor

from npusim.numerics.blocks import blocks
from npusim.numerics.dtypes import widen
from npusim.numerics.preconditions import require_broadcast
from npusim.target.errors import require

MODES = ("half", "interleave", "quarter", "interleave-half")


def _pairs(x: Tensor, mode: str) -> tuple[Tensor, ...]:
    """Views of the first and of the second members of the pairs that turn together."""
    if mode == "interleave":
        return x[..., ::2], x[..., 1::2]
    if mode == "quarter":
        quarters = x.unflatten(-1, (2, 2, x.shape[-1] // 4))
        return quarters[..., 0, :], quarters[..., 1, :]
    return x.tensor_split(2, -1)


def check(x: Tensor, cos: Tensor, sin: Tensor, mode: str) -> None:
    multiple = 4 if mode == "quarter" else 2
    if min(x.dim(), cos.dim()) == 0 or x.shape[-1] % multiple or cos.shape[-1] != x.shape[-1] or sin.shape != cos.shape:
        require(
            False,
            f"cos and sin must have one shape and the input's last dimension, a multiple of {multiple}, "
            f"but the input has {list(x.shape)}, cos {list(cos.shape)} and sin {list(sin.shape)}",
        )
    require_broadcast("cos", cos, x.shape)


def _evens_first(x: Tensor) -> Tensor:
    return torch.cat(_pairs(x, "interleave"), -1)


def rotate(x: Tensor, cos: Tensor, sin: Tensor, mode: str = "half") -> Tensor:
    """The rotated tensor, unrounded. "interleave-half" reads interleaved pairs and writes them as halves."""
    check(x, cos, sin, mode)
    return _turn(x, cos, sin, mode)


def rotate_into(out: Tensor, x: Tensor, cos: Tensor, sin: Tensor, mode: str) -> Tensor:
    """Round the rotation into `out`, which may be `x`, through two buffers that stay in the cache."""
    check(x, cos, sin, mode)
    parts = blocks(-1, x, out, widen(cos), widen(sin))
    wide = result = None
    for part, target, part_cos, part_sin in parts:
        if wide is None or wide.shape != part.shape:
            wide = part.new_empty(part.shape, dtype=torch.promote_types(x.dtype, torch.float32))
            result = torch.empty_like(wide)
        target.copy_(_turn(wide.copy_(part), part_cos, part_sin, mode, result))
    return out


def _turn(x: Tensor, cos: Tensor, sin: Tensor, mode: str, space: Tensor | None = None) -> Tensor:
    x = widen(_evens_first(x) if mode == "interleave-half" else x)
    result = torch.mul(x, widen(cos), out=space)
    (first, second), (first_sin, second_sin) = _pairs(x, mode), _pairs(widen(sin), mode)
    first_result, second_result = _pairs(result, mode)
    first_result.addcmul_(second, first_sin, value=-1)
    second_result.addcmul_(first, second_sin)
    return result


def rotate_leading(x: Tensor, cos: Tensor, sin: Tensor, mode: str = "half") -> Tensor:
    """Rotate as many leading features as `cos` has and keep the rest, in the dtype of `x`."""
    width = cos.shape[-1]
    rotated = rotate(x[..., :width], cos, sin, mode).to(x.dtype)
    return rotated if width == x.shape[-1] else torch.cat((rotated, x[..., width:]), -1)


def turn_back(grad: Tensor, cos: Tensor, sin: Tensor, mode: str) -> Tensor:
    """The transpose of `rotate`, applied to `grad`."""
    grad = widen(grad)
    result = grad * widen(cos)
    (first, second), (first_sin, second_sin) = _pairs(grad, mode), _pairs(widen(sin), mode)
    first_result, second_result = _pairs(result, mode)
    first_result.addcmul_(second, second_sin)
    second_result.addcmul_(first, first_sin, value=-1)
    return torch.stack((first_result, second_result), -1).flatten(-2) if mode == "interleave-half" else result


def table_gradients(grad: Tensor, x: Tensor, shape: torch.Size, mode: str) -> tuple[Tensor, Tensor]:
    """The gradients of `cos` and `sin`, which have this shape."""
    x = widen(_evens_first(x) if mode == "interleave-half" else x)
    turned = torch.empty_like(x)
    (first, second), (first_turned, second_turned) = _pairs(x, mode), _pairs(turned, mode)
    first_turned.copy_(second).neg_()
    second_turned.copy_(first)
    return (x * grad).sum_to_size(shape), turned.mul_(grad).sum_to_size(shape)
