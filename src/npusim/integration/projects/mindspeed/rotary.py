"""The extension behind `--use-fused-rotary-pos-emb`."""

import torch
from torch import Tensor

from npusim.device.calls import Arguments
from npusim.integration.adapters import adapter
from npusim.numerics import rotary
from npusim.numerics.dtypes import FLOATS
from npusim.numerics.preconditions import require_choice, require_dtype
from npusim.target.errors import require

_MODES = ("half", "interleave")


def _trains_tables(cos: Tensor, sin: Tensor) -> bool:
    return cos.requires_grad and sin.requires_grad


def _rotary_gradient(grads: tuple[Tensor], x: Tensor, cos: Tensor, sin: Tensor, mode: int) -> Arguments:
    if not _trains_tables(cos, sin):
        return {"x": torch.ops.npusim.rotary_input_gradient(grads[0], cos, sin, _MODES[mode])}
    require(x.numel() <= 1024 * cos.numel(), "cos and sin get gradients only if they are broadcast at most 1024 times")
    return dict(zip(("x", "cos", "sin"), torch.ops.npu.npu_rotary_mul_backward(grads[0], x, cos, sin, _MODES[mode])))


@adapter(
    """npu_rotary_position_embedding::npu_rotary_position_embedding(Tensor x, Tensor cos, Tensor sin, int mode=0)
    -> Tensor""",
    shapes="x[_,_,_,_] cos[_,_,_,_] sin[_,_,_,_]",
    gradient=_rotary_gradient,
    unsaved=lambda cos, sin: () if _trains_tables(cos, sin) else ("x",),
)
def rotary_position_embedding(x: Tensor, cos: Tensor, sin: Tensor, mode: int) -> Tensor:
    """Rotate halves (mode 0) or pairs (1). Unlike `npu_rotary_mul`, it keeps `x` only for the tables' gradients."""
    require_choice("mode", mode, 0, 1)
    require_dtype(FLOATS, x=x, cos=cos, sin=sin)
    return rotary.rotate_into(x.new_empty(x.shape), x, cos, sin, _MODES[mode])
