"""The rotation that every rotary operator applies: `x * cos + turned(x) * sin`."""

import torch
from torch import Tensor

from npusim.numerics.blocks import blocks
from npusim.numerics.dtypes import widen
from npusim.numerics.preconditions import has_values
from npusim.numerics.sizes import broadcasts_to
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
    fits = cos.dim() > 0 and sin.shape == cos.shape and broadcasts_to(cos.shape, x.shape)
    if not fits or cos.shape[-1] != x.shape[-1] or x.shape[-1] % multiple:
        wanted = f"one shape that broadcasts to the input's, and its width, a multiple of {multiple}"
        found = f"the input has {list(x.shape)}, cos {list(cos.shape)} and sin {list(sin.shape)}"
        require(False, f"cos and sin must have {wanted}, but {found}")


def _as_halves(x: Tensor, mode: str) -> Tensor:
    return widen(torch.cat(_pairs(x, "interleave"), -1) if mode == "interleave-half" else x)


def _add_turned(result: Tensor, x: Tensor, sines: tuple[Tensor, ...], mode: str, sign: int) -> Tensor:
    """Add `turned(x) * sin`, turning forwards or backwards by `sign`."""
    if has_values(x):
        (first, second), (first_result, second_result) = _pairs(x, mode), _pairs(result, mode)
        first_result.addcmul_(second, sines[0], value=-sign)
        second_result.addcmul_(first, sines[1], value=sign)
    return result


def rotate(x: Tensor, cos: Tensor, sin: Tensor, mode: str = "half") -> Tensor:
    """The rotated tensor, unrounded. "interleave-half" reads interleaved pairs and writes them as halves."""
    check(x, cos, sin, mode)
    return _turn(x, cos, sin, mode)


def rotate_into(out: Tensor, x: Tensor, cos: Tensor, sin: Tensor, mode: str) -> Tensor:
    """Round the rotation into `out`, which may be `x`, through two buffers that stay in the cache."""
    check(x, cos, sin, mode)
    if not has_values(x):
        return out
    wide = result = None
    for part, target, part_cos, part_sin in blocks(-1, x, out, widen(cos), widen(sin)):
        if wide is None or wide.shape != part.shape:
            wide = part.new_empty(part.shape, dtype=torch.promote_types(x.dtype, torch.float32))
            result = torch.empty_like(wide)
        target.copy_(_turn(wide.copy_(part), part_cos, part_sin, mode, result))
    return out


def _turn(x: Tensor, cos: Tensor, sin: Tensor, mode: str, space: Tensor | None = None) -> Tensor:
    x = _as_halves(x, mode)
    return _add_turned(torch.mul(x, widen(cos), out=space), x, _pairs(widen(sin), mode), mode, 1)


def rotate_leading(x: Tensor, cos: Tensor, sin: Tensor, mode: str = "half") -> Tensor:
    """Rotate as many leading features as `cos` has and keep the rest, in the dtype of `x`."""
    width = cos.shape[-1]
    rotated = rotate(x[..., :width], cos, sin, mode).to(x.dtype)
    return rotated if width == x.shape[-1] else torch.cat((rotated, x[..., width:]), -1)


def turn_back(grad: Tensor, cos: Tensor, sin: Tensor, mode: str) -> Tensor:
    """The transpose of `rotate`, applied to `grad`."""
    grad = widen(grad)
    result = _add_turned(grad * widen(cos), grad, _pairs(widen(sin), mode)[::-1], mode, -1)
    return torch.stack(_pairs(result, mode), -1).flatten(-2) if mode == "interleave-half" else result


def table_gradients(grad: Tensor, x: Tensor, shape: torch.Size, mode: str) -> tuple[Tensor, Tensor]:
    """The gradients of `cos` and `sin`, which have this shape."""
    x = _as_halves(x, mode)
    turned = torch.empty_like(x)
    (first, second), (first_turned, second_turned) = _pairs(x, mode), _pairs(turned, mode)
    first_turned.copy_(second).neg_()
    second_turned.copy_(first)
    return (x * grad).sum_to_size(shape), turned.mul_(grad).sum_to_size(shape)
