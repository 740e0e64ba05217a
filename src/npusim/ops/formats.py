"""Operators about storage: formats, padded sizes and addresses."""

from collections.abc import Sequence
from typing import Any

import torch

from npusim.device import formats
from npusim.device.calls import Arguments
from npusim.device.core import native
from npusim.numerics.dtypes import CANN_TYPES, FLOAT4_E1M2FN_X2, FLOAT4_E2M1FN_X2, INT4, SCALAR_TYPES
from npusim.ops.bodies import like_self
from npusim.ops.registry import operator
from npusim.rules.rule import Rule
from npusim.target import machine
from npusim.target.chips import A2_A3, ONLY_950, Family
from npusim.target.errors import Code, require, suffix

_CAST_SOURCE = "pytorch:torch_npu/csrc/aten/common/FormatCastKernelNpu.cpp"
_NEWER_CANN = Rule(
    "npu_format_cast.customize_dtype",
    "`npu_format_cast` takes `customize_dtype` on this chip only from CANN 9.1.0, and raises under older releases",
    "Leave it out, or require CANN 9.1.0.",
    _CAST_SOURCE,
    A2_A3,
    "warning",
)
_CONTIGUOUS = Rule(
    "npu_format_cast.contiguous",
    "`npu_format_cast` does not support a non-contiguous tensor with an internal format",
    "Cast the tensor before taking the view.",
    _CAST_SOURCE,
    ONLY_950,
    code=(Code.NOT_SUPPORT, "OPS"),
)


def _pass_through(grads: tuple[torch.Tensor]) -> Arguments:
    return {"self": grads[0]}


def _format_of(self: torch.Tensor) -> int:
    return int(formats.format_of(self))


def _bits(dtype: int | None) -> int | None:
    if dtype in (None, -1):
        return None
    if dtype in (INT4, FLOAT4_E2M1FN_X2, FLOAT4_E1M2FN_X2):
        return 4
    require(dtype in SCALAR_TYPES or dtype in CANN_TYPES.values(), f"{dtype} is not the number of a dtype")
    name = next((name for name, number in CANN_TYPES.items() if number == dtype), "")
    return 8 * SCALAR_TYPES.get(dtype, getattr(torch, name, torch.uint8)).itemsize


_CAST: dict[str, Any] = {"on_device": True, "shape": like_self, "gradient": _pass_through, "takes_cpu": True}


@operator(
    "npu::_npu_format_cast.input_dtype(Tensor self, int acl_format, int customize_dtype, int input_dtype) -> Tensor",
    **_CAST,
)
@operator("npu::_npu_format_cast.aclnn(Tensor self, int acl_format, int customize_dtype) -> Tensor", **_CAST)
@operator("npu::_npu_format_cast(Tensor self, int acl_format) -> Tensor", **_CAST)
@operator(
    "npu::npu_format_cast(Tensor self, int acl_format, *, int? customize_dtype=None, int? input_dtype=None) -> Tensor",
    **_CAST,
)
def npu_format_cast(
    self: torch.Tensor, acl_format: int, customize_dtype: int | None = None, input_dtype: int | None = None
) -> torch.Tensor:
    """The same values in another storage format."""
    _require_npu(self)
    target = formats.parse(acl_format)
    family, present = machine.chip().family, formats.format_of(self)
    if family == Family.A5:
        if target != present and formats.is_internal(present) and not self.is_contiguous():
            _CONTIGUOUS.broken(f"npu_format_cast does not support non-contiguous tensor with internal format {present}")
        bits = _bits(customize_dtype)
        if bits and _bits(input_dtype) == 4:  # the storage holds two values a byte
            bits *= 2
        return formats.cast_by_aclnn(self, target, bits)
    tiles_matrices = target == formats.Format.FRACTAL_NZ and self.dim() in (2, 3)
    if family in A2_A3 and tiles_matrices and input_dtype in (None, -1) and _bits(customize_dtype):
        _NEWER_CANN.broken(f"customize_dtype is not supported on {machine.chip().name} before CANN 9.1.0")
        return formats.cast_by_aclnn(self, target, 8 * self.element_size())
    if customize_dtype not in (None, -1) or input_dtype not in (None, -1):
        raise RuntimeError(
            f"customize_dtype is not supported on {machine.chip().name} with CANN {machine.CANN_VERSION}, nor is "
            "input_dtype. Leave both out." + suffix(Code.NOT_SUPPORT)
        )
    return formats.cast(self, target)


@operator(
    """npu::npu_format_cast.Tensor(Tensor self, Tensor dst, *, int? customize_dtype=None, int? input_dtype=None)
    -> Tensor""",
    **_CAST,
)
def _cast_like(
    self: torch.Tensor, dst: torch.Tensor, customize_dtype: int | None, input_dtype: int | None
) -> torch.Tensor:
    """The same values in the storage format of `dst`."""
    _require_npu(self, dst)
    return npu_format_cast(self, formats.format_of(dst), customize_dtype, input_dtype)


@operator(
    """npu::npu_format_cast_.acl_format(Tensor(a!) self, int acl_format, *, int? customize_dtype=None,
    int? input_dtype=None) -> Tensor(a!)""",
    on_device=True,
    takes_cpu=True,
    shape=like_self,
)
def npu_format_cast_(
    self: torch.Tensor, acl_format: int, customize_dtype: int | None, input_dtype: int | None
) -> torch.Tensor:
    """Give the tensor a storage in another format."""
    with torch.no_grad():
        result = npu_format_cast(self, acl_format, customize_dtype, input_dtype)
        return self if result is self else self.set_(result)  # type: ignore[call-overload]


@operator(
    """npu::npu_format_cast_(Tensor(a!) self, Tensor src, *, int? customize_dtype=None, int? input_dtype=None)
    -> Tensor(a!)""",
    on_device=True,
    shape=like_self,
)
def _cast_into(self: torch.Tensor, src: torch.Tensor) -> torch.Tensor:
    """Give the tensor another storage format in place, or fill it from `src` and keep its format."""
    _require_npu(self, src)
    return self.copy_(src)


@operator("npu::get_npu_format(Tensor self) -> int", on_device=True, takes_cpu=True, shape=_format_of)
def get_npu_format(self: torch.Tensor) -> int:
    """The id of the tensor's storage format."""
    _require_npu(self)
    return _format_of(self)


@operator("npu::get_storage_size(Tensor self) -> int", on_device=True, takes_cpu=True, shape=lambda self: self.numel())
def get_storage_size(self: torch.Tensor) -> int:
    """The number of elements in the storage, padding included."""
    _require_npu(self)
    return formats.storage_tag(self).padded_count


@operator("npusim::copy_bytes(Tensor(a!) target, Tensor source, int count) -> ()")
def _copy_bytes(target: torch.Tensor, source: torch.Tensor, count: int) -> None:
    """The work of a cast between formats: an operator, so that a graph records it, but none of ATen's rules apply."""
    target[:count] = source[:count]


def _require_npu(*tensors: torch.Tensor) -> None:
    for tensor in tensors:
        require(tensor.device.type == "npu", f"Expected NPU tensor, but got one on {tensor.device}. Call .npu() first.")


def _device_for_factory(device: torch.device | None) -> torch.device:
    device = device or torch.device("npu")
    require(device.type == "npu", f"device must be an NPU, but is {device}")
    return device


def _plain_empty(size: Sequence[int], dtype: torch.dtype | None, device: torch.device | None) -> torch.Tensor:
    return torch.empty(size, dtype=dtype, device=device or "npu")


@operator(
    """npu::unsafe_empty_with_format(int[] size, *, ScalarType? dtype=None, Layout? layout=None, Device? device=None,
    bool? pin_memory=None, int acl_format=2, bool keep_format=False) -> Tensor""",
    on_device=True,
    shape=_plain_empty,
    hints=("keep_format",),
)
@operator(
    """npu::empty_with_format(int[] size, *, ScalarType? dtype=None, Layout? layout=None, Device? device=None,
    bool? pin_memory=None, int acl_format=2, int? base_addr_aligned_kb=None) -> Tensor""",
    on_device=True,
    shape=_plain_empty,
    hints=("base_addr_aligned_kb",),
)
def empty_with_format(
    size: list[int],
    dtype: torch.dtype | None,
    layout: torch.layout | None,
    device: torch.device | None,
    pin_memory: bool | None,
    acl_format: int,
) -> torch.Tensor:
    """An uninitialised tensor in a storage format, whatever `allow_internal_format` says."""
    require(layout in (None, torch.strided), f"layout must be strided, but is {layout}")
    require(not pin_memory, "Only dense CPU tensors can be pinned")
    require(min(size, default=0) >= 0, f"size must not be negative, but is {size}")
    dtype = dtype or torch.get_default_dtype()
    return formats.empty(size, dtype, _device_for_factory(device), formats.parse(acl_format))


@operator(
    "npu::empty_with_swapped_memory(int[] size, *, ScalarType? dtype=None, Device? device=None) -> Tensor",
    on_device=True,
    shape=_plain_empty,
    limits="Every operator takes the tensor, where the chip allows only a few.",
)
def empty_with_swapped_memory(size: list[int], dtype: torch.dtype | None, device: torch.device | None) -> torch.Tensor:
    """A device tensor that lives in host memory, and so does not count against the card."""
    result = torch.empty(0, dtype=dtype, device=_device_for_factory(device))
    host = torch.empty(size, dtype=dtype, device="cpu")
    uncharged = torch._C._construct_storage_from_data_pointer(host.data_ptr(), result.device, host.nbytes)
    result.set_(uncharged, 0, host.shape, host.stride())
    native.point_storage_at(result, host, 0)  # the same address, but now the storage keeps `host` alive
    return result


@operator("npu::npu_change_data_ptr(Tensor dst, Tensor src, int index) -> int", on_device=True, shape=lambda: 0)
def npu_change_data_ptr(dst: torch.Tensor, src: torch.Tensor, index: int) -> int:
    """Point `dst`'s storage, and so all its views, at `src`'s memory from element `index` on."""
    _require_npu(dst, src)
    require(index >= 0, f"Expect offset(index) equal or greater than zero, got: {index}")
    require(dst.dtype == src.dtype, f"dst and src must have one dtype, but have {dst.dtype} and {src.dtype}")
    tag, storage = formats.storage_tag(dst), dst.untyped_storage()
    begin = index * src.element_size()
    end = begin + storage.nbytes()
    require(end <= src.untyped_storage().nbytes(), f"Offsets overflow: dst does not fit in src from index {index}")
    if storage._cdata != src.untyped_storage()._cdata:
        native.point_storage_at(dst, src, begin)
    native.set_format_tag(dst, *tag)
    return 0
