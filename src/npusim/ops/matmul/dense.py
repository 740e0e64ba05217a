"""Matrix products of floats that have no groups."""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from npusim.device.calls import Arguments
from npusim.numerics.dtypes import FLOATS, widen
from npusim.numerics.preconditions import require_broadcast, require_choice, require_rank, require_shape
from npusim.numerics.quant.number_formats import INT8, encode
from npusim.numerics.quant.packing import PACKED_SCALES, truncate_scale, unpack_scale
from npusim.numerics.sizes import broadcasts_to
from npusim.ops.limits import limit
from npusim.ops.quant.arguments import require_batches
from npusim.ops.registry import Tensors, operator
from npusim.target.chips import A2_A3, FROM_A2
from npusim.target.errors import require

_TRANSPOSE_EXTENT = limit(
    "npu_transpose_batchmatmul.extent",
    "needs B, K and N below 65536",
    "Use torch.bmm.",
    A2_A3,
    proof="torch_npu.npu_transpose_batchmatmul(f16(1, 2, 16), f16(1, 16, <<65536|128>>))",
)
_TRANSPOSE_OPERANDS = limit(
    "npu_transpose_batchmatmul.operands",
    "takes only floats, and may swap only the first two dimensions of `input` and the last two of `weight`",
    "Cast or permute the operand first.",
    source="op-plugin:op_plugin/python/meta/_meta_registrations.py",
    proof="torch_npu.npu_transpose_batchmatmul(f16(2, 4, 4), f16(2, 4, 4), perm_x1=<<[0, 2, 1]|[0, 1, 2]>>)",
)
_NO_INT8 = limit(
    "npu_bmmV2.int8",
    "takes no int8",
    "Call npu_quant_matmul.",
    source="op-plugin:op_plugin/ops/aclops/BmmV2KernelNpu.cpp",
    proof="torch_npu.npu_bmmV2(<<i8|f16>>(2, 3, 4), <<i8|f16>>(2, 4, 5), [])",
)
_FUSIONS: dict[str, Callable[..., Tensor]] = {
    "": lambda product: product,
    "16cast32": lambda product: product,
    "relu": F.relu,
    "gelu_erf": F.gelu,
    "gelu_tanh": lambda product: F.gelu(product, approximate="tanh"),
    "add": torch.add,
    "mul": torch.mul,
}


def _product(left: Tensor, right: Tensor, name: str = "input", other: str = "weight") -> Tensor:
    """`left @ right` before it is rounded: exact for integers, and otherwise in float32."""
    if min(left.dim(), right.dim()) == 0 or left.shape[-1] != right.shape[-min(right.dim(), 2)]:
        require(False, f"{name} and {other}, as {list(left.shape)} and {list(right.shape)}, cannot be multiplied")
    require_batches(name, left, other, right)
    return widen(left) @ widen(right) if left.is_floating_point() else left.long() @ right.long()


def _linear_gradient(grads: Tensors, input: Tensor, weight: Tensor, bias: Tensor | None) -> Arguments:
    found = dict(zip(("input", "weight"), torch.ops.npu.npu_linear_backward(grads[0], input, weight)))
    return found if bias is None else {**found, "bias": grads[0].sum_to_size(bias.shape)}


@operator(
    "npu::npu_linear(Tensor input, Tensor weight, Tensor? bias=None) -> Tensor",
    shapes="input[M,K] weight[N,K]",
    gradient=_linear_gradient,
    unsaved=lambda: ("bias", 0),
)
def npu_linear(input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`input @ weight.T + bias` for two-dimensional `input`."""
    product = _product(input, weight.T)
    if bias is not None:
        require_broadcast("bias", bias, product.shape)
        product += bias
    return product.to(input.dtype)


@operator(
    "npu::npu_linear_backward(Tensor grad, Tensor input, Tensor weight) -> (Tensor, Tensor)",
    shapes="grad[M,N] input[M,_] weight[N,_]",
)
def npu_linear_backward(grad: Tensor, input: Tensor, weight: Tensor) -> Tensors:
    """The gradients of the input and the weight."""
    return _product(grad, weight).to(grad.dtype), _product(grad.T, input).to(grad.dtype)


def _bmm_gradient(grads: Tensors, self: Tensor, mat2: Tensor) -> Arguments:
    return {
        "self": torch.ops.npu.npu_bmm_v2_mat1_backward(grads[0], self, mat2, self.shape),
        "mat2": torch.ops.npu.npu_bmm_v2_mat2_backward(grads[0], self, mat2, mat2.shape),
    }


def _summed_to(product: Tensor, sizes: list[int], name: str = "size") -> Tensor:
    """Sum over the batch dimensions that `sizes` lacks. One size stands for a single row or column."""
    kept = sizes if len(sizes) > 1 else product.shape[-2:]
    if not broadcasts_to(kept, product.shape) or math.prod(kept) != math.prod(sizes):
        require(False, f"{name} is {sizes}, which no sum of a product of shape {list(product.shape)} has")
    return product.sum_to_size(kept).reshape(sizes)


@operator(
    "npu::npu_bmmV2(Tensor self, Tensor mat2, int[] output_sizes) -> Tensor",
    gradient=_bmm_gradient,
    unsaved=lambda: (0,),
    deprecated=True,
)
def npu_bmmV2(self: Tensor, mat2: Tensor, output_sizes: list[int]) -> Tensor:
    """`torch.matmul`, summed over the batch dimensions that `output_sizes`, if given, lacks."""
    _NO_INT8.require(torch.int8 not in (self.dtype, mat2.dtype), "bmm is not support int8 dtype")
    if not output_sizes and (self.dim(), mat2.dim()) != (1, 1):
        return _product(self, mat2, "self", "mat2").to(self.dtype)
    left, right = self[None] if self.dim() == 1 else self, mat2[:, None] if mat2.dim() == 1 else mat2
    return _summed_to(_product(left, right, "self", "mat2"), output_sizes or [1, 1], "output_sizes").to(self.dtype)


def _as_matrices(grad: Tensor, mat1: Tensor, mat2: Tensor) -> Tensors:
    """A vector on the left becomes a row, one on the right a column, and `grad` gains their dimensions."""
    is_dot = mat1.dim() == mat2.dim() == 1
    fits = grad.numel() == 1 if is_dot else grad.dim() >= (mat1.dim() > 1) + (mat2.dim() > 1)
    if not (fits and mat1.dim() and mat2.dim()):
        require(False, f"grad {list(grad.shape)} is no product of mat1 {list(mat1.shape)} and mat2 {list(mat2.shape)}")
    if is_dot:
        return grad.reshape(1, 1), mat1[None], mat2[:, None]
    if mat1.dim() == 1:
        return grad.unsqueeze(-2), mat1[None], mat2
    return (grad[..., None], mat1, mat2[:, None]) if mat2.dim() == 1 else (grad, mat1, mat2)


@operator("npu::npu_bmm_v2_mat1_backward(Tensor grad, Tensor mat1, Tensor mat2, SymInt[] size) -> Tensor")
def npu_bmm_v2_mat1_backward(grad: Tensor, mat1: Tensor, mat2: Tensor, size: list[int]) -> Tensor:
    """The gradient of the left operand, summed to `size`."""
    grad, _, right = _as_matrices(grad, mat1, mat2)
    return _summed_to(_product(grad, right.mT, "grad", "mat2"), size).to(grad.dtype)


@operator("npu::npu_bmm_v2_mat2_backward(Tensor grad, Tensor mat1, Tensor mat2, SymInt[] size) -> Tensor")
def npu_bmm_v2_mat2_backward(grad: Tensor, mat1: Tensor, mat2: Tensor, size: list[int]) -> Tensor:
    """The gradient of the right operand, summed to `size`."""
    grad, left, _ = _as_matrices(grad, mat1, mat2)
    return _summed_to(_product(left.mT, grad, "mat1", "grad"), size).to(grad.dtype)


@operator(
    """npu::matmul_double_backward(Tensor? grad_self, Tensor? grad_other, Tensor grad_out, Tensor self, Tensor other,
    bool[3] mask) -> (Tensor, Tensor, Tensor)""",
    shapes="self[*A] other[*B] grad_self[*A] grad_other[*B] mask[3]",
)
def matmul_double_backward(
    grad_self: Tensor | None, grad_other: Tensor | None, grad_out: Tensor, self: Tensor, other: Tensor, mask: list[bool]
) -> tuple[Tensor | None, ...]:
    """The gradients of matmul's backward for `grad_out`, `self` and `other`."""
    pairs = ((grad_self, other), (self, grad_other))
    terms = [_product(left, right, "self", "other") for left, right in pairs if left is not None and right is not None]
    found: list[Tensor | None] = [None, None, None]
    if terms:
        require_shape("grad_out", grad_out, *terms[0].shape)
        found[0] = sum(terms[1:], terms[0]).to(grad_out.dtype) if mask[0] else None
    if mask[1] and grad_other is not None:
        found[1] = npu_bmm_v2_mat1_backward(grad_out, self, grad_other, list(self.shape)).to(self.dtype)
    if mask[2] and grad_self is not None:
        found[2] = npu_bmm_v2_mat2_backward(grad_out, grad_self, other, list(other.shape)).to(other.dtype)
    return tuple(found)


@operator(
    """npu::npu_fused_matmul(Tensor x1, Tensor x2, *, Tensor? bias=None, Tensor? x3=None, str fused_op_type='')
    -> Tensor""",
    shapes="x1[...,_,K] x2[...,K,_]",
)
def npu_fused_matmul(x1: Tensor, x2: Tensor, bias: Tensor | None, x3: Tensor | None, fused_op_type: str) -> Tensor:
    """`x1 @ x2 + bias`, then an activation, or a sum or product with `x3`."""
    require_choice("fused_op_type", fused_op_type, *_FUSIONS)
    require((x3 is not None) == (fused_op_type in ("add", "mul")), "x3 goes with fused_op_type 'add' and 'mul' only")
    gelu, wide = fused_op_type.startswith("gelu"), fused_op_type == "16cast32"
    require(bias is None or not gelu, f"bias must be None when fused_op_type is {fused_op_type!r}")
    product = _product(x1, x2, "x1", "x2")
    if bias is not None:
        require_broadcast("bias", bias, product.shape)
        product += bias
    product = product if wide else product.to(x1.dtype)  # it is rounded before the fused step
    if x3 is None:
        return _FUSIONS[fused_op_type](product.float()).to(product.dtype)
    require_broadcast("x3", x3, product.shape)
    return _FUSIONS[fused_op_type](product, x3).to(x1.dtype)


@operator(
    """npu::npu_transpose_batchmatmul(Tensor input, Tensor weight, *, Tensor? bias=None, Tensor? scale=None,
    int[]? perm_x1=None, int[]? perm_x2=None, int[]? perm_y=None, int? batch_split_factor=1) -> Tensor""",
    shapes="input[_,_,_] weight[_,_,_]",
    dtypes={"scale": PACKED_SCALES},
    chips=FROM_A2,
)
def npu_transpose_batchmatmul(
    input: Tensor,
    weight: Tensor,
    scale: Tensor | None,
    perm_x1: list[int] | None,
    perm_x2: list[int] | None,
    perm_y: list[int] | None,
    batch_split_factor: int | None,
) -> Tensor:
    """A batched product laid out as [M, B, N]; with `scale`, quantised to int8."""
    operands = []
    for name, matrix, perm_name, perm, swapped in (
        ("input", input, "perm_x1", perm_x1 or [0, 1, 2], [1, 0, 2]),
        ("weight", weight, "perm_x2", perm_x2 or [0, 1, 2], [0, 2, 1]),
    ):
        complaint = f"{perm_name} should be [0, 1, 2] or {swapped}, but is {perm}"
        require(sorted(perm) == [0, 1, 2], complaint)
        _TRANSPOSE_OPERANDS.require(perm in ([0, 1, 2], swapped), complaint)
        complaint = f"{name}'s type supported for float16, float32 and bfloat16, not {matrix.dtype}"
        _TRANSPOSE_OPERANDS.require(matrix.dtype in FLOATS, complaint)
        operands.append(matrix.permute(perm))
    require(not perm_y or perm_y == [1, 0, 2], f"perm_y should be [1, 0, 2], but is {perm_y}")
    left, right = operands
    batch, rows, depth = left.shape
    require_shape("weight, after perm_x2,", right, batch, depth, None)
    _TRANSPOSE_EXTENT.check(max(right.shape) < 65536, list(right.shape))
    parts, width = 1 if batch_split_factor is None else batch_split_factor, batch * right.shape[2]
    require(parts > 0 and width % parts == 0, f"batch_split_factor must divide B * N = {width}, but is {parts}")
    product = _product(left, right).transpose(0, 1)
    if scale is not None:
        require(parts == 1, f"batch_split_factor must be 1 when there is a scale, but is {parts}")
        require_shape("scale", scale, width)
        return encode(product.reshape(rows, 1, width) * truncate_scale(unpack_scale(scale)), INT8)
    product = product if parts == 1 else product.reshape(rows, parts, width // parts).transpose(0, 1)
    return product.to(input.dtype, memory_format=torch.contiguous_format)


@operator(
    "atb::_npu_matmul_add_fp32(Tensor x, Tensor weight, Tensor(a!) C) -> ()",
    shapes="x[*B,K,M] weight[*B,K,N] C[*B,M,N]",
)
def _npu_matmul_add_fp32(x: Tensor, weight: Tensor, C: Tensor) -> None:
    """`C += x.T @ weight`: a weight's gradient, added to its float32 accumulator."""
    require_rank("x", x, 2, 3)
    require(C.dtype == torch.float32, f"C must be float32, but is {C.dtype}")
    (C.addmm_ if x.dim() == 2 else C.baddbmm_)(x.mT.float(), weight.float())
