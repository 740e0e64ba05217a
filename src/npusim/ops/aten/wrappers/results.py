"""Results whose dtype, shape or strides are not the CPU's, and calls that only the chip takes."""

import functools
from typing import Any

import torch
from torch import Tensor

from npusim.device.calls import mapped
from npusim.numerics.dtypes import HALVES, INDICES, widen
from npusim.ops.aten.wrappers.declaration import Kernel, accepts, gives, wrapper
from npusim.ops.registry import write_into
from npusim.rules.rule import Rule
from npusim.target.chips import BEFORE_950

ROW_MAJOR = Rule(
    "row-major-results",
    "`inverse`, `cholesky`, `qr`, `solve_triangular`, the U of `svd` and `stft` give contiguous results, where the "
    "CPU's are transposed",
    "Call .reshape() where you call .view().",
    wrapper("LinalgQr"),
    severity="warning",
    proof="assert torch.linalg.qr(f32(3, 3)).Q.mT<<|.contiguous()>>.is_contiguous()",
)
KEEPDIM = Rule(
    "argmax.keepdim",
    "with `keepdim=True` and no `dim`, `argmax` gives one dimension and `argmin` none",
    "Reshape the result.",
    wrapper("Argmin"),
    severity="warning",
    proof="assert f32(2, 3).argmin(<<|0, >>keepdim=True).dim() == 2",
)
STATISTICS = Rule(
    "norm.statistics",
    "the statistics that `native_layer_norm` and `native_batch_norm` save are float32 for half inputs, and a batch "
    "norm has them in eval too",
    "Cast them.",
    wrapper("LayerNorm"),
    severity="warning",
    proof="""
        x = <<f16|f32>>(2, 4)
        assert torch.native_layer_norm(x, [4], None, None, 1e-5)[1].dtype == x.dtype
    """,
)
SHIFTED_DTYPE = Rule(
    "right_shift.dtype",
    "the result of `>>` has the dtype of its left operand",
    "Cast both operands to one dtype.",
    wrapper("__Rshift__"),
    severity="warning",
    proof="assert <<i8|i32>>(4).__rshift__(i32(4)).dtype == torch.int32",
)
RANDOM_RANGE = Rule(
    "random.range",
    "`random_()` without bounds never draws the largest integer, so bools are all false",
    "Give the bounds: random_(0, 2).",
    wrapper("Random"),
    BEFORE_950,
    severity="warning",
    proof="assert bools(256).random_(<<|0, 2>>).any()",
)


@gives(ROW_MAJOR, "inverse linalg_cholesky linalg_qr")
def _contiguous(usual: Kernel, *args: Any, **kwargs: Any) -> Any:
    results = mapped(Tensor.contiguous, Tensor, usual(*args, **kwargs))
    return tuple(results) if isinstance(results, list) else results


@gives(ROW_MAJOR, "linalg_solve_triangular")
def _solve(usual: Kernel, self: Tensor, B: Tensor, *, left: bool = True, **kwargs: Any) -> Tensor:
    result = usual(self, B.to(self.dtype), left=left, **kwargs)
    return result.contiguous() if left else result.mT.contiguous().mT


@gives(ROW_MAJOR, "_linalg_svd", dtypes=(torch.float32,))
def _svd(usual: Kernel, *args: Any, **kwargs: Any) -> tuple[Tensor, ...]:
    left, *rest = usual(*args, **kwargs)
    return left.contiguous(), *rest


@gives(ROW_MAJOR, "stft")
def _stft(usual: Kernel, self: Tensor, *args: Any) -> Tensor:
    """The wrapper also takes a real input without `return_complex`."""
    given: list[Any] = [*args, *[0, None, None, None, False, None, None, None][len(args) :]]
    *settings, return_complex, align = given
    if return_complex is None and not any(each.is_complex() for each in (self, settings[3]) if each is not None):
        return torch.view_as_real(usual(self, *settings, True, align).contiguous())
    result = usual(self, *args)
    return result if self.dtype == torch.complex64 else result.contiguous()


@gives(KEEPDIM, "argmax")
def _argmax(usual: Kernel, self: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
    return usual(self).view(1) if keepdim and dim is None else usual(self, dim, keepdim)


@gives(KEEPDIM, "argmin")
def _argmin(usual: Kernel, self: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
    return usual(self, dim, keepdim and dim is not None)


@gives(STATISTICS, "native_layer_norm", dtypes=HALVES)
def _layer_norm(usual: Kernel, input: Tensor, shape: list[int], weight: Any, bias: Any, eps: float) -> Any:
    """With float32 parameters, the CPU's kernel keeps its statistics in float32 too."""
    if input.dtype in HALVES:
        weight = input.new_ones(shape, dtype=torch.float32) if weight is None else widen(weight)
        bias = None if bias is None else widen(bias)
    return usual(input, shape, weight, bias, eps)


@gives(STATISTICS, "native_batch_norm")
def _batch_norm(usual: Kernel, *args: Any) -> tuple[Tensor, ...]:
    """Outside training the CPU gives none, and the chip leaves them unwritten."""
    result, mean, deviation = usual(*args)
    if args[5]:
        return result, widen(mean), widen(deviation)
    return result, result.new_zeros(result.shape[1]), result.new_zeros(result.shape[1])


@gives(SHIFTED_DTYPE, "__rshift__.Tensor")
def _shift(usual: Kernel, self: Tensor, other: Tensor) -> Tensor:
    return usual(self, other).to(self.dtype)


@gives(RANDOM_RANGE, "random_", dtypes=(torch.bool, torch.uint8, torch.int8, torch.int16))
def _random(usual: Kernel, self: Tensor, *, generator: torch.Generator | None = None) -> Tensor:
    return self.random_(0, 1 if self.dtype == torch.bool else torch.iinfo(self.dtype).max, generator=generator)


@accepts("bmm bmm.out", float32=True)
def _broadcast_batches(usual: Kernel, self: Tensor, mat2: Tensor, out: Tensor | None = None) -> Tensor | None:
    """Broadcasts a batch of one."""
    if not self.dim() == mat2.dim() == 3 or len(self) == len(mat2) or 1 not in (len(self), len(mat2)):
        return None
    dtype, batch = torch.promote_types(self.dtype, mat2.dtype), max(len(self), len(mat2))
    result = torch.bmm(*(each.to(dtype).expand(batch, -1, -1) for each in (self, mat2))).to(self.dtype)
    return result if out is None else write_into(out, result)


@accepts("round.decimals round_.decimals")
def _round_integers(usual: Kernel, self: Tensor, *, decimals: int) -> Tensor | None:
    """Takes `decimals` for int32 and int64."""
    if self.dtype not in INDICES:
        return None
    result = self.clone() if decimals >= 0 else self.double().round(decimals=decimals).to(self.dtype)
    return self.copy_(result) if usual is torch.ops.aten.round_.decimals else result


_UNSIGNED = (torch.uint16, torch.uint32)
_INTEGERS = (torch.uint8, torch.int8, torch.int16, *INDICES)
# The dtypes in kernels.tsv that the CPU lacks, and one that stands in for them.
_THROUGH = {
    "abs reflection_pad1d reflection_pad2d reflection_pad3d trace": ((torch.bool,), torch.uint8),
    "ge.Tensor ge.Scalar gt.Tensor gt.Scalar le.Tensor le.Scalar lt.Tensor lt.Scalar": (_UNSIGNED, torch.int64),
    "gather take tril triu": ((*_UNSIGNED, torch.uint64), torch.int64),
    "mean mean.dim frac": (_INTEGERS, torch.float64),
}


def _through(lacking: tuple[torch.dtype, ...], wide: torch.dtype, usual: Kernel, *args: Any, **kwargs: Any) -> Any:
    """Takes the bools or integers that its kernel lists, and the result has their dtype."""
    if (dtype := args[0].dtype) not in lacking or kwargs.get("dtype"):
        return None
    result = usual(*mapped(lambda each: each.to(wide) if each.dtype in lacking else each, Tensor, args), **kwargs)
    return result.to(dtype) if result.dtype == wide else result


for _operators, _dtypes in _THROUGH.items():
    accepts(_operators)(functools.wraps(_through)(functools.partial(_through, *_dtypes)))


@accepts("sub.Tensor")
def _subtract_bools(usual: Kernel, self: Tensor, other: Any, **alpha: Any) -> Tensor | None:
    """Takes bools as one of its operands."""
    if not isinstance(other, Tensor) or (self.dtype == torch.bool) == (other.dtype == torch.bool):
        return None
    dtype = torch.result_type(self, other)
    return usual(self.to(dtype), other.to(dtype), **alpha)


@accepts("isin.Tensor_Tensor")
def _find_bools(usual: Kernel, elements: Tensor, test_elements: Tensor, **kwargs: bool) -> Tensor | None:
    """Takes bools."""
    operands = (each.to(torch.uint8) if each.dtype == torch.bool else each for each in (elements, test_elements))
    return usual(*operands, **kwargs) if torch.bool in (elements.dtype, test_elements.dtype) else None


@accepts("scatter_reduce.two scatter_reduce_.two")
def _scatter_add(usual: Kernel, self: Tensor, *args: Any, include_self: bool = True) -> Tensor | None:
    """Takes `"add"` for `"sum"`, in float32 with `include_self`."""
    is_taken = args[-1] == "add" and include_self and self.dtype == torch.float32
    return usual(self, *args[:-1], "sum") if is_taken else None
