"""Sinkhorn's iteration, which makes each matrix of logits doubly stochastic."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from npusim.device.calls import Arguments
from npusim.numerics.preconditions import given, require_choice, require_rank
from npusim.numerics.sizes import ceil_div, round_up
from npusim.ops.limits import limit, page
from npusim.ops.registry import operator
from npusim.target.chips import ONLY_950
from npusim.target.errors import require

_NAME = "npu_mhc_sinkhorn"
_SIZES = limit(f"{_NAME}.size", "takes matrices of 4, 6 or 8 rows, and up to 100 iterations", "Change the streams.")
_ROW = 8  # the saved steps pad every row to this
# The saved steps are opaque to users, but lie in the order of the chip's tiles, which these figures of op-plugin's
# test of the gradient decide: the vector cores, and the floats that each has for one tile.
_CORES, _TILE_FLOATS = 64, (248 * 1024 - 576) // 2 // 4


def _tiles(count: int, n: int) -> list[int]:
    """How many matrices each tile holds."""

    def floats(matrices: int) -> int:
        return 2 * (round_up(matrices * n * n, _ROW) + matrices * (n + 1) * _ROW)

    each_core = most = ceil_div(count, _CORES)
    if floats(each_core) > _TILE_FLOATS:
        most = _TILE_FLOATS // floats(1) // _ROW * _ROW
    shares = [min(each_core, count - start) for start in range(0, count, each_core)]
    return [min(most, share - start) for share in shares for start in range(0, share, most)]


def _pack(steps: Tensor, sums: Tensor) -> tuple[Tensor, Tensor]:
    """Flatten [steps, matrices, n, n] results and the [steps, matrices, n] sums that were divided out of them."""
    count, n = sums.shape[1:]
    steps, sums, tiles = F.pad(steps, (0, _ROW - n)), F.pad(sums, (0, _ROW - n)), _tiles(count, n)
    sums[0::2, :, n:] = 1
    by_tile = (torch.cat((tile[0::2].mT.flatten(1), tile[1::2].flatten(1)), 1) for tile in sums.split(tiles, 1))
    return torch.cat([tile.transpose(1, 2).flatten() for tile in steps.split(tiles, 1)]), torch.cat(
        [*map(torch.flatten, by_tile)]
    )


def _unpack(norm: Tensor, sums: Tensor, count: int, n: int) -> tuple[Tensor, Tensor]:
    iterations = sums.numel() // (2 * count * _ROW)
    fits = iterations and sums.numel() == iterations * 2 * count * _ROW and norm.numel() == sums.numel() * n
    require(fits, f"norm and sum must be what {_NAME} saved, but have {norm.numel()} and {sums.numel()} elements")
    floats = [2 * iterations * tile * _ROW for tile in _tiles(count, n)]
    steps = [tile.view(2 * iterations, n, -1, _ROW) for tile in norm.flatten().split([size * n for size in floats])]
    pairs = [tile.view(iterations, 2, -1, _ROW) for tile in sums.flatten().split(floats)]
    totals = [torch.stack((pair[:, 0].reshape(iterations, _ROW, -1).mT, pair[:, 1]), 1) for pair in pairs]
    return torch.cat(steps, 2).transpose(1, 2)[..., :n], torch.cat(totals, 2).flatten(0, 1)[..., :n]


def _matrices(name: str, x: Tensor) -> Tensor:
    require_rank(name, x, 3, 4)
    square = x.numel() > 0 and x.shape[-2] == x.shape[-1] <= _ROW
    require(square, f"{name} must hold square matrices of up to {_ROW} rows, but has shape {list(x.shape)}")
    return x.flatten(0, -3).float()


def _axis(step: int) -> int:
    """Even steps normalise the rows, and odd ones the columns."""
    return 1 if step % 2 else 2


def _shapes(x: Tensor, num_iters: int, out_flag: int) -> tuple[Tensor | None, ...]:
    floats = 2 * num_iters * math.prod(x.shape[:-2]) * _ROW
    return (x, x.new_empty(floats * x.shape[-1]), x.new_empty(floats)) if out_flag else (x, None, None)


def _gradient(grads: tuple[Tensor, ...], outputs: tuple[Tensor, ...]) -> Arguments:
    saved = (given("out_flag=1", part, f"for the gradient of {_NAME}") for part in outputs[1:])
    return {"x": torch.ops.npu.npu_mhc_sinkhorn_backward(grads[0], *saved)}


_OPTIONS: dict[str, Any] = {"chips": ONLY_950, "source": page(_NAME)}


@operator(
    """npu::npu_mhc_sinkhorn(Tensor x, *, float eps=1e-6, SymInt num_iters=20, int out_flag=0)
    -> (Tensor, Tensor, Tensor)""",
    shape=_shapes,
    gradient=_gradient,
    non_differentiable=(1, 2),
    unsaved=lambda: ("x", 0),
    dtypes={"x": (torch.float32,)},
    **_OPTIONS,
)
def npu_mhc_sinkhorn(x: Tensor, eps: float, num_iters: int, out_flag: int) -> tuple[Tensor | None, ...]:
    """A softmax of the rows, then columns and rows normalised by turns; with `out_flag`, each step and its sums."""
    steps = [_matrices("x", x).softmax(2)]
    require(num_iters > 0, f"num_iters must be positive, but is {num_iters}")
    require_choice("out_flag", out_flag, 0, 1)
    _SIZES.check(x.shape[-1] in (4, 6, 8) and num_iters <= 100, f"{x.shape[-1]} and {num_iters}")
    current, sums = steps[0] + eps, [torch.ones_like(steps[0][:, 0])]
    for step in range(1, 2 * num_iters):
        sums.append(current.sum(_axis(step)) + eps)
        current = current / sums[-1].unsqueeze(_axis(step))
        steps.append(current)
    saved = _pack(torch.stack(steps), torch.stack(sums)) if out_flag else (None, None)
    return current.view(x.shape).to(x.dtype), *saved


@operator(
    "npu::npu_mhc_sinkhorn_backward(Tensor grad_y, Tensor norm, Tensor sum) -> Tensor",
    shape=lambda grad_y: grad_y,
    dtypes=dict.fromkeys(("grad_y", "norm", "sum"), (torch.float32,)),
    **_OPTIONS,
)
def npu_mhc_sinkhorn_backward(grad_y: Tensor, norm: Tensor, sum: Tensor) -> Tensor:
    """The gradient of the logits, from the saved steps."""
    grad = _matrices("grad_y", grad_y)
    steps, sums = _unpack(norm, sum, *grad.shape[:2])
    for step in reversed(range(len(steps))):
        axis = _axis(step)
        grad = grad - (grad * steps[step]).sum(axis, keepdim=True)
        grad = grad / sums[step].unsqueeze(axis) if step else grad * steps[0]
    return grad.reshape(grad_y.shape).to(grad_y.dtype)
