"""`torch_npu.HiFloat8Tensor`: a tensor that shows an ordinary float dtype and stores HiFloat8 bytes."""

from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from npusim.numerics.dtypes import FLOATS, HIFLOAT8
from npusim.target.errors import Code, suffix

aten = torch.ops.aten

# Views and these copies act on the bytes. Every other operator gives an ordinary tensor.
_COPIES = (aten._unsafe_view.default, aten.clone.default)


def _encode(values: torch.Tensor) -> torch.Tensor:
    return torch.ops.npu.npu_dtype_cast(values if values.dtype in FLOATS else values.float(), HIFLOAT8)


def _decode(tensor: "_HiFloat8Tensor", dtype: torch.dtype | None = None) -> torch.Tensor:
    return torch.ops.npu.npu_dtype_cast(tensor._data, dtype or tensor.dtype, HIFLOAT8)


class _StraightThrough(torch.autograd.Function):
    """A conversion that passes its gradient on unrounded."""

    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, convert: Any) -> torch.Tensor:
        return convert(tensor)

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Any, None]:
        return grads[0], None


class _HiFloat8Tensor(torch.Tensor):
    """Operators see its values in `dtype`, and what they write into it is rounded to HiFloat8. It needs a 950."""

    _data: torch.Tensor
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, *, data: torch.Tensor, dtype: torch.dtype = torch.float32) -> "_HiFloat8Tensor":
        if data.itemsize != 1:
            raise ValueError(f"data must have an 8-bit dtype, but is {data.dtype}" + suffix(Code.VALUE))
        if data.requires_grad:
            raise ValueError("data must be non-differentiable, but requires a gradient" + suffix(Code.VALUE))
        data = data if data.device.type == "npu" else data.to("npu")
        self = torch.Tensor._make_wrapper_subclass(
            cls, data.shape, data.stride(), data.storage_offset(), dtype=dtype, device=data.device
        )
        self._data = data
        return self

    @classmethod
    def make_like(cls, tensor: "_HiFloat8Tensor", *, data: torch.Tensor, **kwargs: Any) -> "_HiFloat8Tensor":
        """Wrap `data`, by default with the dtype of `tensor`."""
        return cls(data=data, **{"dtype": tensor.dtype, **kwargs})

    @classmethod
    def to_hifloat8(cls, tensor: torch.Tensor) -> "_HiFloat8Tensor":
        dtype = tensor.dtype if tensor.dtype in FLOATS else torch.float32
        on_device = tensor if tensor.device.type == "npu" else tensor.to("npu")
        return _StraightThrough.apply(on_device, lambda values: cls(data=_encode(values), dtype=dtype))

    def from_hifloat8(self, dtype: torch.dtype | None = None) -> torch.Tensor:
        return _StraightThrough.apply(self, lambda tensor: _decode(tensor, dtype))

    def to_dtype(self, dtype: torch.dtype) -> "_HiFloat8Tensor":
        """The same bytes, shown as another dtype."""
        return self.make_like(self, data=self._data, dtype=dtype)

    def float(self) -> torch.Tensor:
        return self.from_hifloat8(torch.float32)

    def half(self) -> torch.Tensor:
        return self.from_hifloat8(torch.float16)

    def bfloat16(self) -> torch.Tensor:
        return self.from_hifloat8(torch.bfloat16)

    @property  # type: ignore[override]
    def data(self) -> torch.Tensor:
        return self.detach()

    @data.setter
    def data(self, values: torch.Tensor) -> None:
        self.detach().copy_(values.detach())

    def __repr__(self) -> str:  # type: ignore[override]
        return f"HiFloat8Tensor(data={self.from_hifloat8()})"

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return _rebuild, (self._data, self.dtype)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if func in _COPIES or (func.is_view and func.overloadpacket is not aten.to and func is not aten.view.dtype):
            rearranged = func(args[0]._data, *args[1:], **kwargs)
            return tree_map_only(torch.Tensor, lambda data: cls.make_like(args[0], data=data), rearranged)
        plain_args, plain_kwargs = tree_map_only(cls, _decode, (args, kwargs))
        result = func(*plain_args, **plain_kwargs)
        names = [argument.name for argument in func._schema.arguments]
        given, plain = {**dict(zip(names, args)), **kwargs}, {**dict(zip(names, plain_args)), **plain_kwargs}
        written = {}
        for argument in func._schema.arguments:
            if argument.alias_info and argument.alias_info.is_write and argument.name in given:
                for target, values in zip(tree_leaves(given[argument.name]), tree_leaves(plain[argument.name])):
                    if isinstance(target, cls):
                        target._data.view(torch.uint8).copy_(_encode(values))
                        written[id(values)] = target
        return tree_map_only(torch.Tensor, lambda out: written.get(id(out), out), result)


def _rebuild(data: torch.Tensor, dtype: torch.dtype) -> _HiFloat8Tensor:
    return _HiFloat8Tensor(data=data, dtype=dtype)
