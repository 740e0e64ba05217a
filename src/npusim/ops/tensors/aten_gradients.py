"""Backward formulas of ATen operators that upstream also offers as operators of their own."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from npusim.numerics.dtypes import widen
from npusim.numerics.preconditions import (
    has_values,
    require_choice,
    require_range,
    require_shape,
    require_values,
    require_within,
)
from npusim.numerics.shapes import require_shapes
from npusim.ops.registry import operator
from npusim.ops.tensors.arguments import require_dim, require_size
from npusim.ops.tensors.scatter import scatter_arguments
from npusim.target.errors import require


@operator(
    "npu::npu_gather_backward(Tensor grad, SymInt[] self_size, int dim, Tensor index, bool sparse_grad) -> Tensor",
    limits="`sparse_grad` must be False.",
)
def npu_gather_backward(grad: Tensor, self_size: list[int], dim: int, index: Tensor, sparse_grad: bool) -> Tensor:
    """The gradient of `gather` for its input."""
    if sparse_grad:
        raise NotImplementedError("npusim does not simulate sparse gradients of gather; pass sparse_grad=False.")
    require_size("self_size", self_size)
    return grad.new_zeros(self_size).scatter_add_(dim, *scatter_arguments(self_size, dim, index=index, grad=grad))


@operator("npu::npu_renorm_backward(Tensor grad, Tensor self, Scalar p, int dim, Scalar maxnorm) -> Tensor")
def npu_renorm_backward(grad: Tensor, self: Tensor, p: float, dim: int, maxnorm: float) -> Tensor:
    """The gradient of `renorm`."""
    require_shapes("self[_,_,...]", self=self)
    require_dim(dim, self.dim())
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


@operator("npu::repeat_interleave_backward_int(Tensor grad, Tensor self, SymInt repeats, int? dim=None) -> Tensor")
@operator("npu::repeat_interleave_backward_tensor(Tensor grad, Tensor self, Tensor repeats, int? dim=None) -> Tensor")
def repeat_interleave_backward(grad: Tensor, self: Tensor, repeats: Tensor | int, dim: int | None) -> Tensor:
    """The gradient of `repeat_interleave`: the sum over each element's copies."""
    shape = [self.numel()] if dim is None else list(self.shape) or [1]
    dim = dim or 0
    require_dim(dim, len(shape))
    total, count = widen(grad.new_zeros(shape)), shape[dim]
    length = None if isinstance(repeats, Tensor) else count * repeats
    require_shape("grad, as the repeats of self,", grad, *shape[:dim], length, *shape[dim:][1:])
    if isinstance(repeats, Tensor):
        require_shapes("repeats[]|[1|count]", repeats=repeats, count=count)
        require_within("repeats", repeats, 0, grad.shape[dim] + 1)
    if not has_values(grad):
        return grad.new_empty(self.shape)
    origins = torch.arange(count).repeat_interleave(repeats)
    require_values(len(origins) == grad.shape[dim], f"repeats add up to {len(origins)}, but grad has {grad.shape[dim]}")
    return total.index_add_(dim, origins, widen(grad)).reshape(self.shape).to(grad.dtype)


def _transformed(grad: Tensor, dim: list[int], normalization: int) -> list[int]:
    require_dim(dim, grad.dim())
    require_choice("normalization", normalization, 0, 1, 2)
    require(grad.dim() and grad.numel(), f"grad must not be empty or a scalar, but has shape {list(grad.shape)}")
    dims = [each % grad.dim() for each in dim]
    require(0 < len(dims) == len(set(dims)), f"dim must name one or more dimensions, each once, but is {dim}")
    return dims


def _adjoint_fft(spectrum: Tensor, dim: list[int], normalization: int, length: int) -> Tensor:
    """The transpose of a forward transform of which only the first bins of the last dimension were kept."""
    padding = [0, 0] * (spectrum.dim() - 1 - dim[-1]) + [0, length - spectrum.shape[dim[-1]]]
    return torch._fft_c2c(functional.pad(spectrum, padding), dim, normalization, False)


@operator(
    "npu::fft_r2c_backward(Tensor grad, int[] dim, int normalization, bool onesided, int last_dim_size) -> Tensor"
)
def fft_r2c_backward(grad: Tensor, dim: list[int], normalization: int, onesided: bool, last_dim_size: int) -> Tensor:
    """The gradient of a Fourier transform from real values."""
    dim = _transformed(grad, dim, normalization)
    bins, found = last_dim_size // 2 + 1 if onesided else last_dim_size, grad.shape[dim[-1]]
    require(bins == found, f"last_dim_size {last_dim_size} gives {bins} bins, but grad has {found}")
    return _adjoint_fft(grad, dim, normalization, last_dim_size).real.clone()


@operator("npu::fft_c2r_backward(Tensor grad, int[] dim, int normalization) -> Tensor")
def fft_c2r_backward(grad: Tensor, dim: list[int], normalization: int) -> Tensor:
    """The gradient of a Fourier transform to real values."""
    spectrum = torch._fft_r2c(grad, _transformed(grad, dim, normalization), normalization, True)
    mirrored = grad.shape[dim[-1]] - spectrum.shape[dim[-1]]  # these bins also stood for their conjugates
    spectrum.narrow(dim[-1], 1, mirrored).mul_(2)
    return spectrum


@operator(
    """npu::stft_backward(Tensor grad_output, Tensor self, int n_fft, int? hop_length=None, int? win_length=None,
    Tensor? window=None, bool normalized=False, bool? onesided=None, bool? return_complex=None) -> Tensor""",
    shapes="self[_]|[_+,_]",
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
    require_range("n_fft", n_fft, 1, self.shape[-1])
    hop, width = n_fft // 4 if hop_length is None else hop_length, n_fft if win_length is None else win_length
    require_range("hop_length", hop, 1)
    require_range("win_length", width, 1, n_fft)
    window = self.real.new_ones(width) if window is None else window
    require_shape("window", window, width)
    is_complex = self.is_complex() or window.is_complex()
    pair = () if (is_complex if return_complex is None else return_complex) else (2,)
    bins = n_fft // 2 + 1 if (not is_complex if onesided is None else onesided) else n_fft
    require_shape("grad_output", grad_output, *self.shape[:-1], bins, 1 + (self.shape[-1] - n_fft) // hop, *pair)
    if not has_values(self):
        return self.new_empty(self.shape)

    left = (n_fft - width) // 2
    spectra = torch.view_as_complex(grad_output.contiguous()) if pair else grad_output
    frames = _adjoint_fft(spectra.mT, [self.dim()], int(normalized), n_fft)
    frames = frames * functional.pad(window, (left, n_fft - width - left)).conj()
    frames = frames if self.is_complex() else frames.real
    return torch.ops.aten.unfold_backward(frames, self.shape, self.dim() - 1, n_fft, hop).to(self.dtype)
