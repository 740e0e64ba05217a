"""Operators about storage: formats, padded sizes and addresses."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from npusim.device import formats
from npusim.device.core import native
from npusim.numerics.dtypes import CANN_TYPES, FLOAT4_E1M2FN_X2, FLOAT4_E2M1FN_X2, INT4, SCALAR_TYPES
from npusim.numerics.preconditions import require_broadcast, require_range
from npusim.ops.bodies import like_self
from npusim.ops.limits import check_same_dtype, same_dtype
from npusim.ops.registry import operator
from npusim.ops.tensors.arguments import require_size
from npusim.rules.proof import Proof
from npusim.rules.rule import Rule
from npusim.target import machine
from npusim.target.chips import A2_A3, ONLY_950, Family
from npusim.target.errors import Code, require
from npusim.target.releases import before

_CAST_SOURCE = "pytorch:torch_npu/csrc/aten/common/FormatCastKernelNpu.cpp"
_NEWER_CANN = Rule(
    "npu_format_cast.customize_dtype",
    "`npu_format_cast` takes `customize_dtype` on this chip only from CANN 9.1.0",
    "Leave it out, or use CANN 9.1.0 or later (--cann 9.1.0).",
    _CAST_SOURCE,
    A2_A3,
    "warning",  # the chip raises, but upstream's own tests use it without asking for that release
    releases=before("9.1.0"),
    proof=Proof("torch_npu.npu_format_cast(f16(16, 16), 29, customize_dtype=torch.float16)", cann="<<9.0.0|9.1.0>>"),
)
_NO_DTYPES = Rule(
    "npu_format_cast.dtype_arguments",
    "`npu_format_cast` takes neither `customize_dtype` nor `input_dtype` for this cast on this chip",
    "Leave both out.",
    _CAST_SOURCE,
    tuple(family for family in Family if family is not Family.A5),
    code=(Code.NOT_SUPPORT, "PTA"),
    proof=Proof("torch_npu.npu_format_cast(i8(32, 32), 29<<, customize_dtype=torch.int8|>>)", chip="310P"),
)
_CONTIGUOUS = Rule(
    "npu_format_cast.contiguous",
    "`npu_format_cast` does not support a non-contiguous tensor with an internal format",
    "Cast the tensor before taking the view.",
    _CAST_SOURCE,
    ONLY_950,
    code=(Code.NOT_SUPPORT, "OPS"),
    proof="torch_npu.npu_format_cast(nz(f16(32, 32))<<.t()|>>, 2)",
)
_POINTER_DTYPES = same_dtype(
    "npu_change_data_ptr", "dst", "src", source="pytorch:torch_npu/csrc/aten/common/ChangeDataPtr.cpp"
)
_HOST_CODE: dict[str, Any] = {"on_device": True, "shape": like_self, "takes_cpu": True}
_CAST = _HOST_CODE | {"gradient": "composite"}


def _format_of(self: Tensor) -> int:
    return int(formats.format_of(self))


def _bits(argument: str, dtype: int | None) -> int | None:
    if dtype in (None, -1):
        return None
    if dtype in (INT4, FLOAT4_E2M1FN_X2, FLOAT4_E1M2FN_X2):
        return 4
    name = next((name for name, number in CANN_TYPES.items() if number == dtype), "")
    require(name or dtype in SCALAR_TYPES, f"{argument} must be the number of a dtype, but is {dtype}")
    return 8 * SCALAR_TYPES.get(dtype, getattr(torch, name, torch.uint8)).itemsize


@operator(
    "npusim::format_cast(Tensor self, Tensor? dst, int acl_format, int? customize_dtype, int? input_dtype) -> Tensor",
    gradient=lambda grads: {"self": grads[0]},
    **_HOST_CODE,
)
def _cast(
    self: Tensor, dst: Tensor | None, acl_format: int, customize_dtype: int | None, input_dtype: int | None
) -> Tensor:
    """The step of a cast that autograd and compilers record. It gives `self` where nothing has to move."""
    _require_npu(self, dst)
    family, present = machine.chip().family, formats.format_of(self)
    target = formats.parse(acl_format) if dst is None else formats.format_of(dst)
    bits, input_bits = _bits("customize_dtype", customize_dtype), _bits("input_dtype", input_dtype)
    if family == Family.A5:
        if target != present and formats.is_internal(present) and not self.is_contiguous():
            _CONTIGUOUS.broken(f"npu_format_cast does not support non-contiguous tensor with internal format {present}")
        return formats.cast_by_aclnn(self, target, 2 * bits if bits and input_bits == 4 else bits)  # two values a byte
    is_whole_matrix = self.dim() in (2, 3) and self.shape == formats.tag_of(self).sizes and not input_bits
    if formats.casts_by_aclnn() and target == formats.Format.FRACTAL_NZ and is_whole_matrix:
        return formats.cast_by_aclnn(self, target, 8 * self.element_size())  # whatever `allow_internal_format` says
    if (bits or input_bits) and target != present and (formats.is_internal(target) or formats.is_internal(present)):
        if family in A2_A3 and target == formats.Format.FRACTAL_NZ and self.dim() in (2, 3) and not input_bits:
            _NEWER_CANN.broken(f"customize_dtype is not supported on {machine.chip().name} before CANN 9.1.0")
            return formats.cast_by_aclnn(self, target, 8 * self.element_size())
        _NO_DTYPES.broken(f"customize_dtype is not supported on {machine.chip().name}, nor is input_dtype")
    return formats.cast(self, target)


@operator(
    """npu::npu_format_cast.Tensor(Tensor self, Tensor dst, *, int? customize_dtype=None, int? input_dtype=None)
    -> Tensor""",
    **_CAST,
)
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
    self: Tensor,
    acl_format: int = -1,
    customize_dtype: int | None = None,
    input_dtype: int | None = None,
    dst: Tensor | None = None,
) -> Tensor:
    """The same values in another storage format: `acl_format`, or that of `dst`."""
    result = torch.ops.npusim.format_cast(self, dst, acl_format, customize_dtype, input_dtype)
    return self if result._is_view() else result  # autograd makes a returned `self` a view that cannot be written


@operator(
    """npu::npu_format_cast_.acl_format(Tensor(a!) self, int acl_format, *, int? customize_dtype=None,
    int? input_dtype=None) -> Tensor(a!)""",
    **_HOST_CODE,
)
def npu_format_cast_(self: Tensor, acl_format: int, customize_dtype: int | None, input_dtype: int | None) -> Tensor:
    """Give the tensor a storage in another format."""
    with torch.no_grad():
        result = _cast(self, None, acl_format, customize_dtype, input_dtype)
        return self if result is self else self.set_(result)  # type: ignore[call-overload]


@operator(
    """npu::npu_format_cast_(Tensor(a!) self, Tensor src, *, int? customize_dtype=None, int? input_dtype=None)
    -> Tensor(a!)""",
    **_HOST_CODE,
)
def _cast_into(self: Tensor, src: Tensor) -> Tensor:
    """Give the tensor another storage format in place, or fill it from `src` and keep its format."""
    _require_npu(self, src)
    require_broadcast("src", src, self.shape)
    return self.copy_(src)


@operator("npu::get_npu_format(Tensor self) -> int", on_device=True, takes_cpu=True, shape=_format_of)
def get_npu_format(self: Tensor) -> int:
    """The id of the tensor's storage format."""
    _require_npu(self)
    return _format_of(self)


@operator("npu::get_storage_size(Tensor self) -> int", on_device=True, takes_cpu=True, shape=lambda self: self.numel())
def get_storage_size(self: Tensor) -> int:
    """The number of elements in the storage, padding included."""
    _require_npu(self)
    return formats.storage_tag(self).padded_count


@operator("npusim::copy_bytes(Tensor(a!) target, Tensor source, int count) -> ()")
def _copy_bytes(target: Tensor, source: Tensor, count: int) -> None:
    """The work of a cast between formats: an operator, so that a graph records it, but none of ATen's rules apply."""
    target[:count] = source[:count]


def _require_npu(*tensors: Tensor | None) -> None:
    for tensor in (tensor for tensor in tensors if tensor is not None):
        require(tensor.device.type == "npu", f"Expected NPU tensor, but got one on {tensor.device}. Call .npu() first.")


def _device_for_factory(size: list[int], device: torch.device | None) -> torch.device:
    require_size("size", size)
    device = device or torch.device("npu")
    require(device.type == "npu", f"device must be an NPU, but is {device}")
    return device


def _plain_empty(size: Sequence[int], dtype: torch.dtype | None, device: torch.device | None) -> Tensor:
    return torch.empty(size, dtype=dtype, device=device or "npu")


_FACTORY: dict[str, Any] = {"on_device": True, "shape": _plain_empty}


def _point_at(tensor: Tensor, memory: Tensor, begin: int) -> None:
    tag = formats.storage_tag(tensor)
    native.point_storage_at(tensor, memory, begin)
    native.set_format_tag(tensor, *tag)


@operator(
    """npu::unsafe_empty_with_format(int[] size, *, ScalarType? dtype=None, Layout? layout=None, Device? device=None,
    bool? pin_memory=None, int acl_format=2, bool keep_format=False) -> Tensor""",
    **_FACTORY,
)
@operator(
    """npu::empty_with_format(int[] size, *, ScalarType? dtype=None, Layout? layout=None, Device? device=None,
    bool? pin_memory=None, int acl_format=2, int? base_addr_aligned_kb=None) -> Tensor""",
    **_FACTORY,
)
def empty_with_format(
    size: list[int],
    dtype: torch.dtype | None,
    layout: torch.layout | None,
    device: torch.device | None,
    pin_memory: bool | None,
    acl_format: int,
    keep_format: bool = True,
    base_addr_aligned_kb: int | None = None,
) -> Tensor:
    """An uninitialised tensor in a storage format. `allow_internal_format` counts only if `keep_format` is False."""
    require(layout in (None, torch.strided), f"layout must be strided, but is {layout}")
    require(not pin_memory, "Only dense CPU tensors can be pinned")
    device, wanted = _device_for_factory(size, device), formats.parse(acl_format)
    wanted = wanted if keep_format else formats.permitted(wanted)
    result = formats.empty(size, dtype or torch.get_default_dtype(), device, wanted)
    if base_addr_aligned_kb is not None:
        require_range("base_addr_aligned_kb", base_addr_aligned_kb, 1)
        step = 1024 * base_addr_aligned_kb
        room = result.new_empty(result.untyped_storage().nbytes() + step, dtype=torch.uint8)
        _point_at(result, room, -room.data_ptr() % step)
    return result


@operator(
    "npu::empty_with_swapped_memory(int[] size, *, ScalarType? dtype=None, Device? device=None) -> Tensor",
    limits="Every operator takes the tensor, where the chip allows only a few.",
    **_FACTORY,
)
def empty_with_swapped_memory(size: list[int], dtype: torch.dtype | None, device: torch.device | None) -> Tensor:
    """A device tensor that lives in host memory, and so does not count against the card."""
    result = torch.empty(0, dtype=dtype, device=_device_for_factory(size, device))
    host = torch.empty(size, dtype=dtype, device="cpu")
    uncharged = torch._C._construct_storage_from_data_pointer(host.data_ptr(), result.device, host.nbytes)
    result.set_(uncharged, 0, host.shape, host.stride())
    native.point_storage_at(result, host, 0)  # the same address, but now the storage keeps `host` alive
    return result


@operator("npu::npu_change_data_ptr(Tensor dst, Tensor src, int index) -> int", on_device=True, shape=lambda: 0)
def npu_change_data_ptr(dst: Tensor, src: Tensor, index: int) -> int:
    """Point `dst`'s storage, and so all its views, at `src`'s memory from element `index` on."""
    _require_npu(dst, src)
    require(index >= 0, f"Expect offset(index) equal or greater than zero, got: {index}")
    check_same_dtype(_POINTER_DTYPES, dst, src)
    begin = index * src.element_size()
    end = begin + dst.untyped_storage().nbytes()
    require(end <= src.untyped_storage().nbytes(), f"Offsets overflow: dst does not fit in src from index {index}")
    if dst.untyped_storage() is not src.untyped_storage():
        _point_at(dst, src, begin)
    return 0
