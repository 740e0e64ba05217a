"""Storage formats. Values always lie in logical order; a tag on the storage says how the chip would hold them."""

import math
import traceback
from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple

import torch

from npusim.device import options
from npusim.device.core import native
from npusim.device.plans import replan
from npusim.rules.notices import warn_once
from npusim.rules.rule import Rule
from npusim.target import machine
from npusim.target.chips import A2_A3, Family
from npusim.target.dtype_numbers import DTYPE_NAMES
from npusim.target.errors import Code, require
from npusim.target.releases import since


class Format(IntEnum):
    # Base formats.
    NCHW = 0
    NHWC = 1
    ND = 2
    NCDHW = 30
    # Internal formats of images, volumes and matrices.
    NC1HWC0 = 3
    FRACTAL_Z = 4
    NDHWC = 27
    NDC1HWC0 = 32
    FRACTAL_Z_3D = 33
    FRACTAL_NZ = 29
    FRACTAL_NZ_C0_2 = 52
    FRACTAL_NZ_C0_4 = 53
    FRACTAL_NZ_C0_8 = 54
    FRACTAL_NZ_C0_16 = 50
    FRACTAL_NZ_C0_32 = 51
    # Names with no layout.
    UNDEFINED = -1
    NC1HWC0_C04 = 12
    HWCN = 16
    NC = 35
    NCL = 47

    def __str__(self) -> str:
        return self.name


_TILE = 16
_NZ_WIDTHS = {Format(number): int(Format(number).name.rpartition("_")[2]) for number in range(50, 55)}
_FAMILIES = {
    **{base: base for base in (Format.NCHW, Format.NHWC, Format.ND, Format.NCDHW)},
    **dict.fromkeys((Format.NC1HWC0, Format.FRACTAL_Z), Format.NCHW),
    **dict.fromkeys((Format.FRACTAL_NZ, *_NZ_WIDTHS), Format.ND),
    **dict.fromkeys((Format.NDHWC, Format.NDC1HWC0, Format.FRACTAL_Z_3D), Format.NCDHW),
}
_SAME_FAMILY = Rule(
    "npu_format_cast.family",
    "`npu_format_cast` cannot go straight between the internal formats of images, volumes and matrices",
    "Cast to a base format first.",
    "pytorch:torch_npu/csrc/aten/common/FormatCastKernelNpu.cpp",
    code=(Code.NOT_SUPPORT, "PTA"),
    proof="""
        image = torch_npu.npu_format_cast(nz(f16(1, 16, 4, 4)), <<29|0>>)
        torch_npu.npu_format_cast(image, 3)
    """,
)

internal_in_use = False  # until a tensor has an internal format, no operator looks for one to keep


class Tag(NamedTuple):
    """What a storage holds: a row-major array of `sizes`, which the chip would keep in `format`."""

    format: Format
    item_size: int
    sizes: tuple[int, ...]

    @property
    def logical_bytes(self) -> int:
        return math.prod(self.sizes) * self.item_size

    @property
    def padded_count(self) -> int:
        return math.prod(_tile(torch.empty(self.sizes, device="meta"), self).shape)


def parse(value: int) -> Format:
    if value not in _FAMILIES:
        known = ", ".join(f"{member.name} ({member.value})" for member in sorted(_FAMILIES))
        require(False, f"unknown format type: {value}. acl_format must be one of {known}.", Code.VALUE, module="PTA")
    return Format(value)


def is_internal(format: Format) -> bool:
    return _FAMILIES[format] != format


def _by_rank(rank: int) -> Format:
    return {4: Format.NCHW, 5: Format.NCDHW}.get(rank, Format.ND)


def tag_of(tensor: torch.Tensor) -> Tag:
    """The tag of a device tensor, or of its twin inside a kernel."""
    number, item_size, *sizes = native.format_tag(tensor) or (-1, 0)
    if not item_size:
        item_size, sizes = tensor.element_size(), tensor.shape
    return Tag(_by_rank(len(sizes)) if number < 0 else Format(number), item_size, tuple(sizes))


def format_of(tensor: torch.Tensor) -> Format:
    return tag_of(tensor).format


def storage_tag(tensor: torch.Tensor) -> Tag:
    """The tag, corrected where the storage has been resized or came from elsewhere."""
    tag, held = tag_of(tensor), tensor.untyped_storage().nbytes()
    if is_internal(tag.format) or tag.logical_bytes == held:
        return tag
    return Tag(tag.format, tensor.element_size(), (held // tensor.element_size(),))


def _split(array: torch.Tensor, dim: int, width: int) -> torch.Tensor:
    """Pad one dimension with zeros to a multiple of `width`, and split it into (blocks, width)."""
    shape = list(array.shape)
    blocks = -(-shape[dim] // width)
    shape[dim] = blocks * width
    padded = array.new_zeros(shape)
    padded.narrow(dim, 0, array.shape[dim]).copy_(array)
    return padded.view(*shape[:dim], blocks, width, *shape[dim + 1 :])


def _tile(array: torch.Tensor, tag: Tag) -> torch.Tensor:
    """`array`, of shape `tag.sizes`, padded and reordered as the chip holds it."""
    format, rank = tag.format, array.dim()
    if not is_internal(format):
        return array
    if _FAMILIES[format] == Format.ND:
        width = _NZ_WIDTHS.get(format, 32 if tag.item_size == 1 else _TILE)
        matrices = array.reshape(math.prod(tag.sizes[:-2]), *(*tag.sizes[-2:], 1, 1)[:2])
        return _split(_split(matrices, 2, width), 1, _TILE).permute(0, 3, 1, 2, 4)
    if _FAMILIES[format] == Format.NCDHW and rank < 5:
        require(False, f"dim ({rank}) cannot convert to {format}, which needs five dimensions.", module="PTA")
    if format == Format.NDHWC:
        return array.movedim(1, -1)
    count, channels, *space = tag.sizes if rank >= 4 else (1, *tag.sizes, 1, 1, 1)[:4]
    depth = space.pop(0) if _FAMILIES[format] == Format.NCDHW else 1
    blocks = _split(array.reshape(count, channels, depth, math.prod(space)), 1, _TILE)  # N C1 C0 D HW
    if format in (Format.NC1HWC0, Format.NDC1HWC0):
        return blocks.permute(0, 3, 1, 4, 2)
    return _split(blocks, 0, _TILE).permute(4, 2, 5, 0, 1, 3)  # D C1 HW N1 N0 C0


def device_bytes(tensor: torch.Tensor) -> bytes:
    if tensor.device.type != "npu":
        raise ValueError(f"device_bytes takes an npu tensor, but this one is on {tensor.device}. Call .npu() first.")
    tag = storage_tag(tensor)
    items = raw_bytes(tensor)[: tag.logical_bytes].cpu().view(*tag.sizes, tag.item_size)
    return torch.stack([_tile(plane, tag) for plane in items.unbind(-1)], -1).numpy().tobytes()


def raw_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """A CPU view of the tensor's whole storage."""
    return torch.empty(0, dtype=torch.uint8, device="cpu").set_(native.to_host(tensor.detach()).untyped_storage())


def _fit_to_rank(format: Format, rank: int) -> Format:
    if format == Format.FRACTAL_NZ and rank < 2:
        warn_once("Cannot create tensor with NZ format while dim < 2, so it gets the ND format.")
        return Format.ND
    if format == Format.NHWC and rank not in (0, 4):
        require(False, f"NHWC needs four dimensions, but the tensor has {rank}.", module="PTA")
    if rank == 0 or format in (Format.NCHW, Format.NCDHW, Format.ND):
        return Format.ND if rank == 5 and format != Format.NCDHW else _by_rank(rank)
    return format


def permitted(format: Format) -> Format:
    """The format that a request gets under `allow_internal_format`."""
    if options.allows_internal_formats():
        return format
    warn_once(
        "Cannot create tensor with internal format while allow_internal_format=False, so it gets the base format. "
        "Set torch.npu.config.allow_internal_format = True first."
    )
    return _FAMILIES[format]


def _allocate(tag: Tag, device: torch.device) -> torch.Tensor:
    """A flat byte tensor over a new storage with this tag."""
    global internal_in_use
    if not internal_in_use and is_internal(tag.format):
        internal_in_use = True
        replan()
    flat = torch.empty(tag.padded_count * tag.item_size, dtype=torch.uint8, device=device)
    raw_bytes(flat)[tag.logical_bytes :].zero_()
    native.set_format_tag(flat, *tag)
    return flat


def empty(sizes: Sequence[int], dtype: torch.dtype, device: torch.device, format: Format) -> torch.Tensor:
    flat = _allocate(Tag(_fit_to_rank(format, len(sizes)), dtype.itemsize, tuple(sizes)), device)
    return flat.new_empty(0, dtype=dtype).set_(flat.untyped_storage(), 0, sizes, ())


def _converted(tensor: torch.Tensor, format: Format) -> torch.Tensor:
    """The same view of a copy of the whole storage."""
    tag = storage_tag(tensor)
    flat = _allocate(tag._replace(format=_fit_to_rank(format, len(tag.sizes))), tensor.device)
    torch.ops.npusim.copy_bytes(flat, flat.new_empty(0).set_(tensor.untyped_storage()), tag.logical_bytes)
    view = tensor.new_empty(0).set_(flat.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride())
    torch._C._set_conj(view, tensor.is_conj())
    torch._C._set_neg(view, tensor.is_neg())
    return view


def cast(tensor: torch.Tensor, format: Format) -> torch.Tensor:
    tag = tag_of(tensor)
    if format == tag.format:
        return tensor
    if not is_internal(tag.format) and not is_internal(format):
        native.set_format_tag(tensor, *tag._replace(format=format))
        return tensor
    if is_internal(tag.format) and is_internal(format) and _FAMILIES[tag.format] != _FAMILIES[format]:
        _SAME_FAMILY.broken(f"unsupported cast from {tag.format} to {format}, the acl_format asked for")
    return _converted(tensor, permitted(format))


def casts_by_aclnn() -> bool:
    """Whether the chip has CANN's newer kernel for casts between ND and FRACTAL_NZ."""
    family = machine.chip().family
    return family == Family.A5 or (family in A2_A3 and machine.cann() in since("9.1.0"))


def cast_by_aclnn(tensor: torch.Tensor, format: Format, partner_bits: int | None) -> torch.Tensor:
    """The 950's cast, which ignores `allow_internal_format`. A tile's row is 32 bytes of the matmul's other operand."""
    if _FAMILIES[format] != Format.ND or not is_internal(format) or tensor.dim() < 2:
        return cast(tensor, format)
    own_bits = 8 * tensor.element_size()
    width = 256 // (partner_bits or min(own_bits, 16))
    variants = {found: variant for variant, found in _NZ_WIDTHS.items()}
    format = Format.FRACTAL_NZ if width == 256 // own_bits or width not in variants else variants[width]
    return tensor if format == format_of(tensor) else _converted(tensor, format)


def cast_in_place(tensor: torch.Tensor, format: Format | None = None) -> None:
    """With no format, cast to the base of the present one."""
    with torch.no_grad():
        result = cast(tensor, _FAMILIES[format_of(tensor)] if format is None else format)
        if result is not tensor:
            torch.ops.aten.set_(tensor, result)


def to_base(tensor: torch.Tensor) -> torch.Tensor:
    format = format_of(tensor)
    return _converted(tensor, _FAMILIES[format]) if is_internal(format) else tensor


def empty_like(tensor: torch.Tensor, dtype: int) -> torch.Tensor | None:
    format = format_of(tensor)
    if not options.allows_internal_formats() or (_FAMILIES[format] == Format.NCDHW and tensor.dim() < 5):
        return None
    return empty(tensor.shape, getattr(torch, DTYPE_NAMES[dtype]), tensor.device, format)


def view_source(tensor: torch.Tensor, rank: int) -> torch.Tensor:
    family = _FAMILIES[format_of(tensor)]
    if (family == Format.NCHW and rank >= 5) or (family == Format.NCDHW and rank != 5):
        warn_once(f"A {format_of(tensor)} tensor has no view with {rank} dimensions, so the result is a copy.")
        return to_base(tensor)
    return tensor


def saved_metadata(tensor: torch.Tensor) -> list[str]:
    tag = storage_tag(tensor)
    strides = torch.empty(tag.sizes, device="meta").stride()
    lists = {"base_sizes_": tag.sizes, "base_strides_": strides, "storage_sizes_": tag.sizes}
    keys = ["".join(f"{part}/" for part in (name, *numbers)) for name, numbers in lists.items()]
    return [*keys, f"origin_format_/{_FAMILIES[tag.format]}", f"npu_format_/{tag.format}"]


def restore(tensor: torch.Tensor, keys: list[str]) -> None:
    fields = {name: parts for name, *parts in (key.rstrip("/").split("/") for key in keys)}
    if "npu_format_" not in fields or tensor.device.type != "npu" or not tensor.untyped_storage().data_ptr():
        return
    format = Format[fields["npu_format_"][0]]
    saved = Tag(_FAMILIES[format], tensor.element_size(), tuple(map(int, fields["base_sizes_"])))
    storage = tensor.untyped_storage()
    # The legacy file format fills the storage later, and needs its size unchanged. Such a tensor gets a base format.
    is_unread = any(frame.f_code.co_name == "_legacy_load" for frame, _ in traceback.walk_stack(None))
    if saved.logical_bytes <= storage.nbytes() and not is_internal(format_of(tensor)) and not is_unread:
        # The storage itself grows to its padded size, so that all its views stay views of it.
        tag = saved._replace(format=_fit_to_rank(permitted(format), len(saved.sizes))) if is_internal(format) else saved
        if (padded := tag.padded_count * tag.item_size) > storage.nbytes():
            storage.resize_(padded)
            raw_bytes(tensor)[tag.logical_bytes :].zero_()
        native.set_format_tag(tensor, *tag)
