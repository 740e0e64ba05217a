"""RMS normalisation and its fusions with a residual sum."""

import math

import torch
from torch import Tensor

from npusim.device.calls import Arguments
from npusim.numerics.dtypes import FLOATS, HALVES, widen
from npusim.numerics.preconditions import has_values, require_shape
from npusim.ops import row_kernels
from npusim.ops.limits import DOCSTRINGS, check_same_dtype, limit, page, same_dtype
from npusim.ops.registry import Tensors, operator
from npusim.target.chips import BEFORE_950, FROM_A2
from npusim.target.errors import require

_PAGE = page("npu_rms_norm", beta=True)
_GAMMA_DTYPE = limit(
    "npu_rms_norm.gamma_dtype",
    "needs `gamma` in float32 or in the dtype of the input",
    "Cast the input to the dtype of gamma, or keep gamma in float32.",
    BEFORE_950,
    _PAGE,
    proof="torch_npu.npu_rms_norm(f16(2, 8), <<bf16|f16>>(8))",
)
_ADD_DTYPES = same_dtype("npu_add_rms_norm", "x1", "x2", "gamma")
_GEMMA_DTYPES = same_dtype("npu_gemma_rms_norm", "self", "gamma", source=DOCSTRINGS)


def normalised_dims(x: Tensor, gamma: Tensor) -> list[int]:
    """The trailing dimensions of `x` that `gamma` spans."""
    first = x.dim() - gamma.dim()
    if gamma.dim() == 0 or first < 0 or x.shape[first:] != gamma.shape:
        require(False, f"gamma must have the input's last dimensions, but has {list(gamma.shape)} for {list(x.shape)}")
    return list(range(first, x.dim()))


def rms_normalise(x: Tensor, gamma: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
    """The scaled result, unrounded, and the reciprocal root mean square. No chip rule is applied."""
    wide = widen(x)
    length = torch.linalg.vector_norm(wide, dim=normalised_dims(x, gamma), keepdim=True)
    rstd = length.square_().div_(gamma.numel()).add_(epsilon).rsqrt_()
    scaled = wide * rstd if wide is x else wide.mul_(rstd)
    return scaled.mul_(widen(gamma)), rstd


def rms_rounded(x: Tensor, gamma: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
    if row_kernels.take(x, gamma) and gamma.shape == x.shape[-1:]:
        return row_kernels.rms_norm(x, gamma, epsilon)
    result, rstd = rms_normalise(x, gamma, epsilon)
    return result.to(x.dtype), rstd


def statistic(name: str, saved: Tensor, x: Tensor, leading: int) -> Tensor:
    """What forward kept for each position in the leading dimensions of `x`, shaped to broadcast to it."""
    if saved.numel() != math.prod(rows := x.shape[:leading]):
        require(False, f"{name} must hold one value for each of {list(rows)} rows, but has {list(saved.shape)}")
    return saved.to(torch.promote_types(x.dtype, torch.float32)).reshape(*rows, *[1] * (x.dim() - leading)).contiguous()


def _gradient(grads: Tensors, outputs: Tensors, self: Tensor, gamma: Tensor) -> Arguments:
    return dict(zip(("self", "gamma"), torch.ops.npu.npu_rms_norm_backward(grads[0], self, gamma, outputs[1])))


@operator(
    "npu::npu_rms_norm(Tensor self, Tensor gamma, float epsilon=1e-06) -> (Tensor, Tensor)",
    gradient=_gradient,
    unsaved=lambda: (0,),
    non_differentiable=(1,),
    dtypes={"self": FLOATS, "gamma": FLOATS},
    source=_PAGE,
)
def npu_rms_norm(self: Tensor, gamma: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
    """The input over its root mean square, times gamma, and the reciprocal of that root."""
    if gamma.dtype != self.dtype:
        _GAMMA_DTYPE.check(gamma.dtype == torch.float32, f"{gamma.dtype} for {self.dtype}")
    return rms_rounded(self, gamma, epsilon)


@operator("npu::npu_rms_norm_backward(Tensor dy, Tensor self, Tensor gamma, Tensor rstd) -> (Tensor, Tensor)")
def npu_rms_norm_backward(dy: Tensor, self: Tensor, gamma: Tensor, rstd: Tensor) -> tuple[Tensor, Tensor]:
    """The gradients of the input and, in float32, of gamma."""
    leading = normalised_dims(self, gamma)[0]
    require_shape("dy", dy, *self.shape)
    rows, width = math.prod(self.shape[:leading]), gamma.numel()
    x, grad = widen(self).reshape(rows, width), widen(dy).reshape(rows, width)
    scale, weight = statistic("rstd", rstd, self, leading).flatten(), gamma.reshape(width).to(x.dtype)
    if not has_values(x):
        return self.new_empty(self.shape), x.new_empty(gamma.shape)
    product = grad * x
    dgamma = scale @ product
    pull = (product @ weight).mul_(scale.square()).div_(-width)
    dx = torch.mul(grad, weight, out=product).addcmul_(x, pull[:, None]).mul_(scale[:, None])
    return dx.reshape(self.shape).to(self.dtype), dgamma.reshape(gamma.shape)


@operator(
    "npu::npu_gemma_rms_norm(Tensor self, Tensor gamma, float epsilon=1e-06) -> (Tensor, Tensor)",
    dtypes={"self": FLOATS},
    chips=FROM_A2,
    source=DOCSTRINGS,
)
def npu_gemma_rms_norm(self: Tensor, gamma: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
    """RMS normalisation that scales by `1 + gamma`."""
    check_same_dtype(_GEMMA_DTYPES, self, gamma)
    return rms_rounded(self, widen(gamma) + 1, epsilon)


@operator(
    "npu::npu_add_rms_norm(Tensor x1, Tensor x2, Tensor gamma, float epsilon=1e-06) -> (Tensor, Tensor, Tensor)",
    gradient="error",
    dtypes={"x1": FLOATS},
)
def npu_add_rms_norm(x1: Tensor, x2: Tensor, gamma: Tensor, epsilon: float) -> tuple[Tensor, Tensor, Tensor]:
    """RMS normalisation of `x1 + x2`, with the reciprocal root and the sum."""
    check_same_dtype(_ADD_DTYPES, x1, x2, gamma)
    require_shape("x2", x2, *x1.shape)
    total = (x1 + x2).to(x1.dtype)
    return *rms_rounded(total, gamma, epsilon), total


@operator(
    """npu::npu_add_rms_norm_cast(Tensor x1, Tensor x2, Tensor gamma, float epsilon=1e-06)
    -> (Tensor, Tensor, Tensor, Tensor)""",
    dtypes={"x1": HALVES},
    chips=FROM_A2,
    source=DOCSTRINGS,
)
def npu_add_rms_norm_cast(x1: Tensor, x2: Tensor, gamma: Tensor, epsilon: float) -> tuple[Tensor, ...]:
    """`npu_add_rms_norm`, preceded by a float32 copy of its result."""
    result, rstd, total = npu_add_rms_norm(x1, x2, gamma, epsilon)
    return result.to(torch.float32, copy=True), result, rstd, total


@operator("""npu::npu_add_rms_norm_v2_functional(Tensor x1, Tensor x2, Tensor gamma, float epsilon=1e-06)
    -> (Tensor, Tensor, Tensor)""")
def npu_add_rms_norm_v2_functional(x1: Tensor, x2: Tensor, gamma: Tensor, epsilon: float) -> tuple[Tensor, ...]:
    """The reciprocal root, the RMS normalisation of `x1 + x2`, and the sum."""
    result, rstd, total = npu_add_rms_norm(x1, x2, gamma, epsilon)
    return rstd, result, total


@operator("npu::npu_add_rms_norm_v2(Tensor(a!) x1, Tensor(b!) x2, Tensor gamma, float epsilon=1e-06) -> Tensor")
def npu_add_rms_norm_v2(x1: Tensor, x2: Tensor, gamma: Tensor, epsilon: float) -> Tensor:
    """`npu_add_rms_norm` in place: `x1` receives the result and `x2` the sum."""
    result, rstd, total = npu_add_rms_norm(x1, x2, gamma, epsilon)
    x1.copy_(result)
    x2.copy_(total)
    return rstd
