"""`npu_dtype_cast`, the only conversion to and from the formats that torch has no dtype for."""

import torch
from torch import Tensor

from npusim.device.calls import Arguments
from npusim.numerics.quant.number_formats import E8M0, INT4, TypeCode, encode, named_type
from npusim.numerics.quant.packing import pack_nibbles
from npusim.ops.quant.chip_formats import decode, find_format
from npusim.ops.registry import operator
from npusim.target.errors import require


def _gradient(grads: tuple[Tensor, ...], self: Tensor) -> Arguments:
    """As upstream, the result joins the graph under `create_graph` even if the incoming gradient is a constant."""
    grad = grads[0] if grads[0].requires_grad else grads[0].detach().requires_grad_()
    return {"self": torch.ops.npu.npu_dtype_cast(grad, self.dtype)}


def _torch_dtype(name: str, code: TypeCode) -> torch.dtype:
    found = named_type(code)
    require(isinstance(found, torch.dtype), f"{name} must name a torch or torch_npu dtype, but is {code}")
    assert isinstance(found, torch.dtype)
    return found


_OPTIONS: Arguments = {"gradient": _gradient, "unsaved": lambda: ("self", 0)}


@operator(
    "npu::_npu_dtype_cast(Tensor self, ScalarType dtype) -> Tensor", summary="A cast to a torch dtype.", **_OPTIONS
)
@operator("npu::npu_dtype_cast(Tensor self, int dtype, int? input_dtype=None) -> Tensor", **_OPTIONS)
def npu_dtype_cast(self: Tensor, dtype: TypeCode, input_dtype: TypeCode | None = None) -> Tensor:
    """A cast to any dtype or narrow format.
    `input_dtype` says what the bytes of `self` hold. Four-bit results are packed two to a uint8.
    """
    source, target = find_format(self.dtype if input_dtype is None else input_dtype), find_format(dtype)
    require(source is not INT4, "input_dtype must not be int4; unpack it with npu_anti_quant")
    values = self
    if source and not source.is_integer:
        values = decode(self, source)
    elif input_dtype is not None:
        held = _torch_dtype("input_dtype", input_dtype)
        require(held.itemsize == self.itemsize, f"input_dtype must be as wide as {self.dtype}, but is {held}")
        values = self.view(held)
    if target is INT4:
        return pack_nibbles(values.int())
    if target and not target.is_integer:
        codes = encode(values, target, saturate=False)
        return codes.view(torch.float8_e8m0fnu) if target is E8M0 else codes
    return values.to(_torch_dtype("dtype", dtype), copy=True)


@operator("npu::_npu_dtype_cast_backward(Tensor grad, ScalarType dtype) -> Tensor")
@operator(
    """npu::npu_dtype_cast_backward(Tensor grad, ScalarType dtype, int? grad_dtype=None,
    int? input_dtype=None) -> Tensor"""
)
def npu_dtype_cast_backward(
    grad: Tensor, dtype: TypeCode, grad_dtype: int | None = None, input_dtype: int | None = None
) -> Tensor:
    """The gradient, cast to the dtype or format of the forward input."""
    return npu_dtype_cast(grad, dtype if input_dtype is None else input_dtype, grad_dtype)


@operator("npu::npu_dtype_cast_(Tensor(a!) self, Tensor src) -> Tensor(a!)", shapes="self[*S] src[*S]")
def npu_dtype_cast_(self: Tensor, src: Tensor) -> Tensor:
    """Cast `src` into `self`. Like upstream, it copies nothing when the dtypes are already equal."""
    return self if self.dtype == src.dtype else self.copy_(npu_dtype_cast(src, self.dtype))
