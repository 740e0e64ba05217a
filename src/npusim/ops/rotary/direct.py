"""Rotary operators that are handed their cosines and sines."""

from functools import partial

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import is_fake

from npusim.device.calls import Arguments
from npusim.numerics import rotary as core
from npusim.numerics.blocks import blockwise
from npusim.numerics.dtypes import FLOATS, HALVES, widen
from npusim.numerics.preconditions import has_values, require_broadcast, require_choice, require_rank
from npusim.numerics.shapes import require_shapes
from npusim.ops import row_kernels
from npusim.ops.limits import check_same_dtype, limit, page, same_dtype
from npusim.ops.registry import operator
from npusim.rules.rule import Rule
from npusim.target.chips import A2_A3, BEFORE_950, FROM_A2

_MODE = Rule(
    "npu_rotary_mul.mode",
    "`npu_rotary_mul` has the modes `quarter` and `interleave-half` only on the 950",
    "Rearrange the features, or pass a rotate matrix.",
    "op-plugin:op_plugin/ops/opapi/RotaryMulKernelNpuOpApi.cpp",
    BEFORE_950,
    proof='sample(npu_rotary_mul, rotary_mode=<<"quarter"|"half">>)',
)
_RANK = limit(
    "npu_rotary_mul.rank",
    "needs the input, `r1` and `r2` all with 3 or all with 4 dimensions",
    "Add the missing dimensions with unsqueeze.",
    BEFORE_950,
    proof="sample(npu_rotary_mul, r1=f16(<<|1, >>3, 1, 8), r2=f16(<<|1, >>3, 1, 8))",
)
_HEAD_SIZE = limit(
    "npu_rotary_mul.head_size",
    "takes a last dimension of at most 896",
    "Split the heads.",
    A2_A3,
    proof="""
        x = f16(1, 2, 1, <<1024|896>>)
        torch_npu.npu_rotary_mul(x, x, x)
    """,
)

_APPLY_PAGE = page("apply_rotary_pos_emb")
_APPLY_DTYPES = same_dtype("npu_apply_rotary_pos_emb", "query", "key", "cos", "sin", source=_APPLY_PAGE)
_APPLY_FORM = limit(
    "npu_apply_rotary_pos_emb.form",
    "takes only the mode `half` and the layouts BSND and TND before the 950",
    "Use npu_rotary_mul.",
    BEFORE_950,
    _APPLY_PAGE,
    proof='sample(npu_apply_rotary_pos_emb, rotary_mode=<<"interleave"|"half">>)',
)
_APPLY_SHAPE = limit(
    "npu_apply_rotary_pos_emb.shape",
    "needs heads of size 64 or 128, and `cos` with one head and a row for every token of the batch",
    "Expand cos and sin over the batch, or use npu_rotary_mul.",
    BEFORE_950,
    _APPLY_PAGE,
    proof="sample(npu_apply_rotary_pos_emb, cos=f16(<<1|2>>, 3, 1, 64), sin=f16(<<1|2>>, 3, 1, 64))",
)
_INTERLEAVE_DTYPES = same_dtype("npu_interleave_rope", "x", "cos", "sin")
_INTERLEAVE_SHAPE = limit(
    "npu_interleave_rope.shape",
    "needs `x` of shape [B, N, S, 64] and `cos` with one head",
    "Use npu_rotary_mul.",
    A2_A3,
    proof="""
        x = f16(2, 1, 3, <<32|64>>)
        torch_npu.npu_interleave_rope(x, x, x)
    """,
)


def _check_mode(name: str, mode: str) -> None:
    if mode not in ("half", "interleave"):
        _MODE.broken(f"The rotary_mode of {name} should be half or interleave, but got {mode}")
        require_choice("rotary_mode", mode, *core.MODES)


def _turn_by(matrix: Tensor, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    wide = widen(x)
    return (wide @ matrix).mul_(sin).addcmul_(wide, cos) if has_values(x) else torch.empty_like(wide)


def rotated(x: Tensor, cos: Tensor, sin: Tensor, mode: str) -> Tensor:
    """In the dtype of `x`."""
    if mode == "half" and row_kernels.take(x, cos, sin):
        core.check(x, cos, sin, mode)
        return row_kernels.rotate_halves(x, cos, sin)
    return core.rotate_into(x.new_empty(x.shape), x, cos, sin, mode)


def _gradient(grads: tuple[Tensor], self: Tensor, r1: Tensor, r2: Tensor, rotary_mode: str) -> Arguments:
    if r1.requires_grad or r2.requires_grad:
        found = torch.ops.npu.npu_rotary_mul_backward(grads[0], self, r1, r2, rotary_mode)
        return dict(zip(("self", "r1", "r2"), found))
    return {"self": torch.ops.npusim.rotary_input_gradient(grads[0], r1, r2, rotary_mode)}


@operator(
    "npu::npu_rotary_mul(Tensor self, Tensor r1, Tensor r2, str rotary_mode='half', Tensor? rotate=None) -> Tensor",
    gradient=_gradient,
    dtypes={"self": FLOATS},
    limits="As upstream, backward follows `rotary_mode` and ignores `rotate`.",
)
def npu_rotary_mul(self: Tensor, r1: Tensor, r2: Tensor, rotary_mode: str, rotate: Tensor | None) -> Tensor:
    """`x * r1 + turned(x) * r2`, where the mode or a matrix says which features turn together."""
    _check_mode("npu_rotary_mul", rotary_mode)
    cos, sin = r1.to(self.dtype), r2.to(self.dtype)
    if rotate is None:
        result = rotated(self, cos, sin, rotary_mode)
    else:
        require_shapes("input[...,D] rotate[D,D]", input=self, rotate=rotate)
        require_broadcast("r1", r1, self.shape)
        require_broadcast("r2", r2, self.shape)
        matrix = rotate.to(widen(cos).dtype)
        result = blockwise(partial(_turn_by, matrix), self.shape, -1, self, widen(cos), widen(sin))
    _RANK.check(self.dim() == r1.dim() and self.dim() in (3, 4), (self.shape, r1.shape))
    _HEAD_SIZE.check(self.shape[-1] <= 896, self.shape[-1])
    return result.to(self.dtype)


@operator("npusim::rotary_input_gradient(Tensor grad, Tensor r1, Tensor r2, str rotary_mode) -> Tensor")
def rotary_input_gradient(grad: Tensor, r1: Tensor, r2: Tensor, rotary_mode: str) -> Tensor:
    """Backward for constant tables, which is the usual case and a third of the work."""
    cos, sin = r1.to(grad.dtype), r2.to(grad.dtype)
    core.check(grad, cos, sin, rotary_mode)
    return blockwise(partial(core.turn_back, mode=rotary_mode), grad.shape, -1, grad, cos, sin)


@operator(
    """npu::npu_rotary_mul_backward(Tensor grad, Tensor self, Tensor r1, Tensor r2, str rotary_mode='half')
    -> (Tensor, Tensor, Tensor)""",
    shapes="self[*S,D] grad[*S,D] r1[*R,D] r2[*R,D]",
)
def npu_rotary_mul_backward(grad: Tensor, self: Tensor, r1: Tensor, r2: Tensor, rotary_mode: str) -> tuple[Tensor, ...]:
    """The gradients of the input and of both tables."""
    _check_mode("npu_rotary_mul_backward", rotary_mode)
    grad = grad.to(self.dtype)
    dx = rotary_input_gradient(grad, r1, r2, rotary_mode)
    dcos, dsin = core.table_gradients(grad, self, r1.shape, rotary_mode)
    return dx, dcos.to(self.dtype), dsin.to(self.dtype)


@operator(
    """npu::npu_apply_rotary_pos_emb(Tensor query, Tensor key, Tensor cos, Tensor sin, str layout='BSND',
    str rotary_mode='half') -> (Tensor, Tensor)""",
    gradient="error",
    writes=("query", "key"),
    dtypes={"query": FLOATS},
    source=_APPLY_PAGE,
)
def npu_apply_rotary_pos_emb(
    query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, layout: str, rotary_mode: str
) -> tuple[Tensor, Tensor]:
    """Rotate query and key in place, and return them."""
    require_choice("rotary_mode", rotary_mode, "half", "quarter", "interleave")
    axes = layout if layout in ("BNSD", "SBND", "TND") else "BSND"  # upstream reads any other name as BSND
    dims = ",".join(axes).replace("N", "_")
    require_shapes(f"query[{dims}] key[{dims}]", query=query, key=key)
    require_rank("cos", cos, len(axes))
    check_same_dtype(_APPLY_DTYPES, query, key, cos, sin)
    _APPLY_FORM.check(rotary_mode == "half" and axes in ("BSND", "TND"), f"{rotary_mode} and {layout}")
    per_token = cos.shape[:-1] == (*query.shape[:-2], 1)
    _APPLY_SHAPE.check(per_token and all(x.shape[-1] in (64, 128) for x in (query, cos)), (query.shape, cos.shape))
    queries, keys = (x[..., : cos.shape[-1]] for x in (query, key))
    new_keys = rotated(keys, cos, sin, rotary_mode)  # first, as key may overlap query
    queries.copy_(rotated(queries, cos, sin, rotary_mode))
    keys.copy_(new_keys)
    return (query.detach(), key.detach()) if is_fake(query) else (query, key)  # the schema declares no alias


@operator(
    "npu::npu_interleave_rope(Tensor x, Tensor cos, Tensor sin) -> Tensor",
    gradient="error",
    dtypes={"x": HALVES},
    chips=FROM_A2,
)
def npu_interleave_rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotate interleaved pairs, and return them as two halves."""
    check_same_dtype(_INTERLEAVE_DTYPES, x, cos, sin)
    _INTERLEAVE_SHAPE.check(x.dim() == cos.dim() == 4 and x.shape[3] == 64 and cos.shape[1] == 1, (x.shape, cos.shape))
    return core.rotate(x, cos, sin, "interleave-half").to(x.dtype)
