"""Sinkhorn's iteration, which makes each matrix of logits doubly stochastic."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from npusim.device.calls import Arguments
from npusim.numerics.preconditions import given, has_values, require_choice, require_range
from npusim.numerics.sizes import ceil_div, round_up
from npusim.ops.limits import limit, page
from npusim.ops.registry import operator
from npusim.target.chips import ONLY_950
from npusim.target.errors import require

_SIZES = limit(
    "npu_mhc_sinkhorn.size",
    "takes matrices of 4, 6 or 8 rows, and up to 100 iterations",
    "Change the streams.",
    proof="torch_npu.npu_mhc_sinkhorn(f32(5, <<3, 3|4, 4>>))",
)
_SOME_MATRICES = limit(
    "npu_mhc_sinkhorn.empty",
    "takes no empty `x`",
    "Skip the call.",
    proof="torch_npu.npu_mhc_sinkhorn(f32(<<0|5>>, 4, 4))",
)
_ROW = 8  # the saved steps pad every row to a multiple of this
# The saved steps are opaque to users, but lie in the order of the chip's tiles, which these figures of op-plugin's
# test of the gradient decide: the vector cores, and the floats that each has for one tile.
_CORES, _TILE_FLOATS = 64, (248 * 1024 - 576) // 2 // 4


def _tiles(count: int, n: int) -> list[int]:
    """How many matrices each tile holds."""

    def floats(matrices: int) -> int:
        return 2 * (round_up(matrices * n * n, _ROW) + matrices * (n + 1) * round_up(n, _ROW))

    each_core = most = ceil_div(count, _CORES)
    if floats(each_core) > _TILE_FLOATS:
        most = max(_TILE_FLOATS // floats(1) // _ROW * _ROW, 1)
    shares = [min(each_core, count - start) for start in range(0, count, each_core)]
    return [min(most, share - start) for share in shares for start in range(0, share, most)]


def _pack(steps: Tensor, sums: Tensor) -> tuple[Tensor, Tensor]:
    """Flatten [steps, matrices, n, n] results and the [steps, matrices, n] sums that were divided out of them."""
    count, n = sums.shape[1:]
    steps, sums, tiles = F.pad(steps, (0, -n % _ROW)), F.pad(sums, (0, -n % _ROW)), _tiles(count, n)
    sums[0::2, :, n:] = 1
    by_tile = (torch.cat((tile[0::2].mT.flatten(1), tile[1::2].flatten(1)), 1) for tile in sums.split(tiles, 1))
    norm = torch.cat([tile.transpose(1, 2).flatten() for tile in steps.split(tiles, 1)])
    return norm, torch.cat([*map(torch.flatten, by_tile)])


def _unpack(norm: Tensor, sums: Tensor, iterations: int, count: int, n: int) -> tuple[Tensor, Tensor]:
    row = round_up(n, _ROW)
    floats = [2 * iterations * tile * row for tile in _tiles(count, n)]
    steps = [tile.view(2 * iterations, n, -1, row) for tile in norm.flatten().split([size * n for size in floats])]
    pairs = [tile.view(iterations, 2, -1, row) for tile in sums.flatten().split(floats)]
    totals = [torch.stack((pair[:, 0].reshape(iterations, row, -1).mT, pair[:, 1]), 1) for pair in pairs]
    return torch.cat(steps, 2).transpose(1, 2)[..., :n], torch.cat(totals, 2).flatten(0, 1)[..., :n]


def _axis(step: int) -> int:
    """Even steps normalise the rows, and odd ones the columns."""
    return 1 if step % 2 else 2


def _gradient(grads: tuple[Tensor, ...], outputs: tuple[Tensor, ...]) -> Arguments:
    saved = (given("out_flag=1", part, "for the gradient of npu_mhc_sinkhorn") for part in outputs[1:])
    return {"x": torch.ops.npu.npu_mhc_sinkhorn_backward(grads[0], *saved)}


_OPTIONS: dict[str, Any] = {"chips": ONLY_950, "source": page("npu_mhc_sinkhorn")}


@operator(
    """npu::npu_mhc_sinkhorn(Tensor x, *, float eps=1e-6, SymInt num_iters=20, int out_flag=0)
    -> (Tensor, Tensor, Tensor)""",
    shapes="x[_,N,N]|[_,_,N,N]",
    gradient=_gradient,
    non_differentiable=(1, 2),
    unsaved=lambda: ("x", 0),
    dtypes={"x": (torch.float32,)},
    **_OPTIONS,
)
def npu_mhc_sinkhorn(x: Tensor, eps: float, num_iters: int, out_flag: int) -> tuple[Tensor | None, ...]:
    """A softmax of the rows, then columns and rows normalised by turns; with `out_flag`, each step and its sums."""
    n = x.shape[-1]
    require_range("num_iters", num_iters, 1)
    require_choice("out_flag", out_flag, 0, 1)
    _SOME_MATRICES.check(x.numel() > 0, list(x.shape))
    _SIZES.check(n in (4, 6, 8) and num_iters <= 100, f"an x with {n} rows, and {num_iters=}")
    if not has_values(x) or not x.numel():
        floats = 2 * num_iters * x.flatten(0, -3).shape[0] * round_up(n, _ROW)
        saved = [x.new_empty(size, dtype=torch.float32) if out_flag else None for size in (floats * n, floats)]
        return torch.empty_like(x), *saved
    steps = [x.flatten(0, -3).float().softmax(2)]
    current, sums = steps[0] + eps, [torch.ones_like(steps[0][:, 0])]
    for step in range(1, 2 * num_iters):
        sums.append(current.sum(_axis(step)) + eps)
        current = current / sums[-1].unsqueeze(_axis(step))
        steps.append(current)
    packed = _pack(torch.stack(steps), torch.stack(sums)) if out_flag else (None, None)
    return current.view(x.shape).to(x.dtype), *packed


@operator(
    "npu::npu_mhc_sinkhorn_backward(Tensor grad_y, Tensor norm, Tensor sum) -> Tensor",
    shapes="grad_y[_+,N+,N]|[_+,_+,N+,N]",
    dtypes=dict.fromkeys(("grad_y", "norm", "sum"), (torch.float32,)),
    **_OPTIONS,
)
def npu_mhc_sinkhorn_backward(grad_y: Tensor, norm: Tensor, sum: Tensor) -> Tensor:
    """The gradient of the logits, from the saved steps."""
    grad = grad_y.flatten(0, -3).float()
    count, n, _ = grad.shape
    _SIZES.check(n in (4, 6, 8), f"a grad_y with {n} rows")
    floats = 2 * count * round_up(n, _ROW)
    iterations = sum.numel() // floats
    found = f"have {norm.numel()} and {sum.numel()} elements for a grad_y of {list(grad_y.shape)}"
    fits = iterations > 0 and sum.numel() % floats == 0 and norm.numel() == sum.numel() * n
    require(fits, f"norm and sum must be what npu_mhc_sinkhorn saved, but {found}")
    if not has_values(grad_y):
        return torch.empty_like(grad_y)
    steps, sums = _unpack(norm, sum, iterations, count, n)
    for step in reversed(range(len(steps))):
        axis = _axis(step)
        grad = grad - (grad * steps[step]).sum(axis, keepdim=True)
        grad = grad / sums[step].unsqueeze(axis) if step else grad * steps[0]
    return grad.reshape(grad_y.shape).to(grad_y.dtype)
