"""Mixing n residual streams, [..., n, size], into a layer's input, and the layer's output back into them."""

from typing import Any

import torch
from torch import Tensor

from npusim.device.calls import Arguments
from npusim.numerics.dtypes import HALVES
from npusim.numerics.preconditions import given, require_choice, require_rank, require_shape
from npusim.ops.limits import limit, page
from npusim.ops.registry import operator
from npusim.target.chips import ONLY_950
from npusim.target.errors import require

_FLOAT = (torch.float32,)
_SIZES = limit(
    "npu_mhc_pre.size",
    "takes 4, 6 or 8 streams whose size is a multiple of 16, up to 16384",
    "Pad the streams, or change their number.",
    proof="sample(npu_mhc_pre[1], x=f16(5, 4, <<24|32>>), phi=f32(8, <<96|128>>))",
)
_SOURCE = "op-plugin:op_plugin/ops/opapi/MhcPreNpuOpapi.cpp"
_SOME_TOKENS = limit(
    "npu_mhc_pre.empty",
    "takes no empty `x`",
    "Skip the call.",
    source=_SOURCE,
    proof="sample(npu_mhc_pre[1], x=f16(<<0|5>>, 4, 16))",
)
_POST_DTYPES = limit(
    "npu_mhc_post.dtype",
    "takes half-precision `x`, `h_out` and `grad_y` of one dtype, and float32 `h_res` and `h_post`",
    "Cast the argument.",
    proof="sample(npu_mhc_post, h_post=<<f16|f32>>(2, 3, 4))",
)
_PRE_OPTIONS: dict[str, Any] = {
    "dtypes": {"x": HALVES, "phi": _FLOAT, "alpha": _FLOAT, "gamma": _FLOAT},
    "chips": ONLY_950,
    "source": page("npu_mhc_pre"),
}
_POST_OPTIONS: dict[str, Any] = {"chips": ONLY_950, "source": page("npu_mhc_post")}


def _parts(x: Tensor, phi: Tensor, alpha: Tensor) -> list[int]:
    """How many rows of `phi` give the input's mix, the output's and, if `alpha` has a third entry, the streams'."""
    require_rank("x", x, 3, 4)
    _SOME_TOKENS.require(x.numel() > 0, "Input x should not be empty.")
    streams, size = x.shape[-2:]
    parts = [streams, streams, streams * streams][: alpha.shape[0]]
    require_shape("phi", phi, sum(parts), streams * size)
    _SIZES.check(streams in (4, 6, 8) and size % 16 == 0 and size <= 16384, f"an x with {streams} of {size}")
    return parts


def _by_row(alpha: Tensor, parts: list[int]) -> Tensor:
    return torch.cat([factor.expand(count) for factor, count in zip(alpha, parts)])


def _pre_gradient(arguments: Arguments, grads: tuple[Tensor, ...], outputs: tuple[Tensor, ...]) -> Arguments:
    saved = [given("out_flag=1", part, "for the gradient of npu_mhc_pre") for part in outputs[3:]]
    inputs = (arguments[name] for name in ("x", "phi", "alpha"))
    found = torch.ops.npu.npu_mhc_pre_backward(
        *inputs, *grads[:3], *saved, outputs[1], arguments["gamma"], arguments["hc_eps"]
    )
    return dict(zip(("x", "phi", "alpha", "bias", "gamma"), found))


@operator(
    """npu::npu_mhc_pre(Tensor x, Tensor phi, Tensor alpha, Tensor bias, *, Tensor? gamma=None, float norm_eps=1e-6,
    float hc_eps=1e-6, int out_flag=0, int inner_precise=0) -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)""",
    shapes="x[...,N,D] alpha[2|3] gamma[N,D]",
    gradient=_pre_gradient,
    non_differentiable=(3, 4, 5),
    unsaved=lambda: (0, 2),
    limits="`inner_precise=1` computes in float32 too, not in HF32.",
    **_PRE_OPTIONS,
)
def npu_mhc_pre(
    x: Tensor,
    phi: Tensor,
    alpha: Tensor,
    bias: Tensor,
    gamma: Tensor | None,
    norm_eps: float,
    hc_eps: float,
    out_flag: int,
    inner_precise: int,
) -> tuple[Tensor | None, ...]:
    """The layer's input, the weights of its output, the logits that mix the streams, and what backward needs."""
    parts = _parts(x, phi, alpha)
    require_shape("bias", bias, sum(parts))
    require_choice("out_flag", out_flag, 0, 1)
    require_choice("inner_precise", inner_precise, 0, 1)
    wide = x.float()
    inv_rms = (wide.square().mean((-2, -1)) + norm_eps).rsqrt()
    h_mix = (wide if gamma is None else wide * gamma).flatten(-2) @ phi.float().T
    pre, post, *res = (h_mix * inv_rms[..., None] * _by_row(alpha, parts) + bias).split(parts, -1)
    h_pre = pre.sigmoid() + hc_eps
    h_in = (h_pre[..., None, :] @ wide).squeeze(-2).to(x.dtype)
    h_res = res[0].unflatten(-1, parts[:2]) if res else wide.new_zeros(1)
    return h_in, 2 * post.sigmoid(), h_res, *((inv_rms, h_mix, h_pre) if out_flag else [None] * 3)


@operator(
    """npu::npu_mhc_pre_backward(Tensor x, Tensor phi, Tensor alpha, Tensor grad_h_in, Tensor grad_h_post,
    Tensor grad_h_res, Tensor inv_rms, Tensor h_mix, Tensor h_pre, Tensor h_post, Tensor? gamma=None,
    float hc_eps=1e-6, Tensor? grad_x_post=None) -> (Tensor, Tensor, Tensor, Tensor, Tensor)""",
    shapes="""x[*T,N,D] alpha[3] gamma[N,D] grad_h_in[*T,D] grad_h_post[*T,N] grad_h_res[*T,N,N] inv_rms[*T]
    h_mix[*T,2*N+N*N] h_pre[*T,N] h_post[*T,N] grad_x_post[*T,N,D]""",
    **_PRE_OPTIONS,
)
def npu_mhc_pre_backward(
    x: Tensor,
    phi: Tensor,
    alpha: Tensor,
    grad_h_in: Tensor,
    grad_h_post: Tensor,
    grad_h_res: Tensor,
    inv_rms: Tensor,
    h_mix: Tensor,
    h_pre: Tensor,
    h_post: Tensor,
    gamma: Tensor | None,
    hc_eps: float,
    grad_x_post: Tensor | None,
) -> tuple[Tensor, ...]:
    """The gradients of x (plus `grad_x_post`), phi, alpha, the bias and gamma."""
    parts, (streams, size) = _parts(x, phi, alpha), x.shape[-2:]
    wide, grad_in, inv_rms, gate = x.float(), grad_h_in.float(), inv_rms[..., None], h_pre - hc_eps
    pre, post = (wide @ grad_in[..., None])[..., 0] * gate * (1 - gate), grad_h_post * h_post * (1 - h_post / 2)
    grad_logits = torch.cat((pre, post, grad_h_res.flatten(-2)), -1)
    grad_mix = grad_logits * _by_row(alpha, parts) * inv_rms
    grad_scaled = (grad_mix @ phi.float()).view(x.shape)
    through_norm = (grad_mix * h_mix).sum(-1, keepdim=True) * inv_rms.square() / (streams * size)
    grad_x = grad_scaled if gamma is None else grad_scaled * gamma
    grad_x = grad_x - through_norm[..., None] * wide + h_pre[..., None] * grad_in[..., None, :]
    if grad_x_post is not None:
        grad_x += grad_x_post
    scaled = wide if gamma is None else wide * gamma
    return (
        grad_x.to(x.dtype),
        grad_mix.flatten(0, -2).T @ scaled.flatten(-2).flatten(0, -2),
        torch.stack([part.sum() for part in (grad_logits * h_mix * inv_rms).split(parts, -1)]),
        grad_logits.flatten(0, -2).sum(0),
        wide.new_zeros(streams, size) if gamma is None else (grad_scaled * wide).flatten(0, -3).sum(0),
    )


def _check_post(x: Tensor, h_res: Tensor | None, h_out: Tensor, h_post: Tensor, grad_y: Tensor | None = None) -> None:
    _POST_DTYPES.require(x.dtype in HALVES, f"x dtype must be FLOAT16 or BFLOAT16, but got {x.dtype}")
    for name, tensor in (("grad_y", grad_y), ("h_out", h_out)):
        if tensor is not None and tensor.dtype != x.dtype:
            _POST_DTYPES.broken(f"{name} dtype must be the same as x, but got {tensor.dtype}")
    for name, tensor in (("h_post", h_post), ("h_res", h_res)):
        if tensor is not None and tensor.dtype != torch.float32:
            _POST_DTYPES.broken(f"{name} dtype must be FLOAT32, but got {tensor.dtype}")
    require(x.dim() in (3, 4), f"x dim must be 3 or 4, but got {x.dim()}")
    *tokens, streams, size = x.shape
    require_shape("h_out", h_out, *tokens, size)
    require_shape("h_post", h_post, *tokens, streams)
    if h_res is not None and h_res.shape != (*tokens, streams, streams):
        require(False, f"h_res shape must be {[*tokens, streams, streams]}, but got {list(h_res.shape)}")


def _post_gradient(arguments: Arguments, grads: tuple[Tensor, ...]) -> Arguments:
    return dict(zip(arguments, torch.ops.npu.npu_mhc_post_backward(grads[0], **arguments)))


@operator(
    "npu::npu_mhc_post(Tensor x, Tensor? h_res, Tensor h_out, Tensor h_post) -> Tensor",
    gradient=_post_gradient,
    **_POST_OPTIONS,
)
def npu_mhc_post(x: Tensor, h_res: Tensor | None, h_out: Tensor, h_post: Tensor) -> Tensor:
    """The next streams: `h_res^T x`, or x alone, plus the layer's output times the weight of each."""
    _check_post(x, h_res, h_out, h_post)
    mixed = x.float() if h_res is None else h_res.float().mT @ x.float()
    return torch.addcmul(mixed, h_post[..., None].expand_as(x), h_out[..., None, :].expand_as(x)).to(x.dtype)


@operator(
    """npu::npu_mhc_post_backward(Tensor grad_y, Tensor x, Tensor? h_res, Tensor h_out, Tensor h_post)
    -> (Tensor, Tensor, Tensor, Tensor)""",
    limits="Without `h_res`, its gradient is zeros.",
    **_POST_OPTIONS,
)
def npu_mhc_post_backward(
    grad_y: Tensor, x: Tensor, h_res: Tensor | None, h_out: Tensor, h_post: Tensor
) -> tuple[Tensor, ...]:
    """The gradients of x, h_res, h_out and h_post."""
    _check_post(x, h_res, h_out, h_post, grad_y)
    require(grad_y.shape == x.shape, f"grad_y shape must be the same as x shape, but is {list(grad_y.shape)}")
    grad = grad_y.float()
    return (
        (grad if h_res is None else h_res.float() @ grad).to(x.dtype),
        grad.new_zeros(*x.shape[:-1], x.shape[-2]) if h_res is None else x.float() @ grad.mT,
        (h_post.float()[..., None, :] @ grad).squeeze(-2).to(h_out.dtype),
        (grad @ h_out.float()[..., None]).squeeze(-1),
    )
