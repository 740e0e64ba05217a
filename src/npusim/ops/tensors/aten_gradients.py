"""Backward formulas of ATen operators that upstream also offers as operators of their own."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from npusim.numerics.dtypes import widen
from npusim.numerics.preconditions import require_rank, require_shape
from npusim.ops.bodies import like_self
from npusim.ops.registry import operator
from npusim.target.errors import require


@operator(
    "npu::npu_gather_backward(Tensor grad, SymInt[] self_size, int dim, Tensor index, bool sparse_grad) -> Tensor",
    limits="`sparse_grad` must be False.",
)
def npu_gather_backward(grad: Tensor, self_size: list[int], dim: int, index: Tensor, sparse_grad: bool) -> Tensor:
    """The gradient of `gather` for its input."""
    if sparse_grad:
        raise NotImplementedError("npusim does not simulate sparse gradients of gather; pass sparse_grad=False.")
    return grad.new_zeros(self_size).scatter_add_(dim, index.long(), grad)


@operator("npu::npu_renorm_backward(Tensor grad, Tensor self, Scalar p, int dim, Scalar maxnorm) -> Tensor")
def npu_renorm_backward(grad: Tensor, self: Tensor, p: float, dim: int, maxnorm: float) -> Tensor:
    """The gradient of `renorm`."""
    require(self.dim() >= 2, f"self must have at least 2 dimensions, but has shape {list(self.shape)}")
    require(p > 0, f"p must be positive, but is {p}")
    require_shape("grad", grad, *self.shape)
    x, upstream = (widen(tensor).movedim(dim, 0) for tensor in (self, grad))
    others = tuple(range(1, x.dim()))
    norm = torch.linalg.vector_norm(x, p, others, keepdim=True)
    if p == math.inf:
        peaks = x.abs() == norm
        slope = x.sign() * peaks / peaks.sum(others, keepdim=True)
    else:
        slope = torch.where(x == 0, 0, x.sign() * (x.abs() / norm) ** (p - 1))
    divisor = norm + 1e-7
    shrunk = maxnorm / divisor * (upstream - slope * (upstream * x).sum(others, keepdim=True) / divisor)
    return torch.where(norm > maxnorm, shrunk, upstream).movedim(0, dim).to(grad.dtype)


@operator(
    "npu::repeat_interleave_backward_int(Tensor grad, Tensor self, SymInt repeats, int? dim=None) -> Tensor",
    shape=like_self,
)
@operator(
    "npu::repeat_interleave_backward_tensor(Tensor grad, Tensor self, Tensor repeats, int? dim=None) -> Tensor",
    shape=like_self,
)
def repeat_interleave_backward(grad: Tensor, self: Tensor, repeats: Tensor | int, dim: int | None) -> Tensor:
    """The gradient of `repeat_interleave`: the sum over each element's copies."""
    total = widen(torch.zeros_like(self.flatten() if dim is None else self, dtype=grad.dtype))
    origins = torch.arange(total.shape[dim or 0]).repeat_interleave(repeats)
    return total.index_add_(dim or 0, origins, widen(grad)).reshape(self.shape).to(grad.dtype)


def _adjoint_fft(spectrum: Tensor, dim: list[int], normalization: int, length: int) -> Tensor:
    """The transpose of a forward transform of which only the first bins of the last dimension were kept."""
    full = spectrum.new_zeros([length if d == dim[-1] % spectrum.dim() else n for d, n in enumerate(spectrum.shape)])
    full.narrow(dim[-1], 0, spectrum.shape[dim[-1]]).copy_(spectrum)
    return torch._fft_c2c(full, [d % full.dim() for d in dim], normalization, False)


@operator(
    "npu::fft_r2c_backward(Tensor grad, int[] dim, int normalization, bool onesided, int last_dim_size) -> Tensor"
)
def fft_r2c_backward(grad: Tensor, dim: list[int], normalization: int, onesided: bool, last_dim_size: int) -> Tensor:
    """The gradient of a Fourier transform from real values."""
    require(dim, "dim must not be empty")
    return _adjoint_fft(grad, dim, normalization, last_dim_size if onesided else grad.shape[dim[-1]]).real.clone()


@operator("npu::fft_c2r_backward(Tensor grad, int[] dim, int normalization) -> Tensor")
def fft_c2r_backward(grad: Tensor, dim: list[int], normalization: int) -> Tensor:
    """The gradient of a Fourier transform to real values."""
    require(dim, "dim must not be empty")
    spectrum = torch._fft_r2c(grad, [d % grad.dim() for d in dim], normalization, True)
    mirrored = grad.shape[dim[-1]] - spectrum.shape[dim[-1]]  # these bins also stood for their conjugates
    spectrum.narrow(dim[-1], 1, mirrored).mul_(2)
    return spectrum


@operator(
    """npu::stft_backward(Tensor grad_output, Tensor self, int n_fft, int? hop_length=None, int? win_length=None,
    Tensor? window=None, bool normalized=False, bool? onesided=None, bool? return_complex=None) -> Tensor""",
    shape=like_self,
)
def stft_backward(
    grad_output: Tensor,
    self: Tensor,
    n_fft: int,
    hop_length: int | None,
    win_length: int | None,
    window: Tensor | None,
    normalized: bool,
    onesided: bool | None,
    return_complex: bool | None,
) -> Tensor:
    """The gradient of `stft(center=False)`: transform each frame back, window it, and add up the overlaps."""
    require_rank("self", self, 1, 2)
    hop, width = n_fft // 4 if hop_length is None else hop_length, n_fft if win_length is None else win_length
    require(hop > 0, f"hop_length must be positive, but is {hop}")
    require(0 < width <= n_fft, f"win_length must lie between 1 and n_fft = {n_fft}, but is {width}")
    window = self.real.new_ones(width) if window is None else window
    require_shape("window", window, width)
    is_complex = self.is_complex() or window.is_complex()
    if not (is_complex if return_complex is None else return_complex):
        grad_output = torch.view_as_complex(grad_output.contiguous())
    bins = n_fft // 2 + 1 if (not is_complex if onesided is None else onesided) else n_fft
    require_shape("grad_output", grad_output, *self.shape[:-1], bins, 1 + (self.shape[-1] - n_fft) // hop)

    left = (n_fft - width) // 2
    frames = _adjoint_fft(grad_output.mT, [-1], int(normalized), n_fft)
    frames = frames * functional.pad(window, (left, n_fft - width - left)).conj()
    frames = frames if self.is_complex() else frames.real
    return torch.ops.aten.unfold_backward(frames, self.shape, self.dim() - 1, n_fft, hop).to(self.dtype)
